//! One replica of the operator in a harness, from its start to its crash, on a runtime whose clock is paused.
//!
//! The runtime runs only inside [`Life::drive`]. Whenever every task is waiting, tokio moves a paused clock to the next
//! timer. The harness therefore lets time pass by waiting for a timer, and uses [`Life::quiet`] to run the operator
//! without moving the clock.

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use futures::FutureExt;
use operator_core::{
    Operator, RunError,
    inspection::{self, Description, Inspector, Machine, Status, WatchStatus},
};
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::Notify,
    task::JoinHandle,
    time::Instant,
};

use super::{history::History, machine::PlainMachine};
use crate::{
    checks,
    error::{Context, Error, Result},
    logs,
    model::{Model, request::User},
    proxy::{Traffic, relay::Relay},
};

/// How much of the harness's time one step may spend on debounces and on hooks that sleep.
const LONGEST_STEP: Duration = Duration::from_hours(1);

/// `settle` fails once a key has been retried this many times and still fails.
const MOST_RETRIES: u32 = 10;

/// The parts of a harness that survive a crash of the operator.
#[derive(Clone)]
pub(super) struct World {
    pub(super) model: Arc<Model>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) history: Arc<History>,
    pub(super) tokens: Arc<AtomicU64>,
}

pub(super) struct Life {
    pub(super) inspector: Inspector,
    history: Arc<History>,
    pub(super) machine: Arc<PlainMachine>,
    model: Arc<Model>,
    task: Mutex<JoinHandle<Result<(), RunError>>>,
    /// Notified whenever the runtime parks, which means that every task is waiting.
    parked: Arc<Notify>,
    logs: tracing::Dispatch,
    /// This is `None` only during `drop`.
    runtime: Option<Runtime>,
}

impl Life {
    /// Starts the operator. Its clock starts at the model's current time.
    pub(super) fn begin(mut operator: Operator, description: &Description, world: &World) -> Result<Self> {
        let parked = Arc::new(Notify::new());
        let on_park = parked.clone();
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .on_thread_park(move || on_park.notify_waiters())
            .build()
            .cannot("start a runtime")?;
        let inspector = Inspector::new(&mut operator, world.history.clone());
        let (World { model, traffic, tokens, .. }, description) = (world.clone(), description.clone());
        let entered = runtime.enter();
        let machine = Arc::new(PlainMachine {
            started: (Instant::now(), model.now()),
            may_lead: Default::default(),
            tokens,
        });
        let webhooks = inspector.clone();
        model.add_webhooks(
            &description,
            Arc::new(move |path, body| {
                webhooks
                    .review(&path, body)
                    .unwrap_or_else(|| Box::pin(async { Err("the operator has not started".into()) }))
            }),
        );
        let (clock, user) = (machine.clone(), Arc::new(User::operator(&description, 1, true)));
        let server = tower::service_fn(move |request| {
            let (model, user) = (model.clone(), user.clone());
            model.set_time(clock.wall_time());
            async move { (model.clone().serve(user, request).await, model.collect_garbage().await).0 }
        });
        let namespace = &description.namespace;
        let relay =
            Arc::new(Relay::new(traffic, kube::Client::new(server, namespace), Some((1, &description))));
        let client =
            kube::Client::new(tower::service_fn(move |request| relay.clone().pass(request)), namespace);
        let (operator, identity) = (
            operator.leader_elect(false).shards(1).kube_api_qps(0.0),
            ("harness".into(), world.model.store().version()),
        );
        let task = runtime.spawn(inspection::run_in_memory(
            operator,
            client,
            machine.clone(),
            identity,
            std::future::pending(),
        ));
        drop(entered);
        let logs = logs::to(tracing_subscriber::fmt::TestWriter::with_stderr());
        Ok(Self {
            inspector,
            history: world.history.clone(),
            machine,
            model: world.model.clone(),
            task: task.into(),
            parked,
            logs,
            runtime: Some(runtime),
        })
    }

    /// Runs `step` together with the operator. The runtime is driven on a new thread, so that an async test can call
    /// this too.
    pub(super) fn drive<T: Send>(&self, step: impl Future<Output = Result<T>> + Send) -> Result<T> {
        let runtime = self.runtime.as_ref().ok_or(Error("the operator has ended".into()))?;
        let step = async { (step.await, self.model.set_time(self.machine.wall_time())).0 };
        let run = || tracing::dispatcher::with_default(&self.logs, || runtime.block_on(step));
        std::thread::scope(|scope| scope.spawn(run).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Runs the operator until every task is waiting, without moving the clock.
    pub(super) async fn quiet(&self) -> Result<Status> {
        self.unless_looping(self.parked.notified()).await?;
        self.model.check_modelled()?;
        let mut task = self.task.lock();
        if task.is_finished() {
            // A `JoinHandle` gives its result only once, so replace it with the handle of a task that never ends.
            let ended = std::mem::replace(&mut *task, tokio::spawn(std::future::pending())).now_or_never();
            let error = ended
                .and_then(|ended| ended.ok()?.err())
                .map_or("it panicked".into(), |error| error.to_string());
            return Err(Error(format!("the operator has stopped: {error}")));
        }
        Ok(self.inspector.status(&[]))
    }

    /// Lets time pass until every task is waiting and `is_done` returns true.
    pub(super) async fn run_until(&self, mut is_done: impl FnMut(&Status) -> Result<bool>) -> Result<Status> {
        let began = Instant::now();
        loop {
            let status = self.quiet().await?;
            if is_done(&status)? {
                return Ok(status);
            } else if began.elapsed() > LONGEST_STEP {
                return Err(Error(
                    "after an hour of the harness's time, a hook is still running or a watch is still behind"
                        .into(),
                ));
            }
            let _ = tokio::time::timeout(Duration::from_secs(1), self.history.bell.notified()).await;
        }
    }

    /// Runs the operator until its caches match the model, and it has nothing to do but wait for a timer.
    pub(super) async fn come_to_rest(&self) -> Result {
        let (mut retries, mut init_failures_before) = (0, None);
        let is_at_rest = |status: &Status| {
            let before = *init_failures_before.get_or_insert(status.init_failures);
            checks::init_recovers(status.init_failures.saturating_sub(before))?;
            let is_current = |watch: &WatchStatus| {
                watch.contents.is_none() || watch.contents == self.model.digest(&watch.path)
            };
            if !status.is_idle || !status.watches.iter().all(is_current) {
                return Ok(false);
            } else if retries.min(status.key_failures) >= MOST_RETRIES {
                return Err(checks::keeps_failing(status.key_failures));
            }
            retries += 1;
            self.inspector.hurry();
            Ok(status.key_failures == 0)
        };
        self.run_until(is_at_rest).await.map(drop)
    }

    /// Awaits `wait`, but fails as soon as the operator loops. A looping operator may never leave the runtime idle, in
    /// which case `wait` would never end.
    pub(super) async fn unless_looping(&self, wait: impl Future<Output = ()>) -> Result {
        let mut wait = pin!(wait);
        loop {
            tokio::select! {
                biased;
                () = &mut wait => return self.history.check_no_loop(),
                () = self.history.bell.notified() => self.history.check_no_loop()?,
            }
        }
    }
}

/// Shuts the runtime down in the background, because tokio panics if a runtime is dropped inside another runtime.
impl Drop for Life {
    fn drop(&mut self) {
        if let Some(a) = self.runtime.take() {
            Runtime::shutdown_background(a)
        }
    }
}
