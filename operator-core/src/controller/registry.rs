//! Collects a controller's hooks, checks them, and builds its [`ControllerSpec`].

use std::{any::TypeId, collections::BTreeMap, sync::Arc, time::Duration};

use tokio::sync::Semaphore;

use super::{
    Controller, Finalize, Hooks, OnGone, Reconcile, ReconcileAll, WhileLeading, WhileRunning,
    access::{Hold, StateCell},
    gone::Gone,
    group::Group,
    options::{
        AnyPredicate, DEFAULT_CONCURRENCY, DEFAULT_DEBOUNCE, FinalizeHook, GoneHook, GroupHook, InitHook,
        Limits, Predicate, ReconcileHook, Schedule, TaskHook,
    },
    spec::{ControllerSpec, Hook, ObjectHooks, QueueHooks, QueuePlan, ShownCondition, TaskPlan},
};
use crate::{
    cache::{Entry, StoreId},
    context::Cx,
    declare::{Declarations, Fields},
    handle::group_key::{GroupKey, everything},
    install::{ControllerSummary, HookSummary, summary::ControllerPlace},
    queue::{Keys, PermanentGroups, QueueSettings, Trigger},
    term::QueueAddress,
    types::{Action, Kind, Part, Selection, Verb, names},
};

/// Takes a controller's hooks, in [`Hooks::register`].
pub struct Registry<'a, C: Hooks> {
    pub(super) fields: Fields<'a>,
    /// The stores that the controller's fields read. A webhook or a `#[while_running]` task can read only these.
    pub(super) stores_of_handles: BTreeMap<StoreId, bool>,
    pub(super) instance: Arc<C>,
    on_elected: Limits,
    on_init: Limits,
    objects: Vec<ObjectQueue>,
    groups: Vec<QueuePlan>,
    leader_tasks: Vec<Arc<TaskPlan>>,
    replica_tasks: Vec<Arc<TaskPlan>>,
    summary: Vec<HookSummary>,
    has_exclusive_hook: bool,
    every_replica: bool,
    is_serial: bool,
}

/// The hooks for the objects of one Rust type. All of these hooks see the objects that the type's `#[reconcile]`
/// selects.
struct ObjectQueue {
    object: TypeId,
    watch: fn(&mut Fields<'_>, &Selection) -> StoreId,
    selection: Selection,
    schedule: Schedule,
    hooks: ObjectHooks,
}

impl<C: Hooks> Registry<'_, C> {
    /// Sets the options of [`Hooks::on_elected`], which runs with or without this call.
    pub fn on_elected(&mut self, hook: InitHook) {
        if self.every_replica {
            self.refuse("runs on every replica, so it is never elected. Remove its `on_elected`");
        }
        self.note("on_elected", None, None);
        self.on_elected = hook.limits.over(Limits::INIT);
    }

    /// Sets the options of [`Hooks::on_init`], which runs with or without this call.
    pub fn on_init(&mut self, hook: InitHook) {
        self.note("on_init", None, None);
        self.on_init = hook.limits.over(Limits::INIT);
    }

    /// Adds the controller's [`Reconcile<K>`].
    pub fn reconcile<K: Kind>(&mut self, options: ReconcileHook<K>)
    where
        C: Reconcile<K>,
    {
        let mut hook =
            Hook::new(&self.instance, options.limits, |controller, cx, entry: Arc<Entry>, state| {
                Box::pin(async move { controller.reconcile(cx, &*entry.require::<K>()?, state).await })
            });
        hook.default_to(Limits::of_keys(options.schedule.every));
        self.note("reconcile", Some(&K::kind(&())), None);
        if options.ready_condition.is_some() && options.error_condition.is_some() {
            self.refuse("has both `ready_condition` and `error_condition`. The first shows errors too, so remove the second");
        }
        let queue = self.objects_of::<K>(hook.hold);
        (queue.schedule, queue.selection) = (options.schedule, options.selection);
        queue.hooks.condition = options
            .ready_condition
            .map(ShownCondition::Ready)
            .or(options.error_condition.map(ShownCondition::Error));
        (queue.hooks.prunes_deselected, queue.hooks.is_pausable) =
            (options.prunes_deselected, options.is_pausable);
        // Whatever `changes` says, removing the annotation must resume the hook.
        queue
            .schedule
            .parts
            .iter_mut()
            .filter(|_| options.is_pausable)
            .for_each(|parts| parts.push(Part::Annotations));
        if queue.hooks.reconcile.replace(hook).is_some() {
            self.refuse(format!("reconciles {} twice. Merge the two hooks", K::kind(&())));
        }
        self.only_if::<K>(options.only_if);
    }

    /// Adds one of the controller's [`ReconcileAll`] hooks.
    pub fn reconcile_all<K: Kind, G: GroupKey, const ID: usize>(&mut self, options: GroupHook<K, G, ID>)
    where
        C: ReconcileAll<K, G, ID>,
    {
        let mut hook = Hook::new(&self.instance, options.limits, |controller, cx, members, state| {
            Box::pin(async move {
                let Some(group) = Group::<K, G>::new(members)? else { return Ok(()) };
                let result = controller.reconcile_all(cx, &group, state).await;
                group.free();
                result
            })
        });
        hook.default_to(Limits::of_keys(options.schedule.every));
        self.note("reconcile_all", Some(&K::kind(&())), None);
        self.has_exclusive_hook |= hook.hold == Hold::Exclusive;
        let (store, named) =
            (self.fields.watch::<K>(&options.selection, true), G::named_store(&mut self.fields));
        // A set keeps its inventory on its owner.
        if self.fields.has_sets() {
            self.fields.need_within(named.unwrap_or(store), Action::on_object(&[Verb::Patch]));
        }
        let permanent = match (&options.grouping, named) {
            (None, _) => PermanentGroups::One(everything()),
            (Some(_), Some(named)) => PermanentGroups::PerObject(named),
            (Some(_), None) => PermanentGroups::None,
        };
        let grouping = options.grouping.unwrap_or_else(|| Box::new(|_| vec![everything()]));
        let grouping = self.fields.declarations.catalog.add_grouping(store, grouping);
        let mut schedule = options.schedule;
        schedule.debounce.get_or_insert(DEFAULT_DEBOUNCE.min(schedule.max_wait.unwrap_or(Duration::MAX)));
        let queue = self.queue(
            (TypeId::of::<K>(), Some(TypeId::of::<G>())),
            store,
            Keys::Groups { grouping, permanent },
            schedule,
            hook.hold,
            QueueHooks::Groups(hook),
        );
        self.groups.push(queue);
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
        self.note("finalize", Some(&K::kind(&())), Some(&name));
        if !names::is_qualified(&name) {
            self.refuse(format!("has the finalizer {name:?}. Write a finalizer as `example.com/cleanup`"));
        }
        let id = (K::kind(&()).into_owned(), K::group(&()).into_owned(), name.clone());
        if !self.fields.declarations.finalizers.insert(id) {
            self.refuse(format!(
                "has the finalizer {name:?}, which another hook of that kind has too. Rename one"
            ));
        }
        self.objects_of::<K>(hook.hold).hooks.finalizers.push((name, hook));
        self.only_if::<K>(options.only_if);
    }

    /// Adds the controller's [`OnGone<K>`].
    pub fn on_gone<K: Kind>(&mut self, options: GoneHook<K>)
    where
        C: OnGone<K>,
    {
        let hook = Hook::new(&self.instance, options.limits, |controller, cx, entry, state| {
            Box::pin(async move { controller.on_gone(cx, &Gone::<K>::new(entry), state).await })
        });
        self.note("on_gone", Some(&K::kind(&())), None);
        if self.objects_of::<K>(hook.hold).hooks.on_gone.replace(hook).is_some() {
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
        let mut hook = Hook::new(&self.instance, options.limits, |controller, cx, (), state| {
            Box::pin(controller.while_leading(cx, state))
        });
        hook.default_to(Limits::TASK);
        self.note("while_leading", None, Some(options.name));
        self.leader_tasks.push(Arc::new(TaskPlan { name: options.name, hook }));
    }

    /// Adds one of the controller's [`WhileRunning`] tasks.
    pub fn while_running<const ID: usize>(&mut self, options: TaskHook<ID>)
    where
        C: WhileRunning<ID>,
    {
        let mut hook = Hook::new(&self.instance, options.limits, |controller, cx, (), (): &mut ()| {
            Box::pin(controller.while_running(cx))
        });
        hook.default_to(Limits::TASK);
        self.note("while_running", None, Some(options.name));
        self.replica_tasks.push(Arc::new(TaskPlan { name: options.name, hook }));
    }

    fn only_if<K: Kind>(&mut self, predicate: Option<AnyPredicate>) {
        let (Some(predicate), instance, kind) = (predicate, self.instance.clone(), K::kind(&())) else {
            return;
        };
        let Ok(is_ours) = predicate.0.downcast::<Predicate<C, K>>() else {
            return self.refuse(format!(
                "has an `only_if` for {kind} that is no method of its own. Write it as `Self::NAME`"
            ));
        };
        let only_if = move |cx: &Cx, entry: &Entry| is_ours(&instance, cx, &*entry.require::<K>()?);
        if self.objects_of::<K>(Hold::None).hooks.only_if.replace(Box::new(only_if)).is_some() {
            self.refuse(format!(
                "has `only_if` on two hooks for {kind}. One holds for them all, so remove the other"
            ));
        }
    }

    fn objects_of<K: Kind>(&mut self, hold: Hold) -> &mut ObjectQueue {
        self.has_exclusive_hook |= hold == Hold::Exclusive;
        let object = TypeId::of::<K>();
        let position = self.objects.iter().position(|queue| queue.object == object).unwrap_or_else(|| {
            let (selection, schedule, hooks) = Default::default();
            let watch = |fields: &mut Fields<'_>, selection: &Selection| fields.watch::<K>(selection, true);
            self.objects.push(ObjectQueue { object, watch, selection, schedule, hooks });
            self.objects.len() - 1
        });
        &mut self.objects[position]
    }

    fn object_queue(
        &mut self,
        ObjectQueue { object, watch, selection, schedule, mut hooks }: ObjectQueue,
    ) -> QueuePlan {
        if let Some(Hook { limits, .. }) = hooks.reconcile {
            hooks.finalizers.iter_mut().for_each(|(_, hook)| hook.default_to(limits));
            hooks.on_gone.iter_mut().for_each(|hook| hook.default_to(limits));
        }
        let has_selectors = !selection.labels.is_empty() || !selection.fields.is_empty();
        if !hooks.finalizers.is_empty() && has_selectors {
            self.refuse(
                "has a finalizer on objects that it selects by `labels` or `fields`. One that left the selection \
                 would keep the finalizer for good. Use `only_if` instead of the selector",
            );
        }
        let (store, keys) =
            (watch(&mut self.fields, &selection), Keys::Objects { reports_gone: hooks.on_gone.is_some() });
        let kind = &self.fields.declarations.catalog.view_of(store).source.kind;
        hooks.may_finalize_children = !has_selectors && self.fields.may_finalize_children_of(kind);
        if !hooks.finalizers.is_empty() || hooks.may_finalize_children || self.fields.has_sets() {
            self.fields.need_within(store, Action::on_object(&[Verb::Patch]));
        }
        if hooks.condition.is_some() {
            self.fields.need_within(store, Action::on("status", Verb::Patch));
        }
        let hold = hooks.reconcile.as_ref().map_or(Hold::None, |hook| hook.hold);
        self.queue((object, None), store, keys, schedule, hold, QueueHooks::Objects(hooks))
    }

    fn queue(
        &mut self,
        (object, group_key): (TypeId, Option<TypeId>),
        store: StoreId,
        keys: Keys,
        schedule: Schedule,
        hold: Hold,
        hooks: QueueHooks,
    ) -> QueuePlan {
        let debounce = schedule.debounce.unwrap_or_default();
        let max_wait = schedule.max_wait.unwrap_or(debounce * 10);
        let runs_alone = hold == Hold::Exclusive || self.is_serial;
        let concurrency = schedule.concurrency.unwrap_or(if runs_alone { 1 } else { DEFAULT_CONCURRENCY });
        let mistakes = [
            (concurrency == 0, "a concurrency of 0. Make it 1 or more"),
            (
                concurrency > 1 && runs_alone,
                "a concurrency above 1, though exclusive state or a serial group makes it run alone. Remove it",
            ),
            (max_wait < debounce, "a `max_wait` below its `debounce`. Lengthen it"),
            (schedule.every == Some(Duration::ZERO), "an `every` of 0. Lengthen it"),
        ];
        for (_, mistake) in mistakes.iter().filter(|(is_made, _)| *is_made) {
            self.refuse(format!("has a hook with {mistake}"));
        }
        schedule.parts.iter().for_each(|_| self.fields.declarations.catalog.compare_parts(store));
        let trigger = Trigger { store, parts: schedule.parts, keys };
        let address = QueueAddress { controller: self.fields.controller, object, group_key };
        self.fields.declarations.active_terms.addresses.lock().push(address);
        QueuePlan {
            address,
            ordinal: self.groups.iter().filter(|earlier| earlier.trigger.store == store).count(),
            trigger,
            settings: QueueSettings { concurrency, debounce, max_wait },
            workers: Arc::new(Semaphore::new(concurrency.min(Semaphore::MAX_PERMITS))),
            every: schedule.every,
            gates_readiness: schedule.gates_readiness,
            hooks,
        }
    }

    fn check_members<Options: Controller>(&mut self) {
        let Fields { has_members_field, has_remote_fields, .. } = self.fields;
        let (each_member, has_webhook) =
            (Options::EACH_MEMBER, self.summary.iter().any(HookSummary::is_webhook));
        let mistakes = [
            (
                each_member && (has_members_field || has_remote_fields),
                "has `each_member`, so its fields reach that member already. Remove `Members` and `in_members`",
            ),
            (
                !each_member && has_remote_fields && !has_members_field,
                "has a field with `in_members`, and no way to get there. Add the field `members: Members`",
            ),
            (
                Options::SHARDED && (each_member || has_members_field),
                "cannot be sharded: each shard would watch every member cluster again. Remove `sharded`",
            ),
            (
                each_member && Options::SERIAL_GROUP.is_some(),
                "has `each_member`, and in a `serial_group` one member would hold up all the others. Remove one of the two",
            ),
            (
                each_member && (has_webhook || !self.replica_tasks.is_empty()),
                "has `each_member`, and a webhook or a `while_running` task, which belong to no member. Move that to \
                 another controller",
            ),
        ];
        for (_, mistake) in mistakes.iter().filter(|(is_made, _)| *is_made) {
            self.refuse(mistake);
        }
    }

    pub(super) fn note(&mut self, hook: &'static str, kind: Option<&str>, name: Option<&str>) {
        self.summary.push(HookSummary { hook, kind: kind.map(str::to_owned), name: name.map(str::to_owned) });
    }

    pub(super) fn refuse(&mut self, problem: impl std::fmt::Display) {
        self.fields.refuse(problem);
    }
}

/// Returns the controller's spec, and a second spec for its `#[while_running]` tasks if it has any.
pub(crate) fn specs_of<C: Controller + Hooks>(declarations: &mut Declarations) -> Vec<ControllerSpec> {
    let serial_lock = C::SERIAL_GROUP.map(|name| declarations.serial_locks.entry(name).or_default().clone());
    let earlier_needs = (declarations.needs.len(), declarations.member_needs.len());
    if C::EACH_MEMBER {
        declarations.swap_clusters();
    }
    let mut fields = Fields::new(declarations, C::NAME);
    fields.is_in_each_member = C::EACH_MEMBER;
    let instance = Arc::new(C::declare(&mut fields));
    let stores_of_handles = fields.stores.clone();
    let mut registry = Registry {
        fields,
        stores_of_handles,
        instance,
        on_elected: Limits::INIT,
        on_init: Limits::INIT,
        objects: Vec::new(),
        groups: Vec::new(),
        leader_tasks: Vec::new(),
        replica_tasks: Vec::new(),
        summary: Vec::new(),
        has_exclusive_hook: false,
        every_replica: C::EVERY_REPLICA,
        is_serial: serial_lock.is_some(),
    };
    C::register(&mut registry);
    if !names::is_label(C::NAME) {
        registry.refuse(format!("cannot have that name. {}", names::LABEL_RULE));
    }
    if registry.has_exclusive_hook && registry.leader_tasks.iter().any(|task| task.hook.hold != Hold::None) {
        registry.refuse("has a task that holds its state, and a hook that would wait for that state forever. Take the state out of the task");
    }

    let has_hook = |name| registry.summary.iter().any(|hook| hook.hook == name);
    let has_init = has_hook("on_init") || TypeId::of::<C::State>() != TypeId::of::<()>();
    let obstacles = [
        (C::EVERY_REPLICA, "it runs on every replica. Remove one of the two options"),
        (
            C::SPANS_NAMESPACES,
            "its state spans namespaces, and each shard would have a state of its own. Remove `sharded`",
        ),
        (
            C::SERIAL_GROUP.is_some(),
            "its `serial_group` cannot keep the hooks of several replicas apart. Remove one of the two options",
        ),
        (
            has_hook("on_elected"),
            "its `on_elected` would run once for each shard. Move that hook to a controller that is not sharded",
        ),
        (
            has_hook("while_leading"),
            "its `while_leading` task would run once for each shard. Make it a `while_running`, or move it to a controller that is not sharded",
        ),
        (
            registry.groups.is_empty() && registry.objects.is_empty(),
            "it has no hook for objects or groups, and so no keys. Remove `sharded`",
        ),
    ];
    for (_, obstacle) in obstacles.into_iter().filter(|(is_there, _)| C::SHARDED && *is_there) {
        registry.refuse(format_args!("cannot be sharded: {obstacle}"));
    }

    registry.check_members::<C>();
    let mut queues = std::mem::take(&mut registry.groups);
    queues
        .extend(std::mem::take(&mut registry.objects).into_iter().map(|queue| registry.object_queue(queue)));
    registry.fields.need_rights_to_owners();

    // A controller that has only webhooks gives no reason to hold an election.
    let has_only_webhooks =
        !registry.summary.is_empty() && registry.summary.iter().all(HookSummary::is_webhook);
    let every_replica = C::EVERY_REPLICA || has_only_webhooks;
    if C::EACH_MEMBER {
        registry.fields.declarations.swap_clusters();
    }
    let Declarations { needs, member_needs, summaries, families, .. } = registry.fields.declarations;
    let place = ControllerPlace { every_replica, sharded: C::SHARDED, each_member: C::EACH_MEMBER };
    let needs = (&needs[earlier_needs.0..], &member_needs[earlier_needs.1..]);
    summaries.push(ControllerSummary::new(C::NAME, place, registry.summary, needs));
    let controller = ControllerSpec {
        name: C::NAME,
        every_replica,
        sharded: C::SHARDED,
        plannable: C::PLANNABLE || has_only_webhooks,
        has_init,
        read_whole: registry.fields.read_whole,
        spans_namespaces: C::SPANS_NAMESPACES,
        shares_cluster_objects: C::SHARES_CLUSTER_OBJECTS,
        child_fields: registry.fields.owned,
        set_kinds: registry.fields.set_kinds.lock().clone(),
        stores: registry.fields.stores,
        uses_members: registry.fields.has_members_field,
        remote: registry.fields.remote.lock().clone(),
        in_each_member: None,
        serial_lock,
        lifecycle: registry.instance,
        new_state: || Arc::new(StateCell::<C::State>::empty()),
        on_elected: registry.on_elected,
        on_init: registry.on_init,
        queues: queues.into_iter().map(Arc::new).collect(),
        tasks: registry.leader_tasks,
        meters: Arc::new(families.meters_of(C::NAME)),
        gauges: if registry.replica_tasks.is_empty() { registry.fields.gauges } else { Vec::new() },
    };
    let replica_tasks = (!registry.replica_tasks.is_empty()).then(|| ControllerSpec {
        every_replica: true,
        stores: registry.stores_of_handles,
        tasks: registry.replica_tasks,
        ..controller.emptied()
    });
    if C::EACH_MEMBER {
        let at_home = ControllerSpec { stores: BTreeMap::new(), uses_members: true, ..controller.emptied() };
        return vec![ControllerSpec { in_each_member: Some(Arc::new(controller)), ..at_home }];
    }
    [controller].into_iter().chain(replica_tasks).collect()
}
