//! Proving that a new leader's caches hold all that earlier leaders wrote.
//!
//! A fresh list always proves it. It is quicker to compare the cache with the note that a departing
//! leader left on the lock. That leader's caches were current, so its note covers its forerunners too.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::{
    catalog::Caches,
    feed::{Feed, Presence},
    store::Store,
};
use crate::vocabulary::{digest, version::Version};

/// How long a watch gets to catch up with the note, before a list takes over.
const PATIENCE: Duration = Duration::from_millis(500);
const RECHECK: Duration = Duration::from_millis(5);

/// The note, which is stored in the cluster. A feed that it does not name is listed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Handover(BTreeMap<String, Position>);

#[derive(Debug, Serialize, Deserialize)]
struct Position {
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
    pub(crate) fn of(caches: &Caches, feeds: &[Arc<Feed>]) -> Self {
        let positions = feeds.iter().filter(|feed| can_be_noted(caches, feed)).filter_map(|feed| {
            let _between_events = feed.skipped_to.lock();
            let position = read_listed(caches, feed, |store| Position {
                version: store.newest_version(&feed.shard).cloned(),
                contents: (store.exact_version(&feed.shard))
                    .map(|at| Contents { at: at.clone(), digest: digest(store, feed) }),
            })?;
            (position.version.is_some() || position.contents.is_some()).then(|| (name_of(feed), position))
        });
        Self(positions.collect())
    }

    /// Asks for the lists that are needed at once. The future ends when every feed is current.
    pub(crate) fn catch_up(&self, caches: &Caches, feeds: &[Arc<Feed>]) -> impl Future<Output = ()> {
        let proofs = feeds.iter().map(|feed| {
            let is_warm = matches!(feed.presence(), Presence::Present(_)) && can_be_noted(caches, feed);
            let proof = self.0.get(&name_of(feed)).filter(|_| is_warm).ok_or_else(|| feed.relist());
            async move {
                match proof {
                    Err(list) => list.await,
                    Ok(position) => {
                        if tokio::time::timeout(PATIENCE, position.reached(caches, feed)).await.is_err() {
                            feed.relist().await;
                        }
                    }
                }
            }
        });
        let all = join_all(proofs.collect::<Vec<_>>());
        async move { drop(all.await) }
    }
}

impl Position {
    async fn reached(&self, caches: &Caches, feed: &Feed) {
        let mut compared_at = None;
        while !self.reach(caches, feed, &mut compared_at) {
            tokio::time::sleep(RECHECK).await;
        }
    }

    fn reach(&self, caches: &Caches, feed: &Feed, compared_at: &mut Option<Version>) -> bool {
        let mut skipped_to = feed.skipped_to.lock();
        let progress = read_listed(caches, feed, |store| store.progress(&feed.shard).cloned()).flatten();
        if self.version.is_some() && progress >= self.version {
            return true;
        }
        let has_moved = std::mem::replace(compared_at, progress.clone()) != progress;
        let Some(Contents { at, digest: noted }) = self.contents.as_ref().filter(|_| has_moved) else {
            return false;
        };
        let stores = feed.stores();
        let is_exact = |store: &Store| store.exact_version(&feed.shard) == progress.as_ref();
        if !stores.iter().all(|shared| shared.read(is_exact))
            || read_listed(caches, feed, |store| digest(store, feed)).as_ref() != Some(noted)
        {
            return false;
        }
        // What the watch has yet to bring up to there came and went. The last leader has dealt with it, so it must not show.
        if progress.is_some_and(|progress| progress < *at) {
            stores.iter().for_each(|shared| shared.update(|store| store.bookmarked(&feed.shard, at.clone())));
            *skipped_to = Some(at.clone());
        }
        true
    }
}

/// A cache does not show a write to another version of its kind, and an aggregated server may give no versions at all.
fn can_be_noted(caches: &Caches, feed: &Feed) -> bool {
    let has_version =
        |store: &Store| store.progress(&feed.shard).is_some_and(|version| !version.as_str().is_empty());
    !caches.uses_another_version_of(&feed.source.kind) && read_listed(caches, feed, has_version) == Some(true)
}

/// Between events, the declared stores of a feed show the same.
fn read_listed<T>(caches: &Caches, feed: &Feed, read: impl FnOnce(&Store) -> T) -> Option<T> {
    let shared = feed.stores().into_iter().rfind(|shared| caches.is_declared(shared.id))?;
    shared.read(|store| store.progress(&feed.shard).is_some().then(|| read(store)))
}

fn name_of(feed: &Feed) -> String {
    match &feed.shard {
        Some(namespace) => format!("{}/{namespace}", feed.source),
        None => feed.source.to_string(),
    }
}

/// Over each UID and version, in the order of the keys.
fn digest(store: &Store, feed: &Feed) -> String {
    let entries = store.entries(feed.shard.as_deref());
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
        let Position { version, contents } = &positions["configmaps"];
        let Contents { at, digest } = contents.as_ref().unwrap();
        assert_eq!((version, at), (&Some("8".into()), &"7".into()));
        assert_eq!(*digest, format!("{:016x}", digest::of_lines(["uid", "7"])));
        assert!(positions["secrets/shop"].contents.is_none());
    }
}
