//! Applying and finding objects of any kind, given as JSON.

use std::collections::HashMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    core::TypeMeta,
    discovery::Scope,
};
use operator_core::inspection;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    error::{Context, Error, Result, plainly},
    naming::{self, text_at},
    wait::{PATIENCE, poll},
};

pub(crate) const MANAGER: &str = "operator-testing";

pub(crate) struct Objects {
    client: Client,
    kinds: Mutex<HashMap<GroupVersionKind, (ApiResource, Scope)>>,
}

impl Objects {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, kinds: Mutex::default() }
    }

    /// Applies `object` by server-side apply. For a CRD, waits until each of its served versions is available.
    pub(crate) async fn apply(&self, object: &Value) -> Result<Value> {
        if object["metadata"]["name"].is_null() && object["metadata"]["generateName"].is_string() {
            return self.create(object).await;
        }
        let [api_version, kind, name] = naming::identity(object)?;
        let api = self.api(api_version, kind, object["metadata"]["namespace"].as_str()).await?;
        let parameters = PatchParams::apply(MANAGER).force().validation_strict();
        let request =
            kube::core::Request::new(api.resource_url()).patch(name, &parameters, &Patch::Apply(()));
        // Replace the body. kube would send plain JSON, and the API server's YAML parser does not read every JSON
        // string as the same text.
        let request = request.cannot("make a request")?.map(|_| inspection::apply_text(object).into_bytes());
        let applied = self.client.request::<DynamicObject>(request).await.map_err(plainly);
        let applied = json!(applied.cannot(format_args!("apply {kind} {name}"))?);
        if naming::is_crd(object) {
            self.await_served(&applied).await?;
        }
        Ok(applied)
    }

    /// Creates an object that has only a `generateName`. Such an object cannot be applied, because an apply needs a
    /// name.
    async fn create(&self, object: &Value) -> Result<Value> {
        let (kind, namespace) = (text_at(object, "/kind"), object["metadata"]["namespace"].as_str());
        let api = self.api(text_at(object, "/apiVersion"), kind, namespace).await?;
        let url = format!("{}?fieldManager={MANAGER}&fieldValidation=Strict", api.resource_url());
        let request = http::Request::post(url)
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(object.to_string().into_bytes());
        let created =
            self.client.request::<DynamicObject>(request.cannot("make a request")?).await.map_err(plainly);
        Ok(json!(created.cannot(format_args!("create a {kind}"))?))
    }

    /// Returns the `Api` for a kind. If `namespace` is `None`, a namespaced kind uses the client's default namespace.
    pub(crate) async fn api(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
    ) -> Result<Api<DynamicObject>> {
        let types = TypeMeta { api_version: api_version.into(), kind: kind.into() };
        let gvk = GroupVersionKind::try_from(types).cannot(format_args!("find the kind {kind}"))?;
        let known = self.kinds.lock().get(&gvk).cloned();
        let (resource, scope) = match known {
            Some(known) => known,
            None => self.discover(&gvk).await?,
        };
        let (client, namespace) = (self.client.clone(), namespace.unwrap_or(self.client.default_namespace()));
        Ok(match scope {
            Scope::Cluster => Api::all_with(client, &resource),
            Scope::Namespaced => Api::namespaced_with(client, namespace, &resource),
        })
    }

    async fn await_served(&self, crd: &Value) -> Result {
        let versions = crd["spec"]["versions"].as_array().into_iter().flatten();
        for version in versions.filter(|version| version["served"] == true) {
            let kind = GroupVersionKind::gvk(
                text_at(crd, "/spec/group"),
                text_at(version, "/name"),
                text_at(crd, "/spec/names/kind"),
            );
            let outcome = async || match self.discover(&kind).await {
                Ok(_) => Some(Ok(())),
                Err(_) => self.refusal_of_names(text_at(crd, "/metadata/name")).await.map(Err),
            };
            match poll(PATIENCE, outcome).await {
                Some(outcome) => outcome?,
                None => drop(self.discover(&kind).await?),
            }
        }
        Ok(())
    }

    /// Returns an error if the CRD's names clash with those of another CRD. The API server accepts such a CRD, but
    /// never serves its kind.
    async fn refusal_of_names(&self, name: &str) -> Option<Error> {
        let crd = Api::<CustomResourceDefinition>::all(self.client.clone()).get(name).await.ok()?;
        let mut conditions = crd.status?.conditions?.into_iter();
        let refusal =
            conditions.find(|condition| condition.type_ == "NamesAccepted" && condition.status == "False")?;
        Some(Error(format!(
            "the CRD {name} is not served: {}. Rename the kind or its plural",
            refusal.message?
        )))
    }

    async fn discover(&self, gvk: &GroupVersionKind) -> Result<(ApiResource, Scope)> {
        let (resource, capabilities) = match kube::discovery::pinned_kind(&self.client, gvk).await {
            Ok(found) => found,
            Err(kube::Error::Api(status)) if status.code != 404 => {
                return Err(kube::Error::Api(status).into());
            }
            Err(kube::Error::Api(_) | kube::Error::Discovery(_)) => {
                return Err(naming::not_served(&gvk.api_version(), &gvk.kind));
            }
            Err(error) => return Err(error).cannot("reach the API server"),
        };
        self.kinds.lock().insert(gvk.clone(), (resource.clone(), capabilities.scope.clone()));
        Ok((resource, capabilities.scope))
    }
}
