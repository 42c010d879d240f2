//! The simulated machine of one replica: its tasks, its clocks, its log, and the faults that are in force on it.

use std::{
    cell::RefCell,
    fmt, io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures::future::BoxFuture;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use operator_core::inspection::{Machine, TaskSlot};
use parking_lot::Mutex;
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing_subscriber::fmt::format::Writer;

use super::{
    scheduler::Scheduler,
    world::{EPOCH, World},
};
use crate::{
    logs,
    process::{KILLED, Signal},
    wait::until,
};

thread_local! {
    /// The node whose task has had the last turn. Log lines go to this node.
    static CURRENT: RefCell<Weak<Node>> = const { RefCell::new(Weak::new()) };
}

/// A fault that lasts for a time.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Frozen,
    /// No request, reply or event passes between the replica and the API server.
    CutOff,
    /// The watches of the replica's caches deliver no events.
    Lagging,
    /// Each request, reply and watch of the replica may be lost.
    Flaky,
}

#[derive(Clone, Copy)]
pub(super) struct Clock {
    /// When the case began. At that moment a correct clock shows [`EPOCH`].
    pub(super) began: Instant,
    pub(super) offset: SignedDuration,
    /// How fast the clock runs, where 1 is correct.
    pub(super) rate: f64,
}

pub(crate) struct Node {
    pub(super) number: usize,
    pub(super) clock: Clock,
    /// Cancelled as by SIGTERM.
    pub(super) terminate: CancellationToken,
    /// The writes that the replica has sent, and that the network is holding back.
    pub(super) late_writes: TaskTracker,
    pub(super) group: Arc<Group>,
    own: Weak<Self>,
    scheduler: Arc<Scheduler>,
    /// Cancelled when the calm phase begins, which ends every condition.
    calm: CancellationToken,
    status: OnceLock<ExitStatus>,
    state: Mutex<NodeState>,
}

/// The replica that one call of `Cluster::run` starts, with the standbys and the replacements that the simulation adds.
/// The scenario knows only of the first, so stopping any of them stops them all.
#[derive(Default)]
pub(super) struct Group {
    nodes: Mutex<Vec<Weak<Node>>>,
    /// Cancelled once the scenario has stopped the group.
    pub(super) retired: CancellationToken,
}

#[derive(Default)]
struct NodeState {
    tasks: Vec<AbortHandle>,
    /// When each [`Condition`] ends.
    ends: [Option<Instant>; 4],
    is_frozen_by_the_test: bool,
    is_meant_to_end: bool,
    has_met_a_fault: bool,
    /// For how long the replica freezes in its next outside call.
    freeze_in_call: Option<Duration>,
    log: Vec<u8>,
}

impl Node {
    pub(super) fn new(number: usize, group: Arc<Group>, clock: Clock, world: &World) -> Arc<Self> {
        let (terminate, late_writes, status, state) = Default::default();
        let (scheduler, calm) = (world.scheduler.clone(), world.calm.clone());
        Arc::new_cyclic(|own| {
            group.nodes.lock().push(own.clone());
            Self {
                number,
                clock,
                terminate,
                late_writes,
                group,
                own: own.clone(),
                scheduler,
                calm,
                status,
                state,
            }
        })
    }

    /// Sends `signal` to every replica of this one's [`Group`], and waits until they have ended and their writes have
    /// landed.
    pub(crate) async fn retire(&self, signal: Signal) {
        self.group.retired.cancel();
        let nodes = Vec::from_iter(self.group.nodes.lock().iter().filter_map(Weak::upgrade));
        for node in &nodes {
            node.mean_to_end();
            node.signal(signal);
        }
        for node in nodes {
            until("the replica has ended", async || node.status().is_some()).await;
            node.writes_have_landed().await;
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        match signal {
            Signal::Freeze | Signal::Thaw => {
                self.state.lock().is_frozen_by_the_test = signal == Signal::Freeze
            }
            Signal::Terminate | Signal::Interrupt => self.terminate.cancel(),
            Signal::Kill => self.end(KILLED),
        }
    }

    /// Ends every task of the replica. `status` is a raw wait status.
    pub(super) fn end(&self, status: i32) {
        let _ = self.status.set(ExitStatus::from_raw(status));
        let tasks = std::mem::take(&mut self.state.lock().tasks);
        tasks.iter().for_each(AbortHandle::abort);
    }

    pub(crate) fn status(&self) -> Option<ExitStatus> {
        self.status.get().copied()
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&self.state.lock().log).into_owned()
    }

    /// Whether a fault has ended the replica, or is about to.
    pub(crate) fn is_meant_to_end(&self) -> bool {
        self.state.lock().is_meant_to_end
    }

    /// Returns false if the replica was already meant to end.
    pub(super) fn mean_to_end(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().is_meant_to_end, true)
    }

    pub(super) fn note_fault(&self) {
        self.state.lock().has_met_a_fault = true;
    }

    pub(super) fn has_met_a_fault(&self) -> bool {
        self.state.lock().has_met_a_fault
    }

    pub(crate) async fn writes_have_landed(&self) {
        self.late_writes.close();
        self.late_writes.wait().await;
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.is(Condition::Frozen) || self.state.lock().is_frozen_by_the_test
    }

    pub(crate) fn is_cut_off(&self) -> bool {
        self.is(Condition::CutOff)
    }

    pub(crate) fn is_lagging(&self) -> bool {
        self.is(Condition::Lagging)
    }

    pub(super) fn may_run(&self) -> bool {
        self.status.get().is_none() && !self.is_frozen()
    }

    pub(super) fn is(&self, condition: Condition) -> bool {
        self.end_of(condition).is_some()
    }

    /// Whether the replica runs and any condition is in force on it.
    pub(super) fn has_a_condition(&self) -> bool {
        let ends = self.state.lock().ends;
        self.status.get().is_none()
            && !self.calm.is_cancelled()
            && ends.into_iter().max().flatten() > Some(Instant::now())
    }

    pub(super) fn impose(self: &Arc<Self>, condition: Condition, time: Duration) {
        let end = &mut self.state.lock().ends[condition as usize];
        *end = (*end).max(Some(Instant::now() + time));
        let node = self.clone();
        tokio::spawn(async move {
            node.outlast(condition).await;
            node.scheduler.chooser.wake();
        });
    }

    /// Waits until `condition` is no longer in force.
    pub(super) async fn outlast(&self, condition: Condition) {
        while let Some(end) = self.end_of(condition) {
            self.calm.run_until_cancelled(sleep_until(end)).await;
        }
    }

    fn end_of(&self, condition: Condition) -> Option<Instant> {
        let end = self.state.lock().ends[condition as usize];
        end.filter(|end| *end > Instant::now() && !self.calm.is_cancelled())
    }

    pub(super) fn freeze_in_next_call(&self, time: Duration) {
        self.state.lock().freeze_in_call = Some(time);
    }

    pub(super) fn make_current(&self) {
        CURRENT.set(self.own.clone());
    }
}

impl Machine for Node {
    fn wall_time(&self) -> Timestamp {
        EPOCH + self.clock.offset + self.boot_time()
    }

    fn boot_time(&self) -> Duration {
        self.clock.began.elapsed().mul_f64(self.clock.rate)
    }

    fn new_task(&self) -> Box<dyn TaskSlot> {
        self.scheduler.new_task(self.own.upgrade().expect("a node is only ever reached through its `Arc`"))
    }

    fn adopt(&self, task: AbortHandle) {
        if self.status.get().is_some() {
            return task.abort();
        }
        let tasks = &mut self.state.lock().tasks;
        if tasks.len() == tasks.capacity() {
            tasks.retain(|task| !task.is_finished());
        }
        tasks.push(task);
    }

    fn was_slow(&self) -> bool {
        self.scheduler.flip()
    }

    fn freezes_before_call(&self) -> bool {
        let time = self.state.lock().freeze_in_call.take();
        time.zip(self.own.upgrade()).map(|(time, node)| node.impose(Condition::Frozen, time)).is_some()
    }

    fn renews_when_idle(&self) -> bool {
        true
    }

    fn term_without_lock(&self) -> BoxFuture<'static, Option<u64>> {
        Box::pin(std::future::ready(None))
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("number", &self.number).finish_non_exhaustive()
    }
}

/// Returns a subscriber that appends each line to the log of the node that is running, with the virtual time.
pub(super) fn log_to_nodes() -> tracing::Dispatch {
    let timer: fn(&mut Writer<'_>) -> fmt::Result = |line| {
        let node = CURRENT.with_borrow(Weak::upgrade);
        write!(
            line,
            "{:8.3} s",
            node.map(|node| node.clock.began.elapsed().as_secs_f64()).unwrap_or_default()
        )
    };
    logs::with_timer(|| CurrentLog, timer)
}

struct CurrentLog;

impl io::Write for CurrentLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let node = CURRENT.with_borrow(Weak::upgrade).filter(|node| node.status.get().is_none());
        node.into_iter().for_each(|node| node.state.lock().log.extend(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
