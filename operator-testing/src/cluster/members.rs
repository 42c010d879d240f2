//! The member clusters of a test, and the Secrets through which the operator finds them.

use std::{collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, Client, api::ObjectMeta};
use operator_core::inspection::{CLUSTER_API_LABEL, Description, MEMBER_LABEL, MemberNeeds, MemberStatus};
use parking_lot::Mutex;
use serde_json::json;

use super::{Cluster, Host, account::all_rights, builder::ClusterBuilder, waiting::Progress};
use crate::{
    error::{Error, Result},
    kubeconfig::Access,
    objects::Objects,
    proxy::{gateway::Gateway, relay::Relay},
};

/// A member cluster, from [`Cluster::add_member`]. It has every method of a [`Cluster`], and those that inject faults
/// or count requests concern the operator's requests to this member.
///
/// ```no_run
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_testing::{Cluster, Fault, Requests};
///
/// # async fn example(cluster: Cluster) -> operator_testing::Result {
/// let (east, west) = (cluster.add_member("east").await?, cluster.add_member("west").await?);
/// let _hung = east.inject(Requests::all(), Fault::Stall);
/// west.wait_for::<ConfigMap>("greeting", |_| true).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct MemberCluster(Arc<Membership>);

struct Membership {
    name: String,
    /// How the operator reaches the member. A simulated member needs no gateway.
    gateway: Option<Gateway>,
    cluster: Cluster,
    home: Client,
    state: Mutex<MemberState>,
}

#[derive(Default)]
struct MemberState {
    labels: BTreeMap<String, String>,
    /// What the operator needs, and the token that grants it. `None` until an operator that uses members has started.
    grant: Option<(MemberNeeds, String)>,
    tokens_issued: usize,
    is_given_up: bool,
}

impl Cluster {
    /// Starts another cluster, and makes it a member. It gets the operator's CRDs that are used in members, and an
    /// account with only the rights that the operator needs there. This cluster gets the member's Secret.
    ///
    /// [`settle`](Self::settle) then also waits for the work in the member, unless a fault of the test is in force on
    /// it.
    pub async fn add_member(&self, name: &str) -> Result<MemberCluster> {
        if self.members().iter().any(|known| known.name() == name) {
            return Err(Error(format!("there is a member called {name:?} already. Choose another name")));
        } else if matches!(self.host, Host::AsFound) {
            return Err(Error(
                "a member would get a Secret on your own cluster. Create that Secret yourself".into(),
            ));
        }
        let setup = ClusterBuilder::like(&self.setup);
        let (cluster, gateway) = match self.world() {
            Some(world) => (setup.in_memory(&world.add_member(name), &[]), None),
            None => {
                let cluster = Box::pin(setup.start()).await?;
                let upstream = cluster
                    .writes
                    .noting(cluster.endpoint()?.access.with_token(None).plain_client().await?, 0);
                let gateway =
                    Gateway::open(Relay::for_all_replicas(cluster.traffic.clone(), upstream)).await?;
                (cluster, Some(gateway))
            }
        };
        let membership =
            Membership { name: name.into(), gateway, cluster, home: self.client(), state: Mutex::default() };
        let member = MemberCluster(Arc::new(membership));
        self.members.lock().push(member.clone());
        if let Some(replica) =
            self.fleet.all().iter().rfind(|replica| replica.description().members.is_some())
        {
            member.admit(replica.description()).await?;
        }
        Ok(member)
    }

    /// The members that [`add_member`](Self::add_member) has started.
    pub fn members(&self) -> Vec<MemberCluster> {
        self.members.lock().clone()
    }

    /// Returns the member that `status` is about, if the test has to wait for the work there. Fails while that work is
    /// not done.
    pub(super) async fn check_member(&self, status: &MemberStatus) -> Progress<Option<MemberCluster>> {
        let (name, state) = (&status.name, status.state.as_str());
        let known = self.members().into_iter().find(|member| member.name() == name);
        if known.as_ref().is_some_and(|member| member.has_a_lasting_fault()) {
            return Ok(None);
        }
        // A kubeconfig that the test has written itself may be meant never to work.
        match (state, known) {
            ("unreachable" | "unauthorized" | "refused", Some(member))
                if member.has_its_own_secret().await =>
            {
                Err(format!("the member {name} is {state}"))
            }
            ("unreachable" | "unauthorized" | "refused", _) => Ok(None),
            ("connecting", _) => Err(format!("the member {name} is still connecting")),
            _ if !status.is_idle => Err(format!("there is still work in the member {name}")),
            (_, known) => Ok(known),
        }
    }
}

impl MemberCluster {
    /// The name under which the operator knows the member.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Replaces the labels by which hooks can select the member.
    pub async fn set_labels<'a>(&self, labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result {
        self.0.state.lock().labels =
            labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        self.store_secret().await
    }

    /// Revokes the operator's token for this member, and puts a new token into the member's Secret.
    pub async fn replace_token(&self) -> Result {
        let (needs, old) = self.grant()?;
        self.accounts.lock().await.clear();
        let token = self.issue_token(&needs).await?;
        self.traffic.revoked.lock().push(old);
        self.0.state.lock().grant = Some((needs, token));
        self.store_secret().await
    }

    /// Deletes the member's Secret. The cluster keeps running, so the test can still look at it.
    pub async fn give_up(&self) -> Result {
        let Some((api, name)) = self.secret_api() else { return Ok(()) };
        self.0.state.lock().is_given_up = true;
        api.delete(&name, &Default::default()).await.map(drop).map_err(Error::from)
    }

    /// The kubeconfig with which the operator reaches this member, for a [source](operator_core::MemberSource::stream)
    /// of the test's own or for a second Secret. Fails until an operator that uses members has started.
    pub fn operators_kubeconfig(&self) -> Result<String> {
        let (_, token) = self.grant()?;
        let access = match &self.0.gateway {
            Some(gateway) => self.endpoint()?.access.with_token(Some(&token)).at(&gateway.url),
            None => Access::new(&format!("https://{}", self.0.name), "", &token),
        };
        Ok(access.to_json().to_string())
    }

    /// Gives `operator` what it needs in this member, unless it has that already.
    pub(super) async fn admit(&self, operator: &Description) -> Result {
        let Some(needs) = &operator.members else { return Ok(()) };
        if self.grant().is_ok_and(|(granted, _)| json!(granted) == json!(needs)) {
            return Ok(());
        }
        let mut crds = needs.crds.clone();
        crate::external_crds::add_to(&mut crds)?;
        self.apply_all(&crds).await?;
        let token = self.issue_token(needs).await?;
        self.0.state.lock().grant = Some((needs.clone(), token));
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": needs.namespace}});
        if needs.namespace.as_ref().is_some_and(|name| *name != operator.namespace) {
            Objects::new(self.0.home.clone()).apply(&namespace).await?;
        }
        self.store_secret().await
    }

    /// Waits until the member has answered the writes that have reached it.
    pub(super) async fn writes_have_landed(&self) {
        if let Some(gateway) = self.0.gateway.as_ref().filter(|_| !self.has_a_lasting_fault()) {
            gateway.until_no_write_is_open().await;
        }
    }

    fn grant(&self) -> Result<(MemberNeeds, String)> {
        let unused =
            || Error("no operator that uses member clusters has started yet. Start one first".into());
        self.0.state.lock().grant.clone().ok_or_else(unused)
    }

    async fn issue_token(&self, needs: &MemberNeeds) -> Result<String> {
        if self.world().is_none() {
            return self
                .token_for(&if self.rules.has_all_rights { all_rights() } else { needs.roles.clone() })
                .await;
        }
        let issued = &mut self.0.state.lock().tokens_issued;
        *issued += 1;
        Ok(format!("token-{issued}"))
    }

    fn secret_api(&self) -> Option<(Api<Secret>, String)> {
        let ObjectMeta { namespace, name, .. } = self.secret()?.metadata;
        Some((Api::namespaced(self.0.home.clone(), &namespace?), name?))
    }

    fn secret(&self) -> Option<Secret> {
        let ((needs, _), name) = (self.grant().ok()?, self.name());
        let (secret, label, key) = match needs.is_cluster_api {
            true => (format!("{name}-kubeconfig"), (CLUSTER_API_LABEL, name), "value"),
            false => (name.to_owned(), (MEMBER_LABEL, "true"), "kubeconfig"),
        };
        let mut labels = self.0.state.lock().labels.clone();
        labels.insert(label.0.into(), label.1.into());
        let metadata = ObjectMeta {
            name: Some(secret),
            namespace: Some(needs.namespace?),
            labels: Some(labels),
            ..Default::default()
        };
        let data = Some([(key.into(), ByteString(self.operators_kubeconfig().ok()?.into_bytes()))].into());
        Some(Secret { metadata, data, ..Secret::default() })
    }

    async fn store_secret(&self) -> Result {
        let is_given_up = self.0.state.lock().is_given_up;
        let Some(secret) = self.secret().filter(|_| !is_given_up) else { return Ok(()) };
        Objects::new(self.0.home.clone()).apply(&json!(secret)).await.map(drop)
    }

    async fn has_its_own_secret(&self) -> bool {
        let Some(((api, name), own)) = self.secret_api().zip(self.secret()) else { return true };
        api.get(&name).await.is_ok_and(|stored| stored.data == own.data)
    }
}

impl Deref for MemberCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0.cluster
    }
}

impl fmt::Debug for MemberCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemberCluster").field(&self.0.name).finish()
    }
}
