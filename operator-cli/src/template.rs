//! Renders the files in `templates/`. They are Jinja templates with the delimiters `[[ value ]]` and `[% block %]`,
//! because Rust, Helm and GitHub workflows all use braces themselves.

use anyhow::Result;
use minijinja::{Environment, UndefinedBehavior, syntax::SyntaxConfig};
use serde_json::Value;

/// Includes the text of a file in `templates/`. The file names end in `.in`, so that no tool mistakes a template for a
/// real source file or manifest.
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
