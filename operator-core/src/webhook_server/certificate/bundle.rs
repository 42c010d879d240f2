//! Pure functions that compute the patches for the `caBundle` of a webhook configuration or a CRD.

use std::net::IpAddr;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::keyring::Keyring;

#[derive(Default)]
pub(super) struct BundlePlan {
    /// A merge patch, or `None` if every `caBundle` that this operator manages is current.
    pub(super) patch: Option<Value>,
    pub(super) leads_elsewhere: bool,
}

/// Plans the update of `target`'s bundles. A merge patch replaces the whole list of webhooks, but its field manager
/// takes ownership only of the fields that change.
pub(super) fn plan(target: &Value, keyring: &Keyring) -> BundlePlan {
    let (bundle, hosts) = (BASE64_STANDARD.encode(keyring.bundle()), keyring.hosts());
    let (mut is_stale, mut leads_elsewhere) = (false, false);
    let mut trust = |mut webhook: Value| {
        if let Some(config) = webhook.get_mut("clientConfig").filter(|config| config.is_object()) {
            let [name, namespace] =
                ["name", "namespace"].map(|field| config["service"][field].as_str().unwrap_or_default());
            let host = config["url"].as_str().map_or(Some(format!("{name}.{namespace}.svc")), host_of);
            if !host.is_some_and(|host| hosts.contains(&host)) {
                leads_elsewhere = true;
            } else if config["caBundle"] != *bundle {
                (config["caBundle"], is_stale) = (json!(bundle), true);
            }
        }
        webhook
    };
    let patch = match target["webhooks"].as_array() {
        Some(webhooks) => json!({"webhooks": Vec::from_iter(webhooks.iter().cloned().map(trust))}),
        None => {
            json!({"spec": {"conversion": {"webhook": trust(target["spec"]["conversion"]["webhook"].clone())}}})
        }
    };
    BundlePlan { patch: is_stale.then(|| only_on(target, patch)), leads_elsewhere }
}

/// Returns a patch that removes `manager` from a CRD's `managedFields`. While `manager` owns the `caBundle`, no apply
/// can remove the CRD's `conversion`, which a rollback must do.
pub(super) fn disowning(target: &Value, manager: &str) -> Option<Value> {
    let entries = target["metadata"]["managedFields"].as_array().filter(|_| target["spec"].is_object())?;
    let others = Vec::from_iter(entries.iter().filter(|entry| entry["manager"] != manager));
    // The API server treats an empty `managedFields` as no change.
    (1..entries.len())
        .contains(&others.len())
        .then(|| only_on(target, json!({"metadata": {"managedFields": others}})))
}

/// Makes `patch` conditional on the `resourceVersion` of `target`.
pub(super) fn only_on(target: &Value, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = target["metadata"]["resourceVersion"].clone();
    patch
}

/// Returns the host of `url`, normalized as in a certificate's subject alternative names.
pub(super) fn host_of(url: &str) -> Option<String> {
    let host = url.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).to_lowercase();
    Some(host.parse::<IpAddr>().map_or(host, |address| address.to_string()))
}
