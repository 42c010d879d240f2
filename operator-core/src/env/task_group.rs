//! A group of supervised tasks that are aborted and joined together.

use tokio::runtime::Handle;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::Env;

pub(crate) struct TaskGroup {
    env: Env,
    runtime: Handle,
    /// What the tasks do, for the error message if one panics.
    job: &'static str,
    tasks: TaskTracker,
    parent: Option<TaskTracker>,
    abort: CancellationToken,
}

impl TaskGroup {
    pub(crate) fn new(env: &Env, runtime: Handle, job: &'static str) -> Self {
        let (tasks, parent, abort) = Default::default();
        Self { env: env.clone(), runtime, job, tasks, parent, abort }
    }

    /// Creates a group that can be aborted separately, and that is also aborted and joined with this group.
    pub(crate) fn child(&self) -> Self {
        let group = Self::new(&self.env, self.runtime.clone(), self.job);
        Self { parent: Some(self.tasks.clone()), abort: self.abort.child_token(), ..group }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // The task is boxed first, because each of the wrappers would otherwise copy the whole future.
        let (task, abort) = (Box::pin(task), self.abort.clone());
        let tokens = (self.tasks.token(), self.parent.as_ref().map(TaskTracker::token));
        let abortable = async move {
            tokio::select! {
                biased;
                () = abort.cancelled() => {}
                () = task => {}
            }
        };
        let supervised = self.env.supervise(self.job, abortable);
        self.env.spawn_on(&self.runtime, async move { (supervised.await, tokens).0 });
    }

    /// Drops every task at its next `.await`.
    pub(crate) fn abort(&self) {
        self.abort.cancel();
    }

    pub(crate) fn abort_on_drop(&self) -> DropGuard {
        self.abort.clone().drop_guard()
    }

    pub(crate) async fn join(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}
