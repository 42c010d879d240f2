//! What `operator-testing` needs from inside an operator. It is no part of the public API.
//!
//! [`describe`] says what an operator needs from a cluster. An [`Inspector`] reports what a running operator is doing,
//! and controls its queues. An [`Auditor`] checks its runs. The [`link`] gives another thread or process access to
//! both.

mod auditor;
mod description;
mod inspector;
pub mod link;

use std::sync::{Arc, atomic::AtomicU64};

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::runtime::Handle;

use crate::{
    client::Connector,
    env::Env,
    operator::{Operator, RunError},
    types::Selectors,
    webhook_server::WebhookSettings,
};

pub use self::{
    auditor::{Auditor, Findings},
    description::{Description, KindName, LockName, PROTOCOL, Release, Role, WebhookSetup, describe},
    inspector::{Inspector, Mark, Status, WatchStatus},
};
pub use crate::{
    client::{
        body::fold_string_data,
        encoding::for_apply as apply_text,
        kubeconfig::{config_of, read as read_kubeconfig},
    },
    context::outside::{OUTSIDE_PATH, OUTSIDE_REFUSAL},
    install::schema::crd_of,
    manifest::{Document, parse as parse_manifest},
    telemetry::{
        may_be_logged,
        observer::{RunEvent, RunObserver},
    },
    types::{digest::of_objects as digest, kind::is_built_in_group, request_info::RequestInfo},
    webhook::conversion::convert,
};

/// As [`Operator::run`], with the hooks on a runtime of their own as in [`Operator::main`].
pub async fn run(
    operator: Operator,
    hooks: Handle,
    config: kube::Config,
    shutdown: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let connector = Connector::new(Env::system(), config, &operator.name);
    operator.run_hooks_on(hooks, connector, shutdown).await
}

/// Runs with no election and no rate limit, and sends every request to `stand_in`. Each term takes the
/// next of `tokens` as its fencing token. The clock starts at `time`, and follows tokio's.
pub async fn run_in_memory(
    mut operator: Operator,
    stand_in: kube::Client,
    tokens: Arc<AtomicU64>,
    time: Timestamp,
) -> Result<(), RunError> {
    operator.test_setup.tokens = Some(tokens);
    let webhooks = WebhookSettings { address: Default::default(), ..Default::default() };
    let operator = Operator {
        observing: Default::default(),
        webhooks,
        ..operator.leader_elect(false).kube_api_qps(0.0)
    };
    let connector = Connector::in_memory(Env::simulated(time), stand_in);
    operator.run_hooks_on(Handle::current(), connector, std::future::pending()).await
}

/// Like [`Operator::given`], but it is not an error if no field takes the value.
pub fn offer<T: Send + Sync + 'static>(mut operator: Operator, value: T) -> Operator {
    operator.declarations.values.offer(value);
    operator
}

/// Sets the webhooks' URL as `--webhook-url` does, and serves them on a free loopback port.
pub fn reached_at(mut operator: Operator, url: &str) -> Operator {
    operator.webhooks.url = Some(url.into());
    operator.webhooks.address = std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into();
    operator
}

/// Whether an object matches a label and a field selector, as a query spells them.
pub fn matcher(labels: &str, fields: &str) -> Result<impl Fn(&Value) -> bool + use<>, String> {
    let selectors = Selectors::parse(labels, fields)?;
    Ok(move |object: &Value| {
        selectors.matches(|path| path.iter().try_fold(object, |value, name| value.get(name)).cloned())
    })
}
