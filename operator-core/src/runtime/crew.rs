//! A set of tasks that can be aborted and joined together.

use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::supervision::Supervision;

#[derive(Clone)]
pub(super) struct Crew {
    runtime: Handle,
    tasks: TaskTracker,
    abort: CancellationToken,
    supervision: Supervision,
}

impl Crew {
    pub(super) fn on(runtime: Handle, supervision: Supervision) -> Self {
        Self { runtime, tasks: TaskTracker::new(), abort: CancellationToken::new(), supervision }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let abort = self.abort.clone();
        let abortable = async move {
            tokio::select! {
                biased;
                () = abort.cancelled() => {}
                () = task => {}
            }
        };
        self.tasks.spawn_on(self.supervision.guard("runs the controllers", abortable), &self.runtime);
    }

    /// Drops every task at its next `.await`.
    pub(super) fn abort(&self) {
        self.abort.cancel();
    }

    /// Aborts the crew when it is dropped, so that no task outlives a supervisor that is dropped.
    pub(super) fn abort_on_drop(&self) -> tokio_util::sync::DropGuard {
        self.abort.clone().drop_guard()
    }

    /// A crew that is aborted and joined with this one, and can also be by itself.
    pub(super) fn subcrew(&self) -> Subcrew {
        Subcrew {
            parent: self.clone(),
            own: Self {
                abort: self.abort.child_token(),
                ..Self::on(self.runtime.clone(), self.supervision.clone())
            },
        }
    }

    pub(super) async fn join(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}

pub(super) struct Subcrew {
    parent: Crew,
    own: Crew,
}

impl Subcrew {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Each wrapper would copy all of it.
        self.own.spawn(self.parent.tasks.track_future(Box::pin(task)));
    }

    /// Joins the tasks, and aborts those that have not ended when `patience` does.
    pub(super) async fn wind_down(&self, patience: impl Future<Output = ()>) {
        tokio::select! {
            () = self.own.join() => return,
            () = patience => self.own.abort(),
        }
        self.own.join().await;
    }
}
