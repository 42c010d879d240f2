//! Starting an [`Operator`]: its clients, caches and servers, and then its supervisor.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::Operator;
use crate::{
    cache::catalog::{Caches, Namespaces},
    client::{connect::Connector, http::Distance, pacer::Pacer},
    follow::follow_all,
    observe::{self, Scene, audit},
    runtime::supervisor::Process,
    telemetry::Telemetry,
    vocabulary::kind::KindInfo,
};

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
            own_crds: self.crds.into_iter().filter_map(|crd| crd.metadata.name).collect(),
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
        matches.and_then(|matches| values.parse(&matches)).map_err(|error| {
            let said = error.render().to_string();
            let problem = said.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            format!("{problem}\nOnly `Operator::main` reads a command line. Pass the flags' struct to `Operator::given`")
        })
    }
}

pub(super) async fn make_contact(connector: &Connector) -> Result<String, String> {
    connector.client()?.server_version().await.map_err(|failure| {
        let action = format_args!("reach the API server at {}", connector.server());
        let error = failure.to_error(action, &KindInfo::of::<CustomResourceDefinition>());
        let remedy = ". Check that the cluster is running, or choose another with --kubeconfig or --context";
        format!("{error}{}", if failure.code() == Some(401) { "" } else { remedy })
    })
}
