//! Alert rules, the objects that give them to the Prometheus operator, and a Grafana dashboard.

use anyhow::Result;
use serde_json::{Value, json};

use super::{deployment_in, text_at};
use crate::template::{render, template};

/// A dashboard panel: its title, its Grafana unit, and its queries, each with a legend. In a query, `JOB` stands for
/// the label matchers of the selected replicas, and `RATE` for Grafana's rate interval.
type Panel = (&'static str, &'static str, &'static [(&'static str, &'static str)]);

const ROWS: [(&str, &[Panel]); 4] = [
    (
        "Health",
        &[
            ("Replicas in each phase", "none", &[("sum by (phase) (operator_phase{JOB}) > 0", "{{phase}}")]),
            (
                "Failing keys",
                "none",
                &[("sum by (controller) (operator_failing_keys{JOB})", "{{controller}}")],
            ),
            (
                "Obstacles",
                "none",
                &[
                    ("max(operator_missing_rights{JOB})", "missing rights"),
                    ("sum(operator_waiting_for_kind{JOB})", "controllers that wait for a kind"),
                    (
                        "sum(max by (watch) (operator_cache_undecodable_objects{JOB}))",
                        "objects that do not decode",
                    ),
                ],
            ),
        ],
    ),
    (
        "Runs",
        &[
            (
                "Runs",
                "ops",
                &[(
                    "sum by (controller, result) (rate(controller_runtime_reconcile_total{JOB}[RATE]))",
                    "{{controller}}: {{result}}",
                )],
            ),
            (
                "Time for a run, 99th percentile",
                "s",
                &[(
                    "histogram_quantile(0.99, sum by (controller, le) (rate(controller_runtime_reconcile_time_seconds_bucket{JOB}[RATE])))",
                    "{{controller}}",
                )],
            ),
            (
                "Writes",
                "ops",
                &[(
                    "sum by (controller, result) (rate(operator_writes_total{JOB}[RATE]))",
                    "{{controller}}: {{result}}",
                )],
            ),
            (
                "Keys",
                "none",
                &[
                    ("sum by (controller) (workqueue_depth{JOB})", "{{controller}}: due"),
                    (
                        "sum by (controller) (controller_runtime_active_workers{JOB})",
                        "{{controller}}: running",
                    ),
                ],
            ),
            (
                "Wait for a worker, 99th percentile",
                "s",
                &[(
                    "histogram_quantile(0.99, sum by (controller, le) (rate(workqueue_queue_duration_seconds_bucket{JOB}[RATE])))",
                    "{{controller}}",
                )],
            ),
            (
                "Oldest run",
                "s",
                &[(
                    "max by (controller) (workqueue_longest_running_processor_seconds{JOB})",
                    "{{controller}}",
                )],
            ),
        ],
    ),
    (
        "Caches",
        &[
            ("Objects", "none", &[("max by (watch) (operator_cache_objects{JOB})", "{{watch}}")]),
            (
                "Silence of each watch",
                "s",
                &[("max by (watch) (operator_watch_silence_seconds{JOB})", "{{watch}}")],
            ),
            (
                "Dependencies, and members of a group",
                "none",
                &[
                    ("sum by (controller) (operator_dependencies{JOB})", "{{controller}}: dependencies"),
                    (
                        "histogram_quantile(0.99, sum by (controller, le) (rate(operator_group_members_bucket{JOB}[RATE])))",
                        "{{controller}}: members, 99th percentile",
                    ),
                ],
            ),
        ],
    ),
    (
        "Process",
        &[
            ("Memory", "bytes", &[("process_resident_memory_bytes{JOB}", "{{instance}}")]),
            ("CPU, in cores", "none", &[("rate(process_cpu_seconds_total{JOB}[RATE])", "{{instance}}")]),
            (
                "Requests to the API server",
                "reqps",
                &[(
                    "sum by (method, code) (rate(rest_client_requests_total{JOB}[RATE]))",
                    "{{method}} {{code}}",
                )],
            ),
            (
                "Terms and failed inits in the last hour",
                "none",
                &[
                    ("sum(increase(operator_terms_total{JOB}[1h]))", "terms"),
                    (
                        "sum by (controller) (increase(operator_init_failures_total{JOB}[1h]))",
                        "{{controller}}: failed inits",
                    ),
                ],
            ),
            (
                "Time for init",
                "s",
                &[(
                    "max by (controller, hook) (operator_init_duration_seconds{JOB})",
                    "{{controller}}: {{hook}}",
                )],
            ),
        ],
    ),
];

/// Returns the alert rules, as a file for Prometheus's `rule_files`.
pub(super) fn alerts(deployment: &Value) -> Result<String> {
    render(template!("generate/alerts.yaml"), &json!({"name": text_at(deployment, "/metadata/name")}))
}

pub(super) fn has_secure_metrics(installation: &[Value]) -> bool {
    installation.iter().any(|object| object["metadata"]["labels"]["app.kubernetes.io/component"] == "metrics")
}

/// The objects for the Prometheus operator. Secure metrics come with a ServiceMonitor, and so need no PodMonitor.
pub(super) fn objects(installation: &[Value]) -> Result<Vec<Value>> {
    let deployment = deployment_in(installation)?;
    let object = |kind, spec: Value| json!({"apiVersion": "monitoring.coreos.com/v1", "kind": kind, "metadata": deployment["metadata"], "spec": spec});
    let scraping =
        json!({"selector": deployment["spec"]["selector"], "podMetricsEndpoints": [{"port": "metrics"}]});
    let monitor = (!has_secure_metrics(installation)).then(|| object("PodMonitor", scraping));
    Ok(monitor
        .into_iter()
        .chain([object("PrometheusRule", serde_saphyr::from_str(&alerts(deployment)?)?)])
        .collect())
}

pub(super) fn dashboard(deployment: &Value) -> Value {
    let (name, source) =
        (text_at(deployment, "/metadata/name"), json!({"type": "prometheus", "uid": "${datasource}"}));
    let (mut panels, mut top) = (Vec::new(), 0);
    for (title, row) in ROWS {
        panels.push(json!({"id": panels.len() + 1, "type": "row", "title": title, "gridPos": {"x": 0, "y": top, "w": 24, "h": 1}}));
        for (position, (title, unit, queries)) in row.iter().enumerate() {
            let targets = queries.iter().zip('A'..).map(|((query, legend), id)| {
                let query = query
                    .replace("JOB", r#"job=~"$job", instance=~"$instance""#)
                    .replace("RATE", "$__rate_interval");
                json!({"refId": id, "expr": query, "legendFormat": legend, "datasource": source})
            });
            panels.push(json!({
                "id": panels.len() + 1, "type": "timeseries", "title": title, "datasource": source,
                "gridPos": {"x": position % 3 * 8, "y": top + 1 + position / 3 * 8, "w": 8, "h": 8},
                "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
                "targets": Vec::from_iter(targets),
            }));
        }
        top += 1 + row.len().div_ceil(3) * 8;
    }
    // Filter by both job and instance. Other programs can share the operator's job, and pods of another cluster can
    // have the same addresses.
    let variable = |label: &str| {
        let query = format!(r#"label_values(operator_info{{operator="{name}"}}, {label})"#);
        json!({"name": label, "type": "query", "datasource": source, "query": query, "refresh": 2, "multi": true, "includeAll": true})
    };
    let variables = json!([{"name": "datasource", "type": "datasource", "query": "prometheus"}, variable("job"), variable("instance")]);
    json!({
        "title": format!("{name} operator"), "tags": ["operator"], "schemaVersion": 39, "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"}, "templating": {"list": variables}, "panels": panels,
    })
}
