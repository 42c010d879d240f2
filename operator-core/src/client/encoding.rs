//! Serializes patches. The API server reads an apply as YAML and compares JSON Patch tests as text, so plain JSON is
//! not enough for either.

use std::fmt::Write;

use serde_json::Value;

/// YAML allows a key of at most 1,024 characters, unless a `?` announces it.
const LONGEST_PLAIN_KEY: usize = 1000;

/// Serializes the body of an apply. The server reads it as YAML, so characters that YAML refuses or takes for line
/// breaks are escaped.
pub fn for_apply(body: &Value) -> String {
    let mut text = String::with_capacity(512);
    write_yaml(&mut text, body);
    text
}

/// Serializes a JSON Patch. A `test` operation compares strings in their encoded form, so they are escaped as Go's
/// encoder escapes them.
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
                text.push_str(if position > 0 { "," } else { "" });
                let start = text.len();
                write_string(text, name);
                if text.len() - start > LONGEST_PLAIN_KEY {
                    text.insert_str(start, "? ");
                }
                text.push(':');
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
        Value::String(string) => write_string(text, string),
        scalar => drop(write!(text, "{scalar}")),
    }
}

fn write_string(text: &mut String, string: &str) {
    if string.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\') {
        text.extend(["\"", string, "\""]);
    } else {
        text.push_str(&escaped(Value::from(string).to_string(), is_special_in_yaml));
    }
}

/// Replaces each character that `needs_escape` with a `\u` escape. In JSON, those characters can occur only inside
/// strings.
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn an_apply_is_json_with_no_character_that_yaml_treats_specially(text in "[\\x00-\\xa0\u{2028}\u{feff}]{0,6}") {
            let body = json!({&text: [text, 1.5, null, {"b": true}]});
            let encoded = for_apply(&body);
            prop_assert!(!encoded.contains(is_special_in_yaml));
            prop_assert_eq!(encoded.parse::<Value>().ok(), Some(body));
        }
    }

    #[test]
    fn only_a_long_key_is_announced() {
        let long = "k".repeat(LONGEST_PLAIN_KEY);
        assert_eq!(for_apply(&json!({"a": 1, &long: 2})), format!(r#"{{"a":1,? "{long}":2}}"#));
    }
}
