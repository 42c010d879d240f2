//! Checks that protect the CRDs, webhooks and objects of an existing cluster from being overwritten.

use serde_json::Value;

use super::{Cluster, Host};
use crate::{
    error::{Error, Result},
    naming::{self, text_at},
    objects::MANAGER,
};

const MOST_NAMED: usize = 5;

impl Cluster {
    /// Fails if applying `crd` would damage an installed CRD that this test did not create.
    pub(super) async fn check_replaceable(&self, crd: &Value) -> Result {
        let name = text_at(crd, "/metadata/name");
        if matches!(self.host, Host::Local(_) | Host::InMemory(_))
            || self.created_crds.lock().iter().any(|created| created == name)
        {
            return Ok(());
        }
        let Some(installed) = self.stored(crd).await? else {
            self.created_crds.lock().push(name.into());
            return Ok(());
        };
        let [had_webhook, has_webhook] =
            [&installed, crd].map(|crd| crd["spec"]["conversion"]["strategy"] == "Webhook");
        let mut lost = lost_from(&installed["spec"], &crd["spec"]);
        // Only `cargo operator dev` removes a conversion webhook afterwards, so a test must not add one.
        lost.extend(
            (has_webhook && !had_webhook && !matches!(self.host, Host::AsFound))
                .then(|| "the conversion".into()),
        );
        if lost.is_empty() {
            return if had_webhook { check_ours(&installed) } else { Ok(()) };
        }
        let others = lost.len().checked_sub(MOST_NAMED + 1).map(|others| format!("{} more", others + 1));
        let lost = Vec::from_iter(lost.into_iter().take(MOST_NAMED).chain(others)).join(", ");
        Err(Error(format!(
            "the cluster's CRD {name} is left as it is, because the new one lacks or changes {lost}, and stored objects \
             depend on that. Use a local cluster, or apply the CRD yourself if that data can go"
        )))
    }

    /// Installs other projects' CRDs. An existing cluster keeps those that it has, since a controller may rely on them.
    #[doc(hidden)]
    pub async fn install_external_crds(&self, crds: &[Value]) -> Result {
        for crd in crds {
            if matches!(self.host, Host::Local(_)) || self.stored(crd).await?.is_none() {
                self.apply(crd).await?;
            }
        }
        Ok(())
    }

    /// For `cargo operator dev`: fails if the object already exists, unless an earlier `dev` session applied it.
    #[doc(hidden)]
    pub async fn check_not_foreign(&self, object: &Value) -> Result {
        let Some(stored) = self.stored(object).await? else { return Ok(()) };
        let mut entries = stored["metadata"]["managedFields"].as_array().into_iter().flatten();
        let refusal = || {
            Error(
                "the cluster has an object of that name already, which is left as it is. Rename the sample"
                    .into(),
            )
        };
        entries.any(|entry| entry["manager"] == MANAGER).then_some(()).ok_or_else(refusal)
    }

    /// Returns `object` as the cluster stores it, or `None` if the cluster has no such object.
    pub(super) async fn stored(&self, object: &Value) -> Result<Option<Value>> {
        let [api_version, kind, name] = naming::identity(object)?;
        let stored = self
            .objects
            .api(api_version, kind, object["metadata"]["namespace"].as_str())
            .await?
            .get_opt(name)
            .await?;
        stored.map(|stored| naming::to_json(&stored)).transpose()
    }
}

/// Fails if another field manager has set up the webhook in `stored`. The webhooks of a deployed operator must not be
/// redirected to this machine.
pub(super) fn check_ours(stored: &Value) -> Result {
    let entries = stored["metadata"]["managedFields"].as_array().into_iter().flatten();
    let managers = entries
        .filter(|entry| entry["fieldsV1"].to_string().contains("f:clientConfig"))
        .map(|entry| text_at(entry, "/manager"));
    match managers
        .into_iter()
        .find(|manager| *manager != MANAGER && !manager.ends_with("/webhook-certificate"))
    {
        Some(manager) => Err(Error(format!(
            "the {} {} is left as it is, because {manager:?} has set up its webhook, probably for a deployed operator. \
             Use a local cluster, or uninstall that operator",
            text_at(stored, "/kind"),
            text_at(stored, "/metadata/name"),
        ))),
        None => Ok(()),
    }
}

/// Lists the versions and fields that the CRD spec `installed` has, and that the CRD spec `new` drops or changes.
fn lost_from(installed: &Value, new: &Value) -> Vec<String> {
    let versions = |spec: &Value| spec["versions"].as_array().cloned().unwrap_or_default();
    let mut lost = Vec::new();
    for version in versions(installed) {
        let name = text_at(&version, "/name");
        match versions(new).iter().find(|new| new["name"] == name) {
            Some(new) if version["storage"] == true && new["storage"] != true => {
                lost.push("the stored version".into())
            }
            Some(new) => lost_fields(
                &version["schema"]["openAPIV3Schema"],
                &new["schema"]["openAPIV3Schema"],
                &format!("{name} "),
                &mut lost,
            ),
            None => lost.push(format!("the version {name}")),
        }
    }
    lost
}

fn lost_fields(installed: &Value, new: &Value, path: &str, lost: &mut Vec<String>) {
    let keeps_anything = |schema: &Value| schema["x-kubernetes-preserve-unknown-fields"] == true;
    if (keeps_anything(installed) && !keeps_anything(new))
        || new.get("type").is_some_and(|type_| *type_ != installed["type"])
    {
        return lost.push(path.trim().into());
    }
    let fields = installed["properties"].as_object().into_iter().flatten();
    // The API server keeps these top-level fields whatever the schema says.
    let fields = fields.filter(|(name, _)| {
        !(path.ends_with(' ') && ["apiVersion", "kind", "metadata"].contains(&name.as_str()))
    });
    let fields = fields.map(|(name, field)| {
        (format!("{path}.{name}"), field, new["properties"].get(name).or(new.get("additionalProperties")))
    });
    let others = ["items", "additionalProperties"]
        .into_iter()
        .filter_map(|key| Some((format!("{path}[*]"), installed.get(key)?, new.get(key))));
    for (path, installed, successor) in fields.chain(others) {
        match successor {
            Some(successor) => lost_fields(installed, successor, &path, lost),
            None if keeps_anything(new) => {}
            None => lost.push(path),
        }
    }
}
