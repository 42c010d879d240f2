//! The handle for changes outside Kubernetes.

use std::{
    any::{TypeId, type_name},
    fmt,
    sync::Arc,
};

use super::{Fields, Handle, NoOptions, Seal, group_key::GroupKey};
use crate::{
    clock::now,
    context::switchboard::{LaneAddress, Switchboard},
    queue::{LaneId, Task},
    vocabulary::{
        cause::Cause,
        key::{Key, ObjectKey},
        kind::Kind,
    },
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
    switchboard: Arc<Switchboard>,
}

impl Handle for Waker {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        Self { controller: fields.controller, switchboard: fields.declarations.switchboard.clone() }
    }
}

impl Waker {
    /// Runs this controller's hook for that object, if it exists.
    pub fn wake<K: Kind>(&self, key: Key<K>) {
        self.ring::<K>(None, Some(key.untyped));
    }

    /// Runs this controller's hooks for the `Group<K, G>` with that key. For a `Group<K>` the key is `()`.
    pub fn wake_group<K: Kind, G: GroupKey>(&self, key: &G) {
        self.ring::<K>(Some(TypeId::of::<G>()), key.to_queue_key());
    }

    /// As [`Cx::notify_one`](crate::Cx::notify_one).
    pub fn notify_one(&self, topic: impl AsRef<str>) {
        for term in self.switchboard.terms() {
            term.schedule(|scheduler| scheduler.notify_one(now(), None, topic.as_ref().into()));
        }
    }

    /// As [`Cx::notify_all`](crate::Cx::notify_all).
    pub fn notify_all(&self, topic: impl AsRef<str>) {
        for term in self.switchboard.terms() {
            term.schedule(|scheduler| scheduler.notify_all(now(), None, topic.as_ref().into()));
        }
    }

    fn ring<K: Kind>(&self, group_key: Option<TypeId>, key: Option<ObjectKey>) {
        let address = LaneAddress { controller: self.controller, object: TypeId::of::<K>(), group_key };
        let Some(key) = key.filter(|_| self.switchboard.addresses.lock().contains(&address)) else {
            let controller = self.controller;
            return tracing::error!(
                "cannot wake a key of {}: the controller `{controller}` has no hook for it",
                type_name::<K>()
            );
        };
        for term in self.switchboard.terms() {
            for (lane, _) in term.lanes.iter().enumerate().filter(|(_, (found, _))| *found == address) {
                let task = Task { lane: LaneId(lane), key: key.clone() };
                term.schedule(|scheduler| scheduler.wake(now(), task, Cause::Outside));
            }
        }
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Waker").field(&self.controller).finish()
    }
}
