//! Running a scenario again and again, with a fault at each write.
//!
//! Each [`case`] is run as one [`trial`], whose changes an [`observer`] records. The [`invariant`] is then checked on
//! every recorded [`state`], and [`story`] lists the changes that led to a failure.

mod case;
pub(crate) mod coverage;
pub(crate) mod invariant;
pub(crate) mod observer;
pub(crate) mod progress;
pub(crate) mod sample;
pub(crate) mod state;
pub(crate) mod story;
pub(crate) mod trial;

use std::collections::BTreeSet;

use self::{
    case::{Case, Mishap},
    coverage::Coverage,
    invariant::Invariant,
    progress::Progress,
    sample::{sample_from_environment, test_name, variable},
    state::{Resource, State},
    trial::Trial,
};
use crate::{
    Cluster, ClusterBuilder, Subject,
    error::{Error, Result},
};

const CASE: &str = "OPERATOR_SWEEP_CASE";

/// The case name of the run that has no fault.
const NO_FAULT: &str = "no-fault";

/// Finds an operator's crash and failover bugs.
///
/// A sweep runs a scenario once with no fault. Then, for each write that the operator made, it runs the scenario four
/// more times, each time on a clean cluster and with one of these faults:
///
/// - `crash-before`: the operator crashes just before the write, and a new one starts;
/// - `crash-after`: the write takes effect, and the operator crashes before it receives the reply;
/// - `lost-reply`: the write takes effect, and the operator keeps running but never receives the reply;
/// - `failover`: the leader crashes as in `crash-after`, and a standby takes over whose watches have delivered no
///   events since it started. This fault is skipped if the operator has no leader election.
///
/// Each call through `cx.outside` gets the same four faults as a write.
///
/// In every run the scenario must pass, the operator must [settle](Cluster::settle), and the invariant must
/// hold in every state that the cluster passes through. After the run with no fault, a restart must write nothing.
///
/// ```no_run
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_testing::{Cluster, State, Sweep};
///
/// # fn operator() -> operator_core::Operator { operator_core::Operator::new("directory") }
/// # async fn example(service: serde_json::Value) -> operator_testing::Result {
/// let is_never_empty = |state: &State| {
///     assert!(state.get::<ConfigMap>("directory").is_none_or(|page| page.data.is_some()));
/// };
/// Sweep::new(operator)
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
pub struct Sweep {
    setup: ClusterBuilder,
    /// How many cases to run, and the seed that chooses them.
    sample: Option<(usize, u64)>,
    only: Option<String>,
}

impl Sweep {
    /// Creates a sweep that starts one replica of `operator` before each run of the scenario.
    pub fn new(operator: impl Into<Subject>) -> Self {
        Self::on(Cluster::builder().operator(operator))
    }

    /// Creates a sweep whose clusters are built from `setup`. If `setup` has no operator, the scenario must
    /// [start one](Cluster::run). That lets the scenario create a new fake of an outside system for each case.
    pub fn on(setup: ClusterBuilder) -> Self {
        Self { setup, sample: None, only: None }
    }

    /// Runs only this many cases, chosen by `seed`. `OPERATOR_SWEEP_SAMPLE` overrides `cases`, and its value `all` runs
    /// every case. `OPERATOR_SWEEP_SEED` overrides `seed`.
    pub fn sample(self, cases: usize, seed: u64) -> Self {
        Self { sample: Some((cases, seed)), ..self }
    }

    /// Runs only the case with this name, which you can copy from a failure message. Setting `OPERATOR_SWEEP_CASE` does
    /// the same.
    pub fn only(self, case: impl Into<String>) -> Self {
        Self { only: Some(case.into()), ..self }
    }

    /// Runs the cases in the order of the writes, and stops at the first that fails.
    ///
    /// `invariant` fails by panicking, as `assert!` does. It is called on the recorded states after each run of the
    /// scenario, so it must not keep data between calls or change anything. `scenario` fails by panicking or by
    /// returning an error.
    pub async fn run(
        self,
        invariant: impl Fn(&State) + Sync,
        scenario: impl AsyncFn(&Cluster) -> Result,
    ) -> Result<Coverage> {
        let (only, sample) = (variable(CASE).or(self.only), sample_from_environment("SWEEP", self.sample)?);
        let name = test_name();
        let invariant = Invariant::new(&invariant, false);
        let mut runner = Runner {
            setup: &self.setup,
            scenario: &scenario,
            observed: BTreeSet::new(),
            invariant,
            name,
            coverage: Coverage::default(),
        };
        for operator in &self.setup.sources_of_crds {
            runner.observed.extend(trial::kinds_of(&operator.describe("default").await?));
        }
        if let Some(only) = only {
            return runner.replay(&only).await;
        }
        let first = runner.run(None).await?;
        if first.aims.is_empty() {
            return Err(Error(
                "the operator wrote nothing in this scenario, so there is nothing to sweep. Give it work"
                    .into(),
            ));
        }
        let mishaps =
            Mishap::ALL.into_iter().filter(|mishap| *mishap != Mishap::Failover || first.has_election);
        let cases = first
            .aims
            .iter()
            .flat_map(|aims| mishaps.clone().map(|mishap| aims.clone().map(|aim| Case { mishap, aim })));
        let cases = Vec::from_iter(cases);
        let (total, cases) = (cases.len(), sampled(cases, sample));

        let mut progress = Progress::new(&format!("sweeping {}", runner.name), cases.len());
        if let Some((count, seed)) = sample.filter(|(count, _)| *count < total) {
            progress.say(&format!("a sample of {count} of {total} cases, with the seed {seed}"));
        }
        for (position, [named, nameless]) in cases.iter().enumerate() {
            let has_struck =
                runner.strike(named).await? || (named != nameless && runner.strike(nameless).await?);
            runner.coverage.missed.extend((!has_struck).then(|| named.to_string()));
            progress.reached(position + 1);
        }
        if !runner.coverage.missed.is_empty() {
            progress.say(&format!(
                "these cases' writes were not made again: {}",
                runner.coverage.missed.join(", ")
            ));
        }
        Ok(runner.coverage)
    }
}

struct Runner<'a, Scenario> {
    setup: &'a ClusterBuilder,
    scenario: &'a Scenario,
    invariant: Invariant<'a>,
    /// The kinds whose changes are recorded: the kinds that the invariant reads, and for the failure report also the
    /// kinds that the operator declares.
    observed: BTreeSet<Resource>,
    /// The name of the test, which is taken from the name of its thread. It is empty if the thread does not tell.
    name: String,
    coverage: Coverage,
}

impl<Scenario: AsyncFn(&Cluster) -> Result> Runner<'_, Scenario> {
    async fn replay(mut self, case: &str) -> Result<Coverage> {
        let case: Option<Case> = (case.trim() != NO_FAULT).then(|| case.parse()).transpose()?;
        match case {
            None => drop(self.run(None).await?),
            Some(case) if self.strike(&case).await? => {}
            Some(case) => {
                return Err(Error(format!(
                    "the operator made no write that `{case}` names. Is the case from another test?"
                )));
            }
        }
        Ok(self.coverage)
    }

    /// Runs one case, and returns whether its fault was injected.
    async fn strike(&mut self, case: &Case) -> Result<bool> {
        let has_struck = self.run(Some(case)).await?.strike.is_some();
        self.coverage.cases.extend(has_struck.then(|| case.to_string()));
        self.coverage.faults += usize::from(has_struck);
        Ok(has_struck)
    }

    /// Runs the scenario for `case`, or with no fault if that is `None`. Returns an error if the case fails.
    async fn run(&mut self, case: Option<&Case>) -> Result<Trial> {
        loop {
            self.observed.extend(self.invariant.kinds());
            let trial = trial::run(self.setup, self.scenario, &self.observed, case).await?;
            let violation = self.invariant.first_violation(&trial.timeline, &trial.territory);
            // The invariant read a kind that was not being recorded, and so wrongly saw no objects of that kind. Run
            // the case again with the kind recorded.
            if !self.invariant.kinds().is_subset(&self.observed) {
                continue;
            }
            self.observed.extend(trial.declared.iter().cloned());
            let headline = match (&violation, &trial.failure) {
                (Some(violation), _) => format!("the invariant does not hold: {}", violation.message),
                (None, Some(failure)) => failure.clone(),
                (None, None) => {
                    self.coverage.states += trial.timeline.transitions.len() + 1;
                    return Ok(trial);
                }
            };
            return Err(self.report(
                case,
                &headline,
                &story::tell(&trial.timeline, &trial.writes, trial.strike.as_slice(), violation.as_ref()),
                &trial,
            ));
        }
    }

    fn report(&self, case: Option<&Case>, failure: &str, story: &str, trial: &Trial) -> Error {
        let name = case.map_or(NO_FAULT.into(), Case::to_string);
        // A failure message can end with the operator's log. Cut the log off here, so that it comes after the list of
        // changes.
        let (headline, evidence) =
            failure.split_once("\n\nThe log of ").map_or((failure, false), |(headline, _)| (headline, true));
        let logs = if evidence || variable(CASE).is_some() { trial.logs.as_str() } else { "" };
        let command = format!("{CASE}='{}' cargo test {}", name.replace('\'', r"'\''"), self.name);
        let replay = match variable(CASE) {
            Some(_) => String::new(),
            None => format!("\n\nTo replay just this case, with the operator's log:\n\n    {command}"),
        };
        Error(format!(
            "the sweep fails in the case `{name}`: {headline}\n\nWhat happened:{story}{replay}{logs}"
        ))
    }
}

/// Chooses the cases of a sample, and keeps them in their original order.
fn sampled<T>(cases: Vec<T>, sample: Option<(usize, u64)>) -> Vec<T> {
    let Some((count, seed)) = sample else { return cases };
    let chosen = BTreeSet::from_iter(
        fastrand::Rng::with_seed(seed).choose_multiple(0..cases.len(), count.min(cases.len())),
    );
    cases
        .into_iter()
        .enumerate()
        .filter(|(position, _)| chosen.contains(position))
        .map(|(_, case)| case)
        .collect()
}
