//! What an apply or a JSON merge patch would make of an object, worked out without the server.
//!
//! Writes that have to be sent as a JSON Patch use these merges. They ignore defaults and admission.

use serde_json::{Map, Value};

use super::{
    compare::{Mismatch, compare},
    field_set::FieldSet,
    path::{FieldPath, PathElement},
    schema::Schema,
};

/// `stored` after an apply of `desired` by the manager that owns `owned`. All other managers own `others`.
///
/// A list is keyed if the schema says so, or if `known` has items of it.
pub(crate) fn apply(
    stored: &Value,
    desired: &Value,
    owned: &FieldSet,
    others: &FieldSet,
    known: &FieldSet,
    schema: Schema,
) -> Value {
    let mut merged = stored.clone();
    for difference in compare(desired, stored, owned) {
        if let (Mismatch::Unwanted, Some(owned)) = (difference.mismatch, owned.at(&difference.path)) {
            let path = &difference.path;
            release(&mut merged, path, owned, others.at(path));
            // If only others' fields remain and a required field is now missing, remove the whole value.
            let is_incomplete =
                |rest: &Value| schema.at(path).required().any(|name| rest.get(name).is_none());
            if path.get(&merged).is_some_and(is_incomplete) {
                path.remove(&mut merged);
            }
        }
    }
    overlay(&mut merged, desired, Some(known), schema);
    merged
}

/// Removes a field that we no longer want, apart from what others own of it.
fn release(object: &mut Value, path: &FieldPath, owned: &FieldSet, others: Option<&FieldSet>) {
    // A map stays if another manager owns a field inside it. A list item stays only if another manager owns the item
    // itself.
    let is_item = matches!(path.0.last(), Some(PathElement::Item(_)));
    let Some(others) = others.filter(|others| !is_item || others.includes_itself()) else {
        return path.remove(object);
    };
    for (spelling, owned) in owned.children() {
        let element = PathElement::parse(spelling);
        release(object, &path.join(element.clone()), owned, others.child(&element));
    }
}

fn overlay(stored: &mut Value, desired: &Value, known: Option<&FieldSet>, schema: Schema) {
    match (&mut *stored, desired) {
        (Value::Object(stored), Value::Object(desired)) if !schema.is_atomic_map() => {
            for (name, desired) in desired {
                let known = known.and_then(|known| known.field(name));
                overlay(stored.entry(name).or_insert(Value::Null), desired, known, schema.field(name));
            }
        }
        (Value::Array(items), Value::Array(desired_items)) => {
            match schema.list_keys().or_else(|| known?.list_keys()) {
                Some(keys) => overlay_items(items, desired_items, &keys, known, schema),
                None => stored.clone_from(desired),
            }
        }
        _ => stored.clone_from(desired),
    }
}

fn overlay_items(
    stored: &mut Vec<Value>,
    desired: &[Value],
    keys: &[String],
    known: Option<&FieldSet>,
    schema: Schema,
) {
    let positions =
        Vec::from_iter(desired.iter().map(|item| schema.element_of(item, keys).position_in(stored)));
    let ours = desired.iter().zip(&positions).map(|(desired, position)| {
        let mut item = position.and_then(|at| stored.get(at)).cloned().unwrap_or_default();
        let known = known.and_then(|known| known.child(&PathElement::of_item(&item, keys)));
        overlay(&mut item, desired, known, schema.items());
        item
    });
    let ours = Vec::from_iter(ours);
    *stored = replace_ours(stored, |at, _| positions.contains(&Some(at)), ours);
}

/// `stored` with `ours` in the places of the items that `is_ours` picks. Others' items keep their order.
pub(crate) fn replace_ours(
    stored: &[Value],
    is_ours: impl Fn(usize, &Value) -> bool,
    ours: Vec<Value>,
) -> Vec<Value> {
    let mut ours = ours.into_iter();
    let kept = stored
        .iter()
        .enumerate()
        .filter_map(|(at, item)| if is_ours(at, item) { ours.next() } else { Some(item.clone()) });
    let mut items = Vec::from_iter(kept);
    items.extend(ours);
    items
}

/// Applies a JSON merge patch, in which a null removes a field.
pub(crate) fn merge_patch(stored: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return stored.clone_from(patch) };
    if !stored.is_object() {
        *stored = Map::new().into();
    }
    for (name, value) in patch {
        match value {
            Value::Null => PathElement::field(name).remove_from(stored),
            _ => merge_patch(&mut stored[name], value),
        }
    }
}
