//! A kubeconfig with one context, which can be varied and written to a file.

use kube::{
    Client, Config,
    config::{Kubeconfig, KubeconfigError},
};
use serde_json::{Value, json};

use crate::error::{Context, Error, Result};

/// A way into a cluster.
#[derive(Clone)]
pub(crate) struct Access {
    cluster: Value,
    user: Value,
    pub(crate) namespace: String,
}

impl Access {
    pub(crate) fn new(server: &str, authority: &str, token: &str) -> Self {
        let cluster = json!({"server": server, "certificate-authority-data": authority});
        Self { cluster, user: json!({"token": token}), namespace: "default".into() }
    }

    /// The current context of a user's kubeconfig.
    pub(crate) fn of_current_context(read: Result<Kubeconfig, KubeconfigError>) -> Result<Self> {
        let Kubeconfig { current_context, contexts, clusters, auth_infos, .. } =
            read.cannot("read the kubeconfig of the existing cluster")?;
        let context = contexts.into_iter().find(|named| Some(&named.name) == current_context.as_ref());
        let found = context.and_then(|named| named.context).and_then(|context| {
            let cluster = clusters.into_iter().find(|named| named.name == context.cluster)?.cluster?;
            let user = auth_infos.into_iter().find(|named| Some(&named.name) == context.user.as_ref());
            let user = user.and_then(|named| named.auth_info).unwrap_or_default();
            Some(Self { cluster: json!(cluster), user: json!(user), namespace: String::new() })
        });
        found.ok_or_else(|| {
            Error(
                "the kubeconfig has no current context. Choose one with `kubectl config use-context`".into(),
            )
        })
    }

    pub(crate) fn server(&self) -> &str {
        self.cluster["server"].as_str().unwrap_or_default()
    }

    /// The same namespace at another address, with nothing in between.
    pub(crate) fn at(mut self, server: &str) -> Self {
        self.cluster["server"] = json!(server);
        self.cluster["proxy-url"] = Value::Null;
        self
    }

    /// With no `token`, it brings no credentials.
    pub(crate) fn with_token(&self, token: Option<&str>) -> Self {
        Self { user: json!({"token": token}), ..self.clone() }
    }

    /// JSON is YAML too.
    pub(crate) fn to_json(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": self.cluster}],
            "users": [{"name": "test", "user": self.user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": self.namespace}}],
        })
    }

    pub(crate) async fn config(&self) -> Result<Config> {
        crate::tls::ensure_provider();
        let kubeconfig: Kubeconfig = serde_json::from_value(self.to_json()).cannot("make a kubeconfig")?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default())
            .await
            .cannot("load the kubeconfig")?;
        // A proxy from the environment must never get loopback traffic.
        if config.cluster_url.host() == Some("127.0.0.1") {
            config.proxy_url = None;
        }
        Ok(config)
    }

    /// A client that sends each request once.
    pub(crate) async fn plain_client(&self) -> Result<Client> {
        let mut config = self.config().await?;
        config.default_retry = false;
        Client::try_from(config).cannot("make a client")
    }
}
