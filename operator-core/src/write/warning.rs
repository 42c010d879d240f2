//! The Warning Events that a write records about itself.

use std::sync::Arc;

use super::target::Target;
use crate::{
    cache::record::Record,
    context::event_log::Happening,
    vocabulary::{key::ObjectKey, kind::KindInfo},
};

/// The object that an Event is recorded on.
#[derive(Clone)]
pub(crate) struct ObjectRef {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    pub(crate) uid: Box<str>,
}

impl Target<'_> {
    /// Records an Event on a child's owner, or else on the object itself.
    pub(super) fn record_warning(
        &self,
        owner: Option<&ObjectRef>,
        current: Option<&Record>,
        reason: &str,
        note: String,
    ) {
        let itself = |current: &Record| ObjectRef {
            kind: self.kind.clone(),
            key: self.key.clone(),
            uid: current.uid.clone(),
        };
        if let Some(ObjectRef { kind, key, uid }) = owner.cloned().or(current.map(itself)) {
            let (reporter, reason) = (self.cx.manager().clone(), reason.into());
            self.cx.term().recorder.record(Happening {
                kind,
                key,
                uid,
                reporter,
                is_warning: true,
                reason,
                note,
            });
        }
    }
}
