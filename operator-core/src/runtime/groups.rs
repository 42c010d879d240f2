//! The run of one group, and the groups that the Lease remembers so that they run once they are empty.

use std::sync::Arc;

use super::{
    run::{Run, Step},
    worker::Worker,
};
use crate::{
    cache::catalog::Caches,
    context::{child_log::BlindSpot, reader::AnyCx},
    controller::{
        blueprint::{Hook, LanePlan},
        group::Members,
    },
    queue::{
        scheduler::Outcome,
        triggers::{Keys, Standing},
    },
    vocabulary::{cause::Cause, digest, key::ObjectKey},
};

impl LanePlan {
    /// The name under which the Lease has this hook's groups. It changes with what the hook watches, since a group whose
    /// members are out of sight is not empty.
    pub(super) fn stored_name(&self, caches: &Caches) -> String {
        let store = caches.store(self.trigger.store);
        let (source, namespaces) =
            (store.source.to_string(), store.feeds.iter().filter_map(|feed| feed.shard.as_deref()));
        let view = digest::of_lines(namespaces.chain([source.as_str()]));
        format!("{}/{view:016x}/{}", self.address.controller, self.ordinal)
    }

    /// Whether the group exists even with no members.
    fn is_standing(&self, caches: &Caches, key: &ObjectKey) -> bool {
        match &self.trigger.keys {
            Keys::Groups { standing: Standing::One(_), .. } => true,
            Keys::Groups { standing: Standing::PerObject(named), .. } => {
                let named = caches.store(*named);
                named.record(key).is_some() && !caches.namespaces.leave_out(&named.kind, key)
            }
            Keys::Groups { standing: Standing::None, .. } | Keys::Objects { .. } => false,
        }
    }
}

impl Worker {
    /// Has the Lease remember all the present groups in one write, and returns every group that it remembers.
    pub(super) fn stored_groups(&self, plan: &LanePlan) -> Vec<ObjectKey> {
        let term = &self.author.term;
        let (Some(stored), Keys::Groups { grouping, .. }) = (&term.groups, &plan.trigger.keys) else {
            return Vec::new();
        };
        let present = term
            .caches
            .store(plan.trigger.store)
            .read(|store| Vec::from_iter(store.groups(*grouping).cloned()));
        let name = plan.stored_name(&term.caches);
        stored.add(&name, present.iter().filter(|key| !plan.is_standing(&term.caches, key)));
        stored.of(&name)
    }
}

impl Run<'_> {
    pub(super) async fn run_group(&self, hook: &Hook<Members, ()>) -> Step<Outcome> {
        let Keys::Groups { grouping, .. } = &self.plan.trigger.keys else { return Ok(Outcome::Gone) };
        let (term, key, store) = (self.cx.term(), &self.task.key, self.store());
        let armed = self.arm(hook).await?;
        // A member can be in another namespace than its key.
        self.cx.reader().note_denied_namespaces(store);
        // Both in one read, so that an object which is mended just now is in one or the other.
        let (entries, undecoded): (Vec<_>, Vec<_>) = store.read(|store| {
            (store.members(*grouping, key).cloned().collect(), store.never_decoded().cloned().collect())
        });
        let (is_empty, is_standing) = (entries.is_empty(), self.plan.is_standing(&term.caches, key));
        if !undecoded.is_empty() {
            self.cx.note_blind_spot(BlindSpot::Undecoded(store.id));
        }
        if is_empty && !is_standing {
            if self.was_woken_outside_its_namespaces() {
                return Ok(Outcome::Gone);
            }
            // The last leader may have known as a member what this one cannot see.
            if let Some(error) = self.cx.await_blind_spots().filter(|_| self.cx.is_first_pass()) {
                return Ok(Outcome::Stalled {
                    error: format!("the group may not be empty: {error}"),
                    every: None,
                });
            }
        }
        let stored = term.groups.as_ref().filter(|_| is_empty || !is_standing);
        let stored = stored.map(|stored| (stored, self.plan.stored_name(&term.caches)));
        if let Some((stored, name)) = stored.as_ref().filter(|_| !is_empty) {
            self.cx
                .unless_cancelled(stored.stored(stored.add(name, [key])))
                .await
                .ok_or(Outcome::Interrupted)?;
        }
        self.cx.meters().group_members.observe(entries.len() as f64);
        let members = Members { key: key.clone(), entries, undecoded: Arc::from(undecoded), store: store.id };
        self.call("reconcile_all", hook, armed, members).await?;

        if !is_empty || is_standing {
            return Ok(Outcome::Done { every: self.plan.every });
        } else if self.cx.await_blind_spots().is_some() || self.cx.has_postponed_a_write() {
            return Ok(Outcome::Done { every: None });
        }
        stored.iter().for_each(|(stored, name)| stored.remove(name, key));
        Ok(Outcome::Gone)
    }

    /// A `Waker` can name any key. A hook would take one whose members it cannot see for a group that has emptied.
    fn was_woken_outside_its_namespaces(&self) -> bool {
        let (caches, key) = (&self.cx.term().caches, &self.task.key);
        let Keys::Groups { standing: Standing::PerObject(named), .. } = &self.plan.trigger.keys else {
            return false;
        };
        let is_outside = caches.namespaces.leave_out(&caches.store(*named).kind, key)
            || (key.namespace().is_some() && self.store().check_watched(key.namespace()).is_err());
        is_outside
            && self.cx.keyed().is_some_and(|(_, ticket)| {
                ticket.cause == Cause::Outside && !ticket.has_other_causes && ticket.attempt == 1
            })
    }
}
