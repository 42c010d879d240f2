//! The files of `templates/`, which are Jinja with `[[ value ]]` and `[% block %]`, since Rust, Helm and
//! workflows all have uses of their own for braces.

use anyhow::Result;
use minijinja::{Environment, UndefinedBehavior, syntax::SyntaxConfig};
use serde_json::Value;

/// The text of a file in `templates/`. Their names end in `.in`, so that no tool takes them for the real thing.
macro_rules! template {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/templates/", $name, ".in"))
    };
}
pub(crate) use template;

pub(crate) fn render(template: &str, values: &Value) -> Result<String> {
    let mut syntax = SyntaxConfig::builder();
    syntax.block_delimiters("[%", "%]").variable_delimiters("[[", "]]").comment_delimiters("[#", "#]");
    syntax.trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true);
    let mut environment = Environment::empty();
    environment.set_syntax(syntax.build()?);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    Ok(environment.render_str(template, minijinja::value::Serde(values))?)
}
