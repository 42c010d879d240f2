//! One Kubernetes cluster: how to connect to it, what is cached of it, and the schemas that it publishes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    cache::{Caches, Catalog, Informer, Namespaces},
    client::{ApiClient, Connector, READ_TIMEOUT, Request},
    diff::KindSchema,
    reflector::run_reflectors,
    types::{ClusterError, HashMap, KindInfo},
};

/// The server publishes the schema of a new CRD a moment after it begins to serve the kind.
const SCHEMA_TRIES: u32 = 8;
const BETWEEN_SCHEMA_TRIES: Duration = Duration::from_millis(500);

/// A schema, and when it was read.
type DatedSchema = (Arc<KindSchema>, Instant);

pub(crate) struct Cluster {
    /// Creates the clients. Each term and each thread has its own client, so that they share no connection.
    pub(crate) connector: Connector,
    pub(crate) caches: Arc<Caches>,
    /// The OpenAPI schemas that writes have needed.
    schemas: Mutex<HashMap<Arc<KindInfo>, DatedSchema>>,
    /// Held while a schema is read, so that runs which need the same schema send one request.
    reading_schema: tokio::sync::Mutex<()>,
}

impl Cluster {
    /// Sends no request. Pass the second result to [`start_reflectors`](Self::start_reflectors) to fill the caches.
    pub(crate) fn new(
        connector: Connector,
        operator: &str,
        catalog: Catalog,
        namespaces: Namespaces,
    ) -> (Self, mpsc::UnboundedReceiver<Arc<Informer>>) {
        let (reflectors, informers) = mpsc::unbounded_channel();
        let caches = Arc::new(Caches::new(operator.into(), catalog, namespaces, reflectors));
        (Self { connector, caches, schemas: Mutex::default(), reading_schema: Default::default() }, informers)
    }

    /// Lists and watches for each informer that is in use, until the result is dropped.
    pub(crate) fn start_reflectors(
        &self,
        informers: mpsc::UnboundedReceiver<Arc<Informer>>,
    ) -> Result<AbortOnDropHandle<()>, String> {
        let reflectors =
            run_reflectors(self.caches.clone(), informers, self.connector.client()?).in_current_span();
        Ok(self.connector.env.spawn_supervised("runs the watches", reflectors))
    }

    /// The schema of `kind`, if it has been read and `is_current` accepts the time of that read. A published schema of
    /// a built-in kind always counts as current.
    pub(crate) fn known_schema(
        &self,
        kind: &KindInfo,
        is_current: impl Fn(Instant) -> bool,
    ) -> Option<Arc<KindSchema>> {
        let (schema, read_at) = self.schemas.lock().get(kind).cloned()?;
        ((kind.is_built_in() && schema.is_known()) || is_current(read_at)).then_some(schema)
    }

    /// Fetches the schema of the request's kind, unless the schema is [known](Self::known_schema). If the server
    /// publishes no schema or forbids the request, the result is a schema that says nothing about any field.
    pub(crate) async fn schema(
        &self,
        api: &ApiClient,
        request: &Request,
        is_current: impl Fn(Instant) -> bool,
    ) -> Result<Arc<KindSchema>, ClusterError> {
        let (kind, mut tries, _reading) = (&request.kind, 1, self.reading_schema.lock().await);
        if let Some(schema) = self.known_schema(kind, is_current) {
            return Ok(schema);
        }
        let (schema, read_at) = loop {
            api.throttle().await;
            let read_at = api.env.now();
            let schema = match api.send(request, READ_TIMEOUT).await {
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
        self.schemas.lock().insert(kind.clone(), (schema.clone(), read_at));
        Ok(schema)
    }

    /// Called when a term begins, because the cluster may have been upgraded since the last one.
    pub(crate) fn forget_schemas(&self) {
        self.schemas.lock().clear();
    }
}
