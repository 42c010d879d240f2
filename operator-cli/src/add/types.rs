//! The command `add types`.

use anyhow::{Context, Result, bail};

use super::{edits::Edits, survey::Survey, write};
use crate::{
    changes::Changes,
    external::{ExternalCrd, source::CrdSource},
    project::{self, Project},
    scaffold::names,
};

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[command(flatten)]
    source: CrdSource,

    /// The kind, if the source has several
    #[arg(long, value_parser = names::kind)]
    kind: Option<String>,

    /// Its API group, if two kinds have that name
    #[arg(long, value_parser = names::group)]
    group: Option<String>,

    /// The API version [default: the one that the CRD stores]
    #[arg(long, value_name = "VERSION", value_parser = names::version)]
    api_version: Option<String>,

    #[command(flatten)]
    project: project::Choice,
}

pub(super) fn run(Settings { source, kind, group, api_version, project }: &Settings) -> Result<()> {
    let project = Project::find(project)?;
    let found = source.read()?.context("the types are made from a CRD. Pass --crd FILE or --from-cluster")?;
    let crd = found.pick(kind.as_deref(), group.as_deref(), api_version.as_deref())?;
    let survey = Survey::of(&project)?;
    let mut edits = Edits::new(&survey);
    let files = declare(&crd, &survey, &project, &mut edits)?;
    write(&project, files, edits, Changes::under(project.folder()))
}

/// Adds the module of the kind's types to `edits`, and returns the new files.
pub(super) fn declare(
    crd: &ExternalCrd,
    survey: &Survey,
    project: &Project,
    edits: &mut Edits,
) -> Result<Vec<(String, String)>> {
    let kind = &crd.kind;
    if let Some(file) = survey.file_that_defines(kind).or(survey.file_of(["api", &crd.module()])) {
        let remedy = match ExternalCrd::saved(project.folder(), kind, Some(&crd.group))? {
            Some(_) => format!(
                "For a newer CRD, use `cargo operator update types`. For a controller, use `cargo operator add controller --kind {kind}`"
            ),
            None => "Rename or remove that".into(),
        };
        bail!("{} has a `{kind}` or its module already. {remedy}", file.display());
    }
    edits.declare("api", &crd.declaration());
    Ok(crd.files(project.folder())?.into())
}
