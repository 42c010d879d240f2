//! Deterministic simulation: several replicas of the real runtime, on one thread with virtual time.
//!
//! Each [`case`] is run as one [`trial`], in a new [`world`]. There each replica has a [`node`], whose tasks the
//! [`scheduler`] orders, and reaches the model of the API server through the [`network`]. The [`storm`] injects the
//! faults. A case that fails is run again and its [`trace`] compared, and is then shrunk.

mod case;
mod network;
pub(crate) mod node;
mod scheduler;
mod storm;
mod trace;
mod trial;
pub(crate) mod world;

use self::{
    case::{Case, Trigger},
    trial::{Failure, Stage, Trial},
};
use crate::{
    Cluster, ClusterBuilder, Coverage, State, Subject,
    error::{Context, Error, Result},
    sweep::{
        invariant::Invariant,
        progress::Progress,
        sample::{sample_from_environment, test_name, variable},
    },
};

const CASE: &str = "OPERATOR_SIMULATION_CASE";

/// A case counts only if this many of its faults have struck.
const FEWEST_FAULTS: usize = 2;

/// All replicas share one stack, and the futures of a debug build are large.
const STACK_SIZE: usize = 32 << 20;

/// Finds the bugs that need several faults, or hooks that run in a particular order.
///
/// A simulation takes what a [`Sweep`](crate::Sweep) takes, and needs no cluster. It runs several replicas of the
/// operator, with their election, against a model of the API server. They share one thread, and time is virtual, so a
/// failover takes no longer than a write.
///
/// The scenario runs once with no fault, and then once for each case. A case's seed chooses the order of the tasks, the
/// time that each message takes, and two to five faults: crashes, freezes, partitions, lost and late requests and
/// replies, lagging and expired watches, skewed clocks, and faults at the calls of `cx.outside`. The scenario must
/// pass, the invariant must hold in every state, and when the faults have ended the operator must
/// [settle](Cluster::settle).
///
/// A case that fails is shrunk to the fewest faults. The error tells what happened, and has a command that replays it.
///
/// ```no_run
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_testing::{Cluster, Simulation, State};
///
/// # fn operator() -> operator_core::Operator { operator_core::Operator::new("directory") }
/// # async fn example(service: serde_json::Value) -> operator_testing::Result {
/// let is_never_empty = |state: &State| {
///     assert!(state.get::<ConfigMap>("directory").is_none_or(|page| page.data.is_some()));
/// };
/// Simulation::new(operator)
///     .run(is_never_empty, async |cluster: &Cluster| {
///         cluster.apply(&service).await?;
///         cluster.settle().await?;
///         assert!(cluster.has::<ConfigMap>("directory").await?);
///         Ok(())
///     })
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    setup: ClusterBuilder,
    /// How many cases to run, and the seed of the first.
    sample: (usize, u64),
    only: Option<String>,
    replicas: usize,
    may_exceed_guarantees: bool,
}

impl Simulation {
    /// Creates a simulation that starts `operator` before each run of the scenario. `operator` must be a function that
    /// returns the `Operator`.
    pub fn new(operator: impl Into<Subject>) -> Self {
        Self::on(Cluster::builder().operator(operator))
    }

    /// Creates a simulation whose clusters are built from `setup`. If `setup` has no operator, the scenario must
    /// [start one](Cluster::run). That lets the scenario create a new fake of an outside system for each case.
    pub fn on(setup: ClusterBuilder) -> Self {
        Self { setup, sample: (100, 0), only: None, replicas: 2, may_exceed_guarantees: false }
    }

    /// Runs this many cases, with the seeds from `seed` upwards. The default is 100 cases from the seed 0.
    /// `OPERATOR_SIMULATION_SAMPLE` overrides `cases`, and `OPERATOR_SIMULATION_SEED` overrides `seed`.
    pub fn sample(self, cases: usize, seed: u64) -> Self {
        Self { sample: (cases, seed), ..self }
    }

    /// Runs only the case with this name, which you can copy from a failure message. Setting `OPERATOR_SIMULATION_CASE`
    /// does the same.
    pub fn only(self, case: impl Into<String>) -> Self {
        Self { only: Some(case.into()), ..self }
    }

    /// Sets how many replicas run at once. The default is 2. An operator with no election always has one.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Also injects the faults that the framework's guarantees do not cover: a write that lands after its sender has
    /// lost the lock, and clocks that run at very different speeds. Use this to test a fence of your own.
    pub fn beyond_guarantees(self) -> Self {
        Self { may_exceed_guarantees: true, ..self }
    }

    /// Runs the cases, and stops at the first that fails. `invariant` and `scenario` are as for
    /// [`Sweep::run`](crate::Sweep::run).
    ///
    /// The cases run on a thread of their own, and this blocks the calling thread meanwhile.
    pub async fn run(
        self,
        invariant: impl Fn(&State) + Sync,
        scenario: impl AsyncFn(&Cluster) -> Result + Sync,
    ) -> Result<Coverage> {
        let name = test_name();
        let simulate = || {
            let _logging = tracing::dispatcher::set_default(&node::log_to_nodes());
            operator_core::inspection::IS_SIMULATING.set(true);
            self.run_cases(
                &Stage::new(&self.setup, self.replicas, Invariant::new(&invariant), &scenario)?,
                &name,
            )
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(name.clone()).stack_size(STACK_SIZE);
            let ended = thread.spawn_scoped(scope, simulate).cannot("start a thread")?.join();
            ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn run_cases(&self, stage: &Stage<impl AsyncFn(&Cluster) -> Result>, test: &str) -> Result<Coverage> {
        if self.replicas == 0 {
            return Err(Error("a simulation with 0 replicas would prove nothing. Make it 1 or more".into()));
        }
        let mut coverage = Coverage::default();
        if let Some(only) = variable(CASE).or(self.only.clone()) {
            let case: Case = only.parse()?;
            let trial = stage.run(&case)?;
            return match &trial.failure {
                Some(failure) => Err(Error(report(&case, failure) + &failure.logs)),
                None if trial.struck != case => Err(Error(format!(
                    "only the faults of `{}` have struck, and not all of `{case}`. Is the case from another test, or does \
                     the operator now make fewer writes?",
                    trial.struck
                ))),
                None => Ok(coverage.with(&trial)),
            };
        }
        let (count, seed) = sample_from_environment("SIMULATION", Some(self.sample))?.unwrap_or(self.sample);
        let run = |case: &Case| match stage.run(case)? {
            trial if trial.failure.is_some() => Err(explain(stage, case, trial, test)?),
            trial => Ok(trial),
        };
        let moments = run(&Case::default())?.moments;
        if moments.iter().all(|(trigger, _)| *trigger != Trigger::Write) {
            return Err(Error(
                "the operator wrote nothing in this scenario, so there is nothing to simulate. Give it work"
                    .into(),
            ));
        }
        let (mut progress, mut seed) = (Progress::new(&format!("simulating {test}"), count), seed);
        while coverage.cases.len() < count {
            let trial = run(&Case::generate(seed, &moments, self.may_exceed_guarantees))?;
            seed = seed.wrapping_add(1);
            if trial.struck.faults.len() >= FEWEST_FAULTS {
                coverage = coverage.with(&trial);
                progress.reached(coverage.cases.len());
            }
        }
        Ok(coverage)
    }
}

impl Coverage {
    fn with(mut self, trial: &Trial) -> Self {
        self.cases.push(trial.struck.to_string());
        (self.states, self.faults) = (self.states + trial.states, self.faults + trial.struck.faults.len());
        self.trace = self.trace.rotate_left(1) ^ trial.trace.digest();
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
    let again = stage.run(case)?;
    let Some(failure) = trial.failure else { return Ok(Error("the case has not failed".into())) };
    if again.failure.is_none() || !again.trace.has_same_shape(&trial.trace) {
        return Ok(Error(format!(
            "{}\n\nThis case cannot be replayed, because a second run of it went differently. {}.\nThe cause is code that \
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
