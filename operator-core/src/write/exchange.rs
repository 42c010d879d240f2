//! The fence check and the pending-write accounting for every write request, whether a handle or a user's own
//! `kube::Api` sends it.

use std::time::{Duration, Instant};

use crate::{
    client::Failure,
    context::LiveCx,
    queue::{OwnWrite, WriteEffect},
    term::PendingWrite,
    types::Digest,
};

/// For this long after a slow write, the next ones to its object get the long timeout.
const SLOW_FOR: Duration = Duration::from_hours(1);
/// A write that is answered this soon shows that its object is no longer slow.
const QUICK: Duration = Duration::from_secs(1);

/// One write request in flight. If it is dropped before [`end`](Self::end) is called, the write's outcome counts as
/// unknown.
pub(super) struct Exchange<'a> {
    cx: &'a LiveCx,
    write: OwnWrite,
    pending: PendingWrite,
    began: Instant,
    is_slow: bool,
    /// The request's timeout, for both the client and the API server.
    pub(super) timeout: Duration,
}

impl<'a> Exchange<'a> {
    /// Fails if the term allows no more writes. Call it after the rate limiter, and just before sending.
    pub(super) async fn begin(cx: &'a LiveCx, mut pending: PendingWrite) -> Result<Self, Failure> {
        let (term, target) = (cx.term(), pending.target.clone());
        let is_slow = term.memory().slow_objects.get(cx.env().now(), &Digest::of(&target)).is_some();
        let timeout =
            if is_slow { term.fence().long_write_timeout().await } else { term.fence().write_timeout() };
        let began = cx.env().now();
        let passed = timeout.filter(|timeout| pending.admit(began + *timeout));
        if passed.is_some() { &cx.meters().sent_writes } else { &cx.meters().fenced_writes }.inc();
        let timeout = passed.ok_or_else(Failure::term_is_over)?;
        let write = OwnWrite { target, member: term.remote_cluster().map(|cluster| cluster.name()) };
        cx.with_run(|run| run.begin_write(write.clone()));
        Ok(Self { cx, write, pending, began, is_slow, timeout })
    }

    pub(super) fn end(self, effect: WriteEffect) {
        let Self { cx, write, pending, began, is_slow, timeout } = self;
        let target = &write.target;
        let (now, is_unknown) = (cx.env().now(), matches!(effect, WriteEffect::Unknown));
        // The server gives up a moment before the client does.
        let has_timed_out = is_unknown && now - began >= timeout.mul_f64(0.9);
        if has_timed_out || (is_slow && now - began > QUICK) {
            cx.term().memory().slow_objects.insert(now, Digest::of(target), (), now + SLOW_FOR);
        } else if is_slow {
            cx.term().memory().slow_objects.remove(&Digest::of(target));
        }
        cx.schedule(|scheduler, run| scheduler.end_write(run, &write, effect));
        if !is_unknown {
            pending.conclude();
        }
    }
}
