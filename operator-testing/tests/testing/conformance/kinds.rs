//! The kinds that the requests are about, and the templates of their random objects.

use fastrand::Rng;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::kinds::*;

/// Fills in a template. A member of a map is left out at random, unless its name ends in `!`. A list starts with a
/// sign:
///
/// - `|` stands for one of the other items;
/// - `?` stands for the first of them, and rarely for one of the rest, which are mistakes;
/// - `&` stands for a list of some of them, in any order and rarely with one of them twice;
/// - `&!` stands for a list of all of them.
pub fn fill(template: &Value, random: &mut Rng) -> Value {
    match template {
        Value::Object(members) => {
            let members = members.iter().filter_map(|(name, member)| {
                let odds = if name.ends_with('!') {
                    100
                } else if name.starts_with("unknown") {
                    2
                } else {
                    55
                };
                (random.u8(..100) < odds).then(|| (name.trim_end_matches('!'), fill(member, random)))
            });
            members.collect()
        }
        Value::Array(items) => match (items[0].as_str().unwrap(), &items[1..]) {
            ("?", [usual, ..]) if random.u8(..100) >= 3 => fill(usual, random),
            ("?", [_, choices @ ..]) | ("|", choices) => fill(random.choice(choices).unwrap(), random),
            ("&!", items) => items.iter().map(|item| fill(item, random)).collect(),
            (_, items) => {
                let mut chosen = Vec::from_iter(items.iter().filter(|_| random.u8(..100) < 60));
                chosen.extend(chosen.first().copied().filter(|_| random.u8(..100) < 2));
                random.shuffle(&mut chosen);
                chosen.into_iter().map(|item| fill(item, random)).collect()
            }
        },
        scalar => scalar.clone(),
    }
}

pub struct Kind {
    /// The path of each API version.
    pub versions: &'static [&'static str],
    pub kind: &'static str,
    pub plural: &'static str,
    pub field_selectors: &'static [&'static str],
    /// Returns the template of an object in an API version, without its metadata.
    pub template: fn(&str) -> Value,
}

pub const CONFIG_MAP: Kind = Kind {
    versions: &["/api/v1"],
    kind: "ConfigMap",
    plural: "configmaps",
    field_selectors: &["data.a=1"],
    template: |_| {
        let data = json!({"a": ["|", "1", "2"], "b": ["?", ["|", "1", "", "<\u{e9}>"], 1, null], "unknown key": "1"});
        json!({"data": data, "binaryData": {"c!": ["?", "eA==", "?"]}, "immutable": ["?", null, true], "unknown": 1})
    },
};

pub const KINDS: [Kind; 9] = [
    CONFIG_MAP,
    WIDGET,
    WIDGET,
    WIDGET,
    Kind {
        versions: &["/apis/model.example.com/v1", "/apis/model.example.com/v2"],
        kind: "Gizmo",
        plural: "gizmos",
        field_selectors: &[],
        template: |version| match version.ends_with("v1") {
            true => json!({"spec": {"size": ["|", 1, 2, 3, 13], "colour": ["|", "red", "blue"]}}),
            false => json!({"spec": {"length": ["|", 1, 2, 3, 13], "paint": ["|", "red", "blue"]}}),
        },
    },
    Kind {
        versions: &["/api/v1"],
        kind: "Secret",
        plural: "secrets",
        field_selectors: &["type=Opaque", "type!=Opaque"],
        template: |_| json!({"data": {"a": ["|", "eA==", "eQ\n==\n"]}, "stringData": {"a": "x", "b": "z"}, "type": ["?", "Opaque", "a.b/c"]}),
    },
    Kind {
        versions: &["/apis/coordination.k8s.io/v1"],
        kind: "Lease",
        plural: "leases",
        field_selectors: &[],
        template: |_| {
            let time = json!(["|", "2030-01-01T00:00:00.000000Z", "2030-01-01T02:00:00.123456+01:00"]);
            json!({"spec": {"holderIdentity": ["|", "a", "b", ""], "leaseDurationSeconds": ["?", 15, "15"], "renewTime": time}})
        },
    },
    Kind {
        versions: &["/apis/apps/v1"],
        kind: "Deployment",
        plural: "deployments",
        field_selectors: &[],
        template: workload,
    },
    Kind {
        versions: &["/apis/apps/v1"],
        kind: "StatefulSet",
        plural: "statefulsets",
        field_selectors: &[],
        template: workload,
    },
];

/// Every object from this template has the fields that the API server requires, since the model does not check for
/// them.
fn workload(_: &str) -> Value {
    let variable = |name| json!({"name!": name, "value": ["|", "1", "2"]});
    let port = |port, protocol| json!({"containerPort!": port, "protocol!": protocol, "hostIP": "192.0.2.1"});
    let container = |name| {
        json!({
            "readinessProbe": {"httpGet!": {"port!": 80, "path": "/ready"}, "periodSeconds": 5},
            "name!": name, "image!": ["|", "a:1", "a:latest", "a"], "args": ["&", "-a", "-b"], "unknown": 1,
            "env": ["&", variable("A"), variable("B"), variable("C")], "resources": {"limits": {"cpu": ["|", "1", 2, "0.5", "2000m", 0.25, "1e3"], "memory": ["?", ["|", "1024Mi", "1.5Gi", "1000Ki", "0.5Ki", "12000k", "0"], "lots"]}},
            "ports": ["&", port(80, "TCP"), port(80, "UDP"), port(81, "TCP")],
        })
    };
    let containers = json!([
        "|",
        ["&!", container("main")],
        ["&!", container("main"), container("side")],
        ["&!", container("side"), container("main")]
    ]);
    let condition = |type_| json!({"type!": type_, "status!": ["|", "True", "False"], "reason": "Because"});
    json!({
        "spec!": {
            "replicas": ["?", ["|", 0, 1, 2], "2"],
            "revisionHistoryLimit": ["|", 5, 10],
            "selector!": {"matchLabels!": {"app!": ["?", "a", "b"]}},
            "template!": {
                "metadata!": {"labels!": {"app!": "a", "tier": "web"}},
                "spec!": {"containers!": containers, "volumes": ["&", {"name!": "config", "configMap!": {"name!": "a"}}], "nodeSelector": {"disk": "ssd", "zone": "a"}},
            },
        },
        "status": {"observedGeneration": ["|", 1, 2], "conditions": ["&", condition("Available"), condition("Progressing")]},
    })
}

const WIDGET: Kind = Kind {
    versions: &["/apis/model.example.com/v1", "/apis/model.example.com/v1", "/apis/model.example.com/v2"],
    kind: "Widget",
    plural: "widgets",
    field_selectors: &["spec.colour=red", "spec.colour!=red", "spec.size=1", "spec.size=0", "spec.size="],
    template: |_| {
        let part = |name| json!({"name!": ["?", name, null], "zone": ["?", "a", "b"], "count": ["?", ["|", 1, 2, 3], -1], "unknown": 1});
        let condition = |type_| json!({"type!": type_, "status!": ["?", ["|", "True", "False"], "Maybe"]});
        json!({
            "spec!": {
                "size!": ["?", ["|", 1, 2, 3], 0, 11, "1", 1.5, null],
                "limit": ["?", 10, 2],
                "mode": ["?", "on", null],
                "link": ["?", "https://example.com/a?b=c", "not a link"],
                "target": {"namespace": ["?", "shop", "kube-system"], "weight!": ["?", ["|", 1, 0.5], 2], "zones!": ["?", ["|", ["&!", "a", "b"], ["&!", "b", "a"]], ["&!", "a"]]},
                "colour": ["?", ["|", "red", "blue", null], "pink"],
                "code": ["?", ["|", "ab", "abc"], "a", "abcdef", "AB"],
                "serial": ["?", "one", "two"],
                "note": ["|", "hello", null],
                "address": ["?", ["|", "192.0.2.1", "010.0.0.1"], "192.0.2"],
                "port": ["?", ["|", 80, "http"], true],
                "ratio": ["?", ["|", 0.5, 0.75], -0.5, 0.3],
                "tags": ["&", "a", "b", ["?", "c", 1]],
                "steps": ["&", 1, 2, 3],
                "parts": ["&", part("a"), part("b"), part("c")],
                "notes": {"a": ["?", "1", 1, null], "b": "2", "c": "3"},
                "selector": {"a": "1", "b": ["|", "2", "3"]},
                "nested": {"inner": {"flag": ["|", true, false], "level": ["|", 1, 2]}},
                "free": {"any": ["|", 1, null, {"deep": ["&", 1, 2], "other": "x"}], "thing": "x"},
                "source": ["?", ["|", {"file!": "a"}, {"url!": "b"}], {"file!": "a", "url!": "b"}],
                "budget": ["?", 5, 3_000_000_000u32],
                "probe": ["?", ["|", {"kind!": "tcp"}, {"kind!": "http", "path!": "/"}], {"kind!": "http", "path!": ""}, {"kind!": "udp"}],
                "unknown": 1,
            },
            "status": {"seen": ["?", ["|", 1, 2], -1], "conditions": ["&", condition("Ready"), condition("Sound")], "unknown": 1},
            "unknown": 1,
        })
    },
};

/// `v2` has the same fields as `v1` and fewer constraints, so it can store values that `v1` keeps only while they do
/// not change.
pub fn widget_crd() -> Value {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let keyed = |keys: Value, mut item: Value, required: Value| {
        item["required"] = required;
        json!({"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": keys, "items": item})
    };
    let part = object(json!({"name": text, "zone": {"type": "string", "default": "a"}, "count": number}));
    let condition = object(json!({"type": text, "status": {"type": "string", "enum": ["True", "False"]}}));
    let lax = object(json!({
        "spec": object(json!({
            "size": number, "limit": {"type": "integer", "default": 10}, "code": text, "serial": text, "address": text,
            "colour": {"type": "string", "default": "red"},
            "note": {"type": "string", "nullable": true},
            "mode": {"type": "string", "nullable": true},
            "link": text,
            "target": object(json!({"namespace": text, "weight": {"type": "number"}, "zones": {"type": "array", "items": text, "x-kubernetes-list-type": "set"}})),
            "port": {"x-kubernetes-int-or-string": true},
            "ratio": {"type": "number"},
            "tags": {"type": "array", "items": text, "x-kubernetes-list-type": "set"},
            "steps": {"type": "array", "items": number},
            "parts": keyed(json!(["name", "zone"]), part, json!(["name"])),
            "notes": {"type": "object", "additionalProperties": text},
            "selector": {"type": "object", "additionalProperties": text, "x-kubernetes-map-type": "atomic"},
            "nested": object(json!({"inner": object(json!({"flag": {"type": "boolean"}, "level": {"type": "integer", "default": 1}}))})),
            "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
            "source": object(json!({"file": text, "url": text})),
            "budget": number,
            "probe": object(json!({"kind": text, "path": text})),
        })),
        "status": object(json!({"seen": number, "conditions": keyed(json!(["type"]), condition, json!(["type"]))})),
    }));
    let rule = |rule: Value| json!({"x-kubernetes-validations": [rule]});
    let mut strict = lax.clone();
    let constraints = json!({"properties": {
        "spec": {
            "required": ["size"],
            "x-kubernetes-validations": [{"rule": "self.size <= self.limit", "message": "too large", "fieldPath": ".size"}],
            "properties": {
                "size": {"minimum": 1, "maximum": 10},
                "colour": {"enum": ["red", "blue"]},
                "code": {"minLength": 2, "maxLength": 5, "pattern": "^[a-z]+$"},
                "serial": rule(json!({"rule": "self == oldSelf", "reason": "FieldValueForbidden"})),
                "address": {"format": "ipv4"},
                "mode": {"enum": ["on", "off", null]},
                "link": {"format": "uri"},
                "target": {
                    "x-kubernetes-validations": [{"rule": "!has(self.namespace) || self.namespace != 'kube-system'"}, {"rule": "size(self.zones) >= 0 || !has(self.namespace)"}],
                    "properties": {"weight": rule(json!({"rule": "self * 100.0 <= 100.0"})), "zones": {"maxItems": 2, "items": {"maxLength": 8}, "x-kubernetes-validations": [{"rule": "self == oldSelf"}]}},
                },
                "ratio": {"minimum": 0, "exclusiveMinimum": true, "multipleOf": 0.25},
                "tags": {"maxItems": 3},
                "parts": {"maxItems": 8, "items": {"properties": {"count": rule(json!({"rule": "self >= oldSelf - 1"}))}}},
                "notes": {"maxProperties": 3},
                "budget": {"format": "int32"},
                "probe": {"oneOf": [
                    {"properties": {"kind": {"enum": ["tcp"]}}},
                    {"properties": {"kind": {"enum": ["http"]}, "path": {"minLength": 1}}, "required": ["path"]},
                ]},
                "source": {"oneOf": [{"required": ["file"]}, {"required": ["url"]}]},
            },
        },
        "status": {"default": {"seen": 0}, "properties": {"seen": rule(json!({"rule": "self >= 0"}))}},
    }});
    json_patch::merge(&mut strict, &constraints);
    let versions = [("v1", strict), ("v2", lax)].map(|(name, schema)| {
        json!({
            "name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": schema},
            "subresources": {"status": {}}, "selectableFields": [{"jsonPath": if name == "v1" { ".spec.colour" } else { ".spec.size" }}],
        })
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "widgets.model.example.com"},
        "spec": {"group": "model.example.com", "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"}, "versions": versions},
    })
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "model.example.com", version = "v1", kind = "Gizmo", plural = "gizmos", namespaced)]
pub struct GizmoSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    colour: Option<String>,
}

pub mod v2 {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "model.example.com", version = "v2", kind = "Gizmo", plural = "gizmos", namespaced)]
    pub struct GizmoSpec {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub length: Option<i32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub paint: Option<String>,
    }
}

impl From<Gizmo> for v2::Gizmo {
    fn from(Gizmo { spec, .. }: Gizmo) -> Self {
        Self::new("", v2::GizmoSpec { length: spec.size, paint: spec.colour })
    }
}

impl From<v2::Gizmo> for Gizmo {
    fn from(v2::Gizmo { spec, .. }: v2::Gizmo) -> Self {
        Self::new("", GizmoSpec { size: spec.length, colour: spec.paint })
    }
}

#[derive(Controller)]
struct Gatekeeper;

#[hooks]
impl Gatekeeper {
    #[mutate]
    async fn paint(&self, _: &AdmissionCx, gizmo: &mut Gizmo) -> Result<()> {
        gizmo.spec.colour.get_or_insert_with(|| "grey".into());
        Ok(())
    }

    #[validate]
    async fn measure(&self, cx: &AdmissionCx, gizmo: &Gizmo) -> Result<()> {
        if gizmo.spec.size == Some(13) {
            cx.deny("spec.size", "it is unlucky");
        }
        Ok(())
    }

    /// A webhook for a built-in kind has a namespace selector and a match condition.
    #[mutate(labels = "tier=db")]
    async fn stamp(&self, _: &AdmissionCx, secret: &mut Secret) -> Result<()> {
        secret.annotations_mut().insert("stamped".into(), "yes".into());
        Ok(())
    }
}

/// An operator that has only webhooks.
pub fn gatekeeper() -> Operator {
    Operator::new("gatekeeper").crd_version::<v2::Gizmo, Gizmo>().controller::<Gatekeeper>()
}
