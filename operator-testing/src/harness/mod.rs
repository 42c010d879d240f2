//! Runs an operator with no cluster, one step at a time.
//!
//! The operator is the real one, including its watches and work queues. Its requests pass through the same proxy as on
//! a cluster, and the [model](crate::model) answers them. [`life`] runs the operator on a [`machine`], and [`history`]
//! records its runs as [`Runs`]. The methods with which a test reads and changes objects are in [`objects`].

mod history;
mod kinds;
mod life;
mod machine;
mod objects;
pub(crate) mod runs;

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use operator_core::{
    GroupKey, Kind, Operator,
    inspection::{self, Description, Inspector},
};

use self::{
    life::{Life, World},
    runs::Runs,
};
use crate::{
    checks,
    error::{Context, Error, Result},
    model::Model,
    naming::Address,
    proxy::{
        faults::{ActiveFault, Fault, Faults},
        reach_of,
        requests::{Request, Requests},
    },
};

/// Runs an operator's hooks with no cluster, in milliseconds.
///
/// The caches, the work queues and the lifecycle are the real ones. The operator runs only while the test is calling a
/// step, such as [`reconcile`](Self::reconcile) or [`settle`](Self::settle). Time passes only in
/// [`advance`](Self::advance), or when a step has to wait for a debounce or for a hook that sleeps.
///
/// A model of the API server answers the requests. It merges, validates, defaults and collects garbage as a real server
/// does, and calls the operator's webhooks. It lacks most defaults and validation of built-in kinds, and gives the
/// operator every right: use a [`Cluster`](crate::Cluster) to test those. Hooks cannot open sockets, so give them a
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
/// Name an object as `namespace/name`. The name alone is enough if the object is in `default` or is cluster-scoped.
pub struct Harness {
    make: Box<dyn Fn() -> Operator + Send>,
    description: Description,
    world: World,
    life: Option<Arc<Life>>,
    second_pass: bool,
    last: Runs,
}

impl Harness {
    /// Creates a harness for the operator that `operator` returns. The function is called again for each
    /// [failover](Self::fail_over). Fails if the operator's declarations have a mistake.
    pub fn new(operator: impl Fn() -> Operator + Send + 'static) -> Result<Self> {
        let description = inspection::describe(&operator(), "default").cannot("run the operator")?;
        // Timestamps in objects have whole seconds, so the clock starts on a whole second.
        let model =
            Model::new(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default(), true);
        model.create_namespace(&description.namespace);
        let (crds, (traffic, history, tokens)) = (kinds::first_crds(&description)?, Default::default());
        let world = World { model: Arc::new(model), traffic, history, tokens };
        let mut harness = Self {
            make: Box::new(operator),
            description,
            world,
            life: None,
            second_pass: true,
            last: Runs::default(),
        };
        harness.apply_all(crds)?;
        if harness.description.webhooks.is_some() {
            harness.life()?;
        }
        Ok(harness)
    }

    /// Sets whether [`settle`](Self::settle) runs every key once more, and fails if that second pass writes anything.
    /// The default is `true`.
    #[must_use]
    pub fn second_pass(self, second_pass: bool) -> Self {
        Self { second_pass, ..self }
    }

    /// Runs the `#[on_elected]` and `#[on_init]` hooks, and no reconcile. Any other step runs these hooks first if they
    /// have not run yet, and leaves them out of the `Runs` that it returns.
    ///
    /// Returns an error if one of the hooks fails. The next step then tries the hook again.
    pub fn init(&mut self) -> Result<Runs> {
        self.step(Purpose::Init, |_| Ok(()))
    }

    /// Runs the hooks for one object once, and runs no other key. Depending on the object's state, the hook is
    /// `#[reconcile]`, `#[finalize]` or `#[on_gone]`. Returns an error if the run fails.
    pub fn reconcile<K: Kind>(&mut self, name: &str) -> Result<Runs> {
        let address = Address::of::<K>(name, "default");
        if !self.world.model.store().changes_after(0).iter().any(|change| change.address == address) {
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

    /// Runs the hook for the `Group<K, G>` with this key once, as [`reconcile`](Self::reconcile) does for an object.
    /// For a `Group<K>` the key is `()`.
    pub fn reconcile_all<K: Kind, G: GroupKey>(&mut self, key: &G) -> Result<Runs> {
        self.step(Purpose::Run, |inspector| match inspector.step_group::<K, G>(key) {
            true => Ok(()),
            false => {
                let group = format!("Group<{}, {}>", K::kind(&()), std::any::type_name::<G>());
                Err(Error(format!("no running controller has a hook for a `{group}`")))
            }
        })
    }

    /// Runs every key that has a reason to run, until the operator has nothing left to do but wait for a timer.
    ///
    /// The backoffs of failed keys are cut short. Fails if a key or an init hook keeps failing, or if a key loops. Once
    /// the operator has settled, this runs every key once more, and fails if that [second pass](Self::second_pass)
    /// writes anything.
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

    /// Moves the clock forward by exactly `time`, and runs whatever is due or becomes due. The step succeeds even if a
    /// run fails.
    ///
    /// Hooks see the new time in tokio's timers and in `cx.now()`.
    pub fn advance(&mut self, time: Duration) -> Result<Runs> {
        self.drive(Purpose::Advance, move |life| async move {
            life.inspector.set_stepping(false);
            life.quiet().await?;
            life.unless_looping(tokio::time::sleep(time)).await?;
            life.quiet().await.map(drop)
        })
    }

    /// Crashes the operator, which loses its state, its work queues and its timers. A new replica takes over, and runs
    /// its [init hooks](Self::init).
    pub fn fail_over(&mut self) -> Result<Runs> {
        self.life = None;
        self.world.history.take();
        self.init()
    }

    /// The time on the harness's clock.
    pub fn now(&self) -> Timestamp {
        self.world.model.now()
    }

    /// Returns the runs of the last step, even if that step returned an error.
    pub fn last_runs(&self) -> &Runs {
        &self.last
    }

    /// Returns the operator's requests that match `requests`, as [`Cluster::requests`](crate::Cluster::requests) does.
    pub fn requests(&self, requests: Requests) -> Vec<Request> {
        self.world.traffic.requests(&requests)
    }

    /// Applies `fault` to every matching request, as [`Cluster::inject`](crate::Cluster::inject) does. A delay is
    /// measured on the harness's clock.
    pub fn inject(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.world.traffic.faults.inject(requests, fault, Faults::EVERY)
    }

    /// Applies `fault` to the next matching request, as [`Cluster::inject_once`](crate::Cluster::inject_once) does.
    pub fn inject_once(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.world.traffic.faults.inject(requests, fault, 0..1)
    }

    /// Starts the operator, unless it is running.
    fn life(&mut self) -> Result<Arc<Life>> {
        if let Some(life) = &self.life {
            return Ok(life.clone());
        }
        Ok(self.life.insert(Arc::new(Life::begin((self.make)(), &self.description, &self.world)?)).clone())
    }

    /// Runs the init hooks if they have not run yet, and then only the keys that `start` releases.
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
        let (life, World { model, history, .. }) = (self.life()?, &self.world);
        let hides_init = !life.machine.may_lead.is_cancelled() && purpose != Purpose::Init;
        life.machine.may_lead.cancel();
        let objects = model.store().objects().len();
        let result = life.drive(async {
            history.begin_step(purpose == Purpose::Advance, objects);
            step(life.clone()).await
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
