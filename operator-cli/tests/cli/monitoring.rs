//! The metrics, the alerts and the dashboard, with promtool and a real Prometheus.

use std::{fs, path::PathBuf, process::Command};

use operator_testing::{Binary, Cluster, eventually, free_port, manifests, programs::Program, until};
use serde_json::{Value, json};

use crate::support::*;

/// Returns the path of `promtool`, which conda-forge's `prometheus` package lacks. If `promtool` is not on the PATH,
/// this unpacks Debian's package, which needs no root.
async fn promtool() -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("promtool");
    let unpacked = folder.join("usr/bin/promtool");
    let works = |program: &PathBuf| {
        Command::new(program).arg("--version").output().is_ok_and(|output| output.status.success())
    };
    if let Some(found) = ["promtool".into(), unpacked.clone()].into_iter().find(works) {
        return found;
    }
    let said =
        unpack_from_debian(&folder, "apt update || true; apt download promtool || apt download prometheus")
            .await;
    assert!(
        works(&unpacked),
        "cannot fetch promtool with apt. Put it on the PATH: it comes with Prometheus\n{said}"
    );
    unpacked
}

struct Prometheus(String);

impl Prometheus {
    fn ask(&self, path: &str, name: &str, value: &str) -> Value {
        let encoded = percent_encoding::utf8_percent_encode(value, percent_encoding::NON_ALPHANUMERIC);
        let reply = page(&format!("http://{}/api/v1/{path}?{name}={encoded}", self.0));
        reply.map_or(Value::Null, |text| serde_json::from_str::<Value>(&text).unwrap()["data"].take())
    }

    /// Waits until the query gives a number.
    async fn value_of(&self, query: &str) -> f64 {
        let value = async || {
            let series = self.ask("query", "query", query)["result"].as_array()?.clone();
            series
                .iter()
                .filter_map(|series| series["value"][1].as_str()?.parse::<f64>().ok())
                .find(|value| !value.is_nan())
        };
        eventually(&format!("`{query}` has a value"), value).await
    }
}

#[tokio::test]
async fn promtool_and_prometheus_take_the_metrics_and_every_generated_query_finds_its_series() {
    const CONTROLLER: &str = "src/controllers/backup_aggregator.rs";
    let project = Project::new("watched-shop", &["--kind", "Backup", "--aggregate"]).await;
    let metrics = r#"
        #[handle(name = "shop_visits", help = "Runs \\ \"all\".", label_names = ["namespace"])]
        visits: operator_core::Counter<1>,
        #[handle(name = "shop_members", help = "Members")]
        members: operator_core::Gauge,
        #[handle(name = "shop_sizes_bytes", help = "Sizes", buckets = [1, 10])]
        sizes: operator_core::Histogram,
        status:"#;
    project.edit(CONTROLLER, "status:", metrics);
    let measures = r#"
        self.visits.with(["a \"b\"\\\n"]).inc();
        self.members.set(2.5);
        self.sizes.observe(3.0);
        if !members.is_empty() { return Err("out of tape".into()); }
        let mut page"#;
    project.edit(CONTROLLER, "let mut page", measures);
    project.edit(CONTROLLER, "group_by = namespace_of", r#"group_by = namespace_of, max_backoff = "200ms""#);
    succeeds(project.cli(&["generate"])).await;

    let [metrics_address, address] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port().unwrap()));
    let operator = Binary::new(build(&project.folder, "watched-shop").await)
        .args(["--metrics-bind-address", &metrics_address]);
    let sample = manifests::read(project.folder.join("samples/backup.yaml")).unwrap().remove(0);
    let cluster = Cluster::builder().local().operator(operator).object(&sample).start().await.unwrap();
    cluster.leader().await.unwrap().logged("out of tape").await;

    let (promtool, alerts) = (promtool().await, project.folder.join("config/prometheus/alerts.yaml"));
    let generated = |file: &str| manifests::read(project.folder.join("config").join(file)).unwrap();
    let reader = generated("rbac/role.yaml").pop().unwrap();
    let (rbac, metadata) = ("rbac.authorization.k8s.io", json!({"name": "prometheus"}));
    let binding = json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": reader["metadata"]["name"]},
        "subjects": [{"kind": "ServiceAccount", "name": "prometheus", "namespace": "default"}],
    });
    let account = |name| json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}});
    cluster.apply_all([reader, binding, account("prometheus"), account("stranger")]).await.unwrap();
    let token = token_of(&cluster, "default", "prometheus", json!({})).await;
    let stranger = token_of(&cluster, "default", "stranger", json!({})).await;
    let text =
        eventually("the reader gets in", async || secure_metrics(&metrics_address, Some(&token)).await.ok())
            .await;
    let linted = run(command(&promtool, &project.folder, &["check", "metrics"]), &text).await;
    assert!(linted.is_success, "{}{}\n{text}", linted.printed, linted.said);
    succeeds(command(&promtool, &project.folder, &["check", "rules", alerts.to_str().unwrap()])).await;

    // Prometheus scrapes as the generated ServiceMonitor says.
    let endpoint = generated("prometheus/service_monitor.yaml")[0]["spec"]["endpoints"][0].clone();
    let job = |name: &str, token: Option<&str>| {
        json!({
            "job_name": name, "static_configs": [{"targets": [metrics_address]}], "scheme": endpoint["scheme"],
            "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
            "authorization": token.map(|token| json!({"credentials": token})),
        })
    };
    let config = json!({
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [alerts],
        "scrape_configs": [job("shop", Some(&token)), job("anonymous", None), job("stranger", Some(&stranger))],
    });
    fs::write(cluster.folder().join("prometheus.yml"), config.to_string()).unwrap();
    let server = tool(
        Program::new("prometheus", "prometheus"),
        &cluster,
        &["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address", &address],
    )
    .await;
    let (_server, prometheus) = (cluster.spawn(server).unwrap(), Prometheus(address));
    assert!(prometheus.value_of(r#"shop_visits_total{namespace="a \"b\"\\\n"}"#).await >= 1.0);
    assert_eq!(prometheus.value_of("shop_members").await, 2.5);
    until("the other two are refused", async || {
        let targets = prometheus.ask("targets", "", "").to_string();
        targets.contains("401 Unauthorized") && targets.contains("403 Forbidden")
    })
    .await;
    assert_eq!(prometheus.value_of(r#"shop_sizes_bytes_bucket{le=~"1(.0)?"}"#).await, 0.0);

    let dashboard: Value = serde_json::from_str(&project.read("config/grafana/dashboard.json")).unwrap();
    for (position, label, value) in [(1, "job", "shop"), (2, "instance", &metrics_address)] {
        let query = dashboard["templating"]["list"][position]["query"].as_str().unwrap();
        let selector =
            query.strip_prefix("label_values(").unwrap().strip_suffix(&format!(", {label})")).unwrap();
        assert_eq!(prometheus.ask(&format!("label/{label}/values"), "match%5B%5D", selector), json!([value]));
    }
    let targets = Vec::from_iter(
        dashboard["panels"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|panel| panel["targets"].as_array())
            .flatten(),
    );
    assert!(targets.len() > 15);
    for target in targets {
        prometheus
            .value_of(
                &target["expr"]
                    .as_str()
                    .unwrap()
                    .replace("$job", "shop")
                    .replace("$instance", &metrics_address)
                    .replace("$__rate_interval", "1m"),
            )
            .await;
    }

    // An alert on a series that does not exist would never fire, so check that each alert's query has a value without
    // its threshold.
    let rules: Value = serde_saphyr::from_str(&fs::read_to_string(&alerts).unwrap()).unwrap();
    for expression in
        rules["groups"][0]["rules"].as_array().unwrap().iter().map(|rule| rule["expr"].as_str().unwrap())
    {
        let inner = expression.strip_prefix("absent").or(expression.rsplitn(3, ' ').nth(2));
        prometheus.value_of(inner.unwrap()).await;
    }
    let raised = || {
        Value::from_iter(
            prometheus.ask("alerts", "", "")["alerts"]
                .as_array()
                .unwrap()
                .iter()
                .map(|alert| alert["annotations"]["summary"].clone()),
        )
    };
    let expected = json!(["1 keys of the controller backup-aggregator of watched-shop are failing."]);
    until("just that alert is raised", async || raised() == expected).await;

    let chart = project.folder.join("charts/watched-shop").display().to_string();
    let with_prometheus = [
        "template",
        &chart,
        "--set",
        "prometheus.enabled=true,prometheus.labels.release=main,networkPolicy.enabled=true",
    ];
    let objects =
        manifests::parse(&succeeds(tool(HELM, &cluster, &with_prometheus).await).await, "the chart").unwrap();
    let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    assert_eq!(
        (&of_kind("PrometheusRule")["spec"], &of_kind("ServiceMonitor")["metadata"]["labels"]),
        (&rules, &json!({"release": "main"}))
    );
    let pod = &of_kind("Deployment")["spec"]["template"];
    let (service, port) = (of_kind("Service"), &pod["spec"]["containers"][0]["ports"][0]);
    assert_eq!(of_kind("ServiceMonitor")["spec"]["selector"]["matchLabels"], service["metadata"]["labels"]);
    assert_eq!(service["spec"]["selector"], pod["metadata"]["labels"]);
    let offered = &service["spec"]["ports"][0];
    assert_eq!((&offered["name"], &offered["targetPort"]), (&endpoint["port"], &port["name"]));
    assert_eq!(of_kind("NetworkPolicy")["spec"]["ingress"][0]["ports"][0]["port"], port["containerPort"]);
    cluster.apply_all([service, of_kind("NetworkPolicy")]).await.unwrap();
}
