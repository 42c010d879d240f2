//! Waiting until the operator has seen everything and has nothing left to do.
//!
//! Settling does not rely on a period of silence. Each replica reports that it is idle, and what its caches held at
//! that moment. If the API server then lists exactly the same objects, no change is still on its way to the replica.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use kube::api::ObjectMeta;
use operator_core::inspection::{self, HeldShards, Mark, Status, WatchStatus, link::Question};
use serde::Deserialize;
use tokio::time::Instant;

use super::{Cluster, waiting::Progress};
use crate::{
    checks,
    error::{Context, Error, Result},
    replica::Replica,
    simulation::world::World,
};

const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// How often `settle` cuts short the backoff of keys that are waiting for a retry.
const HURRY_EVERY: Duration = Duration::from_millis(250);
/// `settle` fails once it has cut the backoffs short this many times, and a key has failed at least as often.
const MOST_HURRIES: u32 = 16;

/// Counts the retries during one wait, so that the wait can give up on hooks that keep failing.
struct Retries {
    hurries: u32,
    hurried_at: Instant,
    init_failures_before: Option<u32>,
}

impl Cluster {
    /// Waits until the operator has seen every write so far, and has nothing left to do until an object changes or a
    /// timer fires.
    ///
    /// The backoffs of failed keys are cut short. This does not wait for timers, for tasks, or for a replica that is
    /// frozen or cut off.
    ///
    /// Fails if a key or an init hook keeps failing, if the operator lacks an RBAC right, or if a key loops. Once the
    /// operator has settled, this runs every key once more, and fails if that
    /// [second pass](crate::ClusterBuilder::second_pass) writes anything.
    pub async fn settle(&self) -> Result {
        let mut audited = HashSet::new();
        self.come_to_rest(&mut audited).await?;
        if !self.rules.second_pass {
            return Ok(());
        }
        self.ask_all(Question::PassAgain).await;
        let statuses = self.come_to_rest(&mut audited).await?;
        match statuses.iter().try_for_each(|(_, status)| checks::second_pass(&status.findings)) {
            Ok(()) => Ok(()),
            Err(error) => Err(self.with_evidence(error).await),
        }
    }

    /// Like [`settle`](Self::settle), but in a [`Simulation`](crate::Simulation) this also lets the remaining faults
    /// strike and then ends them all, so that frozen replicas wake up and late writes land.
    ///
    /// A simulation does this by itself after the scenario. Call it before the scenario's last checks of a fake outside
    /// system, which the invariant cannot see.
    pub async fn end_faults(&self) -> Result {
        self.settle().await?;
        let Some(world) = self.world().filter(|world| !world.is_calm()) else { return Ok(()) };
        if world.strike_the_rest() {
            self.settle().await?;
        }
        world.become_calm().await;
        self.settle().await
    }

    /// Waits until every active replica is idle and has current caches. `audited` holds the numbers of the replicas
    /// that have already been told to count their runs.
    async fn come_to_rest(&self, audited: &mut HashSet<usize>) -> Result<Vec<(Replica, Status)>> {
        let mut retries = Retries { hurries: 0, hurried_at: Instant::now(), init_failures_before: None };
        self.wait("the operator settles", async || {
            self.check_some_replica_runs()?;
            let was_expecting = self.fleet.is_expecting();
            for replica in self.fleet.all().iter().filter(|replica| replica.is_active()) {
                if audited.insert(replica.number()) {
                    replica.ask(Question::Audit).await;
                }
            }
            let mut marks = self.marks();
            for member in self.members() {
                marks.extend(
                    member
                        .marks()
                        .into_iter()
                        .map(|mark| Mark { member: Some(member.name().into()), ..mark }),
                );
            }
            let statuses = self.ask_all(Question::Status(marks)).await;
            statuses.iter().try_for_each(|(_, status)| checks::no_loop(&status.findings))?;
            // A key that waits for a member is not hurried, and has not failed.
            if let Err(unrest) = self.check_members(&statuses).await? {
                retries = Retries { hurries: 0, hurried_at: Instant::now(), init_failures_before: None };
                return Ok(Err(unrest));
            } else if let Err(unrest) = self.check_idle(&statuses, &mut retries).await? {
                return Ok(Err(unrest));
            }
            let current = statuses.iter().filter(|(replica, status)| works(status) || !replica.is_lagging());
            let watches = current
                .flat_map(|(replica, status)| status.watches.iter().map(move |watch| (replica, watch)));
            let lag = self.check_current(watches.collect()).await?;
            let is_changing = was_expecting
                || self.fleet.is_expecting()
                || statuses.iter().any(|(replica, _)| !replica.is_active());
            Ok(lag.and(if is_changing {
                Err("a replica is starting or ending".into())
            } else {
                Ok(statuses)
            }))
        })
        .await
    }

    async fn ask_all(&self, question: Question) -> Vec<(Replica, Status)> {
        let mut statuses = Vec::new();
        for replica in self.fleet.all().into_iter().filter(Replica::is_active) {
            // A replica that is shutting down gives no answer. It gets the default status, which is not idle.
            let answer = tokio::time::timeout(crate::wait::PATIENCE, replica.ask(question.clone())).await;
            statuses.push((replica, answer.ok().flatten().unwrap_or_default()));
        }
        statuses
    }

    async fn check_idle(
        &self,
        statuses: &[(Replica, Status)],
        retries: &mut Retries,
    ) -> Result<Progress<()>> {
        let most =
            |count: fn(&Status) -> u32| statuses.iter().map(|(_, status)| count(status)).max().unwrap_or(0);
        let (init_failures, key_failures) =
            (most(|status| status.init_failures), most(|status| status.key_failures));
        // A failure says nothing about the operator while a simulated fault lasts, or while a cache recovers from one.
        let is_excused = |world: &&Arc<World>| {
            let mut watches =
                statuses.iter().filter(|(_, status)| works(status)).flat_map(|(_, status)| &status.watches);
            world.is_stormy() || watches.any(|watch| world.model.digest(&watch.path) != watch.contents)
        };
        if self.world().filter(|_| init_failures + key_failures > 0).filter(is_excused).is_some() {
            *retries = Retries { hurries: 0, hurried_at: Instant::now(), init_failures_before: None };
        }
        checks::init_recovers(
            init_failures.saturating_sub(*retries.init_failures_before.get_or_insert(init_failures)),
        )?;
        for (replica, status) in statuses {
            let lock_of = |replica: &Replica| {
                let operator = replica.description();
                (operator.namespace.clone(), operator.lock.as_ref().map(|lock| lock.name.clone()))
            };
            if !status.is_idle || replica.is_meant_to_end() {
                return Ok(Err(format!("{replica} is still at work")));
            } else if !statuses
                .iter()
                .any(|(other, status)| status.leads && lock_of(other) == lock_of(replica))
            {
                return Ok(Err(
                    "none of these replicas leads. If another process holds the lock, their logs name it"
                        .into(),
                ));
            } else if status.leads {
                let fellows = statuses.iter().filter(|(other, _)| lock_of(other) == lock_of(replica));
                if let Err(unrest) =
                    check_spread(status, fellows.filter_map(|(_, status)| status.shards.as_ref()).collect())
                {
                    return Ok(Err(unrest));
                }
            }
        }
        if statuses.is_empty() {
            return Ok(Err("every replica is frozen or cut off".into()));
        } else if key_failures == 0 {
            return Ok(Ok(()));
        } else if retries.hurries.min(key_failures) >= MOST_HURRIES {
            return Err(checks::keeps_failing(key_failures));
        } else if retries.hurried_at.elapsed() >= HURRY_EVERY {
            self.ask_all(Question::Hurry).await;
            (retries.hurries, retries.hurried_at) = (retries.hurries + 1, Instant::now());
        }
        Ok(Err("a key waits to be tried again".into()))
    }

    fn marks(&self) -> Vec<Mark> {
        self.world().map_or_else(|| self.writes.marks(), |world| world.marks())
    }

    async fn check_members(&self, statuses: &[(Replica, Status)]) -> Result<Progress<()>> {
        for (replica, status) in statuses
            .iter()
            .flat_map(|(replica, status)| status.members.iter().map(move |member| (replica, member)))
        {
            let member = match self.check_member(status).await {
                Ok(Some(member)) => member,
                Ok(None) => continue,
                Err(unrest) => return Ok(Err(unrest)),
            };
            if let Err(lag) =
                member.check_current(status.watches.iter().map(|watch| (replica, watch)).collect()).await?
            {
                return Ok(Err(format!("in the member {}, {lag}", member.name())));
            }
        }
        Ok(Ok(()))
    }

    async fn check_current(&self, watches: Vec<(&Replica, &WatchStatus)>) -> Result<Progress<()>> {
        let lag = |replica: &Replica, watch: &WatchStatus| {
            format!("{replica} has yet to see a change to {}", watch.title)
        };
        if let Some((replica, watch)) = watches.iter().find(|(_, watch)| watch.is_behind) {
            return Ok(Err(lag(replica, watch)));
        }
        if let Some(world) = self.world() {
            let behind = watches.iter().find(|(_, watch)| world.model.digest(&watch.path) != watch.contents);
            return Ok(
                behind.map_or_else(|| world.check_at_rest(), |(replica, watch)| Err(lag(replica, watch)))
            );
        }
        let lists = Vec::from_iter(watches.iter().map(|(_, watch)| self.list_metadata(&watch.path)));
        let lists: Vec<_> = futures::stream::iter(lists).buffered(8).try_collect().await?;
        for ((replica, watch), list) in watches.iter().zip(&lists) {
            let stamps = list.as_ref().map(|list| {
                list.iter().map(|meta| {
                    [&meta.uid, &meta.resource_version].map(|text| text.as_deref().unwrap_or_default())
                })
            });
            if stamps.map(inspection::digest) != watch.contents {
                return Ok(Err(lag(replica, watch)));
            }
        }
        self.check_collected(lists.into_iter().flatten().flatten().collect()).await
    }

    /// Lists the metadata of the objects at `path`. Returns `None` if the kind is not served.
    pub(super) async fn list_metadata(&self, path: &str) -> Result<Option<Vec<ObjectMeta>>> {
        #[derive(Deserialize)]
        struct Item {
            metadata: ObjectMeta,
        }
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<Item>>,
        }
        let request = http::Request::get(path).header(http::header::ACCEPT, METADATA_LIST).body(Vec::new());
        match self.client.request::<List>(request.cannot("make a request")?).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            list => {
                let List { items } = list.map_err(Error::from).cannot(format_args!("list {path}"))?;
                Ok(Some(items.into_iter().flatten().map(|item| item.metadata).collect()))
            }
        }
    }
}

/// Whether the replica runs hooks that need current caches.
fn works(status: &Status) -> bool {
    status.leads || status.shards.as_ref().is_some_and(|shards| !shards.held.is_empty())
}

/// Checks that the `members` hold every shard between them, and that the leader has no reason left to move one.
fn check_spread(leader: &Status, members: Vec<&HeldShards>) -> Progress<()> {
    let Some(&HeldShards { count, .. }) = leader.shards.as_ref() else { return Ok(()) };
    let held = Vec::from_iter(members.iter().flat_map(|member| member.held.iter().copied()));
    let wanted = HashSet::<u32>::from_iter(members.iter().map(|member| member.wanted));
    if members.iter().any(|member| member.count != count) || (wanted.len() == 1 && !wanted.contains(&count)) {
        Err("the number of shards is changing".into())
    } else if let Some(shard) = (0..count).find(|shard| !held.contains(shard)) {
        Err(format!("none of these replicas holds shard {shard}"))
    } else if held.len() > count as usize {
        Err("a shard is moving".into())
    } else {
        Ok(())
    }
}
