//! Finds out whether the server serves a kind, without sending a request that would fail if it does not.
//!
//! The kind's CRD is watched by name. The discovery API is used instead if the kind has no CRD, or the operator may not
//! read the CRD.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tokio::sync::watch;

use crate::{
    cache::{Caches, Decoder, Definition, HeldStore, Informer, Origin, Record, record::text_at},
    client::ApiClient,
    types::{Backoff, ErrorKind, KindInfo, ObjectKey, Source, View},
};

const POLLING: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

#[derive(Clone, PartialEq)]
enum CrdState {
    /// The CRD has not been listed yet.
    Pending,
    /// The CRD cannot be read, or the kind has none.
    Unreadable,
    NoCrd,
    NotServed,
    /// The kind is served by the CRD with this UID.
    Served(Box<str>),
}

pub(super) struct KindDiscovery {
    kind: Arc<KindInfo>,
    /// The kind's informer, which is told of each new version of the CRD.
    informer: Arc<Informer>,
    api: ApiClient,
    crds: Option<(HeldStore, watch::Receiver<()>)>,
    /// The last version of the CRD that was read, and the state derived from that version.
    seen: Option<(Arc<Record>, CrdState)>,
    /// The UID of the CRD that served the kind when the reflector started to list and watch.
    crd_uid: Option<Box<str>>,
    /// Whether a list or a watch of the kind has failed with a 404.
    had_not_found: bool,
    polls: u32,
}

impl KindDiscovery {
    pub(super) fn new(caches: &Caches, informer: Arc<Informer>, api: ApiClient) -> Self {
        let kind = informer.source.kind.clone();
        let crds = (!kind.is_built_in()).then(|| {
            let source = Source::named(KindInfo::of::<CustomResourceDefinition>(), &kind.to_string());
            let of_all = Source { selectors: Default::default(), ..source.clone() };
            let held = match caches.declared().iter().find(|store| store.source == of_all) {
                Some(declared) => HeldStore::new(declared.clone()),
                None => caches.open(&View::of(source), Decoder::none(of_all.kind), Origin::Internal),
            };
            let changes = held.store.updates.subscribe();
            (held, changes)
        });
        Self { kind, informer, api, crds, seen: None, crd_uid: None, had_not_found: false, polls: 0 }
    }

    /// Returns true when the answer is unknown, so that the list is tried and reports what is wrong.
    pub(super) async fn is_served(&mut self) -> bool {
        let is_served = loop {
            match self.crd_state() {
                CrdState::Pending => self.crd_changed().await,
                CrdState::NotServed => break false,
                CrdState::NoCrd if self.seen.is_some() => break false,
                CrdState::Served(uid) => {
                    self.crd_uid.get_or_insert(uid);
                    break true;
                }
                CrdState::Unreadable if self.kind.is_built_in() && !self.had_not_found => break true,
                CrdState::Unreadable | CrdState::NoCrd => {
                    break self.api.discovers(&self.kind).await.unwrap_or(true);
                }
            }
        };
        if is_served {
            self.polls = 0;
        } else {
            self.crd_uid = None;
        }
        is_served
    }

    pub(super) fn note_not_found(&mut self) {
        self.had_not_found = true;
    }

    /// Waits until a kind that is not served should be checked again: the CRD has changed, or the polling delay has
    /// passed.
    pub(super) async fn until_worth_asking(&mut self) {
        self.polls = self.polls.saturating_add(1);
        // A kind that once had a CRD can return only through a CRD, so polling is not needed.
        if self.crds.is_some() && self.seen.is_some() {
            self.crd_changed().await;
        } else {
            let delay = self.api.env.idle_period(POLLING.delay(self.polls));
            let _ = tokio::time::timeout(delay, self.crd_changed()).await;
        }
    }

    /// Completes when the CRD stops serving the kind, or is replaced by a CRD with another UID.
    pub(super) async fn gone(&mut self) {
        loop {
            match self.crd_state() {
                CrdState::Served(uid) if *self.crd_uid.get_or_insert_with(|| uid.clone()) == uid => {}
                CrdState::Pending | CrdState::Unreadable => {}
                CrdState::NoCrd if self.crd_uid.is_none() => {}
                CrdState::Served(_) | CrdState::NoCrd | CrdState::NotServed => return self.crd_uid = None,
            }
            self.crd_changed().await;
        }
    }

    async fn crd_changed(&mut self) {
        match &mut self.crds {
            Some((_, changes)) => drop(changes.changed().await),
            None => std::future::pending().await,
        }
    }

    fn crd_state(&mut self) -> CrdState {
        let Some((HeldStore { store, .. }, changes)) = &mut self.crds else { return CrdState::Unreadable };
        changes.mark_unchanged();
        let last_error = store.last_error();
        if last_error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Forbidden) {
            // If the CRD was listed before, the permission may be missing only briefly, so keep the watch retrying.
            if !store.is_listed() {
                tracing::info!(
                    "there is no right to watch the CRD {}, so discovery is asked instead",
                    self.kind
                );
                self.crds = None;
            }
            return CrdState::Unreadable;
        }
        if !store.is_listed() {
            return if last_error.is_some() { CrdState::Unreadable } else { CrdState::Pending };
        }
        let Some(crd) = store.record(&ObjectKey::new(None, &self.kind.to_string())) else {
            return CrdState::NoCrd;
        };
        let known = self.seen.take().filter(|(seen, _)| seen.is_same_version(&crd));
        let crd_state = known.map(|(_, crd_state)| crd_state).unwrap_or_else(|| {
            let (crd_state, definition) = read_crd(&crd, &self.kind);
            *self.informer.definition.lock() =
                Definition { changed_at: Some(self.api.env.now()), ..definition };
            self.informer.redefine(self.api.env.now());
            crd_state
        });
        self.seen = Some((crd, crd_state.clone()));
        crd_state
    }
}

/// Returns whether the CRD serves the kind, and what it says about the kind.
///
/// A CRD that is being deleted serves its kind until the CRD is gone, so that finalizers can be removed.
fn read_crd(crd: &Record, kind: &KindInfo) -> (CrdState, Definition) {
    #[derive(Deserialize)]
    struct CrdVersion {
        name: String,
        served: bool,
        #[serde(default)]
        subresources: Value,
        #[serde(default)]
        schema: Option<Box<RawValue>>,
    }
    let conditions: Vec<Value> = crd.field(&["status", "conditions"]).unwrap_or_default();
    let versions: Vec<CrdVersion> = crd.field(&["spec", "versions"]).unwrap_or_default();
    let served = versions.iter().find(|version| version.served && version.name == kind.version());
    let is_served =
        conditions.iter().any(|found| found["type"] == "Established" && found["status"] == "True")
            && served.is_some();
    let replicas_path = served.and_then(|version| version.subresources["scale"]["specReplicasPath"].as_str());
    let crd_state = if is_served { CrdState::Served(crd.uid.clone()) } else { CrdState::NotServed };
    let schema = served.and_then(|version| version.schema.as_deref()).map_or("{}", RawValue::get);
    let status = text_at(schema, &["openAPIV3Schema", "properties", "status"]);
    let in_status = |path: &[&str]| text_at(status?, path);
    // A status whose fields are not listed may have any field.
    let may_have_conditions = match in_status(&["properties"]) {
        Some(_) => in_status(&["properties", "conditions"]).is_some(),
        None => {
            in_status(&["x-kubernetes-preserve-unknown-fields"]) == Some("true")
                || (status.is_none()
                    && served.is_some_and(|version| !version.subresources["status"].is_null()))
        }
    };
    let definition = Definition {
        changed_at: None,
        replicas_path: Some(replicas_path.unwrap_or_default().into()),
        has_no_conditions: !may_have_conditions,
        has_observed_generation: in_status(&["properties", "observedGeneration"]).is_some(),
    };
    (crd_state, definition)
}
