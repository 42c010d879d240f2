//! The pure parts of a status write: stamping conditions, and telling whether a status that was
//! worked out from one version of an object still fits a later one.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::unchanged::{children, item_at};
use crate::{client::body::Fields, vocabulary::conditions::UNSTAMPED};

/// Fills in what [`Conditions::with`](crate::Conditions::with) left open, and keeps the transition
/// time of each condition whose status is as in `current`.
pub(crate) fn stamp_conditions(status: &mut Fields, current: &[Value], generation: Option<i64>, now: &Time) {
    let Some(Value::Array(conditions)) = status.get_mut("conditions") else { return };
    for condition in conditions.iter_mut().filter_map(Value::as_object_mut) {
        let is_same =
            |old: &&Value| ["type", "status"].iter().all(|name| old.get(name) == condition.get(*name));
        let kept = current.iter().find(is_same).and_then(|old| old.get("lastTransitionTime")).cloned();
        let Some(time) = condition.get_mut("lastTransitionTime") else { continue };
        let is_unstamped = *time == json!(UNSTAMPED);
        if let Some(stamp) = kept.or_else(|| is_unstamped.then(|| json!(now))) {
            *time = stamp;
        }
        if is_unstamped && let Some(generation) = generation {
            condition.insert("observedGeneration".into(), generation.into());
        }
    }
    if conditions.is_empty() {
        status.remove("conditions");
    }
}

/// Whether what an object asks for differs between two of its versions.
pub(crate) fn intent_differs(seen: &Fields, current: &Fields) -> bool {
    let meta = |object: &Fields, name: &str| object.get("metadata")?.get(name).cloned();
    let spec = |object: &Fields| {
        let mut spec = object.clone();
        spec.retain(|name, _| name != "metadata" && name != "status");
        spec
    };
    ["generation", "deletionTimestamp"].iter().any(|name| meta(seen, name) != meta(current, name))
        // Some kinds, such as Service, have no generation.
        || (meta(seen, "generation").is_none() && spec(seen) != spec(current))
}

/// The fields that an apply of `value` would own, in the form of `fieldsV1`.
pub(crate) fn shape_of(value: &Value) -> Value {
    let of_member = |name: &str, value: &Value| match value {
        Value::Array(conditions) if name == "conditions" => {
            let steps =
                conditions.iter().map(|condition| format!("k:{}", json!({"type": condition.get("type")})));
            steps.map(|step| (step, json!({}))).collect()
        }
        _ => shape_of(value),
    };
    value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| (format!("f:{name}"), of_member(name, value)))
        .collect()
}

/// Whether `seen` and `current` differ in any field of `shape`.
pub(crate) fn differs_within(shape: &Value, seen: &Value, current: &Value) -> bool {
    fn child<'a>(value: &'a Value, step: &str) -> &'a Value {
        let child = match step.strip_prefix("f:") {
            Some(name) => value.get(name),
            None => item_at(value, step).map(|(_, item)| item),
        };
        child.unwrap_or(&Value::Null)
    }
    match children(shape).next() {
        None => seen != current,
        Some(_) => children(shape)
            .any(|(step, shape)| differs_within(shape, child(seen, step), child(current, step))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Conditions;

    fn stamped(ready: bool, current: &[Value]) -> Value {
        let mut status = Fields::from_iter([(
            "conditions".into(),
            json!(Conditions::new().with("Ready", ready, "A", "")),
        )]);
        stamp_conditions(&mut status, current, Some(7), &Time("2030-01-01T00:00:00Z".parse().unwrap()));
        status["conditions"][0].clone()
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let current =
            [json!({"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"})];
        assert_eq!(stamped(true, &current)["lastTransitionTime"], "2020-01-01T00:00:00Z");
        assert_eq!(stamped(false, &current)["lastTransitionTime"], "2030-01-01T00:00:00Z");
        assert_eq!(stamped(true, &current)["observedGeneration"], 7);
    }

    #[test]
    fn only_our_own_fields_and_conditions_count_as_a_difference() {
        let shape = shape_of(&json!({"address": "a", "conditions": [{"type": "Ready"}]}));
        let differs = |current| differs_within(&shape, &Value::Null, &current);
        assert!(!differs(json!({"other": 1, "conditions": [{"type": "Other"}]})));
        assert!(differs(json!({"address": "b"})));
        assert!(differs(json!({"conditions": [{"type": "Ready"}]})));
    }
}
