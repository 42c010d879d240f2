//! The command `add`, which adds a [`controller`], a [`webhook`] or another project's [`types`] to a project that
//! the user may have edited.
//!
//! [`survey`] reads the project's source, and [`edits`] inserts lines into it. If the right place for any line cannot
//! be found, no file is written.

mod controller;
mod edits;
mod survey;
mod types;
mod webhook;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::{edits::Edits, survey::Survey};
use crate::{
    changes::Changes,
    external::ExternalCrd,
    print,
    project::Project,
    samples,
    scaffold::{Subject, built_in::BuiltIn, plural},
};

#[derive(clap::Subcommand)]
pub(crate) enum Addition {
    /// Add a controller for a new kind, a built-in one, another project's, or one that this project has
    Controller(controller::Settings),
    /// Add admission webhooks for a built-in kind, or one that this project has
    Webhook(webhook::Settings),
    /// Add only the Rust types of another project's kind, for a controller that reads or owns it
    Types(types::Settings),
}

pub(crate) fn run(addition: Addition) -> Result<()> {
    match addition {
        Addition::Controller(settings) => controller::run(settings),
        Addition::Webhook(settings) => webhook::run(&settings),
        Addition::Types(settings) => types::run(&settings),
    }
}

/// Writes the new files and the edits. Either every change is made, or none.
fn write(project: &Project, files: Vec<(String, String)>, edits: Edits, mut changes: Changes) -> Result<()> {
    let unplaced = [edits.unplaced(), missing_dependencies(project, &files)].concat();
    ensure!(
        unplaced.is_empty(),
        "nothing was changed, since some lines have no clear place. Add them, and run this again:\n- {}",
        unplaced.join("\n- ")
    );
    files.into_iter().try_for_each(|(path, text)| changes.create(path, text))?;
    edits.add_to(&mut changes, project.folder())?;
    changes.apply()?;
    print(&changes.list(["created", "changed", "removed"]));
    Ok(())
}

/// Finds a kind that the project has types for, or that is built in. If both have this name, the project's kind wins, unless
/// `group` selects the built-in kind.
fn existing_kind(
    kind: &str,
    group: Option<&str>,
    survey: &Survey,
    project: &Project,
) -> Result<Option<Subject>> {
    if let Some(own) =
        survey.kinds.iter().find(|own| own.name == kind && group.is_none_or(|group| group == own.group))
    {
        let import = own
            .path
            .clone()
            .with_context(|| format!("{kind} is declared in a binary. Move it into the library"))?;
        let plural = own.plural.clone().unwrap_or_else(|| plural::of(kind));
        return Ok(Some(Subject::Existing {
            import,
            plural,
            example: sample_of(kind, project)?,
            external: None,
        }));
    }
    if let Some(crd) = ExternalCrd::saved(project.folder(), kind, group)?
        .filter(|_| survey.file_that_defines(kind).is_some())
    {
        return Ok(Some(crd.subject(sample_of(kind, project)?.or_else(|| crd.sample()))));
    }
    Ok(BuiltIn::named(kind)
        .filter(|built_in| group.is_none_or(|group| built_in.is_in(group)))
        .map(Subject::built_in))
}

/// Returns the project's first sample of `kind`, with its metadata replaced by the name `example`.
fn sample_of(kind: &str, project: &Project) -> Result<Option<Value>> {
    let mut sample = samples::read_if_any(&project.samples())?
        .into_iter()
        .map(|sample| sample.object)
        .find(|object| object["kind"] == kind);
    sample.iter_mut().for_each(|object| object["metadata"] = json!({"name": "example"}));
    Ok(sample)
}

/// Returns a message for each crate that `files` use and that `Cargo.toml` does not depend on.
fn missing_dependencies(project: &Project, files: &[(String, String)]) -> Vec<String> {
    const CRATES: [&str; 8] =
        ["k8s-openapi", "kube", "operator-testing", "schemars", "serde", "serde_json", "tokio", "tracing"];
    let is_named =
        |name: &&str| files.iter().any(|(_, text)| text.contains(&format!("{}::", name.replace('-', "_"))));
    let is_missing = |name: &&str| project.package.dependencies.iter().all(|used| used.name != *name);
    CRATES
        .into_iter()
        .filter(is_named)
        .filter(is_missing)
        .map(|name| format!("in Cargo.toml, a dependency on {name}"))
        .collect()
}
