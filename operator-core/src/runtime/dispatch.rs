//! Starts the keys of a controller when they are due.
//!
//! Normally each run gets a task of its own. But most runs of a first pass find nothing to do, and take less time than
//! spawning does. So a task whose run was that quick starts a *batch*: the task takes the queue's next key itself, and
//! new tasks are spawned only for live changes. The batch ends when a run awaits anything or takes long.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::{controller::ControllerDriver, run::RunGuard};
use crate::{
    controller::QueuePlan,
    env::TaskGroup,
    queue::{Priority, QueueId},
    term::TermRole,
};

/// A run that takes longer than this ends its batch.
const QUICK: Duration = Duration::from_micros(100);
/// If a run in a batch blocks its thread for this long, the other keys get tasks of their own again.
const BATCH_STALL: Duration = Duration::from_millis(5);

/// Spawns runs on `tasks` until `stop` or `state_invalid` is cancelled, or the lock is lost. The future never
/// completes.
pub(super) async fn dispatch(
    driver: &Arc<ControllerDriver>,
    tasks: &TaskGroup,
    stop: &CancellationToken,
    state_invalid: &CancellationToken,
) {
    let dispatchers = Vec::from_iter(driver.queues.iter().map(|(queue, plan)| {
        let (driver, plan, stop, state_invalid) =
            (driver.clone(), plan.clone(), stop.clone(), state_invalid.clone());
        let (batch, awaits_a_worker) = Default::default();
        Arc::new(Dispatcher { driver, queue: *queue, plan, stop, state_invalid, batch, awaits_a_worker })
    }));
    let (term, queues) = (driver.term(), || dispatchers.iter().map(|dispatcher| dispatcher.queue));
    loop {
        let mut stall_checks = Vec::new();
        for dispatcher in &dispatchers {
            let stalls_at =
                dispatcher.batch.lock().map(|began| began + BATCH_STALL).filter(|at| *at > term.env().now());
            let least = if stalls_at.is_some() { Priority::Live } else { Priority::Pass };
            while let Some(run) = dispatcher.next_run(least) {
                tasks.spawn(RunTask { dispatcher: dispatcher.clone(), is_batching: false }.run(run));
            }
            stall_checks.extend(stalls_at);
        }
        let due = term.queues().schedule(|scheduler| {
            driver.has_passed_first_pass.fetch_or(driver.unproven_keys(scheduler) == 0, Ordering::Relaxed);
            driver.cx.meters.adds.inc_by(queues().map(|queue| scheduler.take_adds(queue)).sum());
            let free =
                dispatchers.iter().filter(|dispatcher| !dispatcher.awaits_a_worker.load(Ordering::Relaxed));
            free.filter_map(|dispatcher| scheduler.next_due(dispatcher.queue)).chain(stall_checks).min()
        });
        match due {
            _ if dispatchers.iter().any(|dispatcher| dispatcher.has_stopped()) => {
                std::future::pending().await
            }
            Some(due) => drop(tokio::time::timeout_at(due.into(), driver.has_work.notified()).await),
            None => driver.has_work.notified().await,
        }
    }
}

/// Takes the keys of one queue, from one init until the controller's state is dropped.
struct Dispatcher {
    driver: Arc<ControllerDriver>,
    queue: QueueId,
    plan: Arc<QueuePlan>,
    stop: CancellationToken,
    state_invalid: CancellationToken,
    /// When the current run of the batch began, or `None` if no task is running a batch.
    batch: Mutex<Option<Instant>>,
    /// Whether a key of this shard is waiting for one of the workers that all shards share. Only one key waits at a
    /// time, so that the shards take turns, and the queue still decides which key is next.
    awaits_a_worker: AtomicBool,
}

impl Dispatcher {
    /// The fence closes by the clock, and so possibly before any task has noticed that and cancelled `stop`.
    fn has_stopped(&self) -> bool {
        self.stop.is_cancelled()
            || self.state_invalid.is_cancelled()
            || !self.driver.term().fence().is_open()
            || (self.driver.spec.has_init && self.driver.has_missed_namespaces())
    }

    fn next_run(&self, least: Priority) -> Option<(RunGuard, Worker)> {
        if self.has_stopped() || self.awaits_a_worker.load(Ordering::Relaxed) {
            return None;
        }
        let term = self.driver.term();
        let (id, item) =
            term.queues().schedule(|scheduler| scheduler.start(term.env().now(), self.queue, least))?;
        let worker = match term.role() {
            TermRole::Shard(_) => self
                .plan
                .workers
                .clone()
                .try_acquire_owned()
                .map_or(Worker::Awaited, |_permit| Worker::Shared { _permit }),
            _ => Worker::Own,
        };
        self.awaits_a_worker.fetch_or(matches!(worker, Worker::Awaited), Ordering::Relaxed);
        Some((RunGuard::new(self.driver.clone(), id, item), worker))
    }

    /// Returns `None` if the controller stops first.
    async fn await_worker(&self) -> Option<Worker> {
        let permit = self.stop.run_until_cancelled(self.plan.workers.clone().acquire_owned()).await;
        self.awaits_a_worker.store(false, Ordering::Relaxed);
        self.driver.has_work.notify_one();
        Some(Worker::Shared { _permit: permit?.ok().filter(|_| !self.has_stopped())? })
    }
}

/// A run's place within its hook's concurrency.
enum Worker {
    /// The queue alone keeps to the limit.
    Own,
    Shared {
        _permit: OwnedSemaphorePermit,
    },
    Awaited,
}

/// A task that performs one run, or a batch of them.
struct RunTask {
    dispatcher: Arc<Dispatcher>,
    is_batching: bool,
}

impl RunTask {
    async fn run(mut self, first: (RunGuard, Worker)) {
        let (dispatcher, mut next) = (self.dispatcher.clone(), Some(first));
        let (env, queues) = (dispatcher.driver.term().env(), dispatcher.driver.term().queues());
        while let Some((guard, mut worker)) = next {
            if matches!(worker, Worker::Awaited) {
                self.end_batch();
                let Some(free) = dispatcher.await_worker().await else { return };
                worker = free;
            }
            let (began, notifications, mut has_waited) = (env.now(), queues.notifications(), false);
            let mut run = pin!(guard.run(&dispatcher.plan, &dispatcher.stop, &dispatcher.state_invalid));
            poll_fn(|task| {
                let polled = run.as_mut().poll(task);
                if polled.is_pending() {
                    has_waited = true;
                    self.end_batch();
                }
                polled
            })
            .await;
            drop(worker);
            let ended = env.now();
            if has_waited || env.took_longer(began, ended, QUICK) || !self.continue_batch(ended) {
                return;
            }
            // A task that the run woke sits in tokio's LIFO slot, which other threads cannot steal from. Yield so that
            // the woken task runs.
            if queues.notifications() == notifications {
                tokio::task::consume_budget().await
            } else {
                tokio::task::yield_now().await
            }
            next = dispatcher.next_run(Priority::Pass);
        }
    }

    /// Starts or continues this task's batch. Returns false if another task is running a batch of this queue.
    fn continue_batch(&mut self, now: Instant) -> bool {
        let mut batch = self.dispatcher.batch.lock();
        self.is_batching |= batch.is_none();
        if self.is_batching {
            *batch = Some(now);
        }
        self.is_batching
    }

    fn end_batch(&mut self) {
        if std::mem::take(&mut self.is_batching) {
            *self.dispatcher.batch.lock() = None;
            self.dispatcher.driver.has_work.notify_one();
        }
    }
}

impl Drop for RunTask {
    fn drop(&mut self) {
        self.end_batch();
        self.dispatcher.driver.has_work.notify_one();
    }
}
