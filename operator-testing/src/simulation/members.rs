//! The member clusters of one case. Each is a [`World`] with a model and faults of its own, and with no replicas.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    case::{Case, FaultKind},
    world::World,
};
use crate::{Requests, sweep::observer::Transition};

/// How often a message looks whether a cluster that hangs goes on.
const GLANCE: Duration = Duration::from_millis(100);

/// The newest version of each cluster after each request, in the order of the requests. The operator's own cluster has
/// the number 0.
pub(super) type VersionLog = Arc<parking_lot::Mutex<Vec<(usize, u64)>>>;

impl World {
    pub(crate) fn add_member(&self, name: &str) -> Arc<Self> {
        let number = self.members.lock().len() + 1;
        let case = Case { seed: self.case.random(("member", number)).u64(..), ..Case::default() };
        let member = self.of_member(&self.model.another(number), &case, number);
        self.note_version();
        self.members.lock().push((name.into(), member.clone()));
        member.note_version();
        member
    }

    pub(super) fn member_at(&self, host: &str) -> Option<Arc<Self>> {
        self.members.lock().iter().find(|(name, _)| name == host).map(|(_, member)| member.clone())
    }

    pub(super) fn note_version(&self) {
        let (log, newest) = (&mut *self.versions.1.lock(), (self.versions.0, self.model.store().version()));
        log.extend((log.last() != Some(&newest)).then_some(newest));
    }

    pub(crate) fn set_frozen(&self, is_frozen: bool) {
        self.storm.lock().is_frozen_by_the_test = is_frozen;
    }

    /// Whether the storm makes this cluster answer nothing, or with `is_event` makes its watches stall.
    pub(super) fn hangs(&self, is_event: bool) -> bool {
        let storm = self.storm.lock();
        storm.hang_ends.max(storm.lag_ends.filter(|_| is_event)) > Some(Instant::now())
            && !self.calm.is_cancelled()
    }

    pub(super) async fn outlast_hang(&self, is_event: bool) {
        while self.hangs(is_event) || self.storm.lock().is_frozen_by_the_test {
            sleep(GLANCE).await;
        }
    }

    /// Aims half of the faults that can happen to a cluster at one of the members. Returns the line for the story if it
    /// has done so.
    pub(super) fn strike_a_member(
        &self,
        kind: FaultKind,
        time: Duration,
        random: &mut fastrand::Rng,
    ) -> Option<String> {
        let members = self.members.lock().clone();
        let (name, member) = random.choice(members).filter(|_| random.bool())?;
        let (until, seconds) = (Some(Instant::now() + time), time.as_secs_f64());
        Some(match kind {
            FaultKind::Freeze | FaultKind::Partition => {
                member.storm.lock().hang_ends = until;
                format!("the member {name} hangs for {seconds:.1} s,")
            }
            FaultKind::Lag => {
                member.storm.lock().lag_ends = until;
                format!("the watches of the member {name} stall for {seconds:.1} s,")
            }
            FaultKind::Expiry => {
                member.model.compact(false);
                member.traffic.expire_watches(&Requests::watches());
                format!("every watch of the member {name} expires")
            }
            FaultKind::Outage => {
                member.storm.lock().outage_ends = until;
                member.model.compact(true);
                format!("the member {name} restarts and is down for {seconds:.1} s,")
            }
            _ => return None,
        })
    }

    /// Every change in this cluster after `version`, and every change in its members, in the order in which they
    /// happened. A member's change has the version that this cluster had at the time.
    pub(super) fn transitions_after(&self, version: u64) -> Vec<Transition> {
        let members = self.members.lock().clone();
        let worlds = Vec::from_iter(
            [(None, self)].into_iter().chain(members.iter().map(|(name, world)| (Some(name), &**world))),
        );
        let (mut told, mut transitions) = (vec![0; worlds.len()], Vec::new());
        told[0] = version;
        let ends = (0..worlds.len()).map(|number| (number, u64::MAX));
        for (number, newest) in self.versions.1.lock().iter().copied().chain(ends) {
            let (name, store) = (worlds[number].0, worlds[number].1.model.store());
            for change in
                store.changes_after(told[number]).iter().take_while(|change| change.version <= newest)
            {
                told[number] = change.version;
                let address =
                    name.into_iter().fold(change.address.clone(), |address, name| address.in_member(name));
                transitions.push(Transition {
                    version: told[0],
                    address,
                    new: change.new.clone(),
                    author: change.author,
                });
            }
        }
        transitions
    }
}
