//! Keeping the keyring in its Secret, and its bundle in the webhook configurations and the CRDs.
//!
//! Every replica does this, with no lock. Each write lands only on the version that was read, so the replicas
//! agree. The Secret is read after the others, so no replica can put an older bundle back.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::select_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Holding,
    keyring::{Keyring, Wish},
    now,
};
use crate::{
    cache::{catalog::Caches, entry::Decoder, feed::Origin, record::Record},
    client::http::HttpApi,
    context::reader::Reader,
    install::webhooks::Wiring,
    vocabulary::{allowance::Allowance, backoff::Backoff, key::ObjectKey},
    webhook::declared::Holder,
    write::{
        api::{Api, Call, Request},
        body::{self, Fields},
    },
};

const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long each step of a rotation is left to settle, or a tenth of the lifetime if that is less.
const SETTLING: Duration = Duration::from_mins(1);
/// A timer does not follow a clock that is set, or a machine that sleeps.
const LONGEST_REST: Duration = Duration::from_hours(1);
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

pub(in crate::webhook) struct Keeper {
    wiring: Wiring,
    secret: Holder,
    holders: Vec<Holder>,
    lifetime: Duration,
    caches: Arc<Caches>,
    api: HttpApi,
    holding: Holding,
    held: Option<Keyring>,
    /// Since when every bundle has been that of `held`.
    published_at: Option<Instant>,
}

enum Setback {
    /// Another replica was quicker.
    Race,
    Trouble(String),
}

impl<E: ToString> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Trouble(error.to_string())
    }
}

impl Keeper {
    pub(in crate::webhook) fn new(
        wiring: Wiring,
        holders: Vec<Holder>,
        lifetime: Duration,
        caches: Arc<Caches>,
        api: HttpApi,
        holding: Holding,
    ) -> Self {
        Self {
            secret: Holder::of_certificate(&wiring),
            wiring,
            holders,
            lifetime,
            caches,
            api,
            holding,
            held: None,
            published_at: None,
        }
    }

    pub(in crate::webhook) async fn keep(mut self) -> Infallible {
        let watch = |holder: &Holder| {
            self.caches.open(&holder.view(), Decoder::none(holder.kind.clone()), Origin::Internal)
        };
        let watches = Vec::from_iter(self.holders.iter().chain([&self.secret]).map(watch));
        let mut ticks = Vec::from_iter(watches.iter().map(|held| held.store.ticks.subscribe()));
        // Something else may keep undoing the work.
        let (mut rounds, mut failures) =
            (Allowance::new(Instant::now().into_std(), Duration::from_secs(1), 30), 0);
        loop {
            sleep(rounds.wait(Instant::now().into_std())).await;
            rounds.take(Instant::now().into_std());
            ticks.iter_mut().for_each(|ticks| ticks.mark_unchanged());
            let rest = match self.round().await {
                Ok(advice) => {
                    self.holding.report(advice, true);
                    failures = 0;
                    self.time_to_next_step()
                }
                Err(Setback::Race) => continue,
                Err(Setback::Trouble(trouble)) => {
                    self.holding
                        .report(Some(format!("the webhooks' certificate is not kept up: {trouble}")), false);
                    failures += 1;
                    AFTER_FAILURE.delay(failures)
                }
            };
            let _ = timeout(rest, select_all(ticks.iter_mut().map(|ticks| Box::pin(ticks.changed())))).await;
        }
    }

    /// Says if the API server is led elsewhere.
    async fn round(&mut self) -> Result<Option<String>, Setback> {
        let (caches, api, published_at) = (self.caches.clone(), self.api.clone(), self.published_at.take());
        let (reader, mut found) = (Reader { caches: &caches, api: &api, run: None }, Vec::new());
        for holder in &self.holders {
            found.push(reader.read_live(&holder.kind, &ObjectKey::new(None, &holder.name)).await);
        }
        let secret = reader.read_live(&self.secret.kind, &self.secret_key()).await?;
        let stored = secret.as_deref().map(|secret| self.keyring_in(secret)).transpose()?.flatten();

        let is_current = |keyring: &Keyring| {
            found.iter().all(|holder| {
                holder.as_ref().is_ok_and(|record| {
                    record.iter().all(|record| self.plan(record, keyring).patch.is_none())
                })
            })
        };
        let published_at =
            published_at.filter(|_| stored == self.held && stored.as_ref().is_some_and(is_current));
        let has_settled = published_at.is_some_and(|then| then.elapsed() >= self.settling());
        let wish = Wish { hosts: &self.hosts(), lifetime: self.lifetime, now: now() };
        let next = Keyring::step(stored.as_ref(), self.held.as_ref(), has_settled, &wish)?;
        let stored_next = match &next {
            Some(next) => self.store(next, secret.as_deref()).await,
            None => Ok(()),
        };
        let is_new = next.is_some();
        // What is stored is served, even if it cannot be renewed.
        let Some(keyring) = next.filter(|_| stored_next.is_ok()).or(stored) else {
            return stored_next.map(|()| None);
        };
        self.holding.serve(&keyring.serving)?;
        self.held = Some(keyring.clone());

        let (mut published, mut advice) = (stored_next, None);
        for (holder, record) in self.holders.iter().zip(found) {
            let plan =
                record.map(|record| record.map(|record| self.plan(&record, &keyring)).unwrap_or_default());
            let title = format!("{} {}", holder.kind.kind, holder.name);
            if plan.as_ref().is_ok_and(|plan| plan.leads_elsewhere) {
                advice = Some(format!(
                    "{title} leads to another address, so its caBundle is left alone. Give `manifests` and the operator the same --namespace and --webhook-url"
                ));
            }
            published = published.and(match plan.map(|plan| plan.patch) {
                Ok(Some(patch)) => {
                    self.send(holder, ObjectKey::new(None, &holder.name), Call::MergePatch(patch)).await
                }
                Ok(None) => Ok(()),
                Err(error) => Err(error.into()),
            });
        }
        published?;
        self.published_at = Some(published_at.filter(|_| !is_new).unwrap_or_else(Instant::now));
        Ok(advice)
    }

    fn time_to_next_step(&self) -> Duration {
        match self.held.as_ref().and_then(|keyring| keyring.renewal(self.lifetime)) {
            Some(due) => Duration::from_secs((due - now()).max(0).cast_unsigned()).min(LONGEST_REST),
            None => self
                .settling()
                .saturating_sub(self.published_at.map(|then| then.elapsed()).unwrap_or_default()),
        }
    }

    fn settling(&self) -> Duration {
        SETTLING.min(self.lifetime / 10)
    }

    fn hosts(&self) -> BTreeSet<String> {
        let Wiring { operator, namespace, url, .. } = &self.wiring;
        [format!("{operator}.{namespace}.svc")].into_iter().chain(url.as_deref().and_then(host_of)).collect()
    }

    fn secret_key(&self) -> ObjectKey {
        ObjectKey::new(Some(&self.wiring.namespace), &self.secret.name)
    }

    /// `None` for one that is ours to write afresh.
    fn keyring_in(&self, secret: &Record) -> Result<Option<Keyring>, String> {
        let data: BTreeMap<String, String> = secret.field(&["data"]).unwrap_or_default();
        if !data.is_empty() && secret.labels().get(MANAGED_BY) != Some(&self.wiring.operator) {
            return Err(format!(
                "the Secret {} is someone else's, since it lacks the label {MANAGED_BY}={}. Delete it, or mount it and pass --webhook-cert-dir",
                secret.key, self.wiring.operator
            ));
        }
        let text = |(name, value): (String, String)| {
            Some((name, String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?))
        };
        Ok(Keyring::read(&data.into_iter().filter_map(text).collect()))
    }

    async fn store(&self, keyring: &Keyring, secret: Option<&Record>) -> Result<(), Setback> {
        let data = Fields::from_iter(
            keyring.data().into_iter().map(|(name, text)| (name, BASE64_STANDARD.encode(text).into())),
        );
        let mut fields = Fields::from_iter([
            ("metadata".into(), json!({"labels": {MANAGED_BY: self.wiring.operator}})),
            ("data".into(), data.into()),
        ]);
        // An apply would not remove a key from a Secret that was restored from a backup.
        let call = match secret {
            None => Call::Apply(body::guarded(
                body::identified(fields, &self.secret.kind, &self.secret_key()),
                None,
            )),
            Some(secret) => {
                fields.entry("data").and_modify(|data| data["next.key"] = data["next.key"].take());
                Call::MergePatch(body::guarded(fields, Some(secret)))
            }
        };
        self.send(&self.secret, self.secret_key(), call).await?;
        tracing::info!("stored the webhooks' keys in the Secret {}", self.secret_key());
        Ok(())
    }

    /// What it takes for a configuration or a CRD to trust `keyring`. A merge patch replaces the whole list of
    /// webhooks, and comes to own only what it changes.
    fn plan(&self, holder: &Record, keyring: &Keyring) -> Plan {
        let (bundle, hosts) = (BASE64_STANDARD.encode(keyring.bundle()), keyring.hosts());
        let (mut is_stale, mut leads_elsewhere) = (false, false);
        let mut trust = |webhook: &mut Value| {
            let Some(config) = webhook.get_mut("clientConfig").filter(|config| config.is_object()) else {
                return;
            };
            let service =
                ["name", "namespace"].map(|field| config["service"][field].as_str().unwrap_or_default());
            let host =
                config["url"].as_str().map_or(Some(format!("{}.{}.svc", service[0], service[1])), host_of);
            if !host.is_some_and(|host| hosts.contains(&host)) {
                leads_elsewhere = true;
            } else if config["caBundle"] != *bundle {
                (config["caBundle"], is_stale) = (json!(bundle), true);
            }
        };
        let (name, value) = match holder.field::<Vec<Value>>(&["webhooks"]) {
            Some(mut webhooks) => {
                webhooks.iter_mut().for_each(trust);
                ("webhooks", json!(webhooks))
            }
            None => {
                let mut webhook = holder.field(&["spec", "conversion", "webhook"]).unwrap_or_default();
                trust(&mut webhook);
                ("spec", json!({"conversion": {"webhook": webhook}}))
            }
        };
        Plan {
            patch: is_stale.then(|| body::guarded(Fields::from_iter([(name.into(), value)]), Some(holder))),
            leads_elsewhere,
        }
    }

    async fn send(&self, holder: &Holder, key: ObjectKey, call: Call) -> Result<(), Setback> {
        let is_create = matches!(call, Call::Apply(_));
        let manager = Some(format!("{}/webhook-certificate", self.wiring.operator).into());
        let request = Request { manager, ..Request::new(call, &holder.kind, &key) };
        self.api.admit().await;
        match self.api.send(&request, WRITE_TIMEOUT).await {
            Ok(_) => Ok(()),
            // To a create, a 404 is about the namespace.
            Err(failure) if failure.may_be_a_race() && !(is_create && failure.code() == Some(404)) => {
                Err(Setback::Race)
            }
            Err(failure) => Err(request.error(&failure).into()),
        }
    }
}

#[derive(Default)]
struct Plan {
    patch: Option<Value>,
    leads_elsewhere: bool,
}

/// As a certificate spells it.
fn host_of(url: &str) -> Option<String> {
    let host = url.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).to_lowercase();
    Some(host.parse::<IpAddr>().map_or(host, |address| address.to_string()))
}
