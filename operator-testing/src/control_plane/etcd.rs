//! Sends requests directly to etcd, bypassing the API server.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::servers::Servers;
use crate::{
    error::{Context, Result},
    naming::text_at,
    wait::PATIENCE,
};

/// etcd's limit on the operations of one transaction.
pub(super) const BATCH: usize = 128;

/// Stores objects as JSON, under the keys that the API server would use. `resource` is the objects' `group/plural`, or
/// only the plural for a core kind.
pub(super) async fn plant(servers: &Servers, resource: &str, objects: impl Iterator<Item = Value>) -> Result {
    let put = |object: Value| {
        let place =
            ["/metadata/namespace", "/metadata/name"].map(|pointer| text_at(&object, pointer)).join("/");
        let key = format!("/{}/{resource}/{}", servers.prefix, place.trim_start_matches('/'));
        json!({"request_put": {"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(object.to_string())}})
    };
    let mut puts = objects.map(put).peekable();
    while puts.peek().is_some() {
        call(servers, "txn", json!({"success": Vec::from_iter(puts.by_ref().take(BATCH))})).await?;
    }
    Ok(())
}

pub(super) async fn call(servers: &Servers, method: &str, request: Value) -> Result<Value> {
    let url = format!("{}/v3/kv/{method}", servers.etcd_url());
    let exchange = move || {
        let agent =
            ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE)).build().new_agent();
        let mut reply = agent.post(url).send(request.to_string()).cannot("ask etcd")?;
        serde_json::from_str(&reply.body_mut().read_to_string().cannot("ask etcd")?)
            .cannot("read etcd's reply")
    };
    tokio::task::spawn_blocking(exchange).await.cannot("ask etcd")?
}
