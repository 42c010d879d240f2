//! What the API server publishes about a kind under `/openapi/v3`: how its lists merge, and which fields it has.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::path::{FieldPath, PathElement};

/// The schema of one kind. The default schema is empty, and so treats every list as atomic.
#[derive(Default)]
pub(crate) struct KindSchema {
    root: Option<String>,
    components: BTreeMap<String, Node>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Node {
    #[serde(rename = "$ref")]
    reference: Option<String>,
    all_of: Vec<Node>,
    r#type: Option<String>,
    properties: BTreeMap<String, Node>,
    #[serde(deserialize_with = "schema_or_flag")]
    additional_properties: Option<Box<Node>>,
    items: Option<Box<Node>>,
    required: Vec<String>,
    nullable: bool,
    default: Option<Value>,
    r#enum: Vec<Value>,
    minimum: Option<Value>,
    #[serde(rename = "x-kubernetes-list-type")]
    list_type: Option<String>,
    #[serde(rename = "x-kubernetes-list-map-keys")]
    list_map_keys: Vec<String>,
    #[serde(rename = "x-kubernetes-map-type")]
    map_type: Option<String>,
    #[serde(rename = "x-kubernetes-patch-strategy")]
    patch_strategy: Option<String>,
    #[serde(rename = "x-kubernetes-patch-merge-key")]
    patch_merge_key: Option<String>,
    #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
    preserves_unknown_fields: bool,
    #[serde(rename = "x-kubernetes-group-version-kind")]
    kinds: Vec<Value>,
}

fn schema_or_flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<Node>>, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::Bool(is_open) => is_open.then(Box::default),
        schema => serde_json::from_value(schema).ok(),
    })
}

impl KindSchema {
    /// Parses the OpenAPI `document` of the kind's group and version. `None` if the document is invalid or lacks the
    /// kind.
    pub(crate) fn parse(document: &str, group: &str, version: &str, kind: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct OpenApiDocument {
            components: Components,
        }
        #[derive(Deserialize)]
        struct Components {
            schemas: BTreeMap<String, Node>,
        }
        let components = serde_json::from_str::<OpenApiDocument>(document).ok()?.components.schemas;
        let wanted = json!({"group": group, "version": version, "kind": kind});
        let root = components.iter().find(|(_, node)| node.kinds.contains(&wanted))?.0.clone();
        Some(Self { root: Some(root), components })
    }

    pub(crate) fn is_known(&self) -> bool {
        self.root.is_some()
    }

    pub(crate) fn root(&self) -> Schema<'_> {
        Schema { kind: self, node: self.root.as_ref().and_then(|root| self.components.get(root)) }
    }
}

/// The schema of one field, which may be unknown.
#[derive(Clone, Copy)]
pub(crate) struct Schema<'s> {
    kind: &'s KindSchema,
    node: Option<&'s Node>,
}

impl<'s> Schema<'s> {
    pub(crate) fn field(self, name: &str) -> Self {
        Self {
            node: self.find(|node| node.properties.get(name).or(node.additional_properties.as_deref())),
            ..self
        }
    }

    pub(crate) fn items(self) -> Self {
        Self { node: self.find(|node| node.items.as_deref()), ..self }
    }

    pub(crate) fn at(self, path: &FieldPath) -> Self {
        path.0.iter().fold(self, |schema, element| match element {
            PathElement::Field(name) => schema.field(name),
            PathElement::Item(_) | PathElement::Index(_) => schema.items(),
        })
    }

    /// The names of a list's keys, or `None` if it is atomic. A set has no keys.
    pub(crate) fn list_keys(self) -> Option<Vec<String>> {
        let node = self.node?;
        match node.list_type.as_deref() {
            Some("map") => Some(node.list_map_keys.clone()),
            Some("set") => Some(Vec::new()),
            // Older built-in lists state only how a strategic merge patch treats them, and an apply follows that.
            None if node.patch_strategy.as_ref()?.contains("merge") => {
                Some(Vec::from_iter(node.patch_merge_key.clone()))
            }
            _ => None,
        }
    }

    /// Names `item` in a list with these keys. A key that it leaves out gets its default.
    pub(crate) fn element_of(self, item: &Value, keys: &[String]) -> PathElement {
        if keys.iter().all(|name| item.get(name).is_some()) {
            return PathElement::of_item(item, keys);
        }
        let value_of = |name| item.get(name).or(self.items().field(name).default_value()).cloned();
        PathElement::of_item(&keys.iter().filter_map(|name| Some((name, value_of(name)?))).collect(), keys)
    }

    /// Whether this map's members can have any names, as in a container's `limits`.
    pub(crate) fn has_free_keys(self) -> bool {
        self.find(|node| node.additional_properties.as_ref()).is_some()
    }

    pub(crate) fn is_atomic_map(self) -> bool {
        self.find(|node| node.map_type.as_deref()) == Some("atomic")
    }

    pub(crate) fn is_nullable(self) -> bool {
        self.node.is_some_and(|node| node.nullable)
    }

    /// Whether the server would refuse a member of that name in this map.
    pub(crate) fn lacks_field(self, name: &str) -> bool {
        let is_closed = |node: &Node| !node.properties.is_empty() && !node.preserves_unknown_fields;
        self.field(name).node.is_none() && self.find(|node| is_closed(node).then_some(())).is_some()
    }

    /// The members of this map that must be there, and that have no default.
    pub(crate) fn required(self) -> impl Iterator<Item = &'s str> {
        let names = self.find(|node| Some(&node.required).filter(|names| !names.is_empty()));
        names
            .into_iter()
            .flatten()
            .map(String::as_str)
            .filter(move |name| self.field(name).default_value().is_none())
    }

    /// A placeholder value of this type: empty, zero or the minimum, false, or the first value of an enum.
    pub(crate) fn least_value(self) -> Value {
        if let Some(first) = self.find(|node| node.r#enum.first()) {
            return first.clone();
        }
        match self.find(|node| node.r#type.as_deref()) {
            Some("array") => json!([]),
            Some("string") => json!(""),
            Some("boolean") => json!(false),
            Some("object") => {
                Map::from_iter(self.required().map(|name| (name.into(), self.field(name).least_value())))
                    .into()
            }
            _ => self
                .find(|node| node.minimum.clone().filter(|least| least.as_f64() > Some(0.0)))
                .unwrap_or(json!(0)),
        }
    }

    pub(crate) fn default_value(self) -> Option<&'s Value> {
        self.node?.default.as_ref()
    }

    /// Looks in the node, and then in the component that it refers to.
    fn find<T>(self, look: impl Fn(&'s Node) -> Option<T>) -> Option<T> {
        let node = self.node?;
        look(node).or_else(|| {
            let reference =
                [node].into_iter().chain(&node.all_of).find_map(|node| node.reference.as_ref())?;
            look(self.kind.components.get(reference.rsplit('/').next()?)?)
        })
    }
}
