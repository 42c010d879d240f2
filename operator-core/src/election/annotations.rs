//! What the holder of a Lease keeps in that Lease's annotations. The holder edits them here, and the election driver
//! writes them with the next renewal, which it sends at once if anything was added.

use std::collections::BTreeMap;

use tokio::sync::watch;

use super::groups::StoredGroups;
use crate::types::ObjectKey;

/// The keys of groups. It is on the lock, and on the Lease of each replica that works on shards.
pub(crate) const GROUPS: &str = "operator-core/groups";
/// On the lock: the namespaces that a selector has chosen so far.
pub(crate) const NAMESPACES: &str = "operator-core/namespaces";
/// On the lock: which replica has which shards.
pub(crate) const ASSIGNMENT: &str = "operator-core/shards";
/// On a replica's own Lease: what it has done about its shards.
pub(crate) const REPORT: &str = "operator-core/report";

/// A number that grows with each change that has to be stored soon.
pub(crate) type Revision = u64;

#[derive(Default)]
pub(crate) struct LeaseAnnotations(watch::Sender<AnnotationsState>);

#[derive(Default)]
struct AnnotationsState {
    groups: StoredGroups,
    /// The other annotations. `None` removes one.
    texts: BTreeMap<&'static str, Option<String>>,
    wanted: Revision,
    stored: Revision,
}

impl LeaseAnnotations {
    /// Starts from the annotations that the Lease has.
    pub(super) fn read<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Self {
        let texts = [NAMESPACES, ASSIGNMENT].map(|name| (name, annotation(name).map(str::to_owned))).into();
        let groups = StoredGroups::parse(annotation(GROUPS));
        Self(watch::Sender::new(AnnotationsState { groups, texts, ..AnnotationsState::default() }))
    }

    pub(crate) fn get(&self, name: &str) -> Option<String> {
        self.0.borrow().texts.get(name)?.clone()
    }

    /// Returns the revision that includes the change.
    pub(crate) fn set(&self, name: &'static str, text: Option<String>) -> Revision {
        self.edit(|state| state.texts.insert(name, text.clone()).flatten() != text)
    }

    pub(crate) fn groups_of(&self, hook: &str) -> Vec<ObjectKey> {
        self.0.borrow().groups.of(hook)
    }

    /// Returns the revision that includes the keys which `edit` has added. A removal waits for the next regular
    /// renewal.
    pub(crate) fn edit_groups(&self, edit: impl FnOnce(&mut StoredGroups)) -> Revision {
        let mut has_filled_up = false;
        let revision = self.edit(|AnnotationsState { groups, .. }| {
            let (additions, was_full) = (groups.additions, groups.is_full);
            edit(groups);
            has_filled_up = groups.is_full && !was_full;
            groups.additions > additions
        });
        if has_filled_up {
            tracing::warn!(
                "the Lease has no room for the keys of more groups, so a further one is not run if it empties while no \
                 replica leads. Group by the `Key` of an object that exists, which needs no room"
            );
        }
        revision
    }

    /// `edit` returns whether the change has to be stored soon.
    fn edit(&self, edit: impl FnOnce(&mut AnnotationsState) -> bool) -> Revision {
        self.0.send_if_modified(|state| {
            let is_urgent = edit(state);
            state.wanted += u64::from(is_urgent);
            is_urgent
        });
        self.0.borrow().wanted
    }

    pub(crate) async fn until_stored(&self, revision: Revision) {
        let _ = self.0.subscribe().wait_for(|state| state.stored >= revision).await;
    }

    /// Waits until there is an unstored change that came after `revision`, and returns the revision that includes it.
    pub(super) async fn changed_after(&self, revision: Revision) -> Revision {
        let is_changed = |state: &AnnotationsState| state.wanted > revision.max(state.stored);
        self.0.subscribe().wait_for(is_changed).await.map_or(revision, |state| state.wanted)
    }

    /// The current revision, and the text of each annotation.
    pub(super) fn snapshot(&self) -> (Revision, BTreeMap<&'static str, Option<String>>) {
        let state = self.0.borrow();
        (state.wanted, state.texts.clone().into_iter().chain([(GROUPS, state.groups.text())]).collect())
    }

    pub(super) fn confirm(&self, revision: Revision) {
        self.0.send_if_modified(|state| std::mem::replace(&mut state.stored, revision) != revision);
    }
}
