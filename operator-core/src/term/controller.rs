//! The part of a term that belongs to one controller.

use std::{any::Any, collections::BTreeMap, ops::Deref, sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{Term, writes::PendingWrites};
use crate::{cache::StoreId, telemetry::ControllerMeters};

/// A `StateCell` with the type of the controller's state erased.
pub(crate) type AnyState = Arc<dyn Any + Send + Sync>;

/// The last error of a task, and the time from which the task counts as healthy again. The time is `None` if the task
/// is not restarted.
pub(crate) type TaskFailure = (String, Option<Instant>);

pub(crate) struct TermController {
    pub(crate) manager: Arc<str>,
    pub(crate) meters: Arc<ControllerMeters>,
    pub(crate) stores: Vec<StoreId>,
    pub(crate) every_replica: bool,
    pub(crate) uses_members: bool,
    pub(crate) pending_writes: PendingWrites,
    /// Where the result of `#[on_init]` is kept. It is `None` once the term is over.
    pub(crate) state: Mutex<Option<AnyState>>,
    /// The last failure of each task, by the task's name.
    pub(crate) task_failures: Mutex<BTreeMap<&'static str, TaskFailure>>,
}

impl TermController {
    /// Drops the state. The state may hold a context, which holds the term, so this breaks a reference cycle.
    pub(super) fn retire(&self) {
        let _dropped_after_the_lock = self.state.lock().take();
    }
}

/// One controller in one term. Every context of a hook holds one.
#[derive(Clone)]
pub(crate) struct ControllerCx {
    pub(crate) term: Arc<Term>,
    /// The controller's position among those that the term was made with.
    pub(crate) position: usize,
}

impl ControllerCx {
    pub(crate) fn state(&self) -> Option<AnyState> {
        self.state.lock().clone()
    }

    /// The errors of the tasks that have given up, or were restarted only recently.
    pub(crate) fn failing_tasks(&self) -> Vec<String> {
        let (now, failures) = (self.term.env().now(), self.task_failures.lock());
        let current = failures.values().filter(|(_, healthy_at)| healthy_at.is_none_or(|at| now < at));
        current.map(|(problem, _)| problem.clone()).collect()
    }
}

impl Deref for ControllerCx {
    type Target = TermController;

    fn deref(&self) -> &TermController {
        &self.term.controllers[self.position]
    }
}
