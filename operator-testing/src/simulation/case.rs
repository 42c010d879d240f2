//! A case of a simulation: a seed, and the faults that strike. Its name, such as `17 crash@w2 lag@s1`, is enough to run
//! it again.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    str::FromStr,
};

use fastrand::Rng;

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum FaultKind {
    Crash,
    Stop,
    Freeze,
    Partition,
    Lag,
    Expiry,
    Flaky,
    Outage,
    Skew,
    LostRequest,
    LostReply,
    LateRequest,
    LateReply,
    Refusal,
    OverdueRequest,
    Drift,
}

/// How many other orders are tried before shrinking gives up on removing one more fault.
const REORDERINGS: u32 = 30;

/// Each kind's name, and how often it is chosen.
const KINDS: [(FaultKind, &str, usize); 16] = [
    (FaultKind::Crash, "crash", 8),
    (FaultKind::Stop, "stop", 2),
    (FaultKind::Freeze, "freeze", 3),
    (FaultKind::Partition, "partition", 3),
    (FaultKind::Lag, "lag", 3),
    (FaultKind::Expiry, "expiry", 2),
    (FaultKind::Flaky, "flaky", 1),
    (FaultKind::Outage, "outage", 1),
    (FaultKind::Skew, "skew", 1),
    (FaultKind::LostRequest, "lost-request", 2),
    (FaultKind::LostReply, "lost-reply", 4),
    (FaultKind::LateRequest, "late-request", 3),
    (FaultKind::LateReply, "late-reply", 2),
    (FaultKind::Refusal, "refusal", 1),
    (FaultKind::OverdueRequest, "overdue-request", 6),
    (FaultKind::Drift, "drift", 2),
];

impl FaultKind {
    /// Whether the fault happens to one request of a replica, and not to the replica or the cluster.
    pub(super) fn is_of_a_request(self) -> bool {
        use FaultKind::*;
        matches!(self, LostRequest | LostReply | LateRequest | LateReply | Refusal | OverdueRequest)
    }

    fn is_beyond_the_guarantees(self) -> bool {
        matches!(self, Self::OverdueRequest | Self::Drift)
    }
}

/// The events that faults are tied to. Each type is counted separately, so that one fault barely moves the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Trigger {
    /// A write or an outside call of the operator.
    Write,
    /// A write of the scenario.
    Step,
    /// A write to the lock by a replica that does not hold the lock, or a write that moves a shard.
    Takeover,
}

const TRIGGERS: [(Trigger, char); 3] =
    [(Trigger::Write, 'w'), (Trigger::Step, 's'), (Trigger::Takeover, 't')];

/// An event, and which of its type it is, counted from 1.
pub(super) type Moment = (Trigger, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PlannedFault {
    pub(super) kind: FaultKind,
    pub(super) moment: Moment,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Case {
    pub(super) seed: u64,
    /// Chooses another order of tasks and messages for the same faults. Only shrinking sets it, as in the name `17.3`.
    pub(super) order: u32,
    pub(super) faults: Vec<PlannedFault>,
}

impl Case {
    /// Chooses two to five faults. `moments` are those of a run with no fault, in order.
    pub(super) fn generate(seed: u64, moments: &[Moment], may_exceed_guarantees: bool) -> Self {
        let mut case = Self { seed, ..Self::default() };
        let mut random = case.random("faults");
        let allowed =
            KINDS.iter().filter(|(kind, ..)| may_exceed_guarantees || !kind.is_beyond_the_guarantees());
        let kinds = Vec::from_iter(allowed.flat_map(|(kind, _, weight)| std::iter::repeat_n(*kind, *weight)));
        let has_election = moments.iter().any(|(trigger, _)| *trigger == Trigger::Takeover);
        // Most faults strike near one moment, so that they overlap and hit the recovery from each other.
        let focus = random.usize(..moments.len().max(1));
        let near = moments.get(focus.saturating_sub(1)..moments.len().min(focus + 2)).unwrap_or_default();
        for _ in 0..random.usize(2..=5) {
            let Some(&kind) = random.choice(&kinds) else { break };
            let among = if random.u8(..10) < 6 { near } else { moments };
            let fits = |(trigger, _): &&Moment| *trigger != Trigger::Step || !kind.is_of_a_request();
            let moment = match random.choice(Vec::from_iter(among.iter().filter(fits))) {
                _ if matches!(kind, FaultKind::Skew | FaultKind::Drift) => (Trigger::Step, 0),
                _ if has_election && !case.faults.is_empty() && random.u8(..10) == 0 => {
                    (Trigger::Takeover, random.usize(2..=3))
                }
                // The next write may be a retry, which the run with no fault does not have.
                Some(&(Trigger::Write, number)) if !case.faults.is_empty() && random.u8(..4) == 0 => {
                    (Trigger::Write, number + 1)
                }
                Some(moment) => *moment,
                None => (Trigger::Write, 1),
            };
            let fault = PlannedFault { kind, moment };
            case.faults.extend((!case.faults.contains(&fault)).then_some(fault));
        }
        case
    }

    /// A generator for one purpose. What it gives does not depend on the other faults of the case.
    pub(super) fn random(&self, purpose: impl Hash) -> Rng {
        let mut hasher = DefaultHasher::new();
        (self.seed, purpose).hash(&mut hasher);
        Rng::with_seed(hasher.finish())
    }

    /// The same case with each proper subset of its faults, the smallest first.
    pub(super) fn with_fewer_faults(&self) -> impl Iterator<Item = Self> {
        let mut masks = Vec::from_iter(0..(1u32 << self.faults.len().min(8)) - 1);
        masks.sort_by_key(|mask| mask.count_ones());
        masks.into_iter().map(|mask| {
            let kept = self
                .faults
                .iter()
                .enumerate()
                .filter(|(position, _)| mask.unbounded_shr(*position as u32) & 1 == 1);
            Self { faults: kept.map(|(_, fault)| *fault).collect(), ..*self }
        })
    }

    /// The case without one of its faults, in other orders. A fault may matter only because it shifts the order.
    pub(super) fn reordered_with_one_fault_fewer(&self) -> impl Iterator<Item = Self> {
        let tries = if self.faults.is_empty() { 0 } else { REORDERINGS };
        (0..tries).map(|number| {
            let mut fewer = Self { order: self.order + 1 + number, ..self.clone() };
            fewer.faults.remove(number as usize % self.faults.len());
            fewer
        })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.seed)?;
        if self.order > 0 {
            write!(f, ".{}", self.order)?;
        }
        for PlannedFault { kind, moment: (trigger, number) } in &self.faults {
            let name = KINDS.iter().find(|(known, ..)| known == kind).map_or("", |(_, name, _)| name);
            match TRIGGERS.iter().find(|(known, _)| known == trigger).filter(|_| *number > 0) {
                Some((_, letter)) => write!(f, " {name}@{letter}{number}")?,
                None => write!(f, " {name}")?,
            }
        }
        Ok(())
    }
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let fault = |word: &str| {
            let (name, moment) = word.split_once('@').unwrap_or((word, "s0"));
            let (trigger, number) = TRIGGERS
                .iter()
                .find_map(|(trigger, letter)| Some((*trigger, moment.strip_prefix(*letter)?)))?;
            let (kind, ..) = KINDS.iter().find(|(_, known, _)| *known == name)?;
            let (number, is_from_the_start) =
                (number.parse().ok()?, matches!(kind, FaultKind::Skew | FaultKind::Drift));
            ((number == 0) == is_from_the_start)
                .then_some(PlannedFault { kind: *kind, moment: (trigger, number) })
        };
        let mut words = text.split_whitespace();
        let first = words.next().unwrap_or_default();
        let (seed, order) = first.split_once('.').unwrap_or((first, "0"));
        let case = seed.parse().ok().zip(order.parse().ok()).zip(words.map(fault).collect());
        let case = case.map(|((seed, order), faults)| Self { seed, order, faults });
        case.ok_or_else(|| {
            Error(format!(
                "{text:?} is not a case of a simulation. Copy one from a failure, as in `17 crash@w2 lag@s1`"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_is_read_back_from_its_name_and_stays_within_the_guarantees_unless_asked() {
        let moments = [(Trigger::Takeover, 1), (Trigger::Step, 1), (Trigger::Write, 1), (Trigger::Write, 2)];
        for may_exceed in [false, true] {
            let cases = Vec::from_iter((0..500).map(|seed| Case::generate(seed, &moments, may_exceed)));
            cases.iter().for_each(|case| assert_eq!(case.to_string().parse::<Case>().unwrap(), *case));
            for (kind, ..) in KINDS {
                let is_used = cases.iter().flat_map(|case| &case.faults).any(|fault| fault.kind == kind);
                assert_eq!(is_used, may_exceed || !kind.is_beyond_the_guarantees(), "{kind:?}");
            }
        }
        for name in ["", "crash@w1", "1 crash", "1 crash@x1", "1 skew@w1", "1 fire@w1"] {
            assert!(name.parse::<Case>().is_err(), "{name}");
        }
    }

    #[test]
    fn the_smallest_subsets_of_the_faults_come_first() {
        let case: Case = "7.2 crash@w1 lag@s2 skew".parse().unwrap();
        assert_eq!(case.reordered_with_one_fault_fewer().nth(1).unwrap().to_string(), "7.4 crash@w1 skew");
        let fewer = Vec::from_iter(case.with_fewer_faults().map(|case| case.faults.len()));
        assert_eq!(fewer, [0, 1, 1, 1, 2, 2, 2]);
    }
}
