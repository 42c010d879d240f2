//! Builds the JSON bodies of writes. An apply sends the fields that the hook set, and nothing else.

use k8s_openapi::ByteString;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    cache::Record,
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey},
};

pub(crate) type BodyFields = Map<String, Value>;

/// No object can have this resource version, because it is the revision of an empty etcd. An apply with this version
/// creates a missing object, and fails with a conflict if the object exists.
const NO_OBJECTS_VERSION: &str = "1";

/// Serializes `value` as a JSON object, and keeps its nulls.
pub(crate) fn to_fields(value: &impl Serialize, kind: &KindInfo) -> Result<BodyFields, ClusterError> {
    let invalid = |reason: &dyn std::fmt::Display| {
        ClusterError::cannot(ErrorKind::Invalid, format_args!("write a {}", kind.kind), reason)
    };
    match serde_json::to_value(value).map_err(|error| invalid(&error))? {
        Value::Object(fields) => Ok(fields),
        _ => Err(invalid(&"the value does not serialize as a JSON object")),
    }
}

/// Drops every null member, at any depth. Server-side apply treats a null as a claim to own the field.
pub(crate) fn drop_unset(fields: &mut BodyFields) {
    fn descend(value: &mut Value) {
        match value {
            Value::Object(fields) => drop_unset(fields),
            Value::Array(items) => items.iter_mut().for_each(descend),
            _ => {}
        }
    }
    fields.retain(|_, value| !value.is_null());
    fields.values_mut().for_each(descend);
}

/// The fields of `object` that a writer can own: no identity, no status, nothing that the server sets.
pub(crate) fn desired(object: &impl Serialize, kind: &KindInfo) -> Result<BodyFields, ClusterError> {
    let mut fields = to_fields(object, kind)?;
    drop_unset(&mut fields);
    if kind.is_secret() {
        fold_string_data(&mut fields);
    }
    fields.retain(|name, value| match (name.as_str(), value) {
        ("metadata", Value::Object(metadata)) => {
            // `labels_mut()` leaves an empty map, which would never compare equal to others' labels.
            metadata.retain(|name, value| {
                matches!(&**name, "labels" | "annotations" | "ownerReferences" | "finalizers")
                    && ![json!({}), json!([])].contains(value)
            });
            !metadata.is_empty()
        }
        (name, _) => !matches!(name, "apiVersion" | "kind" | "status"),
    });
    Ok(fields)
}

/// Moves a Secret's `stringData` into its `data`, as the server does. Otherwise an apply would own only keys that are
/// never stored, and so could neither remove a key nor detect that nothing has changed.
pub fn fold_string_data(secret: &mut BodyFields) {
    let Some(Value::Object(texts)) = secret.remove("stringData") else { return };
    for (key, text) in texts {
        if let (Value::String(text), data @ (Value::Object(_) | Value::Null)) =
            (text, secret.entry("data").or_insert(Value::Null))
        {
            data[key] = json!(ByteString(text.into_bytes()));
        }
    }
}

/// Changes `metadata`, which is added if it is missing.
pub(crate) fn edit_metadata(fields: &mut BodyFields, edit: impl FnOnce(&mut BodyFields)) {
    let mut metadata = fields.remove("metadata").map(into_fields).unwrap_or_default();
    edit(&mut metadata);
    fields.insert("metadata".into(), metadata.into());
}

/// Adds `apiVersion`, `kind`, the name and the namespace to `fields`.
pub(crate) fn identified(mut fields: BodyFields, kind: &KindInfo, key: &ObjectKey) -> BodyFields {
    fields.insert("apiVersion".into(), json!(kind.api_version));
    fields.insert("kind".into(), json!(*kind.kind));
    edit_metadata(&mut fields, |metadata| {
        metadata.extend((!key.name().is_empty()).then(|| ("name".into(), json!(key.name()))));
        metadata.extend(key.namespace().map(|namespace| ("namespace".into(), json!(namespace))));
    });
    fields
}

/// Adds preconditions, so that the write succeeds only on the version `basis`. With no basis, the write succeeds only
/// if the object does not exist.
///
/// Both the UID and the resource version are needed. The server ignores the UID in a write to a custom resource's
/// status, and the version does not stop an apply from recreating a deleted object.
pub(crate) fn guarded(mut fields: BodyFields, basis: Option<&Record>) -> Value {
    edit_metadata(&mut fields, |metadata| {
        let version = basis.map_or(NO_OBJECTS_VERSION, |basis| basis.version.as_str());
        metadata.insert("resourceVersion".into(), json!(version));
        metadata.extend(basis.map(|basis| ("uid".into(), json!(basis.uid))));
    });
    fields.into()
}

/// Adds a precondition, so that the write succeeds on any version of the object with this UID. The server ignores the
/// UID in a write to a custom resource's status.
pub(crate) fn with_uid(mut fields: BodyFields, uid: &str) -> Value {
    edit_metadata(&mut fields, |metadata| drop(metadata.insert("uid".into(), json!(uid))));
    fields.into()
}

/// The members of `object`, or an empty map if it is not a JSON object.
pub(crate) fn into_fields(object: Value) -> BodyFields {
    if let Value::Object(fields) = object { fields } else { BodyFields::new() }
}

/// Drops the annotations for which `keep` is false, and then `annotations` and `metadata` if they are empty.
pub(crate) fn retain_annotations(fields: &mut BodyFields, keep: impl Fn(&str) -> bool) {
    retain_in_metadata(fields, "annotations", keep);
}

/// As [`retain_annotations`], for labels.
pub(crate) fn retain_labels(fields: &mut BodyFields, keep: impl Fn(&str) -> bool) {
    retain_in_metadata(fields, "labels", keep);
}

fn retain_in_metadata(fields: &mut BodyFields, map: &str, keep: impl Fn(&str) -> bool) {
    let Some(Value::Object(metadata)) = fields.get_mut("metadata") else { return };
    let Some(Value::Object(entries)) = metadata.get_mut(map) else { return };
    entries.retain(|key, _| keep(key));
    if entries.is_empty() && metadata.remove(map).is_some() && metadata.is_empty() {
        fields.remove("metadata");
    }
}
