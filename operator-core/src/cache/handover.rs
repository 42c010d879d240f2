//! Proves that a new leader's caches contain everything that earlier leaders wrote.
//!
//! A fresh list is always proof. A quicker proof is to compare the caches with the handover note that the departing
//! leader left on the lock. That leader's caches were current, so its note also covers the leaders before it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::{
    caches::Caches,
    informer::{Informer, Presence},
    store::Store,
};
use crate::types::{Version, digest};

/// How long a watch may take to reach the position in the note, before the informer lists instead.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(500);
const RECHECK_INTERVAL: Duration = Duration::from_millis(5);

/// The handover note, which is stored on the lock. An informer that the note does not name must list again.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Handover(BTreeMap<String, WatchPosition>);

#[derive(Debug, Serialize, Deserialize)]
struct WatchPosition {
    /// A watch that has reached this resource version has seen everything that the last leader saw.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    version: Option<Version>,
    /// A watch with no events never reaches the version of a later list. Equal store contents are then the proof.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    contents: Option<Contents>,
}

/// A digest of the store's objects at the resource version `at`.
#[derive(Debug, Serialize, Deserialize)]
struct Contents {
    at: Version,
    digest: String,
}

impl Handover {
    /// Writes the note. `informers` must have caught up in this term, and every write must have received its reply.
    pub(crate) fn of(caches: &Caches, informers: &[Arc<Informer>]) -> Self {
        let positions =
            informers.iter().filter(|informer| can_be_noted(caches, informer)).filter_map(|informer| {
                let _between_events = informer.skipped_to.lock();
                let position = read_listed(caches, informer, |store| WatchPosition {
                    version: store.newest_version(&informer.scope).cloned(),
                    contents: (store.exact_version(&informer.scope))
                        .map(|at| Contents { at: at.clone(), digest: digest(store, informer) }),
                })?;
                (position.version.is_some() || position.contents.is_some())
                    .then(|| (name_of(informer), position))
            });
        Self(positions.collect())
    }

    /// Requests a list immediately for each informer that cannot use the note. The future completes when every informer
    /// is current.
    pub(crate) fn catch_up(&self, caches: &Caches, informers: &[Arc<Informer>]) -> impl Future<Output = ()> {
        let proofs = informers.iter().map(|informer| {
            let is_warm =
                matches!(informer.presence(), Presence::Present(_)) && can_be_noted(caches, informer);
            let proof = self.0.get(&name_of(informer)).filter(|_| is_warm).ok_or_else(|| informer.relist());
            async move {
                let position = match proof {
                    Ok(position) => position,
                    Err(list) => return list.await,
                };
                if tokio::time::timeout(CATCH_UP_TIMEOUT, position.reached(caches, informer)).await.is_err() {
                    informer.relist().await;
                }
            }
        });
        let all = join_all(proofs.collect::<Vec<_>>());
        async move { drop(all.await) }
    }
}

impl WatchPosition {
    async fn reached(&self, caches: &Caches, informer: &Informer) {
        let mut compared_at = None;
        while !self.try_reach(caches, informer, &mut compared_at) {
            tokio::time::sleep(RECHECK_INTERVAL).await;
        }
    }

    fn try_reach(&self, caches: &Caches, informer: &Informer, compared_at: &mut Option<Version>) -> bool {
        let mut skipped_to = informer.skipped_to.lock();
        let progress =
            read_listed(caches, informer, |store| store.progress(&informer.scope).cloned()).flatten();
        if self.version.is_some() && progress >= self.version {
            return true;
        }
        let has_moved = std::mem::replace(compared_at, progress.clone()) != progress;
        let Some(Contents { at, digest: noted }) = self.contents.as_ref().filter(|_| has_moved) else {
            return false;
        };
        let stores = informer.stores();
        let is_exact = |store: &Store| store.exact_version(&informer.scope) == progress.as_ref();
        if !stores.iter().all(|shared| shared.read(is_exact))
            || read_listed(caches, informer, |store| digest(store, informer)).as_ref() != Some(noted)
        {
            return false;
        }
        // The contents are equal, so any events between `progress` and `at` cancel each other out. The last leader has
        // handled those events, so skip them.
        if progress.is_some_and(|progress| progress < *at) {
            stores
                .iter()
                .for_each(|shared| shared.update(|store| store.bookmarked(&informer.scope, at.clone())));
            *skipped_to = Some(at.clone());
        }
        true
    }
}

/// Whether the note can describe this informer. It cannot if the operator also uses another API version of the kind,
/// whose writes the store sees late, or if an aggregated server gives no resource versions.
fn can_be_noted(caches: &Caches, informer: &Informer) -> bool {
    let has_version =
        |store: &Store| store.progress(&informer.scope).is_some_and(|version| !version.as_str().is_empty());
    !caches.uses_another_version_of(&informer.source.kind)
        && read_listed(caches, informer, has_version) == Some(true)
}

/// Reads one of the informer's declared stores, if that store is listed. Any of them will do, because they hold the
/// same objects between two events.
fn read_listed<T>(caches: &Caches, informer: &Informer, read: impl FnOnce(&Store) -> T) -> Option<T> {
    let shared = informer.stores().into_iter().rfind(|shared| caches.is_declared(shared.id))?;
    shared.read(|store| store.progress(&informer.scope).is_some().then(|| read(store)))
}

fn name_of(informer: &Informer) -> String {
    match &informer.scope {
        Some(namespace) => format!("{}/{namespace}", informer.source),
        None => informer.source.to_string(),
    }
}

/// Hashes the UID and resource version of each object in the informer's scope, in key order.
fn digest(store: &Store, informer: &Informer) -> String {
    format!("{:016x}", digest::of_lines(store.stamps(informer.scope.as_deref()).flatten()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_note_of_release_0_1_is_read_and_its_digest_is_worked_out_alike() {
        let note = r#"{"configmaps":{"version":"8","contents":{"at":"7","digest":"e442dd1872fed174"}},"secrets/shop":{"version":"9"}}"#;
        let Handover(positions) = serde_json::from_str(note).unwrap();
        let WatchPosition { version, contents } = &positions["configmaps"];
        let Contents { at, digest } = contents.as_ref().unwrap();
        assert_eq!((version, at), (&Some("8".into()), &"7".into()));
        assert_eq!(*digest, format!("{:016x}", digest::of_lines(["uid", "7"])));
        assert!(positions["secrets/shop"].contents.is_none());
    }
}
