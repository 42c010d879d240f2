//! Reports the state of a running operator, and controls its queues, for tests and for `plan`.

use std::{
    any::TypeId,
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Serialize};

use super::Findings;
use crate::{
    cache::{Informer, Origin, Presence},
    client::http::{collection_path, with_query},
    controller::ControllerSpec,
    handle::group_key::GroupKey,
    observe::{ProcessView, problems},
    operator::Operator,
    queue::{Gate, Pass, hook_queue::paused_note},
    runtime::{ControllerDriver, ControllerPhase},
    telemetry::RunObserver,
    term::{ActiveTerms, Term, TermRole},
    types::{Kind, ObjectKey, digest},
};

/// A status names at most this many failing keys of a controller.
const MAX_PROBLEMS: usize = 20;

/// What a replica is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Whether the leader's controllers have a term here.
    pub leads: bool,
    /// Present if `--shards` is above 1.
    pub shards: Option<HeldShards>,
    /// Whether the replica leads or stands by, has listed its caches, and has no work until a change, a timer or a
    /// retry.
    pub is_idle: bool,
    /// The highest number of consecutive failures among the keys that wait for a retry.
    pub key_failures: u32,
    /// The highest number of consecutive failures among the init hooks.
    pub init_failures: u32,
    /// The watches that the replica's hooks depend on.
    pub watches: Vec<WatchStatus>,
    /// The member clusters, while a term here works in them.
    pub members: Vec<MemberStatus>,
    /// The replica's current problems, one line each.
    pub problems: Vec<String>,
    /// The address of the webhook server, once it has a certificate.
    pub webhook_address: Option<SocketAddr>,
    /// Whether every `caBundle` was current at the rotator's last check.
    pub is_trusted: bool,
    /// The auditor's findings. Only [`Answerer`](super::link::Answerer) fills them in.
    pub findings: Findings,
}

/// A replica's part in the work on shards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldShards {
    /// The replica's own `--shards`.
    pub wanted: u32,
    /// The number of shards that is in force, or 0 while an unsharded replica leads.
    pub count: u32,
    /// The indexes of the replica's shards.
    pub held: Vec<u32>,
    /// The name of the replica's own Lease.
    pub lease: Option<String>,
}

/// A replica's work in one member cluster. [`Status::is_idle`] says nothing about it, since the member may be down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    /// The member's name.
    pub name: String,
    /// The state, as the status page names it.
    pub state: String,
    /// Whether the replica has no work in the member until a change, a timer or a retry.
    pub is_idle: bool,
    /// The watches in the member.
    pub watches: Vec<WatchStatus>,
}

/// The progress of one watch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchStatus {
    /// The watch's name, for messages.
    pub title: String,
    /// The URL path and query that list the objects which the watch covers.
    pub path: String,
    /// The digest of the cached objects, or `None` if the informer considers its kind not served.
    pub contents: Option<u64>,
    /// Whether the watch has yet to deliver one of the writes that were passed as [`Mark`]s.
    pub is_behind: bool,
}

/// A write that the API server has acknowledged. Comparing digests would miss an object that was created and deleted
/// again, but comparing the watch's progress with this resource version does not.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are those of Kubernetes")]
pub struct Mark {
    pub group: String,
    pub plural: String,
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub version: u64,
    /// The name of the member cluster that has acknowledged it, if any.
    #[serde(default)]
    pub member: Option<String>,
}

/// A handle for inspecting one operator. It must be created before the operator runs.
#[derive(Clone)]
pub struct Inspector {
    view: Arc<OnceLock<Arc<ProcessView>>>,
    active_terms: Arc<ActiveTerms>,
}

impl Inspector {
    /// Attaches to `operator`. `observer` is told of every run.
    pub fn new(operator: &mut Operator, observer: Arc<dyn RunObserver>) -> Self {
        operator.test_setup.observer = Some(observer);
        Self::of(operator)
    }

    pub(crate) fn of(operator: &Operator) -> Self {
        Self {
            view: operator.test_setup.view.clone(),
            active_terms: operator.declarations.active_terms.clone(),
        }
    }

    /// Returns the replica's status. An idle replica has finished all the work that follows from the reported state of
    /// its watches.
    pub fn status(&self, marks: &[Mark]) -> Status {
        let Some(view) = self.view.get() else { return Status::default() };
        let drivers = view.health.drivers();
        // Compare the count of runs before and after reading the rest. A run that starts in between could open a watch,
        // take a retry, or be woken by the state that was just read.
        let rest_before = self.rest(&drivers);
        let informers = view.caches.held_informers();
        let webhooks = view.webhooks.as_ref();
        let certificate = webhooks.map(|serving| serving.certificate.lock().clone()).unwrap_or_default();
        let is_used = |informer: &&Arc<Informer>| {
            let of_terms = drivers.iter().flat_map(|driver| driver.term().informers());
            matches!(informer.origin, Origin::Opened | Origin::Set)
                || of_terms
                    .chain(webhooks.iter().flat_map(|serving| &serving.informers))
                    .any(|used| Arc::ptr_eq(used, informer))
        };
        let watches = Vec::from_iter(
            informers.iter().filter(is_used).filter_map(|informer| watch_status(informer, marks, None)),
        );
        let (members, is_list_current) = members_of(view, &drivers, marks);
        let are_readable =
            informers.iter().filter(|informer| informer.origin != Origin::Internal).all(|informer| {
                informer.presence() != Presence::Unknown
                    && informer.stores().iter().all(|store| store.is_readable())
            });
        let key_failures = drivers.iter().filter_map(|driver| most_failures(driver)).max().unwrap_or(0);
        let is_idle =
            are_readable && is_list_current && rest_before.is_some() && rest_before == self.rest(&drivers);

        let init_failures = view.health.init_failures.lock().clone();
        let mut problems = problems::of(view);
        problems.extend(drivers.iter().flat_map(|driver| failing_keys(driver)));
        Status {
            leads: self.leads(view, &drivers) == Some(true),
            shards: Some(view.health.shards.borrow().clone()).filter(|shards| shards.wanted > 0).map(
                |shards| HeldShards {
                    wanted: shards.wanted,
                    count: shards.count,
                    held: shards.held.into_iter().collect(),
                    lease: shards.member,
                },
            ),
            is_idle,
            key_failures,
            init_failures: init_failures.values().map(|(count, _)| *count).max().unwrap_or(0),
            watches,
            members,
            problems: problems.into_iter().collect(),
            webhook_address: webhooks.filter(|_| certificate.is_loaded).map(|serving| serving.address),
            is_trusted: certificate.is_published,
            findings: Findings::default(),
        }
    }

    /// Sends a review to the webhook at `path` of a replica that runs in memory. Returns `None` if the replica does not
    /// serve webhooks yet.
    #[cfg(feature = "simulation")]
    pub fn review(
        &self,
        path: &str,
        body: Vec<u8>,
    ) -> Option<futures::future::BoxFuture<'static, Result<serde_json::Value, String>>> {
        Some(self.view.get()?.webhooks.as_ref()?.in_memory.get()?(path, body))
    }

    /// How many keys are running or due.
    pub(crate) fn backlog(&self) -> usize {
        let of_driver = |driver: &Arc<ControllerDriver>| {
            driver.term().queues().schedule(|scheduler| {
                let loads =
                    driver.queues.iter().filter_map(|(id, _)| Some(scheduler.queue(*id)?.keys.load()));
                loads.map(|load| load.running + load.due).sum::<usize>()
            })
        };
        self.serving().iter().map(of_driver).sum()
    }

    /// Whether an init hook, a watch or a member is failing.
    pub(crate) fn is_hindered(&self) -> bool {
        self.view.get().is_some_and(|view| {
            !view.health.init_failures.lock().is_empty()
                || view.caches.held_informers().iter().any(|informer| {
                    informer.origin != Origin::Internal && informer.state.borrow().last_error.is_some()
                })
                || view.members().iter().any(|member| member.reason.is_some())
        })
    }

    /// One line for each of the replica's problems, and for each key that fails, waits or has yet to be retried.
    pub(crate) fn unfinished(&self) -> Vec<String> {
        let Some(view) = self.view.get() else { return Vec::new() };
        let mut lines = Vec::from_iter(problems::of(view));
        for (driver, (id, plan)) in
            self.serving().iter().flat_map(|it| it.queues.iter().map(move |queue| (it, queue)))
        {
            driver.term().queues().schedule(|scheduler| {
                let Some(queue) = scheduler.queue(*id) else { return };
                let mut reasons = BTreeMap::new();
                reasons.extend(
                    queue.keys.retries().map(|(key, _)| (key.clone(), "it keeps losing races".into())),
                );
                let waits = queue.waits.iter().filter(|(_, wait)| ***wait != *paused_note());
                reasons.extend(
                    waits.map(|(key, wait)| (key.clone(), format!("{wait}. Any later step is unknown"))),
                );
                reasons.extend(queue.errors.iter().map(|(key, error)| (key.clone(), error.to_string())));
                let line =
                    |(key, reason)| format!("{}, {}: {reason}", driver.spec.name, driver.title(plan, key));
                lines.extend(reasons.iter().map(line));
            });
        }
        lines
    }

    /// Runs at once every key that waits for a retry.
    pub fn hurry(&self) {
        for term in self.active_terms.terms() {
            term.queues().schedule(|scheduler| scheduler.hurry(term.env().now()));
        }
    }

    /// Runs every key once more.
    pub fn pass_again(&self) {
        self.serving().iter().for_each(|driver| driver.enqueue_pass(Pass::Second));
    }

    /// Turns stepping on or off. While stepping, a key runs only when `step_object` or `step_group` names it.
    pub fn set_stepping(&self, is_stepping: bool) {
        self.active_terms.set_stepping(is_stepping);
    }

    /// Starts each controller's hooks for the object. Returns whether any controller has such a hook.
    pub fn step_object<K: Kind>(&self, namespace: Option<&str>, name: &str) -> bool {
        self.step(TypeId::of::<K>(), None, &ObjectKey::new(namespace, name))
    }

    /// Starts each hook for the group. Returns whether there is such a hook.
    pub fn step_group<K: Kind, G: GroupKey>(&self, key: &G) -> bool {
        key.to_queue_key().is_some_and(|key| self.step(TypeId::of::<K>(), Some(TypeId::of::<G>()), &key))
    }

    fn step(&self, object: TypeId, group_key: Option<TypeId>, key: &ObjectKey) -> bool {
        let (serving, mut is_any) = (self.serving(), false);
        for term in self.active_terms.terms() {
            let keys = term.queues().find(key, |address| {
                (address.object, address.group_key) == (object, group_key)
                    && serving.iter().any(|driver| {
                        Arc::ptr_eq(&driver.cx.term, &term) && driver.spec.name == address.controller
                    })
            });
            is_any |= !keys.is_empty();
            term.queues().schedule(|scheduler| scheduler.set_gate(Gate::Only(keys)));
        }
        is_any
    }

    fn serving(&self) -> Vec<Arc<ControllerDriver>> {
        let drivers = self.view.get().into_iter().flat_map(|view| view.health.drivers());
        drivers.filter(|driver| *driver.phase.lock() == ControllerPhase::Serving).collect()
    }

    /// Whether `drivers` are those of a leader or of a standby. `None` if a term is missing.
    fn leads(&self, view: &ProcessView, drivers: &[Arc<ControllerDriver>]) -> Option<bool> {
        let is_sharded = view.health.shards.borrow().wanted > 0;
        let running = drivers
            .iter()
            .filter(|driver| !matches!(driver.term().role(), TermRole::Shard(_) | TermRole::Member))
            .count();
        let count = |is_meant: &dyn Fn(&ControllerSpec) -> bool| {
            view.specs.iter().filter(|spec| is_meant(spec)).count()
        };
        // If every controller is sharded, the leader's term has no driver.
        let is_elected = || {
            let mut terms = self.active_terms.terms().into_iter();
            terms.any(|term| term.role() == TermRole::Main && !term.closing().is_cancelled())
        };
        if running == count(&|spec| !(is_sharded && spec.sharded)) && (!is_sharded || is_elected()) {
            return Some(true);
        }
        (running == count(&|spec| spec.every_replica)).then_some(false)
    }

    /// Returns the number of runs started so far if the replica is idle, and `None` if it is busy.
    fn rest(&self, drivers: &[Arc<ControllerDriver>]) -> Option<u64> {
        let view = self.view.get()?;
        let shards = view.health.shards.borrow().clone();
        let is_complete = view.health.has_role()
            && self.leads(view, drivers).is_some()
            && (shards.wanted == 0 || (shards.is_at_rest && view.health.working_shards() == shards.held))
            && view.caches.selected_namespaces().is_none_or(|selected| selected.unloaded().is_empty());
        drivers.iter().try_fold(is_complete.then_some(0)?, |runs, driver| {
            // The work in a member is judged apart, but a run there can wake a key at home.
            let started = runs_if_idle(driver).or((driver.term().role() == TermRole::Member).then_some(0))?;
            Some(runs + started)
        })
    }
}

/// How many runs the driver's term has started, or `None` if the controller is busy.
fn runs_if_idle(driver: &ControllerDriver) -> Option<u64> {
    let term = driver.term();
    let is_ready = match *driver.phase.lock() {
        ControllerPhase::Serving => {
            driver.informers.iter().all(|informer| informer.presence() != Presence::Absent)
                && !driver.has_missed_namespaces()
        }
        ControllerPhase::WaitingForKinds => {
            driver.informers.iter().any(|informer| informer.presence() == Presence::Absent)
        }
        ControllerPhase::Changing => false,
    };
    let started = term.queues().schedule(|scheduler| scheduler.runs_if_idle())?;
    let is_writing = driver.cx.pending_writes.has_writes_in_flight() || term.recorder().is_busy();
    (is_ready && !is_writing && !term.closing().is_cancelled()).then_some(started)
}

/// Returns the members, and whether they follow from the Secrets that are cached now.
fn members_of(
    view: &ProcessView,
    drivers: &[Arc<ControllerDriver>],
    marks: &[Mark],
) -> (Vec<MemberStatus>, bool) {
    let secrets = view
        .member_secrets
        .map(|id| view.caches.store(id).read(|store| digest::of_objects(store.stamps(None))));
    let lists = view.member_lists();
    let is_current =
        lists.iter().all(|listed| listed.as_ref().is_some_and(|listed| listed.source_digest == secrets));
    let members = lists.iter().flatten().flat_map(|listed| listed.by_name.values()).map(|listed| {
        let mut informers =
            Vec::from_iter(listed.term.iter().flat_map(|term| term.caches().held_informers()));
        informers.retain(|informer| informer.origin != Origin::Internal);
        let watches = Vec::from_iter(
            informers.iter().filter_map(|informer| watch_status(informer, marks, Some(listed.member.name()))),
        );
        let figures = view.figures_of(listed, drivers);
        let mut own = drivers.iter().filter(|driver| {
            driver.term().member_cluster().is_some_and(|cluster| listed.uid.as_ref() == Some(&cluster.uid))
        });
        let is_writing = |term: &Term| {
            term.recorder().is_busy()
                || term
                    .controllers()
                    .iter()
                    .any(|controller| controller.pending_writes.has_writes_in_flight())
        };
        let is_idle = listed.is_probed
            && figures.postponed_keys == 0
            && !listed.term.as_deref().is_some_and(is_writing)
            && informers.iter().all(|informer| informer.stores().iter().all(|store| store.is_readable()))
            && own.all(|driver| runs_if_idle(driver).is_some());
        MemberStatus { name: figures.name, state: figures.state.name(), is_idle, watches }
    });
    (members.collect(), is_current)
}

fn watch_status(informer: &Informer, marks: &[Mark], member: Option<&str>) -> Option<WatchStatus> {
    if informer.presence() == Presence::Denied {
        return None;
    }
    let (kind, selectors) = (&informer.source.kind, &informer.source.selectors);
    let path = with_query(&collection_path(kind, informer.scope.as_deref()).ok()?, &selectors.query());
    // A mark does not have the fields that a selector could ask for.
    let concerns_it = |mark: &&Mark| {
        (&mark.group, &mark.plural) == (&kind.group, &kind.plural)
            && mark.member.as_deref() == member
            && informer.covers(mark.namespace.as_deref())
            && !selectors.has_fields()
            && selectors.matches_labels(&mark.labels)
    };
    let newest = marks.iter().filter(concerns_it).map(|mark| mark.version).max();
    // An informer updates its stores in order, so the last store is the furthest behind.
    let (contents, progress) = informer.stores().last()?.read(|store| {
        let contents = digest::of_objects(store.stamps(informer.scope.as_deref()));
        store.progress(&informer.scope).map(|progress| (contents, progress.number())).unzip()
    });
    let is_behind = progress.flatten().is_some_and(|progress| Some(progress) < newest);
    Some(WatchStatus { title: informer.to_string(), path, contents, is_behind })
}

/// A key that has postponed a write counts as having failed once, so that a test hurries it too.
fn most_failures(driver: &ControllerDriver) -> Option<u32> {
    driver.term().queues().schedule(|scheduler| {
        let queues = driver.queues.iter().filter_map(|(queue, _)| scheduler.queue(*queue));
        queues.flat_map(|queue| queue.keys.retries()).map(|(_, failures)| failures.max(1)).max()
    })
}

fn failing_keys(driver: &ControllerDriver) -> Vec<String> {
    driver.term().queues().schedule(|scheduler| {
        let errors = driver.queues.iter().flat_map(|(id, plan)| {
            scheduler.queue(*id).into_iter().flat_map(|queue| &queue.errors).map(move |error| (plan, error))
        });
        let lines = errors.map(|(plan, (key, error))| {
            format!("{}, {}: {error}", driver.spec.name, driver.title(plan, key))
        });
        lines.take(MAX_PROBLEMS).collect()
    })
}
