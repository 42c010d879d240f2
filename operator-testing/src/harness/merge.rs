//! Server-side apply for the harness: an apply adds the fields that it sets, and removes the fields that its manager no
//! longer sets.
//!
//! The harness has no schemas, so it treats a list as a single value, unless the list is one of [`KEYED_LISTS`].

use serde_json::{Map, Value, json};

/// The lists that several field managers can share, each with the field that identifies its items.
const KEYED_LISTS: [(&str, &str); 2] = [("conditions", "type"), ("ownerReferences", "uid")];

/// Returns `object` without the fields that identify it, its resource version and its `managedFields`.
pub(super) fn fields_of(mut object: Value) -> Value {
    let Some(members) = object.as_object_mut() else { return json!({}) };
    members.retain(|name, value| match (name.as_str(), value) {
        ("metadata", Value::Object(metadata)) => {
            metadata.retain(|name, _| {
                !matches!(&**name, "name" | "namespace" | "uid" | "resourceVersion" | "managedFields")
            });
            !metadata.is_empty()
        }
        (name, _) => !matches!(name, "apiVersion" | "kind"),
    });
    object
}

pub(super) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Updates `object` for a manager that applied the fields `old` before, and applies `new` now. A dropped field stays if
/// one of the `others`, which are the other managers' fields, has it too.
pub(super) fn apply(object: &mut Value, old: &Value, new: &Value, others: &[&Value]) {
    let (applied, [mut current, old, new]) = (new, [&*object, old, new].map(keyed));
    let others = Vec::from_iter(others.iter().map(|other| keyed(other)));
    remove(&mut current, &old, &Vec::from_iter(others.iter().chain([&new])));
    json_patch::merge(&mut current, &new);
    *object = listed(&current, object);
    reorder(object, applied);
}

/// In each keyed list, puts the items that `applied` has into the order of `applied`. Other managers' items keep their
/// positions.
fn reorder(object: &mut Value, applied: &Value) {
    for (name, applied) in applied.as_object().into_iter().flatten() {
        let Some(member) = object.get_mut(name) else { continue };
        match (item_keys(name, applied), item_keys(name, member), member) {
            (Some(order), Some(keys), Value::Array(items)) => {
                let before = items.clone();
                let ordered =
                    order.iter().filter_map(|key| before.get(keys.iter().position(|found| found == key)?));
                let places = items.iter_mut().zip(&keys).filter(|(_, key)| order.contains(key));
                places.zip(ordered).for_each(|((place, _), item)| place.clone_from(item));
            }
            (_, _, member) => reorder(member, applied),
        }
    }
}

/// The fields of `new` that `old` lacks, or has with another value.
pub(super) fn changes(old: &Value, new: &Value) -> Value {
    let mut changed = new.clone();
    retain_fields(&mut changed, old, |ours, theirs| Some(ours) != theirs);
    changed
}

/// Removes from a manager's `fields` each field that `object` no longer has with the same value.
pub(super) fn keep_unchanged(fields: &mut Value, object: &Value) {
    retain_fields(fields, object, |ours, theirs| Some(ours) == theirs);
}

/// Removes from another manager's `fields` each field that a forced apply of `new` sets to a different value.
pub(super) fn cede(fields: &mut Value, new: &Value) {
    retain_fields(fields, new, |ours, theirs| theirs.is_none_or(|theirs| theirs == ours));
}

/// Keeps only the leaves of `fields` that `keep` accepts. `keep` gets the leaf, and the value at the same path in
/// `other`.
fn retain_fields(fields: &mut Value, other: &Value, keep: fn(&Value, Option<&Value>) -> bool) {
    fn retain(ours: &mut Value, theirs: Option<&Value>, keep: fn(&Value, Option<&Value>) -> bool) -> bool {
        match ours {
            Value::Object(members) if !members.is_empty() => {
                members
                    .retain(|name, member| retain(member, theirs.and_then(|theirs| theirs.get(name)), keep));
                !members.is_empty()
            }
            // A manager that owns an empty map does not own the entries that others add, so the map counts as
            // unchanged.
            Value::Object(_) if theirs.is_some_and(Value::is_object) => keep(ours, Some(ours)),
            _ => keep(ours, theirs),
        }
    }
    let mut kept = keyed(fields);
    retain(&mut kept, Some(&keyed(other)), keep);
    *fields = listed(&kept, fields);
}

/// The OpenAPI schema of any kind in a harness, which says only which lists are keyed.
pub(super) fn schema() -> Value {
    let lists = KEYED_LISTS.map(|(list, key)| {
        (list, json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}))
    });
    let any = json!({"$ref": "#/components/schemas/any"});
    json!({"properties": Value::from_iter(lists), "additionalProperties": any})
}

/// Converts a manager's `fields` to the `fieldsV1` format of `managedFields`.
pub(super) fn ownership(fields: &Value) -> Value {
    fn of_keyed(value: &Value) -> Value {
        let members = value.as_object().into_iter().flatten();
        let step =
            |name: &String| name.strip_prefix(ITEM).map_or(format!("f:{name}"), |key| format!("k:{key}"));
        members.map(|(name, member)| (step(name), of_keyed(member))).collect::<Map<_, _>>().into()
    }
    of_keyed(&keyed(fields))
}

/// The prefix of a map key that stands for an item of a keyed list. No real field name starts with this character.
const ITEM: char = '\0';

/// Turns each keyed list into a map, so that the same code can walk both maps and keyed lists.
fn keyed(value: &Value) -> Value {
    let Value::Object(members) = value else { return value.clone() };
    let member = |(name, member): (&String, &Value)| match (item_keys(name, member), member) {
        (Some(keys), Value::Array(items)) => {
            (name.clone(), Map::from_iter(keys.into_iter().zip(items.iter().map(keyed))).into())
        }
        _ => (name.clone(), keyed(member)),
    };
    members
        .iter()
        .filter(|(name, value)| item_keys(name, value).is_none_or(|keys| !keys.is_empty()))
        .map(member)
        .collect::<Map<_, _>>()
        .into()
}

fn item_keys(name: &str, list: &Value) -> Option<Vec<String>> {
    let (_, key) = KEYED_LISTS.iter().find(|(list, _)| *list == name)?;
    list.as_array()?.iter().map(|item| Some(format!("{ITEM}{}", json!({*key: item.get(key)?})))).collect()
}

/// Undoes [`keyed`]. Items keep the order that they had in `before`.
fn listed(value: &Value, before: &Value) -> Value {
    let Value::Object(members) = value else { return value.clone() };
    let member = |(name, member): (&String, &Value)| match member.as_object() {
        Some(items) if items.keys().any(|key| key.starts_with(ITEM)) => {
            let order = item_keys(name, &before[name]).unwrap_or_default();
            let mut items = Vec::from_iter(items);
            items.sort_by_key(|(key, _)| order.iter().position(|old| old == *key).unwrap_or(usize::MAX));
            (name.clone(), items.into_iter().map(|(_, item)| listed(item, &Value::Null)).collect())
        }
        _ => (name.clone(), listed(member, &before[name])),
    };
    members.iter().map(member).collect::<Map<_, _>>().into()
}

fn remove(current: &mut Value, old: &Value, kept: &[&Value]) {
    let (Value::Object(members), Value::Object(old)) = (current, old) else { return };
    for (name, old) in old {
        let kept = Vec::from_iter(kept.iter().filter_map(|fields| fields.get(name)));
        let Some(member) = members.get_mut(name) else { continue };
        remove(member, old, &kept);
        if kept.is_empty() && member.as_object().is_none_or(Map::is_empty) {
            members.remove(name);
        }
    }
}
