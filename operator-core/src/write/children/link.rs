//! What ties a child to its owner: an owner reference, labels and annotations.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{ApplyMethod, Child, Owner, ownership::Claim};
use crate::{
    cache::Record,
    client::{BodyFields, Call, body},
    context::ChildPolicy,
    diff::FieldPath,
    types::{ClusterError, ObjectKey, managers, marks},
    write::{
        apply::{ChildAnnotation, Precondition, annotation_path},
        target::Target,
    },
};

/// How a child is tied to its owner, and so what happens to it when the owner is deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Link {
    /// The child has a controller reference, and the garbage collector deletes it.
    Reference,
    /// The child has a label instead, and the owner has a finalizer for its teardown.
    Label,
    /// The child only names its owner in an annotation, and is never deleted.
    Retained,
}

impl Link {
    pub(crate) fn of(key: &ObjectKey, desired: &BodyFields, policy: ChildPolicy, owner: &Owner) -> Self {
        let asked =
            desired.get("metadata").and_then(|metadata| metadata["annotations"][marks::RETAIN].as_str());
        if policy.retains || asked.is_some_and(marks::is_true) {
            Self::Retained
        } else if owner.can_be_referred_to_by(key) && !policy.avoids_references {
            Self::Reference
        } else {
            Self::Label
        }
    }
}

pub(super) fn is_retained(child: &Record) -> bool {
    child.annotation(marks::RETAIN).is_some_and(|value| marks::is_true(&value))
}

/// Copies [`marks::RETAIN`] from the stored child, unless the hook sets it. So a child stays retained, whoever has
/// asked for that, until someone takes it back.
pub(super) fn keep_retained(target: &Target, desired: &mut BodyFields) {
    let is_set =
        desired.get("metadata").is_some_and(|metadata| !metadata["annotations"][marks::RETAIN].is_null());
    let stored = target.cx.cached(target.kind, &target.key).flatten().filter(|_| !is_set);
    if let Some(value) =
        stored.and_then(|stored| stored.annotation(marks::RETAIN)).filter(|value| marks::is_true(value))
    {
        body::edit_metadata(desired, |metadata| {
            let annotations = metadata.entry("annotations").or_insert(Value::Null);
            FieldPath::of_fields([marks::RETAIN]).set(annotations, value.into());
        });
    }
}

/// Edits the owner references of `object`, and removes the list if it ends up empty.
pub(super) fn set_references(object: &mut Value, edit: impl FnOnce(&mut Vec<Value>)) {
    let path = FieldPath::of_fields(["metadata", "ownerReferences"]);
    let mut references = path.get(object).and_then(Value::as_array).cloned().unwrap_or_default();
    edit(&mut references);
    match references.is_empty() {
        true => path.remove(object),
        false => path.set(object, references.into()),
    }
}

impl Child<'_> {
    pub(super) fn labels(&self) -> Vec<(&'static str, String)> {
        let is_in_a_set = self.field.is_of_a_set();
        let is_indexed = self.link == Link::Label || (self.link == Link::Reference && is_in_a_set);
        let labels = [
            is_in_a_set.then(|| (marks::SET, marks::set_of(self.target().cx.manager()))),
            self.target().cx.visit().map(|_| (marks::REMOTE, "true".to_owned())),
            is_indexed.then(|| (marks::OWNER_UID, self.owner.uid().to_owned())),
        ];
        labels.into_iter().flatten().collect()
    }

    /// The annotations that the child needs. Most children need few: the child's name usually identifies its owner, and
    /// a controller usually has only one `Owned` field for a kind.
    pub(super) fn annotations(&self) -> Vec<ChildAnnotation> {
        let (Target { cx, kind, key, .. }, owner, method) =
            (self.target(), &self.owner.reference, self.method);
        let after_owners_name = key.name().strip_prefix(&owner.name);
        let is_named_after_owner =
            after_owners_name.is_some_and(|rest| rest.is_empty() || rest.starts_with(['-', '.']));
        let is_inside_owner = owner.kind == "Namespace" && key.namespace() == Some(&owner.name);
        let is_fully_named = self.link != Link::Reference || method == ApplyMethod::CreateOnce;
        // A later run may return between the `apply_only` and this `apply`. That run would seem not to want the child,
        // and would prune it. A set applies in this way only after an `apply_only`.
        let follows_apply_only = || {
            self.field.is_of_a_set()
                || cx.children().as_ref().is_some_and(|log| log.has_request_for(kind, &owner.uid))
        };
        let is_never_pruned = method == ApplyMethod::CreateOnce
            || (method == ApplyMethod::Apply && kind.holds_data() && follows_apply_only());
        let annotation = |key, value, is_urgent| ChildAnnotation { key, value, is_urgent };
        let field = || self.field.name.text.clone();
        let annotations = [
            is_fully_named.then(|| annotation(marks::BELONGS_TO, self.owner.mark_on(key), true)),
            (!is_fully_named && !is_named_after_owner && !is_inside_owner)
                .then(|| annotation(marks::OWNER, self.owner_mark(), kind.holds_data())),
            self.field.name.has_siblings().then(|| annotation(marks::FIELD, field(), true)),
            (method == ApplyMethod::ApplyOnly && !kind.holds_data() && self.link != Link::Retained)
                .then(|| annotation(marks::LISTED_BY, field(), false)),
            (is_never_pruned && self.link != Link::Retained)
                .then(|| annotation(marks::PRUNE, "false".into(), true)),
        ];
        annotations.into_iter().flatten().collect()
    }

    /// The value of [`marks::OWNER`].
    pub(super) fn owner_mark(&self) -> String {
        format!("{}/{}", self.owner.reference.kind, self.owner.reference.name)
    }

    /// Changes the link in the two cases that an apply would get wrong. A retained child must lose a reference that
    /// another manager has set too. An adopted object is first handed over, so that its creator counts as our
    /// predecessor, whose fields we can take over.
    pub(super) async fn relink_before_apply(&self) -> Result<(), ClusterError> {
        let Some(current) = self.target().newest_known().await? else { return Ok(()) };
        let could_be_deleted =
            || current.label(marks::OWNER_UID).is_some() || super::controller_of(&current).is_some();
        let is_due =
            self.claim(&current)? == Claim::Adoptable || (self.link == Link::Retained && could_be_deleted());
        if is_due && self.allows(Some(&current)).await? {
            self.relink(&self.target().written_by(self.target().manager_with(managers::REPAIR)), &current)
                .await?;
        }
        Ok(())
    }

    /// Gives `object` the child's link, and changes nothing else in it. The caller has checked that it may.
    pub(super) async fn relink(
        &self,
        writer: &Target<'_>,
        object: &Record,
    ) -> Result<Arc<Record>, ClusterError> {
        let written = writer.write(|current, guard| {
            let current = writer.same_object(current, &object.uid)?;
            self.claim(current)?;
            let stored = writer.json_of(current)?;
            let linked = self.linked(stored.clone());
            let unchanged = ["/metadata/ownerReferences", "/metadata/annotations"];
            Ok((linked != stored)
                .then(|| Call::Patch(guard.json_patch(current, &stored, &linked, &unchanged))))
        });
        written.await?.map(|reply| reply.record().clone()).ok_or_else(|| writer.stale("it is gone"))
    }

    fn linked(&self, mut object: Value) -> Value {
        let owner = &self.owner.reference;
        let is_wanted = |reference: &Value| {
            self.link == Link::Reference && reference["uid"] == owner.uid && reference["controller"] == true
        };
        set_references(&mut object, |references| {
            references.retain(|other| {
                is_wanted(other) || other["kind"] != owner.kind || other["name"] != owner.name
            });
            if self.link == Link::Reference && !references.iter().any(is_wanted) {
                references.push(json!(owner));
            }
        });
        let label = |key| FieldPath::of_fields(["metadata", "labels", key]);
        label(marks::OWNER_UID).remove(&mut object);
        for (key, value) in self.labels() {
            label(key).set(&mut object, value.into());
        }
        for mark in
            self.apply.marks.iter().filter(|mark| [marks::BELONGS_TO, marks::PRUNE].contains(&mark.key))
        {
            annotation_path(mark.key).set(&mut object, json!(mark.value));
        }
        object
    }
}
