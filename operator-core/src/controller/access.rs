//! How hooks hold a controller's state.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::sync::{OwnedRwLockMappedWriteGuard, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

/// How a hook holds the state `S`: not at all with `()`, [`Shared`] or [`Exclusive`].
#[diagnostic::on_unimplemented(
    message = "this hook's state is not the controller's state, which is `{S}`",
    label = "expected `{S}`",
    note = "the state is what `#[on_init]` returns, or `()` if there is none. Take `&{S}` or `&mut {S}`, or leave the parameter out"
)]
pub trait Access<S>: Sized + Send + 'static {
    #[doc(hidden)]
    const HOLD: Hold;

    /// `None` if the controller has no consistent state.
    #[doc(hidden)]
    fn acquire(cell: &StateCell<S>) -> impl Future<Output = Option<Self>> + Send;
}

/// An [`Access`] that a long task can keep, because it lets other hooks run.
#[diagnostic::on_unimplemented(
    message = "this task's state is not the controller's state, which is `{S}`",
    label = "expected `{S}`",
    note = "the state is what `#[on_init]` returns, or `()` if there is none. Take `&{S}`, or leave the parameter out"
)]
pub trait ReadOnly<S>: Access<S> {}

/// Other crates cannot name this, and so cannot implement [`Access`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    None,
    Shared,
    Exclusive,
}

/// The state, for a hook that runs side by side with others. The macros make it from `&S`.
pub struct Shared<S>(OwnedRwLockReadGuard<Option<S>, S>);

/// The state, for a hook that runs alone. The macros make it from `&mut S`.
pub struct Exclusive<S>(OwnedRwLockMappedWriteGuard<Option<S>, S>);

#[diagnostic::do_not_recommend]
impl<S: Send + Sync> Access<S> for () {
    const HOLD: Hold = Hold::None;

    async fn acquire(_: &StateCell<S>) -> Option<Self> {
        Some(())
    }
}

#[diagnostic::do_not_recommend]
impl<S: Send + Sync + 'static> Access<S> for Shared<S> {
    const HOLD: Hold = Hold::Shared;

    async fn acquire(cell: &StateCell<S>) -> Option<Self> {
        let guard = OwnedRwLockReadGuard::try_map(cell.state.clone().read_owned().await, Option::as_ref);
        guard.ok().filter(|_| cell.is_consistent()).map(Self)
    }
}

#[diagnostic::do_not_recommend]
impl<S: Send + Sync + 'static> Access<S> for Exclusive<S> {
    const HOLD: Hold = Hold::Exclusive;

    async fn acquire(cell: &StateCell<S>) -> Option<Self> {
        let guard = OwnedRwLockWriteGuard::try_map(cell.state.clone().write_owned().await, Option::as_mut);
        guard.ok().filter(|_| cell.is_consistent()).map(Self)
    }
}

#[diagnostic::do_not_recommend]
impl<S: Send + Sync> ReadOnly<S> for () {}

#[diagnostic::do_not_recommend]
impl<S: Send + Sync + 'static> ReadOnly<S> for Shared<S> {}

impl<S> Deref for Shared<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S> Deref for Exclusive<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S> DerefMut for Exclusive<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.0
    }
}

impl<S: fmt::Debug> fmt::Debug for Shared<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        S::fmt(self, f)
    }
}

impl<S: fmt::Debug> fmt::Debug for Exclusive<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        S::fmt(self, f)
    }
}

/// Where a controller's state lives between init and the end of the term.
pub struct StateCell<S> {
    state: Arc<RwLock<Option<S>>>,
    /// False from the moment that a hook with exclusive access starts until it returns. If the hook never returns, the
    /// state may be half changed, and no hook gets that state again.
    consistent: AtomicBool,
}

impl<S> StateCell<S> {
    pub(crate) fn empty() -> Self {
        Self { state: Arc::default(), consistent: AtomicBool::new(true) }
    }

    pub(crate) async fn replace(&self, state: Option<S>) -> Option<S> {
        let mut slot = self.state.write().await;
        self.set_consistent(true);
        std::mem::replace(&mut slot, state)
    }

    /// Only the holder of exclusive access may call this. The state's lock orders the store with every read, so
    /// `Relaxed` suffices.
    pub(crate) fn set_consistent(&self, consistent: bool) {
        self.consistent.store(consistent, Ordering::Relaxed);
    }

    fn is_consistent(&self) -> bool {
        self.consistent.load(Ordering::Relaxed)
    }
}
