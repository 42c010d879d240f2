//! The list-and-watch loop behind one feed.
//!
//! It never gives up, never applies part of a list, and never logs the body of an object.

use std::{
    convert::Infallible,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::TryStreamExt;

use super::{
    feed::{Feed, Presence},
    shared::Caches,
};
use crate::{
    client::{
        http::HttpApi,
        watch::{Event, SOUND_WATCH, WatchRequest},
    },
    vocabulary::{backoff::Backoff, version::Version},
    write::api::{Failure, Pages},
};

const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
const WHILE_ABSENT: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// Keeps the stores of `feed` current while anyone holds it, and empty otherwise.
pub(crate) async fn follow(caches: Arc<Caches>, feed: Arc<Feed>, api: HttpApi) -> Infallible {
    let mut follower = Follower { caches: &caches, feed: &feed, api, failures: 0, installs: 0 };
    loop {
        feed.until(|state| state.holders > 0).await;
        let wanted = feed.state.borrow().lists_wanted;
        tokio::select! {
            never = follower.list_and_watch(wanted) => match never {},
            () = feed.until(|state| state.lists_wanted > wanted || state.holders == 0) => {}
        }
        if feed.state.borrow().holders == 0 {
            follower.empty(Presence::Unknown);
        }
    }
}

struct Follower<'a> {
    caches: &'a Caches,
    feed: &'a Feed,
    api: HttpApi,
    failures: u32,
    installs: u64,
}

impl Follower<'_> {
    async fn list_and_watch(&mut self, wanted: u64) -> Infallible {
        loop {
            let mut version = match self.list().await {
                Ok(version) => version,
                Err(failure) if failure.code() == Some(404) => {
                    if self.feed.presence() != Presence::Absent {
                        tracing::warn!(
                            "waiting for {}, which the cluster does not serve. Install its CRD",
                            self.feed.kind
                        );
                    }
                    self.empty(Presence::Absent);
                    self.feed.state.send_modify(|state| state.lists_served = wanted);
                    self.pause(WHILE_ABSENT, &failure).await;
                    continue;
                }
                Err(failure) => {
                    self.complain("list", &failure).await;
                    continue;
                }
            };
            self.mark_listed(wanted);
            self.keep_watching(&mut version).await;
        }
    }

    /// Returns when only a new list can go on from here.
    async fn keep_watching(&mut self, version: &mut Version) {
        loop {
            let began = Instant::now();
            let ending = self.watch(version).await;
            let was_sound = began.elapsed() >= SOUND_WATCH;
            if was_sound {
                self.failures = 0;
            }
            match ending {
                Ok(()) if was_sound => {}
                Ok(()) => self.pause(AFTER_FAILURE, &Failure::NoReply("the watch ended early".into())).await,
                Err(failure) if failure.needs_relist() => {
                    tracing::debug!("listing {} again", self.feed);
                    return self.pause(AFTER_FAILURE, &failure).await;
                }
                Err(failure) => self.complain("watch", &failure).await,
            }
        }
    }

    async fn list(&self) -> Result<Version, Failure> {
        let Feed { kind, shard, .. } = self.feed;
        let mut lists: Vec<_> = self
            .caches
            .stores_of(kind)
            .map(|shared| (shared, shared.read(|s| s.reply_mark()), Vec::new()))
            .collect();
        let mut pages = Pages::new(&self.api, kind, shard.as_deref(), &self.caches.operator);
        while let Some(records) = pages.next().await? {
            for (shared, _, entries) in &mut lists {
                entries.extend(records.iter().map(|record| shared.entry(record)));
            }
        }
        let version = pages.version();
        for (shared, mark, entries) in lists {
            shared.update(|store| store.listed(shard, entries, version.clone(), mark));
        }
        Ok(version)
    }

    /// Follows one watch request to its end, and keeps `version` at the last event.
    async fn watch(&self, version: &mut Version) -> Result<(), Failure> {
        let Feed { kind, shard, .. } = self.feed;
        let request = WatchRequest { kind, namespace: shard.as_deref(), name: None, since: Some(version) };
        let mut events = pin!(self.api.watch(request, self.caches.operator.clone()).await?);
        while let Some(event) = events.try_next().await? {
            self.apply(&event);
            version.clone_from(event.version());
        }
        Ok(())
    }

    fn apply(&self, event: &Event) {
        let Feed { kind, shard, .. } = self.feed;
        for shared in self.caches.stores_of(kind) {
            match event {
                Event::Put(record) => {
                    let entry = shared.entry(record);
                    shared.update(|store| store.watched_put(shard, entry));
                }
                Event::Deleted(last) => shared.update(|store| store.watched_delete(shard, last)),
                Event::Bookmark(version) => shared.update(|store| {
                    store.bookmarked(shard, version.clone());
                    None
                }),
            }
        }
    }

    fn mark_listed(&mut self, wanted: u64) {
        let presence = self.feed.presence();
        if presence == Presence::Absent {
            tracing::info!("{} is served now", self.feed.kind);
        }
        if !matches!(presence, Presence::Present(_)) {
            self.installs += 1;
            self.failures = 0;
        }
        self.feed.state.send_modify(|state| {
            state.presence = Presence::Present(self.installs);
            state.lists_served = wanted;
        });
    }

    /// The controllers hear first, so that they pause and do not act on an empty cache.
    fn empty(&self, presence: Presence) {
        self.feed.state.send_modify(|state| state.presence = presence);
        for shared in self.caches.stores_of(&self.feed.kind) {
            shared.update(|store| store.unlisted(&self.feed.shard));
        }
    }

    async fn complain(&mut self, verb: &str, failure: &Failure) {
        tracing::warn!("{}", failure.to_error(format_args!("{verb} {}", self.feed), &self.feed.kind));
        self.pause(AFTER_FAILURE, failure).await;
    }

    async fn pause(&mut self, backoff: Backoff, failure: &Failure) {
        self.failures = self.failures.saturating_add(1);
        let delay = backoff.delay(self.failures).mul_f64(0.5 + fastrand::f64() / 2.0);
        tokio::time::sleep(delay.max(failure.retry_after().unwrap_or_default())).await;
    }
}
