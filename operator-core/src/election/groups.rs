//! The keys of the groups that have had members, which the leader keeps in an annotation of its Lease.
//!
//! Without this annotation, the next leader could not know of a group whose last member was deleted
//! while no replica led.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::watch;

use crate::types::ObjectKey;

/// The annotations of an object are limited to 256 KiB in total, and this annotation is sent with each renewal.
const MAX_BYTES: usize = 128 << 10;

/// A number that grows each time that keys are added.
pub(crate) type Revision = u64;

/// The keys of groups. A term adds and removes keys, and the election driver writes them to the Lease.
#[derive(Default)]
pub(crate) struct StoredGroups(watch::Sender<GroupsState>);

#[derive(Default)]
struct GroupsState {
    /// For each hook, each key as `NAMESPACE/NAME`, where the namespace can be empty.
    keys: BTreeMap<String, BTreeSet<String>>,
    bytes: usize,
    wanted: Revision,
    stored: Revision,
    is_full: bool,
}

impl StoredGroups {
    /// Parses the annotation. An annotation that cannot be parsed counts as empty.
    pub(super) fn read(annotation: Option<&str>) -> Self {
        let keys: BTreeMap<_, BTreeSet<String>> =
            annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let bytes = keys.values().flatten().map(|key| size_of(key)).sum();
        Self(watch::Sender::new(GroupsState { keys, bytes, ..GroupsState::default() }))
    }

    /// Forgets the groups of every hook that is not in `hooks`.
    pub(crate) fn keep_only(&self, hooks: &[String]) {
        self.0.send_modify(|state| {
            state.keys.retain(|hook, _| hooks.contains(hook));
            state.bytes = state.keys.values().flatten().map(|key| size_of(key)).sum();
        });
    }

    pub(crate) fn of(&self, hook: &str) -> Vec<ObjectKey> {
        let state = self.0.borrow();
        let keys = state.keys.get(hook).into_iter().flatten().filter_map(|key| key.split_once('/'));
        keys.map(|(namespace, name)| ObjectKey::new(Some(namespace).filter(|name| !name.is_empty()), name))
            .collect()
    }

    /// Adds as many of `keys` as there is room for, and returns the revision that includes them.
    pub(crate) fn add<'a>(&self, hook: &str, keys: impl IntoIterator<Item = &'a ObjectKey>) -> Revision {
        let mut has_filled_up = false;
        self.0.send_if_modified(|state| {
            let before = state.wanted;
            for key in keys.into_iter().map(encode_key) {
                if state.keys.get(hook).is_some_and(|known| known.contains(&key)) {
                } else if state.bytes + size_of(&key) > MAX_BYTES {
                    has_filled_up |= !std::mem::replace(&mut state.is_full, true);
                } else {
                    (state.bytes, state.wanted) = (state.bytes + size_of(&key), before + 1);
                    state.keys.entry(hook.into()).or_default().insert(key);
                }
            }
            state.wanted > before
        });
        if has_filled_up {
            tracing::warn!(
                "the Lease has no room for the keys of more groups, so a further one is not run if it empties while no \
                 replica leads. Group by the `Key` of an object that exists, which needs no room"
            );
        }
        self.0.borrow().wanted
    }

    /// Removes a key. The removal is written with the next regular renewal.
    pub(crate) fn remove(&self, hook: &str, key: &ObjectKey) {
        self.0.send_if_modified(|state| {
            if state.keys.get_mut(hook).is_some_and(|keys| keys.remove(&encode_key(key))) {
                state.bytes -= size_of(&encode_key(key));
                state.keys.retain(|_, keys| !keys.is_empty());
            }
            false
        });
    }

    pub(crate) async fn until_stored(&self, revision: Revision) {
        let _ = self.0.subscribe().wait_for(|state| state.stored >= revision).await;
    }

    /// Waits until there is an unstored key that was added after `revision`, and returns the revision that includes it.
    pub(super) async fn added_after(&self, revision: Revision) -> Revision {
        let is_added = |state: &GroupsState| state.wanted > revision.max(state.stored);
        self.0.subscribe().wait_for(is_added).await.map_or(revision, |state| state.wanted)
    }

    /// The current revision and the text of the annotation. The text is `None` if there are no keys.
    pub(super) fn annotation(&self) -> (Revision, Option<String>) {
        let state = self.0.borrow();
        (state.wanted, serde_json::to_string(&state.keys).ok().filter(|_| !state.keys.is_empty()))
    }

    pub(super) fn confirm(&self, revision: Revision) {
        self.0.send_if_modified(|state| std::mem::replace(&mut state.stored, revision) != revision);
    }
}

fn encode_key(key: &ObjectKey) -> String {
    format!("{}/{}", key.namespace().unwrap_or_default(), key.name())
}

/// The size of `key` as an item of a JSON list. Only quotes and backslashes need escaping: a key has no control
/// characters, since its name is either an object's name or JSON.
fn size_of(key: &str) -> usize {
    key.len() + key.matches(['"', '\\']).count() + 3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_back_as_they_were_added_and_the_annotation_stays_within_its_room() {
        let (groups, keys) =
            (StoredGroups::default(), [ObjectKey::new(None, r#""a/b""#), ObjectKey::new(Some("x"), "y")]);
        groups.add("hook", &keys);
        let text = groups.annotation().1;
        assert_eq!(text.as_deref(), Some(r#"{"hook":["/\"a/b\"","x/y"]}"#));
        assert_eq!(StoredGroups::read(text.as_deref()).of("hook"), keys);

        groups.add(
            "hook",
            &Vec::from_iter((0..20_000).map(|number| ObjectKey::new(None, &format!("\"{number}\"")))),
        );
        assert!((MAX_BYTES - 20..MAX_BYTES + 20).contains(&groups.annotation().1.unwrap().len()));
    }
}
