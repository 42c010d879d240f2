//! Runs the election's state machine against the clock and the API server.
//!
//! The driver has a thread, a runtime and a client of its own, so that neither blocking user code nor a queue of writes
//! can delay a renewal.

use std::{convert::Infallible, sync::Arc};

use futures::{TryStreamExt, future::OptionFuture};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    annotations::{ASSIGNMENT, GROUPS, LeaseAnnotations, NAMESPACES, Revision},
    elector::ElectionStatus,
    machine::{ElectionRole, ElectionStep, LockReply, LongLease, StateMachine},
    objects::{LockError, LockObjects},
    record::{LockRecord, Snapshot},
    settings::{ElectionError, Lock, LockUse, Timings},
    sharded::LockView,
};
use crate::{
    cache::Parser,
    client::{ApiClient, Event, HEALTHY_WATCH, Start},
    env::BootTime,
    fence::Fence,
    types::{Backoff, KindInfo, ObjectKey, Source, Version},
};

pub(super) enum Command {
    Campaign {
        won: oneshot::Sender<Result<Acquired, ElectionError>>,
        /// Signalled if the lock cannot be acquired at once.
        waiting: oneshot::Sender<()>,
    },
    Release {
        handover: Option<Value>,
        /// Dropped when the release has succeeded or been given up.
        done: oneshot::Sender<()>,
    },
    Abandon,
}

pub(super) struct Acquired {
    pub(super) fence: Arc<Fence>,
    pub(super) handover: Option<Value>,
    pub(super) annotations: Arc<LeaseAnnotations>,
}

pub(super) struct ElectionDriver {
    key: ObjectKey,
    timings: Timings,
    api: ApiClient,
    machine: StateMachine,
    objects: LockObjects,
    fence: Option<Arc<Fence>>,
    won: Option<oneshot::Sender<Result<Acquired, ElectionError>>>,
    waiting: Option<oneshot::Sender<()>>,
    releasing: Vec<oneshot::Sender<()>>,
    /// The hand-over note that was on the lock before our last write, or the note to leave when we release the lock.
    handover: Option<Value>,
    /// The annotations of the term that holds the lock, and the last revision that caused an early renewal.
    annotations: Option<(Arc<LeaseAnnotations>, Revision)>,
    is_member: bool,
    last_logged: Option<String>,
    status: ElectionStatus,
}

impl ElectionDriver {
    pub(super) fn new(api: ApiClient, lock: &Lock, key: ObjectKey, status: ElectionStatus) -> Self {
        let (timings, seed) = (lock.timings, api.env.random().u64(..));
        Self {
            machine: StateMachine::new(status.identity.clone(), timings, seed),
            objects: LockObjects::new(api.clone(), key.clone(), lock, status.identity.clone()),
            key,
            timings,
            api,
            fence: None,
            won: None,
            waiting: None,
            releasing: Vec::new(),
            handover: None,
            annotations: None,
            is_member: matches!(lock.usage, LockUse::Member(_)),
            last_logged: None,
            status,
        }
    }

    /// Runs until the [`Elector`](super::Elector) has been dropped and any release in progress has ended.
    pub(super) async fn run(self, commands: mpsc::UnboundedReceiver<Command>) {
        let (hint, hints) = watch::channel(None);
        // Nobody waits for a member's Lease, so it needs no watch.
        if self.is_member {
            return self.drive(commands, hints).await;
        }
        let watching = watch_lease(self.api.clone(), self.key.clone(), self.timings, hint);
        tokio::select! { biased; () = self.drive(commands, hints) => {}, never = watching => match never {} }
    }

    async fn drive(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut hints: watch::Receiver<Option<Version>>,
    ) {
        let mut is_elector_dropped = false;
        loop {
            if hints.has_changed().unwrap_or_default() {
                hints.borrow_and_update().iter().for_each(|version| self.machine.hint(version.clone()));
            }
            self.machine.want_long_lease(self.fence.as_ref().is_some_and(|fence| fence.review_long_lease()));
            let step = self.machine.next(self.api.env.boot_time(), self.api.env.wall_time());
            self.publish();
            if is_elector_dropped && self.releasing.is_empty() {
                return;
            }
            // A command drops the request under way, so that a hung renewal cannot delay a release.
            let command = tokio::select! {
                biased;
                command = commands.recv(), if !is_elector_dropped => command,
                () = self.perform(step, &mut hints) => continue,
            };
            match command {
                Some(command) => self.handle_command(command),
                None => is_elector_dropped = true,
            }
        }
    }

    async fn perform(&mut self, step: ElectionStep, hints: &mut watch::Receiver<Option<Version>>) {
        let (sent, is_write) = (self.api.env.boot_time(), matches!(step, ElectionStep::Write(_)));
        let result = match step {
            ElectionStep::Read => self.objects.read().await,
            ElectionStep::Write(record) => self.write(&record).await,
            ElectionStep::Wait(until) => {
                if self.machine.role() == ElectionRole::Candidate {
                    self.stand_by();
                }
                let ordinary_lease =
                    self.fence.as_ref().filter(|_| self.machine.long_lease() == LongLease::Off);
                let changed =
                    self.annotations.as_ref().map(|(all, renewed_for)| all.changed_after(*renewed_for));
                tokio::select! {
                    biased;
                    Some(revision) = OptionFuture::from(changed) => {
                        self.annotations.iter_mut().for_each(|(_, renewed_for)| *renewed_for = revision);
                        self.machine.renew_at_once();
                    }
                    Some(()) = OptionFuture::from(ordinary_lease.map(|fence| fence.long_lease_needed())) => {}
                    Ok(()) = hints.changed() => hints.mark_changed(),
                    () = self.api.env.sleep_until(until.unwrap_or_default()), if until.is_some() => {}
                }
                return;
            }
        };
        result.iter().for_each(|snapshot| self.share_view(snapshot, sent, is_write));
        let answer = self.interpret(result);
        self.machine.answered(self.api.env.boot_time(), answer);
        self.publish();
    }

    async fn write(&mut self, record: &LockRecord) -> Result<Snapshot, LockError> {
        let is_release = record.holder.is_empty();
        if !is_release {
            self.handover = self.objects.handover();
        }
        let annotations = self.annotations.as_ref().map(|(annotations, _)| annotations.clone());
        let (revision, texts) = annotations.as_deref().map(LeaseAnnotations::snapshot).unwrap_or_default();
        texts.into_iter().for_each(|(name, text)| self.objects.annotate(name, text));
        let snapshot = self.objects.write(record, self.handover.as_ref().filter(|_| is_release)).await?;
        annotations.iter().for_each(|annotations| annotations.confirm(revision));
        Ok(snapshot)
    }

    /// Tells the rest of the process what a request that was `sent` at that time has shown, if anyone is listening.
    fn share_view(&self, snapshot: &Snapshot, sent: BootTime, is_write: bool) {
        if self.status.view.is_closed() {
            return;
        }
        let is_renewed = self.machine.seen().is_none_or(|before| !before.records().eq(snapshot.records()));
        let text = |name| self.objects.annotation(name).map(str::to_owned);
        self.status.view.send_modify(|view| {
            *view = LockView {
                writer: self.objects.writer(),
                version: snapshot.lease().and_then(|lease| lease.version.number()),
                read_at: sent,
                written_after: match (is_write, is_renewed) {
                    (true, _) => sent,
                    (false, true) => view.read_at,
                    (false, false) => view.written_after,
                },
                assignment: text(ASSIGNMENT),
                groups: text(GROUPS),
                namespaces: text(NAMESPACES),
            }
        });
    }

    fn interpret(&mut self, result: Result<Snapshot, LockError>) -> LockReply {
        match result {
            Ok(snapshot) => return LockReply::Lock(snapshot),
            Err(LockError::Conflict) => return LockReply::Conflict,
            Err(LockError::Transient(error)) if self.should_log(&error.to_string()) => {
                tracing::warn!("{error}")
            }
            Err(LockError::Transient(_)) => {}
            Err(LockError::Fatal(error)) => {
                self.machine.abandon();
                self.won.take().map(|won| won.send(Err(error)));
            }
        }
        LockReply::Failed
    }

    fn handle_command(&mut self, command: Command) {
        let was_leading = self.fence.take().is_some_and(|fence| {
            let was_open = fence.is_open();
            fence.close();
            was_open
        });
        (self.won, self.waiting, self.handover, self.last_logged) = (None, None, None, None);
        self.annotations.take_if(|_| !(was_leading && matches!(command, Command::Release { .. })));
        match command {
            Command::Campaign { won, waiting } => {
                (self.won, self.waiting) = (Some(won), Some(waiting));
                self.releasing.clear();
                self.machine.campaign();
            }
            Command::Release { handover, done } => {
                self.handover = handover.filter(|_| was_leading);
                self.releasing.push(done);
                self.machine.release(self.api.env.boot_time());
            }
            Command::Abandon => self.machine.abandon(),
        }
    }

    /// Updates the fence, the waiting callers and the status to match the machine's role.
    fn publish(&mut self) {
        match (self.machine.role(), &self.fence) {
            (ElectionRole::Leader(deadline), Some(fence)) if fence.extend(deadline) => {
                if self.machine.long_lease() == LongLease::Stored {
                    fence.confirm_long_lease();
                }
            }
            (ElectionRole::Leader(deadline), None) => self.grant(deadline),
            (_, Some(fence)) => {
                fence.close();
                (self.fence, self.annotations) = (None, None);
                self.machine.depose();
                let key = &self.key;
                let mut loss = match self.machine.rival() {
                    _ if self.is_member => format!(
                        "lost this replica's shards: its Lease {key} or the lock was not renewed in time, or was changed"
                    ),
                    Some(rival) => format!("lost the lock {key} to {rival:?}"),
                    None => format!("lost the lock {key}: it was deleted, cleared or not renewed in time"),
                };
                tracing::warn!("{loss}");
                loss.extend(
                    self.last_logged
                        .iter()
                        .map(|error| format!(". The last error in the election was: {error}")),
                );
                *self.status.last_loss.lock() = Some((self.api.env.now(), loss));
            }
            (ElectionRole::Idle, None) => self.releasing.clear(),
            (ElectionRole::Candidate | ElectionRole::Releasing(_), None) => {}
        }
        let holder = if self.fence.is_some() { Some(&*self.status.identity) } else { self.machine.rival() };
        *self.status.holder.lock() = holder.map(str::to_owned);
    }

    /// Begins a term. The fencing token is the Lease's resource version, because `leaseTransitions` restarts from zero
    /// when the Lease is recreated.
    fn grant(&mut self, deadline: BootTime) {
        let token = self.machine.seen().and_then(Snapshot::lease).and_then(|lease| lease.version.number());
        let fence = Fence::new(&self.api.env, Some(deadline), self.timings.overhang(), token);
        match self.is_member {
            true => tracing::info!("offering to work on shards, with the Lease {}", self.key),
            false => tracing::info!("took the lock {} as {}", self.key, self.status.identity),
        }
        (self.fence, self.last_logged) = (Some(fence.clone()), None);
        let annotations = Arc::new(LeaseAnnotations::read(|name| self.objects.annotation(name)));
        self.annotations = Some((annotations.clone(), 0));
        self.won
            .take()
            .map(|won| won.send(Ok(Acquired { fence, handover: self.handover.take(), annotations })));
    }

    fn stand_by(&mut self) {
        self.waiting.take().map(|waiting| waiting.send(()));
        let Some(rival) = self.machine.rival().filter(|_| self.machine.is_fresh()) else { return };
        let message = format!("standing by: {rival:?} holds the lock {}", self.key);
        if self.should_log(&message) {
            tracing::info!("{message}");
        }
    }

    fn should_log(&mut self, message: &str) -> bool {
        self.last_logged.replace(message.to_owned()).as_deref() != Some(message)
    }
}

impl Drop for ElectionDriver {
    fn drop(&mut self) {
        self.fence.iter().for_each(|fence| fence.close());
    }
}

/// Reports each new version of the Lease as a hint. Without this watch the election still works, only more slowly.
async fn watch_lease(
    api: ApiClient,
    key: ObjectKey,
    timings: Timings,
    hint: watch::Sender<Option<Version>>,
) -> Infallible {
    let source = Source::named(KindInfo::of::<Lease>(), key.name());
    let backoff = Backoff::new(timings.retry_period() / 8, timings.lease_duration());
    let mut failures = 0;
    loop {
        let began = api.env.boot_time();
        if let Ok(mut events) = api
            .watch(&source, key.namespace(), Start::Anywhere, Arc::new(Parser::new("")), api.watch_timeout())
            .await
        {
            while let Ok(Some(event)) = events.try_next().await {
                if !matches!(event, Event::Bookmark(_)) {
                    hint.send_replace(Some(event.version().clone()));
                }
            }
        }
        if api.env.boot_time().since(began) >= HEALTHY_WATCH {
            failures = 0;
        } else {
            failures = u32::saturating_add(failures, 1);
            tokio::time::sleep(backoff.delay(failures)).await;
        }
    }
}
