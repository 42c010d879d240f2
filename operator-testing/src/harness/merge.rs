//! How an apply shows in an object: the fields that it sets appear, and those that it has dropped go.
//!
//! With no schema at hand, a list is one value, unless it is one of [`KEYED_LISTS`].

use serde_json::{Map, Value, json};

/// The lists that several writers share, and the member that tells their items apart.
const KEYED_LISTS: [(&str, &str); 2] = [("conditions", "type"), ("ownerReferences", "uid")];

/// `object` without what names it, or guards the write.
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

/// Goes from a writer's `old` fields to its `new` ones. What one of the `others` has set stays.
pub(super) fn apply(object: &mut Value, old: &Value, new: &Value, others: &[&Value]) {
    let [mut current, old, new] = [&*object, old, new].map(keyed);
    let others = Vec::from_iter(others.iter().map(|other| keyed(other)));
    remove(&mut current, &old, &Vec::from_iter(others.iter().chain([&new])));
    json_patch::merge(&mut current, &new);
    *object = listed(&current, object);
}

/// Takes from another writer's `fields` those that a forced apply of `new` gives another value.
pub(super) fn cede(fields: &mut Value, new: &Value) {
    fn remove_changed(ours: &mut Value, theirs: &Value) {
        let Value::Object(members) = ours else { return };
        members.retain(|name, member| match theirs.get(name) {
            Some(theirs) if theirs != member && theirs.is_object() => {
                remove_changed(member, theirs);
                member.as_object().is_some_and(|members| !members.is_empty())
            }
            theirs => theirs.is_none_or(|theirs| theirs == member),
        });
    }
    let mut kept = keyed(fields);
    remove_changed(&mut kept, &keyed(new));
    *fields = listed(&kept, fields);
}

/// As `managedFields` spells them.
pub(super) fn ownership(fields: &Value) -> Value {
    fn of_keyed(value: &Value) -> Value {
        let members = value.as_object().into_iter().flatten();
        let step =
            |name: &String| name.strip_prefix(ITEM).map_or(format!("f:{name}"), |key| format!("k:{key}"));
        members.map(|(name, member)| (step(name), of_keyed(member))).collect::<Map<_, _>>().into()
    }
    of_keyed(&keyed(fields))
}

/// Starts the name of a member that stands for an item of a keyed list. No field's name does.
const ITEM: char = '\0';

/// Turns each keyed list into a map, so that one walk serves both.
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
