//! Looking into a running operator, and steering its queues.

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
    handle::group_key::GroupKey,
    observe::{ProcessView, problems},
    operator::Operator,
    queue::{Gate, Pass},
    runtime::{ControllerDriver, ControllerPhase},
    telemetry::RunObserver,
    term::ActiveTerms,
    types::{Kind, ObjectKey, digest},
};

/// A status names at most this many failing keys of a controller.
const MOST_PROBLEMS: usize = 20;

/// What a replica is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Whether every controller has a term here, as on the leader.
    pub leads: bool,
    /// Whether it has its role and its caches, and nothing to do until a change, a timer or a retry.
    pub is_idle: bool,
    /// How often the worst key that waits for a retry has failed in a row.
    pub key_failures: u32,
    /// The same for init hooks.
    pub init_failures: u32,
    /// The watches that its hooks depend on.
    pub watches: Vec<WatchStatus>,
    /// What stands in its way, each in one line.
    pub problems: Vec<String>,
    /// Where its webhooks are served, once they have a certificate.
    pub webhook_address: Option<SocketAddr>,
    /// Whether each `caBundle` was current when it last looked.
    pub is_trusted: bool,
    /// Only the link fills these in.
    pub findings: Findings,
}

/// How far one watch has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchStatus {
    /// For messages.
    pub title: String,
    /// The path and query that list what it covers.
    pub path: String,
    /// The digest of what it shows, or `None` if it takes its kind for absent.
    pub contents: Option<u64>,
    /// Whether it has yet to bring one of the marks.
    pub is_behind: bool,
}

/// A write that was acknowledged. Equal contents do not show an object that came and went, but this does.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are those of Kubernetes")]
pub struct Mark {
    pub group: String,
    pub plural: String,
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub version: u64,
}

/// A way into one operator, made before that runs.
#[derive(Clone)]
pub struct Inspector {
    view: Arc<OnceLock<Arc<ProcessView>>>,
    active_terms: Arc<ActiveTerms>,
    /// How many workers there are on a standby, and on the leader.
    drivers: [usize; 2],
}

impl Inspector {
    /// `witness` hears of every run.
    pub fn new(operator: &mut Operator, observer: Arc<dyn RunObserver>) -> Self {
        operator.test_setup.observer = Some(observer);
        let everywhere = operator.specs.iter().filter(|spec| spec.every_replica).count();
        Self {
            view: operator.test_setup.view.clone(),
            active_terms: operator.declarations.active_terms.clone(),
            drivers: [everywhere, operator.specs.len()],
        }
    }

    /// If it is idle, it has done all that follows from what its watches show.
    pub fn status(&self, marks: &[Mark]) -> Status {
        let Some(view) = self.view.get() else { return Status::default() };
        let drivers = view.health.drivers();
        // A run that starts in between could open a watch, take a retry, or be woken by what was just read.
        let rest_before = self.rest(&drivers);
        let informers = view.caches.held_informers();
        let webhooks = view.webhooks.as_ref();
        let certificate = webhooks.map(|serving| serving.certificate.lock().clone()).unwrap_or_default();
        let is_used = |informer: &&Arc<Informer>| {
            let of_terms = drivers.iter().flat_map(|driver| driver.term().informers());
            informer.origin == Origin::Opened
                || of_terms
                    .chain(webhooks.iter().flat_map(|serving| &serving.informers))
                    .any(|used| Arc::ptr_eq(used, informer))
        };
        let watches = Vec::from_iter(
            informers.iter().filter(is_used).filter_map(|informer| watch_status(informer, marks)),
        );
        let are_readable =
            informers.iter().filter(|informer| informer.origin != Origin::Internal).all(|informer| {
                informer.presence() != Presence::Unknown
                    && informer.stores().iter().all(|store| store.is_readable())
            });
        let key_failures = drivers.iter().filter_map(|driver| most_failures(driver)).max().unwrap_or(0);
        let is_idle = are_readable && rest_before.is_some() && rest_before == self.rest(&drivers);

        let init_failures = view.health.init_failures.lock().clone();
        let mut problems = problems::of(view);
        problems.extend(drivers.iter().flat_map(|driver| failing_keys(driver)));
        Status {
            leads: drivers.len() == self.drivers[1],
            is_idle,
            key_failures,
            init_failures: init_failures.values().map(|(count, _)| *count).max().unwrap_or(0),
            watches,
            problems: problems.into_iter().collect(),
            webhook_address: webhooks.filter(|_| certificate.is_loaded).map(|serving| serving.address),
            is_trusted: certificate.is_published,
            findings: Findings::default(),
        }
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

    /// While it is stepping, a key starts only when it is named to one of the methods below.
    pub fn set_stepping(&self, is_stepping: bool) {
        self.active_terms.set_stepping(is_stepping);
    }

    /// Starts each controller's hooks for that object. Returns whether there is any.
    pub fn step_object<K: Kind>(&self, namespace: Option<&str>, name: &str) -> bool {
        self.step(TypeId::of::<K>(), None, &ObjectKey::new(namespace, name))
    }

    /// Starts each hook for that group. Returns whether there is any.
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

    /// How many runs have started, if nothing is going on.
    fn rest(&self, drivers: &[Arc<ControllerDriver>]) -> Option<u64> {
        let is_complete = self.view.get()?.health.has_role() && self.drivers.contains(&drivers.len());
        drivers.iter().try_fold(is_complete.then_some(0)?, |runs, driver| {
            let term = driver.term();
            let is_ready = match *driver.phase.lock() {
                ControllerPhase::Serving => {
                    driver.informers.iter().all(|informer| informer.presence() != Presence::Absent)
                }
                ControllerPhase::WaitingForKinds => {
                    driver.informers.iter().any(|informer| informer.presence() == Presence::Absent)
                }
                ControllerPhase::Changing => false,
            };
            let started = term.queues().schedule(|scheduler| scheduler.runs_if_idle())?;
            let is_writing = driver.cx.pending_writes.has_writes_in_flight() || term.recorder().is_busy();
            (is_ready && !is_writing && !term.closing().is_cancelled()).then_some(runs + started)
        })
    }
}

fn watch_status(informer: &Informer, marks: &[Mark]) -> Option<WatchStatus> {
    if informer.presence() == Presence::Denied {
        return None;
    }
    let (kind, selectors) = (&informer.source.kind, &informer.source.selectors);
    let path = with_query(&collection_path(kind, informer.scope.as_deref()).ok()?, &selectors.query());
    // A mark does not have the fields that a selector could ask for.
    let concerns_it = |mark: &&Mark| {
        (&mark.group, &mark.plural) == (&kind.group, &kind.plural)
            && informer.covers(mark.namespace.as_deref())
            && !selectors.has_fields()
            && selectors.matches_labels(&mark.labels)
    };
    let newest = marks.iter().filter(concerns_it).map(|mark| mark.version).max();
    // The stores of a feed are fed in order, so the last is the one that knows least.
    let (contents, progress) = informer.stores().last()?.read(|store| {
        let entries = store.entries(informer.scope.as_deref());
        let contents =
            digest::of_objects(entries.map(|entry| [&entry.record.uid, entry.record.version.as_str()]));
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
        lines.take(MOST_PROBLEMS).collect()
    })
}
