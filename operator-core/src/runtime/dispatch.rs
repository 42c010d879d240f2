//! Starts the keys of a controller when they are due.
//!
//! Normally each run gets a task of its own. But most runs of a first pass find nothing to do, and take less time than
//! spawning does. So a task whose run was that quick starts a *batch*: the task takes the queue's next key itself, and
//! new tasks are spawned only for live changes. The batch ends when a run awaits anything or takes long.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{controller::ControllerDriver, run::RunGuard};
use crate::{
    controller::QueuePlan,
    env::TaskGroup,
    queue::{Priority, QueueId},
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
        Arc::new(Dispatcher { driver, queue: *queue, plan, stop, state_invalid, batch: Mutex::default() })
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
            queues().filter_map(|queue| scheduler.next_due(queue)).chain(stall_checks).min()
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
}

impl Dispatcher {
    /// The fence closes by the clock, and so possibly before any task has noticed that and cancelled `stop`.
    fn has_stopped(&self) -> bool {
        self.stop.is_cancelled() || self.state_invalid.is_cancelled() || !self.driver.term().fence().is_open()
    }

    fn next_run(&self, least: Priority) -> Option<RunGuard> {
        if self.has_stopped() {
            return None;
        }
        let term = self.driver.term();
        let (id, item) =
            term.queues().schedule(|scheduler| scheduler.start(term.env().now(), self.queue, least))?;
        Some(RunGuard::new(self.driver.clone(), id, item))
    }
}

/// A task that performs one run, or a batch of them.
struct RunTask {
    dispatcher: Arc<Dispatcher>,
    is_batching: bool,
}

impl RunTask {
    async fn run(mut self, first: RunGuard) {
        let (dispatcher, mut next) = (self.dispatcher.clone(), Some(first));
        let (env, queues) = (dispatcher.driver.term().env(), dispatcher.driver.term().queues());
        while let Some(guard) = next {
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
