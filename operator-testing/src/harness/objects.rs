//! The methods with which a test reads and changes the objects of a harness.

use futures::{FutureExt, TryFutureExt};
use http::Method;
use http_body_util::BodyExt;
use k8s_openapi::jiff::Timestamp;
use operator_core::{Kind, inspection::is_built_in_group};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Harness, kinds};
use crate::{
    error::{Context, Error, Result},
    model::{
        self,
        request::{ApiRequest, MERGE_PATCH, User},
    },
    naming::{self, Address, group_of},
    objects::MANAGER,
    statuses::{self, Ending},
};

impl Harness {
    /// Creates or updates an object of any kind by server-side apply, including its status. Other fields that the
    /// operator has set are kept. Fails if the API server or one of the operator's webhooks would refuse the object.
    ///
    /// The object's namespace is created if it is missing. The operator's own CRDs, and those in the package's folder
    /// `external-crds`, are installed from the start. For any other custom kind, apply its CRD first if you want its schema to count. Otherwise the harness makes up a
    /// CRD that accepts any field: from the start if a controller waits for the kind, or else with the first object.
    pub fn apply(&mut self, object: &impl Serialize) -> Result {
        let (mut object, model) = (naming::to_applicable(object)?, self.world.model.clone());
        if naming::is_crd(&object) {
            kinds::add_missing_schemas(&mut object);
        }
        let [api_version, kind, name] = naming::identity(&object)?;
        if model.resource(api_version, kind).is_none() && !is_built_in_group(group_of(api_version)) {
            let crd = kinds::crd_serving(&self.description, &model, api_version, kind);
            crd.into_iter().try_for_each(|crd| self.apply(&crd))?;
        }
        let resource =
            model.resource(api_version, kind).ok_or_else(|| naming::not_served(api_version, kind))?;
        let namespace = object["metadata"]["namespace"]
            .as_str()
            .filter(|name| resource.is_namespaced && !name.is_empty());
        namespace.into_iter().for_each(|name| model.create_namespace(name));
        self.exchange(async {
            let applied = model.apply(&object, false).await?;
            let mut entries = applied["metadata"]["managedFields"].as_array().into_iter().flatten();
            let had_status = entries.any(|entry| {
                entry["manager"] == MANAGER
                    && entry["operation"] == "Apply"
                    && entry["subresource"] == "status"
            });
            if resource.has_status() && (had_status || !object["status"].is_null()) {
                let metadata = json!({"name": name, "namespace": namespace.unwrap_or_default()});
                let mut status = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
                object
                    .get("status")
                    .filter(|sent| !sent.is_null())
                    .into_iter()
                    .for_each(|sent| status["status"] = sent.clone());
                model.apply(&status, true).await?;
            }
            Ok(())
        })
    }

    /// Applies each of `objects`, in order.
    pub fn apply_all<T: Serialize>(&mut self, objects: impl IntoIterator<Item = T>) -> Result {
        objects.into_iter().try_for_each(|object| self.apply(&object))
    }

    /// Gives the object the status that its controller would write once it is ready. A workload has then rolled out, a
    /// Job has completed, a claim is bound, and a custom object has a true `Ready` condition.
    pub fn make_ready<K: Kind>(&mut self, name: &str) -> Result {
        self.end::<K>(name, Ending::Ready)
    }

    /// Gives the object the status that its controller would write if it failed, as a Job does at its backoff limit.
    pub fn make_failed<K: Kind>(&mut self, name: &str) -> Result {
        self.end::<K>(name, Ending::Failed)
    }

    fn end<K: Kind>(&mut self, name: &str, ending: Ending) -> Result {
        let (address, object) = (Address::of::<K>(name, "default"), self.get_json::<K>(name)?);
        let patch = statuses::patch_for(&address, &object, ending, self.now())?;
        let written =
            self.request::<K>(Method::PATCH, &address, &format!("/status?fieldManager={MANAGER}"), &patch);
        written.map(drop).cannot(format_args!("set the status of {} {name}", K::kind(&())))
    }

    /// Deletes the object with this name, and then the objects that it owns. An object that has finalizers stays until
    /// they are removed. A Pod does not wait for a kubelet.
    pub fn delete<K: Kind>(&mut self, name: &str) -> Result {
        self.get_json::<K>(name)?;
        let deleted = self.request::<K>(
            Method::DELETE,
            &Address::of::<K>(name, "default"),
            "?propagationPolicy=Background&gracePeriodSeconds=0",
            &Value::Null,
        );
        deleted.map(drop).cannot(format_args!("delete {} {name}", K::kind(&())))
    }

    /// Returns the object with this name, or an error if there is no such object.
    pub fn get<K: Kind>(&self, name: &str) -> Result<K> {
        naming::decode(&self.get_json::<K>(name)?)
    }

    /// Whether there is an object of that name.
    pub fn has<K: Kind>(&self, name: &str) -> bool {
        self.world.model.store().get(&Address::of::<K>(name, "default")).is_some()
    }

    /// Returns every object of the kind, sorted by namespace and name.
    pub fn list<K: Kind>(&self) -> Result<Vec<K>> {
        let stored = self.world.model.store().objects().clone();
        let of_kind = stored.iter().filter(|(address, _)| address.is_of::<K>());
        of_kind.map(|(address, object)| naming::decode(&self.in_version_of::<K>(address, object)?)).collect()
    }

    /// For the framework's own tests: sends a request to the model of the API server at the time `now`, and returns the
    /// status code and the whole body.
    #[doc(hidden)]
    pub fn send(&mut self, request: http::Request<Vec<u8>>, now: Timestamp) -> Result<(u16, Vec<u8>)> {
        let (life, model) = (self.life()?, self.world.model.clone());
        life.drive(async {
            life.quiet().await?;
            model.set_time(now);
            let reply = model.clone().serve(User::test(), request.map(Into::into)).await;
            let (head, body) = reply.map_err(Error::other)?.into_parts();
            let body = body.collect().await.map_err(Error::other)?.to_bytes();
            model.collect_garbage().await;
            model.check_modelled().map(|()| (head.status.as_u16(), body.into()))
        })
    }

    pub(super) fn get_json<K: Kind>(&self, name: &str) -> Result<Value> {
        let address = Address::of::<K>(name, "default");
        let stored = self.world.model.store().get(&address).cloned();
        self.in_version_of::<K>(
            &address,
            &*stored
                .ok_or_else(|| naming::missing::<K>(name, "default", &self.list().unwrap_or_default()))?,
        )
    }

    fn in_version_of<K: Kind>(&self, address: &Address, stored: &Value) -> Result<Value> {
        if stored["apiVersion"] == *K::api_version(&()) {
            return Ok(stored.clone());
        }
        let converted = self.request::<K>(Method::GET, address, "", &Value::Null);
        converted.cannot(format_args!("get {} {}", K::kind(&()), address.key()))
    }

    /// Sends a request for one object. `rest` follows the object's path, and a `body` is a merge patch.
    fn request<K: Kind>(&self, method: Method, address: &Address, rest: &str, body: &Value) -> Result<Value> {
        let (api_version, kind) = (K::api_version(&()), K::kind(&()));
        let resource = self
            .world
            .model
            .resource(&api_version, &kind)
            .ok_or_else(|| naming::not_served(&api_version, &kind))?;
        let target = resource.path(address.namespace.as_deref(), &address.name) + rest;
        let request = ApiRequest::new(User::test(), method, &target, MERGE_PATCH, body);
        self.exchange(self.world.model.send(request).map_err(|status| Error(model::plainly(status))))
    }

    /// Runs requests of the test, and then the garbage collector. If the operator has webhooks, it runs meanwhile so
    /// that it can answer them, but starts no key.
    fn exchange<T: Send>(&self, requests: impl Future<Output = Result<T>> + Send) -> Result<T> {
        let model = &self.world.model;
        let work = async {
            let result = requests.await;
            model.collect_garbage().await;
            model.check_modelled().and(result)
        };
        match self.life.as_ref().filter(|_| self.description.webhooks.is_some()) {
            Some(life) => life.drive(async {
                life.inspector.set_stepping(true);
                life.quiet().await?;
                work.await
            }),
            None => work
                .now_or_never()
                .unwrap_or_else(|| Err(Error("a request of the test did not finish".into()))),
        }
    }
}
