//! Whether a status that was worked out from one version of an object still fits a later one.

use serde_json::Value;

use super::shared_lists::{SharedList, only_our_entries};
use crate::{
    client::BodyFields,
    diff::{FieldSet, PathElement},
};

/// Whether the spec or the deletion timestamp differs between two versions of an object.
pub(crate) fn intent_differs(seen: &BodyFields, current: &BodyFields) -> bool {
    let meta = |object: &BodyFields, name: &str| object.get("metadata")?.get(name).cloned();
    let spec = |object: &BodyFields| {
        let mut spec = object.clone();
        spec.retain(|name, _| name != "metadata" && name != "status");
        spec
    };
    ["generation", "deletionTimestamp"].iter().any(|name| meta(seen, name) != meta(current, name))
        // Some kinds, such as Service, have no generation.
        || (meta(seen, "generation").is_none() && spec(seen) != spec(current))
}

/// Whether two versions of an object differ in any of the status's `fields`. Others' entries in shared lists do not
/// count.
pub(crate) fn status_differs(
    fields: &FieldSet,
    shared_lists: &[SharedList],
    seen: &BodyFields,
    current: &BodyFields,
) -> bool {
    let [seen, current] = [seen, current]
        .map(|object| only_our_entries(object.get("status").unwrap_or(&Value::Null), shared_lists));
    fields.field("status").is_some_and(|fields| !fields.is_leaf() && differs_within(fields, &seen, &current))
}

fn differs_within(fields: &FieldSet, seen: &Value, current: &Value) -> bool {
    if fields.is_leaf() {
        // Others' entries have been filtered out, so a list that is now empty counts as absent.
        let is_nothing = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        return seen != current && !(is_nothing(seen) && is_nothing(current));
    }
    fields.children().any(|(spelling, fields)| {
        let element = PathElement::parse(spelling);
        let [seen, current] = [seen, current].map(|side| element.get(side).unwrap_or(&Value::Null));
        differs_within(fields, seen, current)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_our_own_fields_and_conditions_count_as_a_difference() {
        let fields = FieldSet::parse(r#"{"f:address": {}, "f:conditions": {"k:{\"type\":\"Ready\"}": {}}}"#);
        let differs = |current| differs_within(&fields, &Value::Null, &current);
        assert!(!differs(json!({"other": 1, "conditions": [{"type": "Other"}]})));
        assert!(differs(json!({"address": "b"})));
        assert!(differs(json!({"conditions": [{"type": "Ready"}]})));
    }
}
