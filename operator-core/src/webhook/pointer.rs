//! JSON Pointers into an object.

use serde_json::Value;

pub(super) fn to_field(parent: &str, name: &str) -> String {
    format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"))
}

/// Adds each string, number and boolean in `value`, which is at `pointer`, to `found`.
pub(super) fn scalars<'a>(value: &'a Value, pointer: String, found: &mut Vec<(String, &'a Value)>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| scalars(field, to_field(&pointer, name), found))
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| scalars(item, format!("{pointer}/{at}"), found))
        }
        Value::Null => {}
        scalar => found.push((pointer, scalar)),
    }
}
