//! A controller with its types erased, which is all that the runtime knows of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::sync::Semaphore;

use super::{
    Cleanup, Hooks,
    access::{Access, Hold, StateCell},
    group::GroupMembers,
    options::{LimitOverrides, Limits},
};
use crate::{
    cache::{Entry, StoreId},
    context::{ChildField, Cx, LiveCx, RemoteFields, SetKinds},
    queue::{Keys, PermanentGroups},
    queue::{QueueSettings, Trigger},
    telemetry::{ControllerMeters, GaugeFamily},
    term::{AnyState, QueueAddress},
    types::Result,
    types::{KindInfo, ObjectKey},
};

#[derive(Clone)]
pub(crate) struct ControllerSpec {
    pub(crate) name: &'static str,
    pub(crate) every_replica: bool,
    pub(crate) sharded: bool,
    pub(crate) plannable: bool,
    /// Whether the controller has an `#[on_init]`, whose work may rest on which namespaces are served.
    pub(crate) has_init: bool,
    pub(crate) spans_namespaces: bool,
    pub(crate) shares_cluster_objects: bool,
    /// The controller's `Owned` fields.
    pub(crate) child_fields: Vec<Arc<ChildField>>,
    /// The kinds that the controller's `OwnedSet` fields state between them.
    pub(crate) set_kinds: SetKinds,
    /// The stores that the controller reads, each with whether the controller requires it.
    pub(crate) stores: BTreeMap<StoreId, bool>,
    /// The stores of which a field can read every object, whichever shard it belongs to.
    pub(crate) read_whole: BTreeSet<StoreId>,
    /// Whether the controller's terms at home connect to the member clusters.
    pub(crate) uses_members: bool,
    pub(crate) remote: RemoteFields,
    /// For a controller with `each_member`, the spec that runs in the members. At home it has no hooks.
    pub(crate) in_each_member: Option<Arc<Self>>,
    /// Held during each run, if the controller is in a serial group.
    pub(crate) serial_lock: Option<Arc<tokio::sync::Mutex<()>>>,
    pub(crate) lifecycle: Arc<dyn Lifecycle>,
    /// Makes the empty cell in which a term keeps the controller's state.
    pub(crate) new_state: fn() -> AnyState,
    pub(crate) on_elected: Limits,
    pub(crate) on_init: Limits,
    pub(crate) queues: Vec<Arc<QueuePlan>>,
    pub(crate) tasks: Vec<Arc<TaskPlan>>,
    pub(crate) meters: Arc<ControllerMeters>,
    /// The gauges whose series are removed when the controller's term ends.
    pub(crate) gauges: Vec<GaugeFamily>,
}

impl ControllerSpec {
    pub(crate) fn manager(&self, operator: &str) -> Arc<str> {
        format!("{operator}/{}", self.name).into()
    }

    /// The same controller with no hooks, state or children.
    pub(super) fn emptied(&self) -> Self {
        Self {
            sharded: false,
            has_init: false,
            read_whole: BTreeSet::new(),
            child_fields: Vec::new(),
            set_kinds: SetKinds::default(),
            serial_lock: None,
            lifecycle: Arc::new(Stateless),
            queues: Vec::new(),
            tasks: Vec::new(),
            gauges: Vec::new(),
            ..self.clone()
        }
    }

    /// Takes the serial lock, if the controller is in a serial group. The group's other controllers wait until the
    /// guard is dropped.
    pub(crate) async fn lock_serial_group(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        Some(self.serial_lock.as_ref()?.lock().await)
    }
}

pub(crate) struct QueuePlan {
    pub(crate) address: QueueAddress,
    /// How many earlier `#[reconcile_all]` hooks of the controller have the same objects.
    pub(crate) ordinal: usize,
    pub(crate) trigger: Trigger,
    pub(crate) settings: QueueSettings,
    /// Keeps all the shards of a replica together within the hook's concurrency.
    pub(crate) workers: Arc<Semaphore>,
    pub(crate) every: Option<Duration>,
    pub(crate) gates_readiness: bool,
    pub(crate) hooks: QueueHooks,
}

impl QueuePlan {
    /// Names a key in logs and on the status page. `kind` is that of the queue's objects.
    pub(crate) fn title(&self, kind: &KindInfo, key: &ObjectKey, member: Option<&str>) -> String {
        let kind = &kind.kind;
        let mut title = match self.trigger.keys {
            Keys::Objects { .. } => format!("{kind} {key}"),
            Keys::Groups { permanent: PermanentGroups::One(_), .. } => format!("{kind} *"),
            Keys::Groups { .. } => format!("{kind} * by {key}"),
        };
        title.extend(member.into_iter().flat_map(|name| [" in the cluster ", name]));
        title
    }
}

pub(crate) enum QueueHooks {
    Objects(ObjectHooks),
    Groups(Hook<GroupMembers, ()>),
}

/// The hooks of one controller for one kind. They share a queue, so that only one of them runs for a key at a time.
#[derive(Default)]
pub(crate) struct ObjectHooks {
    pub(crate) reconcile: Option<Hook<Arc<Entry>, ()>>,
    pub(crate) finalizers: Vec<(String, Hook<Arc<Entry>, Cleanup>)>,
    pub(crate) on_gone: Option<Hook<Arc<Entry>, ()>>,
    pub(crate) condition: Option<ShownCondition>,
    pub(crate) only_if: Option<OnlyIf>,
    pub(crate) prunes_deselected: bool,
    pub(crate) is_pausable: bool,
    /// Whether the objects may get the finalizer with which the runtime deletes their children.
    pub(crate) may_finalize_children: bool,
}

/// The type of the condition in which the runtime shows how a run has ended.
#[derive(PartialEq, Eq)]
pub(crate) enum ShownCondition {
    /// The condition is there only while the hook fails or waits.
    Error(String),
    Ready(String),
}

/// Says whether an object is the controller's own.
pub(crate) type OnlyIf = Box<dyn Fn(&Cx, &Entry) -> Result<bool> + Send + Sync>;

pub(crate) struct TaskPlan {
    pub(crate) name: &'static str,
    pub(crate) hook: Hook<(), ()>,
}

#[async_trait]
pub(crate) trait Lifecycle: Send + Sync {
    async fn on_elected(&self, _: &LiveCx) -> Result<()> {
        Ok(())
    }

    /// Runs `#[on_init]` and keeps its state.
    async fn on_init(&self, _: &Cx) -> Result<()> {
        Ok(())
    }

    async fn drop_state(&self, _: Option<AnyState>) {}
}

/// The lifecycle of `#[while_running]` tasks, which have no init and no state.
struct Stateless;

impl Lifecycle for Stateless {}

#[async_trait]
impl<C: Hooks> Lifecycle for C {
    async fn on_elected(&self, cx: &LiveCx) -> Result<()> {
        Hooks::on_elected(self, cx).await
    }

    async fn on_init(&self, cx: &Cx) -> Result<()> {
        let state = Hooks::on_init(self, cx).await?;
        cell_of::<C>(cx.state()).ok_or("the term is over")?.replace(Some(state)).await;
        Ok(())
    }

    async fn drop_state(&self, state: Option<AnyState>) {
        if let Some(cell) = cell_of::<C>(state) {
            cell.replace(None).await;
        }
    }
}

fn cell_of<C: Hooks>(state: Option<AnyState>) -> Option<Arc<StateCell<C::State>>> {
    state?.downcast().ok()
}

/// One hook, which takes an `I` and gives an `O`.
pub(crate) struct Hook<I, O> {
    pub(crate) limits: Limits,
    chosen: LimitOverrides,
    pub(crate) hold: Hold,
    method: Box<dyn ErasedHook<I, O>>,
}

/// A hook call that has already acquired the controller's state, and can be made once.
pub(crate) type PreparedCall<I, O> = Box<dyn FnOnce(Cx, I) -> BoxFuture<'static, Result<O>> + Send>;

pub(super) type HookFn<C, A, I, O> = for<'a> fn(&'a C, &'a Cx, I, &'a mut A) -> BoxFuture<'a, Result<O>>;

impl<I: Send + 'static, O: Send + 'static> Hook<I, O> {
    pub(super) fn new<C: Hooks, A: Access<C::State>>(
        controller: &Arc<C>,
        chosen: LimitOverrides,
        call: HookFn<C, A, I, O>,
    ) -> Self {
        let method = Box::new(TypedHook { controller: controller.clone(), call });
        Self { limits: chosen.over(Limits::of_keys(None)), chosen, hold: A::HOLD, method }
    }

    /// Sets the limits that its options leave open.
    pub(super) fn default_to(&mut self, defaults: Limits) {
        self.limits = self.chosen.over(defaults);
    }

    /// Acquires the controller's state. Read the hook's input only afterwards, so that the input is not stale by the
    /// time of the call. `None` means that the controller has lost its state.
    pub(crate) async fn prepare(&self, state: Option<AnyState>) -> Option<PreparedCall<I, O>> {
        self.method.prepare(state).await
    }
}

#[async_trait]
trait ErasedHook<I, O>: Send + Sync {
    async fn prepare(&self, state: Option<AnyState>) -> Option<PreparedCall<I, O>>;
}

struct TypedHook<C: Hooks, A, I, O> {
    controller: Arc<C>,
    call: HookFn<C, A, I, O>,
}

#[async_trait]
impl<C: Hooks, A: Access<C::State>, I: Send + 'static, O: Send + 'static> ErasedHook<I, O>
    for TypedHook<C, A, I, O>
{
    async fn prepare(&self, state: Option<AnyState>) -> Option<PreparedCall<I, O>> {
        let cell = cell_of::<C>(state)?;
        let mut access = A::acquire(&cell).await?;
        let (controller, call) = (self.controller.clone(), self.call);
        Some(Box::new(move |cx, input| {
            Box::pin(async move {
                let set_consistent =
                    |consistent| (A::HOLD == Hold::Exclusive).then(|| cell.set_consistent(consistent));
                set_consistent(false);
                let result = call(&controller, &cx, input, &mut access).await;
                set_consistent(true);
                result
            })
        }))
    }
}
