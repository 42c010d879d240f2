//! Keeps track of the objects that a run should have seen and could not.

use std::time::Duration;

use super::{AnyCx, LiveCx, Unseen};
use crate::queue::ReadScope;

impl LiveCx {
    pub(crate) fn note_unseen(&self, objects: Unseen) {
        let mut unseen = self.0.unseen.lock();
        if !unseen.contains(&objects) {
            unseen.push(objects);
        }
    }

    /// Forgets that `objects` were unseen, because the hook has asked for them and decides itself about their children.
    pub(crate) fn clear_unseen(&self, objects: Unseen) {
        self.0.unseen.lock().retain(|known| *known != objects);
    }

    /// Whether the hook has gone on without the result of its work in a member cluster.
    pub(crate) fn has_missed_a_member(&self) -> bool {
        self.0.unseen.lock().contains(&Unseen::Member)
    }

    /// Describes the objects that the hook could not see, if any, and subscribes the key so that it runs again when
    /// they become visible.
    pub(crate) fn depend_on_unseen(&self) -> Option<String> {
        match self.visit() {
            // What one member has missed cannot have affected the work that ran in the others at the same time.
            Some(visit) => {
                visit.home.depend_on(|unseen| *unseen != Unseen::Member || visit.purpose.follows_a_miss)
            }
            None => self.depend_on(|_| true),
        }
    }

    fn depend_on(&self, is_meant: impl Fn(&Unseen) -> bool) -> Option<String> {
        let unseen = Vec::from_iter(self.0.unseen.lock().iter().copied().filter(is_meant));
        let reasons = unseen.into_iter().map(|objects| match objects {
            Unseen::Undecoded(store) => {
                self.reader().depend(store, ReadScope::Undecodable);
                let store = self.term().caches().store(store);
                // The last undecodable object may have been fixed or deleted before the key subscribed.
                if store.read(|store| store.never_decoded().next().is_none()) {
                    self.with_run(|run| run.rerun_after(Duration::ZERO));
                }
                let kind = &store.kind.kind;
                format!("a {kind} that does not decode may be a member of the group. Correct it, or read `group.undecodable` in the hook")
            }
            Unseen::DeniedNamespace(store) => {
                self.reader().depend(store, ReadScope::State);
                "the hook reads all watched namespaces, and one of them is forbidden. Grant the role there, or take it out of --watch-namespace".into()
            }
            Unseen::Member => "the hook has no result from one of the member clusters".into(),
            Unseen::RetiredMembers(store) => {
                self.reader().depend(store, ReadScope::All);
                "the group has members in a namespace that no longer matches --watch-namespace-selector. Delete them, or label the namespace again".into()
            }
        });
        reasons.reduce(|first, _| first)
    }
}
