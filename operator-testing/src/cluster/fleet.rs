//! Starts the replicas of a cluster, and performs failovers.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{Api, Config, api::Patch};
use operator_core::inspection::Description;
use parking_lot::Mutex;
use serde_json::json;

use super::{Cluster, Host, account::all_rights};
use crate::{
    Verb,
    error::{Error, Result},
    kubeconfig::Access,
    naming::text_at,
    proxy::{gateway::Gateway, reach_of, relay::Relay, requests::Requests},
    replica::{Plan, Replica, subject::Subject},
};

const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";

#[derive(Default)]
pub(crate) struct Fleet {
    /// Every replica that was ever started, oldest first.
    replicas: Mutex<Vec<Replica>>,
    /// The gateways that `proxied_config` has opened for clients that are not replicas.
    gateways: Mutex<Vec<Gateway>>,
    started: AtomicUsize,
    /// How many replicas are about to start. While this is above zero, it is not an error that no replica is running.
    coming: AtomicUsize,
}

/// A guard that counts as one replica that is about to start, until the guard is dropped.
pub(crate) struct Coming(Arc<Fleet>);

impl Drop for Coming {
    fn drop(&mut self) {
        self.0.coming.fetch_sub(1, SeqCst);
    }
}

impl Fleet {
    pub(crate) fn all(&self) -> Vec<Replica> {
        self.replicas.lock().clone()
    }

    /// Returns the number of a replica that is about to start.
    pub(crate) fn next_number(&self) -> usize {
        self.started.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn add(&self, replica: &Replica) {
        self.replicas.lock().push(replica.clone());
    }

    pub(crate) fn expect_replica(self: &Arc<Self>) -> Coming {
        self.coming.fetch_add(1, SeqCst);
        Coming(self.clone())
    }

    pub(super) fn kill_all(&self) {
        self.all().iter().for_each(Replica::kill);
    }

    /// Returns the resources that the replicas' roles allow requests to, or `None` if a request could go to any
    /// resource.
    pub(super) fn reach(&self) -> Option<BTreeSet<String>> {
        reach_of(self.all().iter().map(|replica| &**replica.description()))
            .filter(|_| self.gateways.lock().is_empty())
    }

    pub(super) fn is_expecting(&self) -> bool {
        self.coming.load(SeqCst) > 0
    }
}

/// Kills the replicas explicitly, because a test may still hold a clone of a `Replica`.
impl Drop for Fleet {
    fn drop(&mut self) {
        self.kill_all();
    }
}

impl Cluster {
    /// Starts one more replica of `operator`. First installs any of the operator's CRDs that the test has not
    /// installed.
    ///
    /// This does not wait until the replica is the leader or a standby. Call [`settle`](Self::settle) for that. If the
    /// operator has webhooks, this does wait until the API server calls them.
    ///
    /// In a simulation, the first replica of an operator comes with its [standbys](crate::Simulation::replicas).
    pub async fn run(&self, operator: impl Into<Subject>) -> Result<Replica> {
        let (subject, _coming) = (operator.into(), self.expect_replica());
        let description = Arc::new(subject.describe(self.namespace()).await?);
        for crd in &description.crds {
            if !self.installed.lock().iter().any(|name| name == text_at(crd, "/metadata/name")) {
                self.apply(crd).await?;
            }
        }
        if self.world().is_none() || !self.members().is_empty() {
            self.create_namespaces([description.namespace.as_str()].into_iter()).await?;
        }
        for member in self.members() {
            member.admit(&description).await?;
        }
        if let Some(world) = self.world() {
            return world.deploy(&subject, &description);
        }
        let endpoint = self.endpoint()?;
        let roles = if self.rules.has_all_rights { all_rights() } else { description.roles.clone() };
        let token =
            if matches!(self.host, Host::AsFound) { None } else { Some(self.token_for(&roles).await?) };
        let webhook_url = self.install_webhooks(&description).await?;
        let number = self.fleet.next_number();
        let gateway = self.open_gateway(Some((number, &description))).await?;
        let access = token
            .map_or_else(|| endpoint.access.clone(), |token| through(&endpoint.access, &gateway, &token));
        let plan = Plan { number, subject, description, traffic: self.traffic.clone() };
        let replica = Replica::start(plan, (&access, gateway), webhook_url, &endpoint.sandbox).await?;
        self.fleet.add(&replica);
        self.await_webhooks(&replica).await?;
        Ok(replica)
    }

    /// The replicas that have not ended, oldest first.
    pub fn replicas(&self) -> Vec<Replica> {
        self.fleet.all().into_iter().filter(|replica| replica.status().is_none()).collect()
    }

    /// Waits until a replica is the leader, and returns that replica.
    pub async fn leader(&self) -> Result<Replica> {
        self.wait("a replica leads", async || {
            for replica in self.fleet.all().into_iter().filter(Replica::is_active) {
                if replica.leads().await {
                    return Ok(Ok(replica));
                }
            }
            self.check_some_replica_runs().map(|()| Err("none does".into()))
        })
        .await
    }

    /// Crashes the leader, and expires its lock immediately. A standby takes over, or a new replica starts if there is
    /// no standby.
    pub async fn fail_over(&self) -> Result {
        self.replace(&self.leader().await?).await
    }

    /// Returns a client configuration with full permissions, whose requests pass through the proxy. The requests are
    /// counted and get faults, as a replica's do. Use it to test code that is not an
    /// [`Operator`](operator_core::Operator).
    pub async fn proxied_config(&self) -> Result<Config> {
        let gateway = self.open_gateway(None).await?;
        let access = through(&self.endpoint()?.access, &gateway, &self.token_for(&all_rights()).await?);
        self.fleet.gateways.lock().push(gateway);
        access.config().await
    }

    pub(crate) fn replica(&self, number: usize) -> Option<Replica> {
        self.fleet.all().into_iter().find(|replica| replica.number() == number)
    }

    pub(crate) fn expect_replica(&self) -> Coming {
        self.fleet.expect_replica()
    }

    pub(crate) async fn replace(&self, victim: &Replica) -> Result {
        let _coming = self.expect_replica();
        if let Some(world) = self.world() {
            world.replace(victim).await?;
            return self.expire_lock(victim).await;
        }
        victim.crash().await;
        for member in self.members() {
            member.writes_have_landed().await;
        }
        let is_fellow =
            |other: &Replica| other.is_active() && other.description().name == victim.description().name;
        let has_standby = victim.description().lock.is_some() && self.fleet.all().iter().any(is_fellow);
        self.expire_lock(victim).await?;
        if !has_standby {
            self.run(victim.subject().clone()).await?;
        }
        Ok(())
    }

    pub(super) fn check_some_replica_runs(&self) -> Result {
        if self.replicas().is_empty() && !self.fleet.is_expecting() {
            return Err(Error("no operator is running. Start one with `Cluster::run`".into()));
        }
        Ok(())
    }

    /// Frees the shards of `dead`, and the lock if `dead` was the last replica to write it. Waiting for the lease to
    /// expire would only ensure that `dead` can no longer write, which is already certain.
    async fn expire_lock(&self, dead: &Replica) -> Result {
        let Description { namespace, lock: Some(lock), .. } = &**dead.description() else { return Ok(()) };
        let (leases, vacate) = (
            Api::<Lease>::namespaced(self.client(), namespace),
            Patch::Merge(json!({"spec": {"holderIdentity": "", "leaseDurationSeconds": 1}})),
        );
        let joins = self.traffic.requests(&Requests::verb(Verb::Create).of::<Lease>().by(dead));
        if let Some(name) = joins.iter().rfind(|join| join.is_for_a_member).and_then(|join| join.name()) {
            // The leader may have deleted the replica's own Lease already.
            let _ = leases.patch(name, &Default::default(), &vacate).await;
        }
        let writes = self
            .traffic
            .requests(&Requests::writes().of::<Lease>().named(&format!("{namespace}/{}", lock.name)));
        if writes.iter().rfind(|write| write.is_success()).is_none_or(|last| last.sender != dead.number()) {
            return Ok(());
        }
        if lock.has_config_map {
            let vacant = json!({"holderIdentity": "", "leaseDurationSeconds": 1}).to_string();
            let patch = Patch::Merge(json!({"metadata": {"annotations": {LEADER_ANNOTATION: vacant}}}));
            Api::<ConfigMap>::namespaced(self.client(), namespace)
                .patch(&lock.name, &Default::default(), &patch)
                .await?;
        }
        leases.patch(&lock.name, &Default::default(), &vacate).await?;
        Ok(())
    }

    async fn open_gateway(&self, replica: Option<(usize, &Description)>) -> Result<Gateway> {
        let anonymous = self.endpoint()?.access.with_token(None).plain_client().await?;
        let upstream = self.writes.noting(anonymous, replica.map_or(0, |(number, _)| number));
        Gateway::open(Relay::new(self.traffic.clone(), upstream, replica)).await
    }
}

fn through(access: &Access, gateway: &Gateway, token: &str) -> Access {
    access.with_token(Some(token)).at(&gateway.url)
}
