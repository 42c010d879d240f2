//! The faults that can be injected, and those that are in force.

use std::{
    collections::BTreeSet,
    fmt,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::requests::{Request, Requests};
use crate::{
    error::{Error, Result},
    wait::until,
};

/// What can be done to a request of the operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Holds the request until the fault is lifted, and drops it if the client gives up first. An
    /// open watch carries nothing meanwhile.
    Stall,
    /// Holds the request this long. It then reaches the server even if the client has gone.
    DelayRequest(Duration),
    /// Holds the reply this long. On a watch, each event comes this much later.
    DelayReply(Duration),
    /// Lets the request through, and holds its reply until the fault is lifted.
    StallReply,
    /// Lets the request through, and closes the connection instead of replying.
    LoseReply,
    /// Answers with this status code. The server never sees the request. A 429 asks for a pause of 2 s.
    Refuse(u16),
}

pub(super) struct Rule {
    requests: Requests,
    pub(super) fault: Fault,
    /// Which of those requests it strikes, counted from 0.
    turns: Range<usize>,
    seen: AtomicUsize,
    /// The sender of the first request that it struck.
    victim: watch::Sender<Option<usize>>,
    pub(super) lifted: CancellationToken,
}

/// A fault that is in force. Dropping this lifts it.
#[must_use = "the fault is lifted when this is dropped"]
pub struct ActiveFault(Arc<Rule>);

impl ActiveFault {
    /// Whether it has struck a request yet.
    pub fn has_struck(&self) -> bool {
        self.0.victim.borrow().is_some()
    }

    /// Waits until it has. It panics as [`eventually`](crate::eventually) does.
    pub async fn struck(&self) {
        until(&format!("{self:?} strikes"), async || self.has_struck()).await;
    }

    /// The number of the replica that it strikes first, however long that takes.
    pub(crate) async fn victim(&self) -> usize {
        let victim = self.0.victim.subscribe().wait_for(Option::is_some).await.map(|victim| *victim);
        victim.ok().flatten().unwrap_or_default()
    }
}

impl fmt::Debug for ActiveFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}", self.fault, self.requests)
    }
}

impl Drop for ActiveFault {
    fn drop(&mut self) {
        self.0.lifted.cancel();
    }
}

#[derive(Default)]
pub(crate) struct Faults {
    rules: Mutex<Vec<Weak<Rule>>>,
    /// Those that a test has injected since its last wait.
    unchecked: Mutex<Vec<Arc<Rule>>>,
}

impl Faults {
    pub(crate) const EVERY: Range<usize> = 0..usize::MAX;

    pub(crate) fn add(&self, requests: Requests, fault: Fault, turns: Range<usize>) -> ActiveFault {
        let (seen, victim, lifted) = Default::default();
        let rule = Arc::new(Rule { requests, fault, turns, seen, victim, lifted });
        let mut rules = self.rules.lock();
        rules.retain(|rule| rule.strong_count() > 0);
        rules.push(Arc::downgrade(&rule));
        ActiveFault(rule)
    }

    /// As [`add`](Self::add), for a fault that a test has aimed, perhaps wrongly.
    pub(crate) fn inject(&self, requests: Requests, fault: Fault, turns: Range<usize>) -> ActiveFault {
        let active = self.add(requests, fault, turns);
        self.unchecked.lock().push(active.0.clone());
        active
    }

    /// Fails for a new fault that can never strike, which would leave its test proving nothing. `reach` has
    /// the resources that the operator may use, unless it may use any.
    pub(crate) fn check_aims(&self, reach: impl Fn() -> Option<BTreeSet<String>>) -> Result {
        for rule in std::mem::take(&mut *self.unchecked.lock()) {
            if rule.victim.borrow().is_some() {
                continue;
            } else if rule.lifted.is_cancelled() {
                let remedy = "It lasts only while its `ActiveFault` is kept, as in `let _fault = ...`";
                return Err(Error(format!(
                    "the fault `{rule:?}` was lifted before it could strike. {remedy}"
                )));
            } else if let Some(reach) = reach().filter(|reach| !rule.requests.can_reach(reach)) {
                let reach = Vec::from_iter(reach).join(", ");
                return Err(Error(format!(
                    "the fault `{rule:?}` can never strike. The operator uses: {reach}"
                )));
            }
        }
        Ok(())
    }

    /// Whether nothing that the replica with that number sends gets through.
    pub(crate) fn cut_off(&self, replica: usize) -> bool {
        let is_cut = |rule: &Arc<Rule>| rule.fault == Fault::Stall && rule.turns == Self::EVERY;
        self.in_force().iter().filter(|rule| is_cut(rule)).any(|rule| rule.requests.are_all_of(replica))
    }

    /// The lasting ones, for a message.
    pub(crate) fn describe(&self) -> Vec<String> {
        let rules = self.in_force().into_iter().filter(|rule| rule.turns == Self::EVERY);
        rules.map(|rule| format!("{rule:?}")).collect()
    }

    /// The first rule that strikes `request` with a fault that `applies`.
    pub(super) fn strike(&self, request: &Request, applies: impl Fn(Fault) -> bool) -> Option<Arc<Rule>> {
        let rule = self.in_force().into_iter().find(|rule| {
            let is_aimed = applies(rule.fault) && rule.requests.include(request);
            is_aimed && rule.turns.contains(&rule.seen.fetch_add(1, Ordering::SeqCst))
        })?;
        rule.victim.send_modify(|victim| _ = victim.get_or_insert(request.sender));
        Some(rule)
    }

    fn in_force(&self) -> Vec<Arc<Rule>> {
        self.rules
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|rule| !rule.lifted.is_cancelled())
            .collect()
    }
}
