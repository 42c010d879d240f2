//! Turns a CRD's names and enum values into Rust identifiers.

use std::collections::HashSet;

use heck::{ToSnakeCase, ToUpperCamelCase};

use crate::scaffold::names;

const SYMBOLS: [(char, &str); 11] = [
    ('=', "Equal"),
    ('!', "Not"),
    ('<', "Less"),
    ('>', "Greater"),
    ('~', "Tilde"),
    ('*', "Star"),
    ('+', "Plus"),
    ('-', "Minus"),
    ('.', "Dot"),
    ('/', "Slash"),
    ('_', "Underscore"),
];

/// Returns the ASCII letters and digits of `text`, with spaces in place of the rest, or `fallback` if there are none.
pub(super) fn words_of(text: &str, fallback: &str) -> String {
    let words = text.replace(|letter: char| !letter.is_ascii_alphanumeric(), " ");
    if words.trim().is_empty() { fallback.into() } else { words }
}

/// Reserves `wanted`, or else the first free name that is `wanted` with a number after it.
pub(super) fn unique(wanted: String, taken: &mut HashSet<String>) -> String {
    let (mut name, mut number) = (wanted.clone(), 1);
    while !taken.insert(name.clone()) {
        number += 1;
        name = format!("{wanted}{number}");
    }
    name
}

pub(super) fn field_name(words: &str) -> String {
    match words.to_snake_case() {
        name if name.starts_with(|first: char| first.is_ascii_digit()) => format!("_{name}"),
        name if names::is_keyword(&name) => name + "_",
        name => name,
    }
}

/// Pairs each distinct value with its variant. A variant never depends on its position, so that a newer CRD cannot give
/// its name to another value unnoticed.
pub(super) fn variants_of<'a>(values: impl Iterator<Item = &'a str>) -> Vec<(&'a str, String)> {
    let mut seen = HashSet::new();
    let plain =
        Vec::from_iter(values.filter(|value| seen.insert(*value)).map(|value| (value, spelled(value))));
    let variant = |(value, name): &(&'a str, String)| {
        let is_reserved = matches!(name.as_str(), "Self" | "Unlisted");
        let ending = match *value {
            _ if !is_reserved
                && (value == name || plain.iter().filter(|(_, other)| other == name).count() == 1) =>
            {
                String::new()
            }
            _ if value == name => "Value".into(),
            _ if *value == name.to_lowercase() => "Lower".into(),
            _ if *value == name.to_uppercase() => "Upper".into(),
            _ => format!(
                "X{:04X}",
                value.bytes().fold(0u16, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
            ),
        };
        (*value, format!("{name}{ending}"))
    };
    let mut taken = HashSet::new();
    plain.iter().map(variant).map(|(value, name)| (value, unique(name, &mut taken))).collect()
}

/// A symbol between two words only separates them. Any other is spelled out, as in `NotEqual` or `V1Dot2`.
fn spelled(value: &str) -> String {
    let (letters, mut words) = (Vec::from_iter(value.chars()), String::new());
    for (at, letter) in letters.iter().enumerate() {
        let neighbours = at.checked_sub(1).and_then(|before| Some([letters[before], *letters.get(at + 1)?]));
        let separates = neighbours.is_some_and(|both| {
            both.iter().all(char::is_ascii_alphanumeric) && !both.iter().all(char::is_ascii_digit)
        });
        match SYMBOLS.iter().find(|(symbol, _)| symbol == letter).filter(|_| !separates) {
            Some((_, name)) => words.extend([" ", name, " "]),
            None => words.push(*letter),
        }
    }
    let name = words_of(&words, if value.is_empty() { "empty" } else { "value" }).to_upper_camel_case();
    if name.starts_with(|first: char| first.is_ascii_digit()) { format!("V{name}") } else { name }
}

#[cfg(test)]
mod tests {
    use super::variants_of;

    #[test]
    fn a_value_has_the_same_variant_wherever_it_stands() {
        let mut expected = vec![
            ("=", "Equal"),
            ("!=", "NotEqual"),
            ("<=", "LessEqual"),
            ("-1", "Minus1"),
            ("1.2", "V1Dot2"),
            ("", "Empty"),
            ("cert-sign", "CertSign"),
            ("replace", "ReplaceLower"),
            ("Replace", "Replace"),
            ("Self", "SelfValue"),
        ];
        for _ in 0..2 {
            let variants = variants_of(expected.iter().map(|(value, _)| *value));
            assert_eq!(
                Vec::from_iter(variants.iter().map(|(value, name)| (*value, name.as_str()))),
                expected
            );
            expected.reverse();
        }
    }
}
