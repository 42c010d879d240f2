//! Matches the desired entries of an atomic list to the stored ones. Such a list has no keys, so entries are matched by
//! content.

use std::cmp::Reverse;

use serde_json::Value;

use super::conditions::has_a_condition;
use crate::{diff::Schema, types::conditions::CONDITIONS};

/// For each of `entries`, the position of the stored entry that it updates. Only stored entries that `is_ours` accepts
/// are considered.
pub(super) fn best_matches(
    entries: &[Value],
    stored: &[Value],
    is_ours: impl Fn(&Value) -> bool,
) -> Vec<Option<usize>> {
    let candidates = Vec::from_iter(stored.iter().enumerate().filter(|(_, stored)| is_ours(stored)));
    let pairs = entries.iter().enumerate().flat_map(|(new, entry)| {
        let related = candidates.iter().filter(|(_, stored)| may_continue(entry, stored));
        related.map(move |(old, stored)| (similarity(entry, stored), new, *old))
    });
    let mut pairs = Vec::from_iter(pairs);
    pairs.sort_by_key(|(similarity, new, old)| (Reverse(*similarity), new.abs_diff(*old)));
    let mut positions = vec![None; entries.len()];
    for (_, new, old) in pairs {
        if !positions.contains(&Some(old)) {
            positions.get_mut(new).map(|position| position.get_or_insert(old));
        }
    }
    positions
}

/// Whether `entry` may be an update of `stored`. By Kubernetes conventions, `name`, `type` and references identify an
/// entry. If the entry has none of those fields, most of its values must be equal.
fn may_continue(entry: &Value, stored: &Value) -> bool {
    let members = || entry.as_object().into_iter().flatten();
    let mut identity = members()
        .filter(|(name, _)| ["name", "type"].contains(&name.as_str()) || name.ends_with("Ref"))
        .peekable();
    match identity.peek() {
        Some(_) => identity.all(|(name, member)| is_part_of(member, &stored[name])),
        None => {
            similarity(entry, stored) > 0
                || (entry.is_object() && members().all(|(_, member)| is_conditions(member)))
        }
    }
}

fn is_part_of(value: &Value, stored: &Value) -> bool {
    match value {
        Value::Object(members) => members.iter().all(|(name, member)| is_part_of(member, &stored[name])),
        _ => value == stored,
    }
}

/// How many more values of `entry` are equal in `stored` than are not. Conditions do not count.
fn similarity(entry: &Value, stored: &Value) -> i32 {
    match entry {
        Value::Object(members) => {
            let plain = members.iter().filter(|(_, member)| !is_conditions(member));
            plain.map(|(name, member)| similarity(member, &stored[name])).sum()
        }
        _ if entry == stored => 1,
        _ => -1,
    }
}

fn is_conditions(value: &Value) -> bool {
    value.is_array() && has_a_condition(value)
}

/// Whether `ours` can replace the `stored` entry without loss: `ours` omits only default values, and differs only in
/// its conditions.
pub(super) fn restates(ours: &Value, stored: &Value, schema: Option<Schema>) -> bool {
    let (Value::Object(members), Value::Object(stored_members)) = (ours, stored) else {
        return ours == stored;
    };
    members.keys().chain(stored_members.keys()).all(|name| {
        let schema = schema.map(|schema| schema.field(name));
        match members.get(name) {
            Some(_) if name == CONDITIONS => {
                prefixed_types(stored).all(|theirs| prefixed_types(ours).any(|ours| ours == theirs))
            }
            Some(member) => restates(member, &stored[name], schema),
            None => schema.and_then(Schema::default_value) == stored.get(name),
        }
    })
}

/// The types of an entry's conditions that have a domain prefix. A controller uses such a type when it adds a condition
/// to another controller's entry.
pub(super) fn prefixed_types(entry: &Value) -> impl Iterator<Item = &str> {
    let conditions = entry[CONDITIONS].as_array().into_iter().flatten();
    conditions.filter_map(|condition| condition["type"].as_str()).filter(|type_| type_.contains('/'))
}

/// `stored` with `ours` instead of the entries that `is_ours` accepts. An entry that updates a stored entry takes its
/// position, so that we never undo the order that another controller has given the list.
pub(super) fn in_stored_order(
    stored: &[Value],
    is_ours: impl Fn(&Value) -> bool,
    ours: Vec<Value>,
) -> Vec<Value> {
    if stored.iter().all(&is_ours) {
        return ours;
    }
    let (mut places, mut new) =
        (Vec::from_iter(stored.iter().map(|entry| (!is_ours(entry)).then(|| entry.clone()))), Vec::new());
    for (position, entry) in best_matches(&ours, stored, &is_ours).into_iter().zip(ours) {
        match position.and_then(|at| places.get_mut(at)) {
            Some(place) => *place = Some(entry),
            None => new.push(entry),
        }
    }
    let mut new = new.into_iter();
    let mut entries = Vec::from_iter(places.into_iter().filter_map(|place| place.or_else(|| new.next())));
    entries.extend(new);
    entries
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_entry_continues_the_one_about_the_same_thing_and_no_other() {
        let parent = |name| json!({"parentRef": {"name": name, "namespace": "x"}, "controllerName": "ours"});
        let member = |name, phase| json!({"name": name, "phase": phase, "role": phase});
        let plain = |gateway| json!({"gateway": gateway, "controller": "ours"});
        for (stored, same, other) in [
            (parent("a"), parent("a"), parent("b")),
            (member("a", "1"), member("a", "2"), member("b", "1")),
            (plain("a"), plain("a"), plain("b")),
        ] {
            let found =
                [same, other].map(|entry| best_matches(&[entry], std::slice::from_ref(&stored), |_| true)[0]);
            assert_eq!(found, [Some(0), None], "{stored}");
        }
    }
}
