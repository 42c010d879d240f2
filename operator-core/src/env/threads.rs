//! Starting threads and tokio runtimes. Work that no hook may delay gets a thread with a runtime of its own.

use std::{cell::Cell, io, ops::Deref, thread::JoinHandle, time::Duration};

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use tracing::instrument::WithSubscriber;

use super::Env;

/// How long a thread lets input accumulate after [`Env::batch_input`].
const BATCH_PAUSE: Duration = Duration::from_millis(3);

thread_local! {
    static BATCHES_INPUT: Cell<bool> = const { Cell::new(false) };
}

/// A tokio runtime that does not wait for blocked tasks when it is dropped, since user code may block for ever.
pub(crate) struct Runtime(Option<tokio::runtime::Runtime>, Handle);

impl Runtime {
    pub(crate) fn single_threaded(name: &str) -> Result<Self, String> {
        let mut builder = Builder::new_current_thread();
        builder.on_thread_park(|| {
            if BATCHES_INPUT.take() {
                std::thread::sleep(BATCH_PAUSE);
            }
        });
        Self::build(builder, name)
    }

    pub(crate) fn multi_threaded(name: &str) -> Result<Self, String> {
        Self::build(Builder::new_multi_thread(), name)
    }

    fn build(mut builder: Builder, name: &str) -> Result<Self, String> {
        let runtime =
            builder.thread_name(name).enable_all().build().map_err(|error| cannot_start(name, &error))?;
        let handle = runtime.handle().clone();
        Ok(Self(Some(runtime), handle))
    }

    pub(crate) fn block_on<F: Future>(&self, work: F) -> F::Output {
        match &self.0 {
            Some(runtime) => runtime.block_on(work),
            None => self.1.block_on(work),
        }
    }
}

impl Deref for Runtime {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.1
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

/// A thread from [`Env::spawn_thread`]. Dropping it stops its task and joins it.
pub(crate) struct Thread(Option<(CancellationToken, Option<JoinHandle<()>>)>);

impl Thread {
    /// Lets the thread run until its task ends.
    pub(crate) fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            stop.cancel();
            let _ = thread.map(JoinHandle::join);
        }
    }
}

impl Env {
    /// Says whether much more input is about to arrive. If so, then the next time that this thread has nothing to do, it
    /// pauses before it looks at its sockets. A timer would not do, because each packet would still wake the thread.
    ///
    /// Only a [single-threaded](Runtime::single_threaded) runtime of our own pauses.
    pub(crate) fn batch_input(&self, is_more_expected: bool) {
        BATCHES_INPUT.set(is_more_expected);
    }

    /// Runs one supervised task on a new thread. A simulated machine has no threads, and runs it as an ordinary task.
    ///
    /// `make_task` runs on the calling thread but inside the new runtime. So the clients and sockets that it creates
    /// belong to the new runtime, and its error reaches the caller.
    pub(crate) fn spawn_thread<F: Future + Send + 'static>(
        &self,
        name: &str,
        job: &'static str,
        make_task: impl FnOnce() -> Result<F, String>,
    ) -> Result<Thread, String> {
        let stop = CancellationToken::new();
        #[cfg(feature = "simulation")]
        if self.machine().is_some() {
            self.spawn(stop.clone().run_until_cancelled_owned(self.supervise(job, make_task()?)));
            return Ok(Thread(Some((stop, None))));
        }
        let runtime = Runtime::single_threaded(name)?;
        let entered = runtime.enter();
        let task = stop
            .clone()
            .run_until_cancelled_owned(self.supervise(job, make_task()?))
            .with_current_subscriber();
        drop(entered);
        Ok(Thread(Some((stop, Some(spawn_plain(name, move || _ = runtime.block_on(task))?)))))
    }
}

/// Starts a thread with no runtime.
pub(crate) fn spawn_plain(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, String> {
    std::thread::Builder::new().name(name.into()).spawn(work).map_err(|error| cannot_start(name, &error))
}

/// Runs `work` to completion on a separate thread, because the caller may already be inside a tokio runtime.
pub(crate) fn block_on<T: Send, F: Future<Output = Result<T, String>>>(
    work: impl FnOnce() -> F + Send,
) -> Result<T, String> {
    let run = || Runtime::single_threaded("command")?.block_on(work());
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn cannot_start(name: &str, error: &io::Error) -> String {
    format!("cannot start the thread `{name}`: {error}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_to_batch_input_lasts_for_one_pause() {
        Runtime::single_threaded("test").unwrap().block_on(async {
            Env::system().batch_input(true);
            tokio::task::yield_now().await;
            assert!(BATCHES_INPUT.get(), "the thread has paused though it had work");
            let paused = async {
                while BATCHES_INPUT.get() {
                    tokio::time::sleep(BATCH_PAUSE).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(10), paused).await.expect("the thread never pauses");
        });
    }
}
