//! The rules that Kubernetes has for names.

pub(crate) const LABEL_RULE: &str =
    "Use up to 63 lower-case letters, digits and dashes, with no dash at either end";
pub(crate) const SUBDOMAIN_RULE: &str =
    "Use up to 253 lower-case letters, digits, dashes and dots, with a letter or digit at each end";

/// A DNS label, as a namespace's name is.
pub(crate) fn is_label(name: &str) -> bool {
    name.len() <= 63 && is_word(name, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

/// A DNS subdomain, as the names of most objects are.
pub(crate) fn is_subdomain(name: &str) -> bool {
    let is_part = |part| is_word(part, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-");
    name.len() <= 253 && name.split('.').all(is_part)
}

/// A name under a domain, as a finalizer is.
pub(crate) fn is_qualified(name: &str) -> bool {
    name.split_once('/').is_some_and(|(domain, name)| is_subdomain(domain) && is_label_value(name))
}

/// The value of a label, or the part of its key after the domain.
pub(crate) fn is_label_value(text: &str) -> bool {
    text.len() <= 63 && is_word(text, u8::is_ascii_alphanumeric, b"-_.")
}

fn is_word(word: &str, is_letter: fn(&u8) -> bool, joiners: &[u8]) -> bool {
    let bytes = word.as_bytes();
    [bytes.first(), bytes.last()].iter().all(|end| end.is_some_and(is_letter))
        && bytes.iter().all(|byte| is_letter(byte) || joiners.contains(byte))
}
