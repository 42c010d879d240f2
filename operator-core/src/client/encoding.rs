//! The text of a patch. The API server reads neither an apply nor the tests of a JSON Patch as plain JSON.

use std::fmt::Write;

use serde_json::Value;

/// YAML allows a key of at most 1,024 characters, unless a `?` announces it.
const LONGEST_PLAIN_KEY: usize = 1000;

/// The server reads an apply as YAML, which refuses some characters and takes others for line breaks.
pub fn for_apply(body: &Value) -> String {
    let mut text = String::new();
    write_yaml(&mut text, body);
    text
}

/// A `test` compares the spelling of two strings, so they are spelled as Go's encoder does it.
pub(super) fn for_json_patch(operations: &Value) -> String {
    escaped(operations.to_string(), |letter| matches!(letter, '<' | '>' | '&' | '\u{2028}' | '\u{2029}'))
}

fn is_special_in_yaml(letter: char) -> bool {
    matches!(letter, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn write_yaml(text: &mut String, value: &Value) {
    match value {
        Value::Object(members) => {
            text.push('{');
            for (position, (name, member)) in members.iter().enumerate() {
                let key = escaped(Value::from(name.as_str()).to_string(), is_special_in_yaml);
                text.push_str(if position > 0 { "," } else { "" });
                text.extend([if key.len() > LONGEST_PLAIN_KEY { "? " } else { "" }, &key, ":"]);
                write_yaml(text, member);
            }
            text.push('}');
        }
        Value::Array(items) => {
            text.push('[');
            for (position, item) in items.iter().enumerate() {
                text.push_str(if position > 0 { "," } else { "" });
                write_yaml(text, item);
            }
            text.push(']');
        }
        scalar => text.push_str(&escaped(scalar.to_string(), is_special_in_yaml)),
    }
}

/// In JSON, such a character can stand only inside a string.
fn escaped(json: String, needs_escape: impl Fn(char) -> bool) -> String {
    if !json.contains(&needs_escape) {
        return json;
    }
    json.chars().fold(String::new(), |mut text, letter| {
        match needs_escape(letter) {
            true => drop(write!(text, "\\u{:04x}", u32::from(letter))),
            false => text.push(letter),
        }
        text
    })
}
