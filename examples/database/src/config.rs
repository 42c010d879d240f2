//! Writes `postgresql.conf`, so that no key or value can change more than its own setting.

use std::collections::BTreeMap;

use operator_core::prelude::*;

/// The keys that make PostgreSQL take its configuration or its data from other files.
const FILE_KEYS: [&str; 8] = [
    "include",
    "include_dir",
    "include_if_exists",
    "config_file",
    "hba_file",
    "ident_file",
    "data_directory",
    "external_pid_file",
];

/// The text of the file. The error is permanent, and names the key that is refused.
pub fn render(config: &BTreeMap<String, String>) -> Result<String> {
    // PostgreSQL ignores the case of keys.
    let mut settings = BTreeMap::new();
    for (key, value) in config {
        let name = key.to_ascii_lowercase();
        let problem = if !is_setting(&name) {
            "is not the name of a setting. Use letters, digits and underscores, with at most one dot"
        } else if FILE_KEYS.contains(&&*name) {
            "would make PostgreSQL use another file. Remove it"
        } else if value.contains('\0') {
            "has a null character in its value. Remove that"
        } else if settings.insert(name, &**value).is_some() {
            "is given twice, in different cases. Remove one"
        } else {
            continue;
        };
        return Err(Error::permanent(format!("the key {key:?} of spec.config {problem}"))
            .with_reason("InvalidConfig"));
    }
    settings.entry("listen_addresses".into()).or_insert("*");
    Ok(settings.iter().map(|(name, value)| format!("{name} = '{}'\n", escaped(value))).collect())
}

fn is_setting(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    name.splitn(2, '.').all(is_word)
}

/// Between quotes, a backslash starts an escape, and a line break is a syntax error.
fn escaped(value: &str) -> String {
    let escape = |letter: char| match letter {
        '\'' => "''".into(),
        '\\' => r"\\".into(),
        _ if letter.is_ascii_control() => format!("\\{:03o}", u32::from(letter)),
        _ => letter.to_string(),
    };
    value.chars().map(escape).collect()
}
