//! What controllers declare through their fields and hooks: the caches, the rights and the metrics that they need.
//!
//! Declaring needs no cluster, so the same [`Declarations`] yield both the watches and the RBAC roles. [`injector`]
//! supplies the values of `Given` and `Flags` fields.

pub(crate) mod injector;

use std::{
    any::TypeId,
    collections::{BTreeMap, BTreeSet},
    mem::swap,
    sync::Arc,
};

use parking_lot::Mutex;

use self::injector::Injector;
use crate::{
    cache::{Catalog, StoreId, WhenAbsent},
    context::{ChildField, ChildPolicy, FieldName, Place, RemoteFields, SetKinds},
    install::ControllerSummary,
    telemetry::{Families, GaugeFamily},
    term::ActiveTerms,
    types::{Action, Kind, KindInfo, Need, ResourceName, Seal, Selection, Source, Verb, View},
    webhook::Webhooks,
};

/// A type that can be a field of a controller.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handle, so it cannot be a field of a controller",
    label = "not a handle",
    note = "the handles are `Cache`, `Index`, `Watches`, `Owned`, `OwnedSet`, `StatusWriter`, `Writer`, `Raw`, `Events`, `Members`, `Waker`, `Counter`, `Gauge`, `Histogram`, `Flags` and `Given`",
    note = "wrap a value from `main` as `Given<{Self}>`, and return state that changes from `#[on_init]`"
)]
pub trait Handle: Sized + Send + Sync + 'static {
    /// What `#[handle(...)]` on the field can set.
    type Options: Default;

    #[doc(hidden)]
    fn declare(fields: &mut Fields<'_>, options: Self::Options, seal: Seal) -> Self;
}

/// The options of a handle that has none.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct NoOptions;

/// What the controllers of an operator declare between them.
#[derive(Default)]
pub(crate) struct Declarations {
    pub(crate) catalog: Catalog,
    pub(crate) needs: Vec<Need>,
    /// The same two, for each member cluster.
    pub(crate) member_catalog: Catalog,
    pub(crate) member_needs: Vec<Need>,
    pub(crate) summaries: Vec<ControllerSummary>,
    pub(crate) values: Injector,
    pub(crate) families: Families,
    pub(crate) webhooks: Webhooks,
    /// The kind, group and name of each finalizer.
    pub(crate) finalizers: BTreeSet<(String, String, String)>,
    pub(crate) active_terms: Arc<ActiveTerms>,
    /// The serial lock of each serial group. A controller in the group holds the lock while it runs a hook.
    pub(crate) serial_locks: BTreeMap<&'static str, Arc<tokio::sync::Mutex<()>>>,
    /// Mistakes that stop the operator from starting.
    pub(crate) problems: Vec<String>,
}

impl Declarations {
    /// Exchanges what is declared at home with what is declared in the members. Whatever is declared between two calls
    /// is therefore about the members.
    pub(crate) fn swap_clusters(&mut self) {
        swap(&mut self.catalog, &mut self.member_catalog);
        swap(&mut self.needs, &mut self.member_needs);
    }
}

/// The part of [`Fields`] that is about the clusters for which nothing is being declared just now.
#[derive(Default)]
struct OtherClusters {
    stores: BTreeMap<StoreId, bool>,
    of_fields: BTreeSet<(TypeId, StoreId)>,
    read_whole: BTreeSet<StoreId>,
    asked_for: Vec<StoreId>,
    owned: Vec<Arc<ChildField>>,
    set_kinds: Arc<Mutex<SetKinds>>,
    owned_names: BTreeMap<Option<String>, Arc<Mutex<Vec<String>>>>,
}

/// Makes the fields of a controller, in [`Controller::declare`](crate::Controller::declare).
pub struct Fields<'a> {
    pub(crate) declarations: &'a mut Declarations,
    pub(crate) controller: &'static str,
    /// The stores that the controller reads, each with whether the controller requires it.
    pub(crate) stores: BTreeMap<StoreId, bool>,
    /// The Rust type of each store that a field reads.
    pub(crate) of_fields: BTreeSet<(TypeId, StoreId)>,
    /// The stores of which a field can read every object, whichever shard it belongs to.
    pub(crate) read_whole: BTreeSet<StoreId>,
    /// The store of each field and hook, as often as it was asked for.
    pub(crate) asked_for: Vec<StoreId>,
    pub(crate) owned: Vec<Arc<ChildField>>,
    /// The kinds that the controller's `OwnedSet` fields state between them.
    pub(crate) set_kinds: Arc<Mutex<SetKinds>>,
    pub(crate) gauges: Vec<GaugeFamily>,
    /// The clusters that the field which is being declared will reach.
    pub(crate) place: Place,
    pub(crate) is_in_each_member: bool,
    pub(crate) has_members_field: bool,
    pub(crate) has_remote_fields: bool,
    pub(crate) remote: Arc<Mutex<RemoteFields>>,
    others: OtherClusters,
    /// The name of the field that is being declared, if the derive has given it.
    name: Option<&'static str>,
    /// The names of the controller's `Owned` fields for each kind, and under `None` those of its `OwnedSet` fields.
    owned_names: BTreeMap<Option<String>, Arc<Mutex<Vec<String>>>>,
}

impl<'a> Fields<'a> {
    pub(crate) fn new(declarations: &'a mut Declarations, controller: &'static str) -> Self {
        let (stores, of_fields, asked_for, owned, set_kinds, gauges, name, owned_names) = Default::default();
        Self {
            declarations,
            controller,
            stores,
            of_fields,
            read_whole: BTreeSet::new(),
            asked_for,
            owned,
            set_kinds,
            gauges,
            place: Place::Home,
            is_in_each_member: false,
            has_members_field: false,
            has_remote_fields: false,
            remote: Arc::default(),
            others: OtherClusters::default(),
            name,
            owned_names,
        }
    }

    /// Gives the name of the field that is declared next.
    #[doc(hidden)]
    pub fn named(&mut self, name: &'static str) -> &mut Self {
        self.name = Some(name);
        self
    }

    /// Names the `Owned` field of `kind` that is being declared, or with `None` an `OwnedSet` field. A field that was
    /// declared without the derive is named by its position among its siblings.
    pub(crate) fn name_owned(&mut self, kind: Option<&KindInfo>) -> Arc<FieldName> {
        let siblings = self.owned_names.entry(kind.map(KindInfo::to_string)).or_default().clone();
        let text = self.name.take().map_or_else(|| siblings.lock().len().to_string(), str::to_owned);
        siblings.lock().push(text.clone());
        Arc::new(FieldName { text, siblings })
    }

    pub(crate) fn has_sets(&self) -> bool {
        self.owned_names.contains_key(&None)
    }

    /// Whether an owner of `kind` may get a child that cannot have an owner reference, or an ordered teardown.
    pub(crate) fn may_finalize_children_of(&self, kind: &KindInfo) -> bool {
        // A field that retains counts too, since an earlier release of it may have left the finalizer.
        let may_lack_reference =
            |field: &Arc<ChildField>| !field.kind.namespaced || field.policy.crosses_namespaces;
        self.has_sets()
            || self.remote.lock().has_children()
            || (kind.namespaced && self.owned.iter().any(may_lack_reference))
    }

    /// Declares the handles that `declare` asks for as reaching member clusters, as `#[handle(in_members)]` does.
    pub fn in_members<T>(&mut self, declare: impl FnOnce(&mut Self) -> T) -> T {
        self.has_remote_fields = true;
        if self.place == Place::Members || self.is_in_each_member {
            return declare(self);
        }
        self.switch_to(Place::Members);
        let declared = declare(self);
        self.need_rights_to_owners();
        let (stores, set_kinds) = (self.stores.keys().copied().collect(), self.set_kinds.lock().clone());
        *self.remote.lock() = RemoteFields { stores, owned: self.owned.clone(), set_kinds };
        self.switch_to(Place::Home);
        declared
    }

    fn switch_to(&mut self, place: Place) {
        let OtherClusters { stores, of_fields, read_whole, asked_for, owned, set_kinds, owned_names } =
            &mut self.others;
        swap(&mut self.stores, stores);
        swap(&mut self.of_fields, of_fields);
        swap(&mut self.read_whole, read_whole);
        swap(&mut self.asked_for, asked_for);
        swap(&mut self.owned, owned);
        swap(&mut self.set_kinds, set_kinds);
        swap(&mut self.owned_names, owned_names);
        self.declarations.swap_clusters();
        self.place = place;
    }

    /// Declares one handle.
    pub fn handle<H: Handle>(&mut self) -> H {
        self.handle_with(|options| options)
    }

    /// Declares one handle, as in `handle_with::<Cache<Pod>>(|options| options.labels("tier=web"))`.
    pub fn handle_with<H: Handle>(&mut self, set: impl FnOnce(H::Options) -> H::Options) -> H {
        H::declare(self, set(H::Options::default()), Seal)
    }

    pub(crate) fn watch<K: Kind>(&mut self, selection: &Selection, is_required: bool) -> StoreId {
        let (kind, metadata_only) = (KindInfo::of::<K>(), K::metadata_api());
        let view = View::new(kind.clone(), metadata_only, selection).unwrap_or_else(|problem| {
            self.refuse(format_args!("cannot narrow its {kind}: {problem}"));
            View::of(Source { kind, selectors: Default::default(), metadata_only })
        });
        let when_absent = if is_required { WhenAbsent::LastKnown } else { WhenAbsent::Empty };
        self.need(Need::Watch(view.clone()));
        let store = self.declarations.catalog.store_of::<K>(view, when_absent);
        self.asked_for.push(store);
        self.stores.insert(store, is_required);
        store
    }

    /// The store of the controller's one cache of `K`, or else one of every `K`.
    pub(crate) fn usual_store<K: Kind>(&mut self) -> StoreId {
        match Vec::from_iter(self.of_fields.iter().filter(|(type_id, _)| *type_id == TypeId::of::<K>()))
            .as_slice()
        {
            [(_, only)] => {
                self.asked_for.push(*only);
                *only
            }
            _ => self.watch::<K>(&Selection::default(), true),
        }
    }

    pub(crate) fn need(&mut self, need: Need) {
        self.declarations.needs.push(need);
    }

    pub(crate) fn need_within(&mut self, store: StoreId, action: Action) {
        self.need(Need::Within(self.declarations.catalog.view_of(store).clone(), action));
    }

    /// Checks the options of a field for children, and asks for the rights that follow from them. `has` says whether
    /// the field has children of a resource.
    pub(crate) fn need_for_children(
        &mut self,
        has: impl Fn((&str, &str)) -> bool,
        policy: ChildPolicy,
        escalates: bool,
    ) {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let named = |plural: &str, group: &str, verbs: &[Verb]| {
            Need::Named(ResourceName { plural: plural.into(), group: group.into() }, verbs.to_vec())
        };
        if policy.retains && policy.recreates {
            self.refuse("has a field with both `retain` and `recreate`. A retained child is never deleted, so remove one");
        }
        // Whether a pending claim is ready depends on its StorageClass.
        if has(("", "persistentvolumeclaims")) {
            self.need(named("storageclasses", "storage.k8s.io", &[Verb::List, Verb::Watch]));
        }
        let grants = [
            ("roles", "roles", Verb::Escalate),
            ("clusterroles", "clusterroles", Verb::Escalate),
            ("rolebindings", "roles", Verb::Bind),
            ("rolebindings", "clusterroles", Verb::Bind),
            ("clusterrolebindings", "clusterroles", Verb::Bind),
        ];
        let grants =
            Vec::from_iter(grants.into_iter().filter(|(written, ..)| escalates && has((RBAC, written))));
        if escalates && grants.is_empty() {
            self.refuse("has `escalate` on a field that writes no roles or bindings. Remove it");
        }
        grants.into_iter().for_each(|(_, role, verb)| self.need(named(role, RBAC, &[verb])));
    }

    /// A child sets `blockOwnerDeletion`, which needs `update` on the owner's `finalizers` subresource. Owners are not
    /// declared, so the right is requested for every store that the controller reads other than through an `Owned`
    /// field.
    pub(crate) fn need_rights_to_owners(&mut self) {
        let count = |all: &[StoreId], store| all.iter().filter(|found| **found == store).count();
        let owned = Vec::from_iter(self.owned.iter().filter_map(|field| field.declared_store()));
        let has_children = !owned.is_empty() || self.has_sets();
        for store in Vec::from_iter(self.stores.keys().copied().filter(|_| has_children)) {
            if count(&self.asked_for, store) > count(&owned, store) {
                self.need_within(store, Action::on("finalizers", Verb::Update));
            }
        }
    }

    pub(crate) fn refuse(&mut self, problem: impl std::fmt::Display) {
        self.declarations.problems.push(format!("the controller `{}` {problem}", self.controller));
    }
}
