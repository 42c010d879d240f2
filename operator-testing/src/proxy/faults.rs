//! The faults that a proxy can inject, and those that are in force.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::requests::{Request, Requests};
use crate::wait::until;

/// What a [`Proxy`](crate::Proxy) does to a request.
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
    most: usize,
    hits: AtomicUsize,
    pub(super) lifted: CancellationToken,
}

/// A fault that is in force. Dropping this lifts it.
#[must_use = "the fault is lifted when this is dropped"]
pub struct ActiveFault(Arc<Rule>);

impl ActiveFault {
    /// Waits until the fault has struck. It panics as [`eventually`](crate::eventually) does.
    pub async fn struck(&self) {
        until(&format!("{:?} strikes {:?}", self.0.fault, self.0.requests), async || {
            self.0.hits.load(Ordering::SeqCst) > 0
        })
        .await;
    }
}

impl Drop for ActiveFault {
    fn drop(&mut self) {
        self.0.lifted.cancel();
    }
}

#[derive(Default)]
pub(super) struct Faults(Mutex<Vec<Weak<Rule>>>);

impl Faults {
    pub(super) fn add(&self, requests: Requests, fault: Fault, most: usize) -> ActiveFault {
        let rule = Arc::new(Rule {
            requests,
            fault,
            most,
            hits: AtomicUsize::new(0),
            lifted: CancellationToken::new(),
        });
        let mut rules = self.0.lock();
        rules.retain(|rule| rule.strong_count() > 0);
        rules.push(Arc::downgrade(&rule));
        ActiveFault(rule)
    }

    /// The first rule that strikes `request` with a fault that `applies`.
    pub(super) fn strike(&self, request: &Request, applies: impl Fn(Fault) -> bool) -> Option<Arc<Rule>> {
        self.0.lock().iter().filter_map(Weak::upgrade).find(|rule| {
            let is_aimed =
                !rule.lifted.is_cancelled() && applies(rule.fault) && rule.requests.include(request);
            is_aimed && rule.hits.fetch_add(1, Ordering::SeqCst) < rule.most
        })
    }
}
