//! A controller's writes whose outcome is not known yet.
//!
//! A write is *in flight* from when a hook hands it to its task until its request ends. If the request ends with no
//! conclusive reply, the write is *unconfirmed*: it may have landed, and may still land until its timeout. Three rules
//! depend on this:
//!
//! - Before each hook, a key waits for its writes in flight, and reads live the objects of its unconfirmed writes.
//! - Before a key's last hook runs, the key's writes must be past their timeouts, and it reads their objects live.
//! - Before init runs or the lock is released, every write must be past its timeout, and the caches must show the
//!   write's result.

use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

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

struct WriteInFlight {
    number: u64,
    /// The key whose run began the write.
    key: Option<QueueKey>,
    /// For a write to a member cluster, the token that is cancelled when the visit that began it ends.
    end_of_visit: Option<CancellationToken>,
}

#[derive(Default)]
struct WriteAccounts {
    is_closed: bool,
    /// How many writes have begun.
    begun: u64,
    in_flight: Vec<WriteInFlight>,
    /// The latest deadline of any unconfirmed write.
    may_land_until: Option<Instant>,
    unconfirmed: Vec<WriteTarget>,
    /// For each key, the objects of its unconfirmed writes that the key has not read since.
    unread: HashMap<QueueKey, Vec<WriteTarget>>,
    /// For each key, the objects of its recent unconfirmed writes, each with the latest deadline.
    recent: ExpiringMap<QueueKey, Vec<(WriteTarget, Instant)>>,
}

impl WriteAccounts {
    fn in_flight_for(&self, key: &QueueKey) -> impl Iterator<Item = &WriteInFlight> {
        self.in_flight.iter().filter(move |write| write.key.as_ref() == Some(key))
    }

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
    /// Counts a write as in flight. Call this before the write's task is spawned, because the run may end before that
    /// task starts.
    pub(crate) fn begin(
        &self,
        key: Option<&QueueKey>,
        end_of_visit: Option<CancellationToken>,
        target: WriteTarget,
    ) -> PendingWrite {
        let mut number = 0;
        self.0.send_if_modified(|accounts| {
            accounts.begun += 1;
            number = accounts.begun;
            accounts.in_flight.extend((!accounts.is_closed).then(|| WriteInFlight {
                number,
                key: key.cloned(),
                end_of_visit,
            }));
            false
        });
        PendingWrite { accounts: self.0.clone(), number, key: key.cloned(), target, may_land_until: None }
    }

    pub(crate) fn close(&self) {
        self.0.send_modify(|accounts| accounts.is_closed = true);
    }

    pub(crate) fn has_writes_in_flight(&self) -> bool {
        !self.0.borrow().in_flight.is_empty()
    }

    pub(crate) fn has_writes_in_flight_for(&self, key: &QueueKey) -> bool {
        self.0.borrow().in_flight_for(key).next().is_some()
    }

    /// Whether a write of `key` is still in flight though the visit that began it has ended.
    pub(crate) fn has_writes_of_ended_visits_for(&self, key: &QueueKey) -> bool {
        let has_outlived =
            |write: &WriteInFlight| write.end_of_visit.as_ref().is_some_and(CancellationToken::is_cancelled);
        self.0.borrow().in_flight_for(key).any(has_outlived)
    }

    /// Waits for the writes of `key` that are in flight now.
    pub(crate) async fn until_ended(&self, key: &QueueKey) {
        let (mut accounts, begun) = (self.0.subscribe(), self.0.borrow().begun);
        _ = accounts.wait_for(|accounts| accounts.in_flight_for(key).all(|write| write.number > begun)).await;
    }

    /// Until when one of the unconfirmed writes so far could land.
    pub(crate) fn may_land_until(&self) -> Option<Instant> {
        self.0.borrow().may_land_until
    }

    /// The objects that `key` must read live before its hooks run. Report each read to [`mark_read`](Self::mark_read).
    pub(crate) fn unread_by(&self, key: &QueueKey) -> Vec<WriteTarget> {
        self.0.borrow().unread.get(key).cloned().unwrap_or_default()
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

/// A write in flight. If it is dropped between [`admit`](Self::admit) and [`conclude`](Self::conclude), it becomes
/// unconfirmed.
pub(crate) struct PendingWrite {
    accounts: watch::Sender<WriteAccounts>,
    number: u64,
    key: Option<QueueKey>,
    pub(crate) target: WriteTarget,
    may_land_until: Option<Instant>,
}

impl PendingWrite {
    /// Notes that the write is about to be sent, and cannot land after `deadline`. Returns false if the term takes no
    /// more writes.
    pub(crate) fn admit(&mut self, deadline: Instant) -> bool {
        self.may_land_until = (!self.accounts.borrow().is_closed).then_some(deadline);
        self.may_land_until.is_some()
    }

    pub(crate) fn conclude(mut self) {
        self.may_land_until = None;
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        let add =
            |targets: &mut Vec<_>, target| targets.extend((!targets.contains(&target)).then_some(target));
        let Self { accounts, number, key, target, may_land_until } = &*self;
        accounts.send_modify(|accounts| {
            accounts.in_flight.retain(|write| write.number != *number);
            let Some(deadline) = *may_land_until else { return };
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
    use std::pin::pin;

    use futures::FutureExt;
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
        let [answered, in_flight] = [answered, lost.clone()].map(|target| {
            let mut write = writes.begin(Some(&key), None, target);
            assert!(write.admit(deadline));
            write
        });
        answered.conclude();
        let unread = || [&key, &other].map(|key| writes.unread_by(key));
        drop(in_flight);
        assert_eq!(unread(), [vec![lost.clone()], vec![]]);
        writes.mark_read(&key, &lost);
        assert_eq!(unread(), [vec![], vec![]]);

        writes.confirm(env.now(), &lost);
        assert_eq!((writes.wait_out(&env).await, env.now()), (vec![lost.clone()], deadline));
        writes.confirm(env.now(), &lost);
        assert_eq!(writes.wait_out(&env).await, []);
        let mut unsent = writes.begin(None, None, lost);
        writes.close();
        assert!(!unsent.admit(deadline));
    }

    #[test]
    fn a_key_waits_only_for_its_own_earlier_writes() {
        let writes = PendingWrites::default();
        let [key, other] = [0, 1].map(|name| QueueKey { queue: QueueId(0), key: testing::key(name) });
        let begin = |key| {
            writes.begin(Some(key), None, WriteTarget::new(&KindInfo::of::<ConfigMap>(), &testing::key(2)))
        };
        let (earlier, _others) = (begin(&key), begin(&other));
        let mut ended = pin!(writes.until_ended(&key));
        assert_eq!(ended.as_mut().now_or_never(), None);
        let _later = begin(&key);
        drop(earlier);
        assert_eq!(ended.now_or_never(), Some(()));
        assert_eq!(writes.unread_by(&key), [], "a write that was never sent needs no read");
    }
}
