//! What the API server does to an object as it decodes it: it prunes unknown fields and sets defaults.
//!
//! A custom object stays JSON. A built-in object, and the metadata of any object, pass through Go structs, which also
//! refuse wrong types and drop nulls, empty lists and empty maps.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{built_in, schema::Schema};

#[derive(Default)]
pub(super) struct Decoder<'a> {
    path: Vec<Step<'a>>,
    /// The paths of the fields that were pruned.
    pub(super) unknown: Vec<String>,
    /// Why a Go struct cannot hold the object.
    pub(super) mismatch: Option<String>,
    skips_defaults: bool,
    keeps_nulls: bool,
}

enum Step<'a> {
    Field(&'a str),
    Key(String),
    Index(usize),
}

impl<'a> Decoder<'a> {
    pub(super) fn decode(schema: &'a Schema, object: &mut Value) -> Self {
        let mut decoder = Self::default();
        decoder.visit(schema, object);
        decoder
    }

    /// Sets the defaults of the result of an apply. In a custom object, a null stays and may make the object
    /// invalid, and an empty map or list in the metadata stays too.
    pub(super) fn complete(schema: &'a Schema, object: &mut Value) -> Self {
        let mut decoder = Self { keeps_nulls: true, ..Self::default() };
        let mut empty = object["metadata"]
            .as_object()
            .filter(|_| schema.reference.is_none())
            .cloned()
            .unwrap_or_default();
        empty.retain(|_, member| member.is_null() || *member == json!({}) || *member == json!([]));
        decoder.visit(schema, object);
        object["metadata"].as_object_mut().into_iter().for_each(|metadata| metadata.append(&mut empty));
        decoder
    }

    /// Prunes without setting the defaults of a CRD, as the server does after a conversion.
    pub(super) fn prune(schema: &'a Schema, object: &mut Value) {
        Self { skips_defaults: true, ..Self::default() }.visit(schema, object);
    }

    fn visit(&mut self, schema: &'a Schema, value: &mut Value) {
        match schema.reference {
            Some(_) => self.visit_struct(schema, value),
            None => self.visit_json(schema, value),
        }
    }

    fn visit_json(&mut self, schema: &'a Schema, value: &mut Value) {
        match value {
            Value::Object(members) => {
                members.retain(|name, member| match member_of(schema, name) {
                    Some((_, own)) => {
                        !member.is_null() || own.nullable || own.default.is_some() || self.keeps_nulls
                    }
                    None => schema.preserves_unknown_fields || self.note_unknown(name),
                });
                for (name, own) in schema.properties.iter().filter(|_| !self.skips_defaults) {
                    if let Some(default) = own.default.as_ref().filter(|_| !members.contains_key(name)) {
                        members.insert(name.clone(), default.clone());
                    }
                }
                for (name, member) in members {
                    if let Some((step, own)) = member_of(schema, name) {
                        self.below(step, |decoder| decoder.visit(own, member));
                    }
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.below(Step::Index(index), |decoder| decoder.visit(schema.item(), item));
                }
            }
            Value::Null => {
                if let Some(default) = schema
                    .default
                    .as_ref()
                    .filter(|default| !schema.nullable && !default.is_null() && !self.skips_defaults)
                {
                    value.clone_from(default);
                    self.visit(schema, value);
                }
            }
            // Go writes a whole number without a fraction.
            Value::Number(number) => {
                if let Some(whole) =
                    number.as_f64().filter(|n| number.is_f64() && n.fract() == 0.0 && n.abs() < 9e15)
                {
                    *value = json!(whole as i64);
                }
            }
            Value::Bool(_) | Value::String(_) => {}
        }
    }

    fn visit_struct(&mut self, schema: &'a Schema, value: &mut Value) {
        let schema = schema.resolved();
        let fits = match (&*schema.type_, &mut *value) {
            ("object", Value::Object(members)) => return self.visit_members(schema, members),
            ("array", Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.below(Step::Index(index), |decoder| decoder.visit_struct(schema.item(), item));
                }
                true
            }
            ("string", Value::String(text)) => match &*schema.format {
                "byte" => {
                    text.retain(|letter| !matches!(letter, '\r' | '\n'));
                    BASE64_STANDARD.decode(&*text).is_ok()
                }
                "date-time" => {
                    let format = if schema.name == "meta.v1.MicroTime" { "%FT%T%.6fZ" } else { "%FT%TZ" };
                    text.parse().map(|time: Timestamp| *text = time.strftime(format).to_string()).is_ok()
                }
                _ => true,
            },
            // A null in a map or a list becomes the zero value.
            ("string" | "object", Value::Null) if schema.format != "date-time" => {
                *value = if schema.type_ == "string" { json!("") } else { json!({}) };
                true
            }
            ("integer", Value::Number(number)) => number
                .as_i64()
                .is_some_and(|number| schema.format != "int32" || i32::try_from(number).is_ok()),
            ("", quantity) if schema.name == "api.resource.Quantity" => {
                let text = quantity.as_str().map_or_else(|| quantity.to_string(), str::to_owned);
                built_in::quantity::canonical(&text).map(|canonical| *quantity = json!(canonical)).is_some()
            }
            ("", other) => !schema.is_int_or_string || other.is_string() || other.is_i64(),
            ("number", Value::Number(_)) | ("boolean", Value::Bool(_)) | (_, Value::Null) => true,
            _ => false,
        };
        if !fits {
            let problem = format!("cannot unmarshal the value of {} into its Go type", self.path_to(None));
            self.mismatch.get_or_insert(problem);
        }
    }

    fn visit_members(&mut self, schema: &'a Schema, members: &mut Map<String, Value>) {
        if !schema.properties.is_empty() {
            members.retain(|name, member| match schema.properties.contains_key(name) {
                true => !member.is_null(),
                false => self.note_unknown(name),
            });
            built_in::defaults::set(schema.name, members);
            for (name, own) in &schema.properties {
                if let Some(default) = own.default.as_ref().filter(|_| !members.contains_key(name)) {
                    members.insert(name.clone(), default.clone());
                } else if schema.name.ends_with("Condition") && own.resolved().name == "meta.v1.Time" {
                    // These times are no pointers in Go, so they are never left out.
                    members.entry(name).or_insert(Value::Null);
                }
            }
        }
        members.retain(|name, member| {
            let Some((step, own)) = member_of(schema, name) else { return true };
            let is_field = matches!(step, Step::Field(_));
            self.below(step, |decoder| decoder.visit_struct(own, member));
            let is_empty = match member {
                Value::Array(items) => items.is_empty() && own.type_ == "array",
                Value::Object(entries) => entries.is_empty() && own.additional_properties.is_some(),
                Value::String(text) => text.is_empty() && schema.name == built_in::OBJECT_META,
                _ => false,
            };
            !(is_empty && is_field) || schema.required.contains(name)
        });
    }

    fn below(&mut self, step: Step<'a>, visit: impl FnOnce(&mut Self)) {
        self.path.push(step);
        visit(self);
        self.path.pop();
    }

    /// Returns false, so that `retain` removes the field.
    fn note_unknown(&mut self, name: &str) -> bool {
        self.unknown.push(self.path_to(Some(name)));
        false
    }

    fn path_to(&self, name: Option<&str>) -> String {
        let steps = self.path.iter().map(|step| match step {
            Step::Field(name) => format!(".{name}"),
            Step::Key(name) => format!(".{name}"),
            Step::Index(index) => format!("[{index}]"),
        });
        String::from_iter(steps.chain(name.map(|name| format!(".{name}")))).trim_start_matches('.').into()
    }
}

fn member_of<'a>(schema: &'a Schema, name: &str) -> Option<(Step<'a>, &'a Schema)> {
    match schema.properties.get_key_value(name) {
        Some((name, own)) => Some((Step::Field(name), own)),
        None => Some((Step::Key(name.into()), schema.additional_properties.as_deref()?)),
    }
}

/// The JSON of a Go struct in which nothing is set. The field manager compares a new object with this.
pub(super) fn zero_value(schema: &Schema) -> Value {
    let schema = schema.resolved();
    let fields = schema.properties.iter().filter_map(|(name, own)| match &own.default {
        Some(Value::Object(_)) => Some((name, zero_value(own))),
        Some(zero) => Some((name, zero.clone())),
        None => schema.required.contains(name).then_some((name, Value::Null)),
    });
    fields.collect()
}
