//! Where the list of member clusters comes from.

use std::{collections::BTreeMap, fmt, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{Stream, StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Member,
    kubeconfig::{self, KubeconfigFeature},
};
use crate::{
    cache::{Record, StoreId},
    client::{ApiClient, Connector},
    events::ObjectRef,
    types::{KindInfo, Selection, View, names},
};

/// The label of a member's Secret. It is the one that multicluster-runtime uses.
pub const MEMBER_LABEL: &str = "sigs.k8s.io/multicluster-runtime-kubeconfig";

/// Cluster API puts this label on each of a Cluster's Secrets.
pub const CLUSTER_API_LABEL: &str = "cluster.x-k8s.io/cluster-name";

/// Where an operator finds its member clusters. Pass it to [`Operator::members`](crate::Operator::members).
///
/// ```
/// use operator_core::MemberSource;
///
/// let source = MemberSource::cluster_api().namespaces(["clusters"]);
/// ```
#[derive(Default)]
#[must_use]
pub struct MemberSource {
    pub(crate) layout: SecretLayout,
    /// The user's own source, until it is started. With one, no Secrets are read.
    pub(crate) stream: Option<Mutex<BoxStream<'static, Vec<MemberConfig>>>>,
    pub(crate) namespaces: Vec<String>,
    pub(crate) allowed: Vec<KubeconfigFeature>,
}

/// How Secrets describe members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum SecretLayout {
    /// Secrets with the label sigs.k8s.io/multicluster-runtime-kubeconfig=true and the key `kubeconfig`
    #[default]
    Secrets,
    /// The Secrets CLUSTER-kubeconfig that Cluster API writes
    ClusterApi,
}

impl MemberSource {
    /// Each Secret with the label `sigs.k8s.io/multicluster-runtime-kubeconfig=true` is a member, and its key
    /// `kubeconfig` says how to reach that member. This is the default.
    pub fn secrets() -> Self {
        Self::default()
    }

    /// Each Secret `CLUSTER-kubeconfig` that Cluster API has written is a member.
    pub fn cluster_api() -> Self {
        Self { layout: SecretLayout::ClusterApi, ..Self::default() }
    }

    /// A source of your own. Each item of `lists` is the whole list of members, and replaces the list before it.
    ///
    /// A member that a list leaves out is given up, so yield nothing while you cannot tell. Until the first list, the
    /// hooks that use members wait. If the stream ends, its last list stays in force.
    pub fn stream(lists: impl Stream<Item = Vec<MemberConfig>> + Send + 'static) -> Self {
        Self { stream: Some(lists.boxed().into()), ..Self::default() }
    }

    /// Reads the Secrets in these namespaces, and not in the operator's own. Whoever can create a Secret there can add
    /// a member, and receives what the operator writes to it.
    pub fn namespaces(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { namespaces: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Lets the members' kubeconfigs use `feature`. By default they can hold only an address, a certificate authority,
    /// and a token or a client certificate.
    pub fn allow(mut self, feature: KubeconfigFeature) -> Self {
        self.allowed.push(feature);
        self
    }

    /// The Secrets that have to be watched, or `None` for a source of the user's own.
    pub(crate) fn view(&self) -> Option<Result<View, String>> {
        let labels = match self.layout {
            SecretLayout::Secrets => format!("{MEMBER_LABEL}=true"),
            SecretLayout::ClusterApi => CLUSTER_API_LABEL.into(),
        };
        let (own_namespace, namespaces) =
            (self.namespaces.is_empty(), Some(self.namespaces.iter().cloned().collect()));
        let selection = Selection { labels, namespaces, own_namespace, ..Selection::default() };
        self.stream.is_none().then(|| View::new(KindInfo::of::<Secret>(), false, &selection))
    }
}

impl fmt::Debug for MemberSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemberSource").field("namespaces", &self.namespaces).finish_non_exhaustive()
    }
}

/// One member, in a list from [`MemberSource::stream`].
#[derive(Clone)]
#[must_use]
pub struct MemberConfig {
    pub(crate) member: Member,
    /// The error is the key that the member's Secret lacks.
    pub(crate) kubeconfig: Result<Arc<[u8]>, &'static str>,
    pub(crate) secret: Option<ObjectRef>,
}

impl MemberConfig {
    /// `name` follows the rules for the name of an object, and may start with `namespace/`. It is stored on the owners
    /// of children in that member, so it should not change. `kubeconfig` is the text of a kubeconfig file.
    pub fn new(name: impl AsRef<str>, kubeconfig: impl AsRef<[u8]>) -> Self {
        let member = Member { name: name.as_ref().into(), labels: Arc::default() };
        Self { member, kubeconfig: Ok(kubeconfig.as_ref().into()), secret: None }
    }

    /// Adds a label, by which hooks can [select](crate::Members::select) the member.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.member.labels).insert(key.into(), value.into());
        self
    }

    /// Returns a connector and a first client, and sends no request. The error is a sentence about the member.
    pub(crate) fn connect(
        &self,
        home: &Connector,
        operator: &str,
        allowed: &[KubeconfigFeature],
    ) -> Result<(Connector, ApiClient), String> {
        if !self.member.name.splitn(2, '/').all(names::is_subdomain) {
            return Err(format!("a member cannot have that name. {}", names::SUBDOMAIN_RULE));
        }
        let bytes = self
            .kubeconfig
            .as_ref()
            .map_err(|key| format!("its Secret has no key `{key}`. Put the kubeconfig there"))?;
        let config =
            kubeconfig::parse(bytes, allowed).map_err(|problem| format!("its kubeconfig {problem}"))?;
        let connector = home.to_member(config, operator);
        let unusable = |_| "its kubeconfig has a token, a certificate or a key that is not valid. Correct it";
        let api = connector.client().map_err(unusable)?;
        Ok((connector, api))
    }
}

impl fmt::Debug for MemberConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemberConfig").field("member", &self.member).finish_non_exhaustive()
    }
}

impl SecretLayout {
    /// The member that `secret` describes, if any. `own` is the operator's own namespace.
    pub(crate) fn member_in(self, secret: &Record, own: &str) -> Option<MemberConfig> {
        let (name, key) = match self {
            Self::Secrets => (secret.key.name(), "kubeconfig"),
            Self::ClusterApi => {
                let cluster = secret.key.name().strip_suffix("-kubeconfig");
                (cluster.filter(|cluster| secret.label(CLUSTER_API_LABEL) == Some(cluster))?, "value")
            }
        };
        let name = match secret.key.namespace().filter(|namespace| *namespace != own) {
            Some(namespace) => format!("{namespace}/{name}").into(),
            None => name.into(),
        };
        let labels: BTreeMap<_, _> = secret.field(&["metadata", "labels"]).unwrap_or_default();
        let kubeconfig =
            secret.field::<String>(&["data", key]).and_then(|data| BASE64_STANDARD.decode(data).ok());
        Some(MemberConfig {
            member: Member { name, labels: labels.into() },
            kubeconfig: kubeconfig.map(Arc::from).ok_or(key),
            secret: Some(ObjectRef::of(&KindInfo::of::<Secret>(), secret)),
        })
    }
}

/// A source that has been started.
pub(crate) enum MemberFeed {
    Secrets(StoreId, SecretLayout),
    /// The newest list from the user's own source, if there has been one.
    Lists(watch::Receiver<Option<Vec<MemberConfig>>>),
}
