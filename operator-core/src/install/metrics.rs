//! The objects through which Prometheus reaches secure metrics.

use serde_json::{Value, json};

use super::{InstallTarget, Workload};

impl InstallTarget<'_> {
    /// The name of the metrics' Service, ServiceMonitor and NetworkPolicy.
    pub(crate) fn metrics_name(self) -> String {
        format!("{}-metrics", self.operator)
    }

    /// The name of the Secret that is mounted on `--metrics-cert-dir`.
    pub(crate) fn metrics_secret_name(self) -> String {
        format!("{}-metrics-cert", self.operator)
    }

    pub(crate) fn metrics_reader_name(self) -> String {
        format!("{}-metrics-reader", self.role_name(None))
    }

    /// The role to bind a scraper to.
    pub(crate) fn metrics_reader(self) -> Value {
        let mut role =
            self.object("rbac.authorization.k8s.io/v1", "ClusterRole", &self.metrics_reader_name(), None);
        role["rules"] = json!([{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]);
        role
    }

    /// A headless Service, because each replica has metrics of its own.
    pub(crate) fn metrics_service(self) -> Value {
        let mut service = self.metrics_object("v1", "Service");
        let port = json!({"name": "metrics", "port": 8443, "protocol": "TCP", "targetPort": "metrics"});
        service["spec"] = json!({
            "clusterIP": "None", "publishNotReadyAddresses": true, "selector": self.pod_labels(), "ports": [port],
        });
        service
    }

    /// Prometheus can verify the operator only if the certificate is the user's own.
    pub(crate) fn service_monitor(self, has_certificate: bool) -> Value {
        let mut monitor = self.metrics_object("monitoring.coreos.com/v1", "ServiceMonitor");
        let tls = match has_certificate {
            true => json!({
                "ca": {"secret": {"name": self.metrics_secret_name(), "key": "ca.crt"}},
                "serverName": format!("{}.{}.svc", self.metrics_name(), self.namespace),
            }),
            false => json!({"insecureSkipVerify": true}),
        };
        let endpoint = json!({
            "port": "metrics", "scheme": "https", "tlsConfig": tls,
            "bearerTokenFile": "/var/run/secrets/kubernetes.io/serviceaccount/token",
        });
        monitor["spec"] =
            json!({"selector": {"matchLabels": monitor["metadata"]["labels"]}, "endpoints": [endpoint]});
        monitor
    }

    /// A policy closes every port that it does not name, so it opens the webhooks and the probes to all. Their callers
    /// are usually on the hosts' network, which no selector matches.
    pub(crate) fn network_policy(self, workload: &Workload) -> Value {
        let ports = |ports: &[Option<u16>]| {
            Vec::from_iter(ports.iter().flatten().map(|port| json!({"port": port, "protocol": "TCP"})))
        };
        let scrapers = json!([{"namespaceSelector": {"matchLabels": {"metrics": "enabled"}}}]);
        let mut rules = vec![json!({"from": scrapers, "ports": ports(&[workload.metrics_port])})];
        let open = ports(&[workload.probe_port, workload.webhook_port]);
        rules.extend((!open.is_empty()).then(|| json!({"ports": open})));
        let mut policy = self.metrics_object("networking.k8s.io/v1", "NetworkPolicy");
        policy["spec"] = json!({"podSelector": {"matchLabels": self.pod_labels()}, "policyTypes": ["Ingress"], "ingress": rules});
        policy
    }

    fn metrics_object(self, api_version: &str, kind: &str) -> Value {
        let mut object = self.object(api_version, kind, &self.metrics_name(), Some(self.namespace));
        object["metadata"]["labels"] = self.pod_labels();
        object["metadata"]["labels"]["app.kubernetes.io/component"] = json!("metrics");
        object
    }
}
