//! Noticing that a task of the runtime has panicked. A replica that has lost one gives up its lock and exits.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
};

use futures::FutureExt;
use tokio_util::sync::CancellationToken;

/// Shared by all the tasks of one process.
#[derive(Clone, Default)]
pub(crate) struct Supervision {
    first_failure: Arc<OnceLock<String>>,
    failed: CancellationToken,
}

impl Supervision {
    /// `task`, with its panic reported here. `name` completes "the task that ...".
    pub(crate) fn guard<F: Future>(&self, name: &'static str, task: F) -> impl Future<Output = ()> + use<F> {
        let supervision = self.clone();
        AssertUnwindSafe(task).catch_unwind().map(move |result| {
            if let Err(panic) = result {
                supervision
                    .fail(format!("the task that {name} panicked: {}", message_of(&*panic).escape_debug()));
            }
        })
    }

    pub(crate) fn fail(&self, problem: String) {
        let _ = self.first_failure.set(problem);
        self.failed.cancel();
    }

    /// Ends when a task has failed, and says how.
    pub(crate) async fn failed(&self) -> String {
        self.failed.cancelled().await;
        self.failure().unwrap_or_default()
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.first_failure.get().cloned()
    }
}

pub(crate) fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
