//! One run of one key: which hooks the run calls, and what happens to the key afterwards.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    failure::{Caller, HookFailure, Response, attempt_in, in_one_line},
    run::log_failure,
};
use crate::{
    cache::{Entry, SharedStore},
    context::{AnyCx, Cx},
    controller::{
        Cleanup, ControllerSpec, Hold, Hook, Limits, ObjectHooks, PreparedCall, QueueHooks, QueuePlan,
    },
    queue::{Outcome, QueueKey, ReadScope, Scheduler, WriteTarget, hook_queue::paused_note},
    term::EndReason,
    types::{Backoff, ClusterError, Error, ErrorKind, NotReady, marks},
    write::{Target, children::prune, status::ready_condition::CHILD_FAILED},
};

/// A key that keeps losing races with other writers logs one warning, at this attempt.
const QUIET_RERUNS: u32 = 8;

pub(super) const ONLY_IF: &str = "`only_if`";

/// The retry delay after reading a watch that is not listed yet. The watch wakes the key once it is listed, so the
/// retry is only a safety net.
const UNTIL_SYNCED: Backoff = Backoff::new(Duration::from_mins(1), Duration::from_mins(1));

pub(super) struct Reconciliation<'a> {
    pub(super) cx: &'a Cx,
    pub(super) queue_key: &'a QueueKey,
    pub(super) plan: &'a QueuePlan,
    pub(super) spec: &'a ControllerSpec,
    /// Cancelled to say that the controller's state can no longer be trusted.
    pub(super) state_invalid: &'a CancellationToken,
    /// The reason that the run's last error gave, for the error condition on the object.
    pub(super) reason: Mutex<Option<Box<str>>>,
    /// Whether the run waits only for a member cluster that is still connecting.
    pub(super) is_provisional: AtomicBool,
}

/// The result of one step of a run. `Err` ends the run with that outcome.
pub(super) type OrOutcome<T> = Result<T, Outcome>;

impl Reconciliation<'_> {
    /// Performs the run. The futures of rare steps are boxed, to keep the future that every run moves small.
    pub(super) async fn perform(&self) -> Outcome {
        if let Some(waiting) = self.outage().or_else(|| self.denial()) {
            return waiting;
        }
        let steps = async {
            match &self.plan.hooks {
                QueueHooks::Objects(hooks) => self.run_object(hooks).await,
                QueueHooks::Groups(hook) => {
                    self.read_unconfirmed_writes().await?;
                    self.run_group(hook).await
                }
            }
        };
        // Read the object before the steps, so that an error is never attributed to an edit made during the run.
        let condition = match &self.plan.hooks {
            QueueHooks::Objects(hooks @ ObjectHooks { condition: Some(shown), .. }) => {
                self.entry().filter(|seen| self.has_work_for(seen)).map(|seen| (hooks, shown, seen))
            }
            _ => None,
        };
        condition.iter().for_each(|(_, shown, seen)| self.follow_status_writes(shown, seen));
        let outcome = steps.await.unwrap_or_else(|outcome| outcome);
        match condition.filter(|_| !self.is_provisional.load(Ordering::Relaxed)) {
            Some((hooks, shown, seen)) => Box::pin(self.update_condition(hooks, shown, &seen, outcome)).await,
            None => outcome,
        }
    }

    /// Reads live each object that an earlier hook for this key may have written without getting a reply.
    async fn read_unconfirmed_writes(&self) -> OrOutcome<()> {
        self.wait_for_dropped_writes().await?;
        for target in self.cx.pending_writes().unread_by(self.queue_key) {
            self.read_after_lost_reply(&target).await?;
            self.cx.pending_writes().mark_read(self.queue_key, &target);
        }
        Ok(())
    }

    /// Waits for the key's writes that a hook has stopped waiting for, as it does when it times out.
    async fn wait_for_dropped_writes(&self) -> OrOutcome<()> {
        let pending = self.cx.pending_writes();
        if pending.has_writes_in_flight_for(self.queue_key) {
            let ended = Box::pin(pending.until_ended(self.queue_key));
            self.cx.unless_cancelled(ended).await.ok_or(Outcome::Interrupted)?;
        }
        Ok(())
    }

    async fn read_after_lost_reply(&self, target: &WriteTarget) -> OrOutcome<()> {
        let refresh = Box::pin(self.cx.refresh(target));
        let refreshed = self.cx.unless_cancelled(refresh).await.ok_or(Outcome::Interrupted)?;
        refreshed.map_err(|error| self.request_failure("the read after a lost reply", error))
    }

    /// The key's unconfirmed writes that could undo what its last hook cleans up. A write to the key's own object is
    /// left out, since it cannot bring that object back.
    pub(super) fn late_writes(&self) -> Vec<(WriteTarget, Instant)> {
        let mut writes = self.cx.pending_writes().recent_of(self.queue_key, self.cx.env().now());
        if matches!(self.plan.hooks, QueueHooks::Objects(_)) {
            let own = || WriteTarget::new(&self.store().kind, &self.queue_key.key);
            writes.retain(|(target, _)| *target != own());
        }
        writes
    }

    /// Waits until the [`late_writes`](Self::late_writes) cannot land any more, and then reads their objects live. No
    /// run follows a key's last hook, so an object that landed after that hook would stay for ever.
    pub(super) async fn wait_out_late_writes(&self) -> OrOutcome<()> {
        self.cx.mark_last_hook();
        self.wait_for_dropped_writes().await?;
        for (target, deadline) in self.late_writes() {
            let wait = Box::pin(tokio::time::sleep_until(deadline.into()));
            self.cx.unless_cancelled(wait).await.ok_or(Outcome::Interrupted)?;
            self.read_after_lost_reply(&target).await?;
            self.cx.pending_writes().forget_recent(self.queue_key, &target, self.cx.env().now());
        }
        Ok(())
    }

    /// Makes a key of a member cluster wait while that cluster does not answer.
    fn outage(&self) -> Option<Outcome> {
        let cluster = self.cx.term().member_cluster().filter(|cluster| cluster.outage().is_some())?;
        self.cx.depend_on_member(&cluster.uid);
        // Check again, because the cluster may have answered just before the key subscribed.
        Some(Outcome::Waiting {
            message: format!("waiting for the cluster, since {}", cluster.outage()?),
            every: None,
        })
    }

    /// Stalls the key while one of the controller's kinds is forbidden in the key's namespace. A hook would otherwise
    /// take the objects that it cannot read for absent.
    fn denial(&self) -> Option<Outcome> {
        let (caches, key) = (self.cx.term().caches(), &self.queue_key.key);
        if caches.namespaces.watched.len() < 2 {
            return None;
        }
        let named = self.plan.trigger.stores().last().filter(|id| caches.store(*id).kind.is_namespace());
        let namespace = key.namespace().or(named.map(|_| key.name()));
        self.spec.stores.keys().find_map(|id| {
            let store = caches.store(*id);
            let error = store.denial_of(namespace)?;
            self.cx.reader().depend(*id, ReadScope::State);
            // Check again, because the namespace may have been listed just before the key subscribed.
            store.denial_of(namespace).map(|_| Outcome::Stalled { error: error.to_string(), every: None })
        })
    }

    async fn run_object(&self, hooks: &ObjectHooks) -> OrOutcome<Outcome> {
        let QueueKey { queue, key } = self.queue_key;
        loop {
            // In every round, because the hook of the previous round may have dropped a write.
            self.read_unconfirmed_writes().await?;
            // Read the object before the deleted objects. If it has replaced an object of the same name, that deletion
            // is then already recorded, and `#[on_gone]` sees it first.
            let entry = self.entry();
            self.note_rejection(hooks, false);
            if let Some(hook) = &hooks.on_gone
                && let Some(gone) = self.schedule(|scheduler| scheduler.queue(*queue)?.oldest_deleted(key))
            {
                Box::pin(self.report_gone(hook, gone)).await?;
                continue;
            }
            let Some(entry) = entry else { return self.run_uncached(hooks).await };
            if !self.has_work_for(&entry) {
                return Ok(Outcome::Gone);
            } else if entry.record.deleting {
                self.cx.mark_finalizing();
            }
            if is_paused(hooks, &entry) {
                return Ok(self.skip_paused(hooks, &entry));
            } else if entry.decoded.is_none() {
                return Box::pin(self.skip_undecodable(hooks, &entry)).await;
            }
            let outcome = if entry.record.deleting {
                let finalized = Box::pin(self.finalize(hooks, &entry)).await?;
                Box::pin(self.finalize_children(hooks, &entry)).await?;
                finalized
            } else if self.is_selected(hooks, &entry).await? {
                self.reconcile(hooks, &entry).await?
            } else {
                self.note_rejection(hooks, true);
                let finalized = Box::pin(self.finalize(hooks, &entry)).await?;
                // Keep the children while one of our finalizers is pending, because its hook may still need them.
                if self
                    .newest_of(hooks, &entry)
                    .is_some_and(|newest| hooks_finalizer(hooks, &newest).is_none())
                {
                    Box::pin(self.release_children(hooks, &entry.record)).await?;
                }
                finalized
            };
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
        }
    }

    /// A change never wakes a key that the key filter rejects. But a `Waker` can, and a namespace can leave meanwhile.
    fn has_work_for(&self, entry: &Entry) -> bool {
        self.cx.term().filter().has_work_for(self.store(), entry)
    }

    /// Whether the hook's `only_if` accepts the object. True if there is no `only_if`.
    async fn is_selected(&self, hooks: &ObjectHooks, entry: &Entry) -> OrOutcome<bool> {
        let Some(only_if) = &hooks.only_if else { return Ok(true) };
        let Limits { timeout, backoff } = Limits::of_keys(self.plan.every);
        let answer = Box::pin(attempt_in(self.cx, timeout, async { only_if(self.cx, entry) })).await;
        answer.map_err(|failure| match self.outcome_of(ONLY_IF, &failure.checked(), backoff) {
            Outcome::Waiting { message, every } => {
                Outcome::Waiting { message: format!("{ONLY_IF} is {message}"), every }
            }
            outcome => outcome,
        })
    }

    /// Lets the status page say that `only_if` rejects the key's object.
    fn note_rejection(&self, hooks: &ObjectHooks, is_rejected: bool) {
        let QueueKey { queue, key } = self.queue_key;
        if hooks.only_if.is_some() && self.cx.term().telemetry().history.is_some() {
            self.schedule(|scheduler| {
                let rejected = &mut scheduler.queue_mut(*queue)?.rejected;
                Some(if is_rejected { rejected.insert(key.clone()) } else { rejected.remove(key) })
            });
        }
    }

    /// Skips an object that never decoded, since no hook can be given such an object. If its deletion waits for one of
    /// our finalizers, reports an error, because the deletion would otherwise hang in silence.
    async fn skip_undecodable(&self, hooks: &ObjectHooks, entry: &Entry) -> OrOutcome<Outcome> {
        let Some(name) = hooks_finalizer(hooks, entry).filter(|_| entry.record.deleting) else {
            self.finalize_children(hooks, entry).await?;
            return Ok(Outcome::Gone);
        };
        let error = format!(
            "{} {} waits for the finalizer {name}, which cannot run because the object does not decode. \
             Correct the object, or clean up by hand and remove the finalizer",
            self.store().kind.kind,
            self.queue_key.key
        );
        tracing::error!("{error}");
        self.cx.term().report(self.store(), &entry.record, "FinalizerBlocked", error.clone());
        Ok(Outcome::Stalled { error, every: None })
    }

    /// Skips a paused object, and logs when the pause begins. If the object's deletion waits for one of our finalizers,
    /// says so in an Event.
    fn skip_paused(&self, hooks: &ObjectHooks, entry: &Entry) -> Outcome {
        let (QueueKey { queue, key }, note) = (&self.queue_key, paused_note());
        if self
            .schedule(|scheduler| scheduler.queue(*queue)?.waits.get(key).cloned())
            .is_none_or(|last| *last != *note)
        {
            tracing::info!("{note}");
        }
        if entry.record.deleting && self.has_our_finalizer(hooks, entry) {
            let note = format!(
                "{} {} cannot be finalized while it is paused. Remove its annotation {}",
                self.store().kind.kind,
                self.queue_key.key,
                marks::PAUSED
            );
            tracing::warn!("{note}");
            self.cx.term().report(self.store(), &entry.record, "FinalizerBlocked", note);
        }
        Outcome::Paused
    }

    async fn report_gone(&self, hook: &Hook<Arc<Entry>, ()>, gone: Arc<Entry>) -> OrOutcome<()> {
        self.wait_out_late_writes().await?;
        match self.call("on_gone", hook, self.prepare(hook).await?, gone).await {
            // Keep the deleted object, so that the hook is called again when its postponed write may be sent.
            Ok(()) if self.cx.has_postponed_a_write() => Err(Outcome::Gone),
            // A deleted object will never change, so after a permanent error the hook is not called for it again.
            Ok(()) | Err(Outcome::Stalled { .. }) => {
                self.schedule(|scheduler| scheduler.pop_deleted(self.queue_key));
                Ok(())
            }
            Err(outcome) => Err(outcome),
        }
    }

    /// Adds the finalizers and calls `#[reconcile]`. Returns `None` if the object was replaced, deleted or marked for
    /// deletion meanwhile.
    async fn reconcile(&self, hooks: &ObjectHooks, entry: &Entry) -> OrOutcome<Option<Outcome>> {
        if !hooks.finalizers.is_empty() {
            let names: Vec<_> = hooks.finalizers.iter().map(|(name, _)| name.as_str()).collect();
            let added = Box::pin(self.target().add_finalizers(&entry.record.uid, &names)).await;
            added.map_err(|error| self.request_failure("adding the finalizer", error))?;
        }
        if let Some(hook) = &hooks.reconcile {
            let prepared = self.prepare(hook).await?;
            let Some(entry) = self.newest_of(hooks, entry) else { return Ok(None) };
            self.call("reconcile", hook, prepared, entry).await?;
        }
        // The hook may have deleted the object itself, and a key is not woken by its own write.
        let is_finalizing = (!hooks.finalizers.is_empty() || hooks.may_finalize_children)
            && self.entry().is_some_and(|now| now.record.deleting);
        Ok((!is_finalizing).then_some(Outcome::Done { every: self.plan.every }))
    }

    /// Calls the hook of each of our finalizers on the object. Returns `None` if the object was deleted, replaced or
    /// marked for deletion before a hook could start.
    async fn finalize(&self, hooks: &ObjectHooks, entry: &Entry) -> OrOutcome<Option<Outcome>> {
        let mut every = None;
        for (name, hook) in
            hooks.finalizers.iter().filter(|(name, _)| entry.record.finalizers().contains(name))
        {
            self.wait_out_late_writes().await?;
            let prepared = self.prepare(hook).await?;
            let Some(newest) = self.newest_of(hooks, entry) else { return Ok(None) };
            if self.call("finalize", hook, prepared, newest).await? == Cleanup::Done
                && !self.cx.has_postponed_a_write()
            {
                if let Some(reason) = self.cx.depend_on_unseen() {
                    let error = format!("the finalizer {name} stays, because {reason}");
                    log_failure(self.cx, &error, "The hook runs again when that changes");
                    return Err(Outcome::Stalled { error, every: self.plan.every });
                }
                let removed = self.target().remove_finalizer(&entry.record.uid, name).await;
                removed.map_err(|error| self.request_failure("removing the finalizer", error))?;
            } else {
                every = self.plan.every;
            }
        }
        Ok(Some(Outcome::Finalizing { every }))
    }

    pub(super) async fn prepare<I: Send + 'static, O: Send + 'static>(
        &self,
        hook: &Hook<I, O>,
    ) -> OrOutcome<PreparedCall<I, O>> {
        let prepared = self.cx.unless_cancelled(hook.prepare(self.cx.state())).await.flatten();
        prepared.filter(|_| !self.cx.is_cancelled()).ok_or(Outcome::Interrupted)
    }

    pub(super) async fn call<I, O>(
        &self,
        name: &str,
        hook: &Hook<I, O>,
        prepared: PreparedCall<I, O>,
        input: I,
    ) -> OrOutcome<O> {
        let backoff = hook.limits.backoff;
        let may_finalize =
            matches!(&self.plan.hooks, QueueHooks::Objects(hooks) if hooks.may_finalize_children);
        let own = may_finalize.then(|| self.store().record(&self.queue_key.key)).flatten();
        prune::defer(self.cx, own.map(|record| (self.store().kind.clone(), record)));
        let result = attempt_in(self.cx, hook.limits.timeout, prepared(self.cx.clone(), input))
            .await
            .map_err(HookFailure::checked);
        if result.as_ref().is_err_and(HookFailure::was_cut_short) && hook.hold == Hold::Exclusive {
            self.state_invalid.cancel();
        }
        let is_fatal = result.as_ref().is_err_and(HookFailure::is_fatal);
        let result = result.map_err(|failure| self.outcome_of(format_args!("`{name}`"), &failure, backoff));
        let pruned = if is_fatal { Ok(()) } else { prune::finish(self.cx, result.is_ok()).await };
        match (result, pruned) {
            (Ok(_) | Err(Outcome::Waiting { .. }), Err(error)) => {
                Err(self.outcome_of("pruning", &HookFailure::Error(error.into()), backoff))
            }
            (Ok(_) | Err(Outcome::Waiting { .. }), Ok(())) if self.cx.is_stale() => {
                Err(self.rerun("an object changed during the run".into(), backoff))
            }
            (Err(outcome), Err(error)) => {
                if !error.is_waiting() {
                    log_failure(self.cx, &error.to_string(), "The next run tries again");
                }
                Err(outcome)
            }
            (result, Ok(())) => result,
        }
    }

    /// The outcome of a failed request that the runtime, and not a hook, made for the key.
    pub(super) fn request_failure(&self, what: &str, error: ClusterError) -> Outcome {
        self.outcome_of(what, &HookFailure::Error(error.into()), Limits::of_keys(self.plan.every).backoff)
    }

    fn outcome_of(&self, what: impl fmt::Display, failure: &HookFailure, backoff: Backoff) -> Outcome {
        let error = format!("{what} {failure}");
        *self.reason.lock() = match (failure, failure.not_ready()) {
            (HookFailure::Error(Error { reason: Some(reason), .. }), _) => Some(reason.clone()),
            (_, Some(NotReady::Failed)) => Some(CHILD_FAILED.into()),
            _ => None,
        };
        let is_other_error = |error: &ClusterError| error.kind() != ErrorKind::Stale;
        let is_not_synced = |error: &ClusterError| error.kind() == ErrorKind::NotSynced;
        let is_connecting = |error: &ClusterError| is_not_synced(error) && error.is_waiting();
        let is_provisional =
            matches!(failure, HookFailure::Error(cause) if cause.downcast_ref().is_some_and(is_connecting));
        self.is_provisional.store(is_provisional, Ordering::Relaxed);
        match failure {
            HookFailure::Panic(_) => drop(self.cx.meters().panics.inc()),
            HookFailure::Timeout(_) => drop(self.cx.meters().timeouts.inc()),
            HookFailure::Error(_) => {}
        }
        let is_stopping = self.cx.is_cancelled() || !self.cx.holds_lock();
        match (failure.response(Caller::Key, is_stopping, backoff), failure) {
            (Response::Exit, _) => {
                let problem =
                    format!("{error} (controller `{}`, key {})", self.spec.name, self.queue_key.key);
                self.cx.term().end(EndReason::Fatal(problem));
                Outcome::Interrupted
            }
            (Response::Ignore, _) => {
                failure.log_ignored(&error);
                Outcome::Interrupted
            }
            (_, HookFailure::Error(cause)) if cause.not_ready() == Some(NotReady::Waiting) => {
                cause.retry_after.iter().for_each(|delay| self.cx.rerun_after(*delay));
                Outcome::Waiting { message: in_one_line(&cause.to_string()), every: self.plan.every }
            }
            // The next two cases are not the hook's fault: the hook lost a race, or read a watch that is
            // not listed yet.
            (response, HookFailure::Error(cause))
                if self.cx.is_stale() && !cause.downcast_ref().is_some_and(is_other_error) =>
            {
                self.rerun(error, if let Response::Retry(chosen) = response { chosen } else { backoff })
            }
            (_, HookFailure::Error(cause)) if cause.downcast_ref().is_some_and(is_not_synced) => {
                tracing::debug!("{error}");
                Outcome::Retry { backoff: UNTIL_SYNCED, error, is_quiet: true }
            }
            (Response::GiveUp, _) => {
                // Log directly. `log_failure` might only count this error, and with no retry the count
                // would never be logged.
                let or_period = if self.plan.every.is_some() { ", or its period has passed" } else { "" };
                tracing::error!("{error}. It will not be retried until something changes{or_period}");
                Outcome::Stalled { error, every: self.plan.every }
            }
            (Response::Retry(backoff), _) => {
                let delay = self.schedule(|scheduler| scheduler.next_delay(self.queue_key, backoff));
                let delay = delay.unwrap_or_default();
                log_failure(self.cx, &error, format_args!("Trying again in {delay:.1?}"));
                Outcome::Retry { backoff, error, is_quiet: false }
            }
        }
    }

    /// Retries a run that lost a race with another writer. This is not a failure, but the key still backs off, in case
    /// it loses every time.
    fn rerun(&self, error: String, backoff: Backoff) -> Outcome {
        if self.cx.attempt() != QUIET_RERUNS {
            tracing::debug!("{error}. Running again");
        } else {
            tracing::warn!("{error}. Running again");
        }
        Outcome::Retry {
            backoff: Backoff { first: Backoff::RECONCILE.first, ..backoff },
            error,
            is_quiet: true,
        }
    }

    pub(super) fn store(&self) -> &SharedStore {
        self.cx.term().caches().store(self.plan.trigger.store)
    }

    fn schedule<T>(&self, act: impl FnOnce(&mut Scheduler) -> T) -> T {
        self.cx.term().queues().schedule(act)
    }

    pub(super) fn entry(&self) -> Option<Arc<Entry>> {
        self.store().read(|store| store.get(&self.queue_key.key))
    }

    /// The newest cached version of `seen`, if its UID and its deletion mark are the same and it is not paused.
    pub(super) fn newest_of(&self, hooks: &ObjectHooks, seen: &Entry) -> Option<Arc<Entry>> {
        let is_same =
            |now: &Entry| now.record.uid == seen.record.uid && now.record.deleting == seen.record.deleting;
        self.entry().filter(|now| is_same(now) && !is_paused(hooks, now))
    }

    /// Whether the object has the finalizer of one of the hooks, or the one for its children.
    pub(super) fn has_our_finalizer(&self, hooks: &ObjectHooks, entry: &Entry) -> bool {
        hooks_finalizer(hooks, entry).is_some()
            || entry.record.finalizers().contains(&marks::finalizer_of(self.cx.manager()))
    }

    pub(super) fn target(&self) -> Target<'_> {
        Target::named(self.cx, &self.store().kind, self.queue_key.key.clone())
    }
}

fn is_paused(hooks: &ObjectHooks, entry: &Entry) -> bool {
    hooks.is_pausable && entry.record.is_marked_paused()
}

/// The first of the hooks' finalizers that the object has.
pub(super) fn hooks_finalizer<'a>(hooks: &'a ObjectHooks, entry: &Entry) -> Option<&'a String> {
    hooks.finalizers.iter().map(|(name, _)| name).find(|name| entry.record.finalizers().contains(name))
}
