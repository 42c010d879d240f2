//! Looks for a case that fails, shrinks it, and words the error.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{
    case::{Case, Moment, Trigger},
    trial::{Failure, Stage, Trial},
};
use crate::{
    Cluster, Coverage,
    error::{Error, Result},
    sweep::progress::Progress,
};

pub(super) const CASE: &str = "OPERATOR_SIMULATION_CASE";

/// A case counts only if this many of its faults have struck.
const FEWEST_FAULTS: usize = 2;

/// A failed case is run again this often, because a hook with its own randomness may repeat itself by chance.
const REPEATS: usize = 8;

pub(super) fn replay(stage: &Stage<impl AsyncFn(&Cluster) -> Result>, case: &Case) -> Result<Coverage> {
    let trial = stage.run(case)?;
    // A fault whose event never comes strikes at the end of the scenario. No generated case is further out than this.
    let usual = stage.run(&Case::default())?.moments;
    let is_out_of_reach = |&(trigger, number): &Moment| {
        trigger != Trigger::Takeover && number > 1 && !usual.contains(&(trigger, number - 1))
    };
    match &trial.failure {
        Some(failure) => Err(Error(report(case, failure) + &failure.logs)),
        None if trial.struck != *case => Err(Error(format!(
            "only the faults of `{}` have struck, and not all of `{case}`. Is the case from another test, or does the \
             operator now make fewer writes?",
            trial.struck
        ))),
        None if case
            .faults
            .iter()
            .any(|fault| is_out_of_reach(&fault.moment) && !trial.moments.contains(&fault.moment)) =>
        {
            Err(Error(format!(
                "the scenario ends before an event that `{case}` names. Is the case from another test, or does the \
                 operator now make fewer writes?"
            )))
        }
        None => Ok(Coverage::of(&trial)),
    }
}

/// The search for a case that fails, which the threads divide among them.
pub(super) struct Search {
    test: String,
    count: usize,
    seed: u64,
    threads: usize,
    /// Also has the number of cases that have passed.
    progress: Mutex<(Progress, usize)>,
    has_failed: AtomicBool,
}

impl Search {
    pub(super) fn new(test: &str, (count, seed): (usize, u64), threads: usize) -> Self {
        let progress = Mutex::new((Progress::new(&format!("simulating {test}"), count), 0));
        Self { test: test.into(), count, seed, threads, progress, has_failed: false.into() }
    }

    /// Runs the cases of one thread. The threads take the seeds in turn, so their speed does not decide which cases
    /// run.
    pub(super) fn run_share(
        &self,
        stage: &Stage<impl AsyncFn(&Cluster) -> Result>,
        thread: usize,
        may_exceed_guarantees: bool,
    ) -> Result<Coverage> {
        let run = |case: &Case| match stage.run(case)? {
            trial if trial.failure.is_some() => {
                self.has_failed.store(true, Relaxed);
                Err(explain(stage, case, trial, &self.test)?)
            }
            trial => Ok(trial),
        };
        let moments = run(&Case::default())?.moments;
        if moments.iter().all(|(trigger, _)| *trigger != Trigger::Write) {
            let remedy = "Give it work";
            return Err(Error(format!(
                "the operator wrote nothing in this scenario, so there is nothing to simulate. {remedy}"
            )));
        }
        let (share, mut coverage) = ((self.count - thread).div_ceil(self.threads), Coverage::default());
        let mut seed = self.seed.wrapping_add(thread as u64);
        while coverage.cases.len() < share && !self.has_failed.load(Relaxed) {
            let trial = run(&Case::generate(seed, &moments, may_exceed_guarantees))?;
            seed = seed.wrapping_add(self.threads as u64);
            if trial.struck.faults.len() >= FEWEST_FAULTS {
                coverage = coverage.and(Coverage::of(&trial));
                let (progress, passed) = &mut *self.progress.lock();
                *passed += 1;
                progress.reached(*passed);
            }
        }
        Ok(coverage)
    }
}

impl Coverage {
    fn of(trial: &Trial) -> Self {
        let (cases, faults) = (vec![trial.struck.to_string()], trial.struck.faults.len());
        Self { cases, faults, states: trial.states, trace: trial.trace.digest(), ..Self::default() }
    }

    pub(super) fn and(mut self, other: Self) -> Self {
        self.cases.extend(other.cases);
        (self.states, self.faults) = (self.states + other.states, self.faults + other.faults);
        self.trace = self.trace.rotate_left(1) ^ other.trace;
        self
    }
}

/// Checks that a case which has failed fails again in the same way, shrinks it, and returns the error for the test.
fn explain(
    stage: &Stage<impl AsyncFn(&Cluster) -> Result>,
    case: &Case,
    trial: Trial,
    test: &str,
) -> Result<Error> {
    let Some(failure) = trial.failure else { return Ok(Error("the case has not failed".into())) };
    for _ in 0..REPEATS {
        let again = stage.run(case)?;
        if again.failure.is_some() && again.trace.has_same_shape(&trial.trace) {
            continue;
        }
        return Ok(Error(format!(
            "{}\n\nThis case cannot be replayed, because another run of it went differently. {}.\nThe cause is code that \
             brings its own randomness or clock, such as `rand`, `Timestamp::now`, the order of a `HashMap`, a `select!` \
             without `biased`, or data that is kept between runs. Use `cx.now()` for the time, and pass a seeded \
             generator through a `Given` field",
            report(case, &failure),
            trial.trace.first_difference(&again.trace)
        )));
    }
    let first_failing = |candidates: Vec<Case>| -> Result<Option<(Case, Failure)>> {
        for candidate in candidates {
            let Trial { struck, failure: found, .. } = stage.run(&candidate)?;
            if let Some(found) =
                found.filter(|found| struck == candidate && cause_of(found) == cause_of(&failure))
            {
                return Ok(Some((candidate, found)));
            }
        }
        Ok(None)
    };
    let mut smallest = first_failing(case.with_fewer_faults().collect())?;
    while let Some(smaller) = first_failing(
        smallest.as_ref().map_or(case, |(case, _)| case).reordered_with_one_fault_fewer().collect(),
    )? {
        smallest = Some(smaller);
    }
    let (smallest, failure) = smallest.unwrap_or((case.clone(), failure));
    let command = format!("{CASE}='{smallest}' cargo test {test}");
    Ok(Error(format!(
        "{}\n\nTo replay just this case, with the operator's log:\n\n    {command}",
        report(&smallest, &failure)
    )))
}

/// The start of the headline, which has the place of an assertion but none of its values.
fn cause_of(failure: &Failure) -> Vec<&str> {
    failure.headline.split(": ").take(2).collect()
}

fn report(case: &Case, Failure { headline, story, .. }: &Failure) -> String {
    let no_fault = if case.faults.is_empty() { ", which has no fault" } else { "" };
    format!("the simulation fails in the case `{case}`{no_fault}: {headline}\n\nWhat happened:{story}")
}
