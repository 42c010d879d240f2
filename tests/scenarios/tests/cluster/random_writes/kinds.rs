//! For each kind: a minimal valid object, and the values that its fields can take.

use crate::support::*;

pub struct Subject {
    pub least: Value,
    pub fields: Vec<Field>,
    /// A field that cannot change, and two values for it.
    pub immutable: Option<(&'static str, [Value; 2])>,
}

#[derive(Clone)]
pub struct Field {
    pub pointer: String,
    pub values: Vec<Value>,
    /// Whether a value that is set by hand can make another field's value invalid, or be made invalid by it.
    pub can_conflict: bool,
}

fn field(pointer: impl Into<String>, values: Value) -> Field {
    Field { pointer: pointer.into(), values: serde_json::from_value(values).unwrap(), can_conflict: false }
}

fn conflicting(pointer: impl Into<String>, values: Value) -> Field {
    Field { can_conflict: true, ..field(pointer, values) }
}

fn subject(api_version: &str, kind: &str, body: Value, fields: impl IntoIterator<Item = Field>) -> Subject {
    let metadata =
        json!({"name": kind.to_lowercase(), "labels": {"kind": kind}, "annotations": {"rewrite": "yes"}});
    let common = [field("/metadata/labels/tier", json!(["web", "db", ""]))];
    let least = with(body, json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}));
    Subject { least, fields: common.into_iter().chain(fields).collect(), immutable: None }
}

impl Subject {
    fn immutable(mut self, pointer: &'static str, values: [Value; 2]) -> Self {
        super::set(&mut self.least, pointer, Some(&values[0]));
        Self { immutable: Some((pointer, values)), ..self }
    }

    pub fn kind(&self) -> &str {
        self.least["kind"].as_str().unwrap()
    }
}

/// Returns the fields of a Pod's spec. `pod` is the JSON pointer to that spec.
fn pod_fields(pod: &str) -> Vec<Field> {
    let main = format!("{pod}/containers/0");
    let from_field = json!({"fieldRef": {"fieldPath": "metadata.name"}});
    vec![
        field(format!("{pod}/nodeSelector"), json!([{"os": "linux"}, {"zone": "a", "os": "linux"}])),
        field(
            format!("{pod}/tolerations"),
            json!([[], [{"operator": "Exists"}], [{"key": "a", "value": ""}, {"key": "b"}]]),
        ),
        field(format!("{pod}/enableServiceLinks"), json!([true, false])),
        field(format!("{main}/args"), json!([[], ["a"], ["<a&b>", "wait\u{85}done"]])),
        field(format!("{main}/imagePullPolicy"), json!(["", "Always"])),
        field(format!("{main}/stdin"), json!([true, false])),
        conflicting(
            format!("{main}/resources"),
            json!([{}, {"limits": {"memory": "2048Mi"}}, {"requests": {"memory": "4Gi", "cpu": "0.5"}}]),
        ),
        conflicting(
            format!("{main}/env"),
            json!([[], [{"name": "A", "value": "1"}], [{"name": "B", "value": ""}, {"name": "A", "valueFrom": from_field}]]),
        ),
        conflicting(
            format!("{main}/ports"),
            json!([
                [{"name": "http", "containerPort": 80}], [{"name": "http", "containerPort": 81}],
                [{"containerPort": 53}, {"containerPort": 53, "protocol": "UDP"}],
            ]),
        ),
        conflicting(
            format!("{main}/livenessProbe"),
            json!([{"httpGet": {"port": 80}}, {"exec": {"command": ["true"]}, "periodSeconds": 3}]),
        ),
        conflicting(
            format!("{pod}/volumes"),
            json!([[{"name": "v", "emptyDir": {}}], [{"name": "v", "configMap": {"name": "c"}}]]),
        ),
    ]
}

pub fn subjects() -> Vec<Subject> {
    let spec = workload(json!({}));
    let job =
        json!({"template": with(spec["template"].clone(), json!({"spec": {"restartPolicy": "Never"}}))});
    let workload = |kind, more: Vec<Field>| {
        subject(
            "apps/v1",
            kind,
            json!({"spec": spec}),
            pod_fields("/spec/template/spec").into_iter().chain(more),
        )
    };
    let replicas = || field("/spec/replicas", json!([0, 2, 5]));
    let surge = json!({"rollingUpdate": {"maxSurge": 2}});
    let claims = |size| json!([{"metadata": {"name": "data"}, "spec": claim_spec(size)}]);
    let role = |name| json!({"kind": "Role", "name": name, "apiGroup": ""});
    let (rbac, network) = ("rbac.authorization.k8s.io/v1", "networking.k8s.io/v1");
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "a"});
    let backend = json!({"service": {"name": "a", "port": {"number": 80}}});
    vec![
        workload(
            "Deployment",
            vec![replicas(), conflicting("/spec/strategy", json!([{}, {"type": "Recreate"}, surge]))],
        ),
        workload(
            "StatefulSet",
            vec![
                replicas(),
                conflicting(
                    "/spec/updateStrategy",
                    json!([{"type": "OnDelete"}, {"rollingUpdate": {"partition": 1}}]),
                ),
            ],
        )
        .immutable("/spec/volumeClaimTemplates", ["1Gi", "2Gi"].map(claims)),
        workload("DaemonSet", vec![field("/spec/minReadySeconds", json!([0, 5]))]),
        subject(
            "batch/v1",
            "CronJob",
            json!({"spec": {"schedule": "@daily", "jobTemplate": {"spec": job}}}),
            pod_fields("/spec/jobTemplate/spec/template/spec"),
        ),
        subject(
            "batch/v1",
            "Job",
            json!({"spec": with(job.clone(), json!({"completions": 5}))}),
            [field("/spec/parallelism", json!([0, 3])), field("/spec/suspend", json!([true, false]))],
        )
        .immutable("/spec/template/spec/hostname", [json!("a"), json!("b")]),
        subject(
            "v1",
            "Service",
            json!({"spec": {"clusterIP": "None", "ipFamilyPolicy": "SingleStack"}}),
            [
                conflicting(
                    "/spec/ports",
                    json!([
                        [{"name": "http", "port": 80}], [{"name": "http", "port": 81, "targetPort": 0}], [{"port": 8080}],
                        [{"name": "tcp", "port": 53}, {"name": "udp", "port": 53, "protocol": "UDP"}],
                    ]),
                ),
                field("/spec/selector", json!([{"app": "a"}, {"app": "b", "tier": ""}])),
                field("/spec/publishNotReadyAddresses", json!([true, false])),
            ],
        ),
        subject("v1", "PersistentVolumeClaim", json!({"spec": claim_spec("1024Mi")}), [])
            .immutable("/spec/storageClassName", [json!("slow"), json!("fast")]),
        subject(
            "v1",
            "ResourceQuota",
            json!({"spec": {"hard": {"count/events": "1000"}}}),
            [field("/spec/hard/count~1leases", json!(["1000", "2k"]))],
        ),
        subject(
            "v1",
            "LimitRange",
            json!({}),
            [field(
                "/spec",
                json!([{"limits": [{"type": "Container", "max": {"cpu": "1000m"}}]}, {"limits": [{"type": "Pod", "max": {"cpu": "8"}}]}]),
            )],
        ),
        subject(
            network,
            "NetworkPolicy",
            json!({"spec": {"podSelector": {}}}),
            [field("/spec/ingress", json!([[], [{}], [{"ports": [{"port": 80}]}]]))],
        ),
        subject(
            network,
            "Ingress",
            json!({"spec": {"rules": [{"host": "a.example.com"}]}}),
            [conflicting(
                "/spec/defaultBackend",
                json!([backend, {"resource": {"kind": "Bucket", "name": "a"}}]),
            )],
        ),
        subject(
            "policy/v1",
            "PodDisruptionBudget",
            json!({}),
            [conflicting("/spec", json!([{"minAvailable": 1}, {"maxUnavailable": "50%"}]))],
        ),
        subject(
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            json!({"spec": {"scaleTargetRef": target, "maxReplicas": 9}}),
            [
                field("/spec/minReplicas", json!([1, 3])),
                conflicting(
                    "/spec/behavior",
                    json!([{"scaleUp": {"stabilizationWindowSeconds": 0}}, {"scaleDown": {"selectPolicy": "Min"}}]),
                ),
            ],
        ),
        subject(
            rbac,
            "RoleBinding",
            json!({}),
            [field(
                "/subjects",
                json!([[{"kind": "User", "name": "a"}], [{"kind": "ServiceAccount", "name": "a"}]]),
            )],
        )
        .immutable("/roleRef", ["one", "two"].map(role)),
        subject(
            "v1",
            "ServiceAccount",
            json!({}),
            [
                field("/imagePullSecrets", json!([[], [{"name": "a"}]])),
                field("/automountServiceAccountToken", json!([true, false])),
            ],
        ),
        subject(
            "v1",
            "Secret",
            json!({"data": {"a": ""}}),
            [field("/data/key", json!(["dmF1bHQ6a2V5", "MQ=="]))],
        )
        .immutable("/type", [json!("Opaque"), json!("example.com/other")]),
        subject(
            "v1",
            "ConfigMap",
            json!({"data": {"a": ""}}),
            [field("/data/dropped", json!(["1"])), field("/data/text", json!(["\u{7f}", " \u{2028} "]))],
        ),
        subject(
            "other.example.com/v1",
            "Gadget",
            json!({"spec": {"mode": "fancy"}}),
            [
                field("/spec/enabled", json!([true, false])),
                field(
                    "/spec/rules",
                    json!([[], [{"host": "a"}], [{"host": "a", "weight": 0}, {"host": "b"}]]),
                ),
                conflicting(
                    "/spec/parts",
                    json!([[], [{"name": "a"}], [{"name": "b", "size": 2}, {"name": "a"}]]),
                ),
                conflicting("/spec/settings", json!([{}, {"a": "1"}, {"b": ""}])),
                conflicting("/spec/hints", json!([{}, {"a": "1"}])),
                conflicting("/spec/source", json!([{"git": "a"}, {"image": "a"}])),
            ],
        )
        .immutable("/spec/class", [json!("one"), json!("two")]),
    ]
}
