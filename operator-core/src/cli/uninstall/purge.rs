//! `uninstall --purge`: deletes the custom objects while the operator can still finalize them, and then their CRDs.

use std::{io::Write, sync::Arc};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;

use super::{
    Uninstall,
    objects::{FoundObject, lines},
};
use crate::{
    cli::print,
    types::{KindInfo, Source},
};

impl Uninstall<'_> {
    /// The operator's CRDs, as they are installed.
    pub(super) async fn crds(&self) -> Result<Vec<FoundObject>, String> {
        let mut installed = Vec::new();
        for name in self.operator.crds.iter().filter_map(|crd| crd.metadata.name.as_deref()) {
            let source = Source::named(KindInfo::of::<CustomResourceDefinition>(), name);
            installed.extend(self.objects.list(source, None).await?);
        }
        Ok(installed)
    }

    pub(super) async fn purge(&self, is_confirmed: bool, has_deployment: bool) -> Result<(), String> {
        let crds = self.crds().await?;
        let kinds = Vec::from_iter(crds.iter().filter_map(|crd| stored_kind(&crd.json["spec"])));
        let custom_objects = async || {
            let mut all = Vec::new();
            for kind in &kinds {
                all.extend(self.objects.all(kind).await?);
            }
            Ok::<_, String>(all)
        };
        let mut held = self.finalized_objects().await?;
        held.retain(|object| kinds.iter().any(|kind| kind.resource() == object.kind.resource()));
        if !held.is_empty()
            && self.operator.contested_lock().is_some()
            && !self.locks().await?.iter().any(|lock| super::is_held(lock, self.objects.api.env.wall_time()))
        {
            let (name, held) = (&self.operator.name, lines(&held));
            return Err(format!(
                "no replica of {name} leads, so these would never be finalized:\n{held}Start it, and run this again"
            ));
        }
        if !has_deployment && !crds.is_empty() {
            print(&format!(
                "warning: no Deployment of {} was found. If one has another name, it will lose its CRDs\n",
                self.operator.name
            ))?;
        }
        if !is_confirmed && !crds.is_empty() {
            confirm(&format!(
                "This deletes {} custom objects in all namespaces of {}, whatever they own, and these CRDs:\n{}",
                custom_objects().await?.len(),
                self.server,
                lines(&crds)
            ))?;
        }
        let remaining = async || {
            let remaining = custom_objects().await?;
            for object in remaining.iter().filter(|object| !object.is_deleting()) {
                self.delete(object).await?;
            }
            Ok(remaining)
        };
        self.objects
            .await_none(remaining, "The operator and its CRDs are untouched. See why their finalizers stay")
            .await?;
        // Wait for the children first, because the garbage collector leaves a child alone once its owner's CRD is gone.
        let remedy = "The operator and its CRDs are untouched. Check that the garbage collector runs";
        self.objects.await_none(async || self.children_of(&kinds).await, remedy).await?;
        for crd in &crds {
            self.delete(crd).await?;
        }
        self.objects
            .await_none(async || self.crds().await, "The operator is untouched. See why they stay")
            .await
    }

    async fn children_of(&self, owners: &[Arc<KindInfo>]) -> Result<Vec<FoundObject>, String> {
        let is_purged = |owner: &Value| {
            let group = owner["apiVersion"].as_str().and_then(|version| version.split('/').next());
            owners.iter().any(|kind| owner["kind"] == *kind.kind && group == Some(&kind.group))
        };
        // A child that is being deleted no longer needs the garbage collector, but may still need the operator to
        // finalize it.
        let mut children = self.finalized_objects().await?;
        for field in self.operator.specs.iter().flat_map(|spec| &spec.child_fields) {
            children.extend(
                self.objects.all(&field.kind).await?.into_iter().filter(|child| !child.is_deleting()),
            );
        }
        children.retain(|child| {
            child.json["metadata"]["ownerReferences"].as_array().into_iter().flatten().any(is_purged)
        });
        Ok(children)
    }
}

/// Returns a CRD's kind, preferring the storage version, which can be listed without conversion.
fn stored_kind(spec: &Value) -> Option<Arc<KindInfo>> {
    let served = spec["versions"].as_array()?.iter().filter(|version| version["served"] == true);
    let (version, group) =
        (served.max_by_key(|version| version["storage"] == true)?["name"].as_str()?, spec["group"].as_str()?);
    Some(Arc::new(KindInfo {
        group: group.into(),
        api_version: format!("{group}/{version}"),
        kind: spec["names"]["kind"].as_str()?.into(),
        plural: spec["names"]["plural"].as_str()?.into(),
        namespaced: spec["scope"] == "Namespaced",
    }))
}

fn confirm(consequences: &str) -> Result<(), String> {
    print(&format!("{consequences}Type yes to go on: "))?;
    let _ = std::io::stdout().flush();
    let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "yes" | "y" => Ok(()),
        _ => print("\n")
            .and(Err("that was not confirmed, so nothing is deleted. In a script, pass --yes".into())),
    }
}
