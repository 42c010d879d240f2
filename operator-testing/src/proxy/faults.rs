//! The faults that can be injected, and the set of faults that are currently active.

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

/// A fault that the proxy can apply to a request of the operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Holds the request until the fault ends, and drops the request if the client gives up first. An open watch
    /// delivers no events meanwhile.
    Stall,
    /// Holds the request for this long. The request then reaches the API server, even if the client has given up.
    DelayRequest(Duration),
    /// Holds the reply this long. On a watch, each event comes this much later.
    DelayReply(Duration),
    /// Lets the request through, and holds the reply until the fault ends. An open watch delivers no events meanwhile.
    StallReply,
    /// Lets the request through, and closes the connection instead of replying.
    LoseReply,
    /// Answers with this HTTP status code. The API server never sees the request. A 429 has a `Retry-After` of 2 s.
    Refuse(u16),
}

pub(super) struct Rule {
    requests: Requests,
    pub(super) fault: Fault,
    /// Which of the matching requests get the fault, counted from 0.
    turns: Range<usize>,
    seen: AtomicUsize,
    /// The number of the replica that sent the first request that got the fault.
    victim: watch::Sender<Option<usize>>,
    pub(super) lifted: CancellationToken,
}

/// A guard for an injected fault. The fault is active until the guard is dropped.
#[must_use = "the fault is lifted when this is dropped"]
pub struct ActiveFault(Arc<Rule>);

impl ActiveFault {
    /// Whether the fault has affected a request yet.
    pub fn has_struck(&self) -> bool {
        self.0.victim.borrow().is_some()
    }

    /// Waits until the fault has affected a request. Panics after two minutes, as [`eventually`](crate::eventually)
    /// does.
    pub async fn struck(&self) {
        until(&format!("{self:?} strikes"), async || self.has_struck()).await;
    }

    /// Waits, with no timeout, until the fault affects a request. Returns the number of the replica that sent the
    /// request.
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
    /// The faults that the test has injected since its last wait, and that `check_aims` has yet to check.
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

    /// Like [`add`](Self::add), for a fault that a test injects. The next wait checks that the fault can take effect.
    pub(crate) fn inject(&self, requests: Requests, fault: Fault, turns: Range<usize>) -> ActiveFault {
        let active = self.add(requests, fault, turns);
        self.unchecked.lock().push(active.0.clone());
        active
    }

    /// Fails if a newly injected fault can never take effect, which would leave the test proving nothing. `reach`
    /// returns the resources that the operator may use, or `None` if it may use any resource.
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

    /// Whether an active fault stalls every request of the replica with this number.
    pub(crate) fn cut_off(&self, replica: usize) -> bool {
        let is_cut = |rule: &Arc<Rule>| rule.fault == Fault::Stall && rule.turns == Self::EVERY;
        self.in_force().iter().filter(|rule| is_cut(rule)).any(|rule| rule.requests.are_all_of(replica))
    }

    /// Describes the active faults for an error message, except the faults that apply to a single request.
    pub(crate) fn describe(&self) -> Vec<String> {
        let rules = self.in_force().into_iter().filter(|rule| rule.turns == Self::EVERY);
        rules.map(|rule| format!("{rule:?}")).collect()
    }

    /// Finds the first active rule that matches `request` and whose fault `applies` accepts, and records that the rule
    /// has taken effect.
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
