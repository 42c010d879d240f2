//! An informer is the shared state of one list-and-watch loop: who needs it, which stores it fills, and how current
//! they are. The loop itself is in [`crate::reflector`].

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
    /// The kind is served and listed. The number increases each time that the informer returns to this state.
    Present(u64),
}

/// What an informer was first created for. Only a declared informer counts for readiness and has its own metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Declared,
    Opened,
    /// The informer watches the objects of an `OwnedSet`.
    Set,
    /// The informer watches the CRD of another informer's kind, or an object that holds the webhooks' certificate. The
    /// process keeps working if this watch fails.
    Internal,
}

#[derive(Debug, Default)]
pub(crate) struct InformerState {
    pub(crate) holders: usize,
    has_reflector: bool,
    /// How many times a fresh list was asked for.
    pub(crate) lists_wanted: u64,
    /// The value of `lists_wanted` when the last completed list was requested.
    pub(crate) lists_served: u64,
    /// Until `lists_served` reaches this value, the stores may lack writes from before the newest term.
    lists_needed: u64,
    pub(crate) presence: Presence,
    pub(crate) times_present: u64,
    /// The last failure since a watch was last accepted.
    pub(crate) last_error: Option<ClusterError>,
    /// The total number of failures.
    pub(crate) error_count: u64,
}

/// What an informer knows about how the server defines its kind.
#[derive(Clone, Default)]
pub(crate) struct Definition {
    /// When the kind's schema may last have changed: the CRD changed, or a watch resumed after an interruption. An
    /// interruption can mean that the server restarted with a new feature gate.
    pub(crate) changed_at: Option<Instant>,
    /// The `specReplicasPath` of the CRD's scale subresource, or empty if it has none. `None` if no CRD was read.
    pub(crate) replicas_path: Option<Arc<str>>,
    /// Whether the CRD shows that the kind has no status, or a status without `conditions`.
    pub(crate) has_no_conditions: bool,
    /// Whether the CRD shows that the status has an `observedGeneration`.
    pub(crate) has_observed_generation: bool,
}

pub(crate) struct Informer {
    pub(crate) source: Arc<Source>,
    pub(crate) scope: NamespaceScope,
    pub(crate) origin: Origin,
    pub(crate) parser: Arc<Parser>,
    pub(crate) state: watch::Sender<InformerState>,
    /// When the server last sent this informer a list page or a watch event, or accepted its watch.
    pub(crate) last_activity: Mutex<Option<Instant>>,
    /// The resource version to which a handover has advanced the stores. Watch events up to this version are skipped.
    /// The reflector holds this lock while it updates the stores.
    pub(crate) skipped_to: Mutex<Option<Version>>,
    pub(crate) definition: Mutex<Definition>,
    stores: Mutex<Vec<Weak<SharedStore>>>,
    /// The informer sends itself to this channel when it needs a reflector.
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
            last_activity: Mutex::default(),
            skipped_to: Mutex::default(),
            definition: Mutex::default(),
            stores: Mutex::default(),
            reflectors,
        })
    }

    /// Starts a reflector if none is running. The reflector runs for as long as any hold exists.
    pub(crate) fn hold(self: &Arc<Self>) -> InformerHold {
        self.state.send_modify(|state| {
            state.holders += 1;
            if !std::mem::replace(&mut state.has_reflector, true) {
                let _ = self.reflectors.send(self.clone());
            }
        });
        InformerHold(self.clone())
    }

    /// Returns whether the reflector may exit, because the informer still has no holder. The next hold then starts a
    /// new reflector.
    pub(crate) fn dismiss_reflector(&self) -> bool {
        self.state.send_if_modified(|state| {
            state.has_reflector = state.holders > 0;
            !state.has_reflector
        })
    }

    /// Adds a store, which receives objects starting with the next list.
    pub(super) fn attach(&self, store: &Arc<SharedStore>) {
        let mut stores = self.stores.lock();
        stores.retain(|store| store.strong_count() > 0);
        stores.push(Arc::downgrade(store));
    }

    /// The attached stores, in the order in which the reflector updates them.
    pub(crate) fn stores(&self) -> Vec<Arc<SharedStore>> {
        self.stores.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Calls [`SharedStore::evict_unread`] on each store, for this informer's namespace scope.
    pub(crate) fn evict_unread(&self) {
        self.stores().iter().for_each(|shared| shared.evict_unread(self.scope.as_deref()));
    }

    /// Records that the kind's schema may have changed, so the server may now keep fields that it used to drop.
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

    /// Requests a list that starts no earlier than this call. The future completes when the stores have that list.
    pub(crate) fn relist(&self) -> impl Future<Output = ()> {
        let wanted = self.ask_for_list();
        self.until(move |state| state.lists_served >= wanted)
    }

    /// Like [`relist`](Self::relist), but also returns if the informer has no holder.
    pub(crate) async fn relist_while_held(&self) {
        let wanted = self.ask_for_list();
        self.until(|state| state.lists_served >= wanted || state.holders == 0).await;
    }

    /// Like [`relist`](Self::relist), but lets a list in progress finish instead of restarting it. Concurrent callers
    /// share the next list.
    pub(crate) async fn relist_soon(&self) {
        let before = self.state.borrow().lists_wanted;
        self.until(|state| state.lists_served >= before || state.holders == 0).await;
        self.state.send_modify(|state| state.lists_wanted = state.lists_wanted.max(before + 1));
        self.until(|state| state.lists_served > before || state.holders == 0).await;
    }

    /// Like [`relist`](Self::relist), but also returns when a request fails or the last hold is dropped. A term calls
    /// this for an informer that it does not hold.
    pub(crate) async fn try_relist(&self) {
        let earlier = self.state.borrow().error_count;
        let wanted = self.ask_for_list();
        self.state.send_modify(|state| state.lists_needed = wanted);
        self.until(|state| state.lists_served >= wanted || state.holders == 0 || state.error_count > earlier)
            .await;
    }

    /// Waits for the list that [`try_relist`](Self::try_relist) has asked for, and fails if that list does.
    pub(crate) async fn until_relisted(&self) -> Result<(), ClusterError> {
        let mut result = Ok(());
        self.until(|state| {
            let is_done = state.lists_served >= state.lists_needed || state.holders == 0;
            result = state.last_error.clone().filter(|_| !is_done).map_or(Ok(()), Err);
            is_done || result.is_err()
        })
        .await;
        result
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
