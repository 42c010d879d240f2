//! A controller's writes whose outcome is not known yet.
//!
//! A write is *in flight* until its request ends. If the request ends with no conclusive reply, the write is
//! *unconfirmed*: it may have landed, and may still land until its timeout. Three rules depend on this:
//!
//! - Before a key runs again, it reads live each object that its earlier runs may have written.
//! - Before a key's last hook runs, the key's writes must be past their timeouts, and it reads their objects live.
//! - Before init runs or the lock is released, every write must be past its timeout, and the caches must show the
//!   write's result.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::{
    env::Env,
    fence::LONG_WRITE,
    queue::{QueueKey, WriteTarget},
    types::{ExpiringMap, HashMap},
};

/// Beyond this many unconfirmed objects, their whole kinds are listed again instead.
const MAX_UNCONFIRMED: usize = 64;

/// By this long after its deadline, the watches have delivered a write that landed.
const DELIVERED_AFTER: Duration = Duration::from_mins(1);

#[derive(Default)]
struct WriteAccounts {
    is_closed: bool,
    /// Each write, with the key whose run sent it.
    in_flight: Vec<(Option<QueueKey>, WriteTarget)>,
    /// The latest deadline of any unconfirmed write.
    may_land_until: Option<Instant>,
    unconfirmed: Vec<WriteTarget>,
    /// For each key, the objects of its unconfirmed writes that the key has not read since.
    unread: HashMap<QueueKey, Vec<WriteTarget>>,
    /// For each key, the objects of its recent unconfirmed writes, each with the latest deadline.
    recent: ExpiringMap<QueueKey, Vec<(WriteTarget, Instant)>>,
}

impl WriteAccounts {
    fn edit_recent(
        &mut self,
        key: &QueueKey,
        now: Instant,
        edit: impl FnOnce(&mut Vec<(WriteTarget, Instant)>),
    ) {
        let mut writes = self.recent.get(now, key).cloned().unwrap_or_default();
        writes.retain(|(_, deadline)| now < *deadline + DELIVERED_AFTER);
        edit(&mut writes);
        match writes.iter().map(|(_, deadline)| *deadline).max() {
            Some(last) => self.recent.insert(now, key.clone(), writes, last + DELIVERED_AFTER),
            None => _ = self.recent.remove(key),
        }
    }
}

#[derive(Default)]
pub(crate) struct PendingWrites(watch::Sender<WriteAccounts>);

impl PendingWrites {
    /// Registers a write that cannot land after `deadline`. Returns `None` if the term takes no more writes.
    pub(crate) fn begin(
        &self,
        key: Option<&QueueKey>,
        target: &WriteTarget,
        deadline: Instant,
    ) -> Option<PendingWrite<'_>> {
        let write = (key.cloned(), target.clone());
        let is_open = self.0.send_if_modified(|accounts| {
            accounts.in_flight.extend((!accounts.is_closed).then(|| write.clone()));
            !accounts.is_closed
        });
        is_open.then(|| PendingWrite { writes: self, write, may_land_until: Some(deadline) })
    }

    pub(crate) fn close(&self) {
        self.0.send_modify(|accounts| accounts.is_closed = true);
    }

    pub(crate) fn has_writes_in_flight(&self) -> bool {
        !self.0.borrow().in_flight.is_empty()
    }

    pub(crate) fn has_writes_in_flight_for(&self, key: &QueueKey) -> bool {
        self.0.borrow().in_flight.iter().any(|(of, _)| of.as_ref() == Some(key))
    }

    /// Until when one of the unconfirmed writes so far could land.
    pub(crate) fn may_land_until(&self) -> Option<Instant> {
        self.0.borrow().may_land_until
    }

    /// The objects that `key` must read live before its hooks run. Report each read to [`mark_read`](Self::mark_read).
    pub(crate) fn unread_by(&self, key: &QueueKey) -> Vec<WriteTarget> {
        let accounts = self.0.borrow();
        let in_flight =
            accounts.in_flight.iter().filter(|(of, _)| of.as_ref() == Some(key)).map(|(_, target)| target);
        accounts.unread.get(key).into_iter().flatten().chain(in_flight).cloned().collect()
    }

    pub(crate) fn mark_read(&self, key: &QueueKey, target: &WriteTarget) {
        self.0.send_modify(|WriteAccounts { unread, .. }| {
            let rest =
                Vec::from_iter(unread.remove(key).into_iter().flatten().filter(|other| other != target));
            unread.extend((!rest.is_empty()).then(|| (key.clone(), rest)));
        });
    }

    /// The objects of the unconfirmed writes of `key` that the caches may not show yet, each with the time after which
    /// no such write can land.
    pub(crate) fn recent_of(&self, key: &QueueKey, now: Instant) -> Vec<(WriteTarget, Instant)> {
        let mut found = Vec::new();
        self.0.send_if_modified(|accounts| {
            accounts.edit_recent(key, now, |writes| found.clone_from(writes));
            false
        });
        found
    }

    /// Call this once `key` has read `target` live, after the deadline that [`recent_of`](Self::recent_of) gave.
    pub(crate) fn forget_recent(&self, key: &QueueKey, target: &WriteTarget, now: Instant) {
        self.0.send_if_modified(|accounts| {
            accounts.edit_recent(key, now, |writes| writes.retain(|write| write.0 != *target));
            false
        });
    }

    /// Waits until none of the writes so far can land any more. Returns the unconfirmed writes, whose results the
    /// caches may lack.
    pub(crate) async fn wait_out(&self, env: &Env) -> Vec<WriteTarget> {
        let mut accounts = self.0.subscribe();
        let idle = accounts.wait_for(|accounts| accounts.in_flight.is_empty()).await;
        let (deadline, unconfirmed) =
            idle.map(|idle| (idle.may_land_until, idle.unconfirmed.clone())).unwrap_or_default();
        if let Some(deadline) = deadline.filter(|deadline| *deadline > env.now()) {
            tracing::info!("waiting until a write of unknown outcome can no longer land");
            tokio::time::sleep_until(deadline.into()).await;
        }
        unconfirmed
    }

    /// Marks the writes to `target` as confirmed, because the caches now show the object. Does nothing while any
    /// unconfirmed write could still land.
    pub(crate) fn confirm(&self, now: Instant, target: &WriteTarget) {
        self.0.send_modify(|accounts| {
            if accounts.may_land_until <= Some(now) {
                accounts.unconfirmed.retain(|other| other != target);
            }
        });
    }
}

/// A write in flight. If it is dropped without [`conclude`](Self::conclude), it becomes unconfirmed.
pub(crate) struct PendingWrite<'a> {
    writes: &'a PendingWrites,
    write: (Option<QueueKey>, WriteTarget),
    may_land_until: Option<Instant>,
}

impl PendingWrite<'_> {
    pub(crate) fn conclude(mut self) {
        self.may_land_until = None;
    }
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        let add =
            |targets: &mut Vec<_>, target| targets.extend((!targets.contains(&target)).then_some(target));
        self.writes.0.send_modify(|accounts| {
            if let Some(position) = accounts.in_flight.iter().position(|write| *write == self.write) {
                accounts.in_flight.swap_remove(position);
            }
            let (Some(deadline), (key, target)) = (self.may_land_until, &self.write) else { return };
            accounts.may_land_until = Some(deadline).max(accounts.may_land_until);
            if let Some(key) = key {
                add(accounts.unread.entry(key.clone()).or_default(), target.clone());
                // No write has a longer timeout, so this time has certainly passed.
                let began = deadline - LONG_WRITE;
                accounts.edit_recent(key, began, |writes| {
                    let earlier = writes.extract_if(.., |write| write.0 == *target).next();
                    writes.push((target.clone(), earlier.map_or(deadline, |write| write.1.max(deadline))));
                });
            }
            let key = target.key.clone().filter(|_| accounts.unconfirmed.len() < MAX_UNCONFIRMED);
            add(&mut accounts.unconfirmed, WriteTarget { kind: target.kind.clone(), key });
        });
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;
    use crate::{queue::QueueId, testing, types::kind::KindInfo};

    #[tokio::test(start_paused = true)]
    async fn a_write_with_no_reply_is_read_once_by_its_key_and_waited_out_before_it_is_confirmed() {
        let (writes, env) = (PendingWrites::default(), Env::system());
        let [key, other] = [0, 1].map(|name| QueueKey { queue: QueueId(0), key: testing::key(name) });
        let [answered, lost] =
            [2, 3].map(|name| WriteTarget::new(&KindInfo::of::<ConfigMap>(), &testing::key(name)));
        let deadline = env.now() + Duration::from_secs(5);
        writes.begin(Some(&key), &answered, deadline).unwrap().conclude();
        let in_flight = writes.begin(Some(&key), &lost, deadline).unwrap();
        let unread = || [&key, &other].map(|key| writes.unread_by(key));
        assert_eq!(unread(), [vec![lost.clone()], vec![]]);
        drop(in_flight);
        assert_eq!(unread(), [vec![lost.clone()], vec![]]);
        writes.mark_read(&key, &lost);
        assert_eq!(unread(), [vec![], vec![]]);

        writes.confirm(env.now(), &lost);
        assert_eq!((writes.wait_out(&env).await, env.now()), (vec![lost.clone()], deadline));
        writes.confirm(env.now(), &lost);
        assert_eq!(writes.wait_out(&env).await, []);
        writes.close();
        assert!(writes.begin(None, &lost, deadline).is_none());
    }
}
