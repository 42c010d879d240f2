//! Converting an object that lacks required fields.
//!
//! To work out what a server-side apply removes, the API server deletes the applier's fields from a copy, required
//! fields included, and has the copy converted. Any field missing from the result can be removed from the stored
//! object. So this module fills the gaps with stand-in values twice, with different values, and returns what the two
//! conversions have in common.

use serde_json::{Map, Value, json};

use super::{
    conversion::ConvertFn,
    pointer::{self, scalars},
};
use crate::{
    cache::DecodeError,
    diff::{FieldSet, PathElement},
};

const REMEDY: &str =
    "Apply it in the version in which it was last applied, or make its required fields optional";

/// Whether `object` is such a partial copy: it lacks the spec, or a field that its own `managedFields` list. An object
/// that never had the missing field is merely invalid.
pub(super) fn is_partial(object: &Value, error: &DecodeError) -> bool {
    fn lacks(value: &Value, managed: &FieldSet, missing: &str) -> bool {
        managed.children().any(|(spelling, managed)| {
            let element = PathElement::parse(spelling);
            element
                .get(value)
                .map_or(element == PathElement::field(missing), |value| lacks(value, managed, missing))
        })
    }
    let Some(missing) = error.problem.strip_prefix("missing field ").map(|name| name.trim_matches('`'))
    else {
        return false;
    };
    let mut entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    (object["spec"].is_null() && missing == "spec")
        || entries.any(|entry| {
            entry["apiVersion"] == object["apiVersion"]
                && lacks(object, &FieldSet::parse(&entry["fieldsV1"].to_string()), missing)
        })
}

/// `schema` is the schema of the object's own version. `there` converts a complete object, and `back` does the reverse.
pub(super) fn convert(
    object: &Value,
    schema: &Value,
    there: ConvertFn,
    back: ConvertFn,
) -> Result<Value, String> {
    let [whole, other] = [0, 1].map(|variant| {
        let mut whole = object.clone();
        fill(&mut whole, schema, variant);
        whole
    });
    let refused = |error| {
        format!("an apply has left out required fields, and stand-ins for them fail: {error}. {REMEDY}")
    };
    let (first, second) = (there(&whole).map_err(refused)?, there(&other).map_err(refused)?);
    let (returned, mut stand_ins) = (back(&first).map_err(refused)?, Vec::new());
    let common = in_common(&first, &second, "", &mut stand_ins);

    // Each of the object's real values must survive a round trip, and must not affect a field that is dropped as a
    // stand-in.
    let is_kept = |(pointer, value): &(String, &Value)| {
        let mut changed = whole.clone();
        changed.pointer_mut(pointer).into_iter().for_each(change);
        let is_apart = |result: Value| stand_ins.iter().all(|at| result.pointer(at) == first.pointer(at));
        returned.pointer(pointer) == Some(value) && there(&changed).map_or(true, is_apart)
    };
    let mut own = Vec::new();
    ["spec", "status"].iter().for_each(|part| scalars(&object[part], format!("/{part}"), &mut own));
    let entangled = || {
        format!("an apply has left out required fields, on which other fields' conversion depends. {REMEDY}")
    };
    common.ok().flatten().filter(|_| own.iter().all(is_kept)).ok_or_else(entangled)
}

fn change(scalar: &mut Value) {
    *scalar = match &*scalar {
        Value::Bool(flag) => json!(!flag),
        Value::String(text) => json!(format!("1{text}")),
        number => json!(number.as_i64().unwrap_or_default() ^ 1),
    }
}

fn fill(value: &mut Value, schema: &Value, variant: usize) {
    match value {
        Value::Object(fields) => {
            for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                fields.entry(name).or_insert_with(|| stand_in(&schema["properties"][name], variant));
            }
            for (name, field) in fields {
                let schema = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
                fill(field, schema, variant);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, &schema["items"], variant)),
        _ => {}
    }
}

fn stand_in(schema: &Value, variant: usize) -> Value {
    if let Some(choice) = schema["enum"].as_array().and_then(|choices| choices.iter().cycle().nth(variant)) {
        return choice.clone();
    }
    match (schema["type"].as_str(), schema["format"].as_str()) {
        (Some("string"), Some("date-time")) => json!(format!("200{variant}-01-01T00:00:00Z")),
        (Some("string"), Some("ipv4")) => json!(format!("192.0.2.{variant}")),
        (Some("string"), _) => json!(["aaaa", "bbbb"][variant]),
        (Some("boolean"), _) => json!(variant == 1),
        (Some("array"), _) => json!([]),
        (Some("object"), _) => json!({}),
        _ => json!(schema["minimum"].as_f64().unwrap_or_default().max(1.0) as usize + variant),
    }
}

/// The shape of the result depends on a stand-in, so the stand-ins cannot be removed from it.
struct Entangled;

/// Returns what the two results have in common. For a scalar that differs, and so comes from a stand-in, returns `None`
/// and adds its pointer to `stand_ins`.
fn in_common(
    first: &Value,
    second: &Value,
    pointer: &str,
    stand_ins: &mut Vec<String>,
) -> Result<Option<Value>, Entangled> {
    match (first, second) {
        _ if first == second => Ok(Some(first.clone())),
        (Value::Object(first), Value::Object(second)) if first.len() == second.len() => {
            let mut common = Map::new();
            for (name, first) in first {
                let second = second.get(name).ok_or(Entangled)?;
                let value = in_common(first, second, &pointer::to_field(pointer, name), stand_ins)?;
                common.extend(value.map(|value| (name.clone(), value)));
            }
            Ok(Some(common.into()))
        }
        (Value::Array(first), Value::Array(second)) if first.len() == second.len() => {
            let pairs = first.iter().zip(second).enumerate();
            let items = pairs.map(|(at, (first, second))| {
                in_common(first, second, &format!("{pointer}/{at}"), stand_ins)?.ok_or(Entangled)
            });
            items.collect::<Result<_, _>>().map(Some)
        }
        (Value::String(_), Value::String(_))
        | (Value::Number(_), Value::Number(_))
        | (Value::Bool(_), Value::Bool(_)) => {
            stand_ins.push(pointer.into());
            Ok(None)
        }
        _ => Err(Entangled),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_has_every_field_that_was_there_and_no_stand_in_or_else_there_is_none() {
        let spec = json!({"required": ["schedule"], "properties": {"schedule": {"type": "string"}}});
        let converted = |there, back| {
            convert(&json!({"spec": {"keep": 7}}), &json!({"properties": {"spec": spec}}), there, back)
        };
        let same: ConvertFn = |object| Ok(object.clone());
        assert_eq!(converted(same, same), Ok(json!({"spec": {"keep": 7}})));
        let refusals = [
            converted(
                |old| Ok(json!({"plan": old.to_string()})),
                |new| Ok(new["plan"].as_str().unwrap().parse().unwrap()),
            ),
            converted(|_| Ok(json!({"spec": {}})), same),
            converted(|_| Err("no such schedule".into()), same),
        ];
        assert!(
            refusals.iter().all(|refusal| refusal.as_ref().is_err_and(|error| error.contains(REMEDY))),
            "{refusals:?}"
        );
    }
}
