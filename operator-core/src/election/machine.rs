//! The election of one candidate: a pure state machine.
//!
//! The machine has one request under way at a time. Every write is conditional on the resource versions last seen, so a
//! request that arrives late can do no harm.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    observer::LockObserver,
    record::{LockRecord, Snapshot},
    settings::Timings,
};
use crate::{env::BootTime, types::Version};

#[derive(Debug, PartialEq)]
pub(super) enum ElectionStep {
    Read,
    /// Write the record to every object of the lock, on condition that the object is unchanged since it was last seen.
    Write(LockRecord),
    /// Do nothing until the given time, or until a hint or a command arrives.
    Wait(Option<BootTime>),
}

#[derive(Debug)]
pub(super) enum LockReply {
    Lock(Snapshot),
    /// The write was refused, because the lock has changed.
    Conflict,
    /// The request failed or timed out. A write may have landed, or may still land.
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum ElectionRole {
    /// Sends nothing.
    #[default]
    Idle,
    Candidate,
    /// Nobody else can lead before this deadline, and for a margin after it.
    Leader(BootTime),
    /// Tries until this deadline to clear the lock, if the lock names us.
    Releasing(BootTime),
}

#[derive(Default)]
pub(super) struct StateMachine {
    identity: String,
    timings: Timings,
    random: fastrand::Rng,
    role: ElectionRole,
    observer: LockObserver,
    /// Whether the lock is believed to be as the observer last saw it.
    is_fresh: bool,
    /// Whether the lock may name us, because we wrote it and have not released it.
    may_hold: bool,
    /// When the request under way was sent, and whether it is a write.
    sent: Option<(BootTime, bool)>,
    /// When a leader next renews the lock, or a candidate next reads it.
    due: BootTime,
    /// After a failure, no request is sent before this time.
    not_before: BootTime,
    conflicts: u32,
    /// The version that the watch last showed.
    hint: Option<Version>,
    long_lease: LongLease,
}

/// Whether our records state the long lease duration, which allows a write to take longer than the ordinary lease.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum LongLease {
    #[default]
    Off,
    /// Every record from now on states the long duration, but no such record is known to be stored yet.
    Wanted,
    Stored,
}

impl StateMachine {
    pub(super) fn new(identity: String, timings: Timings, seed: u64) -> Self {
        Self { identity, timings, random: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    pub(super) fn role(&self) -> ElectionRole {
        self.role
    }

    pub(super) fn seen(&self) -> Option<&Snapshot> {
        self.observer.seen()
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    /// Another candidate, if the lock names one.
    pub(super) fn rival(&self) -> Option<&str> {
        self.seen()?.holder_other_than(&self.identity)
    }

    /// Starts to compete for the lock. Call this only once the work of the last term has stopped. Like `release` and
    /// `abandon`, this forgets the request under way.
    pub(super) fn campaign(&mut self) {
        self.switch(ElectionRole::Candidate);
        self.is_fresh = false;
    }

    /// Starts to release the lock. Call this only once the work of the term has stopped.
    pub(super) fn release(&mut self, now: BootTime) {
        // After a term that lapsed, the lock is likely someone else's by now.
        self.is_fresh &= matches!(self.role, ElectionRole::Leader(deadline) if now < deadline);
        let give_up_at = now + self.timings.call_timeout().min(Duration::from_secs(5)) * 2;
        self.switch(if self.may_hold { ElectionRole::Releasing(give_up_at) } else { ElectionRole::Idle });
    }

    /// Stops renewing, and leaves the lock to expire, because work may still be running.
    pub(super) fn abandon(&mut self) {
        self.switch(ElectionRole::Idle);
        self.may_hold = false;
    }

    /// Stops leading, because the fence has closed for a reason that the machine may not have seen.
    pub(super) fn depose(&mut self) {
        self.switch(ElectionRole::Idle);
    }

    /// Reports a version of the Lease from the watch. The watch may lag, so a hint is never trusted and
    /// only prompts a read.
    pub(super) fn hint(&mut self, version: Version) {
        self.hint = Some(version);
    }

    /// Makes the next renewal due now. Call this only while no request is under way.
    pub(super) fn renew_at_once(&mut self) {
        self.due = BootTime::default();
    }

    pub(super) fn long_lease(&self) -> LongLease {
        self.long_lease
    }

    /// Turns the long lease on or off. Call this only while no request is under way, and pass `false` only once no long
    /// write can land any more.
    pub(super) fn want_long_lease(&mut self, is_wanted: bool) {
        match (is_wanted, self.long_lease) {
            (false, _) => self.long_lease = LongLease::Off,
            (true, LongLease::Off) => (self.long_lease, self.due) = (LongLease::Wanted, BootTime::default()),
            (true, LongLease::Wanted | LongLease::Stored) => {}
        }
    }

    /// Returns what the driver should do next. `wall` is only written into records, and no decision depends on it.
    pub(super) fn next(&mut self, now: BootTime, wall: Timestamp) -> ElectionStep {
        let limit = match self.role {
            ElectionRole::Leader(limit) | ElectionRole::Releasing(limit) => Some(limit),
            ElectionRole::Idle | ElectionRole::Candidate => None,
        };
        if limit.is_some_and(|limit| now >= limit) {
            self.role = ElectionRole::Idle;
        }
        if let Some(hint) = self.hint.take() {
            self.is_fresh &= self.seen().and_then(Snapshot::lease).is_some_and(|lease| lease.version == hint);
        }
        let wait = |until: BootTime| ElectionStep::Wait(Some(limit.map_or(until, |limit| limit.min(until))));
        let step = match self.role {
            ElectionRole::Idle => ElectionStep::Wait(None),
            _ if now < self.not_before => wait(self.not_before),
            _ if !self.is_fresh => ElectionStep::Read,
            ElectionRole::Leader(_) if now >= self.due => ElectionStep::Write(self.claim(wall, false)),
            ElectionRole::Leader(_) => wait(self.due),
            ElectionRole::Candidate => match self.observer.free_at(&self.identity) {
                free_at if now >= free_at => ElectionStep::Write(self.claim(wall, true)),
                _ if now >= self.due => ElectionStep::Read,
                free_at => wait(free_at.min(self.due)),
            },
            ElectionRole::Releasing(_) => self.release_step(wall),
        };
        match step {
            ElectionStep::Read => self.sent = Some((now, false)),
            ElectionStep::Write(_) => (self.sent, self.may_hold) = (Some((now, true)), true),
            ElectionStep::Wait(_) => {}
        }
        step
    }

    pub(super) fn answered(&mut self, now: BootTime, answer: LockReply) {
        let Some((sent, was_write)) = self.sent.take() else { return };
        let retry_period = self.timings.retry_period();
        self.is_fresh = matches!(answer, LockReply::Lock(_));
        let snapshot = match answer {
            LockReply::Lock(snapshot) => snapshot,
            LockReply::Conflict if self.conflicts == 0 => return self.conflicts = 1,
            LockReply::Conflict | LockReply::Failed => {
                let pause =
                    if self.role == ElectionRole::Candidate { retry_period } else { retry_period / 4 };
                return self.not_before = sent + pause;
            }
        };
        let is_ours = snapshot.is_held_by(&self.identity);
        self.observer.observe(now, snapshot);
        // The deadline counts from when the write was sent, since the write may have landed at once.
        let deadline = sent + self.timings.renew_deadline();
        if was_write {
            (self.conflicts, self.due) = (0, sent + retry_period);
        }
        match self.role {
            ElectionRole::Leader(old) if now >= old || !is_ours => self.role = ElectionRole::Idle,
            ElectionRole::Leader(_) | ElectionRole::Candidate if was_write && is_ours && now < deadline => {
                self.role = ElectionRole::Leader(deadline);
                if self.long_lease == LongLease::Wanted {
                    self.long_lease = LongLease::Stored;
                }
            }
            ElectionRole::Candidate => self.due = now + retry_period.mul_f64(1.0 + self.random.f64() / 5.0),
            ElectionRole::Releasing(_) if was_write => self.abandon(),
            ElectionRole::Leader(_) | ElectionRole::Releasing(_) | ElectionRole::Idle => {}
        }
    }

    fn switch(&mut self, role: ElectionRole) {
        self.is_fresh &= self.sent.take().is_none();
        (self.role, self.not_before, self.conflicts) = (role, BootTime::default(), 0);
    }

    fn release_step(&mut self, wall: Timestamp) -> ElectionStep {
        let names_us =
            self.seen().is_some_and(|seen| seen.records().any(|record| record.holder == self.identity));
        if !names_us || self.rival().is_some() {
            self.abandon();
            return ElectionStep::Wait(None);
        }
        ElectionStep::Write(LockRecord {
            holder: String::new(),
            duration: Duration::from_secs(1),
            ..self.claim(wall, false)
        })
    }

    fn claim(&self, wall: Timestamp, is_new_term: bool) -> LockRecord {
        let last = self.seen().and_then(|seen| seen.records().last());
        let ours = last.filter(|last| last.holder == self.identity);
        // client-go compares records to the whole second, so each renewal must state a later second than the last.
        let next_second = ours
            .and_then(|ours| Timestamp::from_second(ours.renewed?.as_second()).ok())
            .and_then(|second| second.checked_add(SignedDuration::from_secs(1)).ok());
        let takes_over = last.is_some() && ours.is_none();
        LockRecord {
            holder: self.identity.clone(),
            duration: match self.long_lease {
                LongLease::Off => self.timings.stated_duration(),
                LongLease::Wanted | LongLease::Stored => self.timings.long_duration(),
            },
            acquired: last.filter(|_| !is_new_term).map_or(Some(wall), |last| last.acquired),
            renewed: next_second.max(Some(wall)),
            transitions: last.map_or(0, |last| last.transitions).saturating_add(takes_over.into()),
        }
    }
}
