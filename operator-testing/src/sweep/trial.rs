//! Running a scenario once, on a cluster of its own, with one fault or none.

use std::{collections::BTreeSet, panic::AssertUnwindSafe, pin::pin, time::Duration};

use futures::FutureExt;
use operator_core::inspection::{Description, link::Question};

use super::{
    case::{Aim, Case, Mishap},
    observer::{Observer, Timeline},
    state::Resource,
    story::Strike,
};
use crate::{
    ActiveFault, Cluster, ClusterBuilder, Fault, Replica, Requests, checks,
    cluster::writes::{Journal, Write, WriteLog},
    error::{Error, Result},
    naming::Territory,
    proxy::faults::Faults,
};

/// How long to wait between two checks of the replicas.
const GLANCE: Duration = Duration::from_millis(50);

/// The result of one run of the scenario. The caller still has to check the invariant on the timeline.
pub(super) struct Trial {
    pub(super) timeline: Timeline,
    pub(super) writes: Vec<Write>,
    pub(super) territory: Territory,
    /// The aims for each of the operator's writes, from [`Aim::at_each`]. Only the run with no fault fills this in.
    pub(super) aims: Vec<[Aim; 2]>,
    pub(super) has_election: bool,
    pub(super) declared: Vec<Resource>,
    pub(super) strike: Option<Strike>,
    /// How the scenario or the operator failed.
    pub(super) failure: Option<String>,
    pub(super) logs: String,
}

pub(super) async fn run(
    setup: &ClusterBuilder,
    scenario: &impl AsyncFn(&Cluster) -> Result,
    observed: &BTreeSet<Resource>,
    case: Option<&Case>,
) -> Result<Trial> {
    let mut log = WriteLog::default();
    let journal = log.journal();
    let cluster = setup.clone().prepare(log).await?;
    let observer = Observer::start(&cluster.client(), observed).await?;
    let trap = case.map(|case @ Case { mishap, aim }| {
        (case, cluster.traffic.faults.add(aim.requests(), mishap.fault(), aim.turn - 1..aim.turn))
    });
    if case.is_some_and(|case| case.mishap == Mishap::Failover) {
        // Hold the leader's writes until the standby has listed. A standby that listed after a write would already have
        // that write in its caches.
        cluster.traffic.starting_gun.get_or_init(Default::default);
    }
    let (mut strike, mut aims) = (None, Vec::new());

    let outcome = async {
        if let Some(operator) = &setup.operator {
            cluster.run(operator.clone()).await?;
        }
        let play = async {
            match AssertUnwindSafe(scenario(&cluster)).catch_unwind().await {
                Ok(result) => result,
                Err(panic) => Err(Error(format!("the scenario panicked: {}", message_of(&*panic)))),
            }?;
            cluster.settle().await
        };
        match &trap {
            Some((case, trap)) => {
                Saboteur { cluster: &cluster, case, trap, journal: &journal }.disturb(play, &mut strike).await
            }
            None => {
                play.await?;
                let writes = cluster.requests(Requests::writes());
                let mut effects = [writes.clone(), cluster.requests(Requests::outside())].concat();
                effects.sort_by_key(crate::Request::sent_at);
                aims = Aim::at_each(&effects, cluster.namespace());
                if cluster.rules.second_pass { check_restart(&cluster, writes.len()).await } else { Ok(()) }
            }
        }
    };
    let failure = outcome.await.and_then(|()| cluster.check_rights()).err().map(|error| error.0);
    let has_election = cluster.replica(1).is_some_and(|replica| replica.description().lock.is_some());
    let declared = cluster.replica(1).map(|replica| kinds_of(replica.description())).unwrap_or_default();
    // Crash the replicas first. An operator that has not settled would keep writing, and the observer would never catch
    // up.
    for replica in cluster.replicas() {
        replica.crash().await;
    }
    let _ = cluster.check_rights();
    let (logs, territory) = (cluster.logs_to_show(), cluster.territory.clone());
    let timeline = observer.finish(&cluster, &journal).await?;
    let writes = journal.lock().clone();
    Ok(Trial { timeline, writes, territory, aims, has_election, declared, strike, failure, logs })
}

/// Returns the kinds that the operator declares, except Leases, because the lock's renewals would clutter a failure
/// report.
pub(crate) fn kinds_of(operator: &Description) -> Vec<Resource> {
    let kinds = operator.kinds.iter().filter(|kind| kind.plural != "leases");
    kinds.map(|kind| (kind.api_version.clone(), kind.plural.clone())).collect()
}

pub(crate) async fn check_restart(cluster: &Cluster, writes_before: usize) -> Result {
    cluster.fail_over().await?;
    cluster.settle().await?;
    let writes = cluster.requests(Requests::writes());
    checks::restart(&Vec::from_iter(writes.iter().skip(writes_before).map(ToString::to_string)))
}

async fn until_it_leads(replica: &Replica) {
    while !replica.leads().await {
        tokio::time::sleep(GLANCE).await;
    }
}

fn message_of(panic: &(dyn std::any::Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

struct Saboteur<'a> {
    cluster: &'a Cluster,
    case: &'a Case,
    trap: &'a ActiveFault,
    journal: &'a Journal,
}

impl Saboteur<'_> {
    /// Runs `play`, which is the scenario. Once the proxy fault `trap` has caught its write, performs the rest of the
    /// case: the crash, and the restart or failover.
    async fn disturb(&self, play: impl Future<Output = Result>, strike: &mut Option<Strike>) -> Result {
        let is_failover = self.case.mishap == Mishap::Failover;
        // Start the standby before the scenario if possible. The sooner its watches stall, the staler its caches are.
        let is_early = is_failover && !self.cluster.replicas().is_empty();
        let early_standby = if is_early { Some(self.lagging_standby().await?) } else { None };
        let mut sabotage = pin!(async {
            let mut standby = match early_standby {
                None if is_failover => Some(self.lagging_standby().await?),
                standby => standby,
            };
            // If the scenario itself makes the standby the leader, resume that replica's watches and start another
            // standby.
            let victim = loop {
                let Some((lagging, _)) = &standby else { break self.trap.victim().await };
                tokio::select! {
                    biased;
                    victim = self.trap.victim() => break victim,
                    () = until_it_leads(lagging) => drop(standby.take()),
                }
                standby = Some(self.lagging_standby().await?);
            };
            let Some(victim) = self.cluster.replica(victim) else { return Ok(()) };
            let _coming = self.cluster.expect_replica();
            // A write that has been passed on lands even if its sender crashes. An outside call has to be made first.
            let is_outside = self.caught().is_some_and(|call| call.is_outside_call());
            if self.case.mishap == Mishap::LostReply
                || (is_outside && self.case.mishap != Mishap::CrashBefore)
            {
                self.await_answer().await;
            }
            if self.case.mishap != Mishap::LostReply {
                victim.crash().await;
            }
            *strike = Some(self.strike(&victim));
            if self.case.mishap != Mishap::LostReply {
                self.cluster.replace(&victim).await?;
            }
            if let Some((standby, _lag)) = standby {
                self.await_first_pass(&standby).await?;
            }
            Ok::<_, Error>(())
        });
        let mut play = pin!(play);
        tokio::select! {
            biased;
            done = &mut sabotage => done.and(play.await),
            played = &mut play => {
                if self.trap.has_struck() && played.is_ok() {
                    sabotage.await?;
                    return self.cluster.settle().await;
                }
                played
            }
        }
    }

    /// Starts a standby, waits until it has filled its caches, and then stalls its watches until the returned faults
    /// are dropped.
    async fn lagging_standby(&self) -> Result<(Replica, [ActiveFault; 2])> {
        while self.cluster.replicas().is_empty() {
            tokio::time::sleep(GLANCE).await;
        }
        let standby = self.cluster.run(self.cluster.leader().await?.subject().clone()).await?;
        let is_warm = async || {
            let status = standby.ask(Question::Status(Vec::new())).await.unwrap_or_default();
            Ok(status.is_idle.then_some(()).ok_or_else(|| "it is still starting".into()))
        };
        self.cluster.wait("the standby has its caches", is_warm).await?;
        // Do not stall a new watch that has no resource version. Such a watch is a streaming list, which the standby
        // needs in order to take over.
        let watches = Requests::watches().by(&standby);
        let lag = [watches.clone().sent_so_far(), watches.with_parameter("resourceVersion")]
            .map(|watches| self.cluster.traffic.faults.add(watches, Fault::Stall, Faults::EVERY));
        standby.set_lagging(true);
        self.cluster.traffic.starting_gun.get_or_init(Default::default).cancel();
        Ok((standby, lag))
    }

    /// Waits until the new leader has finished its first pass. The new leader need not be `standby`, because a scenario
    /// can have replicas and failovers of its own.
    async fn await_first_pass(&self, standby: &Replica) -> Result {
        let is_through = async || {
            for replica in self.cluster.replicas().into_iter().filter(Replica::is_active) {
                let status = replica.ask(Question::Status(Vec::new())).await.unwrap_or_default();
                if status.leads && status.is_idle && replica.operator_name() == standby.operator_name() {
                    return Ok(Ok(()));
                }
            }
            Ok(Err("none leads and is idle".into()))
        };
        let through = self.cluster.wait("a successor has made its first pass", is_through).await;
        standby.set_lagging(false);
        through
    }

    async fn await_answer(&self) {
        let is_answered = async || self.caught().is_none_or(|write| write.answer.is_some()).then_some(());
        crate::wait::poll(crate::wait::PATIENCE, is_answered).await;
    }

    fn caught(&self) -> Option<crate::Request> {
        self.cluster.requests(self.case.aim.requests()).into_iter().nth(self.case.aim.turn - 1)
    }

    fn strike(&self, victim: &Replica) -> Strike {
        let write = self.caught().map(|write| write.to_string()).unwrap_or_default();
        let version = self.journal.lock().iter().filter_map(|write| write.version).max().unwrap_or(0);
        Strike { version, line: format!("FAULT: {}", self.case.mishap.describe(victim.number(), &write)) }
    }
}
