//! Looking into a running operator, and steering its queues.

use std::{
    any::TypeId,
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use serde::{Deserialize, Serialize};

use super::Findings;
use crate::{
    cache::feed::{Feed, Origin, Presence},
    client::http::{collection_path, with_query},
    clock::now,
    context::{switchboard::Switchboard, witness::Witness},
    handle::group_key::GroupKey,
    observe::obstacles,
    operator::Operator,
    queue::{Task, lane::Lane, scheduler::Gate},
    runtime::{
        activity::Activity,
        worker::{Phase, Worker},
    },
    vocabulary::{digest, key::ObjectKey, kind::Kind},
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
    activity: Arc<Activity>,
    switchboard: Arc<Switchboard>,
    /// How many workers there are on a standby, and on the leader.
    workers: [usize; 2],
}

impl Inspector {
    /// `witness` hears of every run.
    pub fn new(operator: &Operator, witness: Arc<dyn Witness>) -> Self {
        let _ = operator.activity.witness.set(witness);
        let everywhere = operator.blueprints.iter().filter(|blueprint| blueprint.every_replica).count();
        Self {
            activity: operator.activity.clone(),
            switchboard: operator.declarations.switchboard.clone(),
            workers: [everywhere, operator.blueprints.len()],
        }
    }

    /// If it is idle, it has done all that follows from what its watches show.
    pub fn status(&self, marks: &[Mark]) -> Status {
        let workers = self.activity.workers();
        // A run that starts in between could open a watch, take a retry, or be woken by what was just read.
        let rest_before = self.rest(&workers);
        let feeds = self.activity.caches.get().map(|caches| caches.held_feeds()).unwrap_or_default();
        let webhooks = self.activity.webhooks.get();
        let certificate = webhooks.map(|serving| serving.certificate.lock().clone()).unwrap_or_default();
        let is_used = |feed: &&Arc<Feed>| {
            let of_terms = workers.iter().flat_map(|worker| &worker.author.term.feeds);
            feed.origin == Origin::Opened
                || of_terms
                    .chain(webhooks.iter().flat_map(|serving| &serving.feeds))
                    .any(|used| Arc::ptr_eq(used, feed))
        };
        let watches =
            Vec::from_iter(feeds.iter().filter(is_used).filter_map(|feed| watch_status(feed, marks)));
        let are_readable = feeds.iter().filter(|feed| feed.origin != Origin::Internal).all(|feed| {
            feed.presence() != Presence::Unknown && feed.stores().iter().all(|store| store.is_readable())
        });
        let key_failures = workers.iter().filter_map(|worker| most_failures(worker)).max().unwrap_or(0);
        let is_idle = are_readable && rest_before.is_some() && rest_before == self.rest(&workers);

        let init_failures = self.activity.init_failures.lock().clone();
        let mut problems = obstacles::of(&self.activity);
        problems.extend(workers.iter().flat_map(|worker| failing_keys(worker)));
        Status {
            leads: workers.len() == self.workers[1],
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
        for worker in self.activity.workers() {
            for (lane, _) in &worker.lanes {
                worker.author.term.schedule(|scheduler| scheduler.stir(*lane, |lane| lane.hurry(now())));
            }
        }
    }

    /// Runs every key once more.
    pub fn pass_again(&self) {
        let workers = self.activity.workers();
        let serving = workers.iter().filter(|worker| *worker.phase.lock() == Phase::Serving);
        serving.for_each(|worker| worker.queue_every_key(Lane::revisit));
    }

    /// While it is stepping, a key starts only when it is named to one of the methods below.
    pub fn set_stepping(&self, is_stepping: bool) {
        self.activity.is_stepping.store(is_stepping, Ordering::Relaxed);
        for term in self.switchboard.terms() {
            let gate = if is_stepping { Gate::Only(Vec::new()) } else { Gate::Open };
            term.schedule(|scheduler| scheduler.set_gate(gate));
        }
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
        let workers = self.activity.workers();
        let mut is_any = false;
        for term in self.switchboard.terms() {
            let serving = workers.iter().filter(|worker| {
                Arc::ptr_eq(&worker.author.term, &term) && *worker.phase.lock() == Phase::Serving
            });
            let lanes = serving.flat_map(|worker| &worker.lanes);
            let lanes = lanes
                .filter(|(_, plan)| (plan.address.object, plan.address.group_key) == (object, group_key));
            let tasks = Vec::from_iter(lanes.map(|(lane, _)| Task { lane: *lane, key: key.clone() }));
            is_any |= !tasks.is_empty();
            term.schedule(|scheduler| scheduler.set_gate(Gate::Only(tasks)));
        }
        is_any
    }

    /// How many runs have started, if nothing is going on.
    fn rest(&self, workers: &[Arc<Worker>]) -> Option<u64> {
        let is_complete = self.activity.has_role() && self.workers.contains(&workers.len());
        workers.iter().try_fold(is_complete.then_some(0)?, |runs, worker| {
            let term = &worker.author.term;
            let is_ready = match *worker.phase.lock() {
                Phase::Serving => worker.feeds.iter().all(|feed| feed.presence() != Presence::Absent),
                Phase::WaitingForKinds => worker.feeds.iter().any(|feed| feed.presence() == Presence::Absent),
                Phase::Changing => false,
            };
            let started =
                term.schedule(|scheduler| (!scheduler.is_busy()).then(|| scheduler.runs_started()))?;
            let is_writing = worker.author.ledger.has_writes_in_flight() || term.recorder.is_busy();
            (is_ready && !is_writing && !term.closing.is_cancelled()).then_some(runs + started)
        })
    }
}

fn watch_status(feed: &Feed, marks: &[Mark]) -> Option<WatchStatus> {
    if feed.presence() == Presence::Denied {
        return None;
    }
    let (kind, selectors) = (&feed.source.kind, &feed.source.selectors);
    let path = with_query(&collection_path(kind, feed.shard.as_deref()).ok()?, &selectors.query());
    // A mark does not have the fields that a selector could ask for.
    let concerns_it = |mark: &&Mark| {
        (&mark.group, &mark.plural) == (&kind.group, &kind.plural)
            && feed.covers(mark.namespace.as_deref())
            && !selectors.has_fields()
            && selectors.admit_labels(&mark.labels)
    };
    let newest = marks.iter().filter(concerns_it).map(|mark| mark.version).max();
    // The stores of a feed are fed in order, so the last is the one that knows least.
    let (contents, progress) = feed.stores().last()?.read(|store| {
        let entries = store.entries(feed.shard.as_deref());
        let contents =
            digest::of_objects(entries.map(|entry| [&entry.record.uid, entry.record.version.as_str()]));
        store.progress(&feed.shard).map(|progress| (contents, progress.number())).unzip()
    });
    let is_behind = progress.flatten().is_some_and(|progress| Some(progress) < newest);
    Some(WatchStatus { title: feed.to_string(), path, contents, is_behind })
}

/// A key that has postponed a write counts as having failed once, so that a test hurries it too.
fn most_failures(worker: &Worker) -> Option<u32> {
    worker.author.term.schedule(|scheduler| {
        let lanes = worker.lanes.iter().filter_map(|(lane, _)| scheduler.queue(*lane));
        lanes.flat_map(Lane::retries).map(|(_, failures)| failures.max(1)).max()
    })
}

fn failing_keys(worker: &Worker) -> Vec<String> {
    worker.author.term.schedule(|scheduler| {
        let errors = worker
            .lanes
            .iter()
            .flat_map(|(lane, plan)| scheduler.errors_in(*lane).map(move |error| (plan, error)));
        let lines = errors.map(|(plan, (key, error))| {
            format!("{}, {}: {error}", worker.blueprint.name, worker.title(plan, key))
        });
        lines.take(MOST_PROBLEMS).collect()
    })
}
