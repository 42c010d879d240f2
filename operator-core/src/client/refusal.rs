//! Removes object data from the API server's error messages. The server quotes what it refuses, up to a whole object,
//! and errors end up in logs, conditions and Events.

use kube::core::Status;

use crate::types::KindInfo;

/// The phrases that precede a quoted value in the server's messages.
const QUOTING: [&str; 4] = ["Invalid value: ", "Duplicate value: ", "Unsupported value: ", ", got "];

/// The phrase that precedes the fields that strict validation has refused.
pub(super) const STRICT_DECODING: &str = ": strict decoding error: ";

/// Removes quoted data from `status`. For a Secret no value is kept. For other kinds only scalar values are kept, such
/// as a port number.
pub(crate) fn withhold_data(status: &mut Status, kind: &KindInfo) {
    let causes = status.details.as_mut().map_or(&mut [][..], |details| &mut details.causes);
    let is_about_names = matches!(status.code, 401 | 404 | 409)
        || (status.code == 403
            && status.message.contains(" cannot ")
            && status.message.contains(" resource \""))
        || status.message.starts_with("field label not supported")
        || (!causes.is_empty() && causes.iter().all(|cause| cause.field == "metadata.name"));
    if is_about_names {
        return;
    } else if kind.is_secret() {
        let fields = String::from_iter(causes.iter().map(|cause| {
            // Strict validation quotes the whole object, and then names the fields.
            let why = match cause.message.rsplit_once(STRICT_DECODING) {
                Some((_, unknown_fields)) => format!(", with {unknown_fields}"),
                None if cause.message.contains("field is immutable") => ", which is immutable".into(),
                None => String::new(),
            };
            format!(", at `{}`{why}", cause.field)
        }));
        causes.iter_mut().for_each(|cause| cause.message.clear());
        status.message = format!(
            "{} {}{fields}. The rest could quote the Secret, and is left out",
            status.code, status.reason
        );
        return;
    }
    for cause in causes.iter_mut().filter(|cause| !cause.message.is_empty()) {
        let short = without_bodies(&cause.message);
        status.message =
            status.message.replace(&std::mem::replace(&mut cause.message, short), &cause.message);
    }
    status.message = without_bodies(&status.message);
}

/// Removes bodies from `message`. A body is a struct or a list, printed by Go or as JSON, or a diff on separate lines.
pub(super) fn without_bodies(message: &str) -> String {
    // The path of an unknown field can contain brackets, which must not be taken for the end of the preceding body.
    if let Some((before, unknown_fields)) = message.rsplit_once(STRICT_DECODING) {
        return format!("{}{STRICT_DECODING}{unknown_fields}", without_bodies(before));
    }
    let is_body = |value: &str| {
        let type_name = |letter: char| letter.is_ascii_alphanumeric() || "&*._".contains(letter);
        value.strip_prefix('"').unwrap_or(value.trim_start_matches(type_name)).starts_with(['{', '['])
    };
    let values =
        QUOTING.iter().flat_map(|words| message.match_indices(words).map(|(at, words)| at + words.len()));
    let short = match values.filter(|start| is_body(&message[*start..])).min() {
        Some(start) => {
            let end =
                message.rfind(['}', ']']).filter(|end| *end > start).map_or(message.len(), |end| end + 1);
            format!("{}(left out){}", &message[..start], message[end..].trim_start_matches('"'))
        }
        None => message.to_owned(),
    };
    match short.split_once('\n') {
        Some((first, rest)) if rest.contains(['{', '}']) || rest.starts_with("@@") => first.to_owned(),
        _ => short,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_goes_and_the_reason_and_single_values_stay() {
        let cases = [
            (
                r#"Invalid value: core.PodSpec{Env:[]core.EnvVar{"x"}}: field is immutable"#,
                "Invalid value: (left out): field is immutable",
            ),
            (
                r#"Invalid value: "{\"data\":{\"a\":7}}": cannot unmarshal"#,
                "Invalid value: (left out): cannot unmarshal",
            ),
            (r#"Invalid value: ["x"]: too few"#, "Invalid value: (left out): too few"),
            (
                r#"Invalid value: "{\"a\":[7]}": strict decoding error: unknown field "a[0].b""#,
                r#"Invalid value: (left out): strict decoding error: unknown field "a[0].b""#,
            ),
            (".data: expected map, got &{[x]}", ".data: expected map, got (left out)"),
            ("Forbidden: may not change\n  core.PodSpec{\n- x\n  }", "Forbidden: may not change"),
            (
                r#"Invalid value: "A": must match '[a-z]{1,3}'"#,
                r#"Invalid value: "A": must match '[a-z]{1,3}'"#,
            ),
        ];
        for (message, expected) in cases {
            assert_eq!(without_bodies(message), expected);
        }
    }
}
