//! The state of one list-and-watch loop: who needs it, and how current it is.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::{parser::Parser, shared::SharedStore, store::NamespaceScope};
use crate::types::{ClusterError, Source, Version};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Presence {
    #[default]
    Unknown,
    /// The server does not serve the kind.
    Absent,
    /// The operator may not list this namespace, which is one of several that it watches.
    Denied,
    /// The number changes each time that the kind comes back.
    Present(u64),
}

/// Who first asked for a feed. Only a declared one counts for readiness, or has metrics of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Declared,
    Opened,
    /// The CRD of another feed's kind, or what holds the webhooks' certificate. The process does without it if it must.
    Internal,
}

#[derive(Debug, Default)]
pub(crate) struct InformerState {
    pub(crate) holders: usize,
    has_reflector: bool,
    /// How many times a fresh list was asked for.
    pub(crate) lists_wanted: u64,
    /// What `lists_wanted` was when the last complete list was requested.
    pub(crate) lists_served: u64,
    pub(crate) presence: Presence,
    pub(crate) times_present: u64,
    /// The last failure since a watch was last accepted.
    pub(crate) last_error: Option<ClusterError>,
    /// How many there have been.
    pub(crate) error_count: u64,
}

/// What a feed knows about how the server defines its kind.
#[derive(Clone, Default)]
pub(crate) struct Definition {
    /// When the CRD last changed, or a watch last began after an interruption, which a new feature gate causes.
    pub(crate) changed_at: Option<Instant>,
    /// The `specReplicasPath` of the CRD's scale subresource, or empty if it has none. `None` if no CRD was read.
    pub(crate) replicas_path: Option<Arc<str>>,
}

pub(crate) struct Informer {
    pub(crate) source: Arc<Source>,
    pub(crate) scope: NamespaceScope,
    pub(crate) origin: Origin,
    pub(crate) parser: Arc<Parser>,
    pub(crate) state: watch::Sender<InformerState>,
    /// When the server last sent anything for it.
    pub(crate) heard_at: Mutex<Option<Instant>>,
    /// The version that a hand-over has taken the stores to, ahead of the watch. It is locked while they are fed.
    pub(crate) skipped_to: Mutex<Option<Version>>,
    pub(crate) definition: Mutex<Definition>,
    stores: Mutex<Vec<Weak<SharedStore>>>,
    /// Takes the feeds that need a follower.
    reflectors: mpsc::UnboundedSender<Arc<Self>>,
}

impl Informer {
    pub(super) fn new(
        source: Source,
        scope: NamespaceScope,
        origin: Origin,
        operator: &str,
        reflectors: mpsc::UnboundedSender<Arc<Self>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            source: Arc::new(source),
            scope,
            origin,
            parser: Arc::new(Parser::new(operator)),
            state: Default::default(),
            heard_at: Mutex::default(),
            skipped_to: Mutex::default(),
            definition: Mutex::default(),
            stores: Mutex::default(),
            reflectors,
        })
    }

    /// The watch runs for as long as someone holds it.
    pub(crate) fn hold(self: &Arc<Self>) -> InformerHold {
        self.state.send_modify(|state| {
            state.holders += 1;
            if !std::mem::replace(&mut state.has_reflector, true) {
                let _ = self.reflectors.send(self.clone());
            }
        });
        InformerHold(self.clone())
    }

    /// Whether the follower may end, because there is still no holder.
    pub(crate) fn dismiss_reflector(&self) -> bool {
        self.state.send_if_modified(|state| {
            state.has_reflector = state.holders > 0;
            !state.has_reflector
        })
    }

    /// The store is filled from the next list on.
    pub(super) fn attach(&self, store: &Arc<SharedStore>) {
        let mut stores = self.stores.lock();
        stores.retain(|store| store.strong_count() > 0);
        stores.push(Arc::downgrade(store));
    }

    /// In the order in which they are fed.
    pub(crate) fn stores(&self) -> Vec<Arc<SharedStore>> {
        self.stores.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Ends a period of counting reads, for each object that this feeds.
    pub(crate) fn evict_unread(&self) {
        self.stores().iter().for_each(|shared| shared.evict_unread(self.scope.as_deref()));
    }

    /// The server may now keep fields that it used to drop.
    pub(crate) fn redefine(&self, now: Instant) {
        self.definition.lock().changed_at = Some(now);
        self.stores().iter().for_each(|shared| shared.announce_definition());
    }

    pub(crate) fn covers(&self, namespace: Option<&str>) -> bool {
        self.scope.is_none() || self.scope.as_deref() == namespace
    }

    pub(crate) fn presence(&self) -> Presence {
        self.state.borrow().presence
    }

    /// Asks for a list that starts no earlier than this call. The future ends when it is applied.
    pub(crate) fn relist(&self) -> impl Future<Output = ()> {
        let wanted = self.ask_for_list();
        self.until(move |state| state.lists_served >= wanted)
    }

    /// As [`relist`](Self::relist), but it lets a list that was asked for finish, and shares the next.
    pub(crate) async fn relist_soon(&self) {
        let before = self.state.borrow().lists_wanted;
        self.until(|state| state.lists_served >= before || state.holders == 0).await;
        self.state.send_modify(|state| state.lists_wanted = state.lists_wanted.max(before + 1));
        self.until(|state| state.lists_served > before || state.holders == 0).await;
    }

    /// As [`relist`](Self::relist), for a feed that the caller does not hold, and whose readers hear of its failures.
    pub(crate) async fn try_relist(&self) {
        let earlier = self.state.borrow().error_count;
        let wanted = self.ask_for_list();
        self.until(|state| state.lists_served >= wanted || state.holders == 0 || state.error_count > earlier)
            .await;
    }

    pub(super) fn ask_for_list(&self) -> u64 {
        let mut wanted = 0;
        self.state.send_modify(|state| {
            state.lists_wanted += 1;
            wanted = state.lists_wanted;
        });
        wanted
    }

    pub(crate) async fn until(&self, condition: impl FnMut(&InformerState) -> bool) {
        // The sender is `self.state`, so the channel cannot close.
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}

impl fmt::Display for Informer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scope {
            Some(namespace) => write!(f, "{} in {namespace}", self.source),
            None => write!(f, "{}", self.source),
        }
    }
}

pub(crate) struct InformerHold(Arc<Informer>);

impl Drop for InformerHold {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.holders -= 1);
    }
}
