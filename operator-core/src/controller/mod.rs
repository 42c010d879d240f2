//! The traits that make a struct a controller. The macros only implement these.
//!
//! [`registry`] collects a controller's hooks with their [`options`], and builds the type-erased [`spec`] for the
//! runtime. `admission` registers webhooks. [`access`] is how hooks hold the state, and [`group`] and [`gone`] are hook
//! arguments. The `Controller` and `Kind` bounds are required once, where a controller or a hook is registered. As
//! bounds on the traits here, they would turn one mistake into several compiler errors.

pub(crate) mod access;
#[cfg(feature = "webhooks")]
pub(crate) mod admission;
pub(crate) mod gone;
pub(crate) mod group;
pub(crate) mod options;
pub(crate) mod registry;
pub(crate) mod spec;

use self::{
    access::{Access, ReadOnly},
    gone::Gone,
    group::Group,
    registry::Registry,
};
use crate::{
    context::{Cx, LiveCx},
    declare::Fields,
    handle::group_key::GroupKey,
    types::{Error, Result, Seal},
};

pub(crate) use self::{
    access::Hold,
    group::GroupMembers,
    options::Limits,
    spec::{
        ControllerSpec, Hook, ObjectHooks, PreparedCall, QueueHooks, QueuePlan, ShownCondition, TaskPlan,
    },
};
#[cfg(feature = "webhooks")]
use crate::context::admission::AdmissionCx;

/// A struct of handles. `#[derive(Controller)]` implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a controller",
    note = "put `#[derive(Controller)]` on the struct"
)]
pub trait Controller: Sized + Send + Sync + 'static {
    /// The controller's name in logs, and in its field manager `<operator>/<controller>`. The cluster
    /// remembers it, so it should not change.
    const NAME: &'static str;

    /// Whether it runs on every replica, and not only on the leader.
    const EVERY_REPLICA: bool = false;

    /// Whether `--shards` may divide its keys among the replicas. [`Hooks::on_elected`] is then never called.
    const SHARDED: bool = false;

    /// Whether it runs in each member cluster, with a state for each, and not in the operator's own cluster.
    const EACH_MEMBER: bool = false;

    /// Whether `plan` may run its hooks, because they change nothing except through their handles and
    /// [`LiveCx::outside`].
    const PLANNABLE: bool = false;

    /// The version of the crate that defines it, which is the default for
    /// [`Operator::version`](crate::Operator::version).
    const VERSION: Option<&'static str> = None;

    /// Whether its state spans namespaces, so that it must see them all.
    const SPANS_NAMESPACES: bool = false;

    /// Whether deployments that watch different namespaces may each run its hooks for the same cluster-scoped objects.
    const SHARES_CLUSTER_OBJECTS: bool = false;

    /// Controllers that share this name run only one hook at a time between them. Tasks are exempt.
    const SERIAL_GROUP: Option<&'static str> = None;

    /// Makes the struct, asking `fields` for each handle.
    fn declare(fields: &mut Fields<'_>) -> Self;
}

/// A controller's init hooks, and the registration of its other hooks. `#[hooks]` implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no hooks",
    note = "put `#[hooks]` on the `impl {Self}` block that holds its `#[reconcile]` or other hooks"
)]
pub trait Hooks: Sized + Send + Sync + 'static {
    /// What [`on_init`](Self::on_init) returns. It is dropped when the term ends.
    type State: Send + Sync + 'static;

    /// Names the controller's hooks, and gives their options.
    fn register(hooks: &mut Registry<'_, Self>);

    /// Runs in each term, right after the lock is taken and before the caches are current.
    fn on_elected(&self, _cx: &LiveCx) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs in each term, once the caches are current and before any reconcile.
    fn on_init(&self, cx: &Cx) -> impl Future<Output = Result<Self::State>> + Send;
}

/// The hook that runs for each object of kind `K` that is not being deleted.
pub trait Reconcile<K>: Hooks {
    /// How the hook holds the controller's state.
    type Access: Access<Self::State>;

    /// Brings the world in line with `object`.
    fn reconcile(
        &self,
        cx: &Cx,
        object: &K,
        state: &mut Self::Access,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// The hook that runs for each group of objects of kind `K`. `ID` tells apart several such hooks.
pub trait ReconcileAll<K, G: GroupKey = (), const ID: usize = 0>: Hooks {
    /// How the hook holds the controller's state.
    type Access: Access<Self::State>;

    /// Brings the world in line with the whole of `group`.
    fn reconcile_all(
        &self,
        cx: &Cx,
        group: &Group<K, G>,
        state: &mut Self::Access,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// The hook that runs for each object of kind `K` that is being deleted and has its finalizer. `ID`
/// tells apart several such hooks.
pub trait Finalize<K, const ID: usize = 0>: Hooks {
    /// How the hook holds the controller's state.
    type Access: Access<Self::State>;

    /// Cleans up after `object`, and says whether the finalizer may come off.
    fn finalize(
        &self,
        cx: &Cx,
        object: &K,
        state: &mut Self::Access,
    ) -> impl Future<Output = Result<Cleanup>> + Send;
}

/// What a `#[finalize]` hook has achieved.
///
/// ```
/// use k8s_openapi::api::core::v1::Service;
/// use operator_core::prelude::*;
///
/// # async fn balancer_is_gone(_: &Service) -> std::io::Result<bool> { Ok(true) }
/// #[derive(Controller)]
/// struct Balancers;
///
/// #[hooks]
/// impl Balancers {
///     #[finalize("example.com/balancer")]
///     async fn wait(&self, cx: &Cx, service: &Service) -> Result<Cleanup> {
///         if balancer_is_gone(service).await? {
///             return Ok(Cleanup::Done);
///         }
///         cx.rerun_after(std::time::Duration::from_secs(5));
///         Ok(Cleanup::Pending)
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cleanup {
    /// The finalizer comes off.
    Done,
    /// The finalizer stays. The hook runs again when something that it read changes, or as it asked
    /// with [`Cx::wait_for`] or [`Cx::rerun_after`].
    Pending,
}

/// The hook that runs for each object of kind `K` that vanishes during the term.
pub trait OnGone<K>: Hooks {
    /// How the hook holds the controller's state.
    type Access: Access<Self::State>;

    /// Removes what the controller keeps about `gone`. The object may have vanished just before init read the cache, so
    /// the state may not contain it.
    fn on_gone(
        &self,
        cx: &Cx,
        gone: &Gone<K>,
        state: &mut Self::Access,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// A long task that runs from the end of init to the end of the term. `ID` tells apart several.
pub trait WhileLeading<const ID: usize = 0>: Hooks {
    /// How the task holds the controller's state.
    type Access: ReadOnly<Self::State>;

    /// The task. It is started again after an error, but not after it returns `Ok`.
    fn while_leading(&self, cx: &Cx, state: &mut Self::Access) -> impl Future<Output = Result<()>> + Send;
}

/// A long task that runs on every replica, leader or not. `ID` tells apart several.
pub trait WhileRunning<const ID: usize = 0>: Hooks {
    /// The task. It is started again after an error, but not after it returns `Ok`.
    fn while_running(&self, cx: &Cx) -> impl Future<Output = Result<()>> + Send;
}

/// The webhook that judges each write of a `K`. `ID` tells apart several such hooks.
#[cfg(feature = "webhooks")]
pub trait Validate<K, const ID: usize = 0>: Hooks {
    /// Admits the write, unless the hook calls [`AdmissionCx::deny`] or fails. `old` is the stored object in an update.
    fn validate(
        &self,
        cx: &AdmissionCx,
        object: &K,
        old: Option<&K>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// The webhook that edits each `K` before it is stored. `ID` tells apart several such hooks.
#[cfg(feature = "webhooks")]
pub trait Mutate<K, const ID: usize = 0>: Hooks {
    /// As [`Validate::validate`]. What it changes in `object` is stored.
    fn mutate(
        &self,
        cx: &AdmissionCx,
        object: &mut K,
        old: Option<&K>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// What a method marked as a hook may return: a `Result` whose error converts into [`Error`].
#[diagnostic::on_unimplemented(
    message = "this hook must return `Result<{T}>`, not `{Self}`",
    label = "expected `Result<{T}>`",
    note = "the error can be `operator_core::Error`, `anyhow::Error`, or any `std::error::Error + Send + Sync`"
)]
pub trait HookResult<T> {
    #[doc(hidden)]
    const SEAL: Seal;

    /// Converts the error.
    fn into_hook_result(self) -> Result<T>;
}

#[diagnostic::do_not_recommend]
impl<T, E: Into<Error>> HookResult<T> for Result<T, E> {
    const SEAL: Seal = Seal;

    fn into_hook_result(self) -> Result<T> {
        self.map_err(Into::into)
    }
}
