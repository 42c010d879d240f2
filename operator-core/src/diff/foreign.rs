//! The parts of an object that we did not ask for, any of which could be why the server refuses our change.

use std::cmp::Reverse;

use serde_json::{Map, Value};

use super::{
    field_set::FieldSet,
    path::{FieldPath, PathElement},
    schema::Schema,
};

/// The parts of `merged` that `desired` does not name, and that may be removed. Those nearest to a field that the
/// server has `refused` come first. All paths name items by position.
///
/// Metadata, the status and whole containers are never removable. If the refusal names no field, only parts that
/// `others` own are returned, and never a ConfigMap's or a Secret's data.
pub(crate) fn removable_parts(
    merged: &Value,
    desired: &Value,
    others: &FieldSet,
    schema: Schema,
    refused: &[FieldPath],
) -> Vec<FieldPath> {
    let mut found = Vec::new();
    collect(&FieldPath::default(), merged, desired, Some(others), schema, &mut found);
    let names_a_field = refused.iter().any(|field| !field.0.is_empty());
    found.retain(|(part, is_owned)| {
        names_a_field || (*is_owned && !part.is_under("data") && !part.is_under("binaryData"))
    });
    let mut parts = Vec::from_iter(found.into_iter().map(|(part, _)| part));
    // If the server refuses something inside a foreign part, removing less than the whole part may suffice.
    let inner = parts.iter().flat_map(|part| {
        let inside = refused.iter().filter(|field| field.0.starts_with(&part.0));
        inside.flat_map(|field| {
            (part.0.len() + 1..=field.0.len())
                .map(|length| FieldPath(field.0.iter().take(length).cloned().collect()))
        })
    });
    parts.extend(Vec::from_iter(inner));
    parts.retain(|part| part.get(merged).is_some() && !is_protected(part));
    parts.sort_by_cached_key(|part| {
        let shared = |field: &FieldPath| field.0.iter().zip(&part.0).take_while(|(a, b)| a == b).count();
        Reverse((refused.iter().map(shared).max(), part.0.len()))
    });
    parts
}

/// `object` without `parts`, whose paths name items by position.
pub(crate) fn without(object: &Value, parts: &[&FieldPath]) -> Value {
    let positions = |part: &FieldPath| {
        Vec::from_iter(
            part.0.iter().map(|element| if let PathElement::Index(at) = element { *at } else { 0 }),
        )
    };
    let (mut object, mut parts) = (object.clone(), parts.to_vec());
    // Later and inner parts go first, so that the other paths stay right.
    parts.sort_by_cached_key(|part| Reverse((positions(part), part.to_string())));
    parts.dedup();
    parts.iter().for_each(|part| part.remove(&mut object));
    object
}

/// Adds to `parts` each path of `merged` that `desired` lacks, together with whether another manager owns it.
fn collect(
    path: &FieldPath,
    merged: &Value,
    desired: &Value,
    others: Option<&FieldSet>,
    schema: Schema,
    parts: &mut Vec<(FieldPath, bool)>,
) {
    let mut visit =
        |element, merged: &Value, desired: Option<&Value>, others: Option<&FieldSet>, schema: Schema| {
            let path = path.join(element);
            match desired {
                Some(desired) => collect(&path, merged, desired, others, schema, parts),
                None => {
                    // Removing one entry of a map may be enough.
                    if schema.has_free_keys() {
                        collect(&path, merged, &Map::new().into(), others, schema, parts);
                    }
                    parts.push((path, others.is_some()));
                }
            }
        };
    match (merged, desired) {
        (Value::Object(members), Value::Object(desired)) => {
            for (name, member) in members {
                let others = others.and_then(|others| others.field(name));
                visit(PathElement::field(name), member, desired.get(name), others, schema.field(name));
            }
        }
        (Value::Array(items), Value::Array(desired)) => {
            let Some(keys) = schema.list_keys() else { return };
            let positions =
                Vec::from_iter(desired.iter().map(|item| schema.element_of(item, &keys).position_in(items)));
            for (at, item) in items.iter().enumerate() {
                let desired = desired.iter().zip(&positions).find(|(_, position)| **position == Some(at));
                let desired = desired.map(|(item, _)| item);
                let others = others.and_then(|others| others.child(&PathElement::of_item(item, &keys)));
                visit(PathElement::Index(at), item, desired, others, schema.items());
            }
        }
        _ => {}
    }
}

fn is_protected(part: &FieldPath) -> bool {
    let is_containers = |name| matches!(name, "containers" | "initContainers" | "ephemeralContainers");
    ["apiVersion", "kind", "status"].iter().any(|name| part.is_under(name))
        || part.names().any(|name| name == "metadata")
        || part.names().next_back().is_some_and(is_containers)
}
