//! What the API server says about a kind, and for how long that can be trusted.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::target::Target;
use crate::{
    cache::{Definition, Origin},
    client::Call,
    context::AnyCx,
    diff::{FieldPath, KindSchema},
    queue::ReadScope,
    types::ClusterError,
};

/// How long facts learned about a kind are trusted, unless a watch reports earlier that the kind has changed.
pub(super) const TRUSTED_FOR: Duration = Duration::from_mins(10);

/// Where every built-in kind that can be scaled has its replica count.
const USUAL_REPLICAS_PATH: &str = "spec.replicas";

impl Target<'_> {
    /// Whether a fact that was learned about the kind at `learned_at` can still be trusted.
    pub(super) fn is_still_true(&self, learned_at: Instant) -> bool {
        self.cx.env().now() < learned_at + TRUSTED_FOR
            && self.definitions().iter().all(|definition| definition.changed_at <= Some(learned_at))
    }

    /// Runs the key again when the kind's definition changes, since the server may then keep fields that it used to
    /// drop.
    pub(super) fn depend_on_definition(&self) {
        if let Some(store) = self.cx.term().caches().stores_of(self.kind).first() {
            self.cx.reader().depend(store.id, ReadScope::Definition);
        }
    }

    /// The field that an autoscaler sets, if the kind has one.
    pub(super) fn replicas_path(&self) -> Option<FieldPath> {
        let stated = self.definitions().into_iter().find_map(|definition| definition.replicas_path);
        Some(FieldPath::parse(stated.as_deref().unwrap_or(USUAL_REPLICAS_PATH)))
            .filter(|path| !path.0.is_empty())
    }

    /// The kind's schema, if this term has read it and it still holds.
    pub(super) fn known_schema(&self) -> Option<Arc<KindSchema>> {
        self.cx.term().cluster().known_schema(self.kind, |read_at| self.is_still_true(read_at))
    }

    /// The kind's schema. If the server publishes none, or will not show it, returns the empty default schema.
    pub(super) async fn schema(&self) -> Result<Arc<KindSchema>, ClusterError> {
        let (term, request) = (self.cx.term(), self.request(Call::GetSchema));
        term.cluster().schema(self.cx.api(), &request, |read_at| self.is_still_true(read_at)).await
    }

    pub(super) fn is_cached_kind(&self) -> bool {
        let stores = self.cx.term().caches().stores_of(self.kind);
        stores.iter().flat_map(|store| &store.informers).any(|informer| informer.origin != Origin::Opened)
    }

    pub(super) fn definitions(&self) -> Vec<Definition> {
        self.cx.term().caches().definitions_of(self.kind)
    }
}
