//! The methods with which a test reads and changes objects. They have full permissions.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams},
};
use operator_core::Kind;
use serde::Serialize;
use serde_json::{Value, json};

use super::Cluster;
use crate::{
    error::{Context, Result, plainly},
    naming::{self, Address},
    objects::MANAGER,
    statuses::{self, Ending},
};

/// The scope of a kind: namespaced or cluster-wide. Other crates cannot implement this trait.
pub trait Scope: Sized {
    fn api<K: Kind<Scope = Self>>(client: Client) -> Api<K>;
}

impl Scope for NamespaceResourceScope {
    fn api<K: Kind<Scope = Self>>(client: Client) -> Api<K> {
        Api::default_namespaced(client)
    }
}

impl Scope for ClusterResourceScope {
    fn api<K: Kind<Scope = Self>>(client: Client) -> Api<K> {
        Api::all(client)
    }
}

/// Name an object as `namespace/name`. The name alone is enough if the object is cluster-scoped, or is in the cluster's
/// [`namespace`](Self::namespace).
impl Cluster {
    /// Creates or updates an object of any kind by server-side apply, and returns the object as the API server stored
    /// it. For a CRD, this waits until the kind is served. If the object has only a `generateName`, each call creates a
    /// new object.
    ///
    /// As in any apply, the object's status is ignored. To write a status, use [`api`](Self::api).
    pub async fn apply(&self, object: &impl Serialize) -> Result<Value> {
        let mut object = naming::to_applicable(object)?;
        self.webhooks.redirect(&mut object);
        if naming::is_crd(&object) {
            self.check_replaceable(&object).await?;
        }
        let applied = self.objects.apply(&object).await?;
        if naming::is_crd(&object) {
            self.installed.lock().push(naming::text_at(&object, "/metadata/name").into());
        }
        Ok(applied)
    }

    /// Applies many objects, several at a time and in no order.
    pub async fn apply_all<T: Serialize>(&self, objects: impl IntoIterator<Item = T>) -> Result {
        let apply = async |object: T| self.apply(&object).await.map(drop);
        futures::stream::iter(objects).map(apply).buffer_unordered(8).try_collect().await
    }

    /// Returns the object with this name, or an error if there is no such object.
    pub async fn get<K: Kind>(&self, name: &str) -> Result<K> {
        match self.find::<K>(name).await? {
            Some(object) => naming::decode(&object),
            None => {
                let others = self.list::<K>().await.unwrap_or_default();
                Err(self.with_evidence(naming::missing::<K>(name, self.namespace(), &others)).await)
            }
        }
    }

    /// Whether there is an object of that name.
    pub async fn has<K: Kind>(&self, name: &str) -> Result<bool> {
        Ok(self.find::<K>(name).await?.is_some())
    }

    /// Returns every object of the kind, sorted by namespace and name. Other namespaces that existed before the test,
    /// such as `kube-system`, are left out.
    pub async fn list<K: Kind>(&self) -> Result<Vec<K>> {
        let api = Api::<DynamicObject>::all_with(self.client(), &ApiResource::erase::<K>(&()));
        let list = api.list(&Default::default()).await.map_err(plainly);
        let mut objects = list.cannot(format_args!("list {}", K::plural(&())))?.items;
        objects.retain(|object| self.territory.includes(object.metadata.namespace.as_ref()));
        objects.sort_by_cached_key(|object| (object.namespace(), object.name_any()));
        objects.iter().map(|object| naming::decode(&json!(object))).collect()
    }

    /// Deletes the object with this name. An object that has finalizers stays until they are removed.
    pub async fn delete<K: Kind>(&self, name: &str) -> Result {
        let (api, address) = self.dynamic_api::<K>(name);
        let deleted = api.delete(&address.name, &DeleteParams::background()).await.map_err(plainly);
        deleted.map(drop).cannot(format_args!("delete {} {name}", K::kind(&())))
    }

    /// Waits until the object exists, and gives it the status that its controller would write once it is ready. A
    /// workload has then rolled out, a Job has completed, a claim is bound, and a custom object has a true `Ready`
    /// condition.
    ///
    /// The status is for the object's present generation, so [`settle`](Self::settle) first if the operator is about
    /// to change the object.
    pub async fn make_ready<K: Kind>(&self, name: &str) -> Result {
        self.end::<K>(name, Ending::Ready).await
    }

    /// As [`make_ready`](Self::make_ready), with the status of a failure, such as a Job's at its backoff limit.
    pub async fn make_failed<K: Kind>(&self, name: &str) -> Result {
        self.end::<K>(name, Ending::Failed).await
    }

    async fn end<K: Kind>(&self, name: &str, ending: Ending) -> Result {
        let (api, address) = self.dynamic_api::<K>(name);
        self.wait(&format!("{} {name} can be given a status", K::kind(&())), async || {
            let Some(object) = self.find::<K>(name).await? else { return Ok(Err("there is none".into())) };
            let mut patch = statuses::patch_for(
                &address,
                &object,
                ending,
                self.world().map_or_else(Timestamp::now, |world| world.now()),
            )?;
            patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
            let by_us = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
            match api.patch_status(&address.name, &by_us, &Patch::Merge(patch)).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(Err("it keeps changing".into())),
                written => written
                    .map_err(plainly)
                    .map(|_| Ok(()))
                    .cannot(format_args!("set the status of {} {name}", K::kind(&()))),
            }
        })
        .await
    }

    /// Returns kube's own `Api` for the kind, for anything that the other methods do not cover. For a namespaced kind,
    /// the `Api` uses the cluster's namespace.
    pub fn api<K: Kind<Scope: Scope>>(&self) -> Api<K> {
        K::Scope::api(self.client())
    }

    /// Waits until there is an object of that name for which `condition` holds, and returns it.
    ///
    /// If the wait times out, the error shows the object, the operator's last errors and the operator's log.
    pub async fn wait_for<K: Kind>(&self, name: &str, condition: impl Fn(&K) -> bool) -> Result<K> {
        self.wait(&format!("{} {name} meets the condition", K::kind(&())), async || {
            let Some(object) = self.find::<K>(name).await? else { return Ok(Err("there is none".into())) };
            Ok(naming::decode(&object).ok().filter(&condition).ok_or_else(|| show::<K>(&object)))
        })
        .await
    }

    /// Waits until there is no object with this name, and returns immediately if there never was one. A timeout is
    /// reported as in [`wait_for`](Self::wait_for).
    pub async fn wait_until_gone<K: Kind>(&self, name: &str) -> Result {
        let is_gone =
            async || Ok(self.find::<K>(name).await?.map_or(Ok(()), |object| Err(show::<K>(&object))));
        self.wait(&format!("{} {name} is gone", K::kind(&())), is_gone).await
    }

    async fn find<K: Kind>(&self, name: &str) -> Result<Option<Value>> {
        let (api, address) = self.dynamic_api::<K>(name);
        match api.get(&address.name).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            found => {
                Ok(Some(json!(found.map_err(plainly).cannot(format_args!("get {} {name}", K::kind(&())))?)))
            }
        }
    }

    fn dynamic_api<K: Kind>(&self, name: &str) -> (Api<DynamicObject>, Address) {
        let (resource, address) = (ApiResource::erase::<K>(&()), Address::of::<K>(name, self.namespace()));
        match &address.namespace {
            Some(namespace) => (Api::namespaced_with(self.client(), namespace, &resource), address),
            None => (Api::all_with(self.client(), &resource), address),
        }
    }
}

fn show<K: Kind>(object: &Value) -> String {
    let object = naming::presentable(object, Address::of::<K>("", "").is_secret());
    format!(
        "it is:\n\n{}",
        serde_saphyr::to_string(&object).unwrap_or_else(|_| object.to_string()).trim_end()
    )
}
