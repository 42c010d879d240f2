//! Tests the store against a model of the server, with a watch that lags and replies that arrive late.

use std::collections::VecDeque;

use k8s_openapi::api::core::v1::ConfigMap;
use proptest::prelude::*;

use super::*;
use crate::{cache::entry::Decoder, testing};

const OUTSIDE: u8 = 3;

#[derive(Clone, Debug)]
enum Step {
    /// If `ours` is true, the store gets the reply to the write. An object whose group is `None` does not decode, and
    /// an object whose group is [`OUTSIDE`] does not match the selectors.
    Put {
        name: u8,
        group: Option<u8>,
        ours: bool,
    },
    Delete {
        name: u8,
        ours: bool,
    },
    DeliverEvent,
    DeliverBookmark,
    DeliverReply(usize),
    RequestList,
    SnapshotList,
    DeliverList,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (0..3u8, proptest::option::weighted(0.8, 0..=OUTSIDE), any::<bool>())
            .prop_map(|(name, group, ours)| Step::Put { name, group, ours }),
        2 => (0..3u8, any::<bool>()).prop_map(|(name, ours)| Step::Delete { name, ours }),
        3 => Just(Step::DeliverEvent),
        3 => (0..4usize).prop_map(Step::DeliverReply),
        1 => Just(Step::DeliverBookmark),
        1 => Just(Step::RequestList),
        1 => Just(Step::SnapshotList),
        1 => Just(Step::DeliverList),
    ];
    proptest::collection::vec(step, 0..80)
}

/// One write: its resource version, the resulting object, and for a deletion the object's previous version.
#[derive(Clone)]
struct Write {
    version: u64,
    record: Arc<Record>,
    deleted: Option<Arc<Record>>,
}

fn is_inside(record: &Record) -> bool {
    record.field(&["data", "group"]) != Some(OUTSIDE.to_string())
}

struct World {
    store: Store,
    decoder: Decoder,
    version: u64,
    server: BTreeMap<ObjectKey, Arc<Record>>,
    history: Vec<Write>,
    events: VecDeque<Write>,
    replies: Vec<Write>,
    requested: Option<ReplyMark>,
    snapshot: Option<(u64, Vec<Arc<Record>>)>,
    /// For each key, the version of the newest write whose reply the store has received.
    acknowledged: BTreeMap<ObjectKey, u64>,
    /// What a subscriber knows from the changes alone.
    mirror: BTreeMap<ObjectKey, Version>,
}

impl World {
    fn new() -> Self {
        let mut store = Store::default();
        store.listed(&None, Vec::new(), "1".into(), ReplyMark::default());
        Self {
            store,
            decoder: testing::grouping_decoder(),
            version: 1,
            server: BTreeMap::new(),
            history: Vec::new(),
            events: VecDeque::new(),
            replies: Vec::new(),
            requested: None,
            snapshot: None,
            acknowledged: BTreeMap::new(),
            mirror: BTreeMap::new(),
        }
    }

    fn entry(&self, record: &Arc<Record>) -> Arc<Entry> {
        Arc::new(self.decoder.entry(record.clone()))
    }

    fn write(&mut self, name: u8, group: Option<u8>, delete: bool, ours: bool) {
        let key = testing::key(name);
        let old = self.server.remove(&key);
        if delete && old.is_none() {
            return;
        }
        self.version += 1;
        let uid = old.as_ref().map_or(format!("uid-{}", self.version), |old| old.uid.to_string());
        let record = testing::record(name, &uid, self.version, group);
        if !delete {
            self.server.insert(key, record.clone());
        }
        let was_inside = old.as_deref().is_some_and(is_inside);
        let write = Write { version: self.version, record, deleted: old.clone().filter(|_| delete) };
        self.history.push(write.clone());
        if !delete && is_inside(&write.record) {
            self.events.push_back(write.clone());
        } else if was_inside {
            self.events.push_back(Write { deleted: old, ..write.clone() });
        }
        self.replies.extend(ours.then_some(write));
    }

    fn step(&mut self, step: Step) {
        let mut changes = Vec::new();
        match step {
            Step::Put { name, group, ours } => self.write(name, group, false, ours),
            Step::Delete { name, ours } => self.write(name, Some(0), true, ours),
            Step::DeliverEvent if self.requested.is_none() => {
                let Some(event) = self.events.pop_front() else { return };
                changes.extend(match event.deleted {
                    Some(_) => self.store.watched_delete(&None, &event.record),
                    None => self.store.watched_put(&None, self.entry(&event.record)),
                });
            }
            Step::DeliverReply(position) if position < self.replies.len() => {
                let reply = self.replies.remove(position);
                let newest = self.acknowledged.entry(reply.record.key.clone()).or_default();
                *newest = reply.version.max(*newest);
                changes.extend(match &reply.deleted {
                    Some(last) if is_inside(last) => self.store.replied_gone(last),
                    Some(last) => self.store.replied_outside(last),
                    None if !is_inside(&reply.record) => self.store.replied_outside(&reply.record),
                    None => self.store.replied_put(self.entry(&reply.record)),
                });
            }
            Step::DeliverBookmark if self.requested.is_none() => {
                let version = self.events.front().map_or(self.version, |next| next.version - 1);
                changes = self.store.bookmarked(&None, version.to_string().as_str().into());
            }
            Step::RequestList if self.requested.is_none() => {
                self.requested = Some(self.store.list_requested(&None))
            }
            Step::SnapshotList if self.requested.is_some() => {
                self.snapshot = Some((
                    self.version,
                    self.server.values().filter(|record| is_inside(record)).cloned().collect(),
                ));
            }
            Step::DeliverList => {
                let Some((version, records)) = self.snapshot.take() else { return };
                let entries = records.iter().map(|record| self.entry(record)).collect();
                let mark = self.requested.take().unwrap();
                changes = self.store.listed(&None, held(entries), version.to_string().as_str().into(), mark);
                self.events.retain(|event| event.version > version);
            }
            _ => {}
        }
        changes.into_iter().for_each(|change| self.mirror(change));
        self.check();
    }

    fn mirror(&mut self, change: Change) {
        let old = match &change.new {
            Some(new) => self.mirror.insert(change.key.clone(), new.record.version.clone()),
            None => self.mirror.remove(&change.key),
        };
        assert_eq!(old, change.old.as_ref().map(|old| old.record.version.clone()));
        if let (Some(old), Some(new)) = (&change.old, &change.new) {
            assert!(new.record.version > old.record.version, "a change must move forwards");
            assert!(new.decoded.is_some() || old.decoded.is_none() || change.vanished().is_some());
        }
    }

    fn check(&self) {
        for (key, acknowledged) in &self.acknowledged {
            let mut since =
                self.history.iter().filter(|w| w.record.key == *key && w.version >= *acknowledged);
            let entry = self.store.get(key);
            let shown = entry.as_ref().map(|entry| &entry.record.version);
            let is_recent = since.any(|write| {
                shown
                    == (write.deleted.is_none() && is_inside(&write.record)).then_some(&write.record.version)
            });
            assert!(is_recent, "{key} shows {shown:?}, which is older than write {acknowledged}");
        }
        if let Some(exact) = self.store.exact_version(&None).and_then(|version| version.number()) {
            for entry in self.store.entries(None) {
                let last =
                    self.history.iter().rfind(|w| w.record.key == entry.record.key && w.version <= exact);
                assert!(last.is_some_and(
                    |write| write.deleted.is_none() && write.record.is_same_version(&entry.record)
                ));
            }
        }
        let mut groups = BTreeMap::<ObjectKey, Vec<*const Entry>>::new();
        for entry in self.store.entries(None) {
            assert_eq!(self.mirror.get(&entry.record.key), Some(&entry.record.version));
            assert_eq!(self.store.undecodable.contains(&entry.record.key), entry.error.is_some());
            for group in entry.object::<ConfigMap>().iter().flat_map(|object| testing::groups_of(object)) {
                groups.entry(group).or_default().push(Arc::as_ptr(entry));
            }
        }
        assert_eq!(self.mirror.len(), self.store.objects.len());
        let members = |group| Vec::from_iter(self.store.members(GroupingId(0), group).map(Arc::as_ptr));
        let indexed = self.store.groups(GroupingId(0)).map(|group| (group.clone(), members(group)));
        assert_eq!(BTreeMap::from_iter(indexed), groups);
    }
}

proptest! {
    #![proptest_config(testing::seeded(1500))]

    #[test]
    fn it_never_shows_less_than_was_acknowledged_and_ends_equal_to_the_server(steps in steps(), is_first_list: bool) {
        let mut world = World::new();
        if is_first_list {
            world.store = Store::default();
            world.step(Step::RequestList);
        }
        steps.into_iter().for_each(|step| world.step(step));
        world.step(Step::SnapshotList);
        world.step(Step::DeliverList);
        while !world.events.is_empty() || !world.replies.is_empty() {
            world.step(Step::DeliverEvent);
            world.step(Step::DeliverReply(0));
        }
        world.step(Step::DeliverBookmark);
        world.server.retain(|_, record| is_inside(record));
        let server: BTreeMap<_, _> =
            world.server.iter().map(|(key, record)| (key.clone(), record.version.clone())).collect();
        prop_assert_eq!(&world.mirror, &server);
        prop_assert!(world.store.ahead.is_empty());
    }
}

#[test]
fn a_list_from_a_restored_server_replaces_newer_replies() {
    let mut world = World::new();
    world.store.replied_put(world.entry(&testing::record(0, "a", 90, Some(0))));
    let restored = vec![world.entry(&testing::record(0, "a", 5, Some(1)))];
    let mark = world.store.list_requested(&None);
    world.store.listed(&None, held(restored), "6".into(), mark);
    assert_eq!(world.store.get(&testing::key(0)).unwrap().record.version.as_str(), "5");
}

#[test]
fn the_watch_corrects_a_reply_that_was_misjudged_either_way() {
    let mut world = World::new();
    let [inside, outside] = [0, 1].map(|name| testing::record(name, "a", u64::from(name) + 2, Some(0)));
    world.store.replied_outside(&inside);
    world.store.replied_put(world.entry(&outside));
    world.store.watched_put(&None, world.entry(&inside));
    world.store.bookmarked(&None, "3".into());
    assert_eq!(Vec::from_iter(world.store.objects.keys()), [&inside.key]);
}

fn held(entries: Vec<Arc<Entry>>) -> Vec<(ObjectKey, HeldObject)> {
    entries.into_iter().map(|entry| (entry.record.key.clone(), entry.into())).collect()
}
