//! Returns a control plane to its initial state, by deleting keys in etcd.
//!
//! Deleting in etcd needs no list of kinds, and bypasses finalizers. The API server learns of the deletions through its
//! watches on etcd.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::json;

use super::{
    etcd::{BATCH, call},
    servers::Servers,
};
use crate::{
    error::{Context, Error, Result},
    wait::{PATIENCE, poll},
};

/// The keys that the servers themselves write at any time. A wipe ignores them.
const HOUSEKEEPING: &[&str] = &[
    "configmaps/kube-system/extension-apiserver-authentication",
    "configmaps/kube-system/kube-apiserver-legacy-service-account-token-tracking",
    "leases/kube-system/apiserver-",
    "leases/kube-system/kube-apiserver-",
    "masterleases/",
    "peerserverleases/",
    "services/specs/default/kubernetes",
    "ipaddresses/10.0.0.1",
    "servicecidrs/kubernetes",
];

/// The keys of objects that change how the API server behaves. Such an object stays in effect for a moment after it is
/// deleted, so a control plane to which a test has added one is not reused.
const CONFIGURATION: &[&str] = &[
    "apiextensions.k8s.io/",
    "apiregistration.k8s.io/",
    "flowschemas/",
    "limitranges/",
    "mutating",
    "prioritylevelconfigurations/",
    "resourcequotas/",
    "validating",
];

/// A control plane that needs more deletions than this is not reused, because the API server would still be processing
/// them when the next test starts.
const MOST_DELETIONS: usize = 1000;

/// The etcd revision at which each key was last written. Keys are given without the control plane's prefix.
pub(super) struct Baseline(BTreeMap<String, String>);

impl Baseline {
    pub(super) async fn of(servers: &Servers) -> Result<Self> {
        #[derive(Deserialize)]
        struct Entry {
            key: String,
            mod_revision: String,
        }
        let [start, end] =
            ['/', '0'].map(|last| BASE64_STANDARD.encode(format!("/{}{last}", servers.prefix)));
        let mut range =
            call(servers, "range", json!({"key": start, "range_end": end, "keys_only": true})).await?;
        let entries: Vec<Entry> = serde_json::from_value(range["kvs"].take()).cannot("read etcd's keys")?;
        let entries = entries.into_iter().filter_map(|Entry { key, mod_revision }| {
            let key = String::from_utf8(BASE64_STANDARD.decode(key).ok()?).ok()?;
            Some((key.get(servers.prefix.len() + 2..)?.to_owned(), mod_revision))
        });
        Ok(Self(entries.filter(|(key, _)| !is_among(key, HOUSEKEEPING)).collect()))
    }

    /// Deletes the keys that were added since the baseline was taken. Fails if that would not undo every change.
    pub(super) async fn restore(&self, servers: &Servers) -> Result {
        await_last_requests(servers).await?;
        // The garbage collector can react to a deletion with a write, so repeat until a round finds nothing to delete.
        for _ in 0..5 {
            let Self(now) = Self::of(servers).await?;
            let added = Vec::from_iter(now.keys().filter(|key| !self.0.contains_key(*key)));
            let changed =
                self.0.iter().find(|(key, revision)| now.get(*key) != Some(revision)).map(|(key, _)| key);
            if let Some(key) = changed.or(added.iter().copied().find(|key| is_among(key, CONFIGURATION))) {
                return Err(Error(format!("{key} was written")));
            } else if added.len() > MOST_DELETIONS {
                return Err(Error(format!("{} objects were made", added.len())));
            } else if added.is_empty() {
                return Ok(());
            }
            for keys in added.chunks(BATCH) {
                let keys =
                    keys.iter().map(|key| BASE64_STANDARD.encode(format!("/{}/{key}", servers.prefix)));
                let deletions = Vec::from_iter(keys.map(|key| json!({"request_delete_range": {"key": key}})));
                call(servers, "txn", json!({"success": deletions})).await?;
            }
        }
        Err(Error("something keeps writing to it".into()))
    }
}

/// Whether `key` matches an entry of `prefixes`. An entry that contains a `/` and ends in a letter or a digit must
/// match the whole key. Any other entry matches as a prefix.
fn is_among(key: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| {
        key.strip_prefix(prefix)
            .is_some_and(|rest| rest.is_empty() || prefix.ends_with(['/', '-']) || !prefix.contains('/'))
    })
}

/// Waits until the API server is executing no other request. A write of the previous test can still be in flight.
async fn await_last_requests(servers: &Servers) -> Result {
    let client = servers.access.plain_client().await?;
    let is_quiet = async || {
        let request =
            http::Request::get("/debug/api_priority_and_fairness/dump_priority_levels").body(Vec::new());
        let table = match client.request_text(request.ok()?).await {
            Ok(table) => table,
            Err(error) => return Some(Err(error)),
        };
        let mut rows = table.lines().map(|line| line.split(',').map(str::trim));
        let column = rows.next()?.position(|title| title == "ExecutingRequests")?;
        // The count includes this request itself.
        (rows.filter_map(|mut row| row.nth(column)?.parse::<u32>().ok()).sum::<u32>() <= 1).then_some(Ok(()))
    };
    let quiet =
        poll(PATIENCE / 60, is_quiet).await.ok_or("they do not end").cannot("wait for the last requests")?;
    quiet.cannot("ask for the last requests")
}
