//! Checks that names are valid for Rust, cargo and Kubernetes. Each error gives the reason.

use heck::{ToKebabCase, ToSnakeCase, ToUpperCamelCase};

/// The operator's name plus `-metrics` must fit the 63 characters of a Service's name.
const LONGEST_OPERATOR: usize = 55;

/// The kind in kebab-case plus `-controller` must fit the 63 characters of a controller name.
const LONGEST_KIND: usize = 52;

/// The names that a package cannot have: names that cargo reserves, the module that tests import, and the project's
/// dependencies.
const TAKEN_PACKAGES: &str = "alloc api build core deps examples incremental proc-macro std test k8s-openapi kube \
    operator-core operator-macros operator-testing schemars serde serde-json tokio tracing";

/// The names that a kind cannot have, because the file with its types, or the derives in that file, use them
/// unqualified.
const TAKEN_TYPES: &str = "Box Clone Conditions CustomResource Debug Default Deserialize Err From Into JsonSchema None Ok \
    Option Result Self Serialize Some String Vec";

pub(crate) fn operator(name: &str) -> Result<(), String> {
    let kebab = name.to_kebab_case();
    let hint =
        if kebab != name && operator(&kebab).is_ok() { format!(", as in {kebab}") } else { String::new() };
    let reason = match name {
        _ if !is_label(name) => format!(
            "it names a ServiceAccount and a crate. Use lower-case letters, digits and dashes, and start with a letter{hint}"
        ),
        _ if name.len() > LONGEST_OPERATOR => format!("it has over {LONGEST_OPERATOR} letters. Shorten it"),
        _ if is_keyword(name) => format!("it is a keyword of Rust. Choose another, such as {name}-operator"),
        _ if is_among(name, TAKEN_PACKAGES) => {
            format!(
                "cargo, a module or one of its dependencies has that name. Choose another, such as {name}-operator"
            )
        }
        _ => return Ok(()),
    };
    Err(format!("an operator cannot be called {name:?}: {reason}"))
}

/// Validates the name of any API group, including a built-in group.
pub(crate) fn group(name: &str) -> Result<String, String> {
    let is_part = |part: &str| {
        part.len() <= 63 && is_label(&format!("a{part}")) && !part.starts_with('-') && !part.is_empty()
    };
    match name {
        _ if name.contains('/') => Err("a group has no version. Pass that as --api-version".into()),
        // A CRD's name is the plural (up to 63 characters), a dot and the group, and is limited to 253 characters.
        _ if !name.split('.').all(is_part) || name.len() > 189 => {
            Err("a group is a domain name. Use lower-case letters, digits, dashes and dots, as in shop.example.com".into())
        }
        _ => Ok(name.into()),
    }
}

/// Validates the name of an API group for a new CRD.
pub(crate) fn own_group(name: &str) -> Result<String, String> {
    let is_under = |domain: &str| name == domain || name.ends_with(&format!(".{domain}"));
    match group(name)? {
        _ if !name.contains('.') => {
            Err(format!("Kubernetes wants a dot in a group. Use a domain of yours, as in {name}.example.com"))
        }
        _ if is_under("k8s.io") || is_under("kubernetes.io") => {
            Err("Kubernetes keeps that domain for the APIs that it has approved. Use a domain of yours"
                .into())
        }
        name => Ok(name),
    }
}

pub(crate) fn kind(name: &str) -> Result<String, String> {
    let is_camel = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_uppercase())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric())
    };
    let camel = name.to_upper_camel_case();
    match name {
        _ if is_keyword(name) => Err("it is a keyword of Rust. Choose another".into()),
        _ if !is_camel(name) => Err(format!(
            "a kind is a Rust type. Use ASCII letters and digits, and start with a capital, as in {}",
            if is_camel(&camel) { &camel } else { "Backup" }
        )),
        _ if name.to_kebab_case().len() > LONGEST_KIND => {
            Err("it is too long for the names that are made from it. Shorten it".into())
        }
        "List" => Err("to kubectl that is a list of other objects. Put a word before it".into()),
        _ if is_among(name, TAKEN_TYPES) => {
            Err(format!("the code of a CRD has another use for `{name}`. Put a word before it"))
        }
        _ => Ok(name.into()),
    }
}

pub(crate) fn version(name: &str) -> Result<String, String> {
    let is_number =
        |text: &str| text.parse::<u16>().is_ok() && text.starts_with(|first| ('1'..='9').contains(&first));
    let numbers = name
        .strip_prefix('v')
        .map(|rest| rest.split_once("alpha").or(rest.split_once("beta")).unwrap_or((rest, "1")));
    match numbers {
        Some((major, minor)) if is_number(major) && is_number(minor) => Ok(name.into()),
        _ => Err("write a version as in v1, v1alpha1 or v2beta3".into()),
    }
}

pub(crate) fn plural(name: &str) -> Result<String, String> {
    match is_label(name) && name.len() <= 63 {
        true => Ok(name.into()),
        false => Err("use up to 63 lower-case letters, digits and dashes, as in backups".into()),
    }
}

/// Returns the name of the module, and so of the file, for the type `name`.
pub(crate) fn module(name: &str) -> String {
    let snake = name.to_snake_case();
    if is_keyword(&snake) || is_among(&snake, "api controllers lib main") { snake + "_kind" } else { snake }
}

/// Returns the variable name for an object of `kind` in the code that `template` generates.
pub(super) fn variable(kind: &str, template: &str) -> String {
    let snake = kind.to_snake_case();
    let code = template.lines().filter(|line| !line.trim_start().starts_with("//"));
    let mut words =
        code.flat_map(|line| line.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_'));
    // clippy rejects `foo`, `baz` and `quux` as variable names.
    let is_taken = is_keyword(&snake) || is_among(&snake, "foo baz quux") || words.any(|word| word == snake);
    if is_taken { "object".into() } else { snake }
}

/// Whether `name` has the form of a DNS label that starts with a letter. The length is not checked.
fn is_label(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(|letter| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-')
}

pub(crate) fn is_keyword(name: &str) -> bool {
    let is_word = !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphabetic());
    is_word && (name == "gen" || syn::parse_str::<syn::Ident>(name).is_err())
}

fn is_among(name: &str, words: &str) -> bool {
    words.split(' ').any(|word| word == name)
}
