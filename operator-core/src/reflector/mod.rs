//! The reflector: the list-and-watch loop that fills the stores of one informer.
//!
//! A reflector never gives up, never applies part of a list, and never logs the body of an object.
//!
//! - [`discovery`] finds out whether the kind is served.
//! - [`load`] lists beside the watch, to replace stubs.
//! - [`pages`] reads a paginated list, when a streaming list is not available.
//! - [`pending_list`] collects a list until it is complete.
//! - [`retry`] computes the delay after a failure.

mod discovery;
pub(crate) mod load;
pub(crate) mod pages;
mod pending_list;
mod retry;

use std::{
    convert::Infallible,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use tokio::{sync::mpsc, time::timeout};
use tracing::Instrument;

use self::{discovery::KindDiscovery, pages::Pages, pending_list::PendingList, retry::Retries};
use crate::{
    cache::{Caches, Informer, InformerState, Origin, Presence, SharedStore, WhenAbsent},
    client::{ApiClient, Event, EventStream, Failure, HEALTHY_WATCH, Start},
    env::TaskGroup,
    types::Version,
};

/// The time between lists of a kind that cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// How long a streaming list may be silent before it is abandoned. A server that treats the request as a plain watch
/// never marks the end of the list.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The server sends a streaming list one object at a time, and waking up for each object costs more than parsing it. So
/// once a list has this many objects, the rest are read in batches.
const LONG_LIST: usize = 200;

/// Starts a reflector for each informer received from `wanted`. A reflector runs for as long as its informer has a
/// holder.
pub(crate) async fn run_reflectors(
    caches: Arc<Caches>,
    mut wanted: mpsc::UnboundedReceiver<Arc<Informer>>,
    api: ApiClient,
) {
    let reflectors = TaskGroup::new(&api.env, tokio::runtime::Handle::current(), "runs the watches");
    let (_abort, may_stream) = (reflectors.abort_on_drop(), Arc::new(AtomicBool::new(true)));
    while let Some(informer) = wanted.recv().await {
        reflectors
            .spawn(reflect(caches.clone(), informer, api.clone(), may_stream.clone()).in_current_span());
    }
}

async fn reflect(caches: Arc<Caches>, informer: Arc<Informer>, api: ApiClient, may_stream: Arc<AtomicBool>) {
    let mut discovery = KindDiscovery::new(&caches, informer.clone(), api.clone());
    let mut reflector = Reflector {
        caches: &caches,
        informer: &informer,
        api,
        may_stream,
        stores: Vec::new(),
        retries: Retries::default(),
        watch_ends_at: None,
        is_polled: false,
    };
    reflector.note_activity();
    loop {
        let wanted = informer.state.borrow().lists_wanted;
        tokio::select! {
            biased;
            () = informer.until(|state| state.lists_wanted > wanted || state.holders == 0) => {}
            never = reflector.run_while_served(&mut discovery, wanted) => match never {},
        }
        if informer.state.borrow().holders == 0 {
            reflector.unlist(Presence::Unknown);
            if informer.dismiss_reflector() {
                return;
            }
        }
    }
}

struct Reflector<'a> {
    caches: &'a Caches,
    informer: &'a Informer,
    api: ApiClient,
    /// The stores that received the last list. A store that was attached later must get no event until it has received
    /// a list.
    stores: Vec<Weak<SharedStore>>,
    retries: Retries,
    /// Whether to try streaming lists. All the reflectors of a cluster share this flag, which is cleared when the
    /// server refuses a streaming list.
    may_stream: Arc<AtomicBool>,
    /// When the server should end the most recently opened watch.
    watch_ends_at: Option<Instant>,
    /// Whether the server has refused the verb `watch`, as some aggregated servers do.
    is_polled: bool,
}

impl Reflector<'_> {
    async fn run_while_served(&mut self, discovery: &mut KindDiscovery, wanted: u64) -> Infallible {
        loop {
            while !discovery.is_served().await {
                self.mark_absent(wanted);
                self.retries.failures = 0;
                discovery.until_worth_asking().await;
            }
            let refusal = tokio::select! {
                biased;
                () = discovery.gone() => None,
                not_found = self.list_and_watch(wanted) => Some(not_found),
            };
            self.mark_absent(wanted);
            if let Some(not_found) = refusal {
                discovery.note_not_found();
                self.back_off(Some(&not_found)).await;
            }
        }
    }

    /// Lists and watches, and retries after failures. Returns only when the server answers 404 for the kind.
    async fn list_and_watch(&mut self, wanted: u64) -> Failure {
        loop {
            let ending = match self.list().await {
                Ok(_) if self.is_polled => {
                    self.mark_listed(wanted);
                    self.retries.failures = 0;
                    self.clear_error();
                    tokio::time::sleep(POLL_INTERVAL).await;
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
                    let informer = self.informer;
                    self.log(|| {
                        tracing::info!(
                            "{informer} cannot be watched, so it is listed every {POLL_INTERVAL:?}"
                        )
                    });
                    self.is_polled = true;
                }
                Err(("list", failure)) if failure.is_forbidden() && self.may_be_left_out() => {
                    self.mark_denied(wanted, &failure);
                    self.back_off(Some(&failure)).await;
                }
                Err((verb, failure)) if !failure.is_about_version() => {
                    self.report_and_back_off(verb, &failure).await
                }
                Ok(()) | Err(_) => self.back_off(None).await,
            }
        }
    }

    /// Watches from `version`, and reopens the watch each time it ends. Returns when a new list is needed.
    ///
    /// An etcd restore takes resource versions backwards, and a watch from a future version stays silent instead of
    /// failing. So the reflector lists again if the server was down. If only the connection broke, the reflector checks
    /// the server's current version before it resumes.
    async fn keep_watching(
        &mut self,
        mut version: Version,
        mut open: Option<EventStream>,
    ) -> Result<(), Failure> {
        let mut was_interrupted = true;
        loop {
            let began = self.api.env.now();
            let events = match open.take() {
                Some(events) => Ok(events),
                None => self.open(Start::After(&version)).await,
            };
            let ending = match events {
                Ok(events) => {
                    self.retries.warming_since = None;
                    // The server ends a watch early when it restarts or loads a new schema, so the schema may have
                    // changed.
                    if was_interrupted {
                        self.informer.redefine(self.api.env.now());
                    }
                    self.watch(events, &mut version).await
                }
                Err(failure) if failure.is_forbidden() && self.may_be_left_out() => return Err(failure),
                Err(failure) if matches!(failure.code(), Some(401 | 403 | 429)) => Err(failure),
                Err(failure) => return Err(failure),
            };
            was_interrupted = ending.is_err() || Some(self.api.env.now()) < self.watch_ends_at;
            let was_healthy = self.api.env.now() - began >= HEALTHY_WATCH;
            if was_healthy {
                self.retries.failures = 0;
                self.informer.evict_unread();
            }
            match ending {
                Ok(()) if was_healthy => continue,
                Ok(()) => self.back_off(None).await,
                Err(failure) if failure.is_about_version() || failure.code() == Some(404) => {
                    return Err(failure);
                }
                Err(failure) => {
                    self.report_and_back_off("watch", &failure).await;
                    if failure.code().is_none()
                        && self.api.current_version(&self.informer.source, &self.informer.scope).await?
                            < version
                    {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Lists the objects into the stores, and returns the list's version. After a streaming list, also returns the
    /// watch, which is already open.
    async fn list(&mut self) -> Result<(Version, Option<EventStream>), Failure> {
        if self.may_stream.load(Ordering::Relaxed) && !self.is_polled {
            match self.stream_list().await {
                Ok(Some((version, events))) => return Ok((version, Some(events))),
                Err(failure) if failure.is_throttling() || failure.code() == Some(404) => {
                    return Err(failure);
                }
                Err(failure) if failure.refuses_streaming() => {
                    self.may_stream.store(false, Ordering::Relaxed)
                }
                Ok(None) | Err(_) => {}
            }
        }
        let mut list = PendingList::new(self.informer);
        let mut pages = Pages::new(&self.api, self.informer);
        // A server that has just failed should not be asked for large pages.
        pages.may_grow &= self.retries.failures == 0;
        while let Some(records) = pages.next().await? {
            self.note_activity();
            records.iter().for_each(|record| list.add(record));
        }
        let version = pages.version();
        self.publish(list, &version);
        Ok((version, None))
    }

    /// Tries a streaming list. Returns `None` if the stream ends or goes silent before the list is complete.
    async fn stream_list(&mut self) -> Result<Option<(Version, EventStream)>, Failure> {
        let mut list = PendingList::new(self.informer);
        let Ok(events) = timeout(STREAM_IDLE_TIMEOUT, self.open(Start::List)).await else { return Ok(None) };
        let mut events = events?;
        for count in 0usize.. {
            let Some(event) = timeout(STREAM_IDLE_TIMEOUT, events.try_next()).await.unwrap_or(Ok(None))?
            else {
                break;
            };
            self.api.env.batch_input(count >= LONG_LIST && !matches!(event, Event::EndOfList(_)));
            self.note_activity();
            match event {
                Event::Put(record) => list.add(&record),
                // The server may catch up with the present before it ends the list.
                Event::Deleted(last) => list.delete(&last),
                Event::Bookmark(_) => {}
                Event::EndOfList(version) => {
                    self.publish(list, &version);
                    return Ok(Some((version, events)));
                }
            }
        }
        Ok(None)
    }

    fn publish(&mut self, list: PendingList, version: &Version) {
        let mut skipped_to = self.informer.skipped_to.lock();
        (self.stores, *skipped_to) = (list.publish(&self.informer.scope, version), None);
    }

    async fn open(&mut self, start: Start<'_>) -> Result<EventStream, Failure> {
        let (informer, timeout) = (self.informer, self.api.watch_timeout());
        self.watch_ends_at = Some(self.api.env.now() + timeout);
        self.api
            .watch(&informer.source, informer.scope.as_deref(), start, informer.parser.clone(), timeout)
            .await
    }

    /// Applies the events of one watch request until it ends, and updates `version` after each event.
    async fn watch(&self, mut events: EventStream, version: &mut Version) -> Result<(), Failure> {
        self.note_activity();
        self.clear_error();
        while let Some(event) = events.try_next().await? {
            self.note_activity();
            self.apply(&event);
            version.clone_from(event.version());
        }
        Ok(())
    }

    fn apply(&self, event: &Event) {
        let scope = &self.informer.scope;
        // Decoding runs user code, so decode before taking the lock.
        let stores = Vec::from_iter(self.stores.iter().filter_map(Weak::upgrade).map(|shared| match event {
            Event::Put(record) => (Some(shared.entry(record)), shared),
            _ => (None, shared),
        }));
        let skipped_to = self.informer.skipped_to.lock();
        if skipped_to.as_ref().is_some_and(|skipped_to| event.version() <= skipped_to) {
            return;
        }
        for (entry, shared) in stores {
            match (entry, event) {
                (Some(entry), _) => shared.update(|store| store.watched_put(scope, entry)),
                (None, Event::Deleted(last)) => shared.update(|store| store.watched_delete(scope, last)),
                (None, bookmark) => {
                    shared.update(|store| store.bookmarked(scope, bookmark.version().clone()))
                }
            }
        }
    }

    fn clear_error(&self) {
        if self.informer.state.borrow().last_error.is_some() {
            self.log(|| tracing::info!("watching {} again", self.informer));
            self.announce(|state| state.last_error = None);
        }
    }

    fn note_activity(&self) {
        *self.informer.last_activity.lock() = Some(self.api.env.now());
    }

    fn announce(&self, change: impl FnOnce(&mut InformerState)) {
        self.informer.state.send_modify(change);
        self.informer.stores().iter().for_each(|shared| shared.announce_state());
    }

    fn mark_listed(&mut self, wanted: u64) {
        let presence = self.informer.presence();
        if presence == Presence::Absent && self.logs_for_its_kind() {
            tracing::info!("{} is served now", self.informer.source.kind);
        }
        let is_new = !matches!(presence, Presence::Present(_));
        self.informer.state.send_modify(|state| {
            state.times_present += u64::from(is_new);
            (state.presence, state.lists_served) = (Presence::Present(state.times_present), wanted);
        });
        // A relist does not change the state of a declared store, so only the other stores announce it.
        let stores = self.stores.iter().filter_map(Weak::upgrade);
        stores
            .filter(|shared| is_new || !self.caches.is_declared(shared.id))
            .for_each(|shared| shared.announce_state());
    }

    /// Whether this informer covers one of several watched namespaces, so that the operator can go on without it.
    /// Deleting a namespace also deletes the operator's Role there.
    fn may_be_left_out(&self) -> bool {
        let watched = &self.caches.namespaces.watched;
        self.informer.origin == Origin::Declared
            && watched.len() > 1
            && self.informer.scope.as_deref().is_some_and(|namespace| watched.contains(namespace))
    }

    /// Marks the namespace as forbidden. The stores keep their objects, because a 403 does not mean that the objects
    /// were deleted.
    fn mark_denied(&self, wanted: u64, failure: &Failure) {
        let error = failure.to_error(format_args!("list {}", self.informer), &self.informer.source.kind);
        if self.informer.presence() != Presence::Denied {
            let error = error.and("If the namespace is gone, take it out of --watch-namespace. Nothing in it is reconciled meanwhile");
            tracing::error!("{error}");
            self.informer.stores().iter().for_each(|shared| shared.freeze(&self.informer.scope));
            self.announce(|state| (state.presence, state.last_error) = (Presence::Denied, Some(error)));
        }
        self.informer
            .state
            .send_modify(|state| (state.lists_served, state.error_count) = (wanted, state.error_count + 1));
    }

    fn mark_absent(&self, wanted: u64) {
        if self.informer.presence() != Presence::Absent {
            if self.logs_for_its_kind() {
                let (kind, version) = (&self.informer.source.kind, self.informer.source.kind.version());
                let stores = self.caches.stores_of(kind);
                if stores.iter().any(|store| store.when_absent() == WhenAbsent::LastKnown) {
                    tracing::warn!(
                        "waiting for {kind}, which the cluster does not serve at {version}. Install its CRD"
                    );
                } else {
                    tracing::info!("doing without {kind}, which the cluster does not serve at {version}");
                }
            }
            self.unlist(Presence::Absent);
        } else if self.informer.state.borrow().last_error.is_some() {
            // An absent kind has no watch whose success would clear the error, so clear it here.
            self.announce(|state| state.last_error = None);
        }
        self.informer.state.send_modify(|state| state.lists_served = wanted);
    }

    fn unlist(&self, presence: Presence) {
        self.announce(|state| (state.presence, state.last_error) = (presence, None));
        for shared in self.informer.stores() {
            match (presence, shared.when_absent()) {
                (Presence::Absent, WhenAbsent::LastKnown) => shared.freeze(&self.informer.scope),
                _ => shared.update(|store| store.unlisted(&self.informer.scope)),
            }
        }
    }

    /// Whether this is the first declared informer of its kind. Only that informer logs that the kind has come or gone.
    fn logs_for_its_kind(&self) -> bool {
        let is_of_same_kind = |informer: &Arc<Informer>| {
            informer.origin == Origin::Declared && informer.source.kind == self.informer.source.kind
        };
        let first = self.caches.held_informers().into_iter().find(is_of_same_kind);
        first.is_some_and(|first| std::ptr::eq(&*first, self.informer))
    }

    fn log(&self, log: impl FnOnce()) {
        if self.informer.origin != Origin::Internal {
            log();
        }
    }

    /// Reports a failure, and waits before the next request. A failure that repeats is logged once.
    async fn report_and_back_off(&mut self, verb: &str, failure: &Failure) {
        if self.retries.is_worth_reporting(self.api.env.now(), failure) {
            let error =
                failure.to_error(format_args!("{verb} {}", self.informer), &self.informer.source.kind);
            if self.informer.state.borrow().last_error.as_ref() != Some(&error) {
                self.log(|| tracing::warn!("{error}"));
            }
            self.announce(|state| {
                (state.last_error, state.error_count) = (Some(error), state.error_count + 1)
            });
        }
        self.back_off(Some(failure)).await;
    }

    async fn back_off(&mut self, after: Option<&Failure>) {
        let jitter = self.api.env.random().f64();
        let _ = timeout(self.retries.next_delay(after, jitter), self.api.redirected()).await;
    }
}

#[cfg(test)]
mod tests;
