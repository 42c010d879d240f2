//! Runs one group. The keys of groups are stored on the Lease, so that a group which empties while no replica leads
//! still gets a last run.

use std::{sync::Arc, time::Duration};

use super::{
    controller::ControllerDriver,
    reconcile::{OrOutcome, Reconciliation},
};
use crate::{
    cache::{Caches, Entry, GroupingId, NamespaceStanding},
    context::{AnyCx, Unseen},
    controller::{GroupMembers, Hook, QueuePlan},
    queue::{Keys, Outcome, PermanentGroups, ReadScope},
    term::Term,
    types::{Cause, ObjectKey, digest},
};

/// What separates a hook's name from the UID of a member cluster, in the name under which its groups there are stored.
pub(super) const IN_MEMBER: char = '@';

impl QueuePlan {
    /// The name under which this hook's groups are stored on the Lease. The name changes with what the hook watches,
    /// because a group whose members are no longer watched must not be taken for empty.
    pub(super) fn stored_name(&self, caches: &Caches) -> String {
        let store = caches.store(self.trigger.store);
        let source = store.source.to_string();
        let namespaces = store.informers.iter().filter_map(|informer| informer.scope.as_deref());
        let selector = store.selected_namespaces().map(|selected| selected.selector.to_string());
        let view = digest::of_lines(namespaces.chain(selector.as_deref()).chain([source.as_str()]));
        format!("{}/{view:016x}/{}", self.address.controller, self.ordinal)
    }

    fn stored_name_in(&self, term: &Term) -> String {
        let mut name = self.stored_name(term.caches());
        name.extend(term.member_cluster().map(|cluster| format!("{IN_MEMBER}{}", cluster.uid)));
        name
    }
}

impl ControllerDriver {
    /// Adds all the current groups to the Lease in one write, and returns every group that is stored for this hook.
    pub(super) fn stored_groups(&self, plan: &QueuePlan) -> Vec<ObjectKey> {
        let term = self.term();
        let (Some(annotations), Keys::Groups { .. }) = (term.annotations(), &plan.trigger.keys) else {
            return Vec::new();
        };
        let (mut present, name) = (term.groups_with_members(&plan.trigger), plan.stored_name_in(term));
        present.retain(|key| !term.is_permanent_group(&plan.trigger, key));
        annotations.edit_groups(|stored| present.iter().for_each(|key| stored.add(&name, key)));
        annotations.groups_of(&name)
    }
}

impl Reconciliation<'_> {
    pub(super) async fn run_group(&self, hook: &Hook<GroupMembers, ()>) -> OrOutcome<Outcome> {
        let Keys::Groups { grouping, .. } = &self.plan.trigger.keys else { return Ok(Outcome::Gone) };
        let (term, key, store) = (self.cx.term(), &self.queue_key.key, self.store());
        let prepared = self.prepare(hook).await?;
        // A member can be in another namespace than its key.
        self.cx.reader().note_denied_namespaces(store);
        // Get both lists in one read, so that an object which is being corrected just now is in one of them.
        let (mut entries, mut undecoded): (Vec<Arc<Entry>>, Vec<Arc<Entry>>) = store.read(|store| {
            (store.members(*grouping, key).cloned().collect(), store.never_decoded().cloned().collect())
        });
        // Read each standing once, since a namespace can leave at any moment.
        let mut has_retired_members = false;
        entries.retain(|entry| {
            let standing = store.standing_of(&entry.record.key);
            has_retired_members |= standing == NamespaceStanding::Retired;
            standing == NamespaceStanding::Served
        });
        undecoded.retain(|entry| store.standing_of(&entry.record.key) == NamespaceStanding::Served);
        if has_retired_members {
            self.cx.note_unseen(Unseen::RetiredMembers(store.id));
        }
        let (is_empty, is_permanent) = (entries.is_empty(), term.is_permanent_group(&self.plan.trigger, key));
        if !undecoded.is_empty() {
            self.cx.note_unseen(Unseen::Undecoded(store.id));
        }
        if is_empty && !is_permanent {
            self.cx.mark_last_hook();
            if has_retired_members || self.names_an_unselected_namespace() {
                return Ok(self.await_hidden_members(*grouping, has_retired_members));
            }
            if !self.late_writes().is_empty() {
                // Other keys need the controller's state meanwhile, and the group may get members again.
                drop(prepared);
                self.wait_out_late_writes().await?;
                return Box::pin(self.run_group(hook)).await;
            }
            if self.was_woken_outside_its_namespaces() {
                return Ok(Outcome::Gone);
            }
            // An object that this leader cannot see may have been a member under the previous leader.
            if let Some(error) = self.cx.depend_on_unseen().filter(|_| self.cx.is_first_pass()) {
                return Ok(Outcome::Stalled {
                    error: format!("the group may not be empty: {error}"),
                    every: None,
                });
            }
        }
        let stored = term.annotations().filter(|_| is_empty || !is_permanent);
        let stored = stored.map(|stored| (stored, self.plan.stored_name_in(term)));
        if let Some((stored, name)) = stored.as_ref().filter(|_| !is_empty) {
            let revision = stored.edit_groups(|groups| groups.add(name, key));
            self.cx.unless_cancelled(stored.until_stored(revision)).await.ok_or(Outcome::Interrupted)?;
        }
        self.cx.meters().group_members.observe(entries.len() as f64);
        let members =
            GroupMembers { key: key.clone(), entries, undecoded: Arc::from(undecoded), store: store.id };
        self.call("reconcile_all", hook, prepared, members).await?;

        if !is_empty || is_permanent {
            return Ok(Outcome::Done { every: self.plan.every });
        } else if self.cx.depend_on_unseen().is_some() || self.cx.has_postponed_a_write() {
            return Ok(Outcome::Done { every: None });
        }
        stored.iter().for_each(|(stored, name)| _ = stored.edit_groups(|groups| groups.remove(name, key)));
        Ok(Outcome::Gone)
    }

    /// Skips a group that only looks empty, because of the namespace selector. If the hook has run for the group, it
    /// still gets its last run once the members are really gone.
    fn await_hidden_members(&self, grouping: GroupingId, has_members: bool) -> Outcome {
        let (term, key, reader) = (self.cx.term(), &self.queue_key.key, self.cx.reader());
        if term
            .annotations()
            .is_some_and(|stored| !stored.groups_of(&self.plan.stored_name_in(term)).contains(key))
        {
            return Outcome::Gone;
        }
        reader.depend_on_selector();
        let members = ReadScope::Indexed(grouping, key.clone());
        // The last member may have gone just before the key subscribed.
        if reader.read(self.store(), members, |store| store.members(grouping, key).next().map(drop)).is_none()
            && has_members
        {
            self.cx.rerun_after(Duration::ZERO);
        }
        Outcome::Done { every: None }
    }

    /// Whether the group's key is that of an object in a namespace that the selector leaves out. The object may exist,
    /// and the group may have members that the hook cannot see.
    fn names_an_unselected_namespace(&self) -> bool {
        let (term, key) = (self.cx.term(), &self.queue_key.key);
        let Keys::Groups { permanent: PermanentGroups::PerObject(named), .. } = &self.plan.trigger.keys
        else {
            return false;
        };
        let standing = term.filter().standing(term.caches().store(*named), key);
        term.caches().selected_namespaces().is_some()
            && matches!(standing, NamespaceStanding::Retired | NamespaceStanding::Foreign)
    }

    /// Whether only a `Waker` woke this key, and the key is outside the watched namespaces. The hook must not run then,
    /// because it cannot see the members and would take the group for empty.
    fn was_woken_outside_its_namespaces(&self) -> bool {
        let key = &self.queue_key.key;
        let Keys::Groups { permanent: PermanentGroups::PerObject(named), .. } = &self.plan.trigger.keys
        else {
            return false;
        };
        let is_outside = !self.cx.term().is_ours(*named, key)
            || (key.namespace().is_some() && self.store().check_watched(key.namespace()).is_err());
        is_outside
            && self.cx.keyed().is_some_and(|(_, item)| {
                item.cause == Cause::Outside && !item.has_other_causes && item.attempt == 1
            })
    }
}
