//! Starting an [`Operator`]: its clients, caches and servers, and then its supervisor.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::Lease,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use tokio::{runtime::Handle, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::Operator;
use crate::{
    cache::catalog::{Caches, Namespaces},
    client::{
        api::Failure,
        connect::Connector,
        http::{Distance, HttpApi},
        pacer::Pacer,
    },
    election::{Lock, Namesakes},
    follow::follow_all,
    install::rights::Rights,
    observe::{self, Scene, audit},
    runtime::supervisor::Process,
    supervision::Supervision,
    telemetry::Telemetry,
    vocabulary::{backoff::Backoff, cluster_error::ErrorKind, kind::KindInfo, need::Need},
};

/// How often the first request is sent to a server that is overloaded or failing. That takes about a minute.
const TRIES_AT_CONTACT: u32 = 10;

/// Why an operator could not start, or had to stop.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct RunError(String);

impl Operator {
    /// Runs the operator inside another program, until `shutdown` ends or a fatal error occurs.
    ///
    /// It reads no command line, handles no signal and sets up no logging. It takes a configuration
    /// rather than a client, because the election and each term need clients of their own.
    pub async fn run(self, config: kube::Config, shutdown: impl Future<Output = ()>) -> Result<(), RunError> {
        let connector = Connector::new(config, &self.name);
        self.run_hooks_on(Handle::current(), connector, shutdown).await
    }

    pub(super) async fn run_hooks_on(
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
        let may_have_a_deployed_copy = self.contested_lock().is_some_and(|lock| lock.namespace.is_none())
            && std::env::var_os("KUBERNETES_SERVICE_HOST").is_none();
        let Self { name, mut declarations, blueprints, mut candidacy, .. } = self;
        declarations.needs.iter().filter_map(Need::kind).for_each(|kind| declarations.catalog.note_use(kind));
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
            own_crds: self.crds.into_iter().filter_map(|crd| crd.metadata.name).collect(),
            connector,
            patience: self.patience,
            activity: self.activity,
            telemetry: Arc::new(Telemetry::new(self.observing.status.is_somewhere())),
            needs_a_leader,
            shutdown,
            supervision: Supervision::default(),
            hook_runtime,
        };

        let (activity, caches) = (process.activity.clone(), process.caches.clone());
        let _ = activity.caches.set(caches.clone());
        let (mut registry, telemetry) = (declarations.families.registry, process.telemetry.clone());
        process.connector.meter.register(&mut registry);
        // They are served first and stopped last, since a list or a last write may need them.
        #[cfg(feature = "webhooks")]
        let webhooks = crate::webhook_server::serve::start(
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
        let _server = observe::serve(self.observing, scene, registry, process.supervision.clone())?;
        let contact = process.shutdown.run_until_cancelled(make_contact(&process.connector));
        let Some(version) = contact.await.transpose()? else { return Ok(()) };
        tracing::info!("{name} is connected to Kubernetes {version} at {}", process.connector.server());

        let api = process.connector.paced_by(Pacer::default()).client()?;
        let mut tasks = JoinSet::new();
        if may_have_a_deployed_copy {
            let joined =
                share_the_lock_of_any_deployed_copy(&process, api.clone(), &mut candidacy.lock, &mut tasks);
            process.shutdown.run_until_cancelled(joined).await.transpose()?;
        }
        if api.distance == Distance::Remote {
            let audit = audit::keep_checking(api, rights, process.connector.meter.clone(), activity, remedy);
            tasks.spawn(process.supervision.guard("checks the rights", audit));
        }
        let followers = follow_all(process.caches.clone(), feeds, process.connector.client()?);
        tasks.spawn(process.supervision.guard("runs the watches", followers));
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
        matches.and_then(|matches| values.parse(&matches)).map_err(|error| {
            let said = error.render().to_string();
            let problem = said.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            format!("{problem}\nOnly `Operator::main` reads a command line. Pass the flags' struct to `Operator::given`")
        })
    }
}

/// For a process outside a pod that was given no namespace. It fails the process if a copy comes to lead under another lock.
async fn share_the_lock_of_any_deployed_copy(
    process: &Process,
    api: HttpApi,
    lock: &mut Lock,
    tasks: &mut JoinSet<()>,
) -> Result<(), String> {
    let (rights, own) = (Rights::to_watch_all_leases(&lock.name), &*process.caches.namespaces.own);
    let lacking = patiently(|| api.lacking(&rights, None)).await.map_err(|failure| {
        let error =
            failure.to_error("ask for the right to look for a deployed copy", &KindInfo::of::<Lease>());
        format!("{error}. Try again, or pass --namespace to say where the lock is")
    })?;
    if !lacking.each().is_empty() {
        return Ok(());
    }
    let namesakes = Namesakes::new(api, &lock.name);
    let chosen = namesakes.choose(own).await?;
    if chosen != own {
        tracing::info!(
            "a copy of this operator has left a lock in the namespace {chosen}, so this one takes that. --namespace overrides this"
        );
    }
    lock.namespace = Some(chosen.clone());
    let supervision = process.supervision.clone();
    let watch = async move { supervision.fail(namesakes.rival(&chosen).await) };
    tasks.spawn(process.supervision.guard("looks for other locks", watch));
    Ok(())
}

/// Asks again while the server answers that it is overloaded or failing.
async fn patiently<T, Answer: Future<Output = Result<T, Failure>>>(
    ask: impl Fn() -> Answer,
) -> Result<T, Failure> {
    for tries in 1..TRIES_AT_CONTACT {
        match ask().await {
            Err(failure) if failure.code().is_some_and(|code| code >= 429) => {
                let delay = Backoff::INIT.delay(tries);
                let code = failure.code().unwrap_or_default();
                tracing::warn!("the API server answers with {code}. Trying again in {delay:.1?}");
                tokio::time::sleep(delay).await;
            }
            answer => return answer,
        }
    }
    ask().await
}

pub(super) async fn make_contact(connector: &Connector) -> Result<String, String> {
    let api = connector.client()?;
    patiently(|| api.server_version()).await.map_err(|failure| {
        let action = format_args!("reach the API server at {}", connector.server());
        let error = failure.to_error(action, &KindInfo::of::<CustomResourceDefinition>());
        let remedy = ". Check that the cluster is running, or choose another with --kubeconfig or --context";
        format!("{error}{}", if error.kind() == ErrorKind::Forbidden { "" } else { remedy })
    })
}
