//! An ordered map for the many places that hold a single entry, such as the children of one owner.
//!
//! A `BTreeMap` allocates room for eleven entries as soon as it has one.

use std::{cmp::Ordering, collections::BTreeMap};

pub(crate) struct SmallMap<K, V> {
    /// The entry with the lowest key. It is `None` only if the map is empty.
    first: Option<(K, V)>,
    rest: BTreeMap<K, V>,
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self { first: None, rest: BTreeMap::new() }
    }
}

impl<K: Ord, V> SmallMap<K, V> {
    pub(crate) fn insert(&mut self, key: K, value: V) {
        match self.first.as_ref().map(|(first, _)| key.cmp(first)) {
            None | Some(Ordering::Equal) => self.first = Some((key, value)),
            Some(Ordering::Less) => self.rest.extend(self.first.replace((key, value))),
            Some(Ordering::Greater) => drop(self.rest.insert(key, value)),
        }
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        match self.first.take_if(|(first, _)| first == key) {
            Some((_, value)) => {
                self.first = self.rest.pop_first();
                Some(value)
            }
            None => self.rest.remove(key),
        }
    }

    pub(crate) fn contains_key(&self, key: &K) -> bool {
        self.first.as_ref().is_some_and(|(first, _)| first == key) || self.rest.contains_key(key)
    }

    pub(crate) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.first.iter().map(|(key, _)| key).chain(self.rest.keys())
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.first.iter().map(|(_, value)| value).chain(self.rest.values())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn it_behaves_as_a_btree_map(steps in prop::collection::vec((0..5u8, any::<Option<u8>>()), 40)) {
            let (mut small, mut model) = (SmallMap::default(), BTreeMap::new());
            for (key, value) in steps {
                prop_assert_eq!(small.contains_key(&key), model.contains_key(&key));
                match value {
                    Some(value) => _ = (small.insert(key, value), model.insert(key, value)),
                    None => prop_assert_eq!(small.remove(&key), model.remove(&key)),
                }
                prop_assert!(small.keys().zip(small.values()).eq(&model));
                prop_assert_eq!((small.len(), small.is_empty()), (model.len(), model.is_empty()));
            }
        }
    }
}
