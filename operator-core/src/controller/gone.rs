//! What is left of an object that has vanished.

use std::{fmt, sync::Arc};

use kube::api::ObjectMeta;

use crate::{
    cache::Entry,
    types::{Key, Kind},
};

/// An object that has vanished, as `#[on_gone]` gets it.
///
/// Key your state by [`uid`](Self::uid). The UID is known even for an object that never decoded, and it distinguishes
/// the object from a later one of the same name.
///
/// ```
/// use std::collections::HashSet;
///
/// use k8s_openapi::api::core::v1::Node;
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Roll;
///
/// #[hooks]
/// impl Roll {
///     #[on_init]
///     async fn start(&self, _: &Cx) -> Result<HashSet<String>> {
///         Ok(HashSet::new())
///     }
///
///     #[reconcile]
///     async fn enter(&self, _: &Cx, node: &Node, uids: &mut HashSet<String>) -> Result<()> {
///         uids.extend(node.uid());
///         Ok(())
///     }
///
///     #[on_gone]
///     async fn strike(&self, _: &Cx, node: &Gone<Node>, uids: &mut HashSet<String>) -> Result<()> {
///         uids.remove(node.uid());
///         Ok(())
///     }
/// }
/// ```
pub struct Gone<K> {
    entry: Arc<Entry>,
    object: Option<Arc<K>>,
}

impl<K: Kind> Gone<K> {
    pub(crate) fn new(entry: Arc<Entry>) -> Self {
        Self { object: entry.object(), entry }
    }

    /// The UID that the object had.
    pub fn uid(&self) -> &str {
        &self.entry.record.uid
    }

    /// The key that the object had. Another object may have it by now.
    pub fn key(&self) -> Key<K> {
        Key::typed(self.entry.record.key.clone())
    }

    /// The object's last known metadata.
    pub fn metadata(&self) -> ObjectMeta {
        self.entry.record.field(&["metadata"]).unwrap_or_default()
    }

    /// The object's last known form, or `None` if it never decoded.
    pub fn object(&self) -> Option<&K> {
        self.object.as_deref()
    }
}

impl<K> fmt::Debug for Gone<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gone").field(&self.entry.record.key).field(&self.entry.record.uid).finish()
    }
}
