//! Deterministic simulation: several replicas of the real runtime, on one thread with virtual time.
//!
//! Each [`case`] is run as one [`trial`], in a new [`world`]. There each replica has a [`node`], whose tasks the
//! [`scheduler`] orders, and reaches the model of the API server through the [`network`]. The [`storm`] injects the
//! faults, also into the cluster's [`members`]. The [`search`] runs a failed case again, compares its [`trace`], and
//! then shrinks it.

mod case;
mod members;
mod network;
pub(crate) mod node;
mod scheduler;
mod search;
mod storm;
mod trace;
mod trial;
pub(crate) mod world;

use self::{
    case::Case,
    search::{CASE, Search, replay},
    trial::Stage,
};
use crate::{
    Cluster, ClusterBuilder, Coverage, State, Subject,
    error::{Context, Error, Result},
    sweep::{
        invariant::Invariant,
        sample::{sample_from_environment, test_name, variable},
    },
};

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
    threads: usize,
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
        Self { setup, sample: (100, 0), only: None, replicas: 2, threads: 1, may_exceed_guarantees: false }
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

    /// Runs this many cases at once, each on a thread of its own. The default is 1. Use more only if the cases share
    /// nothing, such as a fake of an outside system that the scenario resets.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Also injects the faults that the framework's guarantees do not cover: a write that lands after its sender has
    /// lost the lock, and clocks that run at very different speeds. Use this to test a fence of your own.
    pub fn beyond_guarantees(self) -> Self {
        Self { may_exceed_guarantees: true, ..self }
    }

    /// Runs the cases, and stops at the first that fails. `invariant` and `scenario` are as for
    /// [`Sweep::run`](crate::Sweep::run).
    ///
    /// The cases run on other threads, and this blocks the calling thread meanwhile.
    pub async fn run(
        self,
        invariant: impl Fn(&State) + Sync,
        scenario: impl AsyncFn(&Cluster) -> Result + Sync,
    ) -> Result<Coverage> {
        for (number, what) in [(self.replicas, "replicas"), (self.threads, "threads")] {
            if number == 0 {
                return Err(Error(format!(
                    "a simulation with 0 {what} would prove nothing. Make it 1 or more"
                )));
            }
        }
        let only = variable(CASE).or(self.only.clone()).map(|name| name.parse::<Case>()).transpose()?;
        let (count, seed) = sample_from_environment("SIMULATION", Some(self.sample))?.unwrap_or(self.sample);
        let (test, threads) = (test_name(), if only.is_some() { 1 } else { self.threads.min(count) });
        let search = Search::new(&test, (count, seed), threads);
        let simulate = |thread| {
            let _logging = tracing::dispatcher::set_default(&node::log_to_nodes());
            operator_core::inspection::IS_SIMULATING.set(true);
            let stage = Stage::new(&self.setup, self.replicas, Invariant::new(&invariant, true), &scenario)?;
            match &only {
                Some(case) => replay(&stage, case),
                None => search.run_share(&stage, thread, self.may_exceed_guarantees),
            }
        };
        std::thread::scope(|scope| {
            let start = |thread| {
                let builder = std::thread::Builder::new().name(test.clone()).stack_size(STACK_SIZE);
                builder.spawn_scoped(scope, move || simulate(thread)).cannot("start a thread")
            };
            let threads = (0..threads).map(start).collect::<Result<Vec<_>>>()?;
            threads.into_iter().try_fold(Coverage::default(), |coverage, thread| {
                Ok(coverage.and(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
            })
        })
    }
}
