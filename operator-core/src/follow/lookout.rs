//! Whether the server serves a kind, found out with no request that could fail.
//!
//! The kind's own CRD is watched, by name. Discovery is asked where there is no CRD or no right to it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use tokio::sync::watch;

use crate::{
    cache::{
        catalog::{Caches, HeldStore},
        entry::Decoder,
        feed::{Feed, Origin},
        record::Record,
    },
    client::http::{Distance, HttpApi},
    clock::now,
    vocabulary::{
        backoff::Backoff,
        cluster_error::ErrorKind,
        key::ObjectKey,
        kind::KindInfo,
        view::{Source, View},
    },
};

const POLLING: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

#[derive(Clone, PartialEq)]
enum Verdict {
    /// The CRD has not been listed yet.
    Pending,
    /// The CRD cannot be read, or the kind has none.
    Blind,
    NoCrd,
    NotServed,
    /// By the CRD with this UID.
    Served(Box<str>),
}

pub(super) struct Lookout {
    kind: Arc<KindInfo>,
    /// It is told of each new version of the CRD.
    feed: Arc<Feed>,
    api: HttpApi,
    crds: Option<(HeldStore, watch::Receiver<()>)>,
    /// The CRD as last read, and what it says.
    seen: Option<(Arc<Record>, Verdict)>,
    /// The UID of the CRD under which the kind is being followed.
    install: Option<Box<str>>,
    /// Whether a request for the kind met a 404.
    is_in_doubt: bool,
    polls: u32,
}

impl Lookout {
    pub(super) fn new(caches: &Caches, feed: Arc<Feed>, api: HttpApi) -> Self {
        let kind = feed.source.kind.clone();
        let crds = (!kind.is_built_in()).then(|| {
            let source = Source::named(KindInfo::of::<CustomResourceDefinition>(), &kind.to_string());
            let of_all = Source { selectors: Default::default(), ..source.clone() };
            let held = match caches.declared().iter().find(|store| store.source == of_all) {
                Some(declared) => HeldStore::new(declared.clone()),
                None => caches.open(&View::of(source), Decoder::none(of_all.kind), Origin::Internal),
            };
            let ticks = held.store.ticks.subscribe();
            (held, ticks)
        });
        Self { kind, feed, api, crds, seen: None, install: None, is_in_doubt: false, polls: 0 }
    }

    /// In doubt the answer is yes, so that the list says what is wrong.
    pub(super) async fn is_served(&mut self) -> bool {
        let is_served = loop {
            match self.verdict() {
                Verdict::Pending => self.tick().await,
                Verdict::NotServed => break false,
                Verdict::NoCrd if self.seen.is_some() => break false,
                Verdict::Served(uid) => {
                    self.install.get_or_insert(uid);
                    break true;
                }
                Verdict::Blind if self.kind.is_built_in() && !self.is_in_doubt => break true,
                Verdict::Blind | Verdict::NoCrd => {
                    break self.api.discovers(&self.kind).await.unwrap_or(true);
                }
            }
        };
        if is_served {
            self.polls = 0;
        } else {
            self.install = None;
        }
        is_served
    }

    pub(super) fn doubt(&mut self) {
        self.is_in_doubt = true;
    }

    /// Ends when it is worth asking again about a kind that is not served.
    pub(super) async fn news(&mut self) {
        self.polls = self.polls.saturating_add(1);
        // A kind that has had a CRD comes back by one.
        if self.crds.is_some() && (self.seen.is_some() || self.api.distance == Distance::InMemory) {
            self.tick().await;
        } else {
            let _ = tokio::time::timeout(POLLING.delay(self.polls), self.tick()).await;
        }
    }

    /// Ends when the CRD stops serving the kind, or another takes its place.
    pub(super) async fn gone(&mut self) {
        loop {
            match self.verdict() {
                Verdict::Served(uid) if *self.install.get_or_insert_with(|| uid.clone()) == uid => {}
                Verdict::Pending | Verdict::Blind => {}
                Verdict::NoCrd if self.install.is_none() => {}
                Verdict::Served(_) | Verdict::NoCrd | Verdict::NotServed => return self.install = None,
            }
            self.tick().await;
        }
    }

    async fn tick(&mut self) {
        match &mut self.crds {
            Some((_, ticks)) => drop(ticks.changed().await),
            None => std::future::pending().await,
        }
    }

    fn verdict(&mut self) -> Verdict {
        let Some((HeldStore { store, .. }, ticks)) = &mut self.crds else { return Verdict::Blind };
        ticks.mark_unchanged();
        let trouble = store.trouble();
        let is_forbidden = trouble.as_ref().is_some_and(|trouble| trouble.kind() == ErrorKind::Forbidden);
        // A right that was there once may only be interrupted, so then the watch goes on trying.
        if is_forbidden && store.is_listed() {
            return Verdict::Blind;
        } else if is_forbidden {
            tracing::info!("there is no right to watch the CRD {}, so discovery is asked instead", self.kind);
            self.crds = None;
            return Verdict::Blind;
        }
        if !store.is_listed() {
            return if trouble.is_some() { Verdict::Blind } else { Verdict::Pending };
        }
        let Some(crd) = store.record(&ObjectKey::new(None, &self.kind.to_string())) else {
            return Verdict::NoCrd;
        };
        let known = self.seen.take().filter(|(seen, _)| seen.is_same_version(&crd));
        let verdict = known.map(|(_, verdict)| verdict).unwrap_or_else(|| {
            let (verdict, replicas_path) = read_crd(&crd, &self.kind);
            self.feed.definition.lock().replicas_path = Some(replicas_path);
            self.feed.redefine(now());
            verdict
        });
        self.seen = Some((crd, verdict.clone()));
        verdict
    }
}

/// Also returns the path of the kind's replica count, which is empty if it cannot be scaled.
///
/// A CRD that is being deleted serves its kind until it is gone, so that finalizers can come off.
fn read_crd(crd: &Record, kind: &KindInfo) -> (Verdict, Arc<str>) {
    #[derive(Deserialize)]
    struct Condition {
        r#type: String,
        status: String,
    }
    #[derive(Deserialize)]
    struct Version {
        name: String,
        served: bool,
        #[serde(default)]
        subresources: serde_json::Value,
    }
    let conditions: Vec<Condition> = crd.field(&["status", "conditions"]).unwrap_or_default();
    let versions: Vec<Version> = crd.field(&["spec", "versions"]).unwrap_or_default();
    let served = versions.iter().find(|version| version.served && version.name == kind.version());
    let is_served = conditions.iter().any(|found| found.r#type == "Established" && found.status == "True")
        && served.is_some();
    let replicas_path = served.and_then(|version| version.subresources["scale"]["specReplicasPath"].as_str());
    let verdict = if is_served { Verdict::Served(crd.uid.clone()) } else { Verdict::NotServed };
    (verdict, replicas_path.unwrap_or_default().into())
}
