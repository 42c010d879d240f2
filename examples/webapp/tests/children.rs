//! The `webapp` binary, against a real API server and garbage collector.

#[path = "../src/api.rs"]
mod api;

use std::process::Command;

use api::{ServiceMonitor, WebApp, WebAppSpec};
use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Service},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use operator_testing::{
    ControlPlane, Process, Proxy, Requests, Signal, eventually, programs::Program, until,
};
use serde_json::{Value, json};

const WEBAPP: &str = env!("CARGO_BIN_EXE_webapp");

struct Site {
    cluster: ControlPlane,
    proxy: Proxy,
    apps: Api<WebApp>,
    deployments: Api<Deployment>,
    services: Api<Service>,
}

impl Site {
    async fn new(garbage_collection: bool) -> Self {
        let cluster = ControlPlane::builder()
            .crds_of(WEBAPP)
            .garbage_collection(garbage_collection)
            .start()
            .await
            .unwrap();
        Self {
            proxy: cluster.proxy().await.unwrap(),
            apps: Api::default_namespaced(cluster.client()),
            deployments: Api::default_namespaced(cluster.client()),
            services: Api::default_namespaced(cluster.client()),
            cluster,
        }
    }

    fn start(&self) -> Process {
        let mut command = Command::new(WEBAPP);
        command.env("KUBECONFIG", self.proxy.kubeconfig());
        self.cluster.spawn(command).unwrap()
    }

    async fn app(&self, name: &str, replicas: i32, port: Option<i32>) {
        self.cluster
            .apply(&WebApp::new(name, WebAppSpec { image: "example.com/app:1".into(), replicas, port }))
            .await
            .unwrap();
    }

    /// Waits until `Ready` has that reason, for the WebApp as it is now.
    async fn shows(&self, name: &str, reason: &str) -> Condition {
        eventually(&format!("{name} shows {reason}"), async || {
            let app = self.apps.get(name).await.unwrap();
            let ready = app.status?.conditions.get("Ready")?.clone();
            (ready.reason == reason && ready.observed_generation == app.metadata.generation).then_some(ready)
        })
        .await
    }

    async fn edit_deployment(&self, patch: Value) {
        self.deployments.patch("shop", &PatchParams::default(), &Patch::Strategic(patch)).await.unwrap();
    }
}

async fn stop(operator: Process) {
    operator.signal(Signal::Terminate);
    assert!(operator.exited().await.success());
}

#[tokio::test]
async fn kubectl_can_wait_until_it_is_ready_and_its_children_go_when_it_does() {
    let site = Site::new(true).await;
    let _operator = site.start();
    site.app("shop", 2, Some(8080)).await;
    site.shows("shop", "Unavailable").await;
    assert_eq!(site.services.get("shop").await.unwrap().spec.unwrap().ports.unwrap()[0].port, 8080);

    let mut wait = Command::new(Program::KUBECTL.find().await.unwrap());
    wait.args(["wait", "--for=condition=Ready", "webapp/shop", "--timeout=2m", "--cache-dir"])
        .arg(site.cluster.folder());
    let wait = site.cluster.spawn(wait).unwrap();
    let status = json!({"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2, "availableReplicas": 2});
    site.deployments
        .patch_status("shop", &PatchParams::default(), &Patch::Merge(json!({"status": status})))
        .await
        .unwrap();
    assert!(wait.exited().await.success());
    site.app("shop", 2, Some(9090)).await;
    site.shows("shop", "RollingOut").await;

    site.apps.delete("shop", &Default::default()).await.unwrap();
    until("the children are collected", async || {
        site.deployments.get("shop").await.is_err() && site.services.get("shop").await.is_err()
    })
    .await;
}

#[tokio::test]
async fn drift_is_repaired_others_fields_stay_and_a_restart_sends_only_what_changed_meanwhile() {
    let site = Site::new(false).await;
    let operator = site.start();
    site.app("shop", 2, Some(8080)).await;
    site.app("steady", 0, Some(8080)).await;
    site.shows("shop", "Unavailable").await;
    site.shows("steady", "Available").await;
    let sidecar = json!({"containers": [{"name": "sidecar", "image": "example.com/sidecar:1"}]});
    site.edit_deployment(json!({"spec": {"replicas": 9, "template": {"spec": sidecar}}})).await;
    let spec = async || site.deployments.get("shop").await.unwrap().spec.unwrap();
    until("the replicas are back", async || spec().await.replicas == Some(2)).await;
    stop(operator).await;

    let before = site.proxy.count(Requests::writes().except("leases"));
    site.app("shop", 2, None).await;
    let operator = site.start();
    site.shows("shop", "Unavailable").await;
    stop(operator).await;
    let writes = site.proxy.requests(Requests::writes().except("leases")).split_off(before);
    let writes: Vec<_> = writes
        .iter()
        .map(|write| format!("{:?} {} {}", write.verb, write.resource, write.name.as_deref().unwrap()))
        .collect();
    assert_eq!(writes, ["Patch deployments shop", "Delete services shop", "Patch webapps/status shop"]);
    let containers = spec().await.template.spec.unwrap().containers;
    assert!(containers.len() == 2 && containers.iter().all(|container| container.ports.is_none()));
}

#[tokio::test]
async fn someone_elses_service_is_neither_overwritten_nor_pruned_and_the_error_shows() {
    let site = Site::new(false).await;
    let theirs = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "shop"}, "spec": {"ports": [{"port": 1}]}});
    let version = site.cluster.apply(&theirs).await.unwrap()["metadata"]["resourceVersion"].clone();
    let _operator = site.start();
    site.app("shop", 0, None).await;
    site.shows("shop", "Available").await;
    site.app("shop", 0, Some(8080)).await;
    let ready = site.shows("shop", "ReconcileFailed").await;
    assert!(
        ready.status == "False" && ready.message.contains("Service default/shop: it exists"),
        "{ready:?}"
    );
    assert_eq!(json!(site.services.get("shop").await.unwrap().resource_version()), version);

    site.services.delete("shop", &Default::default()).await.unwrap();
    site.shows("shop", "Available").await;
}

#[tokio::test]
async fn it_runs_without_the_service_monitor_crd_and_owns_one_once_that_is_installed() {
    let site = Site::new(false).await;
    let operator = site.start();
    site.app("shop", 0, Some(8080)).await;
    site.shows("shop", "Available").await;
    assert_eq!(site.proxy.count(Requests::all().to("servicemonitors")), 0);

    let mut crd = json!(<ServiceMonitor as kube::CustomResourceExt>::crd());
    crd["spec"]["versions"][0]["schema"] =
        json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    site.cluster.apply(&crd).await.unwrap();
    let monitors = Api::<ServiceMonitor>::default_namespaced(site.cluster.client());
    let monitor = eventually("it has a ServiceMonitor", async || monitors.get("shop").await.ok()).await;
    assert_eq!(monitor.owner_references()[0].kind, "WebApp");
    assert_eq!(operator.log().matches("init is done").count(), 1);
}
