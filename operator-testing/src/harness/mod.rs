//! An operator with no cluster, stepped by a test.
//!
//! The operator is the real one, from its watches to its queues. Its requests pass the usual proxy to an
//! [`echo`] of the [`table`] of objects. A [`life`] runs it, and the [`history`] of its runs becomes [`Runs`].

mod echo;
mod history;
mod kinds;
mod life;
mod merge;
pub(crate) mod runs;
mod table;

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition, jiff::Timestamp,
};
use operator_core::{
    GroupKey, Kind, Operator,
    inspection::{self, Description, Inspector},
};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use self::{
    kinds::Kinds,
    life::{Life, World},
    runs::Runs,
    table::{Edit, Manager, Table},
};
use crate::{
    checks,
    error::{Context, Error, Result},
    naming::{self, Address, text_at},
    objects::MANAGER,
    proxy::{
        faults::{ActiveFault, Fault, Faults},
        reach_of,
        requests::{Request, Requests},
    },
};

/// Runs an operator's hooks with no cluster, in milliseconds.
///
/// The caches, the queues and the lifecycle are the real ones. Nothing runs between calls, and time passes only
/// in [`advance`](Self::advance), or where a step has to wait out a debounce or a hook's own sleep.
///
/// Writes are recorded, and show in the objects as they were sent. Nothing is validated, defaulted, authorized or
/// garbage-collected: that takes a [`Cluster`](crate::Cluster). Hooks cannot open sockets, so give them a
/// fake of any outside system.
///
/// ```
/// use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
/// use operator_core::prelude::*;
/// use operator_testing::Harness;
///
/// #[derive(Controller)]
/// struct Welcome(Owned<ConfigMap>);
///
/// #[hooks]
/// impl Welcome {
///     #[reconcile]
///     async fn greet(&self, cx: &Cx, namespace: &Namespace) -> Result<()> {
///         let mut page = ConfigMap::default();
///         (page.metadata.name, page.metadata.namespace) = (Some("welcome".into()), Some(namespace.name_any()));
///         self.0.apply(cx, namespace, page).await?;
///         Ok(())
///     }
/// }
///
/// let mut harness = Harness::new(|| Operator::new("welcome").controller::<Welcome>())?;
/// harness.apply(&serde_json::json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}))?;
/// assert_eq!(harness.reconcile::<Namespace>("shop")?.writes(), ["apply ConfigMap shop/welcome"]);
/// # Ok::<(), operator_testing::Error>(())
/// ```
///
/// An object is named as `namespace/name`, or by its name alone if it is in `default` or has no namespace.
pub struct Harness {
    make: Box<dyn Fn() -> Operator + Send>,
    description: Description,
    kinds: Kinds,
    world: World,
    life: Option<Arc<Life>>,
    second_pass: bool,
    last: Runs,
}

impl Harness {
    /// `operator` is called again for each [failover](Self::fail_over). It is an error if its declarations have a mistake.
    pub fn new(operator: impl Fn() -> Operator + Send + 'static) -> Result<Self> {
        let description = inspection::describe(&operator(), "default").cannot("run the operator")?;
        let (kinds, crds) = Kinds::of(&description);
        let (traffic, history, tokens) = Default::default();
        let world = World { table: Arc::new(Mutex::new(Table::new())), traffic, history, tokens };
        let mut harness = Self {
            make: Box::new(operator),
            description,
            kinds,
            world,
            life: None,
            second_pass: true,
            last: Runs::default(),
        };
        harness.apply_all(crds)?;
        Ok(harness)
    }

    /// Whether [`settle`](Self::settle) runs every key again and fails if that writes, as by default.
    #[must_use]
    pub fn second_pass(self, second_pass: bool) -> Self {
        Self { second_pass, ..self }
    }

    /// Creates or updates an object of any kind, status and all. Fields that the operator has set stay.
    ///
    /// The operator's CRDs, and those that it waits for, are there from the start. An optional kind is served
    /// from when its CRD or its first object is applied.
    pub fn apply(&mut self, object: &impl Serialize) -> Result {
        let mut object = naming::to_applicable(object)?;
        merge::drop_nulls(&mut object);
        let [api_version, kind, name] = naming::identity(&object)?;
        let namespace =
            Some(text_at(&object, "/metadata/namespace")).filter(|namespace| !namespace.is_empty());
        let mut kind = self.kinds.find(api_version, kind);
        let address = Address {
            group: naming::group_of(api_version).into(),
            namespace: kind.is_namespaced.then(|| namespace.unwrap_or("default").into()),
            plural: kind.plural.clone(),
            name: name.into(),
        };
        kind.is_custom &=
            !self.has::<CustomResourceDefinition>(&format!("{}.{}", address.plural, address.group));
        if kind.is_custom {
            self.apply(&kinds::crd_of(&kind))?;
        } else if naming::is_crd(&object) {
            self.kinds.learn(&object);
            object["status"] = kinds::established();
        }
        let manager = Manager { name: MANAGER.into(), to_status: false, is_apply: true };
        self.world.table.lock().edit(&address, Edit::Apply(manager, object));
        Ok(())
    }

    /// Applies each of `objects`, in order.
    pub fn apply_all<T: Serialize>(&mut self, objects: impl IntoIterator<Item = T>) -> Result {
        objects.into_iter().try_for_each(|object| self.apply(&object))
    }

    /// Deletes the object of that name. One with finalizers stays until they come off.
    pub fn delete<K: Kind>(&mut self, name: &str) -> Result {
        self.get_json::<K>(name)?;
        self.world.table.lock().edit(&Address::of::<K>(name, "default"), Edit::Delete);
        Ok(())
    }

    /// The object of that name. It is an error if there is none.
    pub fn get<K: Kind>(&self, name: &str) -> Result<K> {
        naming::decode(&self.get_json::<K>(name)?)
    }

    /// Whether there is an object of that name.
    pub fn has<K: Kind>(&self, name: &str) -> bool {
        self.get_json::<K>(name).is_ok()
    }

    /// Every object of the kind, in the order of namespaces and names.
    pub fn list<K: Kind>(&self) -> Result<Vec<K>> {
        let table = self.world.table.lock();
        table
            .objects()
            .filter(|(address, _)| address.is_of::<K>())
            .map(|(_, object)| naming::decode(object))
            .collect()
    }

    /// Runs `#[on_elected]` and `#[on_init]`, and no reconcile. Any other step does this first if need be, and
    /// leaves it out of what it returns.
    ///
    /// It is an error if one of them fails. The next step then tries again.
    pub fn init(&mut self) -> Result<Runs> {
        self.step(Purpose::Init, |_| Ok(()))
    }

    /// Runs the hooks for one object once, and for no other key: `#[reconcile]`, or as its state calls for,
    /// `#[finalize]` or `#[on_gone]`. It is an error if the run fails.
    pub fn reconcile<K: Kind>(&mut self, name: &str) -> Result<Runs> {
        let address = Address::of::<K>(name, "default");
        if !self.world.table.lock().changes.iter().any(|change| change.address == address) {
            self.get_json::<K>(name)?;
        }
        self.step(Purpose::Run, |inspector| {
            match inspector.step_object::<K>(address.namespace.as_deref(), &address.name) {
                true => Ok(()),
                false => Err(Error(format!(
                    "no running controller has a `reconcile`, `finalize` or `on_gone` hook for {}",
                    K::kind(&())
                ))),
            }
        })
    }

    /// As [`reconcile`](Self::reconcile), for the `Group<K, G>` with that key. For a `Group<K>` the key is `()`.
    pub fn reconcile_all<K: Kind, G: GroupKey>(&mut self, key: &G) -> Result<Runs> {
        self.step(Purpose::Run, |inspector| match inspector.step_group::<K, G>(key) {
            true => Ok(()),
            false => {
                let group = format!("Group<{}, {}>", K::kind(&()), std::any::type_name::<G>());
                Err(Error(format!("no running controller has a hook for a `{group}`")))
            }
        })
    }

    /// Runs every key that has a reason to, until there is nothing left to do but wait for a timer.
    ///
    /// Backoffs are cut short. It fails if a key or an init keeps failing, or if a key loops. Then it runs every
    /// key once more, and fails if that [second pass](Self::second_pass) writes anything.
    pub fn settle(&mut self) -> Result<Runs> {
        let runs = self.drive(Purpose::Run, |life| async move {
            life.inspector.set_stepping(false);
            life.come_to_rest().await
        })?;
        if self.second_pass {
            let history = self.world.history.clone();
            self.drive(Purpose::Run, |life| async move {
                life.inspector.pass_again();
                life.come_to_rest().await?;
                checks::second_pass(&history.auditor.findings())
            })?;
        }
        self.last = runs.clone();
        Ok(runs)
    }

    /// Lets just this much time pass, and runs whatever is or falls due. A run that fails is no error here.
    ///
    /// Hooks see it in tokio's timers and in `cx.now()`.
    pub fn advance(&mut self, time: Duration) -> Result<Runs> {
        self.drive(Purpose::Advance, move |life| async move {
            life.inspector.set_stepping(false);
            life.quiet().await?;
            life.unless_looping(tokio::time::sleep(time)).await?;
            life.quiet().await.map(drop)
        })
    }

    /// Crashes the operator, with its state, its queues and its timers. A new one takes over, and [inits](Self::init).
    pub fn fail_over(&mut self) -> Result<Runs> {
        self.life = None;
        self.world.history.take();
        self.init()
    }

    /// The time on the harness's clock.
    pub fn now(&self) -> Timestamp {
        self.world.table.lock().now
    }

    /// What the last step did, even if it ended in an error.
    pub fn last_runs(&self) -> &Runs {
        &self.last
    }

    /// As [`Cluster::requests`](crate::Cluster::requests).
    pub fn requests(&self, requests: Requests) -> Vec<Request> {
        self.world.traffic.requests(&requests)
    }

    /// As [`Cluster::inject`](crate::Cluster::inject). A delay is in the harness's time.
    pub fn inject(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.world.traffic.faults.inject(requests, fault, Faults::EVERY)
    }

    /// As [`Cluster::inject_once`](crate::Cluster::inject_once).
    pub fn inject_once(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.world.traffic.faults.inject(requests, fault, 0..1)
    }

    fn get_json<K: Kind>(&self, name: &str) -> Result<serde_json::Value> {
        let object = self.world.table.lock().get(&Address::of::<K>(name, "default")).cloned();
        object.ok_or_else(|| naming::missing::<K>(name, "default", &self.list().unwrap_or_default()))
    }

    /// Runs init if need be, and then just the keys that `start` names.
    fn step(&mut self, purpose: Purpose, start: impl FnOnce(&Inspector) -> Result + Send) -> Result<Runs> {
        let history = self.world.history.clone();
        self.drive(purpose, move |life| async move {
            life.inspector.set_stepping(true);
            let is_over = |status: &inspection::Status| Ok(status.is_idle || history.has_failure());
            life.run_until(is_over).await?;
            if !history.has_failure() {
                start(&life.inspector)?;
                life.run_until(is_over).await?;
            }
            if history.has_failure() { Err(Error("a hook failed".into())) } else { Ok(()) }
        })
    }

    fn drive<Step>(&mut self, purpose: Purpose, step: impl FnOnce(Arc<Life>) -> Step + Send) -> Result<Runs>
    where
        Step: Future<Output = Result> + Send,
    {
        self.world.traffic.faults.check_aims(|| reach_of([&self.description]))?;
        let hides_init = self.life.is_none() && purpose != Purpose::Init;
        let life = match &self.life {
            Some(life) => life.clone(),
            None => self
                .life
                .insert(Arc::new(Life::begin((self.make)(), &self.description, &self.world)?))
                .clone(),
        };
        let World { table, history, .. } = &self.world;
        let result = life.drive(async {
            let (began, then) = (Instant::now(), table.lock().now);
            let objects = table.lock().objects().count();
            history.begin_step(purpose == Purpose::Advance, objects);
            let result = step(life.clone()).await;
            table.lock().now = then.checked_add(began.elapsed()).unwrap_or(then);
            result
        });
        self.last = history.take();
        if hides_init && result.is_ok() {
            self.last.0.retain(|run| !matches!(&*run.title, "on_elected" | "on_init"));
        }
        result.map(|()| self.last.clone()).map_err(|error| self.with_evidence(error, &life))
    }

    fn with_evidence(&self, Error(mut message): Error, life: &Life) -> Error {
        let problems = life.inspector.status(&[]).problems;
        if !problems.is_empty() {
            message += &format!("\n\nThe last errors:\n- {}", problems.join("\n- "));
        }
        let story = self.last.to_string();
        let lines = Vec::from_iter(story.lines());
        if let Some(last) = lines.get(lines.len().saturating_sub(30)..).filter(|last| !last.is_empty()) {
            message += &format!("\n\nThe last runs:\n{}", last.join("\n"));
        }
        if message.contains("IO is disabled") {
            message += "\n\nA hook cannot open a socket in a harness, whose time is not real. Give it a fake, or use a `Cluster`";
        }
        Error(message)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Init,
    Run,
    Advance,
}

impl fmt::Debug for Harness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Harness").field("operator", &self.description.name).finish_non_exhaustive()
    }
}
