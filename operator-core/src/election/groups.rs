//! The keys of the groups that have had members, which are kept in an annotation of a Lease.
//!
//! Without this annotation, the next leader could not know of a group whose last member was deleted
//! while no replica led.

use std::collections::{BTreeMap, BTreeSet};

use crate::types::ObjectKey;

/// The annotations of an object are limited to 256 KiB in total, and this annotation is sent with each renewal.
const MAX_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct StoredGroups {
    /// For each hook, each key as `NAMESPACE/NAME`, where the namespace can be empty.
    keys: BTreeMap<String, BTreeSet<String>>,
    bytes: usize,
    /// How many keys have been added since the annotation was parsed.
    pub(super) additions: u64,
    /// Whether a key has been left out for lack of room.
    pub(super) is_full: bool,
}

impl StoredGroups {
    /// An annotation that cannot be parsed counts as empty.
    pub(crate) fn parse(annotation: Option<&str>) -> Self {
        let keys = annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let mut groups = Self { keys, ..Self::default() };
        groups.count_bytes();
        groups
    }

    /// The text of the annotation, or `None` if there are no keys.
    pub(super) fn text(&self) -> Option<String> {
        serde_json::to_string(&self.keys).ok().filter(|_| !self.keys.is_empty())
    }

    pub(crate) fn of(&self, hook: &str) -> Vec<ObjectKey> {
        self.keys.get(hook).into_iter().flatten().filter_map(|key| decode_key(key)).collect()
    }

    pub(crate) fn has(&self, hook: &str, key: &ObjectKey) -> bool {
        self.keys.get(hook).is_some_and(|known| known.contains(&encode_key(key)))
    }

    /// Adds `key`, if there is room for it.
    pub(crate) fn add(&mut self, hook: &str, key: &ObjectKey) {
        let size = size_of(&encode_key(key));
        if self.has(hook, key) {
        } else if self.bytes + size > MAX_BYTES {
            self.is_full = true;
        } else {
            (self.bytes, self.additions) = (self.bytes + size, self.additions + 1);
            self.keys.entry(hook.into()).or_default().insert(encode_key(key));
        }
    }

    /// Adds the keys of `other` that are wanted.
    pub(crate) fn copy(&mut self, other: &Self, is_wanted: impl Fn(&str, &ObjectKey) -> bool) {
        for hook in other.keys.keys() {
            other.of(hook).iter().filter(|key| is_wanted(hook, key)).for_each(|key| self.add(hook, key));
        }
    }

    pub(crate) fn remove(&mut self, hook: &str, key: &ObjectKey) {
        if self.keys.get_mut(hook).is_some_and(|keys| keys.remove(&encode_key(key))) {
            self.bytes -= size_of(&encode_key(key));
            self.keys.retain(|_, keys| !keys.is_empty());
        }
    }

    pub(crate) fn retain(&mut self, is_kept: impl Fn(&str, &ObjectKey) -> bool) {
        self.keys.retain(|hook, keys| {
            keys.retain(|key| decode_key(key).is_some_and(|key| is_kept(hook, &key)));
            !keys.is_empty()
        });
        self.count_bytes();
    }

    fn count_bytes(&mut self) {
        self.bytes = self.keys.values().flatten().map(|key| size_of(key)).sum();
    }
}

fn encode_key(key: &ObjectKey) -> String {
    format!("{}/{}", key.namespace().unwrap_or_default(), key.name())
}

fn decode_key(text: &str) -> Option<ObjectKey> {
    text.split_once('/').map(|(namespace, name)| ObjectKey::new(Some(namespace), name))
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
        let (mut groups, keys) =
            (StoredGroups::default(), [ObjectKey::new(None, r#""a/b""#), ObjectKey::new(Some("x"), "y")]);
        keys.iter().for_each(|key| groups.add("hook", key));
        let text = groups.text();
        assert_eq!(text.as_deref(), Some(r#"{"hook":["/\"a/b\"","x/y"]}"#));
        assert_eq!(StoredGroups::parse(text.as_deref()).of("hook"), keys);

        (0..20_000).for_each(|number| groups.add("hook", &ObjectKey::new(None, &format!("\"{number}\""))));
        assert!((MAX_BYTES - 20..MAX_BYTES + 20).contains(&groups.text().unwrap().len()));
    }
}
