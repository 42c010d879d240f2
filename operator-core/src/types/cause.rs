//! Why a hook runs.

use std::{fmt, sync::Arc};

use super::{
    key::{Key, ObjectKey},
    kind::{Kind, KindInfo},
};

/// Why a hook ran. If several causes were merged into one run, this is the first of them.
///
/// Use the cause for logs and diagnosis. A hook does not need to check the cause to be correct.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The first pass, which reconciles every object after init.
    FirstPass,
    /// The hook's own object changed, or an object that the hook read changed.
    Change(ChangedObject),
    /// A kind that the hook read was installed, removed or redefined, or a [`Watch`](crate::Watch) of that kind changed
    /// its state.
    Kind(Arc<str>),
    /// The run before this one failed.
    Retry,
    /// The hook's `every` interval has passed, or a delay that the hook asked for has passed.
    Timer,
    /// Someone notified this topic, which the hook waited for.
    Topic(Arc<str>),
    /// The member cluster with this name has joined, left or changed, or can take a request that had to wait.
    Member(Arc<str>),
    /// A [`Waker`](crate::Waker) asked for the run.
    Outside,
    /// A test checks that running again writes nothing.
    SecondPass,
}

/// The object whose change caused a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChangedObject {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    /// The member cluster that the object is in, if that is not the cluster of the hook's own key.
    pub(crate) member: Option<Arc<str>>,
    pub(crate) is_gone: bool,
}

impl ChangedObject {
    /// The object's key, if it is a `K`.
    pub fn key<K: Kind>(&self) -> Option<Key<K>> {
        (*self.kind.kind == *K::kind(&()) && self.kind.group == K::group(&()))
            .then(|| Key::typed(self.key.clone()))
    }
}

impl fmt::Display for ChangedObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.kind, self.key)?;
        self.member.iter().try_for_each(|member| write!(f, " in the cluster {member}"))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FirstPass => f.write_str("first pass"),
            Self::Change(object) => write!(f, "change to {object}"),
            Self::Kind(kind) => write!(f, "change to the watch or the CRD of {kind}"),
            Self::Member(name) => write!(f, "news of the cluster {name}"),
            Self::Retry => f.write_str("retry"),
            Self::Outside => f.write_str("outside trigger"),
            Self::SecondPass => f.write_str("second pass"),
            Self::Timer => f.write_str("timer"),
            Self::Topic(topic) => write!(f, "topic {topic:?}"),
        }
    }
}
