//! Applying and reading objects of any kind, given as JSON.

use std::{collections::HashMap, time::Instant};

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    core::TypeMeta,
    discovery::Scope,
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    error::{Context, Error, Result},
    wait::{PATIENCE, pause},
};

const MANAGER: &str = "operator-testing";

pub(super) struct Objects {
    client: Client,
    kinds: Mutex<HashMap<GroupVersionKind, (ApiResource, Scope)>>,
}

impl Objects {
    pub(super) fn new(client: Client) -> Self {
        Self { client, kinds: Mutex::default() }
    }

    pub(super) async fn apply(&self, object: &Value) -> Result<Value> {
        let (api, name, title) = self.locate(object).await?;
        let applied = api
            .patch(name, &PatchParams::apply(MANAGER).force().validation_strict(), &Patch::Apply(object))
            .await;
        serde_json::to_value(applied.map_err(plainly).cannot(format_args!("apply {title}"))?)
            .cannot("read a reply")
    }

    /// Applies a CRD, and waits until each of its versions is served.
    pub(super) async fn install_crd(&self, crd: &Value) -> Result<()> {
        let crd = self.apply(crd).await?;
        let text = |pointer| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let versions = crd["spec"]["versions"].as_array().into_iter().flatten();
        for version in versions
            .filter(|version| version["served"] == true)
            .filter_map(|version| version["name"].as_str())
        {
            let kind = GroupVersionKind::gvk(text("/spec/group"), version, text("/spec/names/kind"));
            let began = Instant::now();
            while let Err(error) = self.discover(&kind).await {
                if began.elapsed() > PATIENCE {
                    return Err(error);
                }
                tokio::time::sleep(pause(began, Instant::now())).await;
            }
        }
        Ok(())
    }

    async fn locate<'a>(&self, object: &'a Value) -> Result<(Api<DynamicObject>, &'a str, String)> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let (Some(api_version), Some(kind), Some(name)) =
            (text("/apiVersion"), text("/kind"), text("/metadata/name"))
        else {
            return Err(Error("an object needs `apiVersion`, `kind` and `metadata.name`".into()));
        };
        let types = TypeMeta { api_version: api_version.into(), kind: kind.into() };
        let gvk = GroupVersionKind::try_from(types).cannot(format_args!("apply {kind} {name}"))?;
        let known = self.kinds.lock().get(&gvk).cloned();
        let (resource, scope) = match known {
            Some(known) => known,
            None => self.discover(&gvk).await?,
        };
        let api = match scope {
            Scope::Cluster => Api::all_with(self.client.clone(), &resource),
            Scope::Namespaced => Api::namespaced_with(
                self.client.clone(),
                text("/metadata/namespace").unwrap_or("default"),
                &resource,
            ),
        };
        Ok((api, name, format!("{kind} {name}")))
    }

    async fn discover(&self, gvk: &GroupVersionKind) -> Result<(ApiResource, Scope)> {
        let (resource, capabilities) =
            kube::discovery::pinned_kind(&self.client, gvk).await.map_err(|_| {
                Error(format!(
                    "the cluster serves no {} in {}. Check the spelling, and that its CRD is installed",
                    gvk.kind,
                    gvk.api_version()
                ))
            })?;
        self.kinds.lock().insert(gvk.clone(), (resource.clone(), capabilities.scope.clone()));
        Ok((resource, capabilities.scope))
    }
}

/// kube prints the whole `Status` after its message.
fn plainly(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.message.starts_with("namespaces \"") && status.code == 404 => {
            format!("{}. Apply that Namespace too", status.message)
        }
        kube::Error::Api(status) => status.message,
        error => error.to_string(),
    }
}
