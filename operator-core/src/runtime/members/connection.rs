//! The work in one member cluster: its caches, the term through which the hooks at home reach it, and the term of the
//! controllers that run in each member.

use std::{
    convert::Infallible,
    sync::{Arc, Weak},
};

use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{MemberSetup, directory::ConnectionWork};
use crate::{
    cache::{Informer, Subscriber},
    client::{Connector, RateLimiter},
    cluster::Cluster,
    context::patience::PATIENCE_INTERVAL,
    controller::ControllerSpec,
    member::{Member, MemberCluster},
    queue::{KeyState, QueueKey},
    runtime::{
        supervisor::{Supervisor, Timeouts},
        term::{TermDriver, TermStart, flush_events},
    },
    term::{EndReason, Mandate, MemberSite, MemberStanding, Queues, Replica, Term, TermController, TermRole},
    types::{Cause, LONGEST_DELAY},
};

/// While a member is slow, only this many of its postponed keys are considered at a time.
const CONSIDERED_AT_ONCE: usize = 32;

pub(super) struct MemberConnection {
    pub(super) remote: Arc<Term>,
    /// The term of the controllers with `each_member`, if there are any.
    own: Option<Arc<Term>>,
    cluster: Arc<MemberCluster>,
    connector: watch::Sender<Arc<Connector>>,
    /// Whether the cluster has stopped answering, and has not answered since.
    was_unreachable: bool,
    given_up: CancellationToken,
}

impl MemberConnection {
    /// `specs` are the controllers of `home`.
    pub(super) fn open(
        supervisor: &Supervisor,
        setup: &MemberSetup,
        (home, specs): (&Arc<Term>, &[Arc<ControllerSpec>]),
        cluster: MemberCluster,
        connector: &Arc<Connector>,
        hooks_stopped: &CancellationToken,
    ) -> Result<(Self, ConnectionWork), String> {
        let (cluster, (connector, followed)) = (Arc::new(cluster), watch::channel(connector.clone()));
        let span = tracing::error_span!("member", cluster = &*cluster.name());
        let limiter = RateLimiter::new(home.env().now(), setup.rate_limit.0, setup.rate_limit.1);
        let (caches, mut following) = (home.caches(), Connector::following(followed).limited_by(limiter));
        following.overlay = home.api().overlay.as_ref().map(|overlay| overlay.of_member(cluster.name()));
        let (reached, informers) =
            Cluster::new(following, &caches.operator, setup.catalog.clone(), caches.namespaces.clone());
        let reflectors = span.in_scope(|| reached.start_reflectors(informers))?;
        let replica = Arc::new(
            home.replica().in_member(reached, MemberSite { cluster: cluster.clone(), home: home.clone() }),
        );
        let mandate =
            |role| replica.mandate(role, home.fence().child(home.fence().token()), home.shared_annotations());
        let remote = remote_term(&replica, specs, mandate(TermRole::Remote)?);

        let (given_up, in_each) = (
            CancellationToken::new(),
            Vec::from_iter(specs.iter().filter_map(|spec| spec.in_each_member.clone())),
        );
        let stop = home.closing().child_token();
        let supervisor = Supervisor {
            replica: replica.clone(),
            // No other replica would fare better with this member, so its init is never given up.
            timeouts: Timeouts { init_deadline: LONGEST_DELAY, ..supervisor.timeouts },
            health: supervisor.health.clone(),
            needs_a_leader: true,
            members: None,
            leaving: stop.clone(),
            shutdown: stop,
        };
        let driver = (!in_each.is_empty()).then(|| mandate(TermRole::Member)).transpose()?;
        let driver = driver.map(|mandate| TermDriver::new(&supervisor, &in_each, mandate));
        let own = driver.as_ref().map(|driver| driver.term().clone());
        let connection = Self {
            remote: remote.clone(),
            own,
            cluster: cluster.clone(),
            connector,
            was_unreachable: false,
            given_up: given_up.clone(),
        };
        let (hooks_stopped, remote) = (hooks_stopped.clone(), RetiredOnDrop(remote));
        let work = async move {
            let for_home = async {
                given_up.run_until_cancelled(hooks_stopped.run_until_cancelled(serve_home(&remote.0))).await;
                supervisor.shutdown.cancel();
                drain(&remote.0).await;
            };
            let ((), has_stopped) = tokio::join!(for_home, run_controllers(&supervisor, driver));
            drop(reflectors);
            (cluster.uid.clone(), has_stopped)
        };
        Ok((connection, work.instrument(span).boxed()))
    }

    pub(super) fn close(&self) {
        self.given_up.cancel();
    }

    pub(super) fn is_closing(&self) -> bool {
        self.given_up.is_cancelled()
    }

    /// Takes the members that lead to this cluster, with their standings, and the connectors of those that work.
    /// Returns whether anything has changed.
    pub(super) fn follow(
        &mut self,
        aliases: Vec<Member>,
        working: &[&Arc<Connector>],
        standings: &[&MemberStanding],
    ) -> bool {
        let is_renamed = std::mem::replace(&mut *self.cluster.aliases.lock(), aliases.clone()) != aliases;
        let is_redirected = self.connector.send_if_modified(|current| {
            let next =
                working.first().filter(|_| !working.iter().any(|connector| Arc::ptr_eq(connector, current)));
            next.map(|next| *current = Arc::clone(next)).is_some()
        });
        let is_up = standings.contains(&&MemberStanding::Reached);
        let outage = standings.iter().find_map(|standing| standing.problem()).filter(|_| !is_up).cloned();
        // A watch may hang for minutes on a connection that died in the outage. Refused credentials break no
        // connection.
        if is_up && std::mem::take(&mut self.was_unreachable) {
            self.remote.caches().held_informers().iter().for_each(|informer| drop(informer.relist()));
        }
        self.was_unreachable |=
            !is_up && standings.iter().any(|standing| matches!(standing, MemberStanding::Unreachable(_)));
        let has_turned = self
            .cluster
            .outage
            .send_if_modified(|current| std::mem::replace(current, outage.clone()) != outage);
        let has_changed = is_renamed || is_redirected || has_turned;
        if let Some(term) = self.own.as_ref().filter(|_| has_changed) {
            term.queues().schedule(|scheduler| {
                scheduler.member_changed(term.env().now(), &self.cluster.uid, false);
                scheduler.hurry(term.env().now());
            });
        }
        has_changed
    }
}

/// A context that a user has kept also keeps its term, so dropping the term would not free it.
struct RetiredOnDrop(Arc<Term>);

impl Drop for RetiredOnDrop {
    fn drop(&mut self) {
        self.0.fence().close();
        self.0.retire();
    }
}

/// The term has the same controllers as the term at home, in the same order, each with its fields for members.
fn remote_term(replica: &Arc<Replica>, specs: &[Arc<ControllerSpec>], mandate: Mandate) -> Arc<Term> {
    let controllers = specs.iter().map(|spec| TermController {
        manager: spec.manager(&replica.cluster.caches.operator),
        meters: spec.meters.clone(),
        stores: spec.remote.stores.clone(),
        every_replica: spec.every_replica,
        uses_members: false,
        pending_writes: Default::default(),
        state: Mutex::default(),
        task_failures: Mutex::default(),
    });
    let term = Term::new(replica, controllers.collect(), Queues::default(), mandate);
    term.caches().subscribe(Arc::downgrade(&term) as Weak<dyn Subscriber>);
    term
}

/// Keeps the caches of the hooks at home filled, sends their Events, and wakes their postponed keys.
async fn serve_home(remote: &Term) -> Infallible {
    let _holds = Vec::from_iter(remote.informers().iter().map(Informer::hold));
    tokio::select! {
        biased;
        never = wake_postponed(remote) => never,
        never = remote.recorder().publish(remote.api(), remote.fence()) => never,
    }
}

/// Wakes the postponed keys one at a time as the member's turns come free. Wakes all of them when the stall is over,
/// and also when the member turns out to be slow, so that they report that.
async fn wake_postponed(remote: &Term) -> Infallible {
    let Some((cluster, table)) = remote.member_cluster().zip(remote.home().members()) else {
        return std::future::pending().await;
    };
    let (all, mut was_slow) = ((usize::MAX, usize::MAX), false);
    loop {
        if cluster.postponed.len() == 0 {
            cluster.postponed.until_any().await;
            was_slow = cluster.responsiveness.is_slow(remote.env().now());
        }
        tokio::time::sleep(PATIENCE_INTERVAL).await;
        // The end of an outage wakes every key that has asked for the member.
        if cluster.outage().is_some() {
            cluster.postponed.remove(all, |_| true);
        }
        let (now, cause) = (remote.env().now(), Cause::Member(cluster.name()));
        let (is_stalled, is_slow) =
            (cluster.responsiveness.is_stalled(now), cluster.responsiveness.is_slow(now));
        let wake = |key: &QueueKey| {
            remote.queues().schedule(|scheduler| scheduler.wake(now, key.clone(), cause.clone()))
        };
        if !std::mem::replace(&mut was_slow, is_slow) && is_slow {
            cluster.postponed.remove(all, |key| (wake(key), false).1);
        }
        let can_go_on = |key: &QueueKey| {
            remote
                .controllers()
                .iter()
                .all(|controller| !controller.pending_writes.has_writes_in_flight_for(key))
                && remote.queues().schedule(|scheduler| {
                    scheduler.queue(key.queue).is_none_or(|queue| {
                        !matches!(queue.keys.state_of(&key.key).0, KeyState::Running)
                            && (!is_stalled
                                || table.turns.is_free(cluster.number, key.queue, queue.keys.concurrency()))
                    })
                })
        };
        let limits = if is_stalled { (1, CONSIDERED_AT_ONCE) } else { all };
        cluster.postponed.remove(limits, |key| can_go_on(key).then(|| wake(key)).is_some());
    }
}

/// Takes no more writes from home, and waits until those that were sent cannot land any more.
async fn drain(remote: &Term) {
    remote.end(EndReason::Shutdown);
    remote.controllers().iter().for_each(|controller| controller.pending_writes.close());
    tokio::select! {
        biased;
        () = flush_events(remote) => {}
        never = remote.recorder().publish(remote.api(), remote.fence()) => match never {},
    }
    join_all(remote.controllers().iter().map(|controller| controller.pending_writes.wait_out(remote.env())))
        .await;
}

/// Returns whether the hooks have stopped.
async fn run_controllers(supervisor: &Supervisor, driver: Option<Arc<TermDriver>>) -> bool {
    let Some(driver) = driver else { return true };
    let ended = driver.run_in_one_cluster(supervisor, TermStart::default(), &CancellationToken::new()).await;
    driver.term().fence().close();
    if let EndReason::Fatal(problem) = ended.reason {
        let name = driver.term().member_name().unwrap_or_default();
        driver.term().home().end(EndReason::Fatal(format!("in the cluster {name}: {problem}")));
    }
    ended.has_stopped
}
