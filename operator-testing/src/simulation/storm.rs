//! Decides when the faults of a case strike, and injects those that happen to a replica or to the whole cluster.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use k8s_openapi::jiff::SignedDuration;
use operator_core::inspection::Description;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    case::{Case, FaultKind, Moment, PlannedFault, Trigger},
    node::{Clock, Condition, Node},
    world::World,
};
use crate::{Request, Requests, process::KILLED};

#[derive(Default)]
pub(super) struct Storm {
    /// The faults whose moment has not come yet.
    waiting: Vec<PlannedFault>,
    pub(super) struck: Vec<PlannedFault>,
    /// The moments so far, in order.
    pub(super) moments: Vec<Moment>,
    /// The number of the replica that last wrote the lock.
    pub(super) leader: usize,
    /// What each sender last wrote about shards, to the lock and to a member's Lease.
    about_shards: BTreeMap<(usize, bool), Value>,
    /// The longest lease duration of any operator, and at least the default. It sets the scale of the faults.
    pub(super) lease: Duration,
    pub(super) outage_ends: Option<Instant>,
    /// Until when a member cluster answers nothing, and until when its watches stall.
    pub(super) hang_ends: Option<Instant>,
    pub(super) lag_ends: Option<Instant>,
    pub(super) is_frozen_by_the_test: bool,
    /// The faults of the outside calls that have begun, with the replica's number and the name of the call.
    pub(super) of_calls: Vec<(usize, Option<String>, Vec<DueFault>)>,
    /// Why a replica has stopped, if no fault explains it.
    pub(super) failure: Option<String>,
}

/// When a fault that happens to a replica strikes, relative to the request that triggers it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timing {
    Before,
    After,
    Later(Duration),
}

/// A fault whose moment has come.
#[derive(Clone)]
pub(super) struct DueFault {
    pub(super) planned: PlannedFault,
    pub(super) timing: Timing,
    /// Chooses the details, such as how long the fault lasts.
    pub(super) random: Rng,
}

impl Storm {
    pub(super) fn new(case: &Case) -> Self {
        let (struck, waiting) = case.faults.iter().partition(|fault| fault.moment.1 == 0);
        Self { waiting, struck, lease: Duration::from_secs(15), ..Self::default() }
    }
}

/// A time between the two bounds, with each order of magnitude equally likely.
pub(super) fn spread(random: &mut Rng, shortest: Duration, longest: Duration) -> Duration {
    let milliseconds = shortest.as_millis() as f64 * longest.div_duration_f64(shortest).powf(random.f64());
    Duration::from_millis(milliseconds as u64)
}

impl World {
    /// Counts an event, and returns the faults that are tied to it.
    pub(super) fn due_at(&self, trigger: Trigger) -> Vec<DueFault> {
        if self.calm.is_cancelled() {
            return Vec::new();
        }
        let Storm { waiting, moments, .. } = &mut *self.storm.lock();
        let moment = (
            trigger,
            moments.iter().rfind(|(other, _)| *other == trigger).map_or(1, |(_, number)| number + 1),
        );
        moments.push(moment);
        waiting.extract_if(.., |fault| fault.moment == moment).map(|planned| self.due(planned)).collect()
    }

    /// Whether `request` is a step in the move of a shard, as opposed to a mere renewal.
    pub(super) fn is_news_of_shards(&self, request: &Request) -> bool {
        let name = if request.is_for_a_member { "operator-core/report" } else { "operator-core/shards" };
        if !request.is_for_lock || !request.body().contains(name) {
            return false;
        }
        let text =
            request.body().parse::<Value>().unwrap_or_default()["metadata"]["annotations"][name].take();
        let last =
            self.storm.lock().about_shards.insert((request.sender, request.is_for_a_member), text.clone());
        last != Some(text)
    }

    fn due(&self, planned: PlannedFault) -> DueFault {
        let mut random = self.case.random(planned);
        let timing = match random.u8(..10) {
            ..3 => Timing::Before,
            3..7 => Timing::After,
            _ => Timing::Later(spread(&mut random, Duration::from_millis(1), Duration::from_millis(300))),
        };
        DueFault { planned, timing, random }
    }

    /// Whether a fault is in force that can make an operator's requests fail.
    pub(crate) fn is_stormy(&self) -> bool {
        let has_a_fault = |(_, member): &(_, Arc<Self>)| member.is_down() || member.hangs(true);
        self.is_down()
            || self.members.lock().iter().any(has_a_fault)
            || self.has_late_writes()
            || self.nodes().iter().any(|node| node.has_a_condition())
    }

    pub(super) fn is_down(&self) -> bool {
        self.storm.lock().outage_ends > Some(Instant::now()) && !self.calm.is_cancelled()
    }

    /// Records a fault that strikes now.
    pub(super) fn record(&self, fault: &DueFault, line: String) {
        self.storm.lock().struck.push(fault.planned);
        self.note(format!("FAULT: {line}"));
    }

    /// Injects those of `faults` that happen to a replica or to the cluster, and that are due before `event` or after
    /// it. `sender` is the replica that has caused the event, or `None` for the scenario.
    pub(super) fn strike_around(
        self: &Arc<Self>,
        faults: &[DueFault],
        sender: Option<&Arc<Node>>,
        event: &str,
        is_after: bool,
    ) {
        for fault in faults.iter().filter(|fault| !fault.planned.kind.is_of_a_request()).cloned() {
            match (fault.timing, is_after) {
                (Timing::Before, false) => self.strike(fault, sender, &format!("just before `{event}`")),
                (Timing::After, true) => self.strike(fault, sender, &format!("just after `{event}`")),
                (Timing::Later(delay), true) => {
                    let (world, sender, when) =
                        (self.clone(), sender.cloned(), format!("{delay:?} after `{event}`"));
                    tokio::spawn(async move {
                        if world.calm.run_until_cancelled(sleep(delay)).await.is_some() {
                            world.strike(fault, sender.as_ref(), &when);
                        }
                    });
                }
                _ => {}
            }
        }
    }

    fn strike(self: &Arc<Self>, mut fault: DueFault, sender: Option<&Arc<Node>>, when: &str) {
        let (nodes, leader, random) = (self.nodes(), self.storm.lock().leader, &mut fault.random);
        let usual = sender
            .filter(|node| node.status().is_none())
            .or(nodes.iter().find(|node| node.number == leader))
            .or(nodes.last());
        let others =
            Vec::from_iter(nodes.iter().filter(|node| usual.is_none_or(|usual| usual.number != node.number)));
        let wants_another = random.u8(..10) < if fault.planned.kind == FaultKind::Lag { 5 } else { 1 };
        let Some(node) = others.first().copied().filter(|_| wants_another).or(usual) else { return };
        // Half of these outlast the lease.
        let time = Duration::from_millis(random.u64(200..2 * self.storm.lock().lease.as_millis() as u64));
        if let Some(line) = self.strike_a_member(fault.planned.kind, time, random) {
            return self.record(&fault, format!("{line} {when}"));
        }
        let (replica, seconds) = (format!("replica {}", node.number), format!("{:.1} s", time.as_secs_f64()));
        let impose = |condition, line| {
            node.impose(condition, time);
            line
        };
        node.note_fault();
        let line = match fault.planned.kind {
            FaultKind::Crash => {
                node.mean_to_end();
                node.end(KILLED);
                self.restart(node.number);
                format!("{replica} crashes")
            }
            FaultKind::Stop if node.mean_to_end() => {
                node.terminate.cancel();
                format!("{replica} is told to shut down")
            }
            FaultKind::Freeze => impose(Condition::Frozen, format!("{replica} freezes for {seconds},")),
            FaultKind::Partition => {
                impose(Condition::CutOff, format!("{replica} is cut off from the API server for {seconds},"))
            }
            FaultKind::Lag => {
                impose(Condition::Lagging, format!("the watches of {replica} stall for {seconds},"))
            }
            FaultKind::Flaky => {
                impose(Condition::Flaky, format!("{replica} loses some requests and replies for {seconds},"))
            }
            FaultKind::Expiry => {
                self.model.compact(false);
                self.traffic.expire_watches(&Requests::watches());
                "every watch expires".into()
            }
            FaultKind::Outage => {
                self.storm.lock().outage_ends = Some(Instant::now() + time);
                self.model.compact(true);
                format!("the API server restarts and is down for {seconds},")
            }
            _ => return,
        };
        self.record(&fault, format!("{line} {when}"));
    }

    /// Injects the faults whose moment has not come by the end of the scenario, apart from those that need a request.
    /// Returns whether there were any.
    pub(crate) fn strike_the_rest(self: &Arc<Self>) -> bool {
        let mut rest = std::mem::take(&mut self.storm.lock().waiting);
        rest.retain(|fault| !fault.kind.is_of_a_request());
        rest.iter().for_each(|planned| self.strike(self.due(*planned), None, "at the end of the scenario"));
        !rest.is_empty()
    }

    pub(crate) fn is_calm(&self) -> bool {
        self.calm.is_cancelled()
    }

    /// Ends every fault that lasts for a while, and waits for the writes that are overdue.
    pub(crate) async fn become_calm(&self) {
        self.calm.cancel();
        self.overdue_writes.close();
        self.overdue_writes.wait().await;
    }

    /// The clock of a new replica. A skewed clock stays within what the election tolerates, and a drifting one does
    /// not.
    pub(super) fn clock_of(&self, number: usize, operator: &Description) -> Clock {
        let has = |kind| self.case.faults.iter().any(|fault| fault.kind == kind);
        let mut random = self.case.random(("clock", number));
        let mut clock = Clock { began: self.began, offset: SignedDuration::ZERO, rate: 1.0 };
        if has(FaultKind::Skew) {
            // A write ends a fifth of the time between the renew deadline and the lease's end before that end. Two
            // clocks that err in opposite directions must not use up this margin.
            let margin = operator
                .lock
                .as_ref()
                .map(|lock| 1.0 - lock.renew_deadline.div_duration_f64(lock.lease_duration));
            let error = (margin.unwrap_or(1.0) * 0.06).min(0.02) * (2.0 * random.f64() - 1.0);
            (clock.offset, clock.rate) = (SignedDuration::from_secs(random.i64(-300..=300)), 1.0 + error);
        }
        if has(FaultKind::Drift) {
            clock.rate = if random.bool() { 0.3 } else { 2.0 };
        }
        if clock.rate != 1.0 {
            let (offset, rate) = (clock.offset.as_secs(), clock.rate * 100.0);
            self.note(format!("FAULT: the clock of replica {number} is off by {offset} s, and runs at {rate:.0}% of the right speed"));
        }
        clock
    }
}
