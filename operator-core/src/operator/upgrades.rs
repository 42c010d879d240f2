//! The settings of an [`Operator`] that concern its own upgrades.

use std::sync::Arc;

use k8s_openapi::{
    api::coordination::v1::Lease,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::Operator;
use crate::{
    client::{ApiClient, Connector},
    install::compatibility::lacking_fields,
    term::restarts::RestartLimit,
    types::{Action, KindInfo, Need, Selectors, Source, Verb, View},
};

impl Operator {
    /// What `--version` prints and the metric `operator_build_info` shows. The default is the version of the crate that
    /// defines the first controller.
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    /// Limits how many Deployments, StatefulSets and DaemonSets restart at once while their owners have not been
    /// edited, as after an upgrade of the operator. The next one restarts when an earlier one is ready again. Until
    /// then, its `apply` makes the hook wait. The default is 0, which means no limit.
    pub fn max_concurrent_restarts(self, max_concurrent_restarts: usize) -> Self {
        Self { max_concurrent_restarts, ..self }
    }

    pub(crate) fn version_text(&self) -> &str {
        self.version.as_deref().unwrap_or("unknown")
    }

    /// The name of the Lease that lists the workloads which are restarting.
    pub(crate) fn restarts_lease(&self) -> String {
        format!("{}-restarts", self.candidacy.lock.name)
    }

    pub(super) fn restart_limit(&self) -> Option<Arc<RestartLimit>> {
        let limit = self.max_concurrent_restarts;
        (limit > 0).then(|| Arc::new(RestartLimit::new(limit, self.restarts_lease(), self.version_text())))
    }

    pub(super) fn pacing_needs(&self) -> Vec<Need> {
        let kind = KindInfo::of::<Lease>();
        let named = Source::named(kind.clone(), &self.restarts_lease());
        // A right to create cannot be limited to a name.
        let any = Source { kind, selectors: Selectors::default(), metadata_only: false };
        let need =
            |source, verbs: &[Verb]| Need::Within(View::in_own_namespace(source), Action::on_object(verbs));
        match self.max_concurrent_restarts {
            0 => Vec::new(),
            _ => vec![need(named, &[Verb::Get, Verb::Update]), need(any, &[Verb::Create])],
        }
    }

    pub(super) fn pacing_problem(&self) -> Option<String> {
        (self.max_concurrent_restarts > 0 && self.uses_members())
            .then(|| "restarts cannot be paced in member clusters. Remove `max_concurrent_restarts`".into())
    }

    /// The operator's own CRDs whose kinds it watches. Its role lets it read only those.
    pub(crate) fn watched_crds(&self) -> Vec<Value> {
        let is_watched = |crd: &Value| {
            let mut needs = self.declarations.needs.iter();
            needs.any(|need| matches!(need, Need::Watch(view) if crd["metadata"]["name"] == view.source.kind.to_string()))
        };
        self.installed_crds("").into_iter().filter(is_watched).collect()
    }

    /// Starts a task that warns of each installed CRD that lacks fields which this binary's types have.
    pub(crate) fn warn_of_older_crds(&self, connector: &Connector) -> Option<AbortOnDropHandle<()>> {
        let (crds, api) = (self.watched_crds(), connector.unlimited_client().ok()?);
        let warn = async move {
            for crd in crds {
                match lack_of_installed(&api, &crd).await {
                    Ok(lack) => lack.iter().for_each(|lack| tracing::warn!("{lack}")),
                    Err(error) => tracing::debug!("{error}"),
                }
            }
        };
        Some(AbortOnDropHandle::new(connector.env.spawn(warn)))
    }
}

/// Returns a message if the installed copy of `crd` lacks some of its fields.
pub(crate) async fn lack_of_installed(api: &ApiClient, crd: &Value) -> Result<Option<String>, String> {
    let name = crd["metadata"]["name"].as_str().unwrap_or_default();
    let installed = api.installed_crd(name).await.map_err(|failure| {
        let kind = KindInfo::of::<CustomResourceDefinition>();
        failure.to_error(format_args!("compare the CRD {name}"), &kind).to_string()
    })?;
    let fields = installed.map(|installed| lacking_fields(&installed, crd)).unwrap_or_default();
    Ok((!fields.is_empty()).then(|| {
        let fields = fields.join(", ");
        format!("the installed CRD {name} lacks {fields}, so the cluster cannot store that. Apply the output of `crds`")
    }))
}
