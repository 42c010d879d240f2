//! Lets the seed choose which task runs next.
//!
//! The replicas' tasks are tokio tasks, but one that has been woken only joins a set. When tokio has nothing else to
//! run, it polls [`Scheduler::run`], which picks one task from that set. The order in which tasks are woken therefore
//! never matters, which is needed because tokio wakes the receivers of a channel in an order that no seed controls.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::task::AtomicWaker;
use operator_core::inspection::TaskSlot;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::node::Node;
use crate::{
    error::{Error, Result},
    sweep::invariant::catch_quietly,
};

/// A case fails if tasks run this often, and `TURNS_PER_OBJECT` more for each object, while no virtual time passes.
const MOST_TURNS_AT_ONCE: usize = 10_000;
const TURNS_PER_OBJECT: usize = 50;

pub(super) struct Scheduler {
    queue: Mutex<Queue>,
    /// Wakes [`run`](Self::run).
    pub(super) chooser: AtomicWaker,
    is_scenario_woken: AtomicBool,
}

struct Queue {
    random: fastrand::Rng,
    /// How often the woken task with the highest priority runs, out of 256 turns. In the other turns, any woken task
    /// may. Priorities let one task get far ahead of another, which a uniform choice almost never does.
    strictness: u8,
    tasks: u64,
    woken: BTreeMap<u64, WokenTask>,
    /// The task whose turn has been granted, and not yet taken.
    chosen: Option<u64>,
}

struct WokenTask {
    node: Arc<Node>,
    priority: u32,
    waker: Waker,
}

struct Slot {
    scheduler: Arc<Scheduler>,
    node: Arc<Node>,
    number: u64,
    priority: u32,
}

impl Scheduler {
    pub(super) fn new(mut random: fastrand::Rng) -> Arc<Self> {
        let strictness = if random.bool() { 0 } else { 240 };
        let queue = Queue { random, strictness, tasks: 0, woken: BTreeMap::new(), chosen: None };
        Arc::new(Self { queue: queue.into(), chooser: AtomicWaker::new(), is_scenario_woken: true.into() })
    }

    pub(super) fn new_task(self: &Arc<Self>, node: Arc<Node>) -> Box<dyn TaskSlot> {
        let mut queue = self.queue.lock();
        queue.tasks += 1;
        Box::new(Slot { scheduler: self.clone(), node, number: queue.tasks, priority: queue.random.u32(..) })
    }

    pub(super) fn flip(&self) -> bool {
        self.queue.lock().random.bool()
    }

    /// Runs the tasks and `scenario` until the scenario ends. This must be the future that the runtime blocks on.
    pub(super) async fn run(
        self: &Arc<Self>,
        scenario: impl Future<Output = Result>,
        objects: impl Fn() -> usize,
    ) -> Result {
        let (mut scenario, waker) = (pin!(scenario), Waker::from(self.clone()));
        let (mut now, mut turns) = (Instant::now(), 0);
        poll_fn(|context| {
            self.chooser.register(context.waker());
            turns = if std::mem::replace(&mut now, Instant::now()) == now { turns + 1 } else { 0 };
            if turns > MOST_TURNS_AT_ONCE && turns > MOST_TURNS_AT_ONCE + TURNS_PER_OBJECT * objects() {
                let remedy = "Look for a loop that never sleeps, or a `rerun_after` with no delay";
                return Poll::Ready(Err(Error(format!(
                    "the operator keeps running without letting time pass. {remedy}"
                ))));
            } else if !self.choose() {
                return Poll::Pending;
            }
            self.is_scenario_woken.store(false, Relaxed);
            context.waker().wake_by_ref();
            catch_quietly(|| scenario.as_mut().poll(&mut Context::from_waker(&waker)))
                .unwrap_or_else(|panic| Poll::Ready(Err(Error(format!("the scenario panicked: {panic}")))))
        })
        .await
    }

    /// Gives one woken task its turn. Returns true if it is the scenario's turn instead.
    fn choose(&self) -> bool {
        let Queue { random, strictness, woken, chosen, .. } = &mut *self.queue.lock();
        let ready = || woken.iter().filter(|(_, task)| task.node.may_run());
        let (tasks, is_scenario_woken) = (ready().count(), self.is_scenario_woken.load(Relaxed));
        if chosen.is_some() || tasks == 0 {
            return chosen.is_none() && is_scenario_woken;
        }
        let next = match random.u8(..) < *strictness {
            true => ready().max_by_key(|(_, task)| task.priority),
            false => ready().nth(random.usize(..tasks + usize::from(is_scenario_woken))),
        };
        *chosen = next.map(|(number, _)| *number);
        chosen.and_then(|number| woken.remove(&number)).map(|task| task.waker.wake()).is_none()
    }
}

/// The waker of the scenario.
impl Wake for Scheduler {
    fn wake(self: Arc<Self>) {
        self.is_scenario_woken.store(true, Relaxed);
        self.chooser.wake();
    }
}

impl TaskSlot for Slot {
    fn poll_turn(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.scheduler.chooser.wake();
        let mut queue = self.scheduler.queue.lock();
        if queue.chosen.take_if(|chosen| *chosen == self.number).is_some() {
            self.node.make_current();
            return Poll::Ready(());
        }
        let task =
            WokenTask { node: self.node.clone(), priority: self.priority, waker: context.waker().clone() };
        queue.woken.insert(self.number, task);
        Poll::Pending
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut queue = self.scheduler.queue.lock();
        let task = queue.woken.remove(&self.number);
        if queue.chosen.take_if(|chosen| *chosen == self.number).is_some() {
            self.scheduler.chooser.wake();
        }
        drop((queue, task));
    }
}
