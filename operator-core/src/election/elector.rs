//! The public handles of the election, which send commands to the election driver.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    annotations::LeaseAnnotations,
    driver::{Acquired, Command, ElectionDriver},
    settings::{ElectionError, Lock},
    sharded::LockView,
};
use crate::{client::Connector, env::Env, fence::Fence, types::ObjectKey};

/// One candidate for a lock. It renews the lock on a thread of its own, which ends when the `Elector` is dropped.
pub struct Elector {
    pub(crate) status: ElectionStatus,
    commands: mpsc::UnboundedSender<Command>,
}

impl Elector {
    /// Prepares to compete for `lock`. Nothing is written before [`campaign`](Self::campaign).
    pub fn start(config: kube::Config, lock: Lock) -> Result<Self, ElectionError> {
        Self::start_with(&Connector::new(Env::system(), config, &lock.name), &lock)
    }

    pub(crate) fn start_with(connector: &Connector, lock: &Lock) -> Result<Self, ElectionError> {
        lock.check()?;
        let identity = lock.unique_identity(&connector.env);
        let status = ElectionStatus {
            lock: lock.name.clone(),
            identity,
            holder: Arc::default(),
            last_loss: Arc::default(),
            view: Default::default(),
        };
        let key =
            ObjectKey::new(lock.namespace.as_deref().or(Some(connector.default_namespace())), &lock.name);
        let (commands, inbox) = mpsc::unbounded_channel();
        let thread = connector.env.spawn_thread("election", "holds the election", || {
            Ok(ElectionDriver::new(connector.unlimited_client()?, lock, key, status.clone()).run(inbox))
        });
        thread.map_err(ElectionError)?.detach();
        Ok(Self { status, commands })
    }

    /// The name that this candidate writes into the lock.
    pub fn identity(&self) -> &str {
        &self.status.identity
    }

    /// Waits until this candidate holds the lock. Dropping the future withdraws the candidate.
    ///
    /// Call this only once all the work of an earlier term has stopped.
    pub async fn campaign(&mut self) -> Result<Leadership<'_>, ElectionError> {
        self.campaign_with(|| ()).await
    }

    /// Like [`campaign`](Self::campaign), but calls `on_standby` if the lock cannot be acquired at once.
    pub(crate) async fn campaign_with(
        &mut self,
        on_standby: impl FnOnce(),
    ) -> Result<Leadership<'_>, ElectionError> {
        let ((won, acquired), (waiting, wait)) = (oneshot::channel(), oneshot::channel());
        self.send(Command::Campaign { won, waiting });
        let mut guard = CampaignGuard(Some(self));
        let standby = async {
            if wait.await.is_ok() {
                on_standby();
            }
            std::future::pending().await
        };
        let grant = tokio::select! { biased; never = standby => never, acquired = acquired => acquired };
        guard.0 = None;
        let Acquired { fence, handover, annotations } = grant.unwrap_or_else(|_| Err(stopped()))?;
        Ok(Leadership { elector: self, fence, handover, annotations, is_released: false })
    }

    /// Ends the election. If a dropped campaign had just won, this waits until the lock is released.
    pub async fn stop(self) {
        let _ = self.release(None).await;
    }

    fn release(&self, handover: Option<Value>) -> oneshot::Receiver<()> {
        let (done, released) = oneshot::channel();
        self.send(Command::Release { handover, done });
        released
    }

    /// A failure to send is ignored: if the thread has ended, the caller sees the command's reply channel close.
    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }
}

/// The state of a candidate, for the probes, the metrics and the status page.
#[derive(Clone)]
pub(crate) struct ElectionStatus {
    pub(crate) lock: String,
    pub(crate) identity: String,
    /// Who holds the lock, as far as this candidate knows. All clones share the value, and the election driver sets it.
    pub(super) holder: Arc<Mutex<Option<String>>>,
    /// When this candidate last lost the lock, and a sentence that says why.
    pub(crate) last_loss: Arc<Mutex<Option<(std::time::Instant, String)>>>,
    /// The election driver updates the view only while it has a receiver.
    pub(crate) view: watch::Sender<LockView>,
}

impl ElectionStatus {
    pub(crate) fn holder(&self) -> Option<String> {
        self.holder.lock().clone()
    }

    pub(crate) fn leads(&self) -> bool {
        self.holder.lock().as_ref() == Some(&self.identity)
    }
}

fn stopped() -> ElectionError {
    ElectionError("the election's thread has stopped".into())
}

struct CampaignGuard<'a>(Option<&'a Elector>);

impl Drop for CampaignGuard<'_> {
    fn drop(&mut self) {
        self.0.map(|elector| elector.release(None));
    }
}

/// One unbroken term as leader. The lock is renewed for as long as this value is kept.
///
/// Dropping the value does not release the lock, since work may still be running. The lock is left to expire.
#[must_use = "the lock is renewed only while this is kept"]
pub struct Leadership<'a> {
    elector: &'a Elector,
    pub(crate) fence: Arc<Fence>,
    /// The hand-over note that the previous leader left on the lock.
    pub(crate) handover: Option<Value>,
    pub(crate) annotations: Arc<LeaseAnnotations>,
    is_released: bool,
}

impl Leadership<'_> {
    /// Whether the lock is certainly still held. This reads the clock, so the answer is right even just after the
    /// process was frozen. Once the answer is false, it stays false.
    pub fn is_held(&self) -> bool {
        self.fence.is_open()
    }

    /// Completes when [`is_held`](Self::is_held) turns false.
    pub async fn lost(&self) {
        self.fence.closed().await;
    }

    /// A number that is larger in each term than in every earlier term, unless etcd is restored from a backup. Returns
    /// `None` if the server's resource versions are not numbers.
    pub fn fencing_token(&self) -> Option<u64> {
        self.fence.token()
    }

    /// Releases the lock, so that another candidate can take it. Call this only once all work has stopped. If a
    /// successor already holds the lock, nothing is written.
    pub async fn release(self) {
        self.release_with(None).await;
    }

    pub(crate) async fn release_with(mut self, handover: Option<Value>) {
        self.is_released = true;
        let _ = self.elector.release(handover).await;
    }
}

impl Drop for Leadership<'_> {
    fn drop(&mut self) {
        if !self.is_released {
            self.elector.send(Command::Abandon);
        }
    }
}

impl fmt::Debug for Elector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Elector").field("identity", &self.identity()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Leadership<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leadership").field("is_held", &self.is_held()).finish_non_exhaustive()
    }
}
