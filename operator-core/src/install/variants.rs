//! One structural schema for an enum whose variants kube cannot merge.

use schemars::Schema;
use serde_json::{Map, Value, json};

/// CEL spells a field with one of these names as `__name__`.
const RESERVED: &str = "as break const continue else false for function if import in let loop namespace null package \
    return true var void while";

/// Lets a CRD hold an enum that has `#[serde(tag = ...)]`, or whose variants differ in shape. kube's derive
/// panics on those.
///
/// A CRD declares each field once, so the variants' fields are merged. The API server then checks the tag, the type of
/// each field, and that the fields required by the tagged variant are present. If variants give one field different
/// limits, only the field's type is checked. If the variants differ in type, as when only some hold data and there is
/// no tag, any value is accepted.
///
/// ```
/// use schemars::JsonSchema;
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize, JsonSchema)]
/// #[serde(tag = "type")]
/// #[schemars(transform = operator_core::merge_variants)]
/// enum Storage {
///     Memory,
///     Disk { gigabytes: u32 },
/// }
/// ```
pub fn merge_variants(schema: &mut Schema) {
    let Some(Value::Array(variants)) = schema.remove("oneOf").or_else(|| schema.remove("anyOf")) else {
        return;
    };
    let mut merged = merge(&Vec::from_iter(&variants));
    let rules = rules_of(&variants, &merged);
    if !rules.is_empty() {
        let own = schema.remove("x-kubernetes-validations");
        let own = own.iter().filter_map(Value::as_array).flatten().cloned();
        merged["x-kubernetes-validations"] = own.chain(rules).collect();
    }
    for (keyword, value) in merged.as_object().into_iter().flatten() {
        schema.ensure_object().entry(keyword).or_insert_with(|| value.clone());
    }
}

/// Returns a schema that accepts every value that any of `schemas` accepts.
fn merge(schemas: &[&Value]) -> Value {
    let Some((first, others)) = schemas.split_first() else { return json!({}) };
    let plain = |schema: &Value| {
        let mut plain = schema.as_object().cloned().unwrap_or_default();
        // Drop defaults, which the server would apply to the other variants too. serde still applies them when
        // decoding.
        plain.retain(|keyword, _| !matches!(keyword.as_str(), "description" | "default"));
        plain
    };
    let type_name = type_of(first).filter(|name| others.iter().all(|other| type_of(other) == Some(name)));
    let mut merged = match type_name {
        _ if others.iter().all(|other| plain(other) == plain(first)) => plain(first).into(),
        None => return json!({"x-kubernetes-preserve-unknown-fields": true}),
        Some("object") => merge_objects(schemas),
        Some("array") => {
            json!({"type": "array", "items": merge(&Vec::from_iter(schemas.iter().map(|schema| &schema["items"])))})
        }
        Some(name) => match schemas.iter().map(|schema| values_of(schema)).collect::<Option<Vec<_>>>() {
            Some(values) => json!({"type": name, "enum": distinct(values.concat())}),
            None => json!({"type": name}),
        },
    };
    if let Some(name) = type_name.filter(|_| schemas.iter().any(|schema| schema["type"].is_array())) {
        merged["type"] = json!([name, "null"]);
    }
    if let Some(description) = first.get("description").filter(|_| others.is_empty()) {
        merged["description"] = description.clone();
    }
    merged
}

fn merge_objects(schemas: &[&Value]) -> Value {
    let names = distinct(schemas.iter().flat_map(|schema| fields_of(schema).map(|(name, _)| name)).collect());
    let field = |name: &String| {
        let each = Vec::from_iter(schemas.iter().filter_map(|schema| schema["properties"].get(name)));
        (name.clone(), merge(&each))
    };
    let required = names.iter().filter(|name| schemas.iter().all(|schema| requires(schema, name)));
    let mut merged = json!({
        "type": "object",
        "required": Vec::from_iter(required),
        "properties": Map::from_iter(names.iter().copied().map(field)),
    });
    let has_more = |schema: &&Value| {
        let unnamed =
            ["oneOf", "anyOf", "allOf", "patternProperties", "x-kubernetes-preserve-unknown-fields"];
        unnamed.iter().any(|keyword| schema.get(keyword).is_some())
            || schema.get("additionalProperties").is_some_and(|more| more != false)
    };
    if schemas.iter().any(has_more) {
        merged["x-kubernetes-preserve-unknown-fields"] = json!(true);
    }
    merged
}

/// For each field that only some variants require, returns a CEL rule that requires the field under those variants'
/// tags.
fn rules_of(variants: &[Value], merged: &Value) -> Vec<Value> {
    let tag_in = |variant: &Value, name: &str| match values_of(&variant["properties"][name])?.as_slice() {
        [Value::String(tag)] if requires(variant, name) => Some(tag.clone()),
        _ => None,
    };
    let is_tag = |name: &&String| variants.iter().all(|variant| tag_in(variant, name).is_some());
    let Some(tag) = fields_of(merged).map(|(name, _)| name).find(is_tag) else { return Vec::new() };
    let mut rules = Vec::new();
    for variant in variants {
        let value = tag_in(variant, tag).unwrap_or_default();
        for path in unchecked_paths(variant, merged) {
            let steps = [tag.as_str()].into_iter().chain(path.iter().copied()).map(in_cel);
            let Some(steps) = steps.collect::<Option<Vec<_>>>() else { continue };
            let Some((tag_in_cel, steps)) = steps.split_first() else { continue };
            let each = (1..=steps.len()).map(|depth| format!("has(self.{})", steps[..depth].join(".")));
            rules.push(json!({
                "rule": format!("self.{tag_in_cel} != {} || {}", json!(value), Vec::from_iter(each).join(" && ")),
                "message": format!("{} is required when {tag} is {value}", path.join(".")),
            }));
        }
    }
    rules
}

/// The fields that `variant` requires and `merged` does not.
fn unchecked_paths<'a>(variant: &'a Value, merged: &Value) -> Vec<Vec<&'a str>> {
    let mut paths = Vec::new();
    for (name, field) in fields_of(variant).filter(|(name, _)| requires(variant, name)) {
        let merged_field = &merged["properties"][name];
        if is_known_to_cel(merged_field) {
            paths.extend((!requires(merged, name)).then(|| vec![name.as_str()]));
            let nested = unchecked_paths(field, merged_field);
            paths.extend(nested.into_iter().map(|path| [vec![name.as_str()], path].concat()));
        }
    }
    paths
}

/// A CEL rule cannot refer to an untyped field, or to a list or map of untyped values.
fn is_known_to_cel(schema: &Value) -> bool {
    match type_of(schema) {
        Some("array") => is_known_to_cel(&schema["items"]),
        Some("object") => {
            let patterns = schema["patternProperties"].as_object().into_iter().flat_map(Map::values);
            patterns
                .chain(schema.get("additionalProperties").filter(|values| values.is_object()))
                .all(is_known_to_cel)
        }
        name => name.is_some(),
    }
}

/// Escapes a field name for CEL. Returns `None` if CEL cannot express the name.
fn in_cel(name: &str) -> Option<String> {
    if RESERVED.split(' ').any(|word| word == name) {
        return Some(format!("__{name}__"));
    }
    let escapes = [("__", "__underscores__"), (".", "__dot__"), ("-", "__dash__"), ("/", "__slash__")];
    let name = escapes.iter().fold(name.to_owned(), |name, (plain, escaped)| name.replace(plain, escaped));
    let is_word = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    (is_word && name.starts_with(|first: char| !first.is_ascii_digit())).then_some(name)
}

/// Returns the schema's single type, ignoring `null`. So an `Option<T>` has the type of `T`.
fn type_of(schema: &Value) -> Option<&str> {
    match &schema["type"] {
        Value::Array(names) => match Vec::from_iter(names.iter().filter(|name| *name != "null")).as_slice() {
            [name] => name.as_str(),
            _ => None,
        },
        name => name.as_str(),
    }
}

fn values_of(schema: &Value) -> Option<Vec<Value>> {
    schema.get("const").map(|only| vec![only.clone()]).or_else(|| schema["enum"].as_array().cloned())
}

fn fields_of(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn requires(schema: &Value, name: &str) -> bool {
    schema["required"].as_array().is_some_and(|names| names.iter().any(|required| required == name))
}

fn distinct<T: PartialEq>(all: Vec<T>) -> Vec<T> {
    all.into_iter().fold(Vec::new(), |mut kept, item| {
        kept.extend((!kept.contains(&item)).then_some(item));
        kept
    })
}
