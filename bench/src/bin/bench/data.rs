//! Generates the objects that the benchmark uses.

use kube::ResourceExt;
use operator_bench::kinds::{Route, RouteSpec, Router, RouterSpec};
use serde_json::{Value, json};

pub const IN_A_GROUP: usize = 100;
pub const IN_A_NAMESPACE: usize = 1000;
const IN_A_WORKLOAD: usize = 10;

pub fn namespace_of(number: usize) -> String {
    format!("team-{:03}", number / IN_A_NAMESPACE)
}

/// Returns the Router that the Route with this number belongs to.
pub fn router_of(number: usize) -> Router {
    let mut router = Router::new(&format!("edge-{:04}", number / IN_A_GROUP), RouterSpec { listen: 8080 });
    router.metadata.namespace = Some(namespace_of(number));
    router
}

/// Returns a Route, which is about 1.2 kB once it has a status and the API server's metadata.
pub fn route(number: usize) -> Route {
    let (host, backend) = (format!("host-{number}.example.com"), format!("service-{number}.shop.svc:8080"));
    let spec = RouteSpec { router: router_of(number).name_any(), host, path: "/api/".into(), backend };
    let mut route = Route::new(&format!("route-{number:06}"), spec);
    route.metadata.namespace = Some(namespace_of(number));
    route.labels_mut().extend([
        ("app.kubernetes.io/name".into(), format!("service-{number}")),
        ("app.kubernetes.io/part-of".into(), "shop".into()),
    ]);
    route
}

/// Returns the spec of one of the router example's Routes. Its RouterConfig is `edge-` and the number of its group.
pub fn spec_for_router(number: usize, in_a_group: usize) -> Value {
    let (router, host) = (format!("edge-{}", number / in_a_group), format!("h{number}.example.com"));
    json!({"routerConfigName": router, "host": host, "path": "/", "backend": "127.0.0.1:9000"})
}

/// Returns `count` hexadecimal digits that look random, and are determined by `seed`.
pub fn digits(seed: impl std::hash::Hash, count: usize) -> String {
    use std::hash::BuildHasher;
    let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
    let mut digits = String::from_iter(
        (0..count.div_ceil(16)).map(|part| format!("{:016x}", hasher.hash_one((&seed, part)))),
    );
    digits.truncate(count);
    digits
}

pub fn uid(seed: impl std::hash::Hash) -> String {
    let digits = digits(seed, 32);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

/// Returns a Pod as a ReplicaSet would create it. Each set of ten Pods shares an image and settings, which differ from
/// those of the other sets.
pub fn pod(number: usize) -> Value {
    let workload = number / IN_A_WORKLOAD;
    let own = |what: &str, count| digits((workload, what), count);
    let (app, hash) = (format!("app-{}", own("name", 8)), own("hash", 10));
    let probe = |path: &str| json!({"httpGet": {"path": path, "port": "http"}, "periodSeconds": 10});
    let variables = (0..6).map(|at| json!({"name": format!("SETTING_{}", own(&at.to_string(), 6).to_uppercase()), "value": digits((workload, at), 20)}));
    let from_pod = json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}});
    let resources = json!({"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "512Mi"}});
    let token = json!({"sources": [{"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]});
    let mounts = json!([{"name": "config", "mountPath": "/etc/app"}, {"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true}]);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": format!("{app}-{hash}-{}", digits(number, 5)),
            "namespace": namespace_of(number),
            "labels": {"app.kubernetes.io/name": app, "app.kubernetes.io/version": own("version", 7), "pod-template-hash": hash},
            "annotations": {"checksum/config": own("checksum", 64), "prometheus.io/scrape": "true"},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{hash}"), "uid": uid(workload), "controller": true}],
        },
        "spec": {
            "serviceAccountName": "default",
            "nodeName": format!("node-{}", digits(number % 97, 8)),
            "containers": [
                {
                    "name": "app", "image": format!("registry.example.com/{app}:{}", own("version", 7)),
                    "env": Vec::from_iter(variables.chain([from_pod])), "ports": [{"name": "http", "containerPort": 8080}],
                    "livenessProbe": probe("/healthz"), "readinessProbe": probe("/readyz"), "resources": resources, "volumeMounts": mounts,
                },
                {"name": "proxy", "image": "registry.example.com/proxy:1.2.3", "args": ["--upstream", app], "resources": resources},
            ],
            "volumes": [{"name": "config", "configMap": {"name": format!("{app}-config")}}, {"name": "token", "projected": token}],
        },
    })
}

/// Returns a Pod's status as a kubelet would write it.
pub fn pod_status(number: usize, pod: &Value) -> Value {
    let time = |step: usize| {
        format!(
            "2026-01-{:02}T{:02}:{:02}:{:02}Z",
            number % 28 + 1,
            number % 24,
            number % 59,
            (number + step) % 60
        )
    };
    let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"].iter().enumerate();
    let conditions = conditions
        .map(|(step, type_)| json!({"type": type_, "status": "True", "lastTransitionTime": time(step)}));
    let containers = pod["spec"]["containers"].as_array().into_iter().flatten().map(|container| {
        let (name, image) = (&container["name"], container["image"].as_str().unwrap_or_default());
        json!({
            "name": name, "image": image, "imageID": format!("{image}@sha256:{}", digits(image, 64)), "ready": true, "started": true,
            "containerID": format!("containerd://{}", digits((number, image), 64)), "restartCount": 0, "state": {"running": {"startedAt": time(2)}},
        })
    });
    json!({
        "phase": "Running", "conditions": Vec::from_iter(conditions), "containerStatuses": Vec::from_iter(containers), "startTime": time(0),
        "hostIP": format!("192.0.2.{}", number % 97 + 1), "podIP": format!("10.1.{}.{}", number / 250, number % 250 + 1),
    })
}
