//! Simulates true time, the network and the faults, and stands in for the election driver and the supervisor.

use std::{collections::BTreeMap, time::Duration};

use super::{
    candidate::Candidate,
    server::{LockCall, Server, ServerReply},
};
use crate::{
    election::{
        machine::{ElectionRole, ElectionStep},
        record::LockRecord,
        settings::Timings,
    },
    types::Version,
};

/// One term, from taking the lock until the last moment at which a write of the term could land.
#[derive(Debug)]
pub(super) struct TermSpan {
    pub(super) began: Duration,
    pub(super) ended: Duration,
    pub(super) token: Option<u64>,
}

pub(super) struct ElectionHistory {
    pub(super) timings: Timings,
    pub(super) terms: Vec<TermSpan>,
    /// When something other than a candidate changed the lock.
    pub(super) tamperings: Vec<Duration>,
    /// The time from which no request is late and no process is frozen.
    pub(super) stable_from: Duration,
    pub(super) ended: Duration,
}

#[derive(Clone, Copy)]
struct Address {
    slot: usize,
    process_id: u64,
    generation: u64,
}

enum WorldEvent {
    Arrival(Address, usize, LockCall),
    Delivery(Address, Input),
    Fault,
}

enum Input {
    Reply(ServerReply),
    /// A timeout, or the end of a wait.
    Timer,
    Hint(Version),
    /// The work of the candidate's term has stopped.
    WorkStopped,
}

pub(super) struct SimulatedWorld {
    random: fastrand::Rng,
    now: Duration,
    events: BTreeMap<(Duration, u64), WorldEvent>,
    scheduled: u64,
    server: Server,
    candidates: Vec<Candidate>,
    history: ElectionHistory,
    /// The share of messages that are lost or late, while there are faults.
    unreliability: f64,
    may_tamper: bool,
    is_verbose: bool,
}

impl SimulatedWorld {
    pub(super) fn new(seed: u64, timings: Timings, is_verbose: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (objects, lease) = (random.usize(1..=2), timings.lease_duration());
        Self {
            now: Duration::ZERO,
            events: BTreeMap::new(),
            scheduled: 0,
            server: Server { objects: vec![None; objects], revision: 0 },
            candidates: (0..random.usize(2..=4))
                .map(|_| Candidate::new(&mut random, timings, objects))
                .collect(),
            history: ElectionHistory {
                timings,
                terms: vec![],
                tamperings: vec![],
                stable_from: lease * 8,
                ended: lease * 12,
            },
            unreliability: [0.0, 0.05, 0.2, 0.4][random.usize(..4)],
            may_tamper: random.bool(),
            is_verbose,
            random,
        }
    }

    pub(super) fn run(mut self) -> ElectionHistory {
        (0..self.candidates.len()).for_each(|slot| self.drive(slot));
        self.schedule(Duration::ZERO, WorldEvent::Fault);
        while let Some(((at, _), event)) =
            self.events.pop_first().filter(|((at, _), _)| *at < self.history.ended)
        {
            self.now = at;
            match event {
                WorldEvent::Arrival(from, object, call) => {
                    let revision = self.server.revision;
                    let reply = self.server.serve(object, call);
                    self.send(WorldEvent::Delivery(from, Input::Reply(reply)));
                    if self.server.revision != revision {
                        self.announce(object);
                    }
                }
                WorldEvent::Delivery(to, input) => self.deliver(to, input),
                WorldEvent::Fault if self.has_faults() => self.inject_fault(),
                WorldEvent::Fault => {}
            }
        }
        self.history
    }

    /// Whether faults are still injected. No delay is longer than two leases, so every delay is over by `stable_from`.
    fn has_faults(&self) -> bool {
        self.now + self.history.timings.lease_duration() * 2 < self.history.stable_from
    }

    fn leases(&mut self, most: f64) -> Duration {
        self.history.timings.lease_duration().mul_f64(self.random.f64() * most)
    }

    fn schedule(&mut self, at: Duration, event: WorldEvent) {
        self.scheduled += 1;
        self.events.insert((at.max(self.now), self.scheduled), event);
    }

    fn send(&mut self, event: WorldEvent) {
        let is_faulty = self.has_faults() && self.random.f64() < self.unreliability;
        let most = if is_faulty { [0.3, 2.0][self.random.usize(..2)] } else { 0.003 };
        if !is_faulty || self.random.bool() {
            let at = self.now + self.leases(most);
            self.schedule(at, event);
        }
    }

    fn address(&self, slot: usize) -> Address {
        Address {
            slot,
            process_id: self.candidates[slot].process_id,
            generation: self.candidates[slot].generation,
        }
    }

    fn announce(&mut self, object: usize) {
        self.log(|| format!("object {object} is {:?}", self.server.objects[object]));
        if object + 1 == self.server.objects.len() {
            for slot in 0..self.candidates.len() {
                self.send(WorldEvent::Delivery(self.address(slot), Input::Hint(self.server.version())));
            }
        }
    }

    fn log(&self, message: impl FnOnce() -> String) {
        if self.is_verbose {
            println!("{:>12.3?} {}", self.now, message());
        }
    }

    fn inject_fault(&mut self) {
        let leader = self.candidates.iter().position(|candidate| candidate.term.is_some());
        let anyone = self.random.usize(..self.candidates.len());
        let slot = leader.filter(|_| self.random.bool()).unwrap_or(anyone);
        match self.random.usize(..4) {
            0 => self.candidates[slot].frozen_until = self.now + self.leases(2.0),
            1 => {
                // The crashed process's term is not shortened, since writes that it has sent may still land.
                self.candidates[slot] =
                    Candidate::new(&mut self.random, self.history.timings, self.server.objects.len());
                self.drive(slot);
            }
            2 if self.candidates[slot].frozen_until <= self.now => {
                if let Some(term) = self.candidates[slot].term.take() {
                    self.history.terms[term].ended = self.history.terms[term].ended.min(self.now);
                    self.deliver(self.address(slot), Input::WorkStopped);
                }
            }
            3 if self.may_tamper => {
                let (object, duration) = (self.random.usize(..self.server.objects.len()), self.leases(1.0));
                let holder = [None, Some(""), Some("intruder")][self.random.usize(..3)];
                self.server.store(
                    object,
                    holder.map(|holder| LockRecord {
                        holder: holder.into(),
                        duration,
                        ..LockRecord::default()
                    }),
                );
                self.history.tamperings.push(self.now);
                self.log(|| "the lock is tampered with".into());
                self.announce(object);
            }
            _ => {}
        }
        let next = self.now + self.leases(1.0);
        self.schedule(next, WorldEvent::Fault);
    }

    fn deliver(&mut self, to: Address, input: Input) {
        let candidate = &mut self.candidates[to.slot];
        match input {
            _ if candidate.process_id != to.process_id => return,
            _ if candidate.frozen_until > self.now => {
                let thaw = candidate.frozen_until;
                return self.schedule(thaw, WorldEvent::Delivery(to, input));
            }
            Input::Reply(_) | Input::Timer if candidate.generation != to.generation => return,
            Input::Reply(reply) => candidate.replied(self.now, Some(reply)),
            Input::Timer => candidate.replied(self.now, None),
            Input::Hint(version) if candidate.exchange.is_some() => return candidate.machine.hint(version),
            Input::Hint(version) => candidate.machine.hint(version),
            Input::WorkStopped => {
                candidate.machine.release(candidate.clock(self.now));
                (candidate.exchange, candidate.is_leaving) = (None, true);
            }
        }
        self.drive(to.slot);
    }

    /// Makes a candidate send its next request, or wait.
    fn drive(&mut self, slot: usize) {
        self.publish(slot);
        let candidate = &mut self.candidates[slot];
        let clock = candidate.clock(self.now);
        candidate.generation += 1;
        let mut until = Some(clock + self.history.timings.call_timeout());
        if candidate.exchange.is_none() {
            match candidate.machine.next(clock, candidate.wall(self.now)) {
                ElectionStep::Read => candidate.exchange = Some((0, None)),
                ElectionStep::Write(record) => candidate.exchange = Some((0, Some(record))),
                ElectionStep::Wait(moment) => until = moment,
            }
        }
        if candidate.is_leaving && candidate.machine.role() == ElectionRole::Idle {
            candidate.is_leaving = false;
            candidate.machine.campaign();
            return self.drive(slot);
        }
        let (call, until) = (candidate.call(), until.map(|until| candidate.true_time(until)));
        self.publish(slot);
        if let Some((object, call)) = call {
            self.send(WorldEvent::Arrival(self.address(slot), object, call));
        }
        if let Some(until) = until {
            self.schedule(until, WorldEvent::Delivery(self.address(slot), Input::Timer));
        }
    }

    /// Updates the history to match a candidate's role.
    fn publish(&mut self, slot: usize) {
        let (candidate, terms) = (&mut self.candidates[slot], &mut self.history.terms);
        if let ElectionRole::Leader(deadline) = candidate.machine.role() {
            let term = *candidate.term.get_or_insert_with(|| {
                let token = candidate.machine.seen().and_then(|seen| seen.lease()?.version.number());
                terms.push(TermSpan { began: self.now, ended: self.now, token });
                terms.len() - 1
            });
            terms[term].ended = candidate.true_time(deadline + self.history.timings.overhang());
        } else if let Some(term) = candidate.term.take() {
            // If no write is under way, which is chosen at random, the term's work stops at once.
            if self.random.bool() {
                terms[term].ended = terms[term].ended.min(self.now);
            }
            let stopped_at = terms[term].ended;
            self.schedule(stopped_at, WorldEvent::Delivery(self.address(slot), Input::WorkStopped));
        }
    }
}
