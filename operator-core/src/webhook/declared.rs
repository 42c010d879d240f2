//! The webhooks that an operator has declared, and the paths, configurations and rights that follow from them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::BoxFuture;
use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde_json::Value;

use super::conversion::Conversion;
use crate::{
    cache::StoreId,
    context::AdmissionCx,
    install::{AdmissionPhase, AdmissionRule, WebhookEndpoint},
    types::{Action, KindInfo, Need, Result, Verb, View},
};

/// The objects of an AdmissionReview, as JSON. In a deletion, `new` is the object that is being deleted.
#[derive(Clone, Copy)]
pub(crate) struct ReviewedObjects<'a> {
    pub(crate) new: &'a str,
    pub(crate) old: Option<&'a str>,
}

/// Decodes the objects and calls the hook. Returns a JSON Patch if the hook changed the object.
pub(crate) type AdmissionCall = Box<
    dyn for<'a> Fn(&'a AdmissionCx, ReviewedObjects<'a>) -> BoxFuture<'a, Result<Option<Vec<u8>>>>
        + Send
        + Sync,
>;

pub(crate) struct Admission {
    pub(crate) rule: AdmissionRule,
    /// The stores that the hook can read, each with whether it is required.
    pub(crate) stores: BTreeMap<StoreId, bool>,
    pub(crate) call: AdmissionCall,
}

#[derive(Default)]
pub(crate) struct Webhooks {
    pub(crate) admissions: Vec<Admission>,
    pub(crate) conversions: Vec<Conversion>,
}

/// An object that holds the certificate or a `caBundle`. Only the certificate's Secret is namespaced, and it lives in
/// the operator's namespace.
pub(crate) struct CertificateTarget {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) name: String,
}

impl CertificateTarget {
    pub(crate) fn of_certificate(endpoint: &WebhookEndpoint) -> Self {
        Self { kind: KindInfo::of::<Secret>(), name: endpoint.secret_name() }
    }

    pub(crate) fn view(&self) -> View {
        View::named(self.kind.clone(), &self.name)
    }
}

impl Webhooks {
    pub(crate) fn is_empty(&self) -> bool {
        self.admissions.is_empty() && self.conversions.is_empty()
    }

    /// Adds the hook, and returns `false` if its controller already has a hook with the same phase and name.
    pub(crate) fn add(&mut self, admission: Admission) -> bool {
        let name = |Admission { rule, .. }: &Admission| (rule.phase, rule.controller, rule.hook.clone());
        let is_free = self.admissions.iter().all(|other| name(other) != name(&admission));
        self.admissions.push(admission);
        is_free
    }

    /// Returns the URL paths of a hook. The first goes into the webhook configuration. That is controller-runtime's
    /// path, unless several hooks would share it, so that no upgrade routes a request to the wrong hook.
    pub(crate) fn paths_of(&self, rule: &AdmissionRule) -> Vec<String> {
        let usual = |AdmissionRule { phase, view, .. }: &AdmissionRule| {
            let kind = &view.source.kind;
            let group = kind.group.replace('.', "-");
            format!("/{}-{group}-{}-{}", phase.name(), kind.version(), kind.kind.to_lowercase())
        };
        let is_alone = self.admissions.iter().filter(|other| usual(&other.rule) == usual(rule)).count() == 1;
        let qualified = format!("{}/{}/{}", usual(rule), rule.controller, rule.hook);
        if is_alone { vec![usual(rule), qualified] } else { vec![qualified] }
    }

    pub(crate) fn add_conversion(&mut self, conversion: Conversion) -> Result<(), String> {
        if self.conversions.iter().any(|known| known.served == conversion.served) {
            let (kind, version) = (&conversion.served, conversion.served.version());
            return Err(format!(
                "{kind} has the version {version} twice. Remove one call of `Operator::crd_version`"
            ));
        }
        self.conversions.push(conversion);
        Ok(())
    }

    pub(crate) fn converted_crds(&self) -> Vec<String> {
        BTreeSet::from_iter(self.conversions.iter().map(|conversion| conversion.stored.to_string()))
            .into_iter()
            .collect()
    }

    pub(crate) fn configurations(&self, endpoint: &WebhookEndpoint) -> Vec<Value> {
        endpoint.configurations(&Vec::from_iter(
            self.admissions
                .iter()
                .filter_map(|Admission { rule, .. }| Some((self.paths_of(rule).into_iter().next()?, rule))),
        ))
    }

    pub(crate) fn bundle_targets(&self, endpoint: &WebhookEndpoint) -> Vec<CertificateTarget> {
        let crds = endpoint.converted.iter().map(|name| CertificateTarget {
            kind: KindInfo::of::<CustomResourceDefinition>(),
            name: name.clone(),
        });
        let phases = AdmissionPhase::ALL
            .into_iter()
            .filter(|phase| self.admissions.iter().any(|admission| admission.rule.phase == *phase));
        let kinds = phases.map(|phase| match phase {
            AdmissionPhase::Mutate => KindInfo::of::<MutatingWebhookConfiguration>(),
            AdmissionPhase::Validate => KindInfo::of::<ValidatingWebhookConfiguration>(),
        });
        crds.chain(kinds.map(|kind| CertificateTarget { kind, name: endpoint.configuration_name() }))
            .collect()
    }

    /// Returns what the operator needs in order to manage its own certificate. The Secret is created by a server-side
    /// apply, so even `create` can be restricted to one name.
    pub(crate) fn needs(&self, endpoint: &WebhookEndpoint) -> Vec<Need> {
        if self.is_empty() || endpoint.has_mounted_files {
            return Vec::new();
        }
        let secret = CertificateTarget::of_certificate(endpoint);
        let keeping = Action::on_object(&[Verb::Get, Verb::List, Verb::Watch, Verb::Patch]);
        let creating = Need::Within(secret.view(), Action::on_object(&[Verb::Create]));
        let targets = self.bundle_targets(endpoint).into_iter().chain([secret]);
        targets.map(|target| Need::Within(target.view(), keeping.clone())).chain([creating]).collect()
    }
}
