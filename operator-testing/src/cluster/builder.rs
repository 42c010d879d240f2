//! Chooses which cluster a test gets, and sets the cluster up.

use std::{env, path::PathBuf, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Cluster, Endpoint, Host,
    existing::{NAMESPACE_PREFIX, Visit},
    writes::WriteLog,
};
use crate::{
    control_plane::{Recipe, pool::Loan, servers::Choices},
    error::{Context, Error, Result, plainly},
    external_crds,
    kubeconfig::Access,
    naming::{self, Territory},
    objects::Objects,
    replica::subject::Subject,
    sandbox::{Sandbox, random_hex},
    simulation::world::World,
    wait::PATIENCE,
};

const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];

/// The options for setting up a [`Cluster`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClusterBuilder {
    pub(crate) operator: Option<Subject>,
    pub(crate) sources_of_crds: Vec<Subject>,
    objects: Vec<Result<Value, String>>,
    choices: Choices,
    is_local: bool,
    is_dedicated: bool,
    existing: Option<PathBuf>,
    /// The kubeconfig that was passed to `as_found`, and the name of the context if one was chosen.
    as_found: Option<(PathBuf, Option<String>)>,
    pub(crate) rules: Rules,
}

/// What a test expects of its operator.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) has_all_rights: bool,
    pub(crate) second_pass: bool,
    pub(crate) patience: Duration,
}

impl Default for Rules {
    fn default() -> Self {
        Self { has_all_rights: false, second_pass: true, patience: PATIENCE }
    }
}

impl ClusterBuilder {
    /// Installs the CRDs of `operator`, and starts one replica of it once the rest is in place.
    pub fn operator(self, operator: impl Into<Subject>) -> Self {
        let operator = operator.into();
        Self { operator: Some(operator.clone()), ..self }.crds_of(operator)
    }

    /// Installs the CRDs of `operator` without starting it. The test starts replicas with [`Cluster::run`].
    pub fn crds_of(mut self, operator: impl Into<Subject>) -> Self {
        self.sources_of_crds.push(operator.into());
        self
    }

    /// Installs the CRD of `K`, as `Operator::crd` makes it.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        self.objects.push(operator_core::inspection::crd_of::<K>().map(|crd| json!(crd)));
        self
    }

    /// Applies an object of any kind before the operator starts, so the operator's webhooks do not see the object. CRDs
    /// are applied first, and then the other objects in the order in which they were given.
    pub fn object(mut self, object: &impl Serialize) -> Self {
        self.objects.push(naming::to_json(object).map_err(|error| error.0));
        self
    }

    /// Also runs the garbage collector and the namespace controller. Without them, deleting an owner does not delete
    /// its children, and a deleted namespace never goes away. An existing cluster is assumed to run both.
    pub fn garbage_collection(mut self, garbage_collection: bool) -> Self {
        self.choices.garbage_collection = garbage_collection;
        self
    }

    /// Runs this release of Kubernetes, such as `1.33` or `1.33.4`. The default is the value of
    /// `OPERATOR_TESTING_KUBERNETES`, or else the release that the [search for programs](crate::programs) finds.
    pub fn kubernetes(mut self, release: impl Into<String>) -> Self {
        self.choices.kubernetes = Some(release.into());
        self
    }

    /// Passes kube-apiserver one more flag, such as `--feature-gates=...`.
    pub fn apiserver_flag(mut self, flag: impl Into<String>) -> Self {
        self.choices.apiserver_flags.push(flag.into());
        self
    }

    /// Runs this etcd binary instead of searching for one.
    pub fn etcd(mut self, program: impl Into<PathBuf>) -> Self {
        self.choices.etcd = Some(program.into());
        self
    }

    /// Uses a local control plane, even if `USE_EXISTING_CLUSTER` is set. The options `dedicated`, `kubernetes`,
    /// `apiserver_flag` and `etcd` imply this option.
    pub fn local(self) -> Self {
        Self { is_local: true, ..self }
    }

    /// Starts a new local control plane, which stops when the cluster is dropped and is never reused by another test.
    pub fn dedicated(self) -> Self {
        Self { is_dedicated: true, ..self }
    }

    /// Uses the cluster of this kubeconfig's current context. `USE_EXISTING_CLUSTER=true` does the same with the user's
    /// default kubeconfig.
    pub fn existing(self, kubeconfig: impl Into<PathBuf>) -> Self {
        Self { existing: Some(kubeconfig.into()), ..self }
    }

    /// For `cargo operator dev`: uses the cluster of this kubeconfig as kubectl would. The operator gets the user's own
    /// credentials and namespace, and its requests do not pass through the proxy. Nothing is cleaned up afterwards,
    /// except that the caller can [remove the webhooks](Cluster::remove_webhooks).
    #[doc(hidden)]
    pub fn as_found(self, kubeconfig: impl Into<PathBuf>, context: Option<String>) -> Self {
        Self { as_found: Some((kubeconfig.into(), context)), ..self }
    }

    /// Gives the operator every permission. By default it has only the RBAC rights that its fields and hooks imply.
    pub fn all_rights(mut self) -> Self {
        self.rules.has_all_rights = true;
        self
    }

    /// Sets whether [`Cluster::settle`] runs every key once more, and fails if that second pass writes anything. The
    /// default is `true`.
    pub fn second_pass(mut self, second_pass: bool) -> Self {
        self.rules.second_pass = second_pass;
        self
    }

    /// Sets how long a wait on the cluster may last before it fails. The default is two minutes.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.rules.patience = patience;
        self
    }

    /// Sets the cluster up. Starting a new control plane takes a few seconds, and reusing one is much quicker.
    pub async fn start(self) -> Result<Cluster> {
        let operator = self.operator.clone();
        let cluster = self.prepare(WriteLog::default()).await?;
        if let Some(operator) = operator {
            cluster.run(operator).await?;
        }
        Ok(cluster)
    }

    /// The options for a local cluster with the same servers and rules as `other`, and with nothing in it.
    pub(super) fn like(other: &Self) -> Self {
        let Self { choices, is_dedicated, rules, .. } = other;
        Self {
            choices: choices.clone(),
            is_local: true,
            is_dedicated: *is_dedicated,
            rules: *rules,
            ..Self::default()
        }
    }

    /// Sets the cluster up as `start` does, but does not start the operator.
    pub(crate) async fn prepare(self, mut writes: WriteLog) -> Result<Cluster> {
        let (crds, objects) = self.first_objects().await?;
        let (host, access) = if let Some((kubeconfig, context)) = &self.as_found {
            let access = Access::of_context(Some(kubeconfig), context.as_deref())?;
            access.check_reachable().await?;
            (Host::AsFound, access)
        } else if self.is_for_existing_cluster()? {
            let visit = Visit::begin(self.existing.as_deref(), &mut writes).await?;
            let mut access = visit.access.clone();
            access.namespace = format!("{NAMESPACE_PREFIX}{}", random_hex::<4>()?);
            (Host::Existing { _visit: visit }, access)
        } else {
            let loan = self.borrow(crds.clone()).await?;
            let access = loan.plane().access().clone();
            (Host::Local(loan), access)
        };
        let (sandbox, writes, config) = (Sandbox::new()?, Arc::new(writes), access.config().await?);
        let client = writes.noting(Client::try_from(config.clone()).cannot("make a client")?, 0);
        let namespaces =
            Api::<Namespace>::all(client.clone()).list_metadata(&Default::default()).await.map_err(plainly);
        let mut foreign =
            Vec::from_iter(namespaces.cannot("list the namespaces")?.iter().map(ResourceExt::name_any));
        // An API server that has just started may not have created its system namespaces yet.
        foreign.extend(SYSTEM_NAMESPACES.map(str::to_owned));
        let (own, kubeconfig) =
            (access.namespace.clone(), sandbox.write("kubeconfig", access.to_json().to_string())?);
        let mut cluster = self.cluster(host, client, &crds);
        (cluster.territory, cluster.writes) = (Territory { own, foreign }, writes);
        cluster.endpoint = Some(Endpoint { access, config, kubeconfig, sandbox });
        if let Host::Existing { .. } = cluster.host {
            let name = cluster.namespace();
            cluster
                .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
                .await?;
        }
        if !matches!(cluster.host, Host::Local(_)) {
            let known = external_crds::of_this_package()?;
            let (external, own): (Vec<_>, Vec<_>) = crds.into_iter().partition(|crd| known.contains(crd));
            cluster.install_external_crds(&external).await?;
            cluster.apply_all(&own).await?;
        }
        for object in &objects {
            cluster.apply(object).await?;
        }
        Ok(cluster)
    }

    /// Returns the CRDs and the other objects that exist before the operator starts.
    pub(crate) async fn first_objects(&self) -> Result<(Vec<Value>, Vec<Value>)> {
        let objects: Vec<_> = self.objects.iter().cloned().collect::<Result<_, _>>().map_err(Error)?;
        let (mut crds, objects): (Vec<_>, Vec<_>) = objects.into_iter().partition(naming::is_crd);
        for operator in &self.sources_of_crds {
            // A CRD that the test supplies replaces the operator's CRD of the same name.
            let mut its_own = operator.describe("default").await?.crds;
            its_own
                .retain(|crd| crds.iter().all(|given| given["metadata"]["name"] != crd["metadata"]["name"]));
            crds.extend(its_own);
        }
        external_crds::add_to(&mut crds)?;
        Ok((crds, objects))
    }

    /// Fails if an option asks for something that only a real server has. Otherwise returns whether garbage is
    /// collected.
    pub(crate) fn check_in_memory(&self) -> Result<bool> {
        if self.choices.kubernetes.is_some()
            || !self.choices.apiserver_flags.is_empty()
            || self.existing.is_some()
        {
            return Err(Error(
                "a simulation runs on a model of Kubernetes 1.34, so it cannot use `kubernetes`, `apiserver_flag` or \
                 `existing`. Remove the option, or use a `Sweep`"
                    .into(),
            ));
        }
        Ok(self.choices.garbage_collection)
    }

    /// Returns the cluster of one simulated case. `world` already has the `crds` and the other first objects.
    pub(crate) fn in_memory(&self, world: &Arc<World>, crds: &[Value]) -> Cluster {
        let mut cluster = self.cluster(Host::InMemory(world.clone()), world.test_client(), crds);
        (cluster.fleet, cluster.traffic) = (world.fleet.clone(), world.traffic.clone());
        cluster
    }

    fn cluster(&self, host: Host, client: Client, crds: &[Value]) -> Cluster {
        Cluster {
            territory: Territory {
                own: "default".into(),
                foreign: SYSTEM_NAMESPACES.map(str::to_owned).into(),
            },
            collects_garbage: self.choices.garbage_collection || !matches!(host, Host::Local(_)),
            installed: Vec::from_iter(
                crds.iter().map(|crd| naming::text_at(crd, "/metadata/name").to_owned()),
            )
            .into(),
            objects: Objects::new(client.clone()),
            created_crds: Default::default(),
            rules: self.rules,
            fleet: Default::default(),
            members: Default::default(),
            setup: Self::like(self),
            are_servers_frozen: Default::default(),
            webhooks: Default::default(),
            traffic: Arc::default(),
            accounts: Default::default(),
            has_shown_logs: Default::default(),
            writes: Arc::default(),
            endpoint: None,
            client,
            host,
        }
    }

    /// Whether the test gets an existing cluster. A test that has set an option of the servers needs a local control
    /// plane, whatever `USE_EXISTING_CLUSTER` says.
    fn is_for_existing_cluster(&self) -> Result<bool> {
        let is_particular = self.is_local
            || self.is_dedicated
            || Choices { garbage_collection: false, ..self.choices.clone() } != Choices::default();
        if self.existing.is_some() && is_particular {
            let options = "`local`, `dedicated`, `kubernetes`, `apiserver_flag` or `etcd`";
            return Err(Error(format!("an existing cluster cannot be combined with {options}. Remove one")));
        }
        let is_asked_for =
            match env::var("USE_EXISTING_CLUSTER").unwrap_or_default().trim().to_lowercase().as_str() {
                "true" | "1" => true,
                "false" | "0" | "" => false,
                other => {
                    return Err(Error(format!("USE_EXISTING_CLUSTER is {other:?}. Set it to true or false")));
                }
            };
        Ok(self.existing.is_some() || (is_asked_for && !is_particular))
    }

    async fn borrow(&self, crds: Vec<Value>) -> Result<Loan> {
        let mut choices = self.choices.clone();
        let release = choices.kubernetes.or_else(|| env::var("OPERATOR_TESTING_KUBERNETES").ok());
        choices.kubernetes =
            release.filter(|release| !release.is_empty()).map(|release| checked(&release)).transpose()?;
        let recipe = Recipe { choices, crds };
        if self.is_dedicated { Loan::dedicated(recipe).await } else { Loan::shared(recipe).await }
    }
}

/// Validates a Kubernetes release and strips a leading `v`. The result becomes part of a package name and a folder
/// name.
fn checked(release: &str) -> Result<String> {
    let plain = release.trim().trim_start_matches('v');
    let numbers = Vec::from_iter(plain.split('.'));
    let is_number = |number: &&str| !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit());
    if matches!(numbers.len(), 2 | 3) && numbers.iter().all(is_number) {
        Ok(plain.to_owned())
    } else {
        Err(Error(format!("{release:?} is not a release of Kubernetes. Write one as in 1.33 or 1.33.4")))
    }
}
