//! Finds the changes between two releases of a CRD that can hurt the objects which are already stored, or their
//! clients.

use std::fmt;

use serde_json::Value;

const LOWER_BOUNDS: [&str; 4] = ["minimum", "minLength", "minItems", "minProperties"];
const UPPER_BOUNDS: [&str; 4] = ["maximum", "maxLength", "maxItems", "maxProperties"];

/// The keywords that are safe to remove, and unsafe to add or change.
const CONSTRAINTS: [&str; 10] = [
    "pattern",
    "format",
    "multipleOf",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "uniqueItems",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
];

pub(crate) const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

/// One unsafe change to a CRD.
#[derive(Clone, Debug, PartialEq)]
pub struct UnsafeChange {
    /// The version that has changed, or `None` for the whole CRD.
    pub(crate) version: Option<String>,
    /// As in `spec.ports[*].name`. It is empty for a change that is not about one field.
    field: String,
    description: String,
    drops_field: bool,
}

impl fmt::Display for UnsafeChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.version, self.field.escape_debug().to_string().as_str()) {
            (Some(version), "") => write!(f, "the version {version} {}", self.description),
            (Some(version), field) => write!(f, "{field} in {version} {}", self.description),
            (None, _) => f.write_str(&self.description),
        }
    }
}

/// Returns what is unsafe about replacing the CRD `old` with `new`. If `old` has no status, each of its versions is
/// taken to be in use.
pub fn unsafe_changes(old: &Value, new: &Value) -> Vec<UnsafeChange> {
    let mut found = Vec::new();
    for (name, pointer) in [("scope", "/spec/scope"), ("kind", "/spec/names/kind")] {
        if let Some((old, new)) =
            old.pointer(pointer).zip(new.pointer(pointer)).filter(|(old, new)| old != new)
        {
            let description = format!("the {name} changes from {old} to {new}");
            found.push(UnsafeChange { version: None, field: String::new(), description, drops_field: false });
        }
    }
    for version in items(&old["spec"]["versions"]) {
        let name = version["name"].as_str().unwrap_or_default();
        let mut changes = ChangeList { version: name, found: &mut found };
        match (version_of(new, name), old["status"]["storedVersions"].as_array()) {
            (None, None) => changes.add("", "is removed. Each cluster must have run `migrate` first"),
            (None, Some(stored)) if stored.contains(&version["name"]) => {
                changes.add("", "is removed, and objects may still be stored in it. Run `migrate` first");
            }
            (None, Some(_)) => {}
            (Some(newer), _) => {
                if version["served"] == true && newer["served"] != true {
                    changes.add("", "is no longer served, so its clients fail");
                }
                if version["subresources"]["status"].is_object() && newer["subresources"]["status"].is_null()
                {
                    changes.add("", "loses its status subresource");
                }
                changes.compare("", schema_of(version), schema_of(newer));
            }
        }
    }
    found
}

/// The fields of `wanted` that `installed` does not have, as in `spec.size in v1`.
pub(crate) fn lacking_fields(installed: &Value, wanted: &Value) -> Vec<String> {
    let dropped = unsafe_changes(wanted, installed).into_iter().filter(|change| change.drops_field);
    dropped.map(|change| format!("{} in {}", change.field, change.version.unwrap_or_default())).collect()
}

pub(crate) fn version_of<'a>(crd: &'a Value, name: &str) -> Option<&'a Value> {
    items(&crd["spec"]["versions"]).iter().find(|version| version["name"] == name)
}

pub(crate) fn schema_of(version: &Value) -> &Value {
    &version["schema"]["openAPIV3Schema"]
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

struct ChangeList<'a> {
    version: &'a str,
    found: &'a mut Vec<UnsafeChange>,
}

impl ChangeList<'_> {
    fn add(&mut self, field: &str, description: impl Into<String>) {
        let (version, description) = (Some(self.version.to_owned()), description.into());
        self.found.push(UnsafeChange { version, field: field.into(), description, drops_field: false });
    }

    fn add_removal(&mut self, field: &str) {
        self.add(field, "is removed, and its stored values are dropped");
        self.found.last_mut().into_iter().for_each(|change| change.drops_field = true);
    }

    fn compare(&mut self, field: &str, old: &Value, new: &Value) {
        let takes_either = |schema: &Value| schema["x-kubernetes-int-or-string"] == true;
        let type_of = |schema: &Value| match schema["type"].as_str() {
            _ if takes_either(schema) => "integer or string".to_owned(),
            name => name.unwrap_or("any").to_owned(),
        };
        let (old_type, new_type) = (type_of(old), type_of(new));
        let is_wider = matches!(
            (&*old_type, &*new_type),
            ("integer" | "string", "integer or string") | ("integer", "number")
        );
        if old_type != new_type && !is_wider {
            return self.add(field, format!("changes its type from {old_type} to {new_type}"));
        }
        self.compare_values(field, old, new);

        let inner = |name: &str| if field.is_empty() { name.to_owned() } else { format!("{field}.{name}") };
        for name in items(&new["required"]).iter().filter(|name| !items(&old["required"]).contains(name)) {
            let name = name.as_str().unwrap_or_default();
            if new["properties"][name].get("default").is_none() {
                self.add(&inner(name), "becomes required");
            }
        }
        for (name, old_member) in old["properties"].as_object().into_iter().flatten() {
            match member_schema(new, name) {
                // The server fills in these three at the top of every schema.
                _ if field.is_empty() && matches!(&**name, "apiVersion" | "kind" | "metadata") => {}
                Some(new_member) => self.compare(&inner(name), old_member, new_member),
                None if new[KEEPS_UNKNOWN] == true => {}
                None => self.add_removal(&inner(name)),
            }
        }
        for (keyword, field) in [("items", format!("{field}[*]")), ("additionalProperties", inner("*"))] {
            match (old[keyword].is_object(), new[keyword].is_object()) {
                (true, true) => self.compare(&field, &old[keyword], &new[keyword]),
                (true, false) if new[KEEPS_UNKNOWN] != true => self.add_removal(&field),
                _ => {}
            }
        }
        if old[KEEPS_UNKNOWN] == true && new[KEEPS_UNKNOWN] != true {
            self.add_removal(&inner("*"));
        } else if old[KEEPS_UNKNOWN] == true {
            let names = new["properties"].as_object().into_iter().flat_map(|members| members.keys());
            for name in names.filter(|name| old["properties"].get(name).is_none()) {
                self.add(&inner(name), "gets a schema, and could hold anything before");
            }
        }
    }

    fn compare_values(&mut self, field: &str, old: &Value, new: &Value) {
        // A bound is a float in JSON, even for an integer.
        let shown =
            |value: &Value| value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
        let change = |keyword: &str| match (old.get(keyword).map(shown), new.get(keyword).map(shown)) {
            (Some(old), Some(new)) => format!("changes its {keyword} from {old} to {new}"),
            (Some(old), None) => format!("loses its {keyword} {old}"),
            (None, new) => format!("gets the {keyword} {}", new.unwrap_or_default()),
        };
        let is_changed = |keyword: &str| !is_same(&old[keyword], &new[keyword]);
        for keyword in LOWER_BOUNDS.into_iter().chain(UPPER_BOUNDS) {
            let is_tighter = new[keyword].as_f64().is_some_and(|new| {
                let is_beyond = |old| if LOWER_BOUNDS.contains(&keyword) { new > old } else { new < old };
                old[keyword].as_f64().is_none_or(is_beyond)
            });
            if is_tighter {
                self.add(field, change(keyword));
            }
        }
        let is_wider_number =
            matches!((old["format"].as_str(), new["format"].as_str()), (_, Some("int64" | "double")));
        for keyword in CONSTRAINTS.into_iter().filter(|keyword| *keyword != "format" || !is_wider_number) {
            let is_kept = |choice| items(&new[keyword]).iter().any(|kept| is_same(choice, kept));
            let only_adds_choices = matches!(keyword, "anyOf" | "oneOf")
                && old[keyword].as_array().is_some_and(|old| old.iter().all(is_kept));
            if is_changed(keyword)
                && !only_adds_choices
                && !matches!(new[keyword], Value::Null | Value::Bool(false))
            {
                self.add(field, change(keyword));
            }
        }
        let is_atomic =
            |schema: &Value| schema["x-kubernetes-list-type"].as_str().is_none_or(|name| name == "atomic");
        let of_lists =
            ["x-kubernetes-list-type", "x-kubernetes-list-map-keys"].into_iter().filter(|_| !is_atomic(new));
        for keyword in of_lists.chain(["default"]).filter(|keyword| is_changed(keyword)) {
            self.add(field, change(keyword));
        }
        if old["nullable"] == true && new["nullable"] != true {
            self.add(field, "is no longer nullable");
        }
        match (old["enum"].as_array(), new["enum"].as_array()) {
            (None, Some(_)) => self.add(field, change("enum")),
            (Some(old), Some(new)) => {
                for value in old.iter().filter(|value| !new.iter().any(|kept| is_same(value, kept))) {
                    self.add(field, format!("no longer takes the value {value}"));
                }
            }
            (_, None) => {}
        }
        let [old_rules, new_rules] = [old, new].map(|schema| items(&schema["x-kubernetes-validations"]));
        for rule in new_rules.iter().filter(|rule| old_rules.iter().all(|old| old["rule"] != rule["rule"])) {
            self.add(field, format!("gets the rule {}", rule["rule"]));
        }
    }
}

/// The schema of an object's member, if the object's schema has one for that name.
pub(crate) fn member_schema<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    schema["properties"].get(name).or(schema.get("additionalProperties").filter(|any| any.is_object()))
}

/// Equality that takes `1` and `1.0` for the same, as the API server does.
pub(crate) fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_same(one, other))
        }
        (Value::Object(members), Value::Object(others)) => {
            members.keys().chain(others.keys()).all(|name| is_same(&one[name], &other[name]))
        }
        _ => one == other,
    }
}

#[cfg(test)]
mod tests;
