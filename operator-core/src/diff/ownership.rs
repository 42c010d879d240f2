//! Translates an object's `managedFields` to another API version of its kind.
//!
//! A manager keeps each field that has the same path in both versions. A field that only the new version has goes to
//! the manager that loses a field with the same value, or else to the only manager that loses any in that section.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

/// A value that is not a map with members, and the names that lead to it.
type Leaf<'a> = (Vec<&'a str>, &'a Value);

/// The API versions other than `current` that the object's `managedFields` name.
pub(crate) fn other_versions<'a>(object: &'a Value, current: &'a str) -> impl Iterator<Item = &'a str> {
    entries_of(object)
        .filter_map(|entry| entry["apiVersion"].as_str())
        .filter(move |version| *version != current)
}

pub(crate) fn entries_of(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].as_array().into_iter().flatten()
}

/// Returns the entries of `object`, all in the object's own API version. `others` has the same object in the other API
/// versions, as far as they are still served.
pub(crate) fn translated(object: &Value, others: &BTreeMap<String, Value>) -> Vec<Value> {
    let old_of = |entry: &Value| others.get(entry["apiVersion"].as_str()?);
    let lost_by = |entry: &Value| {
        let mut lost = old_of(entry).map(leaves).unwrap_or_default();
        lost.retain(|(path, _)| {
            owns(&entry["fieldsV1"], path) && at(object, path).is_none_or(Value::is_object)
        });
        lost
    };
    let is_current = |entry: &Value| entry["apiVersion"] == object["apiVersion"];
    let is_owned =
        |path: &[&str]| entries_of(object).any(|entry| is_current(entry) && owns(&entry["fieldsV1"], path));

    let mut result = Vec::<Value>::new();
    for entry in entries_of(object) {
        let mut fields = entry["fieldsV1"].clone();
        if !is_current(entry) {
            retain_present(&mut fields, object);
            let lost = lost_by(entry);
            for (path, value) in leaves(object) {
                let is_nearby = |(other, _): &Leaf| other.first() == path.first();
                let is_new = old_of(entry).is_some_and(|old| at(old, &path).is_none()) && !is_owned(&path);
                let is_only_loser = || {
                    lost.iter().any(is_nearby)
                        && entries_of(object).filter(|any| lost_by(any).iter().any(is_nearby)).count() == 1
                };
                if is_new && (lost.iter().any(|leaf| is_nearby(leaf) && leaf.1 == value) || is_only_loser()) {
                    let set =
                        path.iter().rev().fold(json!({}), |inner, name| json!({format!("f:{name}"): inner}));
                    json_patch::merge(&mut fields, &set);
                }
            }
        }
        // A manager has one entry for each API version in which it has made an update. Those become one.
        let is_same = |known: &&mut Value| {
            ["manager", "operation", "subresource"].iter().all(|name| known.get(name) == entry.get(name))
        };
        if let Some(known) = result.iter_mut().find(is_same) {
            json_patch::merge(&mut known["fieldsV1"], &fields);
        } else {
            let mut entry = entry.clone();
            (entry["apiVersion"], entry["fieldsV1"]) = (object["apiVersion"].clone(), fields);
            result.push(entry);
        }
    }
    result
}

fn leaves(object: &Value) -> Vec<Leaf<'_>> {
    let (mut found, mut pending) = (Vec::new(), vec![(Vec::new(), object)]);
    while let Some((path, value)) = pending.pop() {
        match value.as_object().filter(|members| !members.is_empty()) {
            _ if path == ["metadata"] => {}
            Some(members) => pending
                .extend(members.iter().map(|(name, value)| ([&path[..], &[name.as_str()]].concat(), value))),
            None => found.push((path, value)),
        }
    }
    found
}

fn at<'a>(object: &'a Value, path: &[&str]) -> Option<&'a Value> {
    path.iter().try_fold(object, |value, name| value.get(name))
}

fn owns(fields: &Value, path: &[&str]) -> bool {
    path.iter().try_fold(fields, |fields, name| fields.get(format!("f:{name}"))).is_some()
}

/// Removes the fields that `value` does not have. What is owned inside a list's items stays as it is.
fn retain_present(fields: &mut Value, value: &Value) {
    fields.as_object_mut().unwrap_or(&mut Map::new()).retain(|key, inner| {
        let Some(name) = key.strip_prefix("f:") else { return true };
        let (Some(value), owned_parts) = (value.get(name), *inner != json!({})) else { return false };
        retain_present(inner, value);
        // An empty set would claim the map itself.
        !owned_parts || !value.is_object() || *inner != json!({})
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, version: &str, spec: Value) -> Value {
        json!({"manager": manager, "operation": "Update", "apiVersion": version, "fieldsV1": {"f:spec": spec}})
    }

    fn translate(entries: Value, old: Value, new: Value) -> Value {
        let object = json!({"apiVersion": "v2", "metadata": {"managedFields": entries}, "spec": new});
        translated(&object, &[("v1".into(), json!({"apiVersion": "v1", "spec": old}))].into()).into()
    }

    #[test]
    fn renamed_fields_follow_their_values_to_their_managers() {
        let entries =
            json!([entry("a", "v1", json!({"f:x": {}, "f:same": {}})), entry("b", "v1", json!({"f:y": {}}))]);
        let new = json!({"outer": {"x2": 1, "y2": 2}, "same": 3, "derived": 4});
        assert_eq!(
            translate(entries, json!({"x": 1, "y": 2, "same": 3}), new),
            json!([
                entry("a", "v2", json!({"f:same": {}, "f:outer": {"f:x2": {}}})),
                entry("b", "v2", json!({"f:outer": {"f:y2": {}}})),
            ])
        );
    }

    #[test]
    fn a_converted_value_goes_to_the_only_manager_that_loses_a_field_unless_it_has_an_owner() {
        let entries = json!([
            entry("a", "v1", json!({"f:text": {}})),
            entry("a", "v2", json!({"f:mine": {}})),
            entry("b", "v2", json!({"f:note": {}})),
        ]);
        assert_eq!(
            translate(entries, json!({"text": "5s"}), json!({"seconds": 5, "note": "n", "mine": 1})),
            json!([
                entry("a", "v2", json!({"f:seconds": {}, "f:mine": {}})),
                entry("b", "v2", json!({"f:note": {}})),
            ])
        );
    }
}
