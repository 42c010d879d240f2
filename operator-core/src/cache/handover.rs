//! Proving that a new leader's caches hold all that earlier leaders wrote.
//!
//! A fresh list always proves it. It is quicker to compare the cache with the note that a departing
//! leader left on the lock. That leader's caches were current, so its note covers its forerunners too.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::{
    caches::Caches,
    informer::{Informer, Presence},
    store::Store,
};
use crate::types::{Version, digest};

/// How long a watch gets to catch up with the note, before a list takes over.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(500);
const RECHECK_INTERVAL: Duration = Duration::from_millis(5);

/// The note, which is stored in the cluster. A feed that it does not name is listed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Handover(BTreeMap<String, WatchPosition>);

#[derive(Debug, Serialize, Deserialize)]
struct WatchPosition {
    /// A watch that has come this far has seen everything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    version: Option<Version>,
    /// A quiet watch never reaches the version of a list, but equal contents prove as much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    contents: Option<Contents>,
}

/// What there was at one version.
#[derive(Debug, Serialize, Deserialize)]
struct Contents {
    at: Version,
    digest: String,
}

impl Handover {
    /// `feeds` must have been current, and every write must have had its reply.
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

    /// Asks for the lists that are needed at once. The future ends when every feed is current.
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
        // What the watch has yet to bring up to there came and went. The last leader has dealt with it, so it must not show.
        if progress.is_some_and(|progress| progress < *at) {
            stores
                .iter()
                .for_each(|shared| shared.update(|store| store.bookmarked(&informer.scope, at.clone())));
            *skipped_to = Some(at.clone());
        }
        true
    }
}

/// A cache does not show a write to another version of its kind, and an aggregated server may give no versions at all.
fn can_be_noted(caches: &Caches, informer: &Informer) -> bool {
    let has_version =
        |store: &Store| store.progress(&informer.scope).is_some_and(|version| !version.as_str().is_empty());
    !caches.uses_another_version_of(&informer.source.kind)
        && read_listed(caches, informer, has_version) == Some(true)
}

/// Between events, the declared stores of a feed show the same.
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

/// Over each UID and version, in the order of the keys.
fn digest(store: &Store, informer: &Informer) -> String {
    let entries = store.entries(informer.scope.as_deref());
    let lines = entries.flat_map(|entry| [&entry.record.uid, entry.record.version.as_str()]);
    format!("{:016x}", digest::of_lines(lines))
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
