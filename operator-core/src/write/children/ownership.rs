//! Decides which owner a child belongs to, and when a child that has lost its owner reference is adopted again.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{ApplyMethod, Child};
use crate::{
    cache::Record,
    context::{AnyCx, ChildField, LiveCx},
    types::{ClusterError, ErrorKind, ObjectKey},
    write::{apply::ChildAnnotation, target::Target},
};

/// The annotation that names a child's owner as `Kind/name`. It has no namespace, so that it survives a restore into
/// another.
pub(super) const OWNER_MARK: &str = "operator-core/owner";

/// The annotation that names the `Owned` field through which a child was applied.
pub(super) const FIELD_MARK: &str = "operator-core/field";

/// The annotation that names the `Owned` field whose `apply_only` has listed a child.
pub(super) const LISTED_MARK: &str = "operator-core/listed-by";

/// The annotation of a child that is never pruned. Its value is `false`.
pub(super) const PRUNE_MARK: &str = "operator-core/prune";

/// The annotations that a child needs. Most children need few: the child's name usually identifies its owner, and a
/// controller usually has only one `Owned` field for a kind.
pub(super) fn marks(
    child: &Target,
    field: &ChildField,
    owner: &OwnerReference,
    method: ApplyMethod,
) -> Vec<ChildAnnotation> {
    let after_owners_name = child.key.name().strip_prefix(&owner.name);
    let is_named_after_owner =
        after_owners_name.is_some_and(|rest| rest.is_empty() || rest.starts_with(['-', '.']));
    let is_inside_owner = owner.kind == "Namespace" && child.key.namespace() == Some(&owner.name);
    // A later run may return between the `apply_only` and this `apply`. That run would seem not to want the child, and
    // would prune it.
    let could_be_passed_over = method == ApplyMethod::Apply
        && child.kind.holds_data()
        && child.cx.children().as_ref().is_some_and(|log| log.has_request_for(child.kind, &owner.uid));
    let marks = [
        (!is_named_after_owner && !is_inside_owner).then(|| ChildAnnotation {
            key: OWNER_MARK,
            value: mark_of(owner),
            is_urgent: child.kind.holds_data(),
        }),
        (field.siblings.lock().len() > 1).then(|| ChildAnnotation {
            key: FIELD_MARK,
            value: field.name.clone(),
            is_urgent: true,
        }),
        (method == ApplyMethod::ApplyOnly && !child.kind.holds_data()).then(|| ChildAnnotation {
            key: LISTED_MARK,
            value: field.name.clone(),
            is_urgent: false,
        }),
        could_be_passed_over.then(|| ChildAnnotation {
            key: PRUNE_MARK,
            value: "false".into(),
            is_urgent: true,
        }),
    ];
    marks.into_iter().flatten().collect()
}

fn mark_of(owner: &OwnerReference) -> String {
    format!("{}/{}", owner.kind, owner.name)
}

pub(crate) fn controller_among(references: &[OwnerReference]) -> Option<&OwnerReference> {
    references.iter().find(|reference| reference.controller == Some(true))
}

pub(crate) fn controller_of(child: &Record) -> Option<OwnerReference> {
    controller_among(&child.field::<Vec<_>>(&["metadata", "ownerReferences"])?).cloned()
}

/// Whether the controller of `cx` has applied `record` as a child of the owner with the given UID.
pub(super) fn is_applied_for(record: &Record, cx: &LiveCx, uid: &str) -> bool {
    record.applied_by(cx.manager(), false).is_some()
        && controller_of(record).is_some_and(|holder| holder.uid == uid)
}

impl Child<'_> {
    /// Fails if `current` belongs to someone else. Returns false if `current` is to be left alone for now.
    pub(super) async fn may_write(&self, current: &Record) -> Result<bool, ClusterError> {
        let (target, owner) = (self.target(), &self.owner.reference);
        let has_owners_name =
            |holder: &OwnerReference| holder.kind == owner.kind && holder.name == owner.name;
        let reason = match &controller_of(current) {
            // Another program may have created the child for the same owner, such as an earlier implementation of the
            // operator.
            Some(holder) if holder.uid == owner.uid => match self.other_applying_controller(current) {
                Some(other) => format!("the controller {other} applies it. Choose another name"),
                None => return Ok(true),
            },
            Some(holder) if !has_owners_name(holder) => {
                format!("it belongs to {} {}. Choose another name", holder.kind, holder.name)
            }
            _ if current.applied_by(target.cx.manager(), false).is_some() => {
                match current.annotation(OWNER_MARK) {
                    Some(mark) if mark != mark_of(owner) => format!(
                        "it was made for {mark:?}. Choose another name, or hand it over by removing its annotation {OWNER_MARK}"
                    ),
                    _ => return Ok(!current.deleting && Box::pin(self.is_owner_alive()).await?),
                }
            }
            Some(holder) => {
                format!(
                    "it still belongs to an earlier {} {}. Wait for the garbage collector",
                    holder.kind, holder.name
                )
            }
            None => format!(
                "it exists, and {} {} does not own it. Choose another name, or hand it over by giving it a controller \
                 reference to that owner",
                owner.kind, owner.name
            ),
        };
        Err(target.error(ErrorKind::NotOwned, reason))
    }

    /// The field manager of another controller of this operator that has applied the child's owner references. `None`
    /// if our controller has applied them too.
    fn other_applying_controller(&self, current: &Record) -> Option<&str> {
        let cx = self.target().cx;
        let applies_it = |manager: &str| {
            current
                .applied_by(manager, false)
                .is_some_and(|applied| applied.fields.contains("f:ownerReferences"))
        };
        cx.term()
            .replica()
            .managers
            .iter()
            .map(|manager| &**manager)
            .find(|manager| applies_it(manager))
            .filter(|_| !applies_it(cx.manager()))
    }

    /// Reads the owner live, since the cache may not show yet that the owner is being deleted with `--cascade=orphan`.
    /// Adopting the orphaned child then would make the garbage collector delete the child after all.
    async fn is_owner_alive(&self) -> Result<bool, ClusterError> {
        let owner =
            self.target().cx.reader().read_live(&self.owner.kind, &ObjectKey::of(self.owner.meta)).await?;
        Ok(owner.is_some_and(|owner| *owner.uid == *self.owner.reference.uid && !owner.deleting))
    }
}
