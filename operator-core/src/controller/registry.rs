//! Collects a controller's hooks, checks them, and makes its blueprint.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    Controller, Finalize, Hooks, OnGone, Reconcile, ReconcileAll, WhileLeading, WhileRunning,
    access::{Hold, StateCell},
    blueprint::{Blueprint, Hook, Instance, LaneHooks, LanePlan, ObjectHooks, Stateless, TaskPlan},
    gone::Gone,
    group::{Group, GroupKey, everything},
    options::{
        DEFAULT_CONCURRENCY, DEFAULT_DEBOUNCE, FinalizeHook, GoneHook, GroupHook, InitHook, Limits,
        ReconcileHook, Schedule, TaskHook,
    },
};
use crate::{
    cache::{StoreId, entry::Entry},
    handle::{Declarations, Fields},
    queue::{
        lane::Pacing,
        triggers::{Keys, Standing, Trigger},
    },
    vocabulary::{error::Error, kind::Kind, names},
};

/// Takes a controller's hooks, in [`Hooks::register`].
pub struct Registry<'a, C: Hooks> {
    fields: Fields<'a>,
    instance: Arc<Instance<C>>,
    on_elected: Limits,
    on_init: Limits,
    objects: BTreeMap<StoreId, (Schedule, ObjectHooks)>,
    groups: Vec<LanePlan>,
    leader_tasks: Vec<Arc<TaskPlan>>,
    replica_tasks: Vec<Arc<TaskPlan>>,
    has_exclusive_hook: bool,
    every_replica: bool,
}

impl<C: Hooks> Registry<'_, C> {
    /// Sets the options of [`Hooks::on_elected`], which runs with or without this call.
    pub fn on_elected(&mut self, hook: InitHook) {
        if self.every_replica {
            self.refuse("runs on every replica, so it is never elected. Remove its `on_elected`");
        }
        self.on_elected = hook.limits;
    }

    /// Sets the options of [`Hooks::on_init`], which runs with or without this call.
    pub fn on_init(&mut self, hook: InitHook) {
        self.on_init = hook.limits;
    }

    /// Adds the controller's [`Reconcile<K>`].
    pub fn reconcile<K: Kind>(&mut self, options: ReconcileHook<K>)
    where
        C: Reconcile<K>,
    {
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, entry: Arc<Entry>, state| {
            Box::pin(async move { controller.reconcile(cx, &*entry.require::<K>()?, state).await })
        });
        let (schedule, hooks) = self.objects_of::<K>(hook.hold);
        *schedule = options.schedule;
        if hooks.reconcile.replace(hook).is_some() {
            self.refuse(format!("reconciles {} twice. Merge the two hooks", K::kind(&())));
        }
    }

    /// Adds one of the controller's [`ReconcileAll`] hooks.
    pub fn reconcile_all<K: Kind, G: GroupKey, const ID: usize>(&mut self, mut options: GroupHook<K, G, ID>)
    where
        C: ReconcileAll<K, G, ID>,
    {
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, members, state| {
            Box::pin(async move {
                let unreadable =
                    || Error::permanent("the group's key does not deserialize from its own JSON");
                controller
                    .reconcile_all(cx, &Group::<K, G>::new(members).ok_or_else(unreadable)?, state)
                    .await
            })
        });
        self.has_exclusive_hook |= hook.hold == Hold::Exclusive;
        let store = self.fields.watch::<K>();
        let standing = match (&options.grouping, G::named_store(&mut self.fields)) {
            (None, _) => Standing::One(everything()),
            (Some(_), Some(named)) => Standing::PerObject(named),
            (Some(_), None) => Standing::None,
        };
        let grouping = self.fields.declarations.catalog.add_grouping::<K>(options.take_grouping());
        let mut schedule = options.schedule;
        schedule.debounce.get_or_insert(DEFAULT_DEBOUNCE.min(schedule.max_wait.unwrap_or(Duration::MAX)));
        let lane = self.lane(
            store,
            Keys::Groups { grouping, standing },
            schedule,
            hook.hold,
            LaneHooks::Groups(hook),
        );
        self.groups.push(lane);
    }

    /// Adds one of the controller's [`Finalize`] hooks.
    pub fn finalize<K: Kind, const ID: usize>(&mut self, options: FinalizeHook<K, ID>)
    where
        C: Finalize<K, ID>,
    {
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, entry: Arc<Entry>, state| {
            Box::pin(async move { controller.finalize(cx, &*entry.require::<K>()?, state).await })
        });
        let name = options.finalizer;
        if !names::is_qualified(&name) {
            self.refuse(format!("has the finalizer {name:?}. Write a finalizer as `example.com/cleanup`"));
        }
        if !self.fields.declarations.finalizers.insert((
            K::kind(&()).into_owned(),
            K::group(&()).into_owned(),
            name.clone(),
        )) {
            self.refuse(format!(
                "has the finalizer {name:?}, which another hook of that kind has too. Rename one"
            ));
        }
        self.objects_of::<K>(hook.hold).1.finalizers.push((name, hook));
    }

    /// Adds the controller's [`OnGone<K>`].
    pub fn on_gone<K: Kind>(&mut self, options: GoneHook<K>)
    where
        C: OnGone<K>,
    {
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, entry, state| {
            Box::pin(async move { controller.on_gone(cx, &Gone::<K>::new(entry), state).await })
        });
        if self.objects_of::<K>(hook.hold).1.on_gone.replace(hook).is_some() {
            self.refuse(format!("has two `on_gone` hooks for {}. Merge them", K::kind(&())));
        }
    }

    /// Adds one of the controller's [`WhileLeading`] tasks.
    pub fn while_leading<const ID: usize>(&mut self, options: TaskHook<ID>)
    where
        C: WhileLeading<ID>,
    {
        if self.every_replica {
            self.refuse(format!("runs on every replica. Make its task `{}` a `while_running`", options.name));
        }
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, (), state| {
            Box::pin(controller.while_leading(cx, state))
        });
        self.leader_tasks.push(Arc::new(TaskPlan { name: options.name, hook }));
    }

    /// Adds one of the controller's [`WhileRunning`] tasks.
    pub fn while_running<const ID: usize>(&mut self, options: TaskHook<ID>)
    where
        C: WhileRunning<ID>,
    {
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, (), (): &mut ()| {
            Box::pin(controller.while_running(cx))
        });
        self.replica_tasks.push(Arc::new(TaskPlan { name: options.name, hook }));
    }

    fn objects_of<K: Kind>(&mut self, hold: Hold) -> &mut (Schedule, ObjectHooks) {
        self.has_exclusive_hook |= hold == Hold::Exclusive;
        self.objects.entry(self.fields.watch::<K>()).or_default()
    }

    fn lane(
        &mut self,
        store: StoreId,
        keys: Keys,
        schedule: Schedule,
        hold: Hold,
        hooks: LaneHooks,
    ) -> LanePlan {
        let debounce = schedule.debounce.unwrap_or_default();
        let max_wait = schedule.max_wait.unwrap_or(debounce * 10);
        let concurrency =
            schedule.concurrency.unwrap_or(if hold == Hold::Exclusive { 1 } else { DEFAULT_CONCURRENCY });
        let mistakes = [
            (concurrency == 0, "a concurrency of 0. Make it 1 or more"),
            (
                concurrency > 1 && hold == Hold::Exclusive,
                "exclusive state and a concurrency above 1. Drop one of them",
            ),
            (max_wait < debounce, "a `max_wait` below its `debounce`. Lengthen it"),
            (schedule.every == Some(Duration::ZERO), "an `every` of 0. Lengthen it"),
        ];
        for (_, mistake) in mistakes.iter().filter(|(is_made, _)| *is_made) {
            self.refuse(format!("has a hook with {mistake}"));
        }
        let trigger = Trigger { store, parts: schedule.parts, keys };
        LanePlan { trigger, pacing: Pacing { concurrency, debounce, max_wait }, every: schedule.every, hooks }
    }

    fn refuse(&mut self, problem: impl std::fmt::Display) {
        self.fields
            .declarations
            .problems
            .push(format!("the controller `{}` {problem}", self.fields.controller));
    }
}

/// The controller itself, and if it has `#[while_running]` tasks a second blueprint for those.
pub(crate) fn blueprints_of<C: Controller + Hooks>(declarations: &mut Declarations) -> Vec<Blueprint> {
    let mut fields = Fields { declarations, controller: C::NAME, stores: BTreeSet::new() };
    let instance = Arc::new(Instance { controller: C::declare(&mut fields), state: StateCell::empty() });
    let stores_of_handles = fields.stores.clone();
    let mut registry = Registry {
        fields,
        instance,
        on_elected: Limits::INIT,
        on_init: Limits::INIT,
        objects: BTreeMap::new(),
        groups: Vec::new(),
        leader_tasks: Vec::new(),
        replica_tasks: Vec::new(),
        has_exclusive_hook: false,
        every_replica: C::EVERY_REPLICA,
    };
    C::register(&mut registry);
    if !names::is_label(C::NAME) {
        registry.refuse(format!("cannot have that name. {}", names::LABEL_RULE));
    }
    if registry.has_exclusive_hook && registry.leader_tasks.iter().any(|task| task.hook.hold != Hold::None) {
        registry.refuse("has a task that holds its state, and a hook that would wait for that state forever. Take the state out of the task");
    }

    let mut lanes = std::mem::take(&mut registry.groups);
    for (store, (schedule, hooks)) in std::mem::take(&mut registry.objects) {
        let keys = Keys::Objects { reports_gone: hooks.on_gone.is_some() };
        let hold = hooks.reconcile.as_ref().map_or(Hold::None, |hook| hook.hold);
        lanes.push(registry.lane(store, keys, schedule, hold, LaneHooks::Objects(hooks)));
    }
    let controller = Blueprint {
        name: C::NAME,
        every_replica: C::EVERY_REPLICA,
        spans_namespaces: C::SPANS_NAMESPACES,
        stores: registry.fields.stores,
        lifecycle: registry.instance,
        on_elected: registry.on_elected,
        on_init: registry.on_init,
        lanes: lanes.into_iter().map(Arc::new).collect(),
        tasks: registry.leader_tasks,
    };
    let replica_tasks = (!registry.replica_tasks.is_empty()).then(|| Blueprint {
        every_replica: true,
        stores: stores_of_handles,
        lifecycle: Arc::new(Stateless),
        lanes: Vec::new(),
        tasks: registry.replica_tasks,
        ..controller
    });
    [controller].into_iter().chain(replica_tasks).collect()
}
