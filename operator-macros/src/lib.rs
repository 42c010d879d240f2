//! The macros of `operator-core`, which re-exports them. Use them from there.
//!
//! They parse, check and expand. Their output only implements public traits, and holds no logic.
//! After a mistake they still emit the user's items and a stub, so that it gives one error.

// In reading order.
mod options;

mod controller;
mod hooks;

use proc_macro::TokenStream;

use crate::hooks::kind::HookKind;

/// Makes a struct of handles a controller. Its hooks go in an impl block marked [`macro@hooks`].
///
/// | `#[controller(...)]` | Meaning |
/// |---|---|
/// | `name = "..."` | Its name in logs and in its field manager. The default is the struct's, in kebab-case |
/// | `every_replica` | It runs on every replica, leader or not, and its writes are not fenced |
/// | `spans_namespaces` | Its state covers all namespaces, so `--watch-namespace` is refused |
/// | `serial_group = "..."` | The controllers that share this name run one hook at a time between them |
///
/// | `#[handle(...)]` on a field | Of | Meaning |
/// |---|---|---|
/// | `labels = "..."`, `fields = "..."` | `Cache`, `Index`, `Owned` | Only the objects that match these selectors |
/// | `optional` | the same | The controller does not wait for the kind |
/// | `namespaces = [...]`, `own_namespace` | the same, and `Writer` | Only those in these namespaces, or in the operator's |
/// | `recreate` | `Owned` | `apply_only` replaces a child that holds no data, if the hook changes an immutable field |
/// | `by = ...` | `Index` | A function from an object to its keys |
/// | `verbs = [...]` | `Writer`, `Raw` | What it may do |
/// | `subresource = "..."` | `Raw` | What it does that to |
/// | `name = "..."`, `help = "..."`, `label_names = [...]` | `Counter`, `Gauge`, `Histogram` | How Prometheus knows it |
/// | `buckets = [...]` | `Histogram` | The upper bounds of its buckets |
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
/// A hook that runs after init may take the state as its last parameter. With `&State` it runs beside
/// others, and with `&mut State` it runs alone.
///
/// A duration is a string such as `"250ms"` or `"1m30s"`, or an expression of type `Duration`.
///
/// | Option | Meaning | Default |
/// |---|---|---|
/// | `timeout` | A run that takes longer is dropped, and counts as failed | 10m |
/// | `backoff` | The delay before the first retry, which then doubles | 5ms; 100ms for init and tasks |
/// | `max_backoff` | The longest such delay | 1000s, or `every` if that is shorter; 30s for init and tasks |
/// | `concurrency` | How many keys run at once | 16; 1 with `&mut State` |
/// | `every` | Each key runs again this long after its last run | never |
/// | `changes` | Which of `[spec, status, labels, annotations]` run the hook when they change | any change |
/// | `gates_readiness` | `/readyz` fails until each key of the first pass has succeeded | it does not wait |
/// | `labels`, `fields`, `namespaces`, `own_namespace` | Which objects the hook is for, as in [`macro@Controller`] | all |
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
    /// `async fn(&self, cx: &LiveCx) -> Result<()>` runs in each term, right after the lock is taken.
    ///
    /// The caches are not current yet, so it can only read live, and write. It is for migrations. `LiveCx` has an example.
    /// Its options are `timeout`, `backoff` and `max_backoff`: see [`macro@hooks`].
    on_elected => OnElected,

    /// `async fn(&self, cx: &Cx) -> Result<State>` runs in each term, once the caches are current and
    /// before any reconcile. What it returns is the controller's state until the term ends. `Gone` has an example.
    ///
    /// Its options are `timeout`, `backoff` and `max_backoff`: see [`macro@hooks`].
    on_init => OnInit,

    /// `async fn(&self, cx: &Cx, object: &K) -> Result<()>` runs for each object that is not being
    /// deleted: after init, when it changes, and when something that the hook read changes. `Cx` has an example.
    ///
    /// It takes every option of [`macro@hooks`]. With `error_condition = "Ready"`, its error also shows in
    /// that condition of the object.
    reconcile => Reconcile,

    /// `async fn(&self, cx: &Cx, group: &Group<K, G>) -> Result<()>` runs for each group, with all its
    /// members. `Group` has an example. It takes every option of [`macro@hooks`], and these:
    ///
    /// | Option | Meaning | Default |
    /// |---|---|---|
    /// | `group_by` | A function from `&K` to a `G`, or to an `Option` or `Vec` of them | one `Group<K>` of everything |
    /// | `debounce` | How long a group must be left alone before it runs | 100ms |
    /// | `max_wait` | How long after its first change it runs at the latest | ten debounces |
    reconcile_all => ReconcileAll,

    /// `async fn(&self, cx: &Cx, object: &K) -> Result<Cleanup>` runs for each object that is being
    /// deleted. Write it as `#[finalize("example.com/cleanup")]`. `Cleanup` has an example.
    ///
    /// That finalizer goes on before the object's first reconcile, and comes off when the hook returns
    /// `Cleanup::Done`. Its options are `timeout`, `backoff` and `max_backoff`, which default to those of the kind's
    /// [`macro@reconcile`].
    finalize => Finalize,

    /// `async fn(&self, cx: &Cx, gone: &Gone<K>) -> Result<()>` runs for each object that vanishes during
    /// the term, before any reconcile of a later object of the same name. `Gone` has an example.
    ///
    /// It is for state in memory. What must be cleaned up even if the operator is down needs
    /// [`macro@finalize`], whose options it has.
    on_gone => OnGone,

    /// `async fn(&self, cx: &Cx) -> Result<()>` is a task that starts after init and is cancelled when
    /// the term ends. It may take `&State` if no hook takes `&mut State`. `Waker` has an example.
    ///
    /// It starts again after an error. Its options are `backoff` and `max_backoff`: see [`macro@hooks`].
    while_leading => WhileLeading,

    /// `async fn(&self, cx: &Cx) -> Result<()>` is a task that runs on every replica, leader or not. It
    /// has no state, and its writes are not fenced.
    ///
    /// It starts again after an error. Its options are `backoff` and `max_backoff`: see [`macro@hooks`].
    while_running => WhileRunning,

    /// `async fn(&self, cx: &AdmissionCx, object: &K, old: Option<&K>) -> Result<()>` is an admission webhook. It
    /// lets the write through unless it calls `cx.deny` or fails. `old` is there in an update, and can be left out.
    ///
    /// It needs the feature `webhooks`. It runs on every replica, and can read but not write. `AdmissionCx` has an example.
    ///
    /// | Option | Meaning | Default |
    /// |---|---|---|
    /// | `operations` | Which of `[create, update, delete]` it sees | `[create, update]` |
    /// | `subresources` | Those that it sees too, such as `["status"]` | none |
    /// | `labels`, `namespaces`, `own_namespace` | Which objects it sees | all in the watched namespaces |
    /// | `timeout` | How long the API server waits for it, from 1s to 30s | 10s |
    /// | `fail_open` | The write goes through if no replica answers | it is refused |
    validate => Validate,

    /// `async fn(&self, cx: &AdmissionCx, object: &mut K, old: Option<&K>) -> Result<()>` is an admission webhook
    /// that edits `object`. Only what it changes is patched, so fields that `K` does not know stay.
    ///
    /// In all else it is like [`macro@validate`], but it cannot see a `delete`.
    mutate => Mutate,
}
