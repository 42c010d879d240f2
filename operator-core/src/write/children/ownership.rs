//! Decides which owner an existing object belongs to, and when a child that has lost its owner is taken back.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{Child, Link};
use crate::{
    cache::Record,
    context::{AnyCx, LiveCx},
    types::{ClusterError, ErrorKind, ObjectKey, marks},
};

/// Why an owner may write an existing object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// The object is the owner's child.
    Current,
    /// The object was made for an owner of the same kind and name.
    Returning,
    /// The object belongs to nobody, and the field has `adopt`.
    Adoptable,
}

pub(crate) fn controller_among(references: &[OwnerReference]) -> Option<&OwnerReference> {
    references.iter().find(|reference| reference.controller == Some(true))
}

pub(crate) fn controller_of(child: &Record) -> Option<OwnerReference> {
    controller_among(&child.field::<Vec<_>>(&["metadata", "ownerReferences"])?).cloned()
}

/// Whether the controller of `cx` has applied `record` as a child of the owner with the given UID.
pub(super) fn is_applied_for(record: &Record, cx: &LiveCx, uid: &str) -> bool {
    record.applied_by(cx.manager(), false).is_some() && goes_with(record, uid)
}

/// Whether `record` is to be deleted with the owner that has the given UID.
///
/// The label counts only beside [`marks::BELONGS_TO`]. A set's child keeps the label when it is orphaned.
pub(super) fn goes_with(record: &Record, uid: &str) -> bool {
    match controller_of(record) {
        Some(holder) => holder.uid == uid,
        None => record.label(marks::OWNER_UID) == Some(uid) && record.annotation(marks::BELONGS_TO).is_some(),
    }
}

impl Child<'_> {
    /// Fails if `current` belongs to someone else. Returns false if `current` is to be left alone for now.
    pub(super) async fn may_write(&self, current: &Record) -> Result<bool, ClusterError> {
        match self.claim(current)? {
            Claim::Current => Ok(true),
            Claim::Returning | Claim::Adoptable => {
                Ok(!current.deleting && Box::pin(self.is_owner_alive()).await?)
            }
        }
    }

    /// Fails if `current` belongs to someone else.
    pub(super) fn claim(&self, current: &Record) -> Result<Claim, ClusterError> {
        let claim =
            self.claim_or_reason(current).and_then(|claim| match self.other_writing_controller(current) {
                Some(other) => Err(format!("the controller {other} applies it. Choose another name")),
                None => Ok(claim),
            });
        claim.map_err(|reason| self.target().error(ErrorKind::NotOwned, reason))
    }

    fn claim_or_reason(&self, current: &Record) -> Result<Claim, String> {
        let (owner, holder) = (&self.owner.reference, controller_of(current));
        match &holder {
            // Another program may have created the child for the same owner, such as an earlier implementation of the
            // operator.
            Some(holder) if holder.uid == owner.uid => return Ok(Claim::Current),
            // A reference never leads into another namespace, so this one cannot mean an earlier form of our owner.
            Some(holder)
                if (&holder.kind, &holder.name) != (&owner.kind, &owner.name) || !self.could_refer() =>
            {
                return Err(format!("it belongs to {} {}. Choose another name", holder.kind, holder.name));
            }
            _ => {}
        }
        let made_for_another = |key: &str, mark: &str| {
            format!(
                "it was made for {mark:?}. Choose another name, or, once that owner no longer applies it, \
                 hand it over by removing its annotation {key}"
            )
        };
        if let Some(mark) = current.annotation(marks::BELONGS_TO) {
            let wanted_label = (self.link == Link::Label).then_some(&*owner.uid);
            let is_linked = self.link != Link::Reference
                && holder.is_none()
                && current.label(marks::OWNER_UID) == wanted_label;
            return match mark == self.owner.mark_on(&self.target().key) {
                true => Ok(if is_linked { Claim::Current } else { Claim::Returning }),
                false if current.label(marks::OWNER_UID).is_some() => {
                    Err(format!("it belongs to {mark:?}. Choose another name"))
                }
                false => Err(made_for_another(marks::BELONGS_TO, &mark)),
            };
        }
        let is_ours = current.applied_by(self.target().cx.manager(), false).is_some();
        match (current.annotation(marks::OWNER), holder) {
            (Some(mark), _) if (is_ours || self.field.policy.adopts) && mark != self.owner_mark() => {
                Err(made_for_another(marks::OWNER, &mark))
            }
            _ if is_ours && self.could_refer() => Ok(Claim::Returning),
            (_, Some(holder)) => Err(format!(
                "it still belongs to an earlier {} {}. Wait for the garbage collector",
                holder.kind, holder.name
            )),
            _ if self.field.policy.adopts => Ok(Claim::Adoptable),
            _ => Err(format!(
                "it exists, and {} {} does not own it. Choose another name, or take it over with `#[handle(adopt)]`",
                owner.kind, owner.name
            )),
        }
    }

    fn could_refer(&self) -> bool {
        self.owner.can_be_referred_to_by(&self.target().key)
    }

    /// The field manager of another controller of this operator that has tied the child to its owner. `None` if our
    /// controller has done so too.
    fn other_writing_controller(&self, current: &Record) -> Option<&str> {
        let cx = self.target().cx;
        let has_linked_it = |manager: &str| {
            current.managed(false).filter(|entry| *entry.manager == *manager).any(|entry| {
                (entry.is_apply && entry.mentions("f:ownerReferences")) || entry.mentions(marks::BELONGS_TO)
            })
        };
        let managers = cx.term().replica().managers.iter().map(|manager| &**manager);
        managers.filter(|_| !has_linked_it(cx.manager())).find(|manager| has_linked_it(manager))
    }

    /// Reads the owner live, since the cache may not show yet that the owner is being deleted with `--cascade=orphan`.
    /// Adopting the orphaned child then would make the garbage collector delete the child after all.
    async fn is_owner_alive(&self) -> Result<bool, ClusterError> {
        let owner =
            self.owner.cx.reader().read_live(&self.owner.kind, &ObjectKey::of(self.owner.meta)).await?;
        Ok(owner.is_some_and(|owner| *owner.uid == *self.owner.uid() && !owner.deleting))
    }
}
