//! The terms that are running, for code that belongs to no term or must reach all of them.
//!
//! A replica can have one term for the leader's controllers, one for the work on every replica, and one for each shard.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;

use super::{EndReason, Term, TermRole, queues::QueueAddress};
use crate::{
    queue::{Gate, RunId, Waiters},
    types::{Cause, ObjectKey},
};

#[derive(Default)]
pub(crate) struct ActiveTerms {
    terms: Mutex<Vec<Weak<Term>>>,
    /// Every queue of the operator, whether or not a term is running it.
    pub(crate) addresses: Mutex<Vec<QueueAddress>>,
    is_stepping: AtomicBool,
}

impl ActiveTerms {
    pub(super) fn add(&self, term: &Arc<Term>) {
        self.terms.lock().push(Arc::downgrade(term));
        if self.is_stepping.load(Ordering::Relaxed) {
            term.queues.schedule(|scheduler| scheduler.set_gate(Gate::Only(Vec::new())));
        }
    }

    pub(super) fn remove(&self, term: &Term) {
        self.terms.lock().retain(|known| !std::ptr::eq(known.as_ptr(), term));
    }

    pub(crate) fn terms(&self) -> Vec<Arc<Term>> {
        self.terms.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// `sender` is the run that notifies, with its term. A run is not woken by its own notification.
    pub(crate) fn notify(&self, topic: &str, waiters: Waiters, sender: Option<(&Term, &RunId)>) {
        for term in self.terms() {
            let sender = sender.filter(|(its_term, _)| std::ptr::eq(*its_term, &*term)).map(|(_, run)| run);
            term.queues
                .schedule(|scheduler| scheduler.notify(term.env().now(), sender, &topic.into(), waiters));
        }
    }

    pub(crate) fn wake(&self, address: QueueAddress, key: &ObjectKey) {
        for term in self.terms() {
            for key in term.queues.find(key, |found| *found == address) {
                term.queues.schedule(|scheduler| scheduler.wake(term.env().now(), key, Cause::Outside));
            }
        }
    }

    pub(crate) fn step_down(&self) {
        self.terms()
            .iter()
            .filter(|term| term.role() == TermRole::Main)
            .for_each(|term| term.end(EndReason::StepDown));
    }

    /// For tests. While stepping, a key starts only when the test names it, in the running terms and in later terms.
    pub(crate) fn set_stepping(&self, is_stepping: bool) {
        self.is_stepping.store(is_stepping, Ordering::Relaxed);
        for term in self.terms() {
            let gate = if is_stepping { Gate::Only(Vec::new()) } else { Gate::Open };
            term.queues.schedule(|scheduler| scheduler.set_gate(gate));
        }
    }
}
