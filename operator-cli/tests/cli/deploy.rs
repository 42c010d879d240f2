//! Installs each example operator from the output of its `manifests` command, and runs it as its own ServiceAccount.

use std::{path::PathBuf, process::Command};

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Service};
use kube::{Api, api::PostParams};
use operator_testing::{
    Binary, Cluster, Replica, Requests, eventually, free_port, manifests, programs::Program, until,
};
use serde_json::{Value, json};

use crate::support::*;

struct Installation {
    name: &'static str,
    binary: PathBuf,
    objects: Vec<Value>,
    /// A kubeconfig that uses the ServiceAccount's token, and connects through a proxy that records each response.
    kubeconfig: PathBuf,
    cluster: Cluster,
}

impl Installation {
    async fn of(name: &'static str) -> Self {
        Self::with(name, &[]).await
    }

    async fn with(name: &'static str, flags: &[&str]) -> Self {
        let (binary, namespace) = (build(checkout(), name).await, format!("{name}-system"));
        let print = async |arguments: &[&str]| {
            succeeds(command(&binary, checkout(), &[arguments, flags].concat())).await
        };
        let yaml = print(&["manifests", "--image", "example.com/operator:1"]).await;
        assert_eq!(yaml, print(&["manifests", "--image=example.com/operator:1"]).await);
        assert!(yaml.contains(&print(&["rbac"]).await) && yaml.contains(&print(&["crds"]).await));
        let cluster = Cluster::builder().local().start().await.unwrap();
        apply(&cluster, &yaml, &[]).await;

        let token = token_of(&cluster, &namespace, name, json!({})).await;
        let server = cluster.proxied_config().await.unwrap().cluster_url.to_string();
        let (kubeconfig, config) = (
            cluster.folder().join("pod"),
            json!({
                "current-context": "pod",
                "clusters": [{"name": "pod", "cluster": {"server": server}}],
                "users": [{"name": "pod", "user": {"token": token}}],
                "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod", "namespace": namespace}}],
            }),
        );
        std::fs::write(&kubeconfig, config.to_string()).unwrap();
        let installation =
            Self { name, binary, objects: manifests::parse(&yaml, name).unwrap(), kubeconfig, cluster };
        installation.await_check(true).await;
        installation.prove_restricted(&namespace).await;
        installation
    }

    fn pod(&self) -> &Value {
        &self.objects.iter().find(|object| object["kind"] == "Deployment").unwrap()["spec"]["template"]
    }

    async fn prove_restricted(&self, namespace: &str) {
        let pods = Api::<Pod>::namespaced(self.cluster.client(), namespace);
        let admits = async |spec: &Value| {
            let pod = serde_json::from_value(json!({"metadata": {"name": "replica"}, "spec": spec})).unwrap();
            pods.create(&PostParams { dry_run: true, ..Default::default() }, &pod).await.is_ok()
        };
        let mut loose = self.pod()["spec"].clone();
        loose["securityContext"] = json!({});
        until("a loose pod is refused", async || !admits(&loose).await).await;
        assert!(admits(&self.pod()["spec"]).await);
    }

    /// Starts the operator with the Deployment's flags, but listening on loopback. The Deployment's probes must pass.
    async fn start(&self, flags: &[&str]) -> Replica {
        let (container, mut probes) = (&self.pod()["spec"]["containers"][0], String::new());
        let ports = container["ports"].as_array().unwrap();
        let port = &ports
            .iter()
            .find(|port| port["name"] == container["readinessProbe"]["httpGet"]["port"])
            .unwrap()["containerPort"];
        let mut binary = Binary::new(&self.binary).env("KUBECONFIG", &self.kubeconfig).args(flags);
        for argument in container["args"].as_array().unwrap().iter().filter_map(Value::as_str) {
            let ((flag, value), address) =
                (argument.split_once('=').unwrap(), format!("127.0.0.1:{}", free_port().unwrap()));
            if value == format!(":{port}") {
                probes.clone_from(&address);
            }
            binary = binary.args([flag, &address]);
        }
        let replica =
            self.cluster.run(binary.env("POD_NAMESPACE", format!("{}-system", self.name))).await.unwrap();
        self.cluster.settle().await.unwrap();
        for probe in ["livenessProbe", "readinessProbe"] {
            let url = format!("http://{probes}{}", container[probe]["httpGet"]["path"].as_str().unwrap());
            until("the probe passes", async || page(&url).is_some()).await;
        }
        replica
    }

    /// Runs kubectl, waits until the operator has settled, and returns what kubectl printed.
    async fn kubectl(&self, arguments: &[&str]) -> String {
        let printed = succeeds(tool(Program::KUBECTL, &self.cluster, arguments).await).await;
        self.cluster.settle().await.unwrap();
        printed
    }

    async fn apply_samples(&self) {
        for file in std::fs::read_dir(checkout().join("examples").join(self.name).join("samples")).unwrap() {
            for object in manifests::read(file.unwrap().path()).unwrap() {
                self.cluster.apply(&object).await.unwrap();
            }
        }
        self.cluster.settle().await.unwrap();
    }

    /// Hands leadership to a second replica and asserts that no request was refused. Then removes each RBAC rule in
    /// turn, and asserts that the `check` command names the missing rule.
    async fn finish(self, leader: Replica) {
        let successor = self.start(&[]).await;
        leader.stop().await.unwrap();
        self.cluster.settle().await.unwrap();
        successor.stop().await.unwrap();
        let requests = self.cluster.requests(Requests::all());
        let refused = Vec::from_iter(
            requests.iter().filter(|request| matches!(request.status_code(), Some(401 | 403))),
        );
        assert!(refused.is_empty() && self.cluster.count(Requests::writes()) > 0, "{refused:?}");

        for role in self.objects.iter().filter(|object| object["rules"].is_array()) {
            for (position, rule) in role["rules"].as_array().unwrap().iter().enumerate() {
                let mut smaller = role.clone();
                smaller["rules"].as_array_mut().unwrap().remove(position);
                self.cluster.apply(&smaller).await.unwrap();
                let (report, resource) =
                    (self.await_check(false).await, rule["resources"][0].as_str().unwrap());
                let verbs =
                    Vec::from_iter(rule["verbs"].as_array().unwrap().iter().filter_map(Value::as_str))
                        .join(", ");
                let named = Vec::from_iter(
                    report.lines().skip_while(|line| !line.starts_with("missing rights")).skip(1),
                );
                assert_eq!(named.len(), 1, "{report}");
                let mut parts = vec![
                    verbs.as_str(),
                    role["metadata"]["namespace"].as_str().unwrap_or("the whole cluster"),
                ];
                parts.extend(
                    resource
                        .split('/')
                        .chain(rule["apiGroups"][0].as_str())
                        .chain(rule["resourceNames"][0].as_str()),
                );
                assert_has(named[0], &parts);
                self.cluster.apply(role).await.unwrap();
                self.await_check(true).await;
            }
        }
    }

    fn check(&self, kubeconfig: &std::path::Path, flags: &[&str]) -> Command {
        command(
            &self.binary,
            checkout(),
            &[&["check", "--kubeconfig", kubeconfig.to_str().unwrap()], flags].concat(),
        )
    }

    /// Waits until the `check` command has the expected result, and returns the output of one more run. The authorizer
    /// learns of role changes through a watch, so the first matching run may have seen a change halfway through.
    async fn await_check(&self, is_success: bool) -> String {
        let check = async || {
            Some(run(self.check(&self.kubeconfig, &[]), "").await)
                .filter(|outcome| outcome.is_success == is_success)
        };
        eventually("`check` agrees", check).await;
        check().await.unwrap().printed
    }
}

#[tokio::test]
async fn ipam_does_its_whole_job() {
    let ipam = Installation::of("ipam").await;
    let legacy = checkout().join("examples/ipam/legacy-pools.yaml");
    let leader = ipam.start(&["--legacy-pools", legacy.to_str().unwrap()]).await;
    assert!(ipam.kubectl(&["get", "pools", "--output=name"]).await.lines().count() >= 1);
    ipam.apply_samples().await;
    assert_has(&ipam.kubectl(&["get", "claims"]).await, &["192.0.2.1", "192.0.2.2", "PoolFull"]);
    ipam.kubectl(&["delete", "claims,pools", "--all", "--wait=false"]).await;
    assert_eq!(ipam.kubectl(&["get", "pools", "--output=name"]).await, "");
    ipam.finish(leader).await;
}

#[tokio::test]
async fn router_does_its_whole_job() {
    let router = Installation::of("router").await;
    let leader = router.start(&[]).await;
    router.apply_samples().await;
    assert_has(&router.kubectl(&["get", "routes"]).await, &["True Accepted", "False InvalidBackend"]);
    router.kubectl(&["delete", "route", "shop-api"]).await;
    let config = &router.cluster.get::<ConfigMap>("edge-nginx").await.unwrap().data.unwrap()["nginx.conf"];
    assert!(config.contains("127.0.0.1:9000") && !config.contains("127.0.0.1:9001"), "{config}");
    router.finish(leader).await;
}

#[tokio::test]
async fn inventory_does_its_whole_job() {
    let inventory = Installation::of("inventory").await;
    let leader = inventory.start(&[]).await;
    let counts =
        async || json!(inventory.cluster.get::<ConfigMap>("inventory-system/inventory").await.unwrap().data);
    inventory.apply_samples().await;
    assert_eq!(counts().await, json!({"apples.fruit.example.com": "2"}));
    inventory.kubectl(&["delete", "crd", "apples.fruit.example.com"]).await;
    assert_eq!(counts().await, Value::Null);
    inventory.finish(leader).await;
}

#[tokio::test]
async fn database_does_its_whole_job() {
    let database = Installation::of("database").await;
    let leader = database.start(&[]).await;
    let new = database.cluster.apply(&json!({"apiVersion": "database.example.com/v1", "kind": "Database", "metadata": {"name": "new"}, "spec": {"version": "16.4"}})).await.unwrap();
    assert_eq!(new["status"]["observedGeneration"], 0, "Flux must not take a new Database for ready");
    database.apply_samples().await;
    assert_has(&database.kubectl(&["get", "databases"]).await, &["False Waiting"]);
    database.finish(leader).await;
}

#[tokio::test]
async fn webapp_does_its_whole_job() {
    let webapp = Installation::of("webapp").await;
    assert_has(
        &webapp.await_check(true).await,
        &["optional kinds that are not served:\n- servicemonitors.monitoring.coreos.com"],
    );
    let leader = webapp.start(&[]).await;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let monitors = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    webapp.cluster.apply(&monitors).await.unwrap();
    webapp.apply_samples().await;
    let children = webapp.kubectl(&["get", "deployments,services,servicemonitors", "--output=name"]).await;
    assert_has(
        &children,
        &["deployment.apps/worker", "service/shop", "servicemonitor.monitoring.coreos.com/shop"],
    );
    webapp
        .kubectl(&["patch", "webapp", "shop", "--type=merge", "--patch", r#"{"spec": {"port": null}}"#])
        .await;
    assert!(!webapp.cluster.has::<Service>("shop").await.unwrap());
    webapp.finish(leader).await;
}

/// With no kubelet, a Service has no endpoints. So this test follows the route from each webhook to the Pod's port by
/// reading the manifests.
#[tokio::test]
async fn with_no_url_each_webhook_leads_through_the_service_to_the_pods_port() {
    let binary = build(checkout(), "password").await;
    let flags = ["manifests", "--image=example.com/operator:1", "--webhook-bind-address=:9555"];
    let objects =
        manifests::parse(&succeeds(command(&binary, checkout(), &flags)).await, "password").unwrap();
    let of = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    let (service, pod) = (of("Service"), &of("Deployment")["spec"]["template"]);
    let port = &service["spec"]["ports"][0];

    for caller in [
        &of("MutatingWebhookConfiguration")["webhooks"][0],
        &of("ValidatingWebhookConfiguration")["webhooks"][0],
        &of("CustomResourceDefinition")["spec"]["conversion"]["webhook"],
    ] {
        let called = &caller["clientConfig"]["service"];
        assert_eq!(
            [&called["name"], &called["namespace"], &called["port"]],
            [&service["metadata"]["name"], &service["metadata"]["namespace"], &port["port"]]
        );
    }
    assert_eq!(service["spec"]["selector"], pod["metadata"]["labels"]);
    let mut ports = pod["spec"]["containers"][0]["ports"].as_array().unwrap().iter();
    assert_eq!(ports.find(|open| open["name"] == port["targetPort"]).unwrap()["containerPort"], 9555);
}

#[tokio::test]
async fn password_does_its_whole_job_with_rights_to_only_its_own_webhooks() {
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let (url, bind) =
        (format!("--webhook-url=https://{address}/base"), format!("--webhook-bind-address={address}"));
    let password = Installation::with("password", &[&url]).await;
    let rules = password.objects.iter().filter_map(|object| object["rules"].as_array()).flatten();
    let to_configurations =
        Vec::from_iter(rules.filter(|rule| rule["apiGroups"][0] == "admissionregistration.k8s.io"));
    assert!(
        to_configurations.len() == 2
            && to_configurations.iter().all(|rule| rule["resourceNames"] == json!(["password"]))
    );

    let mut operator = command(&password.binary, checkout(), &[&url, &bind]);
    operator.env("KUBECONFIG", &password.kubeconfig);
    let _operator = password.cluster.spawn(operator).unwrap();
    let kubectl =
        async |arguments: &[&str]| run(tool(Program::KUBECTL, &password.cluster, arguments).await, "").await;
    let samples = checkout().join("examples/password/samples");
    until("the samples go in", async || {
        kubectl(&["apply", "-f", samples.to_str().unwrap()]).await.is_success
    })
    .await;
    assert!(
        kubectl(&["wait", "--for=condition=Ready", "--timeout=2m", "passwords", "--all"]).await.is_success
    );
    assert_has(
        &kubectl(&["get", "passwords.v1alpha1.password.example.com"]).await.printed,
        &["cache cache-login 60 True", "database database 86400 True"],
    );

    // Applying the manifests again must neither remove a `caBundle` nor conflict with the operator over it.
    let bundles = async || {
        kubectl(&["get", "crds,validatingwebhookconfigurations", "--output=jsonpath={..caBundle}"])
            .await
            .printed
    };
    let (before, yaml) = (
        bundles().await,
        String::from_iter(password.objects.iter().map(|object| format!("---\n{object}\n"))),
    );
    apply(&password.cluster, &yaml, &["--force-conflicts=false"]).await;
    assert!(before.len() > 1000 && bundles().await == before);
    assert!(
        password
            .cluster
            .requests(Requests::all())
            .iter()
            .all(|request| !matches!(request.status_code(), Some(401 | 403)))
    );

    assert!(kubectl(&["delete", "mutatingwebhookconfiguration", "password"]).await.is_success);
    fails(
        password.check(&password.kubeconfig, &[]),
        &["missing webhook configurations", "MutatingWebhookConfiguration password"],
    )
    .await;
}

#[tokio::test]
async fn an_administrator_can_check_for_the_service_account_and_missing_kinds_are_named() {
    let router = Installation::of("router").await;
    let as_administrator = |flags: &[&str]| router.check(router.cluster.kubeconfig(), flags);
    assert_has(&succeeds(as_administrator(&[])).await, &["your own rights"]);
    assert_has(
        &succeeds(as_administrator(&["--service-account"])).await,
        &["ServiceAccount router-system/router", "ok:"],
    );
    let lacking = [
        "missing rights (`router rbac --namespace other`",
        "create on leases.coordination.k8s.io, in the namespace other",
    ];
    fails(as_administrator(&["--service-account", "--namespace", "other"]), &lacking).await;
    fails(router.check(&router.kubeconfig, &["--service-account"]), &["as an administrator"]).await;

    let mut crd =
        router.objects.iter().find(|object| object["spec"]["names"]["kind"] == "Route").unwrap().clone();
    crd["spec"]["versions"][0]["subresources"] = json!({});
    router.cluster.apply(&crd).await.unwrap();
    succeeds(
        tool(Program::KUBECTL, &router.cluster, &["delete", "crd", "routerconfigs.router.example.com"]).await,
    )
    .await;
    let missing = [
        "- routerconfigs.router.example.com, in the version v1",
        "- the status subresource of routes.router.example.com",
    ];
    until("both are named", async || {
        let outcome = run(as_administrator(&[]), "").await;
        !outcome.is_success && missing.iter().all(|line| outcome.printed.contains(line))
    })
    .await;
}
