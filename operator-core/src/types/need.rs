//! What a declaration needs from the API server. The operator's RBAC rules are derived from these needs.

use std::sync::Arc;

use super::{kind::KindInfo, resource_name::ResourceName, verb::Verb, view::View};

#[derive(Clone, Debug)]
pub(crate) enum Need {
    /// To list and watch the objects of a view.
    Watch(View),
    /// To act on the objects of a cache.
    Within(View, Action),
    /// To act on objects that were read, through whichever cache.
    OnRead(Arc<KindInfo>, Action),
    /// To act on objects of a kind, whether or not a cache holds them.
    Anywhere(Arc<KindInfo>, Action),
    /// Like `Anywhere`, but only in the namespaces of a view.
    Narrowed(View, Action),
    /// To watch kinds that are chosen at run time, in one API group, or in all groups if the group is `*`.
    AnyKindIn(String),
    /// To act on a resource that an `OwnedSet` names. The plural can be `*`.
    Named(ResourceName, Vec<Verb>),
    /// To record Events about any object.
    Events,
}

impl Need {
    /// The kind that this need is about, if it is about a single kind.
    pub(crate) fn kind(&self) -> Option<&Arc<KindInfo>> {
        match self {
            Self::Watch(view) | Self::Within(view, _) | Self::Narrowed(view, _) => Some(&view.source.kind),
            Self::OnRead(kind, _) | Self::Anywhere(kind, _) => Some(kind),
            Self::AnyKindIn(_) | Self::Named(..) | Self::Events => None,
        }
    }

    pub(crate) fn subresource(&self) -> Option<&str> {
        match self {
            Self::Within(_, action)
            | Self::Narrowed(_, action)
            | Self::OnRead(_, action)
            | Self::Anywhere(_, action) => action.subresource.as_deref(),
            Self::Watch(_) | Self::AnyKindIn(_) | Self::Named(..) | Self::Events => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Action {
    pub(crate) verbs: Vec<Verb>,
    pub(crate) subresource: Option<String>,
}

impl Action {
    pub(crate) fn on_object(verbs: &[Verb]) -> Self {
        Self { verbs: verbs.to_vec(), subresource: None }
    }

    pub(crate) fn on(subresource: &str, verb: Verb) -> Self {
        Self { verbs: vec![verb], subresource: Some(subresource.into()) }
    }
}
