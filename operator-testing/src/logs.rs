//! Logs for an operator that runs in this process, kept apart from those of the other tests.

use std::sync::LazyLock;

use operator_core::inspection::may_be_logged;
use tracing::{Dispatch, subscriber::NoSubscriber};
use tracing_subscriber::{
    EnvFilter,
    filter::filter_fn,
    fmt::{
        MakeWriter,
        time::{FormatTime, SystemTime},
    },
    layer::SubscriberExt,
};

/// Keeps a second subscriber alive. If a process has only one subscriber, tracing asks the current thread's subscriber
/// whether each new log statement is enabled, and caches the answer. A thread with no subscriber would then disable
/// that statement permanently.
static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

/// Limits the HTTP and TLS libraries to `info`. Under `RUST_LOG=debug` their lines would bury the operator's lines.
const PLUMBING: &str = "kube_client=info,hyper=info,hyper_util=info,rustls=info,tower=info";

/// Returns a subscriber that writes to `writer`. The level is `info`, unless `RUST_LOG` overrides it.
pub(crate) fn to(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Dispatch {
    with_timer(writer, SystemTime)
}

pub(crate) fn with_timer(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
    timer: impl FormatTime + Send + Sync + 'static,
) -> Dispatch {
    LazyLock::force(&SECOND_SUBSCRIBER);
    let chosen = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = EnvFilter::builder().parse_lossy(format!("info,{PLUMBING},{chosen}"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(false)
        .with_timer(timer)
        .with_writer(writer)
        .finish()
        .with(filter_fn(may_be_logged))
        .into()
}
