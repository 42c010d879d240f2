//! The context of the hooks that run once the caches are current.

use std::{ops::Deref, sync::Arc, time::Duration};

use super::{
    live::LiveCx,
    reader::{AnyCx, CacheCx, Reader},
};
use crate::{
    cache::OpenWatch,
    queue::{ReadScope, Waiters},
    telemetry::RunEvent,
    types::Cause,
};

/// How often a key looks again for what it awaits, if the notification could be sent on another replica.
const TOPIC_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// The context of one run of a hook. It has every method of [`LiveCx`], and also allows cached reads.
///
/// A cached read through this context subscribes the key: when the object changes, is created or is deleted, the key
/// runs again. `#[on_init]` and tasks have no key, so their reads subscribe to nothing, and their calls of
/// [`rerun_after`](Self::rerun_after) and [`wait_for`](Self::wait_for) do nothing.
///
/// ```
/// use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Checker {
///     accounts: Cache<ServiceAccount>,
/// }
///
/// #[hooks]
/// impl Checker {
///     #[reconcile]
///     async fn check(&self, cx: &Cx, pod: &Pod) -> Result<()> {
///         if self.accounts.get(cx, Key::beside(pod, "default"))?.is_none() {
///             println!("no account yet, in a run for this reason: {}", cx.cause());
///         }
///         cx.rerun_after(std::time::Duration::from_secs(600));
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Cx(pub(crate) LiveCx);

impl Cx {
    /// Runs this key again after `delay`, or sooner if something wakes it.
    ///
    /// If this run fails, the key runs again after `delay` or its backoff, whichever is sooner, and a `delay` under 500
    /// ms is raised to 500 ms. The request applies only until the next run, which must ask again.
    pub fn rerun_after(&self, delay: Duration) {
        self.with_run(|run| run.rerun_after(delay));
    }

    /// Runs this key again when `topic` is notified. Use a topic to wait for something that no cache
    /// shows, such as a freed address.
    ///
    /// The controllers of an operator share their topics. A notification that came earlier in this run also counts, so
    /// a hook can check its condition first and call `wait_for` afterwards.
    ///
    /// A notification reaches only the replica that sends it. So with `--shards`, the key also runs again after 10 s.
    pub fn wait_for(&self, topic: impl AsRef<str>) {
        if self.term().replica().is_sharded {
            self.rerun_after(TOPIC_POLL_INTERVAL);
        }
        self.note(|| RunEvent::WaitsFor(topic.as_ref().into()));
        let topic = topic.as_ref().into();
        self.schedule(|scheduler, run| scheduler.wait_for(run, topic));
    }

    /// Wakes the key that has waited longest for `topic`. If that key is gone or its run fails, the next
    /// waiter is woken.
    pub fn notify_one(&self, topic: impl AsRef<str>) {
        self.notify(topic.as_ref(), Waiters::One);
    }

    /// Wakes every key that waits for `topic`.
    pub fn notify_all(&self, topic: impl AsRef<str>) {
        self.notify(topic.as_ref(), Waiters::All);
    }

    /// Why this run happened.
    pub fn cause(&self) -> &Cause {
        self.keyed().map_or(&Cause::FirstPass, |(_, item)| &item.cause)
    }

    /// Whether this key existed at init, and has not run successfully since.
    pub fn is_first_pass(&self) -> bool {
        self.keyed().is_none_or(|(_, item)| item.first_pass)
    }

    fn notify(&self, topic: &str, waiters: Waiters) {
        self.note(|| RunEvent::Notified(topic.into()));
        let sender = self.keyed().map(|(run, _)| (self.home().term(), run));
        self.term().replica().active_terms.notify(topic, waiters, sender);
    }

    /// Keeps `watch` running for as long as the runs of this key keep opening the watch.
    pub(crate) fn keep_open(&self, watch: &Arc<OpenWatch>) {
        self.reader().depend(watch.id, ReadScope::State);
        let Some((run, _)) = self.keyed().filter(|_| !self.is_cancelled()) else { return };
        self.term().queues().keep_watch(&run.queue_key, self.term().scheduled_id(watch.id), watch);
    }
}

impl AnyCx for Cx {
    fn reader(&self) -> Reader<'_> {
        self.0.reader()
    }
}

impl CacheCx for Cx {}

impl Deref for Cx {
    type Target = LiveCx;

    fn deref(&self) -> &LiveCx {
        &self.0
    }
}
