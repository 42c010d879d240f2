//! The options of each kind of hook. An attribute's options become calls of these methods.

use std::{marker::PhantomData, time::Duration};

use crate::{
    cache::entry::Grouping,
    handle::group_key::{GroupKey, GroupKeys, everything, grouping_by},
    vocabulary::{
        backoff::{Backoff, LONGEST_DELAY},
        part::Part,
        view::{Selection, selection_options},
    },
};

/// Long enough for any sound hook, so that a hung call does not hold its key for good.
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
pub(crate) const DEFAULT_CONCURRENCY: usize = 16;
pub(crate) const DEFAULT_DEBOUNCE: Duration = Duration::from_millis(100);

/// How long a hook may take, and how soon it is tried again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) timeout: Duration,
    pub(crate) backoff: Backoff,
}

impl Limits {
    pub(crate) const RECONCILE: Self = Self { timeout: DEFAULT_TIMEOUT, backoff: Backoff::RECONCILE };
    pub(crate) const INIT: Self = Self { timeout: DEFAULT_TIMEOUT, backoff: Backoff::INIT };
    const TASK: Self = Self { timeout: LONGEST_DELAY, backoff: Backoff::INIT };
}

/// When the keys of a lane run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    pub(crate) concurrency: Option<usize>,
    pub(crate) every: Option<Duration>,
    pub(crate) parts: Option<Vec<Part>>,
    pub(crate) debounce: Option<Duration>,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) gates_readiness: bool,
}

macro_rules! backoff_options {
    ($first:literal, $longest:literal) => {
        #[doc = concat!("The delay before the first retry, which then doubles. The default is ", $first, ".")]
        pub fn backoff(mut self, first: Duration) -> Self {
            self.limits.backoff.first = first;
            self
        }

        #[doc = concat!("The longest delay between retries. The default is ", $longest, ".")]
        pub fn max_backoff(mut self, longest: Duration) -> Self {
            self.limits.backoff.longest = longest;
            self
        }
    };
}

macro_rules! limit_options {
    ($first:literal, $longest:literal) => {
        /// How long one run may take, before it is dropped and counts as failed. The default is 10 minutes.
        pub fn timeout(mut self, timeout: Duration) -> Self {
            self.limits.timeout = timeout.min(LONGEST_DELAY);
            self
        }

        backoff_options!($first, $longest);
    };
}

macro_rules! schedule_options {
    () => {
        /// How many keys may run at once. The default is 16, or 1 for a hook with exclusive access.
        pub fn concurrency(mut self, most: usize) -> Self {
            self.schedule.concurrency = Some(most);
            self
        }

        /// Runs each key again this long after its last success, even if nothing changes.
        pub fn every(mut self, period: Duration) -> Self {
            self.schedule.every = Some(period);
            self
        }

        /// The parts of the hook's own objects whose change runs it. By default every change does.
        pub fn changes(mut self, parts: impl IntoIterator<Item = Part>) -> Self {
            self.schedule.parts = Some(parts.into_iter().collect());
            self
        }

        /// Makes `/readyz` fail until each key that was there at init has succeeded once. A standby, on which
        /// the hook does not run, is ready all the same.
        pub fn gates_readiness(mut self) -> Self {
            self.schedule.gates_readiness = true;
            self
        }

        limit_options!("5 ms", "1000 s");
        selection_options!();
    };
}

/// The options of `#[on_elected]` or `#[on_init]`.
#[derive(Debug)]
#[must_use]
pub struct InitHook {
    pub(crate) limits: Limits,
}

impl Default for InitHook {
    fn default() -> Self {
        Self { limits: Limits::INIT }
    }
}

impl InitHook {
    limit_options!("100 ms", "30 s");
}

/// The options of a [`Reconcile<K>`](crate::Reconcile).
#[must_use]
pub struct ReconcileHook<K> {
    pub(crate) limits: Limits,
    pub(crate) schedule: Schedule,
    pub(crate) selection: Selection,
    pub(crate) error_condition: Option<String>,
    marker: PhantomData<fn() -> K>,
}

impl<K> Default for ReconcileHook<K> {
    fn default() -> Self {
        let (schedule, selection, error_condition) = Default::default();
        Self { limits: Limits::RECONCILE, schedule, selection, error_condition, marker: PhantomData }
    }
}

impl<K> ReconcileHook<K> {
    /// While this hook or a finalizer of its kind fails, the object's condition of that type is `False`,
    /// with the error as its message. The kind's status must have [`Conditions`](crate::Conditions).
    pub fn error_condition(self, type_: impl Into<String>) -> Self {
        Self { error_condition: Some(type_.into()), ..self }
    }

    schedule_options!();
}

/// The options of a [`ReconcileAll<K, G, ID>`](crate::ReconcileAll). The default is one group of
/// everything.
#[must_use]
pub struct GroupHook<K, G = (), const ID: usize = 0> {
    pub(crate) limits: Limits,
    pub(crate) schedule: Schedule,
    pub(crate) selection: Selection,
    /// `None` for one group of everything.
    pub(crate) grouping: Option<Grouping>,
    marker: PhantomData<fn() -> (K, G)>,
}

impl<K, const ID: usize> Default for GroupHook<K, (), ID> {
    fn default() -> Self {
        Self::new(None)
    }
}

impl<K, G, const ID: usize> GroupHook<K, G, ID> {
    /// Puts each object in the groups that `group_by` names, which must follow from the object alone.
    pub fn by<Keys: GroupKeys<G>>(group_by: impl Fn(&K) -> Keys + Send + Sync + 'static) -> Self
    where
        K: 'static,
        G: GroupKey,
    {
        Self::new(Some(grouping_by(group_by)))
    }

    /// How long a group must be left alone before it runs. The default is 100 ms.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.schedule.debounce = Some(quiet.min(LONGEST_DELAY));
        self
    }

    /// How long after its first change a group runs at the latest. The default is ten debounces.
    pub fn max_wait(mut self, longest: Duration) -> Self {
        self.schedule.max_wait = Some(longest.min(LONGEST_DELAY));
        self
    }

    schedule_options!();

    fn new(grouping: Option<Grouping>) -> Self {
        Self {
            limits: Limits::RECONCILE,
            schedule: Schedule::default(),
            selection: Selection::default(),
            grouping,
            marker: PhantomData,
        }
    }

    pub(crate) fn take_grouping(&mut self) -> Grouping {
        self.grouping.take().unwrap_or_else(|| Box::new(|_| vec![everything()]))
    }
}

/// The options of a [`Finalize<K, ID>`](crate::Finalize).
#[must_use]
pub struct FinalizeHook<K, const ID: usize = 0> {
    pub(crate) finalizer: String,
    pub(crate) limits: Limits,
    marker: PhantomData<fn() -> K>,
}

impl<K, const ID: usize> FinalizeHook<K, ID> {
    /// `finalizer` is a name such as `example.com/cleanup`.
    pub fn new(finalizer: impl Into<String>) -> Self {
        Self { finalizer: finalizer.into(), limits: Limits::RECONCILE, marker: PhantomData }
    }

    limit_options!("5 ms", "1000 s");
}

/// The options of an [`OnGone<K>`](crate::OnGone).
#[must_use]
pub struct GoneHook<K> {
    pub(crate) limits: Limits,
    marker: PhantomData<fn() -> K>,
}

impl<K> Default for GoneHook<K> {
    fn default() -> Self {
        Self { limits: Limits::RECONCILE, marker: PhantomData }
    }
}

impl<K> GoneHook<K> {
    limit_options!("5 ms", "1000 s");
}

/// The options of a [`WhileLeading<ID>`](crate::WhileLeading) or a
/// [`WhileRunning<ID>`](crate::WhileRunning).
#[must_use]
pub struct TaskHook<const ID: usize = 0> {
    pub(crate) name: &'static str,
    pub(crate) limits: Limits,
}

impl<const ID: usize> TaskHook<ID> {
    /// `name` is what the logs call the task.
    pub fn new(name: &'static str) -> Self {
        Self { name, limits: Limits::TASK }
    }

    backoff_options!("100 ms", "30 s");
}
