//! The operations of server-side apply on one value, which follow its schema: a map or a keyed list is taken apart,
//! and anything else is a leaf.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::{Map, Value};

use super::field_set::{FieldSet, print_step};
use crate::model::schema::{ANY, Schema};

/// The parts of a value by their steps. A list that is not from an apply can have a key more than once.
type Parts<'a> = BTreeMap<String, (&'a Schema, Vec<&'a Value>)>;

/// Returns no parts for a leaf.
fn parts<'a>(schema: &'a Schema, value: &'a Value) -> Parts<'a> {
    let mut parts = Parts::new();
    match value {
        Value::Object(members) if !schema.is_atomic_map() => {
            parts.extend(members.iter().map(|(name, member)| {
                (format!("f:{name}"), (schema.member(name).unwrap_or(&ANY), vec![member]))
            }))
        }
        Value::Array(items) if schema.list_keys().is_some() => {
            for item in items {
                parts.entry(schema.key_of(item)).or_insert((schema.item(), Vec::new())).1.push(item);
            }
        }
        _ => {}
    }
    parts
}

/// Lists the ways in which `value` does not fit `schema`.
pub(super) fn misfits(
    schema: &Schema,
    value: &Value,
    path: &str,
    needs_unique_keys: bool,
    found: &mut Vec<String>,
) {
    let resolved = schema.resolved();
    let wanted = match (&*resolved.type_, value) {
        (_, Value::Null)
        | ("object", Value::Object(_))
        | ("array", Value::Array(_))
        | ("integer" | "number", Value::Number(_))
        | ("string", Value::String(_))
        | ("boolean", Value::Bool(_))
        | ("", _) => None,
        ("string", Value::Number(_) | Value::Bool(_)) if !matches!(&*resolved.format, "" | "byte") => None,
        ("object", _) => Some("map"),
        ("array", _) => Some("list"),
        ("integer" | "number", _) => Some("numeric (int or float)"),
        (other, _) => Some(other),
    };
    if let Some(wanted) = wanted {
        return found.push(format!("{path}: expected {wanted}, got {value}"));
    }
    for (name, member) in value.as_object().into_iter().flatten() {
        match schema.member(name) {
            Some(own) => misfits(own, member, &format!("{path}.{name}"), needs_unique_keys, found),
            None => found.push(format!("{path}.{name}: field not declared in schema")),
        }
    }
    let mut seen = BTreeSet::new();
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        match schema.list_keys().map(|_| schema.key_of(item)) {
            Some(key) if key == "k:{}" || item.is_null() => found.push(format!(
                "{path}: element {index}: associative list has an element that omits its keys"
            )),
            Some(key) if !seen.insert(key.clone()) && needs_unique_keys => {
                found.push(format!("{path}: duplicate entries for key {}", print_step(&key)))
            }
            _ => {}
        }
        misfits(schema.item(), item, &format!("{path}[{index}]"), needs_unique_keys, found);
    }
}

/// The paths that applying `value` would own.
pub(super) fn fields_of(schema: &Schema, value: &Value) -> FieldSet {
    let mut set = FieldSet::member(match value {
        Value::Object(members) => members.is_empty() || schema.is_atomic_map(),
        Value::Array(_) => schema.list_keys().is_none(),
        _ => true,
    });
    for (step, (own, values)) in parts(schema, value) {
        let mut below = if let [value] = values[..] { fields_of(own, value) } else { FieldSet::default() };
        let is_named =
            step.strip_prefix("f:").is_some_and(|name| schema.resolved().properties.contains_key(name));
        below.is_member |= !is_named;
        set.put(&step, below);
    }
    set
}

#[derive(Default)]
pub(super) struct Difference {
    /// The paths that were added or modified.
    pub(super) changed: FieldSet,
    pub(super) removed: FieldSet,
}

pub(super) fn compare(schema: &Schema, old: Option<&Value>, new: Option<&Value>) -> Difference {
    if old == new {
        return Difference::default();
    }
    let [olds, news] = [old, new].map(|side| side.map(|value| parts(schema, value)).unwrap_or_default());
    // In a field that may hold anything, a leaf can take the place of a map, and the other way round.
    let is_plain = |side: Option<&Value>| {
        side.is_some_and(|value| !value.is_object() && !value.is_null() && schema.list_keys().is_none())
    };
    let is_leaf = (olds.is_empty() && news.is_empty()) || is_plain(old) || is_plain(new);
    let mut difference = Difference {
        changed: FieldSet::member(new.is_some() && (is_leaf || old.is_none())),
        removed: FieldSet::member(new.is_none()),
    };
    for (step, (own, _)) in olds.iter().chain(news.iter().filter(|(step, _)| !olds.contains_key(*step))) {
        let [old, new] = [&olds, &news].map(|side| side.get(step).map_or(&[][..], |(_, values)| values));
        // The items that share a key count as one leaf.
        let below = match (old, new) {
            ([] | [_], [] | [_]) => compare(own, old.first().copied(), new.first().copied()),
            ([_, _, ..], [_, _, ..]) => {
                Difference { changed: FieldSet::member(old != new), ..Default::default() }
            }
            ([_, _, ..], _) => {
                Difference { removed: FieldSet::member(true), ..compare(own, None, new.first().copied()) }
            }
            _ => Difference { changed: FieldSet::member(true), ..compare(own, old.first().copied(), None) },
        };
        difference.changed.put(step, below.changed);
        difference.removed.put(step, below.removed);
    }
    difference
}

/// Lays `applied` over `live`.
pub(super) fn merge(schema: &Schema, live: &Value, applied: &Value) -> Value {
    match (live, applied) {
        (Value::Object(ours), Value::Object(theirs)) if !schema.is_atomic_map() => {
            let mut merged = ours.clone();
            for (name, member) in theirs {
                let own = schema.member(name).unwrap_or(&ANY);
                merged.insert(name.clone(), merge(own, ours.get(name).unwrap_or(&Value::Null), member));
            }
            merged.into()
        }
        (Value::Array(ours), Value::Array(theirs)) if schema.list_keys().is_some() => {
            merge_items(schema, ours, theirs).into()
        }
        (_, Value::Null) if !parts(schema, live).is_empty() => live.clone(),
        _ => applied.clone(),
    }
}

/// The applied items end up in their applied order, and the other items stay among them as far as that allows.
fn merge_items(schema: &Schema, live: &[Value], applied: &[Value]) -> Vec<Value> {
    let [live_keys, applied_keys] =
        [live, applied].map(|items| Vec::from_iter(items.iter().map(|item| schema.key_of(item))));
    let mut shared = VecDeque::from_iter(applied_keys.iter().filter(|key| live_keys.contains(key)));
    let (mut olds, mut news) =
        (live_keys.iter().zip(live).peekable(), applied_keys.iter().zip(applied).peekable());
    let mut merged = Vec::new();
    loop {
        match (olds.peek().copied(), news.peek().copied()) {
            (None, None) => return merged,
            (Some((key, item)), _) if !applied_keys.contains(key) => {
                merged.push(item.clone());
                olds.next();
            }
            // An item that both lists have is taken when the applied list reaches it.
            (Some(_), None) => drop(olds.next()),
            (Some((key, _)), Some((next, _)))
                if key != next && shared.front().is_some_and(|first| *first != key) =>
            {
                olds.next();
            }
            (old, Some((key, item))) => {
                let mut namesakes = live_keys.iter().zip(live).filter(|(other, _)| *other == key);
                merged.push(match (namesakes.next(), namesakes.next()) {
                    (Some((_, old)), None) => merge(schema.item(), old, item),
                    _ => item.clone(),
                });
                if old.is_some_and(|(old, _)| old == key || !shared.contains(&old)) {
                    olds.next();
                }
                shared.pop_front_if(|first| *first == key);
                news.next();
            }
        }
    }
}

/// Returns `value` without the paths of `doomed`. A map or a list that loses its last part becomes null.
pub(super) fn without(schema: &Schema, value: &Value, doomed: &FieldSet) -> Value {
    let keep = |step: String, own: &Schema, part: &Value| match doomed.below.get(&step) {
        Some(below) => (!below.is_member).then(|| without(own, part, below)),
        None => Some(part.clone()),
    };
    match value {
        Value::Object(members) => {
            let kept = Map::from_iter(members.iter().filter_map(|(name, member)| {
                Some((name.clone(), keep(format!("f:{name}"), schema.member(name).unwrap_or(&ANY), member)?))
            }));
            if kept.is_empty() || schema.is_atomic_map() { Value::Null } else { kept.into() }
        }
        Value::Array(items) => {
            let kept = Vec::from_iter(
                items.iter().filter_map(|item| keep(schema.key_of(item), schema.item(), item)),
            );
            if kept.is_empty() || schema.list_keys().is_none() { Value::Null } else { kept.into() }
        }
        _ => value.clone(),
    }
}
