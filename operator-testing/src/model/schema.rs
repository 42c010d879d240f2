//! An OpenAPI schema, of a custom kind or of a built-in one.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, OnceLock},
};

use regex::Regex;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{built_in, cel::Rules};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Schema {
    /// The name of the built-in definition that this schema stands for.
    #[serde(rename = "$ref")]
    pub(super) reference: Option<String>,
    #[serde(skip)]
    referenced: OnceLock<&'static Schema>,
    /// The name of a built-in definition. It is empty in any other schema.
    #[serde(skip)]
    pub(super) name: &'static str,
    #[serde(rename = "type")]
    pub(super) type_: String,
    pub(super) format: String,
    pub(super) nullable: bool,
    pub(super) default: Option<Value>,
    pub(super) properties: BTreeMap<String, Schema>,
    #[serde(deserialize_with = "schema_or_flag")]
    pub(super) additional_properties: Option<Box<Schema>>,
    pub(super) items: Option<Box<Schema>>,
    pub(super) required: Vec<String>,
    #[serde(rename = "enum")]
    pub(super) choices: Vec<Value>,
    pub(super) minimum: Option<f64>,
    pub(super) maximum: Option<f64>,
    pub(super) exclusive_minimum: bool,
    pub(super) exclusive_maximum: bool,
    pub(super) multiple_of: Option<f64>,
    pub(super) min_length: Option<usize>,
    pub(super) max_length: Option<usize>,
    pub(super) min_items: Option<usize>,
    pub(super) max_items: Option<usize>,
    pub(super) min_properties: Option<usize>,
    pub(super) max_properties: Option<usize>,
    pub(super) pattern: Option<String>,
    #[serde(skip)]
    pub(super) regex: OnceLock<Option<Regex>>,
    pub(super) all_of: Vec<Schema>,
    pub(super) any_of: Vec<Schema>,
    pub(super) one_of: Vec<Schema>,
    pub(super) not: Option<Box<Schema>>,
    #[serde(rename = "x-kubernetes-list-type")]
    list_type: String,
    #[serde(rename = "x-kubernetes-list-map-keys")]
    list_map_keys: Vec<String>,
    #[serde(rename = "x-kubernetes-map-type")]
    map_type: Option<String>,
    #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
    pub(super) preserves_unknown_fields: bool,
    #[serde(rename = "x-kubernetes-int-or-string")]
    pub(super) is_int_or_string: bool,
    /// The CEL rules of this value. [`Schema::of_custom_kind`] adds them.
    pub(super) rules: Option<Rules>,
}

/// The schema of a value that may hold anything. Its maps merge by key, and its lists are atomic.
pub(super) static ANY: LazyLock<Schema> =
    LazyLock::new(|| Schema { preserves_unknown_fields: true, nullable: true, ..Schema::default() });

fn schema_or_flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<Schema>>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Bool(is_open) => Ok(is_open.then(|| Box::new(Schema { nullable: true, ..Schema::default() }))),
        schema => serde_json::from_value(schema).map_err(serde::de::Error::custom),
    }
}

impl Schema {
    /// Reads the `openAPIV3Schema` of a CRD.
    pub(super) fn of_custom_kind(schema: &Value) -> serde_json::Result<Self> {
        let mut schema = schema.clone();
        prepare(&mut schema);
        add_object_fields(&mut schema, true);
        serde_json::from_value(schema)
    }

    /// Follows the reference, if this schema is one.
    pub(super) fn resolved(&self) -> &Self {
        match &self.reference {
            Some(name) => self.referenced.get_or_init(|| built_in::definition(name).unwrap_or(&ANY)),
            None => self,
        }
    }

    /// The schema of a map's member, or `None` if the map can have no member of that name.
    pub(super) fn member(&self, name: &str) -> Option<&Self> {
        let map = self.resolved();
        let is_open = map.preserves_unknown_fields || map.properties.is_empty();
        map.properties.get(name).or(map.additional_properties.as_deref()).or(is_open.then(|| &*ANY))
    }

    pub(super) fn item(&self) -> &Self {
        self.resolved().items.as_deref().unwrap_or(&ANY)
    }

    pub(super) fn is_atomic_map(&self) -> bool {
        self.map_type.as_deref().or(self.resolved().map_type.as_deref()) == Some("atomic")
    }

    /// The fields that identify an item of this list. A set has none, and an atomic list gives `None`.
    pub(super) fn list_keys(&self) -> Option<&[String]> {
        matches!(&*self.list_type, "map" | "set").then_some(&self.list_map_keys)
    }

    /// Identifies `item` in this list as `managedFields` do: `k:` and its keys, or in a set `v:` and its value. A key
    /// that the item leaves out gets its default.
    pub(super) fn key_of(&self, item: &Value) -> String {
        if self.list_map_keys.is_empty() {
            return format!("v:{item}");
        }
        let default = |name| self.item().resolved().properties.get(name)?.default.as_ref();
        let keys = self
            .list_map_keys
            .iter()
            .filter_map(|name| Some((name, item.get(name).or_else(|| default(name))?)));
        format!("k:{}", json!(BTreeMap::from_iter(keys)))
    }

    /// Whether this schema or one below it has CEL rules.
    pub(super) fn has_rules(&self) -> bool {
        let mut below = self
            .properties
            .values()
            .chain(self.items.as_deref())
            .chain(self.additional_properties.as_deref());
        self.rules.is_some() || below.any(Self::has_rules)
    }
}

/// The schemas of the values directly below the value that `schema` describes.
pub(super) fn subschemas(schema: &mut Value) -> impl Iterator<Item = &mut Value> {
    let members = schema.as_object_mut().into_iter().flatten();
    members.flat_map(|(name, member)| match name.as_str() {
        "properties" => Vec::from_iter(member.as_object_mut().into_iter().flat_map(|all| all.values_mut())),
        "items" | "additionalProperties" => vec![member],
        _ => Vec::new(),
    })
}

/// Adds the `rules` of each value that has CEL rules.
fn prepare(schema: &mut Value) {
    if schema.get("x-kubernetes-validations").is_some() {
        schema["rules"] = Rules::source_of(schema);
    }
    // The items of a list inherit this marker.
    if schema["x-kubernetes-preserve-unknown-fields"] == true && schema["items"].is_object() {
        schema["items"]["x-kubernetes-preserve-unknown-fields"] = json!(true);
    }
    subschemas(schema).for_each(prepare);
}

/// Adds `apiVersion`, `kind` and `metadata` to the root and to each embedded resource, as the API server does.
pub(super) fn add_object_fields(schema: &mut Value, is_root: bool) {
    subschemas(schema).for_each(|below| add_object_fields(below, false));
    if is_root || schema["x-kubernetes-embedded-resource"] == true {
        let metadata = &mut schema["properties"]["metadata"];
        metadata["$ref"] = json!(built_in::OBJECT_META);
        for name in ["apiVersion", "kind"] {
            schema["properties"][name]["type"] = json!("string");
            let mut required = schema["required"].as_array().cloned().unwrap_or_default();
            required.extend((!is_root && !required.contains(&json!(name))).then(|| json!(name)));
            schema["required"] = required.into();
        }
    }
}
