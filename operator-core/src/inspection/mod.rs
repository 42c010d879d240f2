//! What `operator-testing` needs from inside an operator. It is no part of the public API.
//!
//! [`describe`] says what an operator needs from a cluster. An [`Inspector`] reports what a running operator is doing,
//! and controls its queues. An [`Auditor`] checks its runs. The [`link`] gives another thread or process access to
//! both.

mod auditor;
mod description;
mod inspector;
pub mod link;

use serde_json::Value;
use tokio::runtime::Handle;

use crate::{
    client::Connector,
    env::Env,
    operator::{Operator, RunError},
    types::Selectors,
};

pub use self::{
    auditor::{Auditor, Findings},
    description::{
        Description, KindName, LockName, MemberNeeds, PROTOCOL, Release, Role, WebhookSetup, describe,
    },
    inspector::{HeldShards, Inspector, Mark, MemberStatus, Status, WatchStatus},
};
pub use crate::{
    client::{
        body::fold_string_data,
        encoding::for_apply as apply_text,
        kubeconfig::{config_of, read as read_kubeconfig},
    },
    context::outside::{OUTSIDE_PATH, OUTSIDE_REFUSAL},
    election::settings::MEMBER_OF,
    install::{
        compatibility::{UnsafeChange, unsafe_changes},
        schema::crd_of,
    },
    manifest::{Document, parse as parse_manifest},
    member::source::{CLUSTER_API_LABEL, MEMBER_LABEL},
    telemetry::{
        may_be_logged,
        observer::{RunEvent, RunObserver},
    },
    types::{digest::of_objects as digest, kind::is_built_in_group, request_info::RequestInfo},
    webhook::conversion::convert,
};
#[cfg(feature = "simulation")]
pub use crate::{
    env::machine::{Machine, TaskSlot, spawn_on_machine},
    types::hash::IS_SIMULATING,
};

/// The innermost values of an object, by the paths that `plan` prints for them.
pub fn values_by_path(object: &Value) -> std::collections::BTreeMap<String, Value> {
    let fields = crate::diff::versions::changed_fields(None, Some(object)).into_iter();
    fields.map(|field| (field.path.to_string(), field.new.cloned().unwrap_or_default())).collect()
}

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

/// Runs the operator on `machine`, with no socket and no thread, and sends every request to `client`. `seed` decides
/// all that the runtime leaves to chance. `name` stands for the name of the pod.
#[cfg(feature = "simulation")]
pub async fn run_in_memory(
    mut operator: Operator,
    client: kube::Client,
    machine: std::sync::Arc<dyn Machine>,
    (name, seed): (String, u64),
    shutdown: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let lock = &mut operator.candidacy.lock;
    lock.identity = Some(name);
    lock.namespace.get_or_insert_with(|| client.default_namespace().into());
    operator.observing = Default::default();
    let connector = Connector::in_memory(Env::simulated(machine, seed), client);
    operator.run_hooks_on(Handle::current(), connector, shutdown).await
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
