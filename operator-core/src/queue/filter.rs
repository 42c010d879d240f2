//! The one place that answers whether a term may run hooks for an object.

use std::collections::BTreeSet;

use crate::types::{KindInfo, ObjectKey};

/// Every key passes this filter when it is queued, and again when it runs, because a `Waker` can name any key.
#[derive(Default)]
pub(crate) struct KeyFilter {
    /// The namespaces of `--watch-namespace`. An empty set means that all namespaces are watched.
    pub(crate) watched: BTreeSet<String>,
}

impl KeyFilter {
    /// Rejects a Namespace object that is not watched, since a hook could read nothing in that namespace. Other objects
    /// always pass, because the caches hold only the objects of watched namespaces.
    pub(crate) fn is_ours(&self, kind: &KindInfo, key: &ObjectKey) -> bool {
        self.watched.is_empty() || !kind.is_namespace() || self.watched.contains(key.name())
    }
}
