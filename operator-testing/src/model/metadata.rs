//! Validates the metadata of an object of any kind.

use serde_json::{Value, json};

use super::{refusal::FieldError, resources::Resource};
use crate::naming::text_at;

pub(super) const ORPHAN: &str = "orphan";
pub(super) const FOREGROUND: &str = "foregroundDeletion";

const LARGEST_ANNOTATIONS: usize = 256 << 10;

/// Which names the objects of a kind may have.
pub(super) enum NameRule {
    Label,
    LabelFromALetter,
    /// A DNS subdomain of at most this many characters.
    Subdomain(usize),
    PathSegment,
}

pub(super) fn finalizers(object: &Value) -> impl Iterator<Item = &str> {
    object["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub(super) fn owners(object: &Value) -> &[Value] {
    object["metadata"]["ownerReferences"].as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Sets a member of a map, or removes the member if `value` is null.
pub(super) fn set(map: &mut Value, name: &str, value: Value) {
    match value {
        Value::Null => drop(map.as_object_mut().map(|map| map.remove(name))),
        value => map[name] = value,
    }
}

pub(super) fn validate(resource: &Resource, new: &Value, old: Option<&Value>) -> Vec<FieldError> {
    let (metadata, mut errors) = (&new["metadata"], Vec::new());
    let mut refuse = |field: &str, value: &Value, rule: &str| {
        errors.push(FieldError::invalid(&format!("metadata.{field}"), value, rule));
    };
    let name = text_at(metadata, "/name");
    let (is_sound, rule) = match resource.name_rule() {
        NameRule::Label => (is_label(name) && name.len() <= 63, "must be a lowercase RFC 1123 label"),
        NameRule::LabelFromALetter => (
            is_label(name) && name.len() <= 63 && name.starts_with(char::is_alphabetic),
            "must be a DNS-1035 label",
        ),
        NameRule::Subdomain(longest) => (
            is_subdomain(name) && name.len() <= longest,
            "must be a lowercase RFC 1123 subdomain that is not too long",
        ),
        NameRule::PathSegment => {
            (!matches!(name, "." | "..") && !name.contains(['/', '%']), "may not contain '/' or '%'")
        }
    };
    if !is_sound && !name.is_empty() {
        refuse("name", &metadata["name"], rule);
    }
    let entries = |name: &str| metadata[name].as_object().into_iter().flatten();
    let key_rule =
        "must be a name of at most 63 characters, with an optional DNS subdomain and '/' before it";
    for (key, value) in entries("labels") {
        if !is_qualified(key) {
            refuse("labels", &json!(key), key_rule);
        }
        if !value.as_str().is_some_and(|value| value.is_empty() || is_label_value(value)) {
            let rule = "must be at most 63 letters, digits, '-', '_' and '.', and start and end with a letter or a digit";
            refuse("labels", value, rule);
        }
    }
    for (key, _) in entries("annotations").filter(|(key, _)| !is_qualified(&key.to_lowercase())) {
        refuse("annotations", &json!(key), key_rule);
    }
    for (index, finalizer) in finalizers(new).enumerate() {
        let is_standard = matches!(finalizer, "kubernetes" | ORPHAN | FOREGROUND);
        if !is_qualified(finalizer) {
            refuse("finalizers", &json!(finalizer), key_rule);
        }
        if matches!(&*resource.group, "" | "apps" | "batch") && !finalizer.contains('/') && !is_standard {
            let rule = "name is neither a standard finalizer name nor is it fully qualified";
            refuse(&format!("finalizers[{index}]"), &json!(finalizer), rule);
        }
    }
    if [ORPHAN, FOREGROUND].iter().all(|name| finalizers(new).any(|found| found == *name)) {
        refuse("finalizers", &metadata["finalizers"], "orphan and foregroundDeletion cannot be both set");
    }
    for owner in owners(new) {
        for field in ["apiVersion", "kind", "name", "uid"].into_iter().filter(|field| owner[field] == "") {
            refuse(&format!("ownerReferences.{field}"), &owner[field], "must not be empty");
        }
    }
    if owners(new).iter().filter(|owner| owner["controller"] == true).count() > 1 {
        let rule = "Only one reference can have Controller set to true";
        refuse("ownerReferences", &metadata["ownerReferences"], rule);
    }
    if let Some(old) = old {
        for field in ["uid", "deletionTimestamp", "deletionGracePeriodSeconds"] {
            if metadata[field] != old["metadata"][field] {
                refuse(field, &metadata[field], "field is immutable");
            }
        }
        if is_being_deleted(old) && finalizers(new).any(|name| finalizers(old).all(|known| known != name)) {
            let rule = "no new finalizers can be added if the object is being deleted";
            errors.push(FieldError::forbidden("metadata.finalizers", rule));
        }
    }
    let size: usize = entries("annotations").map(|(key, value)| key.len() + text_at(value, "").len()).sum();
    errors.extend(
        (size > LARGEST_ANNOTATIONS)
            .then(|| FieldError::too_long("metadata.annotations", LARGEST_ANNOTATIONS)),
    );
    errors.extend(name.is_empty().then(|| FieldError::required("metadata.name")));
    errors
}

/// Whether `text` starts and ends with a byte that `is_end` accepts, and has only such bytes and `others` in between.
fn is_word(text: &str, is_end: fn(&u8) -> bool, others: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(is_end)
        && bytes.last().is_some_and(is_end)
        && bytes.iter().all(|byte| is_end(byte) || others.contains(byte))
}

fn is_label(text: &str) -> bool {
    is_word(text, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

fn is_label_value(text: &str) -> bool {
    text.len() <= 63 && is_word(text, u8::is_ascii_alphanumeric, b"-_.")
}

fn is_qualified(text: &str) -> bool {
    text.split_once('/')
        .map_or(is_label_value(text), |(prefix, name)| is_subdomain(prefix) && is_label_value(name))
}
