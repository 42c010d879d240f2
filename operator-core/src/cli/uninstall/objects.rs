//! Listing, deleting and waiting for objects of any kind, as JSON.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use crate::{
    client::{ApiClient, Call, READ_TIMEOUT, Request},
    types::{KindInfo, ObjectKey, Selectors, Source},
};

const POLLING: Duration = Duration::from_millis(250);
const MAX_NAMED: usize = 20;

pub(super) struct FoundObject {
    pub(super) kind: Arc<KindInfo>,
    pub(super) key: ObjectKey,
    pub(super) json: Value,
}

impl FoundObject {
    pub(super) fn finalizers(&self) -> Vec<&str> {
        self.json["metadata"]["finalizers"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect()
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.json["metadata"].get("deletionTimestamp").is_some()
    }
}

impl std::fmt::Display for FoundObject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind.kind, self.key)
    }
}

/// One line for each of the first objects, with its finalizers.
pub(super) fn lines(objects: &[FoundObject]) -> String {
    let line = |object: &FoundObject| match object.finalizers().join(", ") {
        none if none.is_empty() => format!("- {object}\n"),
        finalizers => format!("- {object}: {finalizers}\n"),
    };
    let more = objects.len().checked_sub(MAX_NAMED + 1).map(|others| format!("- and {} more\n", others + 1));
    objects.iter().take(MAX_NAMED).map(line).chain(more).collect()
}

pub(super) struct ObjectClient {
    pub(super) api: ApiClient,
    /// The time limit for each call of `await_none`.
    pub(super) timeout: Duration,
}

impl ObjectClient {
    /// The metadata of every object of `kind`.
    pub(super) async fn all(&self, kind: &Arc<KindInfo>) -> Result<Vec<FoundObject>, String> {
        self.list(Source { kind: kind.clone(), selectors: Selectors::default(), metadata_only: true }, None)
            .await
    }

    /// Lists all pages. The list is empty if the kind is not served.
    pub(super) async fn list(
        &self,
        source: Source,
        namespace: Option<&str>,
    ) -> Result<Vec<FoundObject>, String> {
        let (kind, mut objects) = (source.kind.clone(), Vec::new());
        let add = |json: &str| {
            let json: Value = json.parse().unwrap_or_default();
            let [namespace, name] = ["namespace", "name"].map(|field| json["metadata"][field].as_str());
            let key = ObjectKey::new(namespace, name.unwrap_or_default());
            objects.push(FoundObject { kind: kind.clone(), key, json });
        };
        match self.api.list_each(source, namespace, add).await {
            Err(failure) if failure.code() != Some(404) => {
                Err(failure.to_error(format_args!("list {kind}"), &kind).to_string())
            }
            _ => Ok(objects),
        }
    }

    /// Deletes with background propagation, like `kubectl delete`, so the garbage collector removes the children
    /// afterwards.
    pub(super) async fn delete(&self, object: &FoundObject) -> Result<(), String> {
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": object.json["metadata"]["uid"]}});
        let request = Request::new(Call::Delete(options), &object.kind, &object.key);
        match self.api.send(&request, READ_TIMEOUT).await {
            Err(failure) if !failure.is_missing_object() => Err(request.error(&failure).to_string()),
            _ => Ok(()),
        }
    }

    /// Polls `remaining` until it returns no objects. `remedy` goes into the error on a timeout.
    pub(super) async fn await_none(
        &self,
        remaining: impl AsyncFn() -> Result<Vec<FoundObject>, String>,
        remedy: &str,
    ) -> Result<(), String> {
        let began = self.api.env.now();
        loop {
            match remaining().await? {
                none if none.is_empty() => return Ok(()),
                left if self.api.env.now() - began >= self.timeout => {
                    let timeout = humantime::format_duration(self.timeout);
                    return Err(format!(
                        "these are still there after {timeout}:\n{}{remedy}, and run this again",
                        lines(&left)
                    ));
                }
                _ => tokio::time::sleep(POLLING).await,
            }
        }
    }
}
