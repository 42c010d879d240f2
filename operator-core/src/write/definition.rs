//! What the API server says about a kind, and for how long that can be trusted.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::target::Target;
use crate::{
    cache::feed::Definition,
    client::api::{Call, READ_TIMEOUT},
    clock::now,
    context::reader::AnyCx,
    diff::{path::FieldPath, schema::KindSchema},
    queue::dependencies::Scope,
    vocabulary::cluster_error::ClusterError,
};

/// Where no watch tells of a change to a kind, what was learned about it holds for this long.
pub(super) const TRUSTED_FOR: Duration = Duration::from_mins(10);

/// The server publishes the schema of a new CRD a moment after it serves the kind.
const SCHEMA_TRIES: u32 = 8;
const BETWEEN_SCHEMA_TRIES: Duration = Duration::from_millis(500);

/// Where every built-in kind that can be scaled has its replica count.
const USUAL_REPLICAS_PATH: &str = "spec.replicas";

impl Target<'_> {
    /// Whether what the server showed about the kind at that time still holds.
    pub(super) fn is_still_true(&self, learned_at: Instant) -> bool {
        now() < learned_at + TRUSTED_FOR
            && self.definitions().iter().all(|definition| definition.changed_at <= Some(learned_at))
    }

    /// Runs the key again when the server may have come to keep other fields of the kind.
    pub(super) fn depend_on_definition(&self) {
        let caches = &self.cx.term().caches;
        if let Some(store) = caches.declared().iter().find(|store| store.kind == *self.kind) {
            self.cx.reader().depend(store.id, Scope::Definition);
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
        let (schema, read_at) = self.cx.term().memory.lock().schemas.get(self.kind).cloned()?;
        ((self.kind.is_built_in() && schema.is_known()) || self.is_still_true(read_at)).then_some(schema)
    }

    /// If the server publishes none for the kind, or will not show it, this is the schema that knows nothing.
    pub(super) async fn schema(&self) -> Result<Arc<KindSchema>, ClusterError> {
        let (term, kind) = (self.cx.term(), self.kind);
        let _reading = term.reading_schema.lock().await;
        if let Some(schema) = self.known_schema() {
            return Ok(schema);
        }
        let (request, mut tries) = (self.request(Call::GetSchema), 1);
        let (schema, read_at) = loop {
            term.api.admit().await;
            let read_at = now();
            let schema = match term.api.send(&request, READ_TIMEOUT).await {
                Ok(document) => KindSchema::parse(&document, &kind.group, kind.version(), &kind.kind),
                Err(failure) if failure.code() == Some(404) => None,
                Err(failure) if failure.code() == Some(403) => Some(KindSchema::default()),
                Err(failure) => return Err(request.error(&failure)),
            };
            if schema.is_some() || tries == SCHEMA_TRIES {
                break (Arc::new(schema.unwrap_or_default()), read_at);
            }
            tries += 1;
            tokio::time::sleep(BETWEEN_SCHEMA_TRIES).await;
        };
        term.memory.lock().schemas.insert(kind.clone(), (schema.clone(), read_at));
        Ok(schema)
    }

    pub(super) fn is_cached_kind(&self) -> bool {
        self.cx.term().caches.declared().iter().any(|store| store.kind == *self.kind)
    }

    fn definitions(&self) -> Vec<Definition> {
        let stores = self.cx.term().caches.declared().iter().filter(|store| store.kind == *self.kind);
        stores.flat_map(|store| &store.feeds).map(|feed| feed.definition.lock().clone()).collect()
    }
}
