//! Starting an [`Operator`]: its clients, caches and servers, and then its supervisor.

use std::sync::{Arc, OnceLock};

use k8s_openapi::api::coordination::v1::Lease;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::Operator;
use crate::{
    cache::Namespaces,
    client::{
        ApiClient, Connector, RateLimiter,
        discovery::{check_connection, retry_on_overload},
    },
    cluster::Cluster,
    election::{Lock, SameNameLocks},
    env::Env,
    install::Rights,
    observe::{self, ProcessView, audit},
    runtime::{Health, Supervisor, namespaces},
    telemetry::{RunObserver, Telemetry},
    term::Replica,
    types::{KindInfo, Need},
};

/// Why an operator could not start, or had to stop.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct RunError(String);

/// What the test tools set on an operator before it runs.
#[derive(Default)]
pub(crate) struct TestSetup {
    pub(crate) observer: Option<Arc<dyn RunObserver>>,
    /// Set when the operator starts.
    pub(crate) view: Arc<OnceLock<Arc<ProcessView>>>,
}

impl Operator {
    /// Runs the operator inside another program, until `shutdown` ends or a fatal error occurs.
    ///
    /// It reads no command line, handles no signal and sets up no logging. It takes a configuration
    /// rather than a client, because the election and each term need clients of their own.
    pub async fn run(self, config: kube::Config, shutdown: impl Future<Output = ()>) -> Result<(), RunError> {
        let connector = Connector::new(Env::system(), config, &self.name);
        let _warnings = self.warn_of_older_crds(&connector);
        self.run_hooks_on(Handle::current(), connector, shutdown).await
    }

    pub(crate) async fn run_hooks_on(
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
            biased;
            never = forward_shutdown => never,
            result = self.supervise(hook_runtime, connector, stop.clone()) => result.map_err(RunError),
        }
    }

    async fn supervise(
        mut self,
        hook_runtime: Handle,
        connector: Connector,
        shutdown: CancellationToken,
    ) -> Result<(), String> {
        let own: Arc<str> = self.namespace_or(connector.default_namespace()).into();
        let (summary, rights, needs_a_leader) = (self.summary(), self.rights(&own), self.needs_a_leader());
        #[cfg(feature = "webhooks")]
        let endpoint = self.endpoint(&own);
        let may_have_a_deployed_copy = self.contested_lock().is_some_and(|lock| lock.namespace.is_none())
            && std::env::var_os("KUBERNETES_SERVICE_HOST").is_none();
        self.divide_caches();
        if self.observing.status.is_enabled() {
            self.declarations.catalog.index_refusals();
            self.declarations.member_catalog.index_refusals();
        }
        let (is_sharded, restart_limit) = (self.is_sharded(), self.restart_limit());
        let operator_version = self.version_text().to_owned();
        let (members, _member_source) = self.start_members(&connector.env).unzip();
        let Self { name, mut declarations, specs, mut candidacy, .. } = self;
        declarations.needs.iter().filter_map(Need::kind).for_each(|kind| declarations.catalog.note_use(kind));
        let remedy = format!(
            "Grant the roles that `{name} rbac --namespace {own}` prints when it is given the operator's flags"
        );
        declarations.values.fill()?;
        let (env, namespaces) = (connector.env.clone(), Namespaces { own, watched: self.watched });
        let connector =
            connector.limited_by(RateLimiter::new(env.now(), self.kube_api_qps, self.kube_api_burst));
        let (cluster, informers) = Cluster::new(connector, &name, declarations.catalog, namespaces);
        let TestSetup { observer, view: inspected_view } = self.test_setup;
        let replica = Arc::new(Replica {
            cluster,
            telemetry: Arc::new(Telemetry::new(env.clone(), observer, self.observing.status.is_enabled())),
            active_terms: declarations.active_terms,
            managers: specs.iter().map(|spec| spec.manager(&name)).collect(),
            own_crds: self.crds.into_iter().filter_map(|crd| crd.metadata.name).collect(),
            is_sharded,
            restart_limit,
            hook_runtime,
            member: None,
        });
        let (cluster, connector, health) =
            (&replica.cluster, &replica.cluster.connector, Arc::<Health>::default());

        let mut registry = declarations.families.registry;
        connector.meter.register(&mut registry);
        // The webhooks start first and stop last, because a list or a final write may need them.
        #[cfg(feature = "webhooks")]
        let webhooks = crate::webhook_server::serve::start(
            declarations.webhooks,
            self.webhooks,
            endpoint,
            &replica,
            &mut registry,
        )?;
        let view = inspected_view.get_or_init(|| {
            Arc::new(ProcessView {
                summary,
                version: operator_version,
                specs: specs.clone(),
                env: env.clone(),
                health: health.clone(),
                webhooks: cfg_select! {
                    feature = "webhooks" => webhooks.as_ref().map(|served| served.serving.clone()),
                    _ => None,
                },
                caches: cluster.caches.clone(),
                telemetry: replica.telemetry.clone(),
                member_secrets: members.as_ref().and_then(|setup| setup.secrets()),
                grace_period: self.timeouts.grace_period,
                restart_limit: replica.restart_limit.clone(),
            })
        });
        let _server = observe::serve(
            self.observing,
            view.clone(),
            registry,
            #[cfg(feature = "secure-metrics")]
            connector,
        )?;
        let Some(version) = shutdown.run_until_cancelled(check_connection(connector)).await.transpose()?
        else {
            return Ok(());
        };
        tracing::info!("{name} is connected to Kubernetes {version} at {}", connector.server());

        let (api, mut tasks) = (connector.unlimited_client()?, Vec::new());
        if may_have_a_deployed_copy {
            let joined = share_the_lock_of_any_deployed_copy(
                api.clone(),
                &cluster.caches.namespaces.own,
                &mut candidacy.lock,
            );
            tasks.extend(shutdown.run_until_cancelled(joined).await.transpose()?.flatten());
        }
        // A plan may run with a person's credentials, which need not have all the operator's rights.
        if connector.overlay.is_none() {
            let audit = audit::keep_checking(api, rights, connector.meter.clone(), health.clone(), remedy);
            tasks.push(env.spawn_supervised("checks the rights", audit));
        }
        tasks.push(cluster.start_reflectors(informers)?);
        if let Some(selected) = cluster.caches.selected_namespaces() {
            let follow = namespaces::follow(cluster.caches.clone(), selected.clone(), connector.client()?);
            tasks.push(env.spawn_supervised("follows the namespaces", follow));
        }
        let (leaving, shutdown) =
            (shutdown.clone(), if is_sharded { CancellationToken::new() } else { shutdown });
        let supervisor = Supervisor {
            replica,
            timeouts: self.timeouts,
            health,
            needs_a_leader,
            members,
            leaving,
            shutdown,
        };
        let result = supervisor.supervise(specs, self.leader_elect.then_some(candidacy)).await;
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

/// For a process outside a pod that was given no namespace. If a deployed copy of the operator has a Lease, this
/// process competes for the same Lease. The returned task fails the process if a copy later leads under another Lease.
async fn share_the_lock_of_any_deployed_copy(
    api: ApiClient,
    own: &str,
    lock: &mut Lock,
) -> Result<Option<AbortOnDropHandle<()>>, String> {
    let (rights, env) = (Rights::to_watch_all_leases(&lock.name), api.env.clone());
    let lacking = retry_on_overload(|| api.lacking(&rights, None)).await.map_err(|failure| {
        let error =
            failure.to_error("ask for the right to look for a deployed copy", &KindInfo::of::<Lease>());
        format!("{error}. Try again, or pass --namespace to say where the lock is")
    })?;
    if !lacking.each().is_empty() {
        return Ok(None);
    }
    let same_name_locks = SameNameLocks::new(api, &lock.name);
    let chosen = same_name_locks.choose(own).await?;
    if chosen != own {
        tracing::info!(
            "a copy of this operator has left a lock in the namespace {chosen}, so this one takes that. --namespace overrides this"
        );
    }
    lock.namespace = Some(chosen.clone());
    let failing = env.clone();
    let watch = async move { failing.fail(same_name_locks.rival(&chosen).await) };
    Ok(Some(env.spawn_supervised("looks for other locks", watch)))
}
