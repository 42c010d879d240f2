//! One simulated process: its machine, its own clocks, and the read or write of the lock that it has under way.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::{
    DRIFT,
    server::{LockCall, ServerReply},
};
use crate::{
    election::{
        machine::{LockReply, StateMachine},
        record::{LockRecord, Snapshot, Stored},
        settings::Timings,
    },
    env::BootTime,
};

pub(super) struct Candidate {
    pub(super) machine: StateMachine,
    /// Distinguishes this process from the process that it replaced.
    pub(super) process_id: u64,
    /// Grows with each step of the process, so that a reply or a timer from an earlier step can be ignored.
    pub(super) generation: u64,
    pub(super) frozen_until: Duration,
    /// The position of the process's current term in the history.
    pub(super) term: Option<usize>,
    /// Whether the process is releasing the lock, and will campaign again afterwards.
    pub(super) is_leaving: bool,
    /// The index of the object that the current request is for, and the record if the request is a write.
    pub(super) exchange: Option<(usize, Option<LockRecord>)>,
    seen: Vec<Option<Stored>>,
    speed: f64,
    uptime: Duration,
    wall: Timestamp,
}

impl Candidate {
    pub(super) fn new(random: &mut fastrand::Rng, timings: Timings, objects: usize) -> Self {
        let process_id = random.u64(..);
        let mut machine = StateMachine::new(format!("{process_id:x}"), timings, process_id);
        machine.campaign();
        Self {
            machine,
            process_id,
            generation: 0,
            frozen_until: Duration::ZERO,
            term: None,
            is_leaving: false,
            exchange: None,
            seen: vec![None; objects],
            speed: 1.0 + DRIFT * [-1.0, 1.0, random.f64() * 2.0 - 1.0][random.usize(..3)],
            uptime: Duration::from_secs(random.u64(1..100_000)),
            wall: Timestamp::from_second(1_800_000_000 + random.i64(-100_000..100_000)).unwrap(),
        }
    }

    pub(super) fn clock(&self, now: Duration) -> BootTime {
        BootTime::default() + self.uptime + now.mul_f64(self.speed)
    }

    pub(super) fn wall(&self, now: Duration) -> Timestamp {
        self.wall + now
    }

    /// The true time at which this process's clock reaches `moment`.
    pub(super) fn true_time(&self, moment: BootTime) -> Duration {
        moment.since(BootTime::default() + self.uptime).div_f64(self.speed) + Duration::from_micros(1)
    }

    /// The next request of the current exchange, which sends one request for each object, in order.
    pub(super) fn call(&self) -> Option<(usize, LockCall)> {
        let (object, record) = self.exchange.clone()?;
        let basis = self.seen[object].as_ref().map(|seen| seen.version.clone());
        Some((object, record.map_or(LockCall::Get, |record| LockCall::Put(basis, record))))
    }

    /// Takes a reply, or with `None` a timeout.
    pub(super) fn replied(&mut self, now: Duration, reply: Option<ServerReply>) {
        let Some((object, record)) = self.exchange.take() else { return };
        let answer = match reply {
            None => LockReply::Failed,
            Some(ServerReply::Conflict) => LockReply::Conflict,
            Some(ServerReply::Object(stored)) => {
                self.seen[object] = stored;
                if object + 1 < self.seen.len() {
                    return self.exchange = Some((object + 1, record));
                }
                LockReply::Lock(Snapshot(self.seen.clone()))
            }
        };
        self.machine.answered(self.clock(now), answer);
    }
}
