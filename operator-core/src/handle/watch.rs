//! A watch that was opened at run time, and the subscriptions to it.

use std::{fmt, sync::Arc};

use kube::{api::DynamicObject, core::Selector};
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::{cache::get, listing::Listing};
use crate::{
    cache::{OpenWatch, SharedStore, StoreId, WatchUpdate},
    context::{AnyCx, Cx},
    queue::ReadScope,
    types::{ClusterError, ErrorKind, Key, ObjectKey},
};

/// A cache of a kind that was chosen at run time. [`Watches::open`](crate::Watches::open) makes one.
///
/// Reads subscribe as those of a [`Cache`](crate::Cache) do, and also to the watch's [`state`](Self::state).
/// Until the first list they fail with [`ErrorKind::NotSynced`], which a hook can pass on with `?`: it
/// quietly runs again. A kind that is not served reads as having no objects.
#[derive(Clone)]
pub struct Watch(pub(super) ScheduledWatch);

#[derive(Clone)]
pub(super) struct ScheduledWatch {
    pub(super) open: Arc<OpenWatch>,
    /// The ID by which the scheduler knows the watch. It also tells in which cluster the watch was opened.
    pub(super) scheduled_id: StoreId,
}

/// The state of a [`Watch`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WatchState {
    /// The first list has not completed yet.
    Starting,
    /// The kind has been listed, and the watch follows its changes.
    Current,
    /// The cluster does not serve the kind. The watch starts by itself if that changes.
    Absent,
    /// Its last list or watch request failed, and it tries again with backoff.
    Failing(ClusterError),
    /// Someone called [`Watch::stop`], for this reason.
    Stopped(String),
}

impl Watch {
    /// The object of that name. `namespace` is `None` for a cluster-scoped kind.
    pub fn get(
        &self,
        cx: &Cx,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<Arc<DynamicObject>>, ClusterError> {
        get(cx.reader(), &*self.readable(cx)?, ObjectKey::new(namespace, name))
    }

    /// Every object.
    pub fn list(&self, cx: &Cx) -> Result<Listing<DynamicObject>, ClusterError> {
        self.select(cx, Selector::default())
    }

    /// Every object in `namespace`. It is an error if that namespace is not watched.
    pub fn list_in(
        &self,
        cx: &Cx,
        namespace: impl AsRef<str>,
    ) -> Result<Listing<DynamicObject>, ClusterError> {
        self.select_in(cx, namespace, Selector::default())
    }

    /// The objects whose labels match.
    pub fn select(
        &self,
        cx: &Cx,
        labels: impl Into<Selector>,
    ) -> Result<Listing<DynamicObject>, ClusterError> {
        Ok(Listing::read(cx.reader(), &*self.readable(cx)?, None, Some(labels.into())))
    }

    /// As [`select`](Self::select), in one namespace. It is an error if that is not watched.
    pub fn select_in(
        &self,
        cx: &Cx,
        namespace: impl AsRef<str>,
        labels: impl Into<Selector>,
    ) -> Result<Listing<DynamicObject>, ClusterError> {
        let (store, namespace) = (self.readable(cx)?, Some(namespace.as_ref()));
        cx.reader().check_watched(&store, namespace)?;
        Ok(Listing::read(cx.reader(), &store, namespace, Some(labels.into())))
    }

    /// The state of the watch. The key runs again when the state changes, and after each failed request.
    pub fn state(&self, cx: &Cx) -> WatchState {
        self.depend_on_state(cx);
        match self.0.open.store() {
            Err(reason) => WatchState::Stopped(reason.to_string()),
            Ok(store) => match store.last_error() {
                Some(error) => WatchState::Failing(error),
                None if store.is_listed() => WatchState::Current,
                None if store.is_absent() => WatchState::Absent,
                None => WatchState::Starting,
            },
        }
    }

    /// Waits until reads succeed, and fails if the watch is stopped. This is for init hooks and tasks, which are not
    /// run again when the list arrives.
    pub async fn synced(&self) -> Result<(), ClusterError> {
        self.0.open.settled().await.map_err(|reason| self.stopped(&reason))
    }

    /// Stops the watch for all its users, who can read `reason` in its state. Opening it again starts a new one.
    ///
    /// Stopping the watch does not wake the calling key.
    pub fn stop(&self, cx: &Cx, reason: impl fmt::Display) {
        cx.schedule(|scheduler, run| scheduler.forget_store(run, self.0.scheduled_id));
        self.0.open.stop(reason.to_string().into());
    }

    /// Subscribes a task to each change and each error. Dropping the subscription unsubscribes.
    pub fn subscribe(&self) -> Subscription {
        let updates = self.0.open.subscribe();
        let first = self.0.open.store().ok().and_then(|store| match store.last_error() {
            _ if store.is_listed() => Some(WatchEvent::Resync),
            None if store.is_absent() => Some(WatchEvent::Absent),
            last_error => last_error.map(WatchEvent::Failed),
        });
        Subscription { _watch: self.clone(), updates, next: first }
    }

    /// How many subscriptions there are.
    pub fn subscribers(&self) -> usize {
        self.0.open.subscribers()
    }

    fn depend_on_state(&self, cx: &Cx) {
        let is_in_place = cx.term().scheduled_id(self.0.open.id) == self.0.scheduled_id;
        assert!(
            is_in_place,
            "a `Watch` is read with the context of another cluster. Use the context that opened it"
        );
        cx.reader().depend(self.0.open.id, ReadScope::State);
    }

    fn readable(&self, cx: &Cx) -> Result<Arc<SharedStore>, ClusterError> {
        self.depend_on_state(cx);
        let store = self.0.open.store().map_err(|reason| self.stopped(&reason))?;
        if store.is_readable() {
            return Ok(store);
        }
        Err(store
            .last_error()
            .unwrap_or_else(|| self.error(ErrorKind::NotSynced, "its first list is on its way")))
    }

    fn stopped(&self, reason: &str) -> ClusterError {
        self.error(ErrorKind::Stopped, format_args!("the watch was stopped: {reason}"))
    }

    fn error(&self, kind: ErrorKind, reason: impl fmt::Display) -> ClusterError {
        ClusterError::cannot(kind, format_args!("read {}", self.0.open.view.source), reason)
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Watch<{}>", self.0.open.view.source)
    }
}

/// The events of a [`Watch`], in order. A subscription that falls 1,024 changes behind blocks nobody: it loses those
/// changes, and gets [`WatchEvent::Resync`].
pub struct Subscription {
    _watch: Watch,
    updates: Receiver<WatchUpdate>,
    next: Option<WatchEvent>,
}

/// One thing that happened to a [`Watch`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum WatchEvent {
    /// Read the whole watch now: it has just been listed, or events were lost.
    Resync,
    /// This object appeared or changed. Read it with [`Watch::get`].
    Changed(Key<DynamicObject>),
    /// This object is gone.
    Deleted(Key<DynamicObject>),
    /// The kind is not served, and so has no objects.
    Absent,
    /// A list or watch request failed. The watch tries again, unless it is [stopped](Watch::stop).
    Failed(ClusterError),
}

impl Subscription {
    /// The next event, or `None` once the watch is stopped. No event is lost if this is cancelled.
    pub async fn next(&mut self) -> Option<WatchEvent> {
        if let Some(first) = self.next.take() {
            return Some(first);
        }
        Some(match self.updates.recv().await {
            Ok(WatchUpdate::Listed) => WatchEvent::Resync,
            Ok(WatchUpdate::Changed(key)) => WatchEvent::Changed(Key::typed(key)),
            Ok(WatchUpdate::Deleted(key)) => WatchEvent::Deleted(Key::typed(key)),
            Ok(WatchUpdate::Absent) => WatchEvent::Absent,
            Ok(WatchUpdate::Failed(error)) => WatchEvent::Failed(error),
            Err(RecvError::Closed) => return None,
            Err(RecvError::Lagged(_)) => {
                self.updates = self.updates.resubscribe();
                WatchEvent::Resync
            }
        })
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
