//! What differs between two stored versions of an object, and making the same change to a third. No schema is needed:
//! the items of a list are matched by the keys that Kubernetes usually gives them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{FieldPath, PathElement};

/// The keys to try for a list of objects. The first that every item has, and that tells all the items apart, is used.
const USUAL_KEYS: [&[&str]; 4] = [&["name"], &["type"], &["uid"], &["manager", "operation", "subresource"]];

/// One field whose value differs. `None` means that the field is absent.
#[derive(Debug, PartialEq)]
pub(crate) struct ChangedField<'a> {
    pub(crate) path: FieldPath,
    pub(crate) old: Option<&'a Value>,
    pub(crate) new: Option<&'a Value>,
}

/// Returns the innermost fields in which `old` and `new` differ.
pub(crate) fn changed_fields<'a>(old: Option<&'a Value>, new: Option<&'a Value>) -> Vec<ChangedField<'a>> {
    let mut found = Vec::new();
    descend(ChangedField { path: FieldPath::default(), old, new }, &mut found);
    found
}

fn descend<'a>(field: ChangedField<'a>, found: &mut Vec<ChangedField<'a>>) {
    if field.old == field.new {
        return;
    }
    let count = found.len();
    if let Some([old, new]) = parts_of([field.old, field.new]) {
        for element in elements_of(&new, &old) {
            let [old, new] = [&old, &new].map(|parts| part(parts, element));
            descend(ChangedField { path: field.path.join(element.clone()), old, new }, found);
        }
    }
    // No part differs if a list has only been reordered, or a value is empty.
    if found.len() == count {
        found.push(field);
    }
}

/// Returns `onto` with the changes that lead from `base` to `changed`. Where both have changed a value, `changed` wins.
pub(crate) fn rebase(base: Option<&Value>, changed: Option<&Value>, onto: Option<&Value>) -> Option<Value> {
    if base == changed {
        return onto.cloned();
    }
    let parts = parts_of([base, changed, onto]).filter(|_| base != onto && changed.is_some());
    let Some([base, changed_parts, onto]) = parts else { return changed.cloned() };
    let merged = elements_of(&changed_parts, &onto).filter_map(|element| {
        let [base, changed, onto] = [&base, &changed_parts, &onto].map(|parts| part(parts, element));
        Some((element, rebase(base, changed, onto)?))
    });
    Some(match changed {
        Some(Value::Array(_)) => merged.map(|(_, item)| item).collect(),
        _ => Value::Object(merged.map(|(name, value)| (name_of(name), value)).collect()),
    })
}

type NamedParts<'a> = Vec<(PathElement, &'a Value)>;

/// Splits each value into its members or its keyed items. Returns `None` if the values cannot all be split alike.
fn parts_of<const N: usize>(values: [Option<&Value>; N]) -> Option<[NamedParts<'_>; N]> {
    if values.iter().flatten().all(|value| value.is_object()) {
        return Some(values.map(|value| {
            let members = value.and_then(Value::as_object).into_iter().flatten();
            members.map(|(name, value)| (PathElement::field(name), value)).collect()
        }));
    } else if !values.iter().flatten().all(|value| value.is_array()) {
        return None;
    }
    USUAL_KEYS.iter().find_map(|keys| {
        let keys = Vec::from_iter(keys.iter().map(|key| key.to_string()));
        let lists = values.map(|value| {
            let items = value.and_then(Value::as_array).into_iter().flatten();
            Vec::from_iter(items.map(|item| (PathElement::of_item(item, &keys), item)))
        });
        let is_keyed = |items: &NamedParts| {
            items.iter().all(|(_, item)| item[&keys[0]].is_string())
                && BTreeSet::from_iter(items.iter().map(|(key, _)| key.spelling())).len() == items.len()
        };
        lists.iter().all(is_keyed).then_some(lists)
    })
}

fn elements_of<'p>(first: &'p NamedParts, second: &'p NamedParts) -> impl Iterator<Item = &'p PathElement> {
    let only_in_second = second.iter().filter(|(element, _)| part(first, element).is_none());
    first.iter().chain(only_in_second).map(|(element, _)| element)
}

fn part<'a>(parts: &NamedParts<'a>, wanted: &PathElement) -> Option<&'a Value> {
    parts.iter().find(|(element, _)| element == wanted).map(|(_, value)| *value)
}

fn name_of(element: &PathElement) -> String {
    if let PathElement::Field(name) = element { name.clone() } else { element.spelling() }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*};
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    fn value() -> impl Strategy<Value = Value> {
        (0..3).prop_map(Value::from).prop_recursive(3, 16, 3, |inner| {
            prop_oneof![
                btree_map("[a-c]", inner.clone(), 0..3).prop_map(|members| json!(members)),
                btree_map("[a-c]", inner, 0..3).prop_map(|items| {
                    items.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
                }),
            ]
        })
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn each_changed_field_has_its_two_values_and_only_equal_objects_have_none(old in value(), new in value()) {
            let fields = changed_fields(Some(&old), Some(&new));
            prop_assert_eq!(fields.is_empty(), old == new);
            for field in fields {
                prop_assert_eq!((field.path.get(&old), field.path.get(&new)), (field.old, field.new));
            }
        }

        #[test]
        fn changes_to_different_items_are_both_kept([a, b, new_a, new_b] in [value(), value(), value(), value()]) {
            let object = |a, b| json!({"list": [{"type": "a", "value": a}, {"type": "b", "value": b}]});
            let merged = rebase(Some(&object(&a, &b)), Some(&object(&new_a, &b)), Some(&object(&a, &new_b)));
            prop_assert_eq!(merged, Some(object(&new_a, &new_b)));
        }
    }
}
