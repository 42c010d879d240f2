//! Detects which parts of an object have changed, for hooks with the option `changes`.
//!
//! The parts are hashed when a version arrives, so that no JSON is parsed while a store or the scheduler is locked.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::value::RawValue;

use super::record::{Record, text_at};
use crate::types::{Digest, Part};

#[derive(Clone)]
pub(crate) struct PartDigests {
    /// The UID, the finalizers, and whether the object is being deleted. A change to these wakes every hook.
    lifecycle: Digest,
    /// `spec` and `status` are `None` where a metadata-only watch cannot tell. They then count as changed.
    spec: Option<Digest>,
    status: Option<Digest>,
    labels: Digest,
    annotations: Digest,
}

impl PartDigests {
    pub(super) fn of(record: &Record) -> Self {
        let json = record.json();
        let mut members: BTreeMap<Cow<str>, &RawValue> = serde_json::from_str(&json).unwrap_or_default();
        // A list leaves `apiVersion` and `kind` out of built-in items, so those two are no part of the spec.
        let [_, kind, metadata, status] =
            ["apiVersion", "kind", "metadata", "status"].map(|name| members.remove(name).map(RawValue::get));
        let in_metadata = |name| metadata.and_then(|metadata| text_at(metadata, &[name]));
        let has_body = kind != Some(r#""PartialObjectMetadata""#);
        let spec = || Digest::of(Vec::from_iter(members.iter().map(|(name, value)| (name, value.get()))));
        Self {
            lifecycle: Digest::of((&record.uid, record.deleting, in_metadata("finalizers"))),
            spec: if has_body { Some(spec()) } else { in_metadata("generation").map(Digest::of) },
            status: has_body.then(|| Digest::of(status)),
            labels: Digest::of(&record.labels),
            annotations: Digest::of(in_metadata("annotations")),
        }
    }

    pub(crate) fn differs_in(&self, newer: &Self, parts: &[Part]) -> bool {
        self.lifecycle != newer.lifecycle
            || parts.iter().any(|part| match part {
                Part::Spec => newer.spec.is_none() || self.spec != newer.spec,
                Part::Status => newer.status.is_none() || self.status != newer.status,
                Part::Labels => self.labels != newer.labels,
                Part::Annotations => self.annotations != newer.annotations,
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::parser::Parser;

    const PARTS: [Part; 4] = [Part::Spec, Part::Status, Part::Labels, Part::Annotations];

    fn record(object: &Value) -> Record {
        Parser::new("shop").parse(&object.to_string()).unwrap()
    }

    #[test]
    fn an_edit_shows_in_its_own_part_and_a_finalizer_in_all() {
        let metadata =
            json!({"name": "a", "resourceVersion": "1", "labels": {}, "annotations": {}, "finalizers": []});
        let object = json!({"kind": "Pod", "metadata": metadata, "spec": {}, "data": {}, "status": {}});
        let changed_by = |pointer, value: Value| {
            let mut edited = object.clone();
            *edited.pointer_mut(pointer).unwrap() = value;
            let [old, new] = [&object, &edited].map(|object| PartDigests::of(&record(object)));
            Vec::from_iter(PARTS.into_iter().filter(|part| old.differs_in(&new, &[*part])))
        };
        for (pointer, part) in
            ["/spec", "/status", "/metadata/labels", "/metadata/annotations"].into_iter().zip(PARTS)
        {
            assert_eq!(changed_by(pointer, json!({"a": "b"})), [part]);
        }
        assert_eq!(changed_by("/data", json!({"a": "b"})), [Part::Spec]);
        assert_eq!(changed_by("/metadata/finalizers", json!(["a"])), PARTS);
        assert_eq!(changed_by("/metadata/resourceVersion", json!("2")), []);
        assert_eq!(changed_by("/kind", json!(null)), []);
    }

    #[test]
    fn in_metadata_alone_a_change_of_the_spec_shows_in_the_generation() {
        let [first, labelled, edited] = [(1, "a"), (1, "b"), (2, "b")].map(|(generation, label)| {
            let object = json!({"metadata": {"name": "a", "generation": generation, "labels": {"l": label}}});
            PartDigests::of(&record(&object).without_body())
        });
        assert!(!first.differs_in(&labelled, &[Part::Spec]) && labelled.differs_in(&edited, &[Part::Spec]));
    }
}
