//! Asks the API server for its version, the resources that it serves, and the current resource version of a kind.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::{
        apis::meta::v1::{APIGroupList, APIResource, APIResourceList},
        version::Info,
    },
};
use kube::{api::ListMeta, client::Body};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    api::{Failure, Request},
    connect::Connector,
    http::ApiClient,
};
use crate::{
    cache::NamespaceScope,
    types::{Backoff, ErrorKind, KindInfo, Source, Version, kind::group_of},
};

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(15);

/// How many times [`retry_on_overload`] sends a request. All the tries together take about a minute.
const MAX_TRIES_ON_OVERLOAD: u32 = 10;

impl ApiClient {
    /// Returns the server's version. Success shows that the server is reachable and accepts our credentials.
    pub(crate) async fn server_version(&self) -> Result<String, Failure> {
        Ok(self.get::<Info>("/version").await?.git_version)
    }

    /// Whether discovery lists `kind`.
    pub(crate) async fn discovers(&self, kind: &KindInfo) -> Result<bool, Failure> {
        Ok(self.resources_in(&kind.api_version).await?.contains(&kind.plural))
    }

    /// The names of the resources in `api_version`, such as `claims` and `claims/status`.
    pub(crate) async fn resources_in(&self, api_version: &str) -> Result<Vec<String>, Failure> {
        let is_served =
            self.versions_of(group_of(api_version)).await?.iter().any(|served| served == api_version);
        let resources = if is_served { self.resources_at(api_version).await? } else { Vec::new() };
        Ok(resources.into_iter().map(|resource| resource.name).collect())
    }

    /// The kinds that `group` serves at the API versions that `is_wanted`, with the preferred version first.
    pub(crate) async fn kinds_in(
        &self,
        group: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Arc<KindInfo>>, Failure> {
        let mut kinds = Vec::new();
        for api_version in self.versions_of(group).await?.iter().filter(|version| is_wanted(version)) {
            let resources = self.resources_at(api_version).await?.into_iter();
            kinds.extend(resources.filter(|resource| !resource.name.contains('/')).map(|resource| {
                KindInfo::new(api_version, &resource.kind, &resource.name, resource.namespaced)
            }));
        }
        Ok(kinds)
    }

    /// The API versions of `group`. Ask for these first, because the path of a version that is not served gives a 404.
    async fn versions_of(&self, group: &str) -> Result<Vec<String>, Failure> {
        if group.is_empty() {
            return Ok(vec!["v1".into()]);
        }
        let APIGroupList { groups } = self.get("/apis").await?;
        let versions =
            groups.into_iter().filter(|found| found.name == group).flat_map(|found| found.versions);
        Ok(versions.map(|version| version.group_version).collect())
    }

    async fn resources_at(&self, api_version: &str) -> Result<Vec<APIResource>, Failure> {
        let root = if api_version.contains('/') { "apis" } else { "api" };
        match self.get::<APIResourceList>(&format!("/{root}/{api_version}")).await {
            Err(failure) if failure.code() == Some(404) => Ok(Vec::new()),
            list => Ok(list?.resources),
        }
    }

    /// The version that a list of `source` would have now.
    pub(crate) async fn current_version(
        &self,
        source: &Source,
        scope: &NamespaceScope,
    ) -> Result<Version, Failure> {
        #[derive(Deserialize)]
        struct ListHead {
            metadata: ListMeta,
        }
        let source = Arc::new(Source { metadata_only: true, ..source.clone() });
        let request = Request::list(&source, scope.as_deref(), 1, None);
        self.throttle().await;
        let ListHead { metadata } = serde_json::from_str(&self.send(&request, DISCOVERY_TIMEOUT).await?)
            .map_err(Failure::undecodable_reply)?;
        Ok(metadata.resource_version.unwrap_or_default().as_str().into())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.throttle().await;
        let body = self.exchange(http::Request::get(path).body(Body::empty()), DISCOVERY_TIMEOUT).await?;
        serde_json::from_str(&body).map_err(Failure::undecodable_reply)
    }
}

/// Retries `ask` with backoff while the server answers that it is overloaded or failing.
pub(crate) async fn retry_on_overload<T, Answer: Future<Output = Result<T, Failure>>>(
    ask: impl Fn() -> Answer,
) -> Result<T, Failure> {
    for tries in 1..MAX_TRIES_ON_OVERLOAD {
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

/// Checks that the server can be reached and accepts the credentials, and returns its version.
pub(crate) async fn check_connection(connector: &Connector) -> Result<String, String> {
    let api = connector.client()?;
    retry_on_overload(|| api.server_version()).await.map_err(|failure| {
        let action = format_args!("reach the API server at {}", connector.server());
        let error = failure.to_error(action, &KindInfo::of::<CustomResourceDefinition>());
        let remedy = ". Check that the cluster is running, or choose another with --kubeconfig or --context";
        format!("{error}{}", if error.kind() == ErrorKind::Forbidden { "" } else { remedy })
    })
}
