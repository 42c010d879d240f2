//! The reads that all contexts share.

use std::sync::Arc;

use super::{child_log::Unseen, live::LiveCx};
use crate::{
    cache::{Caches, Observation, Record, SharedStore, Store, StoreId},
    client::{ApiClient, Call, Failure, READ_TIMEOUT, Request},
    queue::{Dependency, ReadScope},
    telemetry::RunEvent,
    types::{ClusterError, KindInfo, ObjectKey},
};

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

impl Reader<'_> {
    /// Subscribes to `scope` before reading, so that no change is missed in between.
    pub(crate) fn read<T>(self, store: &SharedStore, scope: ReadScope, read: impl FnOnce(&Store) -> T) -> T {
        self.note(|| format!("{} {scope}", store.kind.kind));
        if matches!(scope, ReadScope::All | ReadScope::Labels(None, _) | ReadScope::Indexed(..)) {
            self.note_denied_namespaces(store);
        }
        self.depend(store.id, scope);
        self.run.inspect(|cx| cx.children().iter_mut().for_each(|log| log.note_read(&store.kind)));
        store.read(read)
    }

    /// Marks the run as having unseen objects if a namespace of `store` is forbidden. Call this for a
    /// read that spans namespaces.
    pub(crate) fn note_denied_namespaces(self, store: &SharedStore) {
        if let Some(cx) = self.run.filter(|_| store.denied_informers().next().is_some()) {
            cx.note_unseen(Unseen::DeniedNamespace(store.id));
        }
    }

    pub(crate) fn depend(self, store: StoreId, scope: ReadScope) {
        if let Some(cx) = self.run {
            cx.schedule(|scheduler, run| scheduler.depend(run, Dependency { store, scope }));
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

    /// Like [`read_live`](Self::read_live), but also returns the whole text of the reply.
    pub(crate) async fn read_live_json(
        self,
        kind: &Arc<KindInfo>,
        key: &ObjectKey,
    ) -> Result<Option<(Arc<Record>, String)>, ClusterError> {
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
