//! [`Operator`], and the command line of its binary.

mod binary;
mod check;
mod flags;
pub mod inspection;
mod kubeconfig;
mod logging;
mod observing;
mod requirements;
mod signals;
mod subcommands;
mod webhooks;

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    cache::catalog::{Caches, Namespaces},
    client::{connect::Connector, http::Distance, pacer::Pacer},
    controller::{Controller, Hooks, blueprint::Blueprint, registry::blueprints_of},
    election::Lock,
    follow::follow_all,
    handle::Declarations,
    install::schema::crd_of,
    observe::{self, Scene, audit},
    runtime::{
        activity::Activity,
        supervisor::{Candidacy, Patience, Process},
    },
    telemetry::Telemetry,
    vocabulary::{backoff::LONGEST_DELAY, kind::KindInfo, names},
    webhook_server,
};

/// Why an operator could not start, or had to stop.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct RunError(String);

/// A set of controllers that run in one process, under one lock.
///
/// The settings made here are defaults: in [`main`](Self::main), a flag overrides each.
#[must_use = "an operator does nothing until `main` or `run` is called"]
pub struct Operator {
    name: String,
    declarations: Declarations,
    blueprints: Vec<Arc<Blueprint>>,
    crds: Vec<CustomResourceDefinition>,
    candidacy: Candidacy,
    leader_elect: bool,
    watched: BTreeSet<String>,
    patience: Patience,
    activity: Arc<Activity>,
    observing: observe::Settings,
    webhooks: webhook_server::Settings,
    kube_api_qps: f64,
    kube_api_burst: u32,
}

impl Operator {
    /// `name` names the lock and starts each field manager. The cluster remembers it, so it should not
    /// change.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            declarations: Declarations::default(),
            blueprints: Vec::new(),
            crds: Vec::new(),
            candidacy: Candidacy { lock: Lock::new(&name), warm_standby: true, exit_on_loss: false },
            leader_elect: true,
            watched: BTreeSet::new(),
            // Unless a write is left with no reply, this fits in the 30 s that Kubernetes gives a pod.
            patience: Patience {
                grace_period: Duration::from_secs(20),
                init_deadline: Duration::from_mins(2),
            },
            activity: Arc::default(),
            observing: observe::Settings::default(),
            webhooks: webhook_server::Settings::default(),
            kube_api_qps: 0.0,
            kube_api_burst: 30,
            name,
        }
    }

    /// Adds a CRD to those that `crds` and `manifests` print. The operator never installs it.
    ///
    /// Its schema is kube's, tightened so that it refuses what the Rust type would, such as a `u32` that is too large.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        match crd_of::<K>() {
            Ok(crd) if self.crds.contains(&crd) => {}
            Ok(crd) if self.crds.iter().any(|known| known.metadata.name == crd.metadata.name) => {
                let problem = format!(
                    "two types make the CRD {}. Pass only the stored one to `Operator::crd`, and another version to `Operator::crd_version`",
                    K::crd_name()
                );
                self.declarations.problems.push(problem);
            }
            Ok(crd) => self.crds.push(crd),
            Err(problem) => self.declarations.problems.push(problem),
        }
        self
    }

    /// Adds a controller. Init hooks run in the order of these calls.
    pub fn controller<C: Controller + Hooks>(mut self) -> Self {
        if self.blueprints.iter().any(|blueprint| blueprint.name == C::NAME) {
            let problem = format!(
                "two controllers are called `{}`. Rename one with `#[controller(name = \"...\")]`",
                C::NAME
            );
            self.declarations.problems.push(problem);
        }
        self.blueprints.extend(blueprints_of::<C>(&mut self.declarations).into_iter().map(Arc::new));
        self
    }

    /// Passes `value` to every [`Given<T>`](crate::Given) and [`Flags<T>`](crate::Flags) field.
    pub fn given<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.declarations.values.give(value);
        self
    }

    /// The lock to compete for. Its namespace is the operator's own. The default is a Lease with the
    /// operator's name.
    pub fn lock(mut self, lock: Lock) -> Self {
        self.candidacy.lock = lock;
        self
    }

    /// Whether to hold an election, as by default. Without one, only one replica may ever run.
    pub fn leader_elect(self, leader_elect: bool) -> Self {
        Self { leader_elect, ..self }
    }

    /// Whether a standby keeps its caches in sync, as by default. That costs memory, and makes a
    /// hand-over quick.
    pub fn warm_standby(mut self, warm: bool) -> Self {
        self.candidacy.warm_standby = warm;
        self
    }

    /// Whether to stop with an error when the lock is lost. By default the replica campaigns again.
    pub fn exit_on_loss(mut self, exit: bool) -> Self {
        self.candidacy.exit_on_loss = exit;
        self
    }

    /// Adds a namespace to watch. By default all are. Cluster-scoped kinds are always watched.
    pub fn watch_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.watched.insert(namespace.into());
        self
    }

    /// How long a cancelled hook may go on before it is aborted. The default is 20 s. After the lock
    /// is lost it is shorter, so that no hook outlasts the lease.
    pub fn grace_period(mut self, grace_period: Duration) -> Self {
        self.patience.grace_period = grace_period.min(LONGEST_DELAY);
        self
    }

    /// How long an init hook may keep failing before the replica steps down. The default is 2 minutes.
    pub fn init_deadline(mut self, deadline: Duration) -> Self {
        self.patience.init_deadline = deadline;
        self
    }

    /// How many requests it sends in a second, in the long run. The election's, and the questions about its
    /// rights, are not counted. By default, or with 0, there is no limit but the API server's own.
    pub fn kube_api_qps(self, kube_api_qps: f64) -> Self {
        Self { kube_api_qps, ..self }
    }

    /// How many requests may go at once under [`kube_api_qps`](Self::kube_api_qps). The default is 30.
    pub fn kube_api_burst(self, kube_api_burst: u32) -> Self {
        Self { kube_api_burst, ..self }
    }

    /// Runs the operator inside another program, until `shutdown` ends or a fatal error occurs.
    ///
    /// It reads no command line, handles no signal and sets up no logging. It takes a configuration
    /// rather than a client, because the election and each term need clients of their own.
    pub async fn run(self, config: kube::Config, shutdown: impl Future<Output = ()>) -> Result<(), RunError> {
        let connector = Connector::new(config, &self.name);
        self.run_hooks_on(Handle::current(), connector, shutdown).await
    }

    async fn run_hooks_on(
        mut self,
        hook_runtime: Handle,
        connector: Connector,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), RunError> {
        self.read_flags_from_environment().and_then(|()| self.check()).map_err(RunError)?;
        let stop = CancellationToken::new();
        let forward_shutdown = async {
            shutdown.await;
            tracing::info!("shutting down");
            stop.cancel();
            std::future::pending().await
        };
        tokio::select! {
            never = forward_shutdown => never,
            result = self.supervise(hook_runtime, connector, stop.clone()) => result.map_err(RunError),
        }
    }

    async fn supervise(
        self,
        hook_runtime: Handle,
        connector: Connector,
        shutdown: CancellationToken,
    ) -> Result<(), String> {
        let own: Arc<str> = self.namespace_or(connector.default_namespace()).into();
        let (outline, rights, needs_a_leader) = (self.outline(), self.rights(&own), self.needs_a_leader());
        #[cfg(feature = "webhooks")]
        let wiring = self.wiring(&own);
        let Self { name, declarations, blueprints, candidacy, .. } = self;
        let remedy = format!("Grant the roles that `{name} rbac --namespace {own}` prints");
        declarations.values.fill()?;
        let pacer = match self.kube_api_qps {
            0.0 => Pacer::default(),
            per_second => Pacer::limited(Duration::from_secs(1).div_f64(per_second), self.kube_api_burst),
        };
        let connector = connector.paced_by(pacer);
        let (followers, feeds) = tokio::sync::mpsc::unbounded_channel();
        let namespaces = Namespaces { own, watched: self.watched };
        let process = Process {
            caches: Arc::new(Caches::new(name.as_str().into(), declarations.catalog, namespaces, followers)),
            switchboard: declarations.switchboard,
            managers: blueprints.iter().map(|blueprint| blueprint.manager(&name)).collect(),
            connector,
            patience: self.patience,
            activity: self.activity,
            telemetry: Arc::new(Telemetry::new(self.observing.status.is_somewhere())),
            needs_a_leader,
            shutdown,
            hook_runtime,
        };

        let (activity, caches) = (process.activity.clone(), process.caches.clone());
        let _ = activity.caches.set(caches.clone());
        let (mut registry, telemetry) = (declarations.families.registry, process.telemetry.clone());
        process.connector.meter.register(&mut registry);
        // They are served first and stopped last, since a list or a last write may need them.
        #[cfg(feature = "webhooks")]
        let webhooks = webhook_server::serve::start(
            declarations.webhooks,
            self.webhooks,
            wiring,
            &process,
            &mut registry,
        )?;
        let grace_period = self.patience.grace_period;
        let scene = Scene {
            outline,
            blueprints: blueprints.clone(),
            activity: activity.clone(),
            caches,
            telemetry,
            grace_period,
        };
        let _server = observe::serve(self.observing, scene, registry)?;
        let contact = process.shutdown.run_until_cancelled(make_contact(&process.connector));
        let Some(version) = contact.await.transpose()? else { return Ok(()) };
        tracing::info!("{name} is connected to Kubernetes {version} at {}", process.connector.server());

        let api = process.connector.paced_by(Pacer::default()).client()?;
        let audit = (api.distance == Distance::Remote)
            .then(|| audit::keep_checking(api, rights, process.connector.meter.clone(), activity, remedy));
        let _audit = audit.map(|audit| AbortOnDropHandle::new(tokio::spawn(audit)));
        let followers = follow_all(process.caches.clone(), feeds, process.connector.client()?);
        let _followers = AbortOnDropHandle::new(tokio::spawn(followers));
        let result = process.supervise(blueprints, self.leader_elect.then_some(candidacy)).await;
        #[cfg(feature = "webhooks")]
        if let Some(webhooks) = webhooks {
            webhooks.finish().await;
        }
        result
    }

    /// Gives each `Flags<T>` that has no value yet its defaults and environment variables.
    fn read_flags_from_environment(&mut self) -> Result<(), String> {
        let values = &mut self.declarations.values;
        let matches =
            values.augment(clap::Command::new(self.name.clone()))?.try_get_matches_from([&self.name]);
        matches.and_then(|matches| values.parse(&matches)).map_err(|error| error.render().to_string())
    }

    /// Finds every mistake that needs no cluster to find.
    fn check(&self) -> Result<(), String> {
        let mut problems = self.declarations.problems.clone();
        if names::is_label(&self.name) {
            problems.extend(self.candidacy.lock.check().err().map(|error| error.to_string()));
        } else {
            problems.push(format!("an operator cannot be called {:?}. {}", self.name, names::LABEL_RULE));
        }
        if !is_rate(self.kube_api_qps) || self.kube_api_burst == 0 {
            problems.push(format!("the rate limit is not valid. {RATE_RULE}, and a burst of 1 or more"));
        }
        if !self.declarations.webhooks.is_empty()
            && self.name.starts_with(|first: char| first.is_ascii_digit())
        {
            problems.push("the Service of its webhooks has the operator's name, which must therefore start with a letter".into());
        }
        if self.blueprints.is_empty() && self.declarations.webhooks.is_empty() {
            problems.push("the operator has no controller. Add one with `Operator::controller`".into());
        }
        for namespace in self.watched.iter().filter(|namespace| !names::is_label(namespace)) {
            problems.push(format!("cannot watch the namespace {namespace:?}. {}", names::LABEL_RULE));
        }
        if let Some(spanning) =
            self.blueprints.iter().find(|blueprint| blueprint.spans_namespaces && !self.watched.is_empty())
        {
            problems.push(format!(
                "--watch-namespace cannot be used: the state of the controller `{}` spans namespaces, so it must see \
                 them all. Remove the flag, or unset WATCH_NAMESPACE",
                spanning.name
            ));
        }
        if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
    }
}

const RATE_RULE: &str = "Use 0 for no limit, or 0.001 or more requests a second";

fn is_rate(per_second: f64) -> bool {
    per_second == 0.0 || per_second >= 0.001
}

async fn make_contact(connector: &Connector) -> Result<String, String> {
    connector.client()?.server_version().await.map_err(|failure| {
        let action = format_args!("reach the API server at {}", connector.server());
        let error = failure.to_error(action, &KindInfo::of::<CustomResourceDefinition>());
        let remedy = ". Check that the cluster is running, or choose another with --kubeconfig or --context";
        format!("{error}{}", if failure.code() == Some(401) { "" } else { remedy })
    })
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("name", &self.name).finish_non_exhaustive()
    }
}
