//! All that one case runs on: the model of the API server, the replicas and the state of the faults.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    time::Duration,
};

use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use operator_core::inspection::{self, Description, Mark, link::Answerer, spawn_on_machine};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    case::Case,
    members::VersionLog,
    node::{Group, Node},
    scheduler::Scheduler,
    storm::Storm,
};
use crate::{
    Replica, Request, Subject,
    cluster::{fleet::Fleet, waiting::Progress},
    error::{Error, Result},
    model::{Model, request::User},
    process::{FAILURE, SUCCESS},
    proxy::{Traffic, relay::Relay},
    replica::Plan,
    sweep::story::Strike,
    wait::EXTENSION,
};

/// The time at which every case begins: the start of 2030.
pub(super) const EPOCH: Timestamp = Timestamp::constant(1_893_456_000, 0);

/// How long the API server waits for one replica to answer a review.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(30);
/// The faults of one case, and the recovery from them, last for fewer lease durations than this.
const LEASES_IN_A_STORM: u32 = 40;

/// How a simulation runs an operator.
#[derive(Clone, Copy)]
pub(super) struct Deployment {
    pub(super) replicas: usize,
    pub(super) has_all_rights: bool,
}

pub(crate) struct World {
    pub(crate) model: Arc<Model>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) traffic: Arc<Traffic>,
    pub(super) case: Case,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) began: Instant,
    /// Chooses the latencies, and which requests a flaky network loses.
    pub(super) random: Mutex<fastrand::Rng>,
    pub(super) storm: Mutex<Storm>,
    /// Cancelled when the calm phase begins.
    pub(super) calm: CancellationToken,
    /// The faults, the changes of leader and the outside calls, for the story of a failure.
    pub(super) events: Mutex<Vec<Strike>>,
    pub(super) test_writes: Mutex<Vec<Request>>,
    /// The writes that the network holds back beyond their timeouts.
    pub(super) overdue_writes: TaskTracker,
    /// The member clusters, each with its name, which is also its host.
    pub(super) members: Mutex<Vec<(String, Arc<Self>)>>,
    /// This cluster's number, and the log that it shares with its members or its home.
    pub(super) versions: (usize, VersionLog),
    pub(super) deployment: Deployment,
    /// The version up to which the marks are current, and the marks.
    marks: Mutex<(u64, Vec<Mark>)>,
}

impl World {
    /// Starts from a copy of `model`. Call this inside the case's runtime.
    pub(super) fn new(model: &Model, case: &Case, deployment: Deployment) -> Arc<Self> {
        Self::sharing(model, case, deployment, (Instant::now(), CancellationToken::new(), Default::default()))
    }

    /// The world of a member cluster, which has this world's clock and calm phase.
    pub(super) fn of_member(&self, model: &Model, case: &Case, number: usize) -> Arc<Self> {
        Self::sharing(
            model,
            case,
            self.deployment,
            (self.began, self.calm.clone(), (number, self.versions.1.clone())),
        )
    }

    fn sharing(
        model: &Model,
        case: &Case,
        deployment: Deployment,
        (began, calm, versions): (Instant, CancellationToken, (usize, VersionLog)),
    ) -> Arc<Self> {
        let model = Arc::new(model.copy(case.random("server").bool()));
        let (fleet, traffic, members, events, test_writes, overdue_writes) = Default::default();
        let (marks, storm) = ((model.store().version(), Vec::new()).into(), Storm::new(case).into());
        let (scheduler, random) =
            (Scheduler::new(case.random(("tasks", case.order))), case.random(("network", case.order)).into());
        let case = case.clone();
        let world = Self {
            model,
            fleet,
            traffic,
            case,
            scheduler,
            began,
            random,
            storm,
            calm,
            events,
            test_writes,
            overdue_writes,
            members,
            versions,
            deployment,
            marks,
        };
        let world = Arc::new(world);
        tokio::spawn(world.clone().collect_garbage());
        world
    }

    /// The time on a correct clock.
    pub(crate) fn now(&self) -> Timestamp {
        EPOCH + self.began.elapsed()
    }

    pub(super) fn note(&self, line: String) {
        self.events.lock().push(Strike { version: self.model.store().version(), line });
    }

    /// Starts a replica. If no other replica of the operator runs and it has a lock, also starts its standbys.
    pub(crate) fn deploy(
        self: &Arc<Self>,
        subject: &Subject,
        operator: &Arc<Description>,
    ) -> Result<Replica> {
        let is_first = self
            .fleet
            .all()
            .iter()
            .all(|other| other.status().is_some() || other.operator_name() != operator.name);
        self.model.create_namespace(&operator.namespace);
        let world = Arc::downgrade(self);
        self.model
            .add_webhooks(operator, Arc::new(move |path, body| Box::pin(review(world.clone(), path, body))));
        let (group, lease) =
            (Arc::<Group>::default(), operator.lock.as_ref().map(|lock| lock.lease_duration));
        let longest = self.storm.lock().lease.max(lease.unwrap_or_default());
        self.storm.lock().lease = longest;
        EXTENSION.set(longest * LEASES_IN_A_STORM);
        let replica = self.start(subject, operator, &group)?;
        for _ in (1..self.deployment.replicas).filter(|_| is_first && operator.lock.is_some()) {
            self.start(subject, operator, &group)?;
        }
        Ok(replica)
    }

    fn start(
        self: &Arc<Self>,
        subject: &Subject,
        description: &Arc<Description>,
        group: &Arc<Group>,
    ) -> Result<Replica> {
        let (mut operator, number) = (subject.make_in_memory()?, self.fleet.next_number());
        let node = Node::new(number, group.clone(), self.clock_of(number, description), self);
        let user = User::operator(description, number, self.deployment.has_all_rights);
        let relay = Relay::new(self.traffic.clone(), self.server(user), Some((number, description)));
        let plan = Plan {
            number,
            subject: subject.clone(),
            description: description.clone(),
            traffic: self.traffic.clone(),
        };
        let replica = Replica::simulated(plan, node.clone(), Answerer::new(&mut operator));
        self.fleet.add(&replica);

        let (client, terminate) = (self.client_of(&node, relay, description), node.terminate.clone());
        let identity = (format!("replica-{number}"), self.case.random(("replica", number)).u64(..));
        let run =
            inspection::run_in_memory(operator, client, node.clone(), identity, terminate.cancelled_owned());
        let (world, own) = (self.clone(), node.clone());
        spawn_on_machine(&*node, &Handle::current(), async move {
            let ended = AssertUnwindSafe(run).catch_unwind().await;
            world.exit(
                &own,
                ended.map_or(Some("it panicked".into()), |ended| ended.err().map(|error| error.to_string())),
            );
        });
        Ok(replica)
    }

    /// Ends a replica whose operator has returned. An error fails the case, unless the framework is meant to exit for
    /// that fault. Such a replica is restarted, as its pod would be.
    fn exit(self: &Arc<Self>, node: &Node, error: Option<String>) {
        let is_expected = |error: &str| {
            node.has_met_a_fault()
                && ["cannot reach the API server", "the lock was lost"]
                    .iter()
                    .any(|start| error.starts_with(start))
        };
        match &error {
            Some(error) if !is_expected(error) => {
                self.storm
                    .lock()
                    .failure
                    .get_or_insert(format!("replica {} has stopped: {error}", node.number));
            }
            Some(error) => {
                self.note(format!("replica {} exits: {error}", node.number));
                node.mean_to_end();
                self.restart(node.number);
            }
            None if node.is_meant_to_end() => self.restart(node.number),
            None => {}
        }
        node.end(if error.is_some() { FAILURE } else { SUCCESS });
    }

    /// Crashes one replica for the scenario, and starts another at once.
    pub(crate) async fn replace(self: &Arc<Self>, victim: &Replica) -> Result {
        let Some(node) = victim.node() else { return Ok(()) };
        victim.kill();
        node.writes_have_landed().await;
        self.start(victim.subject(), victim.description(), &node.group).map(drop)
    }

    /// Starts a new replica in the place of one that has ended, within five seconds.
    pub(super) fn restart(self: &Arc<Self>, number: usize) {
        let Some((node, old)) = self.replica(number).and_then(|old| Some((old.node()?.clone(), old))) else {
            return;
        };
        let delay = Duration::from_millis(self.case.random(("restart", number)).u64(..5000));
        let (world, coming) = (self.clone(), self.fleet.expect_replica());
        tokio::spawn(async move {
            node.group.retired.run_until_cancelled(sleep(delay)).await?;
            // Without a lock, nothing keeps the writes of two replicas apart.
            if old.description().lock.is_none() {
                node.group.retired.run_until_cancelled(node.writes_have_landed()).await?;
            }
            let start = AssertUnwindSafe(|| world.start(old.subject(), old.description(), &node.group));
            let panicked = |_| Err(Error("the function that makes the operator has panicked".into()));
            if let Err(Error(error)) = catch_unwind(start).unwrap_or_else(panicked) {
                world
                    .storm
                    .lock()
                    .failure
                    .get_or_insert(format!("replica {number} cannot be replaced: {error}"));
            }
            drop(coming);
            Some(())
        });
    }

    pub(super) fn replica(&self, number: usize) -> Option<Replica> {
        self.fleet.all().into_iter().find(|replica| replica.number() == number)
    }

    /// The nodes of the replicas that run, oldest first.
    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        self.fleet
            .all()
            .iter()
            .filter_map(|replica| replica.node().cloned())
            .filter(|node| node.status().is_none())
            .collect()
    }

    /// The newest change that each watch may have to deliver.
    pub(crate) fn marks(&self) -> Vec<Mark> {
        let (store, (version, marks)) = (self.model.store(), &mut *self.marks.lock());
        let changes = store.changes_after(std::mem::replace(version, store.version()));
        // The lock is renewed all the time, and an operator that caches Leases is compared by their contents anyway.
        for change in changes.iter().filter(|change| change.address.plural != "leases") {
            let object = change.new.as_deref().or(change.old.as_deref()).unwrap_or(&Value::Null);
            let (address, labels) =
                (&change.address, BTreeMap::deserialize(&object["metadata"]["labels"]).unwrap_or_default());
            marks.retain(|mark| {
                (&mark.plural, &mark.group, &mark.namespace, &mark.labels)
                    != (&address.plural, &address.group, &address.namespace, &labels)
            });
            let (group, plural, namespace) =
                (address.group.clone(), address.plural.clone(), address.namespace.clone());
            marks.push(Mark { group, plural, namespace, labels, version: change.version, member: None });
        }
        marks.clone()
    }

    /// Checks that no object is about to change without a replica doing anything.
    pub(crate) fn check_at_rest(&self) -> Progress<()> {
        match self.has_late_writes() {
            true => Err("a write is still on its way to the API server".into()),
            false if self.model.has_garbage() => Err("the garbage collector has work left".into()),
            false => Ok(()),
        }
    }

    pub(super) fn has_late_writes(&self) -> bool {
        self.fleet.all().iter().filter_map(|replica| replica.node()).any(|node| !node.late_writes.is_empty())
    }

    /// Runs the garbage collector, which takes a moment for each round of its work.
    async fn collect_garbage(self: Arc<Self>) {
        loop {
            self.model.garbage.notified().await;
            sleep(self.latency() * 4).await;
            self.model.set_time(self.now());
            if self.model.collect_once().await {
                self.model.garbage.notify_one();
            }
            self.note_version();
        }
    }
}

/// Sends a review to a replica that is ready, as the webhooks' Service would. Once a fault has struck, a review that
/// fails is sent again, so that a fault delays the scenario's writes and does not fail them. A webhook that fails open
/// is asked only once, as long as the faults last, since the write then goes on without it.
async fn review(world: Weak<World>, path: String, body: Vec<u8>) -> Result<Value, String> {
    let (began, mut answer) = (Instant::now(), Err("no replica is ready".to_owned()));
    while let Some(world) = world.upgrade().filter(|_| began.elapsed() < EXTENSION.get() / 2) {
        let ready =
            world.fleet.all().into_iter().filter(|replica| replica.is_active() && !replica.is_lagging());
        let replica = world.random.lock().choice(Vec::from_iter(ready));
        let asked =
            replica.and_then(|replica| Some((replica.inspector()?.review(&path, body.clone())?, replica)));
        if let Some((pending, replica)) = asked {
            let silence = || Err("the replica does not answer".into());
            answer = timeout(REVIEW_TIMEOUT, pending).await.unwrap_or_else(|_| silence());
            // A hook's own error, such as that of a live read, is a denial with the code 500.
            let has_failed =
                answer.as_ref().map_or(true, |review| review["response"]["status"]["code"] == 500);
            if !has_failed || (world.storm.lock().struck.is_empty() && replica.status().is_none()) {
                break;
            }
        }
        if !world.storm.lock().struck.is_empty() && !world.is_calm() && world.model.fails_open(&path) {
            break;
        }
        sleep((began.elapsed() / 2).clamp(Duration::from_millis(1), Duration::from_secs(1))).await;
    }
    answer
}
