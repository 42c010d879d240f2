//! The handle for changes outside Kubernetes.

use std::{
    any::{TypeId, type_name},
    fmt,
    sync::Arc,
};

use super::group_key::GroupKey;
use crate::{
    declare::{Fields, Handle, NoOptions},
    queue::Waiters,
    term::{ActiveTerms, QueueAddress},
    types::{Key, Kind, ObjectKey, Seal},
};

/// Runs a key of its controller, or notifies a topic, from any task or thread.
///
/// It needs no context, never waits, and outlives terms. On a standby it does nothing: the next term's
/// first pass runs every key.
///
/// ```
/// use k8s_openapi::api::core::v1::Node;
/// use operator_core::prelude::*;
///
/// # async fn next_alarm() -> String { String::new() }
/// #[derive(Controller)]
/// struct Hardware {
///     waker: Waker,
/// }
///
/// #[hooks]
/// impl Hardware {
///     #[reconcile]
///     async fn check(&self, _: &Cx, _: &Node) -> Result<()> {
///         Ok(())
///     }
///
///     #[while_leading]
///     async fn listen(&self, cx: &Cx) -> Result<()> {
///         loop {
///             tokio::select! {
///                 () = cx.cancelled() => return Ok(()),
///                 node = next_alarm() => self.waker.wake(Key::<Node>::cluster(node)),
///             }
///         }
///     }
/// }
/// ```
#[derive(Clone)]
pub struct Waker {
    controller: &'static str,
    active_terms: Arc<ActiveTerms>,
}

impl Handle for Waker {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        Self { controller: fields.controller, active_terms: fields.declarations.active_terms.clone() }
    }
}

impl Waker {
    /// Runs this controller's hook for that object, if it exists.
    pub fn wake<K: Kind>(&self, key: Key<K>) {
        self.wake_key::<K>(None, Some(key.untyped));
    }

    /// Runs this controller's hooks for the `Group<K, G>` with that key. For a `Group<K>` the key is `()`.
    pub fn wake_group<K: Kind, G: GroupKey>(&self, key: &G) {
        self.wake_key::<K>(Some(TypeId::of::<G>()), key.to_queue_key());
    }

    /// As [`Cx::notify_one`](crate::Cx::notify_one).
    pub fn notify_one(&self, topic: impl AsRef<str>) {
        self.active_terms.notify(topic.as_ref(), Waiters::One, None);
    }

    /// As [`Cx::notify_all`](crate::Cx::notify_all).
    pub fn notify_all(&self, topic: impl AsRef<str>) {
        self.active_terms.notify(topic.as_ref(), Waiters::All, None);
    }

    fn wake_key<K: Kind>(&self, group_key: Option<TypeId>, key: Option<ObjectKey>) {
        let address = QueueAddress { controller: self.controller, object: TypeId::of::<K>(), group_key };
        let Some(key) = key.filter(|_| self.active_terms.addresses.lock().contains(&address)) else {
            let controller = self.controller;
            return tracing::error!(
                "cannot wake a key of {}: the controller `{controller}` has no hook for it",
                type_name::<K>()
            );
        };
        self.active_terms.wake(address, &key);
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Waker").field(&self.controller).finish()
    }
}
