//! How something that outlives terms reaches the queues of those that are running.

use std::{
    any::TypeId,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::term::Term;

/// What a lane is for, as a user's types say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneAddress {
    pub(crate) controller: &'static str,
    pub(crate) object: TypeId,
    pub(crate) group_key: Option<TypeId>,
}

#[derive(Default)]
pub(crate) struct Switchboard {
    terms: Mutex<Vec<Weak<Term>>>,
    /// Every lane of the operator, whether or not it is running.
    pub(crate) addresses: Mutex<Vec<LaneAddress>>,
}

impl Switchboard {
    pub(crate) fn connect(&self, term: &Arc<Term>) {
        let mut terms = self.terms.lock();
        terms.retain(|term| term.strong_count() > 0);
        terms.push(Arc::downgrade(term));
    }

    pub(super) fn disconnect(&self, term: &Term) {
        self.terms.lock().retain(|known| !std::ptr::eq(known.as_ptr(), term));
    }

    pub(crate) fn terms(&self) -> Vec<Arc<Term>> {
        self.terms.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
