//! What a CRD's schema would do to a stored object. CEL rules, formats and `oneOf` and its relatives are not evaluated.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde_json::Value;

use super::compatibility::{KEEPS_UNKNOWN, is_same, items, member_schema};

/// The first field of an object that has each kind of trouble.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct SchemaVerdict {
    pub(crate) refused: Option<String>,
    pub(crate) dropped: Option<String>,
}

/// Checks objects against schemas, and compiles each pattern only once.
#[derive(Default)]
pub(crate) struct SchemaValidator {
    /// `None` for a pattern whose syntax is not supported, which then accepts any text.
    patterns: BTreeMap<String, Option<Regex>>,
}

impl SchemaValidator {
    pub(crate) fn check(&mut self, schema: &Value, object: &Value) -> SchemaVerdict {
        let mut verdict = SchemaVerdict::default();
        self.descend(schema, object, "", &mut verdict);
        verdict
    }

    fn descend(&mut self, schema: &Value, value: &Value, field: &str, verdict: &mut SchemaVerdict) {
        if !self.accepts(schema, value) {
            verdict.refused.get_or_insert_with(|| field.into());
            return;
        }
        for (position, item) in items(value).iter().enumerate().filter(|_| schema["items"].is_object()) {
            self.descend(&schema["items"], item, &format!("{field}[{position}]"), verdict);
        }
        let Some(members) = value.as_object() else { return };
        let inner = |name: &str| if field.is_empty() { name.to_owned() } else { format!("{field}.{name}") };
        for name in items(&schema["required"]).iter().filter_map(Value::as_str) {
            let member = &schema["properties"][name];
            let is_set =
                members.get(name).is_some_and(|value| !value.is_null() || member["nullable"] == true);
            if !is_set && member.get("default").is_none() {
                verdict.refused.get_or_insert_with(|| inner(name));
            }
        }
        let is_resource = field.is_empty() || schema["x-kubernetes-embedded-resource"] == true;
        for (name, value) in members.iter().filter(|(_, value)| !value.is_null()) {
            match member_schema(schema, name) {
                _ if is_resource && matches!(&**name, "apiVersion" | "kind" | "metadata") => {}
                Some(schema) => self.descend(schema, value, &inner(name), verdict),
                None if schema[KEEPS_UNKNOWN] == true || schema["additionalProperties"] == true => {}
                None => drop(verdict.dropped.get_or_insert_with(|| inner(name))),
            }
        }
    }

    fn accepts(&mut self, schema: &Value, value: &Value) -> bool {
        let is_integer = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let (type_name, size, lowest, highest) = match value {
            Value::Null => return schema["nullable"] == true || schema["type"].is_null(),
            Value::Bool(_) => ("boolean", 0.0, "", ""),
            Value::Number(number) => ("number", number.as_f64().unwrap_or_default(), "minimum", "maximum"),
            Value::String(text) => ("string", text.chars().count() as f64, "minLength", "maxLength"),
            Value::Array(items) => ("array", items.len() as f64, "minItems", "maxItems"),
            Value::Object(members) => ("object", members.len() as f64, "minProperties", "maxProperties"),
        };
        let has_type = match schema["type"].as_str() {
            _ if schema["x-kubernetes-int-or-string"] == true => is_integer || value.is_string(),
            Some("integer") => is_integer,
            wanted => wanted.is_none_or(|wanted| wanted == type_name),
        };
        let is_at = |bound: f64, exclusive: &str| size == bound && schema[exclusive] != true;
        has_type
            && schema[lowest].as_f64().is_none_or(|bound| size > bound || is_at(bound, "exclusiveMinimum"))
            && schema[highest].as_f64().is_none_or(|bound| size < bound || is_at(bound, "exclusiveMaximum"))
            && schema["enum"].as_array().is_none_or(|values| values.iter().any(|one| is_same(one, value)))
            && schema["pattern"].as_str().zip(value.as_str()).is_none_or(|(pattern, text)| {
                let compiled =
                    self.patterns.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).ok());
                compiled.as_ref().is_none_or(|pattern| pattern.is_match(text))
            })
    }
}
