//! The macros of `operator-core`, which re-exports them. Use them from there.
//!
//! The macros only parse, check and expand. The generated code implements public traits, and contains no logic. After a
//! mistake, a macro still emits the user's items and a stub impl, so that one mistake causes only one compile error.

// In reading order.
mod options;

mod controller;
mod hooks;

use proc_macro::TokenStream;

use crate::hooks::kind::HookKind;

/// Turns a struct whose fields are handles into a controller. Put its hooks in an impl block marked [`macro@hooks`].
///
/// | `#[controller(...)]` | Meaning |
/// |---|---|
/// | `name = "..."` | The name in logs and in the field manager. The default is the struct's name in kebab-case |
/// | `every_replica` | The controller runs on every replica, leader or not, and its writes are not fenced |
/// | `each_member` | It runs in each member cluster, with an init and a state for each, and not at home |
/// | `plannable` | `plan` may run its hooks, since they change nothing except through their handles and `cx.outside` |
/// | `sharded` | `--shards` divides the controller's keys among the replicas. Each shard has its own init and state |
/// | `spans_namespaces` | The controller's state covers all namespaces, so `--watch-namespace` and
/// `--watch-namespace-selector` are refused |
/// | `shares_cluster_objects` | Allows `--watch-namespace` despite hooks for a cluster-scoped kind |
/// | `serial_group = "..."` | The controllers that share this name run one hook at a time between them |
///
/// | `#[handle(...)]` on a field | Applies to | Meaning |
/// |---|---|---|
/// | `labels = "..."`, `fields = "..."` | `Cache`, `Index`, `Owned` | Only the objects that match these selectors |
/// | `optional` | the same | The controller does not wait for the kind |
/// | `namespaces = [...]`, `own_namespace` | the same, and `Writer` | Only in these namespaces, or in the operator's |
/// | `in_members` | every handle that reads or writes | The field reaches member clusters, through `Members` |
/// | `recreate` | `Owned`, `OwnedSet` | If an immutable field changes, `apply_only` replaces a child with no data |
/// | `retain` | the same | The children outlive their owner |
/// | `adopt` | the same | Takes over an existing object that belongs to no owner |
/// | `escalate` | the same | Roles and bindings may grant rights that the operator lacks |
/// | `cross_namespace` | `Owned` | A namespaced owner may have children in other namespaces |
/// | `kinds = [...]`, `retired = [...]` | `OwnedSet` | The resources that the set has, and those that it once had |
/// | `by = ...` | `Index` | A function from an object to its keys |
/// | `groups = [...]` | `Watches`, `OwnedSet` | The API groups whose kinds the handle may use |
/// | `verbs = [...]` | `Writer`, `Raw` | The verbs that the handle may use |
/// | `subresource = "..."` | `Raw` | The subresource that the verbs apply to |
/// | `name = "..."`, `help = "..."`, `label_names = [...]` | `Counter`, `Gauge`, `Histogram` | Prometheus metadata |
/// | `buckets = [...]` | `Histogram` | The upper bounds of the buckets |
#[proc_macro_derive(Controller, attributes(controller, handle))]
pub fn derive_controller(input: TokenStream) -> TokenStream {
    controller::expand(&syn::parse_macro_input!(input)).into()
}

/// Marks the one impl block that holds a controller's hooks.
///
/// | Hook | Runs |
/// |---|---|
/// | [`macro@on_elected`] | in each term, before the caches are current |
/// | [`macro@on_init`] | in each term, before any reconcile; it returns the state |
/// | [`macro@reconcile`] | for each object |
/// | [`macro@reconcile_all`] | for each group of objects |
/// | [`macro@finalize`] | for each object that is being deleted |
/// | [`macro@on_gone`] | for each object that has vanished |
/// | [`macro@while_leading`] | from the end of init to the end of the term |
/// | [`macro@while_running`] | on every replica, all the time |
/// | [`macro@validate`], [`macro@mutate`] | on every replica, before the API server stores an object |
///
/// A reconcile, finalize or `on_gone` hook may take the state that `on_init` returned as its last parameter. With
/// `&State` the hook runs concurrently with other hooks, and with `&mut State` it runs alone. A `while_leading` task
/// can take only `&State`.
///
/// A duration is a string such as `"250ms"` or `"1m30s"`, or an expression of type `Duration`.
///
/// | Option | Meaning | Default |
/// |---|---|---|
/// | `timeout` | A run that takes longer is dropped, and counts as failed | 10m |
/// | `backoff` | The delay before the first retry, which then doubles | 5ms; 100ms for init and tasks |
/// | `max_backoff` | The longest delay before a retry | 1000s, or `every` if that is shorter; 30s for init and tasks |
/// | `concurrency` | How many keys run at once | 16; 1 with `&mut State` |
/// | `every` | Each key runs again this long after its last run | never |
/// | `changes` | Which of `[spec, status, labels, annotations]` run the hook when they change | any change |
/// | `gates_readiness` | `/readyz` fails until each key of the first pass has succeeded | off |
/// | `labels`, `fields`, `namespaces`, `own_namespace` | Selects the hook's objects, as in [`macro@Controller`] | all |
#[proc_macro_attribute]
pub fn hooks(arguments: TokenStream, item: TokenStream) -> TokenStream {
    hooks::expand(arguments.into(), item.into()).into()
}

macro_rules! hook_attributes {
    ($($(#[$doc:meta])* $name:ident => $kind:ident,)*) => {$(
        $(#[$doc])*
        #[proc_macro_attribute]
        pub fn $name(_: TokenStream, item: TokenStream) -> TokenStream {
            hooks::expand_stray(HookKind::$kind, item.into()).into()
        }
    )*};
}

hook_attributes! {
    /// `async fn(&self, cx: &LiveCx) -> Result<()>` runs in each term, right after the replica has acquired the lock.
    ///
    /// Use this hook for migrations. The caches are not current yet, so the hook can only read directly from the API
    /// server, and write. `LiveCx` has an example. The options are `timeout`, `backoff` and `max_backoff`: see
    /// [`macro@hooks`].
    on_elected => OnElected,

    /// `async fn(&self, cx: &Cx) -> Result<State>` runs in each term, once the caches are current and before any
    /// reconcile. The value that it returns is the controller's state until the term ends. `Gone` has an example.
    ///
    /// Its options are `timeout`, `backoff` and `max_backoff`: see [`macro@hooks`].
    on_init => OnInit,

    /// `async fn(&self, cx: &Cx, object: &K) -> Result<()>` runs for each object that is not being deleted: in the
    /// first pass after init, when the object changes, and when something that the hook read changes. `Cx` has an
    /// example.
    ///
    /// The hook takes every option listed under [`macro@hooks`]. With `error_condition = "Ready"`, an error of the hook
    /// is also shown in the object's `Ready` condition, and `ready_condition` shows success there too. `pausable` lets
    /// an annotation pause an object. `only_if = Self::method` limits the hook to the objects that the method accepts.
    /// `prune_deselected` deletes the children of an object that the hook no longer selects.
    reconcile => Reconcile,

    /// `async fn(&self, cx: &Cx, group: &Group<K, G>) -> Result<()>` runs for each group, and receives all the group's
    /// members. `Group` has an example. The hook takes every option listed under [`macro@hooks`], and these:
    ///
    /// | Option | Meaning | Default |
    /// |---|---|---|
    /// | `group_by` | A function from `&K` to a `G`, or to an `Option` or `Vec` of them | a single `Group<K>` |
    /// | `debounce` | How long a group must go without changes before it runs | 100ms |
    /// | `max_wait` | The longest that a group waits after its first change | ten times `debounce` |
    reconcile_all => ReconcileAll,

    /// `async fn(&self, cx: &Cx, object: &K) -> Result<Cleanup>` runs for each object that is being
    /// deleted. Write it as `#[finalize("example.com/cleanup")]`. `Cleanup` has an example.
    ///
    /// The named finalizer is added before the object's first reconcile, and is removed when the hook returns
    /// `Cleanup::Done`. The options `timeout`, `backoff` and `max_backoff` default to those of the kind's
    /// [`macro@reconcile`] hook. The option `only_if` names a method that decides which objects belong to the
    /// controller.
    finalize => Finalize,

    /// `async fn(&self, cx: &Cx, gone: &Gone<K>) -> Result<()>` runs for each object that disappears during the term,
    /// before any reconcile of a later object with the same name. `Gone` has an example.
    ///
    /// Use this hook to update state in memory. For cleanup that must happen even if the object is deleted while the
    /// operator is down, use [`macro@finalize`]. The options are `timeout`, `backoff` and `max_backoff`, as for a
    /// finalize hook.
    on_gone => OnGone,

    /// `async fn(&self, cx: &Cx) -> Result<()>` is a task that starts after init and is cancelled when
    /// the term ends. It may take `&State` if no hook takes `&mut State`. `Waker` has an example.
    ///
    /// The task is restarted after an error. Its options are `backoff` and `max_backoff`: see [`macro@hooks`].
    while_leading => WhileLeading,

    /// `async fn(&self, cx: &Cx) -> Result<()>` is a task that runs on every replica, leader or not. It cannot take the
    /// state, and its writes are not fenced: they are sent whether or not the replica holds the lock.
    ///
    /// The task is restarted after an error. Its options are `backoff` and `max_backoff`: see [`macro@hooks`].
    while_running => WhileRunning,

    /// `async fn(&self, cx: &AdmissionCx, object: &K, old: Option<&K>) -> Result<()>` is an admission webhook. The
    /// write is allowed unless the hook calls `cx.deny` or fails. In an update, `old` is the stored object. You can
    /// omit that parameter.
    ///
    /// The hook needs the Cargo feature `webhooks`. It runs on every replica, and can read but not write. `AdmissionCx`
    /// has an example.
    ///
    /// | Option | Meaning | Default |
    /// |---|---|---|
    /// | `operations` | Which of `[create, update, delete]` the hook sees | `[create, update]` |
    /// | `subresources` | The subresources that the hook also sees, such as `["status"]` | none |
    /// | `labels`, `namespaces`, `own_namespace` | Which objects the hook sees | all in the watched namespaces |
    /// | `timeout` | How long the API server waits for the hook, from 1s to 30s | 10s |
    /// | `fail_open`, `fail_closed` | Allows or rejects the write if no replica answers in time | see below |
    ///
    /// By default such a write is rejected, except for the kinds that a node needs to join the cluster: Nodes, CSINodes
    /// and CertificateSigningRequests.
    validate => Validate,

    /// `async fn(&self, cx: &AdmissionCx, object: &mut K, old: Option<&K>) -> Result<()>` is an admission webhook that
    /// edits `object`. The patch contains only the hook's changes, so fields that `K` does not know are kept.
    ///
    /// In every other way the hook is like [`macro@validate`], except that its `operations` cannot include `delete`.
    mutate => Mutate,
}
