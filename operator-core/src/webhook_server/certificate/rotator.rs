//! Keeping the keyring in its Secret, and its bundle in the webhook configurations and the CRDs.
//!
//! Every replica does this, without a lock. Each write is conditional on the resource version that was read, so the
//! replicas converge. The Secret is read after the configurations and the CRDs, so no replica can restore an older
//! bundle.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::select_all;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{
    ServedCertificate, bundle,
    keyring::{CertificateSpec, Keyring},
};
use crate::{
    cache::{Caches, Decoder, Origin},
    client::{ApiClient, BodyFields, Call, Failure, Patch, Request, body},
    cluster::Cluster,
    install::WebhookEndpoint,
    types::{Backoff, ClusterError, ObjectKey, TokenBucket},
    webhook::CertificateTarget,
};

const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
const TIMEOUT: Duration = Duration::from_secs(15);
/// How long each step of a rotation is left to settle, or a tenth of the lifetime if that is less.
const SETTLING: Duration = Duration::from_mins(1);
/// The rotator wakes at least this often, because a timer does not account for clock changes or a suspended machine.
const LONGEST_SLEEP: Duration = Duration::from_hours(1);
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

pub(in crate::webhook_server) struct Rotator {
    endpoint: WebhookEndpoint,
    secret: CertificateTarget,
    targets: Vec<CertificateTarget>,
    lifetime: Duration,
    caches: Arc<Caches>,
    api: ApiClient,
    certificate: ServedCertificate,
    held: Option<Keyring>,
    /// Since when every `caBundle` has matched `held`.
    published_at: Option<Instant>,
}

enum RotationError {
    /// Another replica was quicker.
    Race,
    Failed(String),
}

impl<E: ToString> From<E> for RotationError {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Rotator {
    pub(in crate::webhook_server) fn new(
        endpoint: WebhookEndpoint,
        targets: Vec<CertificateTarget>,
        lifetime: Duration,
        cluster: &Cluster,
        certificate: ServedCertificate,
    ) -> Result<Self, String> {
        Ok(Self {
            secret: CertificateTarget::of_certificate(&endpoint),
            endpoint,
            targets,
            lifetime,
            caches: cluster.caches.clone(),
            api: cluster.connector.unlimited_client()?,
            certificate,
            held: None,
            published_at: None,
        })
    }

    pub(in crate::webhook_server) async fn keep(mut self) -> Infallible {
        let watch = |target: &CertificateTarget| {
            self.caches.open(&target.view(), Decoder::none(target.kind.clone()), Origin::Internal)
        };
        let watches = Vec::from_iter(self.targets.iter().chain([&self.secret]).map(watch));
        let mut updates = Vec::from_iter(watches.iter().map(|held| held.store.updates.subscribe()));
        // Limit the rate of rounds, because another controller may keep reverting the writes.
        let (mut rounds, mut failures) =
            (TokenBucket::new(self.api.env.now(), Duration::from_secs(1), 30), 0);
        loop {
            sleep(rounds.wait(self.api.env.now())).await;
            rounds.take(self.api.env.now());
            updates.iter_mut().for_each(|updates| updates.mark_unchanged());
            let rest = match self.round().await {
                Ok(advice) => {
                    self.certificate.report(advice, true);
                    failures = 0;
                    self.time_to_next_step()
                }
                Err(RotationError::Race) => continue,
                Err(RotationError::Failed(last_error)) => {
                    self.certificate.report(
                        Some(format!("the webhooks' certificate is not kept up: {last_error}")),
                        false,
                    );
                    failures += 1;
                    AFTER_FAILURE.delay(failures)
                }
            };
            let _ = timeout(rest, select_all(updates.iter_mut().map(|updates| Box::pin(updates.changed()))))
                .await;
        }
    }

    /// Reconciles the Secret and the bundles once. Returns a warning if a webhook points at another address.
    async fn round(&mut self) -> Result<Option<String>, RotationError> {
        let (published_at, mut found) = (self.published_at.take(), Vec::new());
        for target in &self.targets {
            found.push(self.read(target).await);
        }
        let secret = self.read(&self.secret).await?;
        let stored = secret.as_ref().map(|secret| self.keyring_in(secret)).transpose()?.flatten();

        let is_current = |keyring: &Keyring| {
            found.iter().all(|target| {
                target.as_ref().is_ok_and(|target| {
                    target.iter().all(|target| bundle::plan(target, keyring).patch.is_none())
                })
            })
        };
        let published_at =
            published_at.filter(|_| stored == self.held && stored.as_ref().is_some_and(is_current));
        let has_settled = published_at.is_some_and(|then| self.api.env.now() - then >= self.settling());
        let spec =
            CertificateSpec { hosts: &self.hosts(), lifetime: self.lifetime, now: self.certificate.now() };
        let next = Keyring::step(stored.as_ref(), self.held.as_ref(), has_settled, &spec)?;
        let stored_next = match &next {
            Some(next) => self.store(next, secret.as_ref()).await,
            None => Ok(()),
        };
        let is_new = next.is_some();
        // Serve the stored keyring even if writing its successor failed.
        let Some(keyring) = next.filter(|_| stored_next.is_ok()).or(stored) else {
            return stored_next.map(|()| None);
        };
        self.certificate.serve(&keyring.serving)?;
        self.held = Some(keyring.clone());

        let (mut published, mut advice) = (stored_next, None);
        for (target, object) in self.targets.iter().zip(found) {
            let outcome = match object {
                Ok(Some(object)) => self.publish(target, object, &keyring).await,
                Ok(None) => Ok(None),
                Err(error) => Err(error.into()),
            };
            published = published.and(outcome.map(|more| advice = more.or(advice.take())));
        }
        published?;
        self.published_at = Some(published_at.filter(|_| !is_new).unwrap_or(self.api.env.now()));
        Ok(advice)
    }

    /// Updates the bundles in `object`. Returns a warning if one of its webhooks points at another address.
    async fn publish(
        &self,
        target: &CertificateTarget,
        mut object: Value,
        keyring: &Keyring,
    ) -> Result<Option<String>, RotationError> {
        let bundle::BundlePlan { patch, leads_elsewhere } = bundle::plan(&object, keyring);
        if let Some(patch) = patch {
            object = self.write(target, Call::Patch(Patch::Merge(patch))).await?;
        }
        if let Some(patch) = bundle::disowning(&object, &self.manager()) {
            self.write(target, Call::Patch(Patch::Merge(patch))).await?;
        }
        Ok(leads_elsewhere.then(|| format!("{} {} leads to another address, so its caBundle is left alone. Unless it is another installation's, give `manifests` and the operator the same --namespace and --webhook-url", target.kind.kind, target.name)))
    }

    fn time_to_next_step(&self) -> Duration {
        match self.held.as_ref().and_then(|keyring| keyring.renewal(self.lifetime)) {
            Some(due) => {
                Duration::from_secs((due - self.certificate.now()).max(0).cast_unsigned()).min(LONGEST_SLEEP)
            }
            None => self
                .settling()
                .saturating_sub(self.published_at.map(|then| self.api.env.now() - then).unwrap_or_default()),
        }
    }

    fn settling(&self) -> Duration {
        SETTLING.min(self.lifetime / 10)
    }

    fn hosts(&self) -> BTreeSet<String> {
        [self.endpoint.service_host()]
            .into_iter()
            .chain(self.endpoint.url.as_deref().and_then(bundle::host_of))
            .collect()
    }

    fn key_of(&self, target: &CertificateTarget) -> ObjectKey {
        ObjectKey::new(target.kind.namespaced.then_some(&self.endpoint.namespace), &target.name)
    }

    fn manager(&self) -> String {
        format!("{}{}", self.endpoint.operator, crate::types::managers::CERTIFICATE)
    }

    /// Returns `None` if the Secret is empty or damaged, and may be overwritten. A Secret that belongs to someone else
    /// is an error.
    fn keyring_in(&self, secret: &Value) -> Result<Option<Keyring>, String> {
        let data = BTreeMap::<String, String>::deserialize(&secret["data"]).unwrap_or_default();
        if !data.is_empty() && secret["metadata"]["labels"][MANAGED_BY] != *self.endpoint.operator {
            return Err(format!(
                "the Secret {} is someone else's, since it lacks the label {MANAGED_BY}={}. Delete it, or mount it and pass --webhook-cert-dir",
                self.key_of(&self.secret),
                self.endpoint.operator
            ));
        }
        let text = |(name, value): (String, String)| {
            Some((name, String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?))
        };
        Ok(Keyring::read(&data.into_iter().filter_map(text).collect()))
    }

    async fn store(&self, keyring: &Keyring, secret: Option<&Value>) -> Result<(), RotationError> {
        let data = BodyFields::from_iter(
            keyring.data().into_iter().map(|(name, text)| (name, BASE64_STANDARD.encode(text).into())),
        );
        let mut fields = BodyFields::from_iter([
            ("metadata".into(), json!({"labels": {MANAGED_BY: self.endpoint.operator}})),
            ("data".into(), data.into()),
        ]);
        // Update with a merge patch, because an apply would not remove `next.key` from a Secret that was restored from
        // a backup.
        let call = match secret {
            None => Call::Patch(Patch::Apply(body::guarded(
                body::identified(fields, &self.secret.kind, &self.key_of(&self.secret)),
                None,
            ))),
            Some(secret) => {
                fields.entry("data").and_modify(|data| data["next.key"] = data["next.key"].take());
                Call::Patch(Patch::Merge(bundle::only_on(secret, fields.into())))
            }
        };
        self.write(&self.secret, call).await?;
        tracing::info!("stored the webhooks' keys in the Secret {}", self.key_of(&self.secret));
        Ok(())
    }

    /// Reads the full object from the API server. The rotator's watches only signal changes.
    async fn read(&self, target: &CertificateTarget) -> Result<Option<Value>, ClusterError> {
        let request = Request::new(Call::Get, &target.kind, &self.key_of(target));
        match self.send(&request).await {
            Err(failure) if failure.is_missing_object() => Ok(None),
            result => result.map(Some).map_err(|failure| request.error(&failure)),
        }
    }

    async fn write(&self, target: &CertificateTarget, call: Call) -> Result<Value, RotationError> {
        let is_create = matches!(call, Call::Patch(Patch::Apply(_)));
        let request = Request {
            manager: Some(self.manager().into()),
            ..Request::new(call, &target.kind, &self.key_of(target))
        };
        self.send(&request).await.map_err(|failure| match failure.code() {
            // For a create, a 404 means that the namespace is missing, which is not a race.
            Some(404) if is_create => request.error(&failure).into(),
            _ if failure.may_be_a_race() => RotationError::Race,
            _ => request.error(&failure).into(),
        })
    }

    async fn send(&self, request: &Request) -> Result<Value, Failure> {
        self.api.throttle().await;
        serde_json::from_str(&self.api.send(request, TIMEOUT).await?).map_err(Failure::undecodable_reply)
    }
}
