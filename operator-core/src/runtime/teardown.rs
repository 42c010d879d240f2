//! The finalizer with which the runtime deletes the children that the garbage collector cannot be left to delete.

use std::sync::Arc;

use super::reconcile::{OrOutcome, Reconciliation, hooks_finalizer};
use crate::{
    cache::{Entry, Record},
    controller::ObjectHooks,
    queue::Outcome,
    types::{Digest, marks},
    write::children::{remote, teardown},
};

impl Reconciliation<'_> {
    /// Deletes the children of an owner that is being deleted, once the hooks' own finalizers no longer need them.
    ///
    /// This also runs for a controller that no longer makes such children, since an earlier release may have left the
    /// finalizer.
    pub(super) async fn finalize_children(&self, hooks: &ObjectHooks, seen: &Entry) -> OrOutcome<()> {
        let is_due = |owner: &Arc<Entry>| {
            owner.record.deleting
                && self.has_our_finalizer(hooks, owner)
                && hooks_finalizer(hooks, owner).is_none()
        };
        let Some(owner) = self.newest_of(hooks, seen).filter(is_due) else { return Ok(()) };
        let owner = &owner.record;
        let keeps_children =
            owner.orphans_children || self.cx.term().memory().orphaning.contains(&Digest::of(&*owner.uid));
        if keeps_children {
            self.remove_childrens_finalizer(owner).await
        } else {
            self.tear_down(owner).await
        }
    }

    /// The finalizer stays on a deselected owner that keeps a child, so that the child still goes with its owner.
    pub(super) async fn tear_down(&self, owner: &Record) -> OrOutcome<()> {
        let (fields, set_kinds) = (&self.spec.child_fields, &self.spec.set_kinds);
        let with_kind = (&self.store().kind, owner);
        let torn_down = async {
            // The children in the members may need those at home, such as their credentials, until they are gone.
            let has_kept_any = remote::tear_down(self.cx, &self.spec.remote, with_kind).await?;
            Ok(teardown::run(self.cx, fields, set_kinds, with_kind).await? || has_kept_any)
        };
        let torn_down = self.cx.unless_cancelled(torn_down).await.ok_or(Outcome::Interrupted)?;
        let has_kept_any = torn_down.map_err(|error| self.request_failure("deleting the children", error))?;
        if has_kept_any && !owner.deleting {
            return Ok(());
        }
        self.remove_childrens_finalizer(owner).await
    }

    async fn remove_childrens_finalizer(&self, owner: &Record) -> OrOutcome<()> {
        let name = marks::finalizer_of(self.cx.manager());
        if !owner.finalizers().contains(&name) {
            return Ok(());
        }
        let removed = self.target().remove_finalizer(&owner.uid, &name).await;
        removed.map_err(|error| self.request_failure("removing the finalizer", error))
    }
}
