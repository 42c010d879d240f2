//! A controller with its types erased, which is all that the runtime knows of it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{
    Cleanup, Hooks,
    access::{Access, Hold, StateCell},
    group::Members,
    options::{ChosenLimits, Limits},
};
use crate::{
    cache::{StoreId, entry::Entry},
    context::{cached::Cx, child_log::ChildField, live::LiveCx, switchboard::LaneAddress},
    handle::metrics::GaugeFamily,
    queue::{lane::Pacing, triggers::Trigger},
    telemetry::meters::ControllerMeters,
    vocabulary::error::Result,
};

pub(crate) struct Blueprint {
    pub(crate) name: &'static str,
    pub(crate) every_replica: bool,
    pub(crate) spans_namespaces: bool,
    pub(crate) shares_cluster_objects: bool,
    /// Its `Owned` fields.
    pub(crate) child_fields: Vec<Arc<ChildField>>,
    /// The stores that the controller reads, and for each whether it cannot work without.
    pub(crate) stores: BTreeMap<StoreId, bool>,
    /// Held during each run, if the controller is in a serial group.
    pub(crate) turnstile: Option<Arc<tokio::sync::Mutex<()>>>,
    pub(crate) lifecycle: Arc<dyn Lifecycle>,
    pub(crate) on_elected: Limits,
    pub(crate) on_init: Limits,
    pub(crate) lanes: Vec<Arc<LanePlan>>,
    pub(crate) tasks: Vec<Arc<TaskPlan>>,
    pub(crate) meters: Arc<ControllerMeters>,
    /// Those that go with its term.
    pub(crate) gauges: Vec<GaugeFamily>,
}

impl Blueprint {
    pub(crate) fn manager(&self, operator: &str) -> Arc<str> {
        format!("{operator}/{}", self.name).into()
    }

    /// Waits until no other controller of its serial group runs, and keeps them waiting.
    pub(crate) async fn turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        Some(self.turnstile.as_ref()?.lock().await)
    }
}

pub(crate) struct LanePlan {
    pub(crate) address: LaneAddress,
    /// How many earlier `#[reconcile_all]` hooks of the controller have the same objects.
    pub(crate) ordinal: usize,
    pub(crate) trigger: Trigger,
    pub(crate) pacing: Pacing,
    pub(crate) every: Option<Duration>,
    pub(crate) gates_readiness: bool,
    pub(crate) hooks: LaneHooks,
}

pub(crate) enum LaneHooks {
    Objects(ObjectHooks),
    Groups(Hook<Members, ()>),
}

/// The hooks of one controller for one kind. They share a lane, so that a key is in one at a time.
#[derive(Default)]
pub(crate) struct ObjectHooks {
    pub(crate) reconcile: Option<Hook<Arc<Entry>, ()>>,
    pub(crate) finalizers: Vec<(String, Hook<Arc<Entry>, Cleanup>)>,
    pub(crate) on_gone: Option<Hook<Arc<Entry>, ()>>,
    pub(crate) error_condition: Option<String>,
    pub(crate) only_if: Option<OnlyIf>,
    pub(crate) prunes_deselected: bool,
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

    async fn drop_state(&self) {}
}

/// The lifecycle of `#[while_running]` tasks, which have no init and no state.
pub(super) struct Stateless;

impl Lifecycle for Stateless {}

pub(super) struct Instance<C: Hooks> {
    pub(super) controller: C,
    pub(super) state: StateCell<C::State>,
}

#[async_trait]
impl<C: Hooks> Lifecycle for Instance<C> {
    async fn on_elected(&self, cx: &LiveCx) -> Result<()> {
        self.controller.on_elected(cx).await
    }

    async fn on_init(&self, cx: &Cx) -> Result<()> {
        let state = self.controller.on_init(cx).await?;
        self.state.replace(Some(state)).await;
        Ok(())
    }

    async fn drop_state(&self) {
        self.state.replace(None).await;
    }
}

/// One hook, which takes an `I` and gives an `O`.
pub(crate) struct Hook<I, O> {
    pub(crate) limits: Limits,
    chosen: ChosenLimits,
    pub(crate) hold: Hold,
    method: Box<dyn Method<I, O>>,
}

/// A hook that holds the state, and can be called once.
pub(crate) type Armed<I, O> = Box<dyn FnOnce(Cx, I) -> BoxFuture<'static, Result<O>> + Send>;

pub(super) type Call<C, A, I, O> = for<'a> fn(&'a C, &'a Cx, I, &'a mut A) -> BoxFuture<'a, Result<O>>;

impl<I: Send + 'static, O: Send + 'static> Hook<I, O> {
    pub(super) fn new<C: Hooks, A: Access<C::State>>(
        instance: &Arc<Instance<C>>,
        chosen: ChosenLimits,
        call: Call<C, A, I, O>,
    ) -> Self {
        let method = Box::new(Bound { instance: instance.clone(), call });
        Self { limits: chosen.over(Limits::of_keys(None)), chosen, hold: A::HOLD, method }
    }

    /// Sets the limits that its options leave open.
    pub(super) fn default_to(&mut self, defaults: Limits) {
        self.limits = self.chosen.over(defaults);
    }

    /// Waits for the state. Its input should be read only afterwards, so that it is not stale by the
    /// time of the call. `None` means that the controller has lost its state.
    pub(crate) async fn arm(&self) -> Option<Armed<I, O>> {
        self.method.arm().await
    }
}

#[async_trait]
trait Method<I, O>: Send + Sync {
    async fn arm(&self) -> Option<Armed<I, O>>;
}

struct Bound<C: Hooks, A, I, O> {
    instance: Arc<Instance<C>>,
    call: Call<C, A, I, O>,
}

#[async_trait]
impl<C: Hooks, A: Access<C::State>, I: Send + 'static, O: Send + 'static> Method<I, O> for Bound<C, A, I, O> {
    async fn arm(&self) -> Option<Armed<I, O>> {
        let mut access = A::acquire(&self.instance.state).await?;
        let (instance, call) = (self.instance.clone(), self.call);
        Some(Box::new(move |cx, input| {
            Box::pin(async move {
                let set_sound = |sound| (A::HOLD == Hold::Exclusive).then(|| instance.state.set_sound(sound));
                set_sound(false);
                let result = call(&instance.controller, &cx, input, &mut access).await;
                set_sound(true);
                result
            })
        }))
    }
}
