//! The Deployment that runs an operator, and its disruption budget.

use std::time::Duration;

use serde_json::{Value, json};

use super::InstallTarget;

/// After its hooks have stopped, a replica may wait for a last write and then release the lock.
const AFTER_HOOKS: Duration = Duration::from_secs(10);

/// A Service keeps sending requests to a pod for a moment after the pod starts terminating.
const PRE_STOP_DELAY: Duration = Duration::from_secs(5);

pub(crate) struct Workload<'a> {
    pub(crate) image: &'a str,
    pub(crate) arguments: Vec<String>,
    pub(crate) metrics_port: Option<u16>,
    pub(crate) probe_port: Option<u16>,
    pub(crate) webhook_port: Option<u16>,
    pub(crate) certificates: Vec<MountedSecret>,
    pub(crate) grace_period: Duration,
    /// Whether two replicas must never run at once, as without an election.
    pub(crate) runs_alone: bool,
}

pub(crate) struct MountedSecret {
    pub(crate) volume: &'static str,
    pub(crate) secret: String,
    pub(crate) folder: String,
}

impl Workload<'_> {
    pub(crate) fn objects(&self, target: InstallTarget) -> Vec<Value> {
        let labels = target.pod_labels();
        let selector = json!({"matchLabels": labels});
        let strategy = match self.runs_alone {
            true => json!({"type": "Recreate"}),
            false => json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}),
        };
        let mut deployment = target.own_object("apps/v1", "Deployment");
        deployment["spec"] = json!({
            "replicas": if self.runs_alone { 1 } else { 2 },
            "selector": selector,
            "strategy": strategy,
            "template": {"metadata": {"labels": labels}, "spec": self.pod(target, &selector)},
        });
        let mut budget = target.own_object("policy/v1", "PodDisruptionBudget");
        budget["spec"] =
            json!({"selector": selector, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
        [deployment].into_iter().chain((!self.runs_alone).then_some(budget)).collect()
    }

    /// The pod sets no `runAsUser`, so that a platform which assigns user IDs can do so.
    fn pod(&self, target: InstallTarget, selector: &Value) -> Value {
        let delay = self.webhook_port.map_or(Duration::ZERO, |_| PRE_STOP_DELAY);
        let mut pod = json!({
            "serviceAccountName": target.operator,
            // The environment variables of service links could be mistaken for the operator's flags.
            "enableServiceLinks": false,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": (delay + self.grace_period + AFTER_HOOKS).as_millis().div_ceil(1000),
            "topologySpreadConstraints": [{
                "labelSelector": selector,
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
            }],
            "containers": [self.container()],
        });
        if !delay.is_zero() {
            pod["containers"][0]["lifecycle"] = json!({"preStop": {"sleep": {"seconds": delay.as_secs()}}});
        }
        if !self.certificates.is_empty() {
            let each = self.certificates.iter();
            pod["volumes"] = each
                .clone()
                .map(|it| json!({"name": it.volume, "secret": {"secretName": it.secret}}))
                .collect();
            pod["containers"][0]["volumeMounts"] =
                each.map(|it| json!({"name": it.volume, "mountPath": it.folder, "readOnly": true})).collect();
        }
        pod
    }

    fn container(&self) -> Value {
        let from_pod = |name, field| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}});
        let ports =
            [("metrics", self.metrics_port), ("probes", self.probe_port), ("webhooks", self.webhook_port)]
                .into_iter()
                .filter_map(|(name, port)| {
                    Some(json!({"name": name, "containerPort": port?, "protocol": "TCP"}))
                });
        let mut container = json!({
            "name": "manager",
            "image": self.image,
            // The kubelet expands `$(NAME)`, and reads `$$` as `$`.
            "args": Vec::from_iter(self.arguments.iter().map(|argument| argument.replace('$', "$$"))),
            "env": [from_pod("POD_NAME", "metadata.name"), from_pod("POD_NAMESPACE", "metadata.namespace")],
            "ports": Vec::from_iter(ports),
            // A CPU limit would throttle the renewal of the lock.
            "resources": {"requests": {"cpu": "20m", "memory": "64Mi"}, "limits": {"memory": "512Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": true,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        for (probe, path, period) in [("livenessProbe", "/healthz", 20), ("readinessProbe", "/readyz", 5)] {
            if self.probe_port.is_some() {
                container[probe] = json!({"httpGet": {"path": path, "port": "probes"}, "periodSeconds": period, "timeoutSeconds": 5});
            }
        }
        container
    }
}
