//! The proxy between a replica and the API server, which records requests and injects faults.
//!
//! All the replicas of one test share one [`Traffic`]. Each replica has its own [`relay`], which on a real cluster it
//! reaches through a [`gateway`].

pub(crate) mod faults;
pub(crate) mod gateway;
pub(crate) mod relay;
pub(crate) mod requests;
pub(crate) mod service;

use std::{collections::BTreeSet, sync::OnceLock, time::Instant};

use operator_core::inspection::Description;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::{
    faults::Faults,
    requests::{Request, Requests},
};

#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) faults: Faults,
    log: Mutex<Vec<Request>>,
    /// The open watches. Each has its index in `log`, and a token that expires the watch when it is cancelled.
    watches: Mutex<Vec<(usize, CancellationToken)>>,
    /// The API server's message for each request that it refused for lack of an RBAC right.
    pub(crate) denials: Mutex<Vec<String>>,
    /// The tokens that are answered with a 401. The API server itself would take a revoked token for 10 s more.
    pub(crate) revoked: Mutex<Vec<String>>,
    /// Refusals of requests that were sent before this time are not added to `denials`. An API server that has just
    /// started refuses everything until it has loaded the roles.
    pub(crate) trusted_from: Mutex<Option<Instant>>,
    /// If this is set, the first replica's writes wait until the token is cancelled, before any fault is applied to
    /// them.
    pub(crate) starting_gun: OnceLock<CancellationToken>,
}

impl Traffic {
    pub(crate) fn requests(&self, requests: &Requests) -> Vec<Request> {
        self.log.lock().iter().filter(|request| requests.include(request)).cloned().collect()
    }

    pub(crate) fn count(&self, requests: &Requests) -> usize {
        self.log.lock().iter().filter(|request| requests.include(request)).count()
    }

    pub(crate) fn open_watches(&self, requests: &Requests) -> usize {
        let (log, watches) = (self.log.lock(), self.watches.lock());
        let open =
            watches.iter().filter(|(_, expiry)| !expiry.is_cancelled()).filter_map(|(at, _)| log.get(*at));
        open.filter(|watch| watch.is_success() && requests.include(watch)).count()
    }

    pub(crate) fn expire_watches(&self, requests: &Requests) {
        let (log, watches) = (self.log.lock(), self.watches.lock());
        let aimed =
            watches.iter().filter(|(at, _)| log.get(*at).is_some_and(|watch| requests.include(watch)));
        aimed.for_each(|(_, expiry)| expiry.cancel());
    }

    /// Appends `request` to the log, and returns its index.
    fn record(&self, request: &Request) -> usize {
        let mut log = self.log.lock();
        log.push(request.clone());
        log.len() - 1
    }

    /// The watch counts as open until the guard is dropped.
    fn open_watch(&self, position: usize) -> (CancellationToken, DropGuard) {
        let (mut watches, expiry) = (self.watches.lock(), CancellationToken::new());
        watches.retain(|(_, expiry)| !expiry.is_cancelled());
        watches.push((position, expiry.clone()));
        (expiry.clone(), expiry.drop_guard())
    }
}

/// Returns the resources that the roles of `operators` name, or `None` if a role has a wildcard or none names a
/// resource.
pub(crate) fn reach_of<'a>(operators: impl IntoIterator<Item = &'a Description>) -> Option<BTreeSet<String>> {
    let rules = operators.into_iter().flat_map(|operator| &operator.roles).flat_map(|role| &role.rules);
    let resources = BTreeSet::from_iter(rules.flat_map(|rule| rule.resources.iter().flatten().cloned()));
    Some(resources).filter(|resources| !resources.is_empty() && !resources.contains("*"))
}
