//! An operator that is correct only as long as the framework keeps its guarantees.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use kube::api::ObjectMeta;
use operator_core::prelude::*;
use operator_scenarios::{Widget, WidgetStatus};
use parking_lot::Mutex;

/// The namespace of the children that can have no owner reference.
pub const ELSEWHERE: &str = "elsewhere";

/// What all replicas share: an outside system, and notes on how the hooks were called.
#[derive(Default)]
pub struct Outside {
    /// The UIDs of the Widgets that are registered.
    pub registered: BTreeSet<String>,
    pub violations: Vec<String>,
    /// The fencing token of the last outside call in each shard, with the number of shards.
    last_tokens: BTreeMap<(u32, u32), u64>,
    /// The same for each Widget, by its UID.
    widgets_tokens: BTreeMap<String, u64>,
    /// For each UID, the version that the last acknowledged status write has made.
    pub written: BTreeMap<String, u64>,
    /// The UIDs of the Widgets that the scenario has deleted.
    pub deleted: BTreeSet<String>,
    pub initialized: BTreeSet<u64>,
    /// The fencing token and the key of each run in progress.
    running: BTreeSet<(u64, String)>,
    passwords: u32,
}

pub type Shared = Arc<Mutex<Outside>>;

impl Outside {
    pub fn check(&mut self, holds: bool, violation: &str) {
        self.violations.extend((!holds).then(|| violation.to_owned()));
    }

    fn note_call(&mut self, cx: &Cx, uid: &str) {
        let shard = (cx.shard().index(), cx.shard().count());
        let last =
            self.last_tokens.insert(shard, token(cx)).max(self.widgets_tokens.insert(uid.into(), token(cx)));
        self.check(
            last <= Some(token(cx)),
            "G5: a term has called the outside system after a later term did",
        );
    }
}

pub fn token(cx: &Cx) -> u64 {
    cx.fencing_token().unwrap()
}

fn named(name: String, namespace: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name), namespace: Some(namespace.into()), ..ObjectMeta::default() }
}

/// Gives each Widget the lowest free number, in `status.seen`. `status.other` has the term's fencing token, and the UID
/// and the value that the status is meant for.
#[derive(Controller)]
struct Numberer(Cache<Widget>, StatusWriter<Widget>, Given<Shared>);

/// The number of each UID.
type Numbers = BTreeMap<String, String>;

#[hooks]
impl Numberer {
    #[on_init]
    async fn rebuild(&self, cx: &Cx) -> Result<Numbers> {
        self.2.lock().initialized.insert(token(cx));
        Ok(self
            .0
            .list(cx)
            .all()?
            .iter()
            .filter_map(|widget| Some((widget.uid()?, widget.seen()?.into())))
            .collect())
    }

    #[reconcile]
    async fn number(&self, cx: &Cx, widget: &Widget, numbers: &mut Numbers) -> Result<()> {
        let free = (1..)
            .map(|number: u32| number.to_string())
            .find(|number| numbers.values().all(|taken| taken != number));
        let number = numbers.entry(widget.uid().unwrap()).or_insert(free.unwrap()).clone();
        let subject = format!("{} {}", widget.uid().unwrap(), widget.spec.value);
        if widget
            .status
            .as_ref()
            .and_then(|status| status.other.as_ref())
            .is_some_and(|other| other.ends_with(&subject))
        {
            return Ok(());
        }
        let status =
            WidgetStatus { other: Some(format!("{} {subject}", token(cx))), ..WidgetStatus::seen(number) };
        Ok(self.1.set(cx, widget, status).await?)
    }

    #[on_gone]
    async fn free(&self, _: &Cx, widget: &Gone<Widget>, numbers: &mut Numbers) -> Result<()> {
        numbers.remove(widget.uid());
        Ok(())
    }
}

/// Gives each Widget a password, a ConfigMap for each shelf, and a ServiceAccount in another namespace.
#[derive(Controller)]
#[controller(sharded)]
struct Parent {
    secrets: Owned<Secret>,
    pages: Owned<ConfigMap>,
    #[handle(cross_namespace)]
    accounts: Owned<ServiceAccount>,
    outside: Given<Shared>,
}

#[hooks]
impl Parent {
    #[reconcile(ready_condition = "Ready")]
    async fn keep(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let (name, run) = (widget.name_any(), (token(cx), widget.name_any()));
        let password = {
            let outside = &mut *self.outside.lock();
            let (is_initialized, is_alone) =
                (outside.initialized.contains(&run.0), outside.running.insert(run.clone()));
            outside.check(is_initialized, "G1: a key has run before the init of its term");
            outside.check(is_alone, "G3: a key has run twice at once");
            outside.passwords += 1;
            [("password".into(), outside.passwords.to_string())].into()
        };
        let children = async {
            // The UID is in the name, since the garbage collector may not have removed a namesake's Secret yet.
            let metadata = named(format!("{name}-{}", widget.uid().unwrap()), "default");
            self.secrets
                .create_once(
                    cx,
                    widget,
                    Secret { metadata, string_data: Some(password), ..Secret::default() },
                )
                .await?;
            let page = |shelf| ConfigMap {
                metadata: named(format!("{name}-{shelf}"), "default"),
                ..ConfigMap::default()
            };
            for page in self.pages.apply_only(cx, widget, widget.spec.shelves.iter().map(page)).await? {
                let cached = self.pages.get(cx, Key::of(&*page))?;
                let version = |page: &ConfigMap| {
                    page.resource_version().and_then(|version| version.parse::<u64>().ok())
                };
                let is_current = cached.is_none_or(|cached| version(&cached) >= version(&page));
                self.outside.lock().check(is_current, "G12: the cache is older than a write");
            }
            let account =
                ServiceAccount { metadata: named(name.clone(), ELSEWHERE), ..ServiceAccount::default() };
            self.accounts.apply(cx, widget, account).await?;
            Ok(())
        };
        (children.await, self.outside.lock().running.remove(&run)).0
    }
}

/// Keeps the ConfigMap `group-<value>` with the names of the Widgets that have that value, while there are any.
#[derive(Controller)]
#[controller(sharded)]
struct Directory(Cache<ConfigMap>, Writer<ConfigMap>);

#[hooks]
impl Directory {
    #[reconcile_all(group_by = |widget: &Widget| widget.spec.value.clone(), debounce = "20ms")]
    async fn publish(&self, cx: &Cx, widgets: &Group<Widget, String>) -> Result<()> {
        let metadata = named(format!("group-{}", widgets.key()), "default");
        let data = Some(widgets.iter().map(|widget| (widget.name_any(), String::new())).collect());
        let page = ConfigMap { metadata, data, ..ConfigMap::default() };
        // An emptied group can run again after a failover, when the namespace may no longer match the selector.
        let old = self.0.get(cx, Key::of(&page)).map_err(|error| match error.kind() {
            operator_core::ErrorKind::NotWatched => Error::waiting("the namespace to be served"),
            _ => error.into(),
        });
        match old? {
            _ if !widgets.is_empty() => drop(self.1.apply(cx, page).await?),
            Some(old) => drop(self.1.delete(cx, &old).await?),
            None => {}
        }
        Ok(())
    }
}

/// Registers each Widget in the outside system for as long as the Widget exists.
#[derive(Controller)]
#[controller(sharded)]
struct Registrar(Given<Shared>);

impl Registrar {
    async fn call(&self, cx: &Cx, widget: &Widget, is_wanted: bool) -> Result<()> {
        let call = async {
            let (outside, uid) = (&mut *self.0.lock(), widget.uid().unwrap());
            outside.note_call(cx, &uid);
            Ok::<_, Error>(if is_wanted {
                outside.registered.insert(uid)
            } else {
                outside.registered.remove(&uid)
            })
        };
        cx.outside(if is_wanted { "register" } else { "unregister" }, call).await.map(drop)
    }
}

#[hooks]
impl Registrar {
    #[reconcile(changes = [spec])]
    async fn register(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.call(cx, widget, true).await
    }

    #[finalize("test.example.com/registered")]
    async fn unregister(&self, cx: &Cx, widget: &Widget) -> Result<Cleanup> {
        self.call(cx, widget, false).await.map(|()| Cleanup::Done)
    }
}

pub fn operator(outside: &Shared, controllers: u8) -> Operator {
    around::<Numberer>(outside, controllers)
}

/// An operator whose first controller is a `C`. Bit `n` of `controllers` says whether it has the `n`th of the
/// controllers that need no state.
pub fn around<C: Controller + operator_core::Hooks>(outside: &Shared, controllers: u8) -> Operator {
    let mut operator = Operator::new("keeper").crd::<Widget>().controller::<C>().given(outside.clone());
    let additions = [
        Operator::controller::<Parent>,
        Operator::controller::<Directory>,
        Operator::controller::<Registrar>,
    ];
    for (_, add) in additions.into_iter().enumerate().filter(|(bit, _)| controllers >> bit & 1 == 1) {
        operator = add(operator);
    }
    operator
}
