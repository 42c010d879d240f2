//! The list-and-watch loop behind one feed.
//!
//! It never gives up, never applies part of a list, and never logs the body of an object. It may list in [`pages`],
//! and its [`lookout`] knows whether the kind is served.

mod draft;
mod lookout;
pub(crate) mod pages;

use std::{
    convert::Infallible,
    sync::{Arc, Weak, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use self::{draft::Draft, lookout::Lookout, pages::Pages};
use crate::{
    cache::{
        catalog::Caches,
        feed::{Feed, FeedState, Origin, Presence},
        shared::{SharedStore, WhenAbsent},
    },
    client::{
        api::Failure,
        http::HttpApi,
        watch::{Event, Events, SOUND_WATCH, Start, watch_timeout},
    },
    clock::now,
    vocabulary::{backoff::Backoff, version::Version},
};

const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// The server fills its own cache of a new kind in less than this. If it takes longer, something is in its way.
const WARMING_UP: Duration = Duration::from_secs(5);

/// How often a kind is listed that cannot be watched.
const POLLING: Duration = Duration::from_secs(5);

/// A server that takes a streaming list for a plain watch never says that the list is over.
const STREAM_SILENCE: Duration = Duration::from_secs(10);

/// The server sends a streaming list object by object, and to be woken for each costs more than to read it. So once a
/// list has this many, and the next has taken this long, they are left to gather for this long.
const LONG_LIST: usize = 200;
const CAUGHT_UP: Duration = Duration::from_micros(40);
const GATHERING: Duration = Duration::from_millis(3);
/// A large object takes as long to parse, so this many are read before the next pause.
const LEAST_GATHERED: usize = 32;

/// Follows each feed that comes from `wanted`, for as long as it is held. It panics if one of them does.
pub(crate) async fn follow_all(
    caches: Arc<Caches>,
    mut wanted: mpsc::UnboundedReceiver<Arc<Feed>>,
    api: HttpApi,
) {
    let mut followers = JoinSet::new();
    loop {
        tokio::select! {
            Some(feed) = wanted.recv() => drop(followers.spawn(follow(caches.clone(), feed, api.clone()))),
            Some(ended) = followers.join_next() => {
                if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                    std::panic::resume_unwind(panic);
                }
            }
            else => return,
        }
    }
}

async fn follow(caches: Arc<Caches>, feed: Arc<Feed>, api: HttpApi) {
    let mut lookout = Lookout::new(&caches, feed.clone(), api.clone());
    let mut follower = Follower {
        caches: &caches,
        feed: &feed,
        api,
        stores: Vec::new(),
        failures: 0,
        watch_ends_at: now(),
        warming_since: None,
        is_polled: false,
    };
    loop {
        let wanted = feed.state.borrow().lists_wanted;
        tokio::select! {
            biased;
            () = feed.until(|state| state.lists_wanted > wanted || state.holders == 0) => {}
            never = follower.follow_installs(&mut lookout, wanted) => match never {},
        }
        if feed.state.borrow().holders == 0 {
            follower.unlist(Presence::Unknown);
            if feed.dismiss_follower() {
                return;
            }
        }
    }
}

struct Follower<'a> {
    caches: &'a Caches,
    feed: &'a Feed,
    api: HttpApi,
    /// Those that had the last list. One that came since must get no event before a list.
    stores: Vec<Weak<SharedStore>>,
    failures: u32,
    /// When the server is to end the watch that was last opened.
    watch_ends_at: Instant,
    /// When the server first said that it is filling its cache, since it last accepted a watch.
    warming_since: Option<Instant>,
    /// Whether the server has refused the verb `watch`, as some aggregated ones do.
    is_polled: bool,
}

impl Follower<'_> {
    async fn follow_installs(&mut self, lookout: &mut Lookout, wanted: u64) -> Infallible {
        loop {
            while !lookout.is_served().await {
                self.mark_absent(wanted);
                self.failures = 0;
                lookout.news().await;
            }
            let refusal = tokio::select! {
                biased;
                () = lookout.gone() => None,
                not_found = self.list_and_watch(wanted) => Some(not_found),
            };
            self.mark_absent(wanted);
            if let Some(not_found) = refusal {
                lookout.doubt();
                self.pause(Some(&not_found)).await;
            }
        }
    }

    /// Returns only if the server does not know the kind.
    async fn list_and_watch(&mut self, wanted: u64) -> Failure {
        loop {
            let ending = match self.list().await {
                Ok(_) if self.is_polled => {
                    self.mark_listed(wanted);
                    self.failures = 0;
                    self.clear_trouble();
                    tokio::time::sleep(POLLING).await;
                    continue;
                }
                Ok((version, events)) => {
                    self.mark_listed(wanted);
                    self.keep_watching(version, events).await.map_err(|failure| ("watch", failure))
                }
                Err(failure) => Err(("list", failure)),
            };
            match ending {
                Err((_, failure)) if failure.code() == Some(404) => return failure,
                Err(("watch", failure)) if failure.code() == Some(405) => {
                    self.log(|| {
                        tracing::info!("{} cannot be watched, so it is listed every {POLLING:?}", self.feed)
                    });
                    self.is_polled = true;
                }
                Err(("list", failure)) if failure.is_forbidden() && self.may_be_left_out() => {
                    self.mark_denied(wanted, &failure);
                    self.pause(Some(&failure)).await;
                }
                Err((verb, failure)) if !failure.is_about_version() => self.complain(verb, &failure).await,
                Ok(()) | Err(_) => self.pause(None).await,
            }
        }
    }

    /// Returns when only a new list can go on from here.
    ///
    /// A restore of etcd takes versions backwards, and a watch from a version that is yet to come just
    /// stays silent. So a server that was down is listed again, and one that broke off is asked first.
    async fn keep_watching(&mut self, mut version: Version, mut open: Option<Events>) -> Result<(), Failure> {
        let mut was_interrupted = true;
        loop {
            let began = tokio::time::Instant::now();
            let events = match open.take() {
                Some(events) => Ok(events),
                None => self.open(Start::After(&version)).await,
            };
            let ending = match events {
                Ok(events) => {
                    self.warming_since = None;
                    // The server ends a watch early when it restarts, or takes up a new schema.
                    if was_interrupted {
                        self.feed.redefine(now());
                    }
                    self.watch(events, &mut version).await
                }
                Err(failure) if failure.is_forbidden() && self.may_be_left_out() => return Err(failure),
                Err(failure) if matches!(failure.code(), Some(401 | 403 | 429)) => Err(failure),
                Err(failure) => return Err(failure),
            };
            was_interrupted = ending.is_err() || now() < self.watch_ends_at;
            let was_sound = began.elapsed() >= SOUND_WATCH;
            if was_sound {
                self.failures = 0;
                self.feed.cool();
            }
            match ending {
                Ok(()) if was_sound => continue,
                Ok(()) => self.pause(None).await,
                Err(failure) if failure.is_about_version() || failure.code() == Some(404) => {
                    return Err(failure);
                }
                Err(failure) => {
                    self.complain("watch", &failure).await;
                    if failure.code().is_none()
                        && self.api.current_version(&self.feed.source, &self.feed.shard).await? < version
                    {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// With a streaming list, the watch that follows it is open already.
    async fn list(&mut self) -> Result<(Version, Option<Events>), Failure> {
        if self.caches.may_stream.load(Ordering::Relaxed) && !self.is_polled {
            match self.stream_list().await {
                Ok(Some((version, events))) => return Ok((version, Some(events))),
                Err(failure) if failure.is_throttling() || failure.code() == Some(404) => {
                    return Err(failure);
                }
                Err(failure) if failure.refuses_streaming() => {
                    self.caches.may_stream.store(false, Ordering::Relaxed)
                }
                Ok(None) | Err(_) => {}
            }
        }
        let mut draft = Draft::new(self.feed);
        let mut pages = Pages::new(&self.api, self.feed).growing(self.failures == 0);
        while let Some(records) = pages.next().await? {
            self.hear();
            records.iter().for_each(|record| draft.add(record));
        }
        let version = pages.version();
        self.publish(draft, &version);
        Ok((version, None))
    }

    /// `None` if the stream stops before the list is whole.
    async fn stream_list(&mut self) -> Result<Option<(Version, Events)>, Failure> {
        let mut draft = Draft::new(self.feed);
        let Ok(events) = timeout(STREAM_SILENCE, self.open(Start::List)).await else { return Ok(None) };
        let (mut events, mut pauses_from) = (events?, LONG_LIST);
        for count in 0usize.. {
            let asked = Instant::now();
            let Some(event) = timeout(STREAM_SILENCE, events.try_next()).await.unwrap_or(Ok(None))? else {
                break;
            };
            if count >= pauses_from && asked.elapsed() > CAUGHT_UP {
                pauses_from = count + LEAST_GATHERED;
                tokio::time::sleep(GATHERING).await;
            }
            self.hear();
            match event {
                Event::Put(record) => draft.add(&record),
                // The server may catch up with the present before it ends the list.
                Event::Deleted(last) => draft.delete(&last),
                Event::Bookmark(_) => {}
                Event::EndOfList(version) => {
                    self.publish(draft, &version);
                    return Ok(Some((version, events)));
                }
            }
        }
        Ok(None)
    }

    fn publish(&mut self, draft: Draft, version: &Version) {
        let mut skipped_to = self.feed.skipped_to.lock();
        (self.stores, *skipped_to) = (draft.publish(&self.feed.shard, version), None);
    }

    async fn open(&mut self, start: Start<'_>) -> Result<Events, Failure> {
        let (feed, timeout) = (self.feed, watch_timeout());
        self.watch_ends_at = now() + timeout;
        self.api.watch(&feed.source, feed.shard.as_deref(), start, feed.parser.clone(), timeout).await
    }

    /// Follows one watch request to its end, and keeps `version` at the last event.
    async fn watch(&self, mut events: Events, version: &mut Version) -> Result<(), Failure> {
        self.hear();
        self.clear_trouble();
        while let Some(event) = events.try_next().await? {
            self.hear();
            self.apply(&event);
            version.clone_from(event.version());
        }
        Ok(())
    }

    fn apply(&self, event: &Event) {
        let (shard, skipped_to) = (&self.feed.shard, self.feed.skipped_to.lock());
        if skipped_to.as_ref().is_some_and(|skipped_to| event.version() <= skipped_to) {
            return;
        }
        for shared in self.stores.iter().filter_map(Weak::upgrade) {
            match event {
                Event::Put(record) => {
                    let entry = shared.entry(record);
                    shared.update(|store| store.watched_put(shard, entry));
                }
                Event::Deleted(last) => shared.update(|store| store.watched_delete(shard, last)),
                Event::Bookmark(version) | Event::EndOfList(version) => {
                    shared.update(|store| store.bookmarked(shard, version.clone()));
                }
            }
        }
    }

    fn clear_trouble(&self) {
        if self.feed.state.borrow().trouble.is_some() {
            self.log(|| tracing::info!("watching {} again", self.feed));
            self.announce(|state| state.trouble = None);
        }
    }

    fn hear(&self) {
        *self.feed.heard_at.lock() = Instant::now();
    }

    fn announce(&self, change: impl FnOnce(&mut FeedState)) {
        self.feed.state.send_modify(change);
        self.feed.stores().iter().for_each(|shared| shared.announce_state());
    }

    fn mark_listed(&mut self, wanted: u64) {
        let presence = self.feed.presence();
        if presence == Presence::Absent && self.speaks_for_its_kind() {
            tracing::info!("{} is served now", self.feed.source.kind);
        }
        let is_new = !matches!(presence, Presence::Present(_));
        self.feed.state.send_modify(|state| {
            state.installs += u64::from(is_new);
            (state.presence, state.lists_served) = (Presence::Present(state.installs), wanted);
        });
        // To a declared store, a relist is no news.
        let stores = self.stores.iter().filter_map(Weak::upgrade);
        stores
            .filter(|shared| is_new || !self.caches.is_declared(shared.id))
            .for_each(|shared| shared.announce_state());
    }

    /// Whether it is of one among several watched namespaces. One that is deleted takes its Role with it.
    fn may_be_left_out(&self) -> bool {
        let watched = &self.caches.namespaces.watched;
        self.feed.origin == Origin::Declared
            && watched.len() > 1
            && self.feed.shard.as_deref().is_some_and(|namespace| watched.contains(namespace))
    }

    /// Its objects stay as they were last seen, since to be forbidden is not to be deleted.
    fn mark_denied(&self, wanted: u64, failure: &Failure) {
        let error = failure.to_error(format_args!("list {}", self.feed), &self.feed.source.kind);
        if self.feed.presence() != Presence::Denied {
            let error = error.and("If the namespace is gone, take it out of --watch-namespace. Nothing in it is reconciled meanwhile");
            tracing::error!("{error}");
            self.feed
                .stores()
                .iter()
                .for_each(|shared| shared.change_quietly(|store| store.frozen(&self.feed.shard)));
            self.announce(|state| (state.presence, state.trouble) = (Presence::Denied, Some(error)));
        }
        self.feed
            .state
            .send_modify(|state| (state.lists_served, state.troubles) = (wanted, state.troubles + 1));
    }

    fn mark_absent(&self, wanted: u64) {
        if self.feed.presence() != Presence::Absent {
            if self.speaks_for_its_kind() {
                let (kind, version) = (&self.feed.source.kind, self.feed.source.kind.version());
                let stores = self.caches.stores_of(kind);
                if stores.iter().any(|store| store.when_absent == WhenAbsent::LastKnown) {
                    tracing::warn!(
                        "waiting for {kind}, which the cluster does not serve at {version}. Install its CRD"
                    );
                } else {
                    tracing::info!("doing without {kind}, which the cluster does not serve at {version}");
                }
            }
            self.unlist(Presence::Absent);
        } else if self.feed.state.borrow().trouble.is_some() {
            // No watch will ever be accepted, so this is the only sign that the server answers again.
            self.announce(|state| state.trouble = None);
        }
        self.feed.state.send_modify(|state| state.lists_served = wanted);
    }

    fn unlist(&self, presence: Presence) {
        self.announce(|state| (state.presence, state.trouble) = (presence, None));
        for shared in self.feed.stores() {
            match (presence, shared.when_absent) {
                (Presence::Absent, WhenAbsent::LastKnown) => {
                    shared.change_quietly(|store| store.frozen(&self.feed.shard))
                }
                _ => shared.update(|store| store.unlisted(&self.feed.shard)),
            }
        }
    }

    /// Of the declared feeds of a kind, the first does.
    fn speaks_for_its_kind(&self) -> bool {
        let is_fellow =
            |feed: &Arc<Feed>| feed.origin == Origin::Declared && feed.source.kind == self.feed.source.kind;
        self.caches
            .held_feeds()
            .into_iter()
            .find(is_fellow)
            .is_some_and(|first| std::ptr::eq(&*first, self.feed))
    }

    fn log(&self, log: impl FnOnce()) {
        if self.feed.origin != Origin::Internal {
            log();
        }
    }

    /// The same trouble is logged once.
    async fn complain(&mut self, verb: &str, failure: &Failure) {
        if !failure.is_warming_up() || now() >= *self.warming_since.get_or_insert(now()) + WARMING_UP {
            let error = failure.to_error(format_args!("{verb} {}", self.feed), &self.feed.source.kind);
            if self.feed.state.borrow().trouble.as_ref() != Some(&error) {
                self.log(|| tracing::warn!("{error}"));
            }
            self.announce(|state| (state.trouble, state.troubles) = (Some(error), state.troubles + 1));
        }
        self.pause(Some(failure)).await;
    }

    async fn pause(&mut self, after: Option<&Failure>) {
        self.failures = self.failures.saturating_add(1);
        let delay = AFTER_FAILURE.delay(self.failures).mul_f64(0.5 + fastrand::f64() / 2.0);
        let asked = after.filter(|failure| !failure.is_warming_up()).and_then(Failure::retry_after);
        tokio::time::sleep(delay.max(asked.unwrap_or_default())).await;
    }
}
