//! The JSON that an apply sends: what the hook set, and nothing else.

use k8s_openapi::ByteString;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    cache::Record,
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey},
};

pub(crate) type BodyFields = Map<String, Value>;

/// No object can have this version, since it is that of an empty etcd. An apply that carries it
/// creates a missing object, and meets a conflict on one that exists.
const NO_OBJECTS_VERSION: &str = "1";

/// `value` as a JSON object, nulls and all.
pub(crate) fn to_fields(value: &impl Serialize, kind: &KindInfo) -> Result<BodyFields, ClusterError> {
    let invalid = |reason: &dyn std::fmt::Display| {
        ClusterError::cannot(ErrorKind::Invalid, format_args!("write a {}", kind.kind), reason)
    };
    match serde_json::to_value(value).map_err(|error| invalid(&error))? {
        Value::Object(fields) => Ok(fields),
        _ => Err(invalid(&"the value does not serialize as a JSON object")),
    }
}

/// Drops every null member. To an apply, a null is a claim on the field and not its absence.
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

/// Moves a Secret's `stringData` into its `data`, as the server does. An apply would else own only keys that are
/// never stored, and so could neither remove one nor tell that nothing has changed.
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

/// `fields` as a whole object of that kind and name.
pub(crate) fn identified(mut fields: BodyFields, kind: &KindInfo, key: &ObjectKey) -> BodyFields {
    fields.insert("apiVersion".into(), json!(kind.api_version));
    fields.insert("kind".into(), json!(*kind.kind));
    edit_metadata(&mut fields, |metadata| {
        metadata.extend((!key.name().is_empty()).then(|| ("name".into(), json!(key.name()))));
        metadata.extend(key.namespace().map(|namespace| ("namespace".into(), json!(namespace))));
    });
    fields
}

/// A body that lands only on `basis`, or with no basis only where there is no object.
///
/// Both guards are needed. The UID does not guard a custom resource's status, and the version does
/// not stop an apply from creating a deleted object again.
pub(crate) fn guarded(mut fields: BodyFields, basis: Option<&Record>) -> Value {
    edit_metadata(&mut fields, |metadata| {
        let version = basis.map_or(NO_OBJECTS_VERSION, |basis| basis.version.as_str());
        metadata.insert("resourceVersion".into(), json!(version));
        metadata.extend(basis.map(|basis| ("uid".into(), json!(basis.uid))));
    });
    fields.into()
}

/// A body that lands on any version of the object with that UID. It does not guard a custom resource's status.
pub(crate) fn with_uid(mut fields: BodyFields, uid: &str) -> Value {
    edit_metadata(&mut fields, |metadata| drop(metadata.insert("uid".into(), json!(uid))));
    fields.into()
}

/// The members of `object`, or none if it is no map.
pub(crate) fn into_fields(object: Value) -> BodyFields {
    if let Value::Object(fields) = object { fields } else { BodyFields::new() }
}

/// Drops the annotations that `keep` refuses, and the maps that are then empty.
pub(crate) fn retain_annotations(fields: &mut BodyFields, keep: impl Fn(&str) -> bool) {
    let Some(Value::Object(metadata)) = fields.get_mut("metadata") else { return };
    let Some(Value::Object(annotations)) = metadata.get_mut("annotations") else { return };
    annotations.retain(|key, _| keep(key));
    if annotations.is_empty() && metadata.remove("annotations").is_some() && metadata.is_empty() {
        fields.remove("metadata");
    }
}
