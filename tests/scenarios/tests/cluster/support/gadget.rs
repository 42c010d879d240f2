//! Gadget stands for another project's kind, with defaults, atomic lists and a validation rule across two fields. Its
//! Rust type accepts any JSON.

use kube::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "other.example.com",
    version = "v1",
    kind = "Gadget",
    namespaced,
    status = "Value",
    schema = "disabled"
)]
pub struct GadgetSpec {
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

/// Builds the Gadget CRD. `edit` can change the schema, for a test that needs another release of the CRD.
pub fn gadget_crd(edit: impl FnOnce(&mut Value)) -> Value {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let atomic = |properties: Value| json!({"type": "array", "items": object(properties)});
    let keyed = |key: &str, properties: Value| {
        let mut list = atomic(properties);
        (list["x-kubernetes-list-type"], list["x-kubernetes-list-map-keys"]) = (json!("map"), json!([key]));
        list["items"]["required"] = json!([key]);
        list
    };
    let condition = json!({
        "type": text, "status": text, "reason": text, "message": text, "lastTransitionTime": text, "observedGeneration": number,
    });
    let map = json!({"type": "object", "additionalProperties": text});
    let mut source = object(json!({"git": text, "image": text}));
    source["x-kubernetes-validations"] =
        json!([{"rule": "!(has(self.git) && has(self.image))", "message": "choose one"}]);
    let spec = json!({
        "instances": {"type": "integer", "default": 1},
        "mode": {"type": "string", "default": "plain"},
        "enabled": {"type": "boolean"},
        "class": {"type": "string", "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "it is immutable"}]},
        "rules": atomic(json!({"host": text, "weight": {"type": "integer", "default": 1}})),
        "parts": keyed("name", json!({"name": text, "size": {"type": "integer", "default": 1}})),
        "settings": map,
        "hints": {"type": "object", "nullable": true, "additionalProperties": text},
        "source": source,
    });
    let parent = json!({
        "name": text, "controller": text, "kind": {"type": "string", "default": "Gateway"},
        "conditions": keyed("type", condition.clone()),
    });
    let status = json!({
        "note": text,
        "beat": number,
        "tasks": map,
        "conditions": atomic(condition.clone()),
        "parents": atomic(parent),
        "listeners": keyed("name", json!({"name": text, "routes": number, "conditions": atomic(condition)})),
    });
    let mut schema = object(json!({"spec": object(spec), "status": object(status)}));
    edit(&mut schema);
    let scale = json!({"specReplicasPath": ".spec.instances", "statusReplicasPath": ".status.beat"});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "gadgets.other.example.com"},
        "spec": {
            "group": "other.example.com",
            "names": {"kind": "Gadget", "plural": "gadgets"},
            "scope": "Namespaced",
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "subresources": {"status": {}, "scale": scale}, "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

pub fn gadget(spec: Value) -> Value {
    json!({"apiVersion": "other.example.com/v1", "kind": "Gadget", "metadata": {"name": "a"}, "spec": spec})
}
