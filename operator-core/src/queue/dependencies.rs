//! What each key read, and so which keys a change wakes.
//!
//! Dependencies are data, never closures, and they go when their key does.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::Task;
use crate::{
    cache::{StoreId, store::Change},
    vocabulary::key::ObjectKey,
};

/// Past this many on one kind, a key depends on the whole kind instead.
const MOST_PER_KIND: usize = 256;

/// The objects that a read covered, whether or not any existed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    Name(ObjectKey),
    Namespace(Arc<str>),
    Undecodable,
    All,
}

impl Scope {
    /// Every scope that holds the old or the new object.
    fn touched_by(change: &Change) -> impl Iterator<Item = Self> {
        let namespace = change.key.namespace().map(|namespace| Self::Namespace(namespace.into()));
        let undecodable = change.sides().any(|entry| entry.error.is_some()).then_some(Self::Undecodable);
        [Self::Name(change.key.clone()), Self::All].into_iter().chain(namespace).chain(undecodable)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dependency {
    pub(crate) store: StoreId,
    pub(crate) scope: Scope,
}

struct Read {
    dependency: Dependency,
    /// Whether the run in progress made this read, and not only an earlier one.
    is_fresh: bool,
}

#[derive(Default)]
pub(crate) struct Dependencies {
    reads: HashMap<Task, Vec<Read>>,
    readers: HashMap<Dependency, BTreeSet<Task>>,
}

impl Dependencies {
    /// To be called before the read, so that no change can fall between the two.
    pub(crate) fn record(&mut self, task: &Task, mut dependency: Dependency) {
        let store = dependency.store;
        let reads = self.reads.entry(task.clone()).or_default();
        let mut on_kind = 0;
        for read in reads.iter_mut().filter(|read| read.dependency.store == store) {
            if read.dependency == dependency || (read.is_fresh && read.dependency.scope == Scope::All) {
                read.is_fresh = true;
                return;
            }
            on_kind += 1;
        }
        if on_kind >= MOST_PER_KIND {
            self.retain(task, |read| read.dependency.store != store);
            dependency.scope = Scope::All;
        }
        self.readers.entry(dependency.clone()).or_default().insert(task.clone());
        self.reads.entry(task.clone()).or_default().push(Read { dependency, is_fresh: true });
    }

    /// A successful run replaces the key's dependencies. A failed one adds to them.
    pub(crate) fn finish(&mut self, task: &Task, succeeded: bool) {
        self.retain(task, |read| std::mem::take(&mut read.is_fresh) || !succeeded);
    }

    pub(crate) fn forget(&mut self, task: &Task) {
        self.retain(task, |_| false);
    }

    /// The keys that read the old or the new object. One may come more than once.
    pub(crate) fn readers(&self, store: StoreId, change: &Change) -> impl Iterator<Item = &Task> {
        Scope::touched_by(change)
            .filter_map(move |scope| self.readers.get(&Dependency { store, scope }))
            .flatten()
    }

    fn retain(&mut self, task: &Task, mut keep: impl FnMut(&mut Read) -> bool) {
        let Some(reads) = self.reads.get_mut(task) else { return };
        for Read { dependency, .. } in reads.extract_if(.., |read| !keep(read)) {
            if self.readers.get_mut(&dependency).is_some_and(|tasks| tasks.remove(task) && tasks.is_empty()) {
                self.readers.remove(&dependency);
            }
        }
        if reads.is_empty() {
            self.reads.remove(task);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::{queue::LaneId, testing};

    fn task(name: u8) -> Task {
        Task { lane: LaneId(0), key: testing::key(name) }
    }

    fn readers_of(dependencies: &Dependencies, store: usize, key: ObjectKey) -> BTreeSet<Task> {
        dependencies.readers(StoreId(store), &Change { key, old: None, new: None }).cloned().collect()
    }

    fn covers(dependency: &Dependency, store: usize, key: &ObjectKey) -> bool {
        dependency.store == StoreId(store)
            && match &dependency.scope {
                Scope::Name(name) => name == key,
                Scope::Namespace(namespace) => key.namespace() == Some(namespace),
                Scope::Undecodable => false,
                Scope::All => true,
            }
    }

    fn dependency() -> impl Strategy<Value = Dependency> {
        let scope = prop_oneof![
            6 => (0..5u8).prop_map(|name| Scope::Name(testing::key(name))),
            2 => (0..2u8).prop_map(|space| Scope::Namespace(format!("space-{space}").into())),
            1 => Just(Scope::All),
        ];
        (0..2usize, scope).prop_map(|(store, scope)| Dependency { store: StoreId(store), scope })
    }

    proptest! {
        #![proptest_config(testing::seeded(300))]

        #[test]
        fn a_change_wakes_exactly_the_keys_that_read_it(
            runs in proptest::collection::vec((0..4u8, proptest::collection::vec(dependency(), 0..4), any::<bool>()), 0..30),
        ) {
            let mut dependencies = Dependencies::default();
            let mut model = BTreeMap::<Task, Vec<Dependency>>::new();
            for (name, reads, succeeded) in runs {
                reads.iter().for_each(|read| dependencies.record(&task(name), read.clone()));
                dependencies.finish(&task(name), succeeded);
                let kept = model.entry(task(name)).or_default();
                kept.retain(|_| !succeeded);
                kept.extend(reads);
                for (store, key) in (0..10u8).map(|n| (usize::from(n / 5), testing::key(n % 5))) {
                    let expected = model.iter().filter(|(_, reads)| reads.iter().any(|read| covers(read, store, &key)));
                    let expected: BTreeSet<_> = expected.map(|(task, _)| task.clone()).collect();
                    prop_assert_eq!(readers_of(&dependencies, store, key), expected);
                }
            }
            model.keys().for_each(|task| dependencies.forget(task));
            prop_assert!(dependencies.reads.is_empty() && dependencies.readers.is_empty());
        }
    }

    #[test]
    fn many_reads_of_one_kind_collapse_into_one_and_narrow_again() {
        let name = |number: usize| ObjectKey::new(None, &number.to_string());
        let read = |number| Dependency { store: StoreId(0), scope: Scope::Name(name(number)) };
        let mut dependencies = Dependencies::default();
        (0..1000).for_each(|number| dependencies.record(&task(0), read(number)));
        dependencies.finish(&task(0), true);
        assert_eq!(dependencies.readers.len(), 1);
        assert_eq!(readers_of(&dependencies, 0, name(3)).len(), 1);

        dependencies.record(&task(0), read(7));
        dependencies.finish(&task(0), true);
        assert_eq!(readers_of(&dependencies, 0, name(3)).len(), 0);
    }
}
