//! The options of each kind of hook. An attribute's options become calls of these methods.

use std::{any::Any, marker::PhantomData, panic::AssertUnwindSafe, time::Duration};

use crate::{
    cache::Grouping,
    context::Cx,
    handle::group_key::{GroupKey, GroupKeys, grouping_by},
    types::{Backoff, LONGEST_DELAY, Part, Result, Selection, view::selection_options},
};

/// Long enough for any healthy hook. The limit keeps a hung call from blocking its key forever.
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
    pub(crate) const INIT: Self = Self { timeout: DEFAULT_TIMEOUT, backoff: Backoff::INIT };
    pub(crate) const TASK: Self = Self { timeout: LONGEST_DELAY, backoff: Backoff::INIT };

    /// The default limits of a keyed hook. The backoff is capped at `every`, so that a failing key waits no longer than
    /// a successful one.
    pub(crate) fn of_keys(every: Option<Duration>) -> Self {
        let longest = Backoff::RECONCILE.longest.min(every.unwrap_or(Duration::MAX));
        Self { timeout: DEFAULT_TIMEOUT, backoff: Backoff { longest, ..Backoff::RECONCILE } }
    }
}

/// Those of the [`Limits`] that a hook's options set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LimitOverrides {
    timeout: Option<Duration>,
    backoff: Option<Duration>,
    max_backoff: Option<Duration>,
}

impl LimitOverrides {
    pub(crate) fn over(self, Limits { timeout, backoff }: Limits) -> Limits {
        Limits {
            timeout: self.timeout.unwrap_or(timeout),
            backoff: Backoff::new(
                self.backoff.unwrap_or(backoff.first),
                self.max_backoff.unwrap_or(backoff.longest),
            ),
        }
    }
}

/// When the keys of a queue run.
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
            self.limits.backoff = Some(first);
            self
        }

        #[doc = concat!("The longest delay between retries. The default is ", $longest, ".")]
        pub fn max_backoff(mut self, longest: Duration) -> Self {
            self.limits.max_backoff = Some(longest);
            self
        }
    };
}

macro_rules! limit_options {
    () => {
        limit_options!("that of the kind's reconcile", "that of the kind's reconcile", "that of the kind's reconcile");
    };
    ($timeout:literal, $first:literal, $longest:literal) => {
        #[doc = concat!("How long one run may take, before it is dropped and counts as failed. The default is ", $timeout, ".")]
        pub fn timeout(mut self, timeout: Duration) -> Self {
            self.limits.timeout = Some(timeout.min(LONGEST_DELAY));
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

        /// Runs each key again this long after its last run, even if nothing changes. That holds after a permanent
        /// error too, and while a finalizer is pending.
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

        limit_options!("10 minutes", "5 ms", "1000 s, or `every` if that is shorter");
        selection_options!();
    };
}

/// A method of the controller that says whether an object is its own.
pub(crate) type Predicate<C, K> = fn(&C, &Cx, &K) -> Result<bool>;

/// A [`Predicate`] with its types erased. It is a plain function, and so is safe to use after a panic.
pub(crate) type AnyPredicate = AssertUnwindSafe<Box<dyn Any + Send + Sync>>;

macro_rules! only_if_option {
    () => {
        /// Limits this kind's hooks to the objects for which a method of the controller returns `Ok(true)`. Other
        /// objects get no finalizer and are not reconciled. An object that stops matching is finalized, and loses the
        /// finalizer.
        ///
        /// The method can read caches, and is asked again when what it read changes. Give it on one hook of the kind.
        pub fn only_if<C: 'static>(self, is_ours: fn(&C, &Cx, &K) -> Result<bool>) -> Self
        where
            K: 'static,
        {
            Self { only_if: Some(AssertUnwindSafe(Box::new(is_ours))), ..self }
        }
    };
}

/// The options of `#[on_elected]` or `#[on_init]`.
#[derive(Debug, Default)]
#[must_use]
pub struct InitHook {
    pub(crate) limits: LimitOverrides,
}

impl InitHook {
    limit_options!("10 minutes", "100 ms", "30 s");
}

/// The options of a [`Reconcile<K>`](crate::Reconcile).
#[must_use]
pub struct ReconcileHook<K> {
    pub(crate) limits: LimitOverrides,
    pub(crate) schedule: Schedule,
    pub(crate) selection: Selection,
    pub(crate) error_condition: Option<String>,
    pub(crate) ready_condition: Option<String>,
    pub(crate) is_pausable: bool,
    pub(crate) only_if: Option<AnyPredicate>,
    pub(crate) prunes_deselected: bool,
    marker: PhantomData<fn() -> K>,
}

impl<K> Default for ReconcileHook<K> {
    fn default() -> Self {
        Self {
            limits: LimitOverrides::default(),
            schedule: Schedule::default(),
            selection: Selection::default(),
            error_condition: None,
            ready_condition: None,
            is_pausable: false,
            only_if: None,
            prunes_deselected: false,
            marker: PhantomData,
        }
    }
}

impl<K> ReconcileHook<K> {
    /// While this hook or a finalizer of its kind fails or waits, the object's condition of that type is `False`, with
    /// the error as its message and [its reason](crate::Error::with_reason). The kind's status must have
    /// [`Conditions`](crate::Conditions).
    pub fn error_condition(self, type_: impl Into<String>) -> Self {
        Self { error_condition: Some(type_.into()), ..self }
    }

    /// As [`error_condition`](Self::error_condition), and the condition is also `True` after each run that succeeds. So
    /// the hook needs no `StatusWriter` to say that its object is ready, or which child it waits for.
    ///
    /// With the type `Ready` on one of the operator's own kinds, the operator also keeps what Flux reads: the condition
    /// `Stalled` after an error that is not retried, and `status.observedGeneration` if the status has that field.
    pub fn ready_condition(self, type_: impl Into<String>) -> Self {
        Self { ready_condition: Some(type_.into()), ..self }
    }

    /// While an object has the annotation `operator-core/paused: "true"`, this hook and the finalizers of its kind do
    /// not run for it. Its children and its conditions stay as they are, and a deletion that needs a finalizer waits.
    pub fn pausable(self) -> Self {
        Self { is_pausable: true, ..self }
    }

    /// Deletes the children that this controller has applied for an object, when the object stops matching `labels`,
    /// `fields` or [`only_if`](Self::only_if). Children that hold data are deleted too. By default the children stay,
    /// and are reported.
    pub fn prune_deselected(self) -> Self {
        Self { prunes_deselected: true, ..self }
    }

    only_if_option!();
    schedule_options!();
}

/// The options of a [`ReconcileAll<K, G, ID>`](crate::ReconcileAll). The default is one group of
/// everything.
#[must_use]
pub struct GroupHook<K, G = (), const ID: usize = 0> {
    pub(crate) limits: LimitOverrides,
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

    /// How long a group must go without a change before it runs. The default is 100 ms.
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
            limits: LimitOverrides::default(),
            schedule: Schedule::default(),
            selection: Selection::default(),
            grouping,
            marker: PhantomData,
        }
    }
}

/// The options of a [`Finalize<K, ID>`](crate::Finalize).
#[must_use]
pub struct FinalizeHook<K, const ID: usize = 0> {
    pub(crate) finalizer: String,
    pub(crate) only_if: Option<AnyPredicate>,
    pub(crate) limits: LimitOverrides,
    marker: PhantomData<fn() -> K>,
}

impl<K, const ID: usize> FinalizeHook<K, ID> {
    /// `finalizer` is a name such as `example.com/cleanup`.
    pub fn new(finalizer: impl Into<String>) -> Self {
        Self {
            finalizer: finalizer.into(),
            only_if: None,
            limits: LimitOverrides::default(),
            marker: PhantomData,
        }
    }

    only_if_option!();
    limit_options!();
}

/// The options of an [`OnGone<K>`](crate::OnGone).
#[must_use]
pub struct GoneHook<K> {
    pub(crate) limits: LimitOverrides,
    marker: PhantomData<fn() -> K>,
}

impl<K> Default for GoneHook<K> {
    fn default() -> Self {
        Self { limits: LimitOverrides::default(), marker: PhantomData }
    }
}

impl<K> GoneHook<K> {
    limit_options!();
}

/// The options of a [`WhileLeading<ID>`](crate::WhileLeading) or a
/// [`WhileRunning<ID>`](crate::WhileRunning).
#[must_use]
pub struct TaskHook<const ID: usize = 0> {
    pub(crate) name: &'static str,
    pub(crate) limits: LimitOverrides,
}

impl<const ID: usize> TaskHook<ID> {
    /// `name` is what the logs call the task.
    pub fn new(name: &'static str) -> Self {
        Self { name, limits: LimitOverrides::default() }
    }

    backoff_options!("100 ms", "30 s");
}
