//! One version of one object, as the server sent it, whatever Rust type it is read as.
//!
//! Only the metadata is interpreted, so every object that the server can store has a record.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::vocabulary::{key::ObjectKey, part::Part, version::Version};

/// The members of a JSON object, not parsed further. Skipping has no limit on depth.
type Members<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

pub(crate) struct Record {
    pub(crate) key: ObjectKey,
    pub(crate) uid: Box<str>,
    pub(crate) version: Version,
    /// Whether the object has a `deletionTimestamp`.
    pub(crate) deleting: bool,
    /// The object without its `managedFields`.
    json: Box<str>,
    applied: Box<[Applied]>,
}

/// The fields that one of this operator's controllers set with its last apply.
pub(crate) struct Applied {
    manager: Box<str>,
    to_status: bool,
    pub(crate) api_version: Box<str>,
    /// The entry's `fieldsV1`.
    pub(crate) fields: Box<str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManagedFieldsEntry<'a> {
    #[serde(default, borrow)]
    manager: Cow<'a, str>,
    #[serde(default, borrow)]
    operation: Cow<'a, str>,
    #[serde(default, borrow)]
    subresource: Cow<'a, str>,
    #[serde(default, borrow)]
    api_version: Cow<'a, str>,
    #[serde(default, borrow)]
    fields_v1: Option<&'a RawValue>,
}

impl Record {
    /// Keeps the managed fields of the managers named `<operator>/...`, and drops the rest.
    pub(crate) fn parse(json: &str, operator: &str) -> serde_json::Result<Self> {
        let mut object: Members = serde_json::from_str(json)?;
        let mut metadata: Members = member(&object, "metadata")?.unwrap_or_default();
        let managed: Vec<ManagedFieldsEntry> = member(&metadata, "managedFields")?.unwrap_or_default();
        metadata.remove("managedFields");
        let text = |name| member::<String>(&metadata, name);
        let name = text("name")?.ok_or_else(|| serde::de::Error::missing_field("metadata.name"))?;
        let slim_metadata = serde_json::value::to_raw_value(&metadata)?;
        object.insert("metadata".into(), &slim_metadata);
        Ok(Self {
            key: ObjectKey::new(text("namespace")?.as_deref(), &name),
            uid: text("uid")?.unwrap_or_default().into(),
            version: text("resourceVersion")?.unwrap_or_default().as_str().into(),
            deleting: text("deletionTimestamp")?.is_some(),
            json: serde_json::to_string(&object)?.into(),
            applied: managed.into_iter().filter_map(|entry| Applied::by(operator, entry)).collect(),
        })
    }

    pub(crate) fn json(&self) -> &str {
        &self.json
    }

    /// The value at `path`, or `None` if it is absent or not a `T`.
    pub(crate) fn field<T: DeserializeOwned>(&self, path: &[&str]) -> Option<T> {
        serde_json::from_str(self.text_at(path)?).ok()
    }

    pub(crate) fn finalizers(&self) -> Vec<String> {
        self.field(&["metadata", "finalizers"]).unwrap_or_default()
    }

    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        self.field(&["metadata", "labels"]).unwrap_or_default()
    }

    /// As a metadata-only watch would bring it.
    pub(crate) fn without_body(&self) -> Self {
        let json = format!(
            r#"{{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":{}}}"#,
            self.text_at(&["metadata"]).unwrap_or("{}")
        );
        let (key, uid, version) = (self.key.clone(), self.uid.clone(), self.version.clone());
        Self { key, uid, version, deleting: self.deleting, json: json.into(), applied: Box::default() }
    }

    pub(crate) fn applied_by(&self, manager: &str, to_status: bool) -> Option<&Applied> {
        self.applied.iter().find(|applied| *applied.manager == *manager && applied.to_status == to_status)
    }

    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        self.uid == other.uid && self.version == other.version
    }

    /// Whether `other` differs in one of `parts`, or in what always counts as a change.
    pub(crate) fn differs_in(&self, other: &Self, parts: &[Part]) -> bool {
        let differs_at = |path: &[&str]| self.text_at(path) != other.text_at(path);
        self.uid != other.uid
            || self.deleting != other.deleting
            || differs_at(&["metadata", "finalizers"])
            || parts.iter().any(|part| match part {
                Part::Spec | Part::Status if other.is_only_metadata() => {
                    let generation = ["metadata", "generation"];
                    *part == Part::Status || differs_at(&generation) || other.text_at(&generation).is_none()
                }
                Part::Spec => self.spec() != other.spec(),
                Part::Status => differs_at(&["status"]),
                Part::Labels => differs_at(&["metadata", "labels"]),
                Part::Annotations => differs_at(&["metadata", "annotations"]),
            })
    }

    /// Then a change of the spec shows at most in the generation, and in doubt it counts.
    fn is_only_metadata(&self) -> bool {
        self.text_at(&["kind"]) == Some(r#""PartialObjectMetadata""#)
    }

    fn text_at(&self, path: &[&str]) -> Option<&str> {
        path.iter().try_fold(self.json(), |json, name| {
            Some(serde_json::from_str::<Members>(json).ok()?.get(*name)?.get())
        })
    }

    /// A list leaves `apiVersion` and `kind` out of built-in items, so they are not compared.
    fn spec(&self) -> Vec<(Cow<'_, str>, &str)> {
        let members: Members = serde_json::from_str(&self.json).unwrap_or_default();
        members
            .into_iter()
            .filter(|(name, _)| !matches!(&**name, "apiVersion" | "kind" | "metadata" | "status"))
            .map(|(name, value)| (name, value.get()))
            .collect()
    }
}

impl Applied {
    fn by(operator: &str, entry: ManagedFieldsEntry) -> Option<Self> {
        let is_ours = entry.manager.strip_prefix(operator).is_some_and(|rest| rest.starts_with('/'));
        if !is_ours || entry.operation != "Apply" || !matches!(&*entry.subresource, "" | "status") {
            return None;
        }
        Some(Self {
            manager: entry.manager.into(),
            to_status: entry.subresource == "status",
            api_version: entry.api_version.into(),
            fields: entry.fields_v1?.get().into(),
        })
    }
}

fn member<'a, T: Deserialize<'a>>(members: &Members<'a>, name: &str) -> serde_json::Result<Option<T>> {
    members.get(name).map_or(Ok(None), |value| serde_json::from_str(value.get()))
}

/// What the server said about an object, in answer to a read or a write.
#[derive(Clone)]
pub(crate) enum Sighting {
    Present(Arc<Record>),
    /// The object of which this is the last known version is gone. A deletion does not always
    /// come with a version, so it is tracked by UID.
    Gone(Arc<Record>),
}

impl Sighting {
    pub(crate) fn record(&self) -> &Arc<Record> {
        match self {
            Self::Present(record) | Self::Gone(record) => record,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_operators_own_managed_fields_are_kept() {
        let entry = |manager: &str| json!({"manager": manager, "operation": "Apply", "apiVersion": "v1", "fieldsV1": {"f:data": {}}});
        let managed = [entry("kubectl"), entry("shop/orders"), entry("shopping/orders")];
        let object = json!({"metadata": {"name": "a", "managedFields": managed}});
        let record = Record::parse(&object.to_string(), "shop").unwrap();
        assert_eq!(record.json(), r#"{"metadata":{"name":"a"}}"#);
        assert_eq!(record.applied.len(), 1);
        assert!(record.applied_by("shop/orders", false).is_some());
    }

    #[test]
    fn in_metadata_alone_a_change_of_the_spec_shows_in_the_generation() {
        let [first, labelled, edited] = [(1, "a"), (1, "b"), (2, "b")].map(|(generation, label)| {
            let object = json!({"metadata": {"name": "a", "generation": generation, "labels": {"l": label}}});
            Record::parse(&object.to_string(), "shop").unwrap().without_body()
        });
        assert!(!first.differs_in(&labelled, &[Part::Spec]) && labelled.differs_in(&edited, &[Part::Spec]));
    }

    #[test]
    fn an_object_nested_too_deeply_to_decode_still_has_a_record() {
        let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        let json = format!(r#"{{"metadata":{{"name":"a"}},"spec":{{"deep":{deep},"port":80}}}}"#);
        assert_eq!(Record::parse(&json, "shop").unwrap().field(&["spec", "port"]), Some(80));
    }
}
