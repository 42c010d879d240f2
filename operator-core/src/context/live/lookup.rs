//! What the runtime itself asks of the caches when it plans a write, or has lost the reply to one.

use std::sync::Arc;

use futures::future::join_all;

use super::{AnyCx, LiveCx, RunKind};
use crate::{
    cache::{Informer, Origin, Presence, Record},
    queue::WriteTarget,
    types::{ClusterError, KindInfo, ObjectKey},
};

impl LiveCx {
    /// Looks an object up in the caches. Returns `Some(None)` if the object is known not to exist, and `None` if no
    /// current cache can tell or the caches disagree.
    ///
    /// A kind can have several watches, and the watch that woke this key may be ahead of the others.
    pub(crate) fn cached(&self, kind: &KindInfo, key: &ObjectKey) -> Option<Option<Arc<Record>>> {
        let (caches, informers) = (self.term().caches(), self.term().informers());
        let mut lookups = Vec::new();
        for store in caches.stores_of(kind).into_iter().filter(|store| store.is_listed()) {
            let Some(informer) = store.informers.iter().find(|informer| informer.covers(key.namespace()))
            else {
                continue;
            };
            let entry = store.read(|store| store.get(key));
            let is_trusted = !informer.source.metadata_only
                && !entry.as_ref().is_some_and(|entry| entry.is_stub())
                && informer.presence() != Presence::Denied
                && (informer.origin == Origin::Set
                    || informers.iter().any(|ours| Arc::ptr_eq(ours, informer)));
            lookups.push((is_trusted, entry.map(|entry| entry.record.clone()), store));
        }
        // An object that is missing from a cache with selectors may still exist.
        let answers = lookups.iter().filter(|(is_trusted, record, store)| {
            *is_trusted && (record.is_some() || store.source.selectors.is_empty())
        });
        let (_, newest, _) =
            answers.max_by_key(|(_, record, _)| record.as_ref().map(|record| record.version.number()))?;
        let is_consistent = lookups.iter().all(|(_, record, store)| match (record, newest) {
            (Some(record), Some(newest)) => record.uid == newest.uid && record.version <= newest.version,
            (None, Some(newest)) => !store.source.selectors.matches(|path| newest.field(path)),
            (record, None) => record.is_none(),
        });
        (is_consistent && !matches!(self.0.run_kind, RunKind::Elected)).then(|| newest.clone())
    }

    /// Updates the caches after a write whose reply was lost: reads the object live, or relists if it
    /// has no known name.
    pub(crate) async fn refresh(&self, WriteTarget { kind, key }: &WriteTarget) -> Result<(), ClusterError> {
        let stores = self.term().caches().stores_of(kind);
        let is_running = |informer: &&Arc<Informer>| {
            informer.presence() != Presence::Absent && informer.state.borrow().holders > 0
        };
        let informers = Vec::from_iter(stores.iter().flat_map(|store| &store.informers).filter(is_running));
        match key {
            _ if informers.is_empty() => {}
            Some(key) => drop(self.reader().read_live(kind, key).await?),
            None => {
                drop(join_all(Vec::from_iter(informers.iter().map(|informer| informer.relist_soon()))).await)
            }
        }
        Ok(())
    }
}
