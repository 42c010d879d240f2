//! Controllers that apply whichever children a test asks for, and other writers that change those children.

use std::{collections::BTreeMap, fmt::Debug};

pub use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{Namespace, Pod, Secret, Service},
};
pub use kube::api::Patch;
use kube::api::{ApiResource, DynamicObject, PatchParams};
use operator_core::{Hooks, Kind};
use serde::Serialize;
pub use serde_json::Value;

use super::*;

/// Keeps the children that a Widget's value lists as JSON.
#[derive(Controller)]
#[controller(name = "maker")]
pub struct Maker<K: Kind + Serialize>(Owned<K>, Given<Journal>);

#[hooks]
impl<K: Kind + Serialize> Maker<K> {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        make(&self.0, &self.1, cx, widget).await
    }
}

/// The same as [`Maker`], but with the `recreate` option on its handle.
#[derive(Controller)]
#[controller(name = "maker")]
pub struct Remaker<K: Kind + Serialize>(#[handle(recreate)] Owned<K>, Given<Journal>);

#[hooks]
impl<K: Kind + Serialize> Remaker<K> {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        make(&self.0, &self.1, cx, widget).await
    }
}

async fn make<K: Kind + Serialize>(
    owned: &Owned<K>,
    journal: &Journal,
    cx: &Cx,
    widget: &Widget,
) -> Result<()> {
    journal.note("run");
    let children: Vec<K> = serde_json::from_str(&widget.spec.value)?;
    owned
        .apply_only(cx, widget, children)
        .await
        .inspect_err(|error| _ = journal.note(format!("error: {error}")))?;
    Ok(())
}

/// Mutating webhooks that rewrite ConfigMaps and Deployments that have the annotation `rewrite`, and Secrets.
#[derive(Controller)]
pub struct Rewriter;

#[hooks]
impl Rewriter {
    /// Gives the key `stamp` a new value at each write, and removes the key `dropped`.
    #[mutate]
    async fn config(&self, _: &AdmissionCx, config: &mut ConfigMap) -> Result<()> {
        let how = config.annotations().get("rewrite").cloned();
        if let Some(data) = config.data.as_mut().filter(|_| how.is_some()) {
            data.entry("stamp".into()).and_modify(|stamp| *stamp = fastrand::u64(..).to_string());
            data.remove("dropped");
        }
        Ok(())
    }

    /// Replaces a placeholder, like a webhook that fetches values from a vault.
    #[mutate]
    async fn secret(&self, _: &AdmissionCx, secret: &mut Secret) -> Result<()> {
        let values = secret.data.iter_mut().flat_map(BTreeMap::values_mut);
        values.filter(|value| value.0 == b"vault:key").for_each(|value| value.0 = b"hunter2".into());
        Ok(())
    }

    /// Rewrites each image to use a mirror, and adds an entry to an atomic list.
    #[mutate]
    async fn deployment(&self, _: &AdmissionCx, deployment: &mut Deployment) -> Result<()> {
        let is_wanted = deployment.annotations().contains_key("rewrite");
        let Some(pod) =
            deployment.spec.as_mut().and_then(|spec| spec.template.spec.as_mut()).filter(|_| is_wanted)
        else {
            return Ok(());
        };
        for image in pod
            .containers
            .iter_mut()
            .flat_map(|container| &mut container.image)
            .filter(|image| !image.starts_with("mirror/"))
        {
            image.insert_str(0, "mirror/");
        }
        pod.node_selector.get_or_insert_default().insert("pool".into(), "blue".into());
        Ok(())
    }
}

pub fn rewriter() -> Operator {
    Operator::new("rewriter").controller::<Rewriter>()
}

/// Adds the `apiVersion` and `kind` of `K` to `body`, and the name `a` unless `body` has a name.
pub fn object<K: Kind>(mut body: Value) -> Value {
    (body["apiVersion"], body["kind"]) = (json!(K::api_version(&())), json!(K::kind(&())));
    body["metadata"]["name"] = json!(body["metadata"]["name"].as_str().unwrap_or("a"));
    body
}

/// Returns the spec of a workload whose only container is `container`, with a name and a default image added.
pub fn workload(mut container: Value) -> Value {
    container["name"] = json!("main");
    container["image"] = json!(container["image"].as_str().unwrap_or("main:1"));
    let labels = json!({"app": "a"});
    json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}}})
}

pub fn deployment(container: Value) -> Value {
    object::<Deployment>(json!({"spec": workload(container)}))
}

pub fn claim_spec(size: &str) -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}})
}

/// `object` with a JSON merge patch applied.
pub fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub fn by(manager: &str) -> PatchParams {
    PatchParams { field_manager: Some(manager.into()), ..PatchParams::default() }
}

impl Site {
    pub async fn with_gadgets() -> Self {
        Self::with_kinds(local().object(&gadget_crd(|_| {}))).await
    }

    /// Sets the value of the Widget `a`, so that the operator applies these children.
    pub async fn ask_for(&self, children: impl IntoIterator<Item = Value>) {
        self.widget("a", &Value::from_iter(children).to_string()).await;
    }

    /// Asks for `child` as [`ask_for`](Self::ask_for) does, and waits until the operator has settled.
    pub async fn make(&self, child: &Value) {
        self.ask_for([child.clone()]).await;
        self.settle().await.unwrap();
    }

    /// Asks for a child that the server refuses, and returns the hook's error.
    pub async fn refusal_of(&self, child: &Value) -> String {
        let earlier = self.journal.entries("error").len();
        self.ask_for([child.clone()]).await;
        self.journal.has_many("error", earlier + 2).await;
        self.journal.entries("error").pop().unwrap()
    }

    /// Stops `replica`, starts a new replica, and returns the new replica once it has settled.
    pub async fn restart<C: Controller + Hooks>(&self, replica: Replica) -> Replica {
        replica.stop().await.unwrap();
        let replica = self.start::<C>().await;
        self.settle().await.unwrap();
        replica
    }

    /// Returns an API that sends and reads plain JSON, so that no Rust type hides or adds a field.
    pub fn untyped<K: Kind>(&self) -> Api<DynamicObject> {
        Api::default_namespaced_with(self.client(), &ApiResource::erase::<K>(&()))
    }

    /// Returns the stored object of kind `K` that is called `a`.
    pub async fn stored<K: Kind>(&self) -> Value {
        json!(self.untyped::<K>().get("a").await.unwrap())
    }

    /// Changes the object called `a` as `kubectl edit` would.
    pub async fn edit<K: Kind>(&self, patch: Patch<impl Serialize + Debug>) {
        self.untyped::<K>().patch("a", &by("kubectl-edit"), &patch).await.unwrap();
    }

    pub async fn edit_status<K: Kind>(&self, manager: &str, status: Value) {
        self.untyped::<K>()
            .patch_status("a", &by(manager), &Patch::Merge(json!({"status": status})))
            .await
            .unwrap();
    }

    /// Creates and deletes the namespace. With no garbage collector, the namespace stays terminating forever.
    pub async fn close_namespace(&self, name: &str) {
        self.put(object::<Namespace>(json!({"metadata": {"name": name}}))).await;
        Cluster::delete::<Namespace>(self, name).await.unwrap();
        let probe = || {
            object::<ConfigMap>(
                json!({"metadata": {"name": fastrand::u64(..).to_string(), "namespace": name}}),
            )
        };
        until("the namespace takes no more objects", async || self.apply(&probe()).await.is_err()).await;
    }

    /// Returns how many writes the operator has sent for the kind `K`, including refused writes.
    pub fn writes_of<K: Kind>(&self) -> usize {
        self.count(Requests::writes().of::<K>())
    }
}
