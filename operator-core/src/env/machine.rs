//! The interface through which a test replaces the machine that a replica runs on.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::future::BoxFuture;
use k8s_openapi::jiff::Timestamp;
use tokio::{
    runtime::Handle,
    task::{AbortHandle, JoinHandle},
};

/// The clocks and the processor of one replica that runs in memory. The replica starts no thread: all its tasks run on
/// the current tokio runtime, whose clock drives its timers.
pub trait Machine: Send + Sync {
    /// The time that goes into timestamps.
    fn wall_time(&self) -> Timestamp;

    /// The time on the clock that the election uses.
    fn boot_time(&self) -> Duration;

    /// Registers a new task. The task makes progress only when the result allows it.
    fn new_task(&self) -> Box<dyn TaskSlot>;

    /// Receives the handle of each task, with which the machine can end the task in a crash.
    fn adopt(&self, task: AbortHandle);

    /// Whether the run that has just ended counts as slow. Work takes no time on a virtual clock, so the machine
    /// decides.
    fn was_slow(&self) -> bool;

    /// Called between the check of the lock and an outside call. Returns true if the machine has frozen there, in which
    /// case the task must yield.
    fn freezes_before_call(&self) -> bool;

    /// Whether an idle replica renews its watches and polls for kinds. A test that moves the clock by months turns this
    /// off.
    fn renews_when_idle(&self) -> bool;

    /// Completes when a term that needs no lock may begin, with the term's fencing token.
    fn term_without_lock(&self) -> BoxFuture<'static, Option<u64>>;
}

/// One task's place in a [`Machine`]'s schedule.
pub trait TaskSlot: Send {
    /// Called when the task has been woken. It is ready when the task may be polled, once.
    fn poll_turn(&mut self, context: &mut Context<'_>) -> Poll<()>;
}

/// Spawns `task` on `runtime`, under the control of `machine`.
pub fn spawn_on_machine<F>(machine: &dyn Machine, runtime: &Handle, task: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let (mut slot, mut task) = (machine.new_task(), Box::pin(task));
    let handle = runtime.spawn(poll_fn(move |context| {
        ready!(slot.poll_turn(context));
        task.as_mut().poll(context)
    }));
    machine.adopt(handle.abort_handle());
    handle
}
