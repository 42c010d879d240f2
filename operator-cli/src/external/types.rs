//! Generates the Rust types for a CRD's schema.
//!
//! Every name is reduced to ASCII letters and digits, and every other text from the CRD is written as a string literal
//! or by [`docs`]. A type is named after the path of its field, and a variant after its value. So names stay as they are when the
//! CRD grows, unless a new one would clash with them.
//!
//! kopium is not used. Its release 0.24 writes names from a CRD into the code unescaped, gives `fooBar` the type of
//! `foo.bar`, panics on a name such as `$`, makes no kind for a CRD without a spec, and has enums that refuse newer
//! values. To work around that takes the same walk over the schema as this module, and a second kube to build.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use heck::ToUpperCamelCase;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    ExternalCrd, docs,
    identifiers::{field_name, unique, variants_of, words_of},
    text_at,
};
use crate::template::{render, template};

const ANY: &str = "serde_json::Value";
const CONDITIONS: &str = "operator_core::Conditions";
const CONDITION_FIELDS: [&str; 6] =
    ["type", "status", "reason", "message", "lastTransitionTime", "observedGeneration"];

pub(super) fn source(crd: &ExternalCrd) -> Result<String> {
    let (kind, schema) = (&crd.kind, crd.schema());
    let mut types = Types { kind, names: HashSet::from([kind.clone()]), ..Types::default() };
    let mut taken = HashSet::from(["metadata", "spec", "status", "unlisted"].map(str::to_owned));
    types.names.extend(["Spec", "Status"].map(|part| format!("{kind}{part}")));
    let mut fields = Vec::new();
    for (name, field) in own_fields(schema) {
        fields.push(match name.as_str() {
            "spec" => {
                let rust_type = types.of(field, &format!("{kind}Spec"), kind);
                // With a required field, there is no value that could stand for a missing spec.
                let presence =
                    if required(field).next().is_none() { Presence::Defaulted } else { Presence::Required };
                Field::new(name, "spec".into(), field, rust_type, presence)
            }
            "status" => {
                let status = format!("{kind}Status");
                Field::new(
                    name,
                    "status".into(),
                    field,
                    types.of(field, &status, &status),
                    Presence::Optional,
                )
            }
            _ => types.field(schema, name, kind, &mut taken),
        });
    }
    let type_of =
        |name: &str| fields.iter().find(|field| field.ident == name).map(|field| field.rust_type.clone());
    let values = json!({
        "notice": crd.notice(), "kind": kind, "group": crd.group, "version": crd.version, "plural": crd.plural,
        "is_namespaced": crd.is_namespaced, "doc": docs::comment(text_at(schema, "/description"), ""),
        "declarations": String::from_iter(fields.iter().map(Field::declaration)), "fields": fields,
        "is_open": schema["x-kubernetes-preserve-unknown-fields"] == true,
        "spec": type_of("spec"), "status": type_of("status"), "items": types.items.concat(),
    });
    render(template!("external-kind/api.rs"), &values)
}

/// The top-level fields of a kind, apart from those that every kind has.
pub(super) fn own_fields(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    properties(schema).filter(|(name, _)| !matches!(name.as_str(), "apiVersion" | "kind" | "metadata"))
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// The fields that every object has, and that a writer must set. The API server fills in a field that has a default,
/// so a writer must be able to leave that one out.
pub(super) fn required(schema: &Value) -> impl Iterator<Item = &str> {
    let names = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    names.filter(|name| schema["properties"][name].get("default").is_none())
}

#[derive(Clone, Copy, PartialEq, Serialize)]
enum Presence {
    Required,
    /// A missing field reads as its type's default.
    Defaulted,
    /// A missing field reads as an empty list, and an empty list is not written.
    EmptyIfMissing,
    Optional,
    /// The field is required, and `None` is written as null.
    Nullable,
}

#[derive(Serialize)]
struct Field {
    /// The field's name in JSON, as a Rust string literal.
    literal: String,
    ident: String,
    doc: String,
    /// The type, without the `Option` of an optional field.
    rust_type: String,
    presence: Presence,
}

impl Field {
    fn new(name: &str, ident: String, schema: &Value, rust_type: String, presence: Presence) -> Self {
        let doc = docs::comment(text_at(schema, "/description"), "    ");
        Self { literal: format!("{name:?}"), ident, doc, rust_type, presence }
    }

    fn declaration(&self) -> String {
        let Self { literal, ident, doc, rust_type, presence } = self;
        let rename = (literal.trim_matches('"') != ident || literal.contains('\\'))
            .then(|| format!("rename = {literal}"));
        let (handling, rust_type) = match presence {
            Presence::Required => (None, rust_type.clone()),
            Presence::Defaulted => (Some("default".into()), rust_type.clone()),
            Presence::EmptyIfMissing => {
                (Some(format!("default, skip_serializing_if = \"{rust_type}::is_empty\"")), rust_type.clone())
            }
            Presence::Nullable => (None, format!("Option<{rust_type}>")),
            Presence::Optional => {
                (Some("skip_serializing_if = \"Option::is_none\"".into()), format!("Option<{rust_type}>"))
            }
        };
        let options = Vec::from_iter(rename.into_iter().chain(handling)).join(", ");
        let attribute = if options.is_empty() { options } else { format!("    #[serde({options})]\n") };
        format!("{doc}{attribute}    pub {ident}: {rust_type},\n")
    }
}

#[derive(Default)]
struct Types<'a> {
    kind: &'a str,
    /// The source of each type. A type comes before the types of its fields.
    items: Vec<String>,
    names: HashSet<String>,
    /// The name of the first type with each body. Later ones are aliases, so that a value fits wherever its schema does.
    by_body: HashMap<String, String>,
    /// For each alias, the name of that first type.
    aliases: HashMap<String, String>,
    quantity: Option<String>,
}

impl Types<'_> {
    /// Returns the Rust type for `schema`. If it needs a new type, that gets `name`, which must be reserved already.
    /// The names of the types inside it start with `prefix`.
    fn of(&mut self, schema: &Value, name: &str, prefix: &str) -> String {
        let map = |value: &str| format!("std::collections::BTreeMap<String, {value}>");
        match text_at(schema, "/type") {
            // Such a field with a pattern is a quantity, which can be a number of over 32 bits.
            _ if schema["x-kubernetes-int-or-string"] == true && schema.get("pattern").is_some() => {
                self.quantity()
            }
            _ if schema["x-kubernetes-int-or-string"] == true => {
                "k8s_openapi::apimachinery::pkg::util::intstr::IntOrString".into()
            }
            "string"
                if schema["enum"].as_array().is_some_and(|values| values.iter().any(Value::is_string)) =>
            {
                self.enumeration(schema, name)
            }
            "string" => "String".into(),
            "boolean" => "bool".into(),
            "integer" if schema["format"] == "int32" => "i32".into(),
            "integer" => "i64".into(),
            "number" => "f64".into(),
            "array" if is_condition(&schema["items"]) => CONDITIONS.into(),
            "array" => format!("Vec<{}>", self.element(&schema["items"], name, prefix)),
            "object" if properties(schema).next().is_some() => self.structure(schema, name, prefix),
            "object" => map(&self.element(&schema["additionalProperties"], name, prefix)),
            _ => ANY.into(),
        }
    }

    /// The type of a list's items or of a map's values.
    fn element(&mut self, schema: &Value, name: &str, prefix: &str) -> String {
        let element = self.of(schema, name, prefix);
        if schema["nullable"] == true && element != ANY { format!("Option<{element}>") } else { element }
    }

    fn field(&mut self, parent: &Value, name: &str, prefix: &str, taken: &mut HashSet<String>) -> Field {
        let (schema, words) = (&parent["properties"][name], words_of(name, "field"));
        let type_name = unique(format!("{prefix}{}", words.to_upper_camel_case()), &mut self.names);
        let rust_type = self.of(schema, &type_name, &type_name);
        let is_required = required(parent).any(|required| required == name);
        let presence = match (is_required, schema["nullable"] == true) {
            (true, false) => Presence::Required,
            (true, true) => Presence::Nullable,
            (false, false) if rust_type == CONDITIONS => Presence::EmptyIfMissing,
            _ => Presence::Optional,
        };
        Field::new(name, unique(field_name(&words), taken), schema, rust_type, presence)
    }

    fn structure(&mut self, schema: &Value, name: &str, prefix: &str) -> String {
        let (position, mut taken) = (self.items.len(), HashSet::new());
        self.items.push(String::new());
        let (mut body, mut without_aliases) = (String::new(), String::new());
        for (field, _) in properties(schema) {
            let mut field = self.field(schema, field, prefix, &mut taken);
            body += &field.declaration();
            let innermost =
                field.rust_type.trim_end_matches('>').rsplit(['<', ' ']).next().unwrap_or_default();
            if let Some((first, at)) = self.aliases.get(innermost).zip(field.rust_type.rfind(innermost)) {
                let place = at..at + innermost.len();
                field.rust_type.replace_range(place, first);
            }
            without_aliases += &field.declaration();
        }
        if schema["x-kubernetes-preserve-unknown-fields"] == true
            || schema["x-kubernetes-embedded-resource"] == true
        {
            let ident = unique("unlisted".into(), &mut taken);
            without_aliases += &ident;
            body += "    /// The fields that the schema allows and does not list.\n    #[serde(flatten)]\n";
            body += &format!("    pub {ident}: std::collections::BTreeMap<String, {ANY}>,\n");
        }
        let derives = "#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]";
        self.define(
            position,
            schema,
            name,
            without_aliases,
            format!("{derives}\npub struct {name} {{\n{body}}}\n"),
        )
    }

    fn enumeration(&mut self, schema: &Value, name: &str) -> String {
        let mut body = String::new();
        for (value, variant) in
            variants_of(schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str))
        {
            if variant != value {
                body += &format!("    #[serde(rename = {value:?})]\n");
            }
            body += &format!("    {variant},\n");
        }
        self.items.push(String::new());
        let item = format!(
            "#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]\npub enum {name} {{\n{body}    \
                 /// A value from another release of the CRD. The default is an empty one.\n    \
                 #[serde(untagged)]\n    Unlisted(String),\n}}\n\n\
                 impl Default for {name} {{\n    fn default() -> Self {{\n        Self::Unlisted(String::new())\n    }}\n}}\n"
        );
        self.define(self.items.len() - 1, schema, name, body, item)
    }

    /// Stores `item` at `position`, or an alias if an earlier type has the same `body`. Returns `name`.
    fn define(
        &mut self,
        position: usize,
        schema: &Value,
        name: &str,
        body: String,
        mut item: String,
    ) -> String {
        let first = self.by_body.entry(body).or_insert_with(|| name.to_owned());
        if first != name {
            item = format!("pub type {name} = {first};\n");
            self.aliases.insert(name.into(), first.clone());
        }
        self.items[position] = format!("\n{}{item}", docs::comment(text_at(schema, "/description"), ""));
        name.into()
    }

    fn quantity(&mut self) -> String {
        let Self { kind, items, names, quantity, .. } = self;
        let define = || {
            let name = unique(format!("{kind}Quantity"), names);
            items.push(format!(
                "\n/// A whole number, or a text such as `500Mi`.\n\
                 #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]\n#[serde(untagged)]\n\
                 pub enum {name} {{\n    Int(i64),\n    String(String),\n}}\n\n\
                 impl Default for {name} {{\n    fn default() -> Self {{\n        Self::Int(0)\n    }}\n}}\n"
            ));
            name
        };
        quantity.get_or_insert_with(define).clone()
    }
}

/// Whether `Conditions` can read and write an object of this schema.
fn is_condition(schema: &Value) -> bool {
    let fields = &schema["properties"];
    CONDITION_FIELDS[..5].iter().all(|name| fields[name]["type"] == "string")
        && fields["lastTransitionTime"]["format"] == "date-time"
        && fields["message"]["minLength"].as_u64().unwrap_or(0) == 0
        && required(schema).all(|name| CONDITION_FIELDS.contains(&name))
}
