//! Removing a field that a child's earlier manager still shares with us.
//!
//! An apply removes a field only if no other manager owns it. The manager that created a child before us, its
//! predecessor, owns every field that it set, and will never write again. So just before we drop such a field, we
//! remove the field from the predecessor's `managedFields` entry.
//!
//! The predecessor is recognized by owning the `ownerReferences` list itself. An apply, such as ours, owns only items
//! of that list.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry};
use serde_json::json;

use super::annotation_path;
use crate::{
    cache::Record,
    client::Patch,
    diff::{Difference, FieldPath, FieldSet, Mismatch, PathElement},
    types::{managers, marks},
    write::{attempt::Guard, target::Target},
};

impl Target<'_> {
    /// The patch of `managedFields` that makes us the only owner of the unwanted fields among `differences`, and keeps
    /// the earlier manager recognizable. `None` if the entries need no change.
    pub(super) fn takeover(
        &self,
        current: &Record,
        entries: &[ManagedFieldsEntry],
        differences: &[Difference],
        owner_uid: Option<&str>,
        guard: Guard,
    ) -> Option<Patch> {
        let owned = self.applied_fields(current, false);
        let unwanted = differences.iter().filter(|found| found.mismatch == Mismatch::Unwanted);
        let dropped = Vec::from_iter(
            unwanted.filter_map(|found| Some(owned.at(&found.path)?.paths_after(&found.path))).flatten(),
        );
        let is_predecessor = self.predecessors(current, entries, owner_uid);
        let edited = Vec::from_iter(entries.iter().map(|entry| {
            if !is_predecessor(entry) {
                return entry.clone();
            }
            let mut fields = FieldSet::of_entries([entry]);
            // Our apply may take the owner reference from this manager. Give the manager the list itself, so that it
            // can still be recognized.
            if owns_reference(&fields, owner_uid) {
                fields.add(&FieldSet::parse(r#"{"f:metadata": {"f:ownerReferences": {".": {}}}}"#));
            }
            dropped.iter().for_each(|path| fields.remove(&path.0));
            ManagedFieldsEntry { fields_v1: Some(FieldsV1(json!(fields))), ..entry.clone() }
        }));
        let object = |entries: &[ManagedFieldsEntry]| json!({"metadata": {"uid": current.uid, "managedFields": entries}});
        (edited != entries).then(|| guard.json_patch(current, &object(entries), &object(&edited), &[]))
    }

    fn predecessors(
        &self,
        current: &Record,
        entries: &[ManagedFieldsEntry],
        owner_uid: Option<&str>,
    ) -> impl Fn(&ManagedFieldsEntry) -> bool {
        let gave_it_an_owner = move |entry: &ManagedFieldsEntry| {
            let fields = FieldSet::of_entries([entry]);
            let made_the_list =
                owner_uid.is_some() && fields.at(&references()).is_some_and(FieldSet::includes_itself);
            let named_the_owner =
                owner_uid.is_some() && fields.at(&annotation_path(marks::BELONGS_TO)).is_some();
            !self.is_our_apply(entry)
                && (made_the_list || named_the_owner || owns_reference(&fields, owner_uid))
        };
        // The creator need not be the one who added the reference, as when a child is handed over by hand.
        let created_at = current
            .field(&["metadata", "creationTimestamp"])
            .filter(|_| entries.iter().any(&gave_it_an_owner));
        let repairer = self.manager_with(managers::REPAIR);
        move |entry| {
            let is_creator = entry.operation.as_deref() == Some("Update")
                && created_at.is_some()
                && entry.time == created_at;
            let is_named =
                [&*repairer, managers::BEFORE_FIRST_APPLY].map(Some).contains(&entry.manager.as_deref());
            entry.api_version.as_ref() == Some(&self.kind.api_version)
                && entry.subresource.as_deref().is_none_or(str::is_empty)
                && (is_named || is_creator || gave_it_an_owner(entry))
        }
    }

    pub(super) fn is_our_apply(&self, entry: &ManagedFieldsEntry) -> bool {
        entry.manager.as_deref() == Some(&self.manager)
            && entry.operation.as_deref() == Some("Apply")
            && entry.subresource.as_deref().is_none_or(str::is_empty)
    }
}

fn references() -> FieldPath {
    FieldPath::of_fields(["metadata", "ownerReferences"])
}

fn owns_reference(fields: &FieldSet, owner_uid: Option<&str>) -> bool {
    owner_uid.is_some_and(|uid| {
        fields.at(&references().join(PathElement::of_item(&json!({"uid": uid}), &["uid".into()]))).is_some()
    })
}
