//! Runs one case, on a runtime of its own whose clock is virtual.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::FutureExt;
use operator_core::inspection::Description;
use serde_json::Value;
use tokio::runtime::Builder;

use super::{
    case::{Case, Moment},
    trace::Trace,
    world::{Deployment, EPOCH, World},
};
use crate::{
    Cluster, ClusterBuilder, Requests,
    error::{Context, Error, Result},
    model::Model,
    naming::{Address, Territory, group_of},
    sweep::{
        invariant::{Invariant, Violation},
        observer::Timeline,
        story::{self, Strike},
        trial::{check_restart, kinds_of},
    },
};

/// A scenario that has not ended after this much virtual time is taken to wait for ever.
const LONGEST_CASE: Duration = Duration::from_hours(24);

/// What every case starts from.
pub(super) struct Stage<'a, Scenario> {
    setup: &'a ClusterBuilder,
    scenario: &'a Scenario,
    invariant: Invariant<'a>,
    deployment: Deployment,
    /// Has the CRDs and the other first objects.
    model: Model,
    crds: Vec<Value>,
    operator: Option<Arc<Description>>,
}

pub(super) struct Trial {
    /// The case with only the faults that have struck.
    pub(super) struck: Case,
    pub(super) moments: Vec<Moment>,
    pub(super) states: usize,
    pub(super) trace: Trace,
    pub(super) failure: Option<Failure>,
}

pub(super) struct Failure {
    pub(super) headline: String,
    pub(super) story: String,
    pub(super) logs: String,
}

impl<'a, Scenario: AsyncFn(&Cluster) -> Result> Stage<'a, Scenario> {
    pub(super) fn new(
        setup: &'a ClusterBuilder,
        replicas: usize,
        invariant: Invariant<'a>,
        scenario: &'a Scenario,
    ) -> Result<Self> {
        setup.sources_of_crds.iter().try_for_each(|operator| operator.make_in_memory().map(drop))?;
        let model = Model::new(EPOCH, setup.check_in_memory()?);
        let prepare = async {
            let (crds, objects) = setup.first_objects().await?;
            for object in crds.iter().chain(&objects) {
                model.apply(&crate::naming::to_applicable(object)?, false).await?;
            }
            let operator = match &setup.operator {
                Some(operator) => Some(Arc::new(operator.describe("default").await?)),
                None => None,
            };
            Ok::<_, Error>((crds, operator))
        };
        let (crds, operator) =
            prepare.now_or_never().ok_or(Error("the first objects cannot be applied".into()))??;
        let deployment = Deployment { replicas, has_all_rights: setup.rules.has_all_rights };
        Ok(Self { setup, scenario, invariant, deployment, model, crds, operator })
    }

    pub(super) fn run(&self, case: &Case) -> Result<Trial> {
        // tokio polls the scheduler only when no task is ready, as long as it never stops to poll for events.
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).event_interval(u32::MAX).build();
        runtime.cannot("start a runtime")?.block_on(async {
            let world = World::new(&self.model, case, self.deployment);
            let cluster = self.setup.in_memory(&world, &self.crds);
            let play = async {
                let too_long = Error("the scenario has not ended after a day of virtual time".into());
                tokio::time::timeout(LONGEST_CASE, self.play(&world, &cluster)).await.unwrap_or(Err(too_long))
            };
            let played = world.scheduler.run(play, || world.model.store().objects().len()).await;
            let played = cluster.members().iter().try_for_each(|member| member.check_health()).and(played);
            let played = world.model.check_modelled().and(played).and(cluster.check_rights());
            let stopped = world.storm.lock().failure.take();
            self.judge(&world, &cluster, stopped.or(played.err().map(|Error(error)| error)))
        })
    }

    /// The scenario runs in the storm. Then every fault ends, and the operator must settle.
    async fn play(&self, world: &Arc<World>, cluster: &Cluster) -> Result {
        if let Some((subject, description)) = self.setup.operator.as_ref().zip(self.operator.as_ref()) {
            world.deploy(subject, description)?;
        }
        (self.scenario)(cluster).await?;
        cluster.end_faults().await?;
        if world.case.faults.is_empty() && cluster.rules.second_pass {
            check_restart(cluster, cluster.count(Requests::writes())).await?;
        }
        Ok(())
    }

    fn judge(&self, world: &World, cluster: &Cluster, failure: Option<String>) -> Result<Trial> {
        let declared = BTreeSet::from_iter(
            world.fleet.all().iter().take(1).flat_map(|replica| kinds_of(replica.description())),
        );
        let (timeline, violation) = self.check_invariant(world, declared, &cluster.territory)?;
        let headline = violation
            .as_ref()
            .map(|violation| format!("the invariant does not hold: {}", violation.message))
            .or(failure);
        let failure = headline.map(|headline| {
            let events: &[Strike] = &world.events.lock();
            let story = story::tell(&timeline, &[], events, violation.as_ref());
            // A failure message can end with the operator's log, which the report shows after the story.
            let headline = headline.split("\n\nThe log of ").next().unwrap_or_default().to_owned();
            Failure { headline, story, logs: cluster.logs_to_show() }
        });
        let (trace, mut storm) = (Trace::of(world), world.storm.lock());
        let faults = world.case.faults.iter().copied().filter(|fault| storm.struck.contains(fault)).collect();
        let (struck, moments) = (Case { faults, ..world.case.clone() }, std::mem::take(&mut storm.moments));
        Ok(Trial { struck, moments, states: timeline.transitions.len() + 1, trace, failure })
    }

    /// Checks the invariant on each state of the `observed` kinds, and of the kinds that the invariant reads.
    fn check_invariant(
        &self,
        world: &World,
        mut observed: BTreeSet<(String, String)>,
        territory: &Territory,
    ) -> Result<(Timeline, Option<Violation>)> {
        loop {
            observed.extend(self.invariant.kinds());
            let is_observed = |address: &Address| {
                observed.iter().any(|(api_version, plural)| {
                    *plural == address.plural && group_of(api_version) == address.member().1
                })
            };
            let timeline = {
                let first = self.model.store();
                let start = first.objects().iter().filter(|(address, _)| is_observed(address));
                let mut transitions = world.transitions_after(first.version());
                transitions.retain(|transition| is_observed(&transition.address));
                Timeline {
                    start: start.map(|(address, object)| (address.clone(), object.clone())).collect(),
                    transitions,
                }
            };
            let (violation, read) =
                (self.invariant.first_violation(&timeline, territory), self.invariant.kinds());
            let is_converted = |(api_version, plural): &&(String, String)| {
                world
                    .model
                    .resource_by_plural(api_version, plural)
                    .is_some_and(|resource| !resource.is_stored_as_served())
            };
            if let Some((api_version, plural)) = read.iter().find(is_converted) {
                return Err(Error(format!(
                    "the invariant reads {plural} at {api_version}, but in a simulation it sees objects as they are stored. \
                     Read them at their storage version"
                )));
            } else if read.is_subset(&observed) {
                return Ok((timeline, violation));
            }
        }
    }
}
