//! Whether an apply would change nothing, judged from the object and the fields that we manage.
//!
//! It would not if it sets exactly the fields that our last apply set, to the values that they have.
//! In doubt the answer is "it might".

use serde_json::{Value, json};

use crate::{
    cache::record::{Applied, Record},
    client::body::Fields,
    vocabulary::kind::KindInfo,
};

/// `desired` holds no identity: see [`body::desired`](super::body::desired).
pub(crate) fn changes_nothing(
    desired: &Fields,
    current: &Record,
    applied: Option<&Applied>,
    kind: &KindInfo,
) -> bool {
    let Some(applied) = applied else { return desired.is_empty() };
    let (Ok(owned), Ok(current)) =
        (serde_json::from_str(&applied.fields), serde_json::from_str(&current.json()))
    else {
        return false;
    };
    *applied.api_version == *kind.api_version
        && Comparison { is_built_in: kind.is_built_in() }.same_members(desired, &current, &owned)
}

/// Whether a JSON merge patch would leave `current` as it is.
pub(crate) fn patch_changes_nothing(patch: &Fields, current: &Record) -> bool {
    fn holds(patch: &Fields, current: &Value) -> bool {
        current.is_object()
            && patch.iter().all(|(name, wanted)| match (wanted, current.get(name)) {
                (Value::Object(patch), Some(current)) => holds(patch, current),
                (wanted, Some(current)) => !wanted.is_null() && same_value(wanted, current),
                (wanted, None) => wanted.is_null(),
            })
    }
    serde_json::from_str(&current.json()).is_ok_and(|current| holds(patch, &current))
}

/// Whether a JSON merge patch replaces a list that differs between two versions of its object.
pub(crate) fn patch_overwrites_a_changed_list(patch: &Fields, seen: &Value, current: &Value) -> bool {
    patch.iter().any(|(name, value)| match value {
        Value::Object(patch) => patch_overwrites_a_changed_list(patch, &seen[name], &current[name]),
        Value::Array(_) => seen[name] != current[name],
        _ => false,
    })
}

/// The children of a node of `fieldsV1`: `f:<name>` in a map, `k:<key>` or `v:<value>` in a list.
pub(crate) fn children(owned: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let members = owned.as_object().into_iter().flatten();
    members.filter(|(step, _)| *step != ".").map(|(step, child)| (step.as_str(), child))
}

/// The item of `list` that a `k:` or `v:` step names, and its position.
pub(crate) fn item_at<'a>(list: &'a Value, step: &str) -> Option<(usize, &'a Value)> {
    let wanted: Value = serde_json::from_str(step.get(2..)?).ok()?;
    let is_wanted = |item: &Value| match wanted.as_object().filter(|_| step.starts_with("k:")) {
        // The server fills in a key that has a default, such as a port's protocol.
        Some(key) => key.iter().all(|(name, value)| item.get(name).is_none_or(|found| found == value)),
        None => *item == wanted,
    };
    let mut found = list.as_array()?.iter().enumerate().filter(|(_, item)| is_wanted(item));
    found.next().filter(|_| found.next().is_none())
}

/// What the server fills in inside values that are owned whole: in which member, which field, and how.
const DEFAULTS: &[(&str, &str, &str)] = &[
    ("fieldRef", "apiVersion", "v1"),
    ("ingress", "ipMode", "VIP"),
    ("ports", "protocol", "TCP"),
    ("roleRef", "apiGroup", "rbac.authorization.k8s.io"),
    ("subjects", "apiGroup", "rbac.authorization.k8s.io"),
];

#[derive(Clone, Copy)]
struct Comparison {
    /// Whether [`DEFAULTS`] apply.
    is_built_in: bool,
}

impl Comparison {
    /// `member` is what the values are called in their parent.
    fn same(self, member: &str, desired: &Value, current: &Value, owned: &Value) -> bool {
        match desired {
            _ if children(owned).next().is_none() => {
                same_value(desired, current)
                    || (self.is_built_in && same_but_for_defaults(member, desired, current))
            }
            Value::Object(desired) => self.same_members(desired, current, owned),
            Value::Array(items) => self.same_items(items.len(), desired, current, owned),
            _ => false,
        }
    }

    fn same_members(self, desired: &Fields, current: &Value, owned: &Value) -> bool {
        children(owned).count() == desired.len()
            && children(owned).all(|(step, owned)| {
                match step.strip_prefix("f:").map(|name| (name, desired.get(name), current.get(name))) {
                    Some((name, Some(desired), Some(current))) => self.same(name, desired, current, owned),
                    // We own it and it is not there, so the server leaves it out of what it stores.
                    Some((_, Some(desired), None)) => is_empty(desired) && children(owned).next().is_none(),
                    _ => false,
                }
            })
    }

    /// Others may own items in between, but ours must stand in the order that we give them.
    fn same_items(self, count: usize, desired: &Value, current: &Value, owned: &Value) -> bool {
        let positions = children(owned).map(|(step, owned)| {
            let ((wanted_at, desired), (found_at, current)) =
                item_at(desired, step).zip(item_at(current, step))?;
            self.same("", desired, current, owned).then_some((wanted_at, found_at))
        });
        positions.collect::<Option<Vec<_>>>().is_some_and(|mut positions| {
            positions.sort_unstable();
            positions.len() == count && positions.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1)
        })
    }
}

fn same_but_for_defaults(member: &str, desired: &Value, current: &Value) -> bool {
    match (desired, current) {
        (Value::Array(desired), Value::Array(current)) => {
            desired.len() == current.len()
                && desired
                    .iter()
                    .zip(current)
                    .all(|(desired, current)| same_but_for_defaults(member, desired, current))
        }
        (Value::Object(desired), Value::Object(current)) => {
            desired.keys().all(|name| current.contains_key(name))
                && current.iter().all(|(name, found)| match desired.get(name) {
                    Some(wanted) => same_but_for_defaults(name, wanted, found),
                    None => found.as_str().is_some_and(|found| DEFAULTS.contains(&(member, name, found))),
                })
        }
        _ => desired == current,
    }
}

/// What Go's `omitempty` omits.
fn is_empty(value: &Value) -> bool {
    [json!(false), json!(0), json!(""), json!([]), json!({})].contains(value)
}

/// The server writes `1.0` as `1`.
fn same_value(desired: &Value, current: &Value) -> bool {
    desired == current || (desired.is_f64() && desired.as_f64() == current.as_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skips(desired: Value, current: Value, owned: Value) -> bool {
        Comparison { is_built_in: true }.same_members(desired.as_object().unwrap(), &current, &owned)
    }

    #[test]
    fn a_float_comes_back_from_its_text_to_the_last_digit() {
        let current = serde_json::from_str(r#"{"share": 0.9745963848909007}"#).unwrap();
        assert!(skips(json!({"share": 0.974_596_384_890_900_7}), current, json!({"f:share": {}})));
    }

    #[test]
    fn other_managers_fields_do_not_count() {
        let owned = json!({"f:data": {"f:a": {}}});
        assert!(skips(json!({"data": {"a": "1"}}), json!({"data": {"a": "1", "b": "2"}}), owned));
    }

    #[test]
    fn a_new_value_a_new_field_and_a_dropped_field_all_count() {
        let current = json!({"data": {"a": "1", "b": "2", "c": "3"}});
        for data in [json!({"a": "9", "b": "2"}), json!({"a": "1", "b": "2", "c": "3"}), json!({"a": "1"})] {
            assert!(!skips(
                json!({"data": data}),
                current.clone(),
                json!({"f:data": {"f:a": {}, "f:b": {}}})
            ));
        }
    }

    #[test]
    fn list_items_are_matched_by_key_and_their_order_counts() {
        let owned = json!({"f:ports": {
            r#"k:{"port":80,"protocol":"TCP"}"#: {".": {}, "f:port": {}},
            r#"k:{"port":81,"protocol":"TCP"}"#: {".": {}, "f:port": {}},
        }});
        let current = json!({"ports": ([80, 99, 81].map(|port| json!({"port": port, "protocol": "TCP"})))});
        assert!(skips(json!({"ports": [{"port": 80}, {"port": 81}]}), current.clone(), owned.clone()));
        assert!(!skips(json!({"ports": [{"port": 81}, {"port": 80}]}), current.clone(), owned.clone()));
        assert!(!skips(json!({"ports": [{"port": 80}]}), current, owned));
    }
}
