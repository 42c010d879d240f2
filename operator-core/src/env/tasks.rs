//! Spawns tasks, and supervises the tasks that the runtime cannot work without.
//!
//! When a supervised task panics, the replica gives up its lock and exits.

use std::{any::Any, panic::AssertUnwindSafe};

use futures::FutureExt;
use tokio::{runtime::Handle, task::JoinHandle};
use tokio_util::task::AbortOnDropHandle;

use super::Env;

impl Env {
    /// Spawns an unsupervised task on the current runtime. The caller decides whether to handle the task's panic.
    pub(crate) fn spawn<F: Future<Output: Send> + Send + 'static>(&self, task: F) -> JoinHandle<F::Output> {
        self.spawn_on(&Handle::current(), task)
    }

    pub(crate) fn spawn_on<F>(&self, runtime: &Handle, task: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        #[cfg(feature = "simulation")]
        if let Some(machine) = self.machine() {
            return super::machine::spawn_on_machine(machine, runtime, task);
        }
        runtime.spawn(task)
    }

    pub(crate) fn spawn_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        tokio::task::spawn_blocking(work)
    }

    /// Spawns a [supervised](Self::supervise) task, which is aborted when the result is dropped.
    pub(crate) fn spawn_supervised(
        &self,
        job: &'static str,
        task: impl Future + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(self.spawn(self.supervise(job, task)))
    }

    /// Wraps `task` so that its panic fails the replica. `job` completes the sentence "the task that ...".
    pub(super) fn supervise<F: Future>(
        &self,
        job: &'static str,
        task: F,
    ) -> impl Future<Output = ()> + use<F> {
        let env = self.clone();
        AssertUnwindSafe(task).catch_unwind().map(move |result| {
            if let Err(panic) = result {
                env.fail(format!("the task that {job} panicked: {}", message_of(&*panic).escape_debug()));
            }
        })
    }

    /// Makes the replica stop writing, release its lock and exit with this error.
    pub(crate) fn fail(&self, problem: String) {
        let _ = self.0.failure.set(problem);
        self.0.has_failed.cancel();
    }

    pub(crate) async fn failed(&self) {
        self.0.has_failed.cancelled().await;
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.0.failure.get().cloned()
    }
}

pub(crate) fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
