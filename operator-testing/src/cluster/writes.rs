//! Records the writes that the API server has acknowledged, whether the test or its operator sent them.

use std::{collections::BTreeMap, sync::Arc};

use http::{Response, StatusCode};
use kube::{Client, client::Body};
use operator_core::{
    Verb,
    inspection::{Mark, RequestInfo},
};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::naming::Address;

type Labels = BTreeMap<String, String>;

/// The group, plural, namespace and labels of a written object. Together they decide which watches deliver the write.
type Audience = (String, String, Option<String>, Labels);

#[derive(Default)]
pub(crate) struct WriteLog {
    /// The newest resource version that was written for each `Audience`.
    newest: Mutex<BTreeMap<Audience, u64>>,
    /// How many deletions there have been, and how many of those the garbage collector is known to have dealt with.
    pub(super) deletions: Mutex<(u64, u64)>,
    /// Every write, if `journal()` has been called.
    journal: Option<Journal>,
}

pub(crate) type Journal = Arc<Mutex<Vec<Write>>>;

#[derive(Clone, Debug)]
pub(crate) struct Write {
    /// The number of the replica, or 0 for the test.
    pub(crate) author: usize,
    pub(crate) api_version: String,
    pub(crate) address: Address,
    /// The resource version after the write. It is `None` for a deletion, whose reply may show an earlier version.
    pub(crate) version: Option<u64>,
    /// Whether the write removed the last finalizer from an object that is being deleted.
    pub(crate) ends_object: bool,
    /// The UID of the object, if the write created it.
    pub(crate) created: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    uid: String,
    resource_version: String,
    labels: Labels,
    finalizers: Vec<String>,
    deletion_timestamp: Option<String>,
}

impl WriteLog {
    /// Starts recording every write, and returns the list that they are recorded in.
    pub(crate) fn journal(&mut self) -> Journal {
        self.journal.get_or_insert_default().clone()
    }

    pub(super) fn marks(&self) -> Vec<Mark> {
        let newest = self.newest.lock().clone().into_iter();
        newest
            .map(|((group, plural, namespace, labels), version)| Mark {
                group,
                plural,
                namespace,
                labels,
                version,
                member: None,
            })
            .collect()
    }

    /// Forgets the newest written versions. This is needed after a restore, when resource versions go backwards.
    pub(super) fn forget_marks(&self) {
        self.newest.lock().clear();
    }

    /// Wraps `inner` in a client that records each write in this log before it returns the reply.
    pub(super) fn noting(self: &Arc<Self>, inner: Client, author: usize) -> Client {
        let (log, namespace) = (self.clone(), inner.default_namespace().to_owned());
        Client::new(
            tower::service_fn(move |request| log.clone().pass(inner.clone(), author, request)),
            namespace,
        )
    }

    async fn pass(
        self: Arc<Self>,
        inner: Client,
        author: usize,
        request: http::Request<Body>,
    ) -> kube::Result<Response<Body>> {
        let intent = RequestInfo::of(request.method(), request.uri());
        let is_stored =
            !intent.stores_nothing && matches!(intent.subresource.as_deref(), None | Some("status"));
        let reply = inner.send(request).await?;
        if !is_stored || !reply.status().is_success() {
            return Ok(reply);
        }
        let (head, body) = reply.into_parts();
        let body = body.collect_bytes().await?;
        self.note(author, &intent, head.status, &body);
        Ok(Response::from_parts(head, body.into()))
    }

    fn note(&self, author: usize, intent: &RequestInfo, status: StatusCode, reply: &[u8]) {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        let Metadata { name, uid, resource_version, labels, finalizers, deletion_timestamp } =
            serde_json::from_slice(reply).map(|Object { metadata }| metadata).unwrap_or_default();
        self.deletions.lock().0 += u64::from(
            matches!(intent.verb, Verb::Delete | Verb::DeleteCollection) || deletion_timestamp.is_some(),
        );
        // A review has no name, and is not stored.
        let Some(name) = name.or(intent.name.clone()) else { return };
        let (group, plural, namespace) =
            (intent.group().to_owned(), intent.plural.clone(), intent.namespace.clone());
        let version = resource_version.parse::<u64>().ok().filter(|_| intent.verb != Verb::Delete);
        if let Some(version) = version {
            let mut newest = self.newest.lock();
            let newest =
                newest.entry((group.clone(), plural.clone(), namespace.clone(), labels)).or_default();
            *newest = version.max(*newest);
        }
        if let Some(journal) = &self.journal {
            let (address, created) =
                (Address { group, plural, namespace, name }, (status == StatusCode::CREATED).then_some(uid));
            let (api_version, ends_object) =
                (intent.api_version.clone(), deletion_timestamp.is_some() && finalizers.is_empty());
            journal.lock().push(Write { author, api_version, address, version, ends_object, created });
        }
    }
}
