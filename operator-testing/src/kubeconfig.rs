//! A kubeconfig with one context, which can be modified and written to a file.

use std::path::Path;

use kube::{Client, Config, config::Kubeconfig};
use operator_core::inspection;
use serde_json::{Value, json};

use crate::{
    error::{Context, Error, Result},
    wait::PATIENCE,
};

/// The address, credentials and default namespace with which a client reaches a cluster.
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

    /// Reads the context `name`, or the current context if `name` is `None`. If `file` is `None`, the user's default
    /// kubeconfig is read.
    pub(crate) fn of_context(file: Option<&Path>, name: Option<&str>) -> Result<Self> {
        let Kubeconfig { current_context, contexts, clusters, auth_infos, .. } =
            inspection::read_kubeconfig(file).map_err(Error)?;
        let known = Vec::from_iter(contexts.iter().map(|named| named.name.as_str())).join(", ");
        let context =
            contexts.into_iter().find(|named| Some(&*named.name) == name.or(current_context.as_deref()));
        let found = context.and_then(|named| named.context).and_then(|context| {
            let cluster = clusters.into_iter().find(|named| named.name == context.cluster)?.cluster?;
            let user = auth_infos.into_iter().find(|named| Some(&named.name) == context.user.as_ref());
            let user = user.and_then(|named| named.auth_info).unwrap_or_default();
            let namespace = context.namespace.unwrap_or_else(|| "default".into());
            Some(Self { cluster: json!(cluster), user: json!(user), namespace })
        });
        found.ok_or_else(|| match name {
            Some(name) => Error(format!("the kubeconfig has no context {name:?}. Choose one of: {known}")),
            None => Error(
                "the kubeconfig has no current context. Choose one with `kubectl config use-context`".into(),
            ),
        })
    }

    pub(crate) async fn check_reachable(&self) -> Result {
        let version =
            tokio::time::timeout(PATIENCE / 4, self.plain_client().await?.apiserver_version()).await;
        let version = version.map_err(|_| Error("no answer".into())).and_then(|version| Ok(version?));
        version.map(drop).map_err(|error| {
            Error(format!("cannot reach the existing cluster at {} ({error}). Start it", self.server()))
        })
    }

    pub(crate) fn server(&self) -> &str {
        self.cluster["server"].as_str().unwrap_or_default()
    }

    /// Changes the server's address, and removes any proxy URL.
    pub(crate) fn at(mut self, server: &str) -> Self {
        self.cluster["server"] = json!(server);
        self.cluster["proxy-url"] = Value::Null;
        self
    }

    /// Replaces the credentials with `token`. If `token` is `None`, the result has no credentials.
    pub(crate) fn with_token(&self, token: Option<&str>) -> Self {
        Self { user: json!({"token": token}), ..self.clone() }
    }

    /// Returns the kubeconfig as JSON, which is also valid YAML.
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
        let mut config = inspection::config_of(kubeconfig, None).cannot("load the kubeconfig")?;
        // Read the token file here, because kube would keep its trailing newline, and would prefer a `token` field to
        // the file.
        if let Some(token) =
            config.auth_info.token_file.as_ref().and_then(|file| std::fs::read_to_string(file).ok())
        {
            config.auth_info.token = Some(token.trim().into());
        }
        Ok(config)
    }

    /// Returns a client that never retries a request.
    pub(crate) async fn plain_client(&self) -> Result<Client> {
        let mut config = self.config().await?;
        config.default_retry = false;
        Client::try_from(config).cannot("make a client")
    }
}
