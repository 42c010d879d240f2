//! What a declaration needs from the API server. An operator's rights follow from these.

use std::sync::Arc;

use super::{kind::KindInfo, verb::Verb, view::View};

#[derive(Clone, Debug)]
pub(crate) enum Need {
    /// To keep a cache.
    Watch(View),
    /// To act on the objects of a cache.
    Within(View, Action),
    /// To act on objects that were read, through whichever cache.
    OnRead(Arc<KindInfo>, Action),
    /// To act on objects that no cache need hold.
    Anywhere(Arc<KindInfo>, Action),
    /// To watch kinds that are chosen at run time.
    AnyKind,
    /// To record Events about any object.
    Events,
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
