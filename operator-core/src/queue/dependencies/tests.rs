//! The dependency tracker against a model that keeps every read in a list.

use std::collections::{BTreeMap, BTreeSet};

use kube::core::Expression;
use proptest::prelude::*;

use super::*;
use crate::{queue::QueueId, testing};

fn queue_key(name: u8) -> QueueKey {
    QueueKey { queue: QueueId(0), key: testing::key(name) }
}

/// A change that moves one object between groups. The group is also a label. An object with no group does not decode.
#[derive(Clone, Debug)]
struct Move {
    store: u64,
    name: u8,
    sides: [Option<Option<u8>>; 2],
}

impl Move {
    fn readers(&self, dependencies: &Dependencies) -> BTreeSet<QueueKey> {
        let entry =
            |group| Arc::new(testing::grouping_decoder().entry(testing::record(self.name, "uid", 1, group)));
        let [old, new] = self.sides.map(|side| side.map(entry));
        dependencies
            .readers(StoreId(self.store), &Change { key: testing::key(self.name), old, new })
            .cloned()
            .collect()
    }

    fn is_seen_by(&self, dependency: &Dependency) -> bool {
        let (key, mut groups) = (testing::key(self.name), self.sides.iter().flatten());
        dependency.store == StoreId(self.store)
            && match &dependency.scope {
                ReadScope::Name(name) => *name == key,
                ReadScope::Namespace(namespace) => key.namespace() == Some(namespace),
                ReadScope::Labels(namespace, labels) => {
                    key.is_within(namespace.as_deref())
                        && groups.flatten().any(|group| *labels == in_group(*group))
                }
                ReadScope::Indexed(_, wanted) => {
                    groups.flatten().any(|group| group.to_string() == wanted.name())
                }
                ReadScope::Undecodable => groups.any(Option::is_none),
                ReadScope::All => true,
                ReadScope::State | ReadScope::Definition => false,
            }
    }
}

fn in_group(group: u8) -> Labels {
    let selector = kube::core::Selector::from(Expression::Equal("group".into(), group.to_string()));
    Labels(Arc::new(selector.into()))
}

fn moves() -> impl Strategy<Value = Move> {
    let side = proptest::option::weighted(0.8, proptest::option::weighted(0.8, 0..3u8));
    (0..2u64, 0..5u8, [side.clone(), side]).prop_map(|(store, name, sides)| Move { store, name, sides })
}

fn dependency() -> impl Strategy<Value = Dependency> {
    let namespace = (0..2u8).prop_map(|space| Arc::from(format!("space-{space}")));
    let scope = prop_oneof![
        4 => (0..5u8).prop_map(|name| ReadScope::Name(testing::key(name))),
        2 => namespace.clone().prop_map(ReadScope::Namespace),
        3 => (proptest::option::of(namespace), 0..3u8).prop_map(|(space, group)| ReadScope::Labels(space, in_group(group))),
        2 => (0..3u8).prop_map(|group| ReadScope::Indexed(GroupingId(0), ObjectKey::new(None, &group.to_string()))),
        1 => Just(ReadScope::Undecodable),
        1 => Just(ReadScope::All),
        1 => Just(ReadScope::State),
    ];
    (0..2u64, scope).prop_map(|(store, scope)| Dependency { store: StoreId(store), scope })
}

proptest! {
    #![proptest_config(testing::seeded(300))]

    #[test]
    fn a_change_wakes_exactly_the_keys_that_read_it(
        runs in proptest::collection::vec(
            (0..4u8, proptest::collection::vec(dependency(), 0..4), any::<bool>(), [moves(), moves()]),
            0..30,
        ),
    ) {
        let mut dependencies = Dependencies::default();
        let mut model = BTreeMap::<QueueKey, Vec<Dependency>>::new();
        for (name, reads, succeeded, moves) in runs {
            reads.iter().for_each(|read| dependencies.record(&queue_key(name), read.clone()));
            dependencies.finish(&queue_key(name), succeeded);
            let kept = model.entry(queue_key(name)).or_default();
            kept.retain(|_| !succeeded);
            kept.extend(reads);
            let those_with = |is_wanted: &dyn Fn(&Dependency) -> bool| {
                BTreeSet::from_iter(model.iter().filter(|(_, reads)| reads.iter().any(is_wanted)).map(|(queue_key, _)| queue_key.clone()))
            };
            for change in moves {
                prop_assert_eq!(change.readers(&dependencies), those_with(&|read| change.is_seen_by(read)));
            }
            let state = Dependency { store: StoreId(0), scope: ReadScope::State };
            let readers = BTreeSet::from_iter(dependencies.readers_of(state.store, ReadScope::State).cloned());
            prop_assert_eq!(readers, those_with(&|read| *read == state));
        }
        model.keys().for_each(|queue_key| dependencies.forget(queue_key));
        prop_assert!(dependencies.reads.is_empty() && dependencies.readers.is_empty() && dependencies.selectors.is_empty());
    }
}

#[test]
fn many_reads_of_one_kind_collapse_into_one_and_narrow_again() {
    let read = |number: usize| Dependency {
        store: StoreId(0),
        scope: ReadScope::Name(ObjectKey::new(None, &number.to_string())),
    };
    let unrelated = Move { store: 0, name: 0, sides: [None, None] };
    let mut dependencies = Dependencies::default();
    (0..1000).for_each(|number| dependencies.record(&queue_key(0), read(number)));
    dependencies.finish(&queue_key(0), true);
    assert_eq!((dependencies.readers.len(), unrelated.readers(&dependencies).len()), (1, 1));

    dependencies.record(&queue_key(0), read(7));
    dependencies.finish(&queue_key(0), true);
    assert_eq!(unrelated.readers(&dependencies).len(), 0);
}
