//! Points the API server at an operator's webhooks, and waits until the API server calls them.

use std::{collections::HashMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use operator_core::inspection::{Description, WebhookSetup, link::Question};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Cluster, Host, foreign::check_ours};
use crate::{
    error::{Context, Error, Result, plainly},
    naming::{self, text_at},
    objects::MANAGER,
    proxy::service::Service,
    replica::Replica,
    sandbox::random_hex,
};

const PROBE_LABEL: &str = "operator-testing/probe";

/// The webhooks of each operator. Both maps are keyed by the operator's name, which is also the name of its Service.
#[derive(Default)]
pub(super) struct Webhooks {
    services: Mutex<HashMap<String, Arc<Service>>>,
    installed: tokio::sync::Mutex<HashMap<String, Installed>>,
}

#[derive(Default)]
struct Installed {
    /// The CRDs as the operator described them, before any redirection. The same holds for `configurations`.
    crds: Vec<Value>,
    configurations: Vec<Value>,
    /// Each configuration gets a temporary probe webhook, which is removed once the API server is seen to call it.
    /// These are the values of `PROBE_LABEL` that select the probes.
    probes: Vec<String>,
    is_proven: bool,
}

impl Webhooks {
    /// Replaces each reference to an operator's Service by a URL.
    pub(super) fn redirect(&self, object: &mut Value) {
        let services = self.services.lock();
        for config in client_configs(object) {
            if let Some(service) = services.get(text_at(config, "/service/name")) {
                config["url"] = json!(format!("{}{}", service.url, text_at(config, "/service/path")));
                config.as_object_mut().map(|config| config.remove("service"));
            }
        }
    }
}

impl Cluster {
    /// Installs the operator's webhook configurations, and must be called before a replica starts. Returns the
    /// replica's `--webhook-url`, if the replica needs that flag.
    pub(super) async fn install_webhooks(&self, operator: &Description) -> Result<Option<String>> {
        let mut installed = self.webhooks.installed.lock().await;
        let configurations =
            operator.webhooks.iter().flat_map(|setup| setup.configurations.clone()).collect();
        let wanted = Installed { crds: operator.crds.clone(), configurations, ..Installed::default() };
        let url = match &operator.webhooks {
            Some(WebhookSetup { url: None, .. }) => Some(self.service_of(&operator.name).await?.url.clone()),
            _ => None,
        };
        let last = installed.entry(operator.name.clone()).or_default();
        if (&last.crds, &last.configurations) == (&wanted.crds, &wanted.configurations) {
            return Ok(url);
        }
        for dropped in last
            .configurations
            .iter()
            .filter(|old| wanted.configurations.iter().all(|new| new["kind"] != old["kind"]))
        {
            self.remove(dropped).await?;
        }
        for configuration in wanted.configurations.iter().filter(|_| !matches!(self.host, Host::Local(_))) {
            self.stored(configuration).await?.iter().try_for_each(check_ours)?;
        }
        *last = wanted;
        let Some(setup) = &operator.webhooks else { return Ok(None) };
        for crd in operator.crds.iter().filter(|crd| crd["spec"]["conversion"].is_object()) {
            self.redirect_conversion(crd, setup).await?;
        }
        for mut configuration in last.configurations.clone() {
            let (probe, base) = (random_hex::<8>()?, url.as_ref().or(setup.url.as_ref()));
            configuration["webhooks"]
                .as_array_mut()
                .into_iter()
                .for_each(|webhooks| webhooks.extend(base.map(|base| probe_webhook(&probe, base))));
            self.apply(&trusting(configuration, setup)?).await?;
            last.probes.push(probe);
        }
        Ok(url)
    }

    /// For `cargo operator dev`: removes the webhooks, which would block writes once the operator has stopped. A CRD
    /// that needs a conversion webhook then serves only its storage version.
    #[doc(hidden)]
    pub async fn remove_webhooks(&self) -> Result {
        let installed = std::mem::take(&mut *self.webhooks.installed.lock().await);
        let mut unconverted = Vec::new();
        for Installed { crds, configurations, .. } in installed.into_values() {
            for configuration in &configurations {
                if self.stored(configuration).await?.is_some() {
                    self.remove(configuration).await?;
                }
            }
            for crd in crds.iter().filter(|crd| crd["spec"]["conversion"].is_object()) {
                let Some(mut stored) = self.stored(crd).await? else { continue };
                // Without conversion, an object that is stored in another version would be read wrongly.
                if stored["status"]["storedVersions"].as_array().is_some_and(|versions| versions.len() == 1) {
                    let mut versions = stored["spec"]["versions"].take();
                    versions
                        .as_array_mut()
                        .into_iter()
                        .flatten()
                        .for_each(|version| version["served"] = version["storage"].clone());
                    let patch = json!({"spec": {"versions": versions, "conversion": {"strategy": "None", "webhook": null}}});
                    let (api, parameters) = (
                        self.api::<CustomResourceDefinition>(),
                        PatchParams { field_manager: Some(MANAGER.into()), ..Default::default() },
                    );
                    api.patch(text_at(crd, "/metadata/name"), &parameters, &Patch::Merge(patch)).await?;
                } else {
                    unconverted.push(text_at(crd, "/metadata/name").to_owned());
                }
            }
        }
        let refusal = || {
            Error(format!(
                "{} has objects in several versions, so its conversion webhook stays",
                unconverted.join(", ")
            ))
        };
        unconverted.is_empty().then_some(()).ok_or_else(refusal)
    }

    /// Waits until `replica` serves its webhooks, and the API server calls them.
    pub(super) async fn await_webhooks(&self, replica: &Replica) -> Result {
        let (operator, Some(setup)) = (replica.description(), &replica.description().webhooks) else {
            return Ok(());
        };
        let serves = async || {
            let status = replica.ask(Question::Status(Vec::new())).await.unwrap_or_default();
            Ok(status
                .webhook_address
                .filter(|_| status.is_trusted)
                .ok_or_else(|| "its certificate is not in place".into()))
        };
        let address = self.wait(&format!("{replica} serves its webhooks"), serves).await?;
        if let Some(service) =
            self.webhooks.services.lock().get(&operator.name).filter(|_| setup.url.is_none())
        {
            service.add(replica.clone(), address);
        }
        let mut installed = self.webhooks.installed.lock().await;
        let Some(installed) = installed.get_mut(&operator.name).filter(|installed| !installed.is_proven)
        else {
            return Ok(());
        };
        for probe in &installed.probes {
            self.await_probe(probe).await?;
        }
        for configuration in &installed.configurations {
            self.apply(&trusting(configuration.clone(), setup)?).await?;
        }
        if operator.crds.iter().any(|crd| crd["spec"]["conversion"].is_object()) {
            self.await_news_of_crds().await?;
        }
        installed.is_proven = true;
        Ok(())
    }

    async fn service_of(&self, operator: &str) -> Result<Arc<Service>> {
        if !matches!(self.host, Host::Local(_)) {
            return Err(Error(format!(
                "{operator} has webhooks, and the API server of an existing cluster may not reach this machine's loopback. \
                 Give the operator a --webhook-url that it does reach, or use a local cluster"
            )));
        }
        let new = Service::open().await?;
        Ok(self.webhooks.services.lock().entry(operator.into()).or_insert(new.into()).clone())
    }

    /// Points the installed CRD's conversion webhook at the operator. If the test supplied its own CRD without a
    /// conversion webhook, that CRD is left unchanged.
    async fn redirect_conversion(&self, crd: &Value, setup: &WebhookSetup) -> Result {
        let [api_version, kind, name] = naming::identity(crd)?;
        let found = self.objects.api(api_version, kind, None).await?.get_opt(name).await?;
        if let Some(found) = found.filter(|found| found.data["spec"]["conversion"]["strategy"] == "Webhook") {
            let metadata = json!({"name": name, "labels": found.metadata.labels, "annotations": found.metadata.annotations});
            let mut redirected = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": found.data["spec"]});
            redirected["spec"]["conversion"] = crd["spec"]["conversion"].clone();
            self.apply(&trusting(redirected, setup)?).await?;
        }
        Ok(())
    }

    /// Sends dry-run requests until the API server calls the probe webhook. The operator does not serve the probe's
    /// path, so a 404 proves that the API server has loaded the configuration and trusts the certificate.
    async fn await_probe(&self, probe: &str) -> Result {
        let api = self.objects.api("v1", "LimitRange", None).await?;
        let object =
            serde_json::from_value(json!({"metadata": {"name": "probe", "labels": {PROBE_LABEL: probe}}}))?;
        let is_called = async || {
            Ok(
                match api
                    .create(&PostParams { dry_run: true, field_manager: None }, &object)
                    .await
                    .map_err(plainly)
                {
                    Err(error)
                        if error.contains(probe)
                            && error.contains("could not find the requested resource") =>
                    {
                        Ok(())
                    }
                    Err(error) => Err(error),
                    Ok(_) => Err("it has yet to load their configuration".into()),
                },
            )
        };
        self.wait("the API server calls the webhooks", is_called).await
    }

    /// Waits until the API server has seen the `caBundle` of each CRD. The API server learns of all CRDs through one
    /// watch, so it is enough to create a temporary CRD and wait until that CRD is served.
    async fn await_news_of_crds(&self) -> Result {
        let group = format!("probe-{}.operator-testing.example", random_hex::<4>()?);
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("probes.{group}")},
            "spec": {"group": group, "scope": "Cluster", "names": {"kind": "Probe", "plural": "probes"}, "versions": [version]},
        });
        self.objects.apply(&crd).await?;
        self.remove(&crd).await?;
        self.wait_until_gone::<CustomResourceDefinition>(text_at(&crd, "/metadata/name")).await
    }

    async fn remove(&self, object: &Value) -> Result {
        let [api_version, kind, name] = naming::identity(object)?;
        self.objects.api(api_version, kind, None).await?.delete(name, &DeleteParams::default()).await?;
        Ok(())
    }
}

fn probe_webhook(probe: &str, base: &str) -> Value {
    json!({
        "name": format!("{probe}.operator-testing.example"),
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": format!("{base}/probe")},
        "objectSelector": {"matchLabels": {PROBE_LABEL: probe}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["limitranges"]}],
        "sideEffects": "None",
    })
}

/// If the operator reads its certificate from mounted files, sets the `caBundle` in `object` as cert-manager would.
fn trusting(mut object: Value, setup: &WebhookSetup) -> Result<Value> {
    let Some(folder) = &setup.cert_dir else { return Ok(object) };
    let bundle = std::fs::read(folder.join("ca.crt")).or_else(|_| std::fs::read(folder.join("tls.crt")));
    let bundle = BASE64_STANDARD
        .encode(bundle.cannot(format_args!("read ca.crt or tls.crt in {}", folder.display()))?);
    client_configs(&mut object).into_iter().for_each(|config| config["caBundle"] = json!(bundle));
    Ok(object)
}

fn client_configs(object: &mut Value) -> Vec<&mut Value> {
    let webhooks = match text_at(object, "/kind") {
        "CustomResourceDefinition" => Vec::from_iter(object.pointer_mut("/spec/conversion/webhook")),
        "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => {
            object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten().collect()
        }
        _ => Vec::new(),
    };
    webhooks
        .into_iter()
        .filter_map(|webhook| webhook.get_mut("clientConfig").filter(|config| config.is_object()))
        .collect()
}
