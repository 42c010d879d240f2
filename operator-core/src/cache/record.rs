//! A record is one version of one object, as the server sent it. It does not depend on any Rust type.
//!
//! Only the metadata is interpreted, so every object that the server can store has a record.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    sync::{Arc, OnceLock},
};

use serde::de::{
    Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor,
};
use serde_json::value::RawValue;

use super::text::Text;
use crate::{
    diff::FieldSet,
    types::{BorrowedStr, ObjectKey, Version, marks},
};

/// The parsed form of a `fieldsV1` is kept only if at least this many records share it.
const SHARERS_TO_KEEP_PARSED: usize = 32;

pub(crate) struct Record {
    pub(crate) key: ObjectKey,
    pub(crate) uid: Box<str>,
    pub(crate) version: Version,
    /// Whether the object has a `deletionTimestamp`.
    pub(crate) deleting: bool,
    /// Whether the object is being deleted with `--cascade=orphan`, and the garbage collector has yet to finish that.
    pub(crate) orphans_children: bool,
    /// Whether the object may have finalizers. If not, a search for them need not read the JSON.
    pub(super) may_have_finalizers: bool,
    /// The same for the annotations that start with [`marks::PREFIX`].
    pub(super) may_have_marks: bool,
    /// The labels as JSON, or an empty string. A selector reads the labels of every object, so they are never
    /// compressed.
    pub(super) labels: Box<str>,
    /// The object without its `managedFields`.
    pub(super) text: Text,
    /// The entries of `managedFields` that belong to this operator.
    pub(super) managed: Option<Arc<[ManagedFields]>>,
    /// The UID that is left out of those entries, or an empty string.
    pub(super) owner_uid: Box<str>,
    /// Whether a manager whose fields we take over may still share some of ours. It is false if we own nothing.
    pub(crate) may_have_predecessor: bool,
    /// Whether only the runtime has written the status, to show a condition, and has filled required fields
    /// with placeholders.
    pub(crate) has_placeholder_status: bool,
}

/// An entry of `managedFields` that belongs to one of this operator's managers.
pub(crate) struct ManagedFields {
    pub(crate) manager: Box<str>,
    /// Whether its operation is `Apply`, and not `Update`.
    pub(crate) is_apply: bool,
    pub(super) to_status: bool,
    pub(crate) api_version: Box<str>,
    /// The entry's `fieldsV1`. The UID of a child's owner is left out, so that the children of all owners can share it.
    pub(super) fields: Box<str>,
    /// Where in `fields` the record's `owner_uid` belongs.
    pub(super) owner_uid_at: Option<usize>,
    pub(super) parsed: OnceLock<FieldSet>,
}

impl ManagedFields {
    /// Whether `text` occurs anywhere in the entry's `fieldsV1`.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.fields.contains(text)
    }
}

impl Record {
    pub(crate) fn json(&self) -> Cow<'_, str> {
        self.text.get()
    }

    /// Like [`json`](Self::json), and allocates nothing for a small object.
    pub(crate) fn read_json<T>(&self, read: impl FnOnce(&str) -> T) -> T {
        self.text.read(read)
    }

    /// Reads the JSON that hooks see. A status with placeholders is left out, because a hook would mistake the
    /// placeholders for values that it had set.
    pub(super) fn read_json_for_hooks<T>(&self, read: impl FnOnce(&str) -> T) -> T {
        self.read_json(|json| {
            let without_status = self.has_placeholder_status.then(|| without_status(json)).flatten();
            read(without_status.as_deref().unwrap_or(json))
        })
    }

    /// The value at `path`, or `None` if it is absent or not a `T`.
    pub(crate) fn field<T: DeserializeOwned>(&self, path: &[&str]) -> Option<T> {
        self.read_json(|json| serde_json::from_str(text_at(json, path)?).ok())
    }

    pub(crate) fn finalizers(&self) -> Vec<String> {
        self.may_have_finalizers
            .then(|| self.field(&["metadata", "finalizers"]))
            .flatten()
            .unwrap_or_default()
    }

    /// Finds a label by splitting the JSON at quotation marks. This is safe because label keys and values cannot
    /// contain a character that JSON escapes.
    pub(crate) fn label(&self, wanted: &str) -> Option<&str> {
        let mut words = self.labels.split('"').skip(1).step_by(2);
        std::iter::from_fn(|| words.next().zip(words.next()))
            .find(|(key, _)| *key == wanted)
            .map(|(_, value)| value)
    }

    /// Returns the record as a metadata-only watch would deliver it.
    pub(crate) fn without_body(&self) -> Self {
        let json = format!(
            r#"{{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":{}}}"#,
            text_at(&self.json(), &["metadata"]).unwrap_or("{}")
        );
        let Self { may_have_finalizers, may_have_marks, .. } = *self;
        let (labels, text) = (self.labels.clone(), Text::Plain(json.into()));
        Self { may_have_finalizers, may_have_marks, labels, text, ..self.stub() }
    }

    /// Returns the record with only its identity and its version.
    pub(super) fn stub(&self) -> Self {
        let bare = Self::without_content(self.key.clone(), self.uid.clone(), self.version.clone());
        Self { deleting: self.deleting, orphans_children: self.orphans_children, ..bare }
    }

    pub(super) fn without_content(key: ObjectKey, uid: Box<str>, version: Version) -> Self {
        Self {
            key,
            uid,
            version,
            deleting: false,
            orphans_children: false,
            may_have_finalizers: false,
            may_have_marks: false,
            labels: Box::default(),
            text: Text::Plain(Box::default()),
            managed: None,
            owner_uid: Box::default(),
            may_have_predecessor: false,
            has_placeholder_status: false,
        }
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<String> {
        let may_have_it = self.may_have_marks || !key.starts_with(marks::PREFIX);
        may_have_it.then(|| self.field(&["metadata", "annotations", key]))?
    }

    pub(crate) fn is_marked_paused(&self) -> bool {
        self.annotation(marks::PAUSED).is_some_and(|value| marks::is_true(&value))
    }

    /// The fields of `entry`, which is one of this record's.
    pub(crate) fn fields_of(&self, entry: &ManagedFields) -> FieldSet {
        let is_common =
            self.managed.as_ref().is_some_and(|all| Arc::strong_count(all) >= SHARERS_TO_KEEP_PARSED);
        let kept = is_common.then(|| entry.parsed.get_or_init(|| FieldSet::parse(&entry.fields)).clone());
        match entry.owner_uid_at.and_then(|at| entry.fields.split_at_checked(at)) {
            Some((before, after)) => kept
                .and_then(|kept| kept.with_owner_uid(&self.owner_uid))
                .unwrap_or_else(|| FieldSet::parse(&[before, &self.owner_uid, after].concat())),
            None => kept.unwrap_or_else(|| FieldSet::parse(&entry.fields)),
        }
    }

    /// What `manager` owns by server-side apply.
    pub(crate) fn applied_by(&self, manager: &str, to_status: bool) -> Option<&ManagedFields> {
        self.managed(to_status).find(|entry| entry.is_apply && *entry.manager == *manager)
    }

    /// What `manager` owns by any other kind of write.
    pub(crate) fn updated_by(&self, manager: &str, to_status: bool) -> Option<&ManagedFields> {
        self.managed(to_status).find(|entry| !entry.is_apply && *entry.manager == *manager)
    }

    /// The entries of all this operator's managers, for the status or for the rest of the object.
    pub(crate) fn managed(&self, to_status: bool) -> impl Iterator<Item = &ManagedFields> {
        self.managed
            .iter()
            .flat_map(|entries| entries.iter())
            .filter(move |entry| entry.to_status == to_status)
    }

    /// Compares the UID and the resource version. If an aggregated server gives no resource version, compares the JSON
    /// too.
    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        self.uid == other.uid
            && self.version == other.version
            && (!self.version.as_str().is_empty() || self.json() == other.json())
    }
}

fn without_status(json: &str) -> Option<String> {
    let mut members = serde_json::from_str::<BTreeMap<Cow<str>, &RawValue>>(json).ok()?;
    members.remove("status");
    serde_json::to_string(&members).ok()
}

/// Returns the JSON text of the value at `path`. Other values are skipped without being built, so their nesting depth
/// has no limit.
pub(crate) fn text_at<'a>(json: &'a str, path: &[&str]) -> Option<&'a str> {
    /// Looks for a path, and stores the text of its value.
    struct PathSearch<'s, 'a>(&'s [&'s str], &'s mut Option<&'a str>);

    impl<'a> DeserializeSeed<'a> for PathSearch<'_, 'a> {
        type Value = ();

        fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
            match self.0 {
                [] => <&RawValue>::deserialize(deserializer).map(|value| *self.1 = Some(value.get())),
                _ => deserializer.deserialize_map(self),
            }
        }
    }

    impl<'a> Visitor<'a> for PathSearch<'_, 'a> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<Members: MapAccess<'a>>(self, mut members: Members) -> Result<(), Members::Error> {
            let Some((wanted, rest)) = self.0.split_first() else { return Ok(()) };
            while let Some(BorrowedStr(name)) = members.next_key()? {
                if name == *wanted {
                    return members.next_value_seed(PathSearch(rest, self.1));
                }
                members.next_value::<IgnoredAny>()?;
            }
            Ok(())
        }
    }
    let mut found = None;
    // The search stops at the value, and the parser reports the unread rest as an error.
    let _ = PathSearch(path, &mut found).deserialize(&mut serde_json::Deserializer::from_str(json));
    found
}

/// What the server said about an object, in answer to a read or a write.
#[derive(Clone)]
pub(crate) enum Observation {
    Present(Arc<Record>),
    /// The object is gone, and the record is its last known version. The reply to a deletion does not always have a
    /// resource version, so deletions are tracked by UID.
    Gone(Arc<Record>),
}

impl Observation {
    pub(crate) fn record(&self) -> &Arc<Record> {
        match self {
            Self::Present(record) | Self::Gone(record) => record,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::cache::parser::Parser;

    #[test]
    fn a_label_is_found_by_its_key_alone() {
        let record = Parser::new("shop")
            .parse(r#"{"metadata":{"name":"a","labels":{"x":"a/b", "e" : "","a/b":"x"}}}"#)
            .unwrap();
        assert_eq!(
            ["a/b", "e", "x", ""].map(|key| record.label(key)),
            [Some("x"), Some(""), Some("a/b"), None]
        );
    }

    #[test]
    fn finalizers_and_annotations_are_found_with_and_without_the_body() {
        let metadata =
            r#"{"name":"a","finalizers":["f"],"annotations":{"operator-core/paused":"true","x":"y"}}"#;
        let whole = Parser::new("shop").parse(&format!(r#"{{"metadata":{metadata}}}"#)).unwrap();
        for record in [whole.without_body(), whole] {
            let annotations = ["operator-core/paused", "x"].map(|key| record.annotation(key).unwrap());
            assert_eq!((record.finalizers(), annotations), (vec!["f".into()], ["true".into(), "y".into()]));
        }
    }

    #[test]
    fn an_object_nested_too_deeply_to_decode_still_has_a_record() {
        let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        let json = format!(r#"{{"metadata":{{"name":"a"}},"spec":{{"deep":{deep},"port":80}}}}"#);
        assert_eq!(Parser::new("shop").parse(&json).unwrap().field(&["spec", "port"]), Some(80));
    }
}
