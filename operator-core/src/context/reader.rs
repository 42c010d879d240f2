//! The reads that all contexts share.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::{child_log::Unseen, live::LiveCx, visit::Place};
use crate::{
    cache::{Caches, Entry, NamespaceStanding, Observation, Record, SharedStore, Store, StoreId},
    client::{ApiClient, Call, Failure, READ_TIMEOUT, Request},
    queue::{Dependency, ReadScope},
    telemetry::{RunEvent, TraceLine},
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey},
};

/// An object, and the whole text of the reply that it came in.
type RecordAndJson = (Arc<Record>, String);

/// The context of any hook. Every context allows live reads.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a context", label = "expected the hook's `cx`")]
pub trait AnyCx: Sync {
    #[doc(hidden)]
    fn reader(&self) -> Reader<'_>;
}

/// A context that allows cached reads: a [`Cx`](crate::Cx) or an [`AdmissionCx`](crate::AdmissionCx).
///
/// A function that a reconcile and a webhook both call takes `&impl CacheCx`.
#[diagnostic::on_unimplemented(
    message = "a cache cannot be read through `{Self}`",
    label = "expected a `Cx` or an `AdmissionCx`",
    note = "the caches are not current yet in `#[on_elected]`. Use `get_live` or `list_live`, or move this to `#[on_init]`"
)]
pub trait CacheCx: AnyCx {}

#[diagnostic::do_not_recommend]
impl<C: AnyCx> AnyCx for &C {
    fn reader(&self) -> Reader<'_> {
        C::reader(self)
    }
}

#[diagnostic::do_not_recommend]
impl<C: CacheCx> CacheCx for &C {}

/// Performs the reads of a context. Other crates cannot name this type, and so cannot implement [`AnyCx`].
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub(crate) caches: &'a Caches,
    pub(crate) api: &'a ApiClient,
    /// The run that the reads are attributed to. `None` outside a term, as in a webhook.
    pub(crate) run: Option<&'a LiveCx>,
}

fn trace_line(kind: &Arc<KindInfo>, scope: &ReadScope) -> TraceLine {
    match scope {
        ReadScope::Name(key) => TraceLine::naming(kind, key),
        scope => TraceLine::saying(&scope.in_words(&kind.kind)).about(kind, None),
    }
}

/// The result of a cached read.
pub(crate) trait Countable {
    fn count(&self) -> usize;
}

impl<T> Countable for Option<T> {
    fn count(&self) -> usize {
        self.iter().len()
    }
}

impl<T> Countable for Vec<T> {
    fn count(&self) -> usize {
        self.len()
    }
}

impl Reader<'_> {
    /// Subscribes to `scope` before reading, so that no change is missed in between.
    pub(crate) fn read<T: Countable>(
        self,
        store: &SharedStore,
        scope: ReadScope,
        read: impl FnOnce(&Store) -> T,
    ) -> T {
        self.run.inspect(|cx| cx.tell_observer(|| RunEvent::Read(format!("{} {scope}", store.kind.kind))));
        let traced = self.run.filter(|cx| cx.keeps_history()).map(|cx| (cx, trace_line(&store.kind, &scope)));
        if matches!(scope, ReadScope::All | ReadScope::Labels(None, _) | ReadScope::Indexed(..)) {
            self.note_denied_namespaces(store);
        }
        self.depend(store.id, scope);
        self.run.inspect(|cx| cx.children().iter_mut().for_each(|log| log.note_read(&store.kind)));
        let found = store.read(read);
        traced.into_iter().for_each(|(cx, line)| cx.trace_read(|| line.finding(Some(found.count()))));
        found
    }

    /// Marks the run as having unseen objects if a namespace of `store` is forbidden. Call this for a
    /// read that spans namespaces.
    pub(crate) fn note_denied_namespaces(self, store: &SharedStore) {
        if let Some(cx) = self.run.filter(|_| store.denied_informers().next().is_some()) {
            cx.note_unseen(Unseen::DeniedNamespace(store.id));
        }
    }

    /// Whether the reader may use `namespace`, as far as the operator's namespace selector is concerned.
    pub(crate) fn reaches(self, namespace: Option<&str>) -> bool {
        let Some((selected, namespace)) = self.caches.selected_namespaces().zip(namespace) else {
            return true;
        };
        let standing = selected.standing(namespace);
        self.run.map_or(standing == NamespaceStanding::Served, |cx| cx.reaches_into(namespace, standing))
    }

    /// Fails if `store` cannot be read in `namespace`, so that the objects there are not mistaken for missing.
    pub(crate) fn check_watched(
        self,
        store: &SharedStore,
        namespace: Option<&str>,
    ) -> Result<(), ClusterError> {
        store.check_watched(namespace)?;
        if store.selected_namespaces().is_some() {
            self.check_selected(&store.kind, namespace)
        } else {
            Ok(())
        }
    }

    pub(crate) fn check_selected(self, kind: &KindInfo, namespace: Option<&str>) -> Result<(), ClusterError> {
        if !self.reaches(namespace) {
            self.depend_on_selector();
        }
        // Check again, because the namespace may have been loaded just before the key subscribed.
        if self.reaches(namespace) {
            return Ok(());
        }
        let action = format_args!("use {kind} in the namespace {:?}", namespace.unwrap_or_default());
        Err(ClusterError::cannot(
            ErrorKind::NotWatched,
            action,
            "it does not match --watch-namespace-selector",
        ))
    }

    /// Returns what `read` finds across namespaces, without the objects in the namespaces that are not served.
    pub(crate) fn among_served(
        self,
        store: &SharedStore,
        read: impl Fn() -> Vec<Arc<Entry>>,
    ) -> Vec<Arc<Entry>> {
        let Some(selected) = store.selected_namespaces() else { return read() };
        self.depend_on_selector();
        loop {
            let generation = selected.generation();
            let (reached, others): (Vec<_>, Vec<_>) =
                read().into_iter().partition(|entry| self.reaches(entry.record.key.namespace()));
            let is_retired =
                |entry: &Arc<Entry>| store.standing_of(&entry.record.key) == NamespaceStanding::Retired;
            self.run.filter(|_| others.iter().any(is_retired)).inspect(|cx| cx.note_missed_retired());
            // A namespace that was loaded meanwhile may have been read while it still had stubs.
            if selected.generation() == generation {
                return reached;
            }
        }
    }

    /// Runs the key again when a namespace starts or stops being served.
    pub(crate) fn depend_on_selector(self) {
        self.caches.selected_namespaces().inspect(|selected| self.depend(selected.store, ReadScope::State));
    }

    pub(crate) fn depend(self, store: StoreId, scope: ReadScope) {
        if let Some(cx) = self.run {
            let store = cx.term().scheduled_id(store);
            cx.schedule(|scheduler, run| scheduler.depend(run, Dependency { store, scope }));
        }
    }

    /// Panics unless this context reaches the cluster that `field` is declared for. The other cluster has neither the
    /// field's cache nor its rights, and a write that went there instead would be a leak.
    #[track_caller]
    pub(crate) fn check_place(self, place: Place, field: &dyn std::fmt::Debug) {
        match (place, self.run.and_then(LiveCx::visit)) {
            (Place::Home, Some(visit)) => panic!(
                "the field `{field:?}` is used with the context of the cluster {}. Give it `#[handle(in_members)]`, or use \
                 the hook's own context",
                visit.member
            ),
            (Place::Members, None) => panic!(
                "the field `{field:?}` has `in_members`, and is used with the hook's own context. Use it in the closure of \
                 `Members::in_each`, `only_in` or `in_one`"
            ),
            _ => {}
        }
    }

    pub(crate) fn note(self, what: impl FnOnce() -> String) {
        if let Some(cx) = self.run {
            cx.note(|| RunEvent::Read(what()));
        }
    }

    /// Gets the object from the API server, and updates the caches with the reply.
    pub(crate) async fn read_live(
        self,
        kind: &Arc<KindInfo>,
        key: &ObjectKey,
    ) -> Result<Option<Arc<Record>>, ClusterError> {
        Ok(self.read_live_json(kind, key).await?.map(|(record, _)| record))
    }

    /// Like [`read_live`](Self::read_live), but also returns the whole text of the reply. The future is boxed, because
    /// that of every hook with a write would otherwise have room for a request that it rarely sends.
    pub(crate) fn read_live_json<'call>(
        self,
        kind: &'call Arc<KindInfo>,
        key: &'call ObjectKey,
    ) -> BoxFuture<'call, Result<Option<RecordAndJson>, ClusterError>>
    where
        Self: 'call,
    {
        Box::pin(self.get(kind, key))
    }

    async fn get(self, kind: &Arc<KindInfo>, key: &ObjectKey) -> Result<Option<RecordAndJson>, ClusterError> {
        let Self { caches, api, run } = self;
        api.throttle().await;
        let cached = Vec::from_iter(caches.stores_of(kind).iter().filter_map(|store| store.record(key)));
        let request = Request::new(Call::Get, kind, key);
        let reply = match run.is_none_or(LiveCx::holds_lock) {
            true => api.send(&request, READ_TIMEOUT).await,
            false => Err(Failure::term_is_over()),
        };
        match reply.and_then(|body| {
            Ok((caches.parser_of(kind).parse(&body).map_err(Failure::undecodable_reply)?, body))
        }) {
            Ok((record, body)) => {
                let record = Arc::new(record);
                caches.replied(kind, &Observation::Present(record.clone()));
                Ok(Some((record, body)))
            }
            Err(failure) if failure.is_missing_object() => {
                cached.into_iter().for_each(|last| caches.replied(kind, &Observation::Gone(last)));
                Ok(None)
            }
            Err(failure) => Err(request.error(&failure)),
        }
    }
}
