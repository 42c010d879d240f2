//! Small questions to the server: what it is, what it serves, and how far its versions have come.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{APIGroupList, APIResourceList},
    version::Info,
};
use kube::{api::ListMeta, client::Body};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    api::{Api, Call, Failure, Request},
    http::HttpApi,
};
use crate::{
    cache::store::Shard,
    vocabulary::{key::ObjectKey, kind::KindInfo, version::Version, view::Source},
};

const PATIENCE: Duration = Duration::from_secs(15);

impl HttpApi {
    /// The server's version, which shows that it can be reached and takes our credentials.
    pub(crate) async fn server_version(&self) -> Result<String, Failure> {
        Ok(self.get::<Info>("/version").await?.git_version)
    }

    /// Whether discovery lists `kind`.
    pub(crate) async fn discovers(&self, kind: &KindInfo) -> Result<bool, Failure> {
        Ok(self.resources_in(&kind.api_version).await?.contains(&kind.plural))
    }

    /// Such as `claims` and `claims/status`. A group is asked about only if it exists.
    pub(crate) async fn resources_in(&self, api_version: &str) -> Result<Vec<String>, Failure> {
        let path = if api_version.contains('/') {
            let APIGroupList { groups } = self.get("/apis").await?;
            let mut versions = groups.iter().flat_map(|group| &group.versions);
            if !versions.any(|version| version.group_version == api_version) {
                return Ok(Vec::new());
            }
            format!("/apis/{api_version}")
        } else {
            format!("/api/{api_version}")
        };
        match self.get::<APIResourceList>(&path).await {
            Err(failure) if failure.code() == Some(404) => Ok(Vec::new()),
            list => Ok(list?.resources.into_iter().map(|resource| resource.name).collect()),
        }
    }

    /// The version that a list of `source` would have now.
    pub(crate) async fn current_version(&self, source: &Source, shard: &Shard) -> Result<Version, Failure> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
        }
        let source = Arc::new(Source { metadata_only: true, ..source.clone() });
        let everywhere = ObjectKey::new(shard.as_deref(), "");
        let request = Request::new(
            Call::List { source: source.clone(), limit: 1, after: None },
            &source.kind,
            &everywhere,
        );
        self.admit().await;
        let Page { metadata } =
            serde_json::from_str(&self.send(&request, PATIENCE).await?).map_err(Failure::garbled)?;
        Ok(metadata.resource_version.unwrap_or_default().as_str().into())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.admit().await;
        let body = self.exchange(http::Request::get(path).body(Body::empty()), PATIENCE).await?;
        serde_json::from_str(&body).map_err(Failure::garbled)
    }
}
