//! How tests name kinds and objects, and how messages show them.

use std::any::TypeId;

use operator_core::Kind;
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Context, Error, Result};

/// The group, plural, namespace and name that identify an object, whether or not the object exists.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub(crate) group: String,
    pub(crate) plural: String,
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl Address {
    /// `name` is `namespace/name`, or a name in `usual_namespace`.
    pub(crate) fn of<K: Kind>(name: &str, usual_namespace: &str) -> Self {
        let (namespace, name) = match name.split_once('/') {
            _ if TypeId::of::<K::Scope>() == TypeId::of::<k8s_openapi::ClusterResourceScope>() => {
                (None, name)
            }
            Some((namespace, name)) => (Some(namespace.into()), name),
            None => (Some(usual_namespace.into()), name),
        };
        Self { group: K::group(&()).into(), plural: K::plural(&()).into(), namespace, name: name.into() }
    }

    pub(crate) fn of_object(group: &str, plural: &str, object: &Value) -> Self {
        let namespace = object["metadata"]["namespace"].as_str().map(str::to_owned);
        Self {
            group: group.into(),
            plural: plural.into(),
            namespace,
            name: text_at(object, "/metadata/name").into(),
        }
    }

    pub(crate) fn is_of<K: Kind>(&self) -> bool {
        self.group == K::group(&()) && self.plural == K::plural(&())
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.member().1.is_empty() && self.plural == "secrets"
    }

    /// The same address in the member cluster `name`. It differs from every address at home, since no group has an `@`.
    pub(crate) fn in_member(self, name: &str) -> Self {
        Self { group: format!("{}@{name}", self.group), ..self }
    }

    /// The name of the member cluster, if any, and the object's own group.
    pub(crate) fn member(&self) -> (Option<&str>, &str) {
        self.group.split_once('@').map_or((None, &self.group), |(group, name)| (Some(name), group))
    }

    /// `namespace/name`, or only the name.
    pub(crate) fn key(&self) -> String {
        self.namespace.iter().chain([&self.name]).cloned().collect::<Vec<_>>().join("/")
    }
}

/// The namespaces of a cluster, as a test sees them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Territory {
    /// The namespace for objects that do not name one.
    pub(crate) own: String,
    /// The namespaces that existed before the test. Lists leave out the objects in them, except in `own`.
    pub(crate) foreign: Vec<String>,
}

impl Territory {
    pub(crate) fn includes(&self, namespace: Option<&String>) -> bool {
        namespace.is_none_or(|namespace| *namespace == self.own || !self.foreign.contains(namespace))
    }
}

/// Returns the string at `pointer`, or an empty string if there is no string there.
pub(crate) fn text_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn to_json(object: &impl Serialize) -> Result<Value> {
    serde_json::to_value(object).cannot("write an object as JSON")
}

/// Returns `object` without the metadata that only the API server sets, so that a test can read an object, edit it and
/// apply it.
pub(crate) fn to_applicable(object: &impl Serialize) -> Result<Value> {
    let mut object = to_json(object)?;
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        for field in ["managedFields", "resourceVersion", "uid", "creationTimestamp", "generation"] {
            metadata.remove(field);
        }
    }
    Ok(object)
}

pub(crate) fn decode<K: Kind>(object: &Value) -> Result<K> {
    K::deserialize(object).cannot(format_args!("read {} {}", K::kind(&()), text_at(object, "/metadata/name")))
}

/// Returns an error that says that there is no `K` called `name`, and lists the objects that do exist.
pub(crate) fn missing<K: Kind>(name: &str, usual_namespace: &str, others: &[K]) -> Error {
    const MOST_NAMED: usize = 10;
    let key = |other: &K| {
        let meta = other.meta();
        meta.namespace.iter().chain(&meta.name).cloned().collect::<Vec<_>>().join("/")
    };
    let known = match Vec::from_iter(others.iter().take(MOST_NAMED).map(key)).join(", ") {
        names if names.is_empty() => ", nor any other".into(),
        names => format!(". There are: {names}{}", if others.len() > MOST_NAMED { ", and more" } else { "" }),
    };
    Error(format!("there is no {} {}{known}", K::kind(&()), Address::of::<K>(name, usual_namespace).key()))
}

pub(crate) fn not_served(api_version: &str, kind: &str) -> Error {
    Error(format!(
        "the cluster serves no {kind} in {api_version}. Check the spelling, and that its CRD is installed: an operator \
         lists its own with `Operator::crd`, and `ClusterBuilder::object` adds any other"
    ))
}

/// The API version, the kind and the name.
pub(crate) fn identity(object: &Value) -> Result<[&str; 3]> {
    let parts = ["/apiVersion", "/kind", "/metadata/name"].map(|pointer| text_at(object, pointer));
    match parts.contains(&"") {
        true => Err(Error("an object needs `apiVersion`, `kind` and `metadata.name`".into())),
        false => Ok(parts),
    }
}

pub(crate) fn group_of(api_version: &str) -> &str {
    api_version.rsplit_once('/').map_or("", |(group, _)| group)
}

/// Returns the object's UID and resource version.
pub(crate) fn stamp(object: &Value) -> [&str; 2] {
    ["/metadata/uid", "/metadata/resourceVersion"].map(|pointer| text_at(object, pointer))
}

/// Returns the object's resource version, or zero if that is not a number.
pub(crate) fn version_of(object: &Value) -> u64 {
    text_at(object, "/metadata/resourceVersion").parse().unwrap_or(0)
}

pub(crate) fn is_crd(object: &Value) -> bool {
    object["kind"] == "CustomResourceDefinition"
}

/// Returns `object` in a form that a message may show: without `managedFields`, and with a Secret's values hidden.
pub(crate) fn presentable(object: &Value, is_secret: bool) -> Value {
    let mut object = object.clone();
    object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
    // kubectl copies the data into an annotation.
    for pointer in ["/data", "/stringData", "/metadata/annotations"].into_iter().filter(|_| is_secret) {
        let values = object.pointer_mut(pointer).and_then(Value::as_object_mut).into_iter().flatten();
        values.for_each(|(_, value)| *value = json!("(hidden)"));
    }
    object
}
