//! The objects of one kind, as one Rust type: a pure state machine.
//!
//! The store has three inputs: lists, watch events, and the server's replies to this process's own requests. A reply is
//! usually ahead of the watch. The store applies a reply immediately, and ignores the older events that the watch
//! delivers afterwards.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry as Slot},
    sync::Arc,
};

use super::{
    entry::{Entry, GroupingId},
    held::HeldObject,
    record::Record,
};
use crate::types::{HashMap, ObjectKey, SmallMap, Version};

/// The namespace that one watch covers. `None` means all namespaces.
pub(crate) type NamespaceScope = Option<Arc<str>>;

/// A change to the object with one key. If `old` and `new` are both present, their UIDs may differ.
#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) key: ObjectKey,
    pub(crate) old: Option<Arc<Entry>>,
    pub(crate) new: Option<Arc<Entry>>,
}

impl Change {
    pub(crate) fn sides(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.old.iter().chain(&self.new)
    }

    /// The object that was deleted, whether or not a new object took its name.
    pub(crate) fn vanished(&self) -> Option<&Arc<Entry>> {
        self.old.as_ref().filter(|old| self.new.as_ref().is_none_or(|new| new.record.uid != old.record.uid))
    }
}

/// A count of the replies that the store has accepted. It tells which replies arrived after a list was requested, and
/// so may be missing from that list.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct ReplyMark(u64);

/// What a reply said about a key, kept until the watch catches up.
struct ReplyAheadOfWatch {
    /// Watch events up to this version are stale.
    version: Version,
    /// The UID of the object if the reply said that it is gone. Every watch event about that UID is stale.
    gone: Option<Box<str>>,
    mark: ReplyMark,
    /// Whether a reply about this key has changed the store's contents. A reply about an object outside the selectors
    /// may change nothing.
    is_shown: bool,
}

impl ReplyAheadOfWatch {
    fn supersedes(&self, record: &Record) -> bool {
        record.version <= self.version || self.gone.as_ref() == Some(&record.uid)
    }
}

#[derive(Default)]
pub(crate) struct Store {
    objects: BTreeMap<ObjectKey, HeldObject>,
    groups: HashMap<GroupingId, BTreeMap<ObjectKey, SmallMap<ObjectKey, Arc<Entry>>>>,
    undecodable: BTreeSet<ObjectKey>,
    ahead: BTreeMap<ObjectKey, ReplyAheadOfWatch>,
    /// The resource version that the watch has reached, for each namespace scope that has been listed.
    progress: BTreeMap<NamespaceScope, Version>,
    /// The namespace scopes for which a list has been requested, each with a version that sorts below all others. This
    /// lets the store accept replies before the first list completes.
    awaited: BTreeMap<NamespaceScope, Version>,
    replies: ReplyMark,
}

impl Store {
    /// The entry of `key`, which may be a stub.
    pub(crate) fn get(&self, key: &ObjectKey) -> Option<Arc<Entry>> {
        self.objects.get_key_value(key).map(|(key, held)| held.entry(key))
    }

    /// The whole entries of one namespace, or of all, in the order of their keys. Stubs are left out.
    pub(crate) fn entries<'a>(&'a self, namespace: Option<&'a str>) -> impl Iterator<Item = &'a Arc<Entry>> {
        self.within(namespace).filter_map(|(_, held)| held.whole())
    }

    pub(crate) fn stubs<'a>(&'a self, namespace: Option<&'a str>) -> impl Iterator<Item = Arc<Entry>> {
        self.within(namespace).filter(|(_, held)| held.whole().is_none()).map(|(key, held)| held.entry(key))
    }

    /// The UID and the resource version of each object, stubs included, in the order of their keys.
    pub(crate) fn stamps<'a>(&'a self, namespace: Option<&'a str>) -> impl Iterator<Item = [&'a str; 2]> {
        self.within(namespace).map(|(_, held)| held.stamp())
    }

    fn within<'a>(
        &'a self,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a HeldObject)> {
        self.objects
            .range(ObjectKey::new(namespace, "")..)
            .take_while(move |(key, _)| key.is_within(namespace))
    }

    /// The entries whose newest version does not decode.
    pub(crate) fn undecodable(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.undecodable.iter().filter_map(|key| self.objects.get(key)?.whole())
    }

    /// The entries of which no version has decoded. They belong to no group.
    pub(crate) fn never_decoded(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.undecodable().filter(|entry| entry.decoded.is_none())
    }

    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    /// The groups that have members.
    pub(crate) fn groups(&self, grouping: GroupingId) -> impl Iterator<Item = &ObjectKey> {
        self.groups.get(&grouping).into_iter().flat_map(BTreeMap::keys)
    }

    pub(crate) fn members(
        &self,
        grouping: GroupingId,
        group: &ObjectKey,
    ) -> impl Iterator<Item = &Arc<Entry>> {
        self.groups.get(&grouping).and_then(|groups| groups.get(group)).into_iter().flat_map(SmallMap::values)
    }

    /// The objects that any grouping has under `group`.
    pub(crate) fn in_any_group<'a>(&'a self, group: &'a ObjectKey) -> impl Iterator<Item = &'a Arc<Entry>> {
        self.groups.values().filter_map(|groups| groups.get(group)).flat_map(SmallMap::values)
    }

    pub(crate) fn count_members(&self, grouping: GroupingId, group: &ObjectKey) -> usize {
        self.groups.get(&grouping).and_then(|groups| groups.get(group)).map_or(0, SmallMap::len)
    }

    /// The key of each object, stubs included.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.objects.keys()
    }

    pub(crate) fn progress(&self, scope: &NamespaceScope) -> Option<&Version> {
        self.progress.get(scope)
    }

    /// A resource version that is at least as new as everything that the store holds in `scope`. Returns `None` while a
    /// deletion is known only from a reply, because its version is unknown until the watch delivers it.
    pub(crate) fn newest_version(&self, scope: &NamespaceScope) -> Option<&Version> {
        let mut replies = self.ahead.iter().filter(|(key, _)| key.is_within(scope.as_deref()));
        replies.try_fold(self.progress(scope)?, |newest, (_, ahead)| match ahead.gone {
            Some(_) => None,
            None if ahead.version > *newest => Some(&ahead.version),
            None => Some(newest),
        })
    }

    /// Like [`progress`](Self::progress), but `None` if a reply has changed the contents of `scope` beyond that
    /// version.
    pub(crate) fn exact_version(&self, scope: &NamespaceScope) -> Option<&Version> {
        let is_ahead =
            self.ahead.iter().any(|(key, ahead)| ahead.is_shown && key.is_within(scope.as_deref()));
        self.progress(scope).filter(|_| !is_ahead)
    }

    /// Call this before requesting a list, and pass the result to [`listed`](Self::listed).
    pub(crate) fn list_requested(&mut self, scope: &NamespaceScope) -> ReplyMark {
        self.awaited.insert(scope.clone(), "".into());
        self.replies
    }

    /// Replaces the contents of `scope` with a complete list, and returns the differences. The new stubs of a first
    /// list are not among them, since no key can have read their absence.
    pub(crate) fn listed(
        &mut self,
        scope: &NamespaceScope,
        objects: Vec<(ObjectKey, HeldObject)>,
        version: Version,
        requested_at: ReplyMark,
    ) -> Vec<Change> {
        let mut listed = BTreeMap::from_iter(objects);
        // The list supersedes every reply from before its request, even if an etcd restore took versions backwards.
        self.ahead.retain(|key, ahead| {
            let still_listed =
                || listed.get(key).is_some_and(|held| ahead.supersedes(&held.entry(key).record));
            let missed = ahead.version > version || (ahead.gone.is_some() && still_listed());
            !key.is_within(scope.as_deref()) || (ahead.mark > requested_at && missed)
        });
        listed.retain(|key, _| !self.ahead.contains_key(key));
        let vanished: Vec<_> = self
            .within(scope.as_deref())
            .map(|(key, _)| key.clone())
            .filter(|key| !listed.contains_key(key) && !self.ahead.contains_key(key))
            .collect();
        let is_first = self.progress.insert(scope.clone(), version).is_none();
        if is_first && self.objects.is_empty() {
            return self.filled_with(listed);
        }
        let mut changes: Vec<_> = vanished.iter().filter_map(|key| self.remove(key)).collect();
        for (key, held) in listed {
            match held {
                HeldObject::Whole(entry) => changes.extend(self.put(entry)),
                stub if is_first && !self.objects.contains_key(&key) => _ = self.objects.insert(key, stub),
                stub => changes.extend(self.put(stub.entry(&key))),
            }
        }
        changes
    }

    /// Takes `objects` as the contents of an empty store. A B-tree that is built in one go has full nodes, and so takes
    /// half the memory of one that has grown.
    fn filled_with(&mut self, objects: BTreeMap<ObjectKey, HeldObject>) -> Vec<Change> {
        let entries = || objects.values().filter_map(HeldObject::whole);
        let mut changes = Vec::with_capacity(entries().count());
        for entry in entries() {
            self.index(entry);
            changes.push(Change { key: entry.record.key.clone(), old: None, new: Some(entry.clone()) });
        }
        self.objects = objects;
        changes
    }

    /// Empties `scope`, because its kind is gone or no longer watched. Replies are ignored until the next list is
    /// requested.
    pub(crate) fn unlisted(&mut self, scope: &NamespaceScope) -> Vec<Change> {
        let changes = self.listed(scope, Vec::new(), "".into(), self.replies);
        self.frozen(scope);
        changes
    }

    /// Like [`unlisted`](Self::unlisted), but keeps the objects.
    pub(crate) fn frozen(&mut self, scope: &NamespaceScope) {
        self.progress.remove(scope);
        self.awaited.remove(scope);
    }

    /// Records that the watch has reached `version`. If the watch passed a reply's version without an event, that
    /// object is outside the selectors, and is removed.
    pub(crate) fn bookmarked(&mut self, scope: &NamespaceScope, version: Version) -> Vec<Change> {
        let is_passed = |key: &ObjectKey, ahead: &mut ReplyAheadOfWatch| {
            key.is_within(scope.as_deref()) && ahead.gone.is_none() && ahead.version <= version
        };
        let passed: Vec<_> = self.ahead.extract_if(.., is_passed).collect();
        self.progress.insert(scope.clone(), version);
        passed.iter().filter_map(|(key, _)| self.remove(key)).collect()
    }

    pub(crate) fn watched_put(&mut self, scope: &NamespaceScope, entry: Arc<Entry>) -> Option<Change> {
        if self.is_stale_event(scope, &entry.record, false) { None } else { self.put(entry) }
    }

    /// Applies a deletion event. `last` is the object's final state, which can be newer than any earlier event.
    pub(crate) fn watched_delete(&mut self, scope: &NamespaceScope, last: &Record) -> Option<Change> {
        if self.is_stale_event(scope, last, true) { None } else { self.remove(&last.key) }
    }

    pub(crate) fn replied_put(&mut self, entry: Arc<Entry>) -> Option<Change> {
        let change = self.accept_reply(&entry.record).then(|| self.put(entry))?;
        self.shown(change?)
    }

    /// Applies an object from a list that was made beside the watch, in order to replace stubs.
    pub(crate) fn loaded(&mut self, entry: Arc<Entry>) -> Option<Change> {
        match self.get(&entry.record.key) {
            Some(shown) if shown.record.is_same_version(&entry.record) => self.put(entry),
            _ => self.replied_put(entry),
        }
    }

    /// Replaces `entry` with its stub, unless the object has changed meanwhile.
    pub(super) fn unload(&mut self, entry: &Arc<Entry>) {
        if self.get(&entry.record.key).is_some_and(|shown| Arc::ptr_eq(&shown, entry)) {
            self.exchange(Arc::new(Entry::stub(entry.record.stub())));
        }
    }

    /// Applies a reply whose object does not match the store's selectors, by removing the object.
    pub(crate) fn replied_outside(&mut self, record: &Record) -> Option<Change> {
        let change = self.accept_reply(record).then(|| self.remove(&record.key))?;
        self.shown(change?)
    }

    fn shown(&mut self, change: Change) -> Option<Change> {
        self.ahead.get_mut(&change.key)?.is_shown = true;
        Some(change)
    }

    /// Records a reply if it is newer than both the watch and earlier replies, and returns whether it was.
    fn accept_reply(&mut self, record: &Record) -> bool {
        let is_newer = self.progress_at(&record.key).is_some_and(|progress| record.version > *progress)
            && !self.ahead.get(&record.key).is_some_and(|ahead| ahead.supersedes(record));
        if is_newer {
            self.record_reply(record, record.version.clone(), None);
        }
        is_newer
    }

    /// Applies a reply that says that an object is gone. `last` is any known version of that object.
    pub(crate) fn replied_gone(&mut self, last: &Record) -> Option<Change> {
        let progress = self.progress_at(&last.key)?;
        let shown =
            self.get(&last.key).map(|entry| entry.record.clone()).filter(|shown| shown.uid == last.uid);
        let version = match shown {
            Some(shown) if shown.version > last.version => shown.version.clone(),
            Some(_) => last.version.clone(),
            None => {
                let superseded = self.ahead.get(&last.key).is_some_and(|ahead| ahead.supersedes(last));
                (last.version > *progress && !superseded).then(|| last.version.clone())?
            }
        };
        self.record_reply(last, version, Some(last.uid.clone()));
        let change = self.remove(&last.key)?;
        self.shown(change)
    }

    /// The watch's progress in the scope that covers `key`, or `None` if no such scope is listed or being listed. A
    /// reply about such a key must be ignored, because no watch would ever correct it.
    fn progress_at(&self, key: &ObjectKey) -> Option<&Version> {
        self.progress
            .iter()
            .chain(&self.awaited)
            .find(|(scope, _)| key.is_within(scope.as_deref()))
            .map(|(_, version)| version)
    }

    fn record_reply(&mut self, record: &Record, version: Version, gone: Option<Box<str>>) {
        self.replies.0 += 1;
        let is_shown = self.ahead.get(&record.key).is_some_and(|earlier| earlier.is_shown);
        self.ahead
            .insert(record.key.clone(), ReplyAheadOfWatch { version, gone, mark: self.replies, is_shown });
    }

    /// Records the watch's progress, and returns whether a reply has already superseded this event.
    fn is_stale_event(&mut self, scope: &NamespaceScope, event: &Record, is_deletion: bool) -> bool {
        self.progress.insert(scope.clone(), event.version.clone());
        let Some(ahead) = self.ahead.get(&event.key) else { return false };
        let superseded = ahead.supersedes(event);
        let caught_up = match &ahead.gone {
            // An older deletion event means that the object left the selectors, and it may have matched again since.
            Some(uid) => is_deletion && *uid == event.uid && event.version >= ahead.version,
            None => event.version == ahead.version,
        };
        if caught_up || !superseded {
            self.ahead.remove(&event.key);
        }
        superseded && !caught_up
    }

    fn put(&mut self, mut entry: Arc<Entry>) -> Option<Change> {
        let key = entry.record.key.clone();
        let old = match self.objects.entry(key.clone()) {
            Slot::Vacant(slot) => {
                slot.insert(entry.clone().into());
                None
            }
            Slot::Occupied(mut slot) => {
                let old = slot.get().entry(&key);
                if old.record.is_same_version(&entry.record) {
                    if old.is_stub() && !entry.is_stub() {
                        self.exchange(entry);
                    }
                    return None;
                } else if entry.error.is_some() && old.record.uid == entry.record.uid {
                    Arc::make_mut(&mut entry).decoded = old.decoded.clone();
                }
                slot.insert(entry.clone().into());
                Some(old)
            }
        };
        old.iter().for_each(|old| self.unindex(old));
        self.index(&entry);
        Some(Change { key, old, new: Some(entry) })
    }

    /// Replaces a stub with the whole object, or the other way round. The object has not changed, so nobody is told.
    fn exchange(&mut self, entry: Arc<Entry>) {
        let old = self.objects.insert(entry.record.key.clone(), entry.clone().into());
        old.iter().filter_map(HeldObject::whole).for_each(|old| self.unindex(old));
        self.index(&entry);
    }

    fn index(&mut self, entry: &Arc<Entry>) {
        let key = &entry.record.key;
        for (grouping, group) in entry.groups() {
            let members = self.groups.entry(*grouping).or_default().entry(group.clone()).or_default();
            members.insert(key.clone(), entry.clone());
        }
        if entry.error.is_some() {
            self.undecodable.insert(key.clone());
        }
    }

    fn remove(&mut self, key: &ObjectKey) -> Option<Change> {
        let old = self.objects.remove(key)?.entry(key);
        self.unindex(&old);
        Some(Change { key: key.clone(), old: Some(old), new: None })
    }

    fn unindex(&mut self, old: &Entry) {
        let key = &old.record.key;
        self.undecodable.remove(key);
        for (grouping, group) in old.groups() {
            let Some(groups) = self.groups.get_mut(grouping) else { continue };
            let Some(members) = groups.get_mut(group) else { continue };
            if members.remove(key).is_some() && members.is_empty() {
                groups.remove(group);
            }
        }
    }
}

#[cfg(test)]
mod tests;
