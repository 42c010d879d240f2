//! Logs for an operator that runs in this process, kept apart from those of the other tests.

use std::sync::LazyLock;

use operator_core::inspection::may_be_logged;
use tracing::{Dispatch, subscriber::NoSubscriber};
use tracing_subscriber::{EnvFilter, filter::filter_fn, fmt::MakeWriter, layer::SubscriberExt};

/// With only one subscriber in a process, tracing asks the current thread's about each new log statement.
/// A thread that has none would then silence that statement for good.
static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

/// What would bury the operator's lines under `RUST_LOG=debug`.
const PLUMBING: &str = "kube_client=info,hyper=info,hyper_util=info,rustls=info,tower=info";

/// Logs at the level `info`, and as `RUST_LOG` says beyond that.
pub(crate) fn to(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Dispatch {
    LazyLock::force(&SECOND_SUBSCRIBER);
    let chosen = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = EnvFilter::builder().parse_lossy(format!("info,{PLUMBING},{chosen}"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(false)
        .with_writer(writer)
        .finish()
        .with(filter_fn(may_be_logged))
        .into()
}
