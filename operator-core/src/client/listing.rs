//! Requests and whole lists for the subcommands and for the check at start-up, which need no cache.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::ListMeta;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{ApiClient, Failure, READ_TIMEOUT, Request};
use crate::types::{KindInfo, Source};

const PAGE: u32 = 500;
const MAX_TRIES: u32 = 4;

#[derive(Deserialize)]
struct ListPage<'a> {
    #[serde(default)]
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl ApiClient {
    /// Sends `request`, and repeats it a few times if the server asks for that.
    pub(crate) async fn send_until_admitted(&self, request: &Request) -> Result<String, Failure> {
        for _ in 1..MAX_TRIES {
            match self.send(request, READ_TIMEOUT).await {
                Err(failure) if failure.code() == Some(429) => {
                    tokio::time::sleep(failure.retry_after().unwrap_or(Duration::from_secs(1))).await;
                }
                result => return result,
            }
        }
        self.send(request, READ_TIMEOUT).await
    }

    /// Calls `visit` with the JSON of each object. Only one page is in memory at a time.
    pub(crate) async fn list_each(
        &self,
        source: Source,
        namespace: Option<&str>,
        mut visit: impl FnMut(&str),
    ) -> Result<(), Failure> {
        let (source, mut after) = (Arc::new(source), None);
        loop {
            let request = Request::list(&source, namespace, PAGE, after);
            let text = self.send_until_admitted(&request).await?;
            let page: ListPage = serde_json::from_str(&text).map_err(Failure::undecodable_reply)?;
            page.items.iter().flatten().for_each(|object| visit(object.get()));
            after = page.metadata.continue_.filter(|token| !token.is_empty());
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Reads a CRD by listing it, since an operator's role lets it list its CRDs and not get them.
    pub(crate) async fn installed_crd(&self, name: &str) -> Result<Option<Value>, Failure> {
        let (source, mut found) = (Source::named(KindInfo::of::<CustomResourceDefinition>(), name), None);
        self.list_each(Source { metadata_only: false, ..source }, None, |crd| found = crd.parse().ok())
            .await?;
        Ok(found)
    }
}
