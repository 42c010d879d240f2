//! The context for live reads and writes, which every hook has.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::{
    child_log::{BlindSpot, ChildLog},
    ledger::WriteLedger,
    reader::{AnyCx, Reader},
    term::{Ending, Term},
    witness::Step,
};
use crate::{
    cache::{
        feed::{Feed, Presence},
        record::Record,
    },
    clock::now,
    queue::{
        dependencies::Scope,
        lane::Ticket,
        scheduler::{RunId, Scheduler, WriteTarget},
    },
    telemetry::{meters::ControllerMeters, trace::Trace},
    vocabulary::{cluster_error::ClusterError, key::ObjectKey, kind::KindInfo},
};

/// One controller, in one term.
#[derive(Clone)]
pub(crate) struct Author {
    pub(crate) term: Arc<Term>,
    pub(crate) manager: Arc<str>,
    pub(crate) ledger: WriteLedger,
    pub(crate) meters: Arc<ControllerMeters>,
}

impl Author {
    /// Waits until no write so far can land any more, and brings the caches up to those that had no reply.
    pub(crate) async fn settle(&self) -> Result<(), ClusterError> {
        for target in self.ledger.come_to_rest().await {
            let unseen = Arc::new(Trace::keyless(now(), "", "", 1));
            let cx = LiveCx::new(self.clone(), Occasion::Keyless, unseen, &self.term.closing);
            cx.refresh(&target).await?;
            self.ledger.resolve(&target);
        }
        Ok(())
    }
}

/// What kind of run a context belongs to.
#[derive(Clone)]
pub(crate) enum Occasion {
    /// `#[on_elected]`, when the caches may be empty or behind.
    Elected,
    /// `#[on_init]` or a task, which have no key.
    Keyless,
    Keyed(RunId, Ticket),
}

struct Run {
    author: Author,
    occasion: Occasion,
    trace: Arc<Trace>,
    cancel: CancellationToken,
    stale: AtomicBool,
    /// By UID, the replies to this run's status writes.
    statuses: Mutex<HashMap<Box<str>, Arc<Record>>>,
    /// Present while a hook runs whose pruning waits until it returns.
    children: Mutex<Option<ChildLog>>,
    blind_spots: Mutex<Vec<BlindSpot>>,
}

/// The context of one run of a hook, good for live reads and for writes.
///
/// `#[on_elected]` gets one, because it runs before the caches are current. Every other hook gets a
/// [`Cx`](crate::Cx), which serves wherever a `LiveCx` does.
///
/// A clone can be moved into a spawned task. It can write for as long as its term lasts.
///
/// ```
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Defaults {
///     #[handle(verbs = [get, create], own_namespace)]
///     configs: Writer<ConfigMap>,
/// }
///
/// #[hooks]
/// impl Defaults {
///     #[on_elected]
///     async fn install(&self, cx: &LiveCx) -> Result<()> {
///         let mut settings = ConfigMap::default();
///         settings.metadata.name = Some("settings".into());
///         settings.metadata.namespace = Some(cx.operator_namespace().into());
///         self.configs.create_if_absent(cx, settings).await?;
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone)]
pub struct LiveCx(Arc<Run>);

impl LiveCx {
    /// Which try this is: 1, plus the failures since the hook last succeeded.
    pub fn attempt(&self) -> u32 {
        self.0.trace.attempt
    }

    /// Ends when this run should stop: the term is ending, the controller pauses, or the run is over.
    ///
    /// A hook that ignores this is dropped at its next `.await` once the grace period has passed.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        self.0.cancel.clone().cancelled_owned()
    }

    /// Whether [`cancelled`](Self::cancelled) has ended.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancel.is_cancelled()
    }

    /// Whether this replica surely still holds the lock, as checked before every write.
    ///
    /// Ask just before acting on an outside system. Without leader election it is true for as long as
    /// the term lasts.
    pub fn holds_lock(&self) -> bool {
        self.term().fence.is_open()
    }

    /// A number that is larger in each term than in any before it, on whichever replica.
    ///
    /// An outside system that refuses numbers below the largest that it has seen is safe from a
    /// deposed leader. There is none without leader election.
    pub fn fencing_token(&self) -> Option<u64> {
        self.term().fence.token()
    }

    /// Ends the term: running hooks finish, the lock is released, and another replica may take it.
    ///
    /// From work that runs on every replica, it ends the leader's term if this replica leads, and else does nothing.
    pub fn step_down(&self) {
        if !self.term().closing.is_cancelled() {
            let terms = self.term().switchboard.terms();
            terms.iter().filter(|term| term.is_main).for_each(|term| term.end(Ending::StepDown));
        }
    }

    /// The time of day. Unlike the system's clock, it follows a test that advances time.
    pub fn now(&self) -> Timestamp {
        self.term().calendar.now()
    }

    /// The operator's own namespace, where its lock lives.
    pub fn operator_namespace(&self) -> &str {
        &self.term().caches.namespaces.own
    }

    pub(crate) fn new(
        author: Author,
        occasion: Occasion,
        trace: Arc<Trace>,
        parent: &CancellationToken,
    ) -> Self {
        let (stale, statuses, children, blind_spots) = Default::default();
        Self(Arc::new(Run {
            author,
            occasion,
            trace,
            cancel: parent.child_token(),
            stale,
            statuses,
            children,
            blind_spots,
        }))
    }

    /// Tells the history and the witness, if there is either.
    pub(crate) fn note(&self, step: impl FnOnce() -> Step) {
        if self.term().witness.is_some() || self.term().telemetry.history.is_some() {
            self.note_always(step());
        }
    }

    /// For a read that the runtime makes on the hook's behalf, of which a test does not want to hear.
    pub(crate) fn note_implied_read(&self, what: std::fmt::Arguments) {
        if self.term().telemetry.history.is_some() {
            Step::Read(what.to_string()).add_to(&mut self.trace().steps.lock());
        }
    }

    /// For a write, which the log tells of too.
    pub(crate) fn note_always(&self, step: Step) {
        step.add_to(&mut self.trace().steps.lock());
        if let Some(witness) = &self.term().witness {
            witness.saw(self.trace().number, step);
        }
    }

    pub(crate) fn trace(&self) -> &Trace {
        &self.0.trace
    }

    pub(crate) fn meters(&self) -> &ControllerMeters {
        &self.0.author.meters
    }

    pub(crate) fn term(&self) -> &Term {
        &self.0.author.term
    }

    pub(crate) fn manager(&self) -> &Arc<str> {
        &self.0.author.manager
    }

    pub(crate) fn ledger(&self) -> &WriteLedger {
        &self.0.author.ledger
    }

    pub(crate) fn children(&self) -> MutexGuard<'_, Option<ChildLog>> {
        self.0.children.lock()
    }

    pub(crate) fn note_blind_spot(&self, spot: BlindSpot) {
        let mut spots = self.0.blind_spots.lock();
        if !spots.contains(&spot) {
            spots.push(spot);
        }
    }

    /// The hook has asked for these objects, and decides itself what becomes of their children.
    pub(crate) fn clear_blind_spot(&self, spot: BlindSpot) {
        self.0.blind_spots.lock().retain(|known| *known != spot);
    }

    /// Says what the hook could not see, if anything, and runs the key again when that changes.
    pub(crate) fn await_blind_spots(&self) -> Option<String> {
        let spots = self.0.blind_spots.lock().clone();
        let reasons = spots.into_iter().map(|spot| match spot {
            BlindSpot::Undecoded(store) => {
                self.reader().depend(store, Scope::Undecodable);
                let store = self.term().caches.store(store);
                // The last one may have gone before the key subscribed.
                if store.read(|store| store.never_decoded().next().is_none()) {
                    self.schedule(|scheduler, run| scheduler.rerun_after(run, Duration::ZERO));
                }
                let kind = &store.kind.kind;
                format!("a {kind} that does not decode may be a member of the group. Correct it, or read `group.undecodable` in the hook")
            }
            BlindSpot::DeniedNamespace(store) => {
                self.reader().depend(store, Scope::State);
                "the hook reads all watched namespaces, and one of them is forbidden. Grant the role there, or take it out of --watch-namespace".into()
            }
        });
        reasons.reduce(|first, _| first)
    }

    pub(crate) fn keyed(&self) -> Option<(&RunId, &Ticket)> {
        match &self.0.occasion {
            Occasion::Keyed(run, ticket) => Some((run, ticket)),
            Occasion::Elected | Occasion::Keyless => None,
        }
    }

    /// Does nothing in a run that has no key.
    pub(crate) fn schedule(&self, act: impl FnOnce(&mut Scheduler, &RunId)) {
        if let Some((run, _)) = self.keyed() {
            self.term().schedule(|scheduler| act(scheduler, run));
        }
    }

    pub(crate) async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.cancel.run_until_cancelled(work).await
    }

    /// Cancels the run when it is dropped.
    pub(crate) fn cancel_on_drop(&self) -> tokio_util::sync::DropGuard {
        self.0.cancel.clone().drop_guard()
    }

    pub(crate) fn has_postponed_a_write(&self) -> bool {
        self.keyed().is_some_and(|(run, _)| self.term().schedule(|scheduler| scheduler.has_postponed(run)))
    }

    pub(crate) fn mark_stale(&self) {
        self.0.stale.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.0.stale.load(Ordering::Relaxed)
    }

    pub(crate) fn note_status(&self, reply: Arc<Record>) {
        if self.keyed().is_some() {
            self.0.statuses.lock().insert(reply.uid.clone(), reply);
        }
    }

    pub(crate) fn status_written(&self, uid: &str) -> Option<Arc<Record>> {
        self.0.statuses.lock().get(uid).cloned()
    }

    /// The object or its absence, if a current cache can tell and no other says otherwise.
    ///
    /// A kind can have several watches, and the one that woke this key may be ahead of the rest.
    pub(crate) fn cached(&self, kind: &KindInfo, key: &ObjectKey) -> Option<Option<Arc<Record>>> {
        let Term { caches, feeds, .. } = self.term();
        let mut opinions = Vec::new();
        for store in caches.stores_of(kind).into_iter().filter(|store| store.is_listed()) {
            let Some(feed) = store.feeds.iter().find(|feed| feed.covers(key.namespace())) else { continue };
            let is_trusted = !feed.source.metadata_only
                && feed.presence() != Presence::Denied
                && feeds.iter().any(|ours| Arc::ptr_eq(ours, feed));
            opinions.push((is_trusted, store.record(key), store));
        }
        // What a narrowed cache lacks may still exist.
        let answers = opinions.iter().filter(|(is_trusted, record, store)| {
            *is_trusted && (record.is_some() || store.source.selectors.is_empty())
        });
        let (_, newest, _) =
            answers.max_by_key(|(_, record, _)| record.as_ref().map(|record| record.version.number()))?;
        let is_unchallenged = opinions.iter().all(|(_, record, store)| match (record, newest) {
            (Some(record), Some(newest)) => record.uid == newest.uid && record.version <= newest.version,
            (None, Some(newest)) => !store.source.selectors.admit(|path| newest.field(path)),
            (record, None) => record.is_none(),
        });
        (is_unchallenged && !matches!(self.0.occasion, Occasion::Elected)).then(|| newest.clone())
    }

    /// Brings the caches up to a write whose reply they did not get.
    pub(crate) async fn refresh(&self, WriteTarget { kind, key }: &WriteTarget) -> Result<(), ClusterError> {
        let stores = self.term().caches.stores_of(kind);
        let is_running =
            |feed: &&Arc<Feed>| feed.presence() != Presence::Absent && feed.state.borrow().holders > 0;
        let feeds = Vec::from_iter(stores.iter().flat_map(|store| &store.feeds).filter(is_running));
        match key {
            _ if feeds.is_empty() => {}
            Some(key) => drop(self.reader().read_live(kind, key).await?),
            None => drop(
                futures::future::join_all(Vec::from_iter(feeds.iter().map(|feed| feed.relist_soon()))).await,
            ),
        }
        Ok(())
    }
}

impl AnyCx for LiveCx {
    fn reader(&self) -> Reader<'_> {
        Reader { caches: &self.term().caches, api: &*self.term().api, run: Some(self) }
    }
}

impl fmt::Debug for LiveCx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LiveCx").field("manager", self.manager()).finish_non_exhaustive()
    }
}
