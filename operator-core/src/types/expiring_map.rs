//! A map whose entries expire, so that its size depends only on recent use.

use std::{hash::Hash, time::Instant};

use super::hash::HashMap;

/// A smaller map is not worth sweeping.
const MIN_SIZE_TO_SWEEP: usize = 256;

/// Expired entries are dropped whenever the map has doubled in size, so the map needs no timer.
pub(crate) struct ExpiringMap<K, V> {
    entries: HashMap<K, (V, Instant)>,
    sweeps_at: usize,
}

impl<K, V> Default for ExpiringMap<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::default(), sweeps_at: MIN_SIZE_TO_SWEEP }
    }
}

impl<K: Eq + Hash, V> ExpiringMap<K, V> {
    pub(crate) fn get(&mut self, now: Instant, key: &K) -> Option<&mut V> {
        self.entries.get_mut(key).filter(|(_, expiry)| now < *expiry).map(|(value, _)| value)
    }

    pub(crate) fn insert(&mut self, now: Instant, key: K, value: V, expiry: Instant) {
        if self.entries.len() >= self.sweeps_at {
            self.entries.retain(|_, (_, expiry)| now < *expiry);
            self.sweeps_at = MIN_SIZE_TO_SWEEP.max(self.entries.len() * 2);
            self.entries.shrink_to(self.sweeps_at);
        }
        self.entries.insert(key, (value, expiry));
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.remove(key).map(|(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_holds_what_has_not_run_out_and_stays_small() {
        let (mut map, start) = (ExpiringMap::default(), Instant::now());
        for second in 0..10_000 {
            let now = start + Duration::from_secs(second);
            map.insert(now, second, (), now + Duration::from_secs(10));
            assert!(map.get(now, &second.saturating_sub(9)).is_some());
            assert!(second < 10 || map.get(now, &(second - 10)).is_none());
            assert!(map.entries.len() <= MIN_SIZE_TO_SWEEP);
        }
    }
}
