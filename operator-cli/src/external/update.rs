//! The command `update types`, which generates the types of other projects' kinds again from newer CRDs.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use operator_testing::external_crds;

use super::{ExternalCrd, source::CrdSource, text_at};
use crate::{
    changes::Changes,
    print,
    project::{self, Project},
    scaffold::names,
};

#[derive(clap::Subcommand)]
pub(crate) enum Update {
    /// Generate the types of other projects' kinds again, from newer CRDs or from the copies in external-crds/
    Types(Settings),
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[command(flatten)]
    source: CrdSource,

    /// Only this kind [default: each of the project's that the source has]
    #[arg(long, value_parser = names::kind)]
    kind: Option<String>,

    /// Move to this API version [default: the one that the types have now]
    #[arg(long, value_name = "VERSION", value_parser = names::version)]
    api_version: Option<String>,

    #[command(flatten)]
    project: project::Choice,
}

pub(crate) fn run(Update::Types(Settings { source, kind, api_version, project }): &Update) -> Result<()> {
    let project = Project::find(project)?;
    let (package, found) = (project.folder(), source.read()?);
    let (mut changes, mut count) = (Changes::under(package), 0);
    let mut saved = external_crds::read(package)?;
    saved.retain(|crd| {
        kind.as_ref().is_none_or(|kind| text_at(crd, "/spec/names/kind").eq_ignore_ascii_case(kind))
    });
    for crd in &saved {
        // The folder can also have a CRD that the user has put there only for the tests.
        let Ok(old) = ExternalCrd::new(crd, None) else { continue };
        let Some((file, text)) = file_of_types(package, &old) else { continue };
        let version = api_version.as_deref().unwrap_or(&old.version);
        let new = match &found {
            Some(found)
                if found.crds.iter().any(|new| new["metadata"]["name"] == crd["metadata"]["name"]) =>
            {
                found.pick(Some(&old.kind), Some(&old.group), Some(version))?
            }
            Some(_) => continue,
            None => ExternalCrd::new(crd, Some(version))?,
        };
        let [(_, types), (path, copy)] = new.files(package)?;
        replace_if_changed(&mut changes, &file, text, types);
        if found.is_some() {
            let before = fs::read_to_string(package.join(&path))
                .with_context(|| format!("cannot read {path}. Give the copy of the CRD that name again"))?;
            replace_if_changed(&mut changes, path.as_ref(), before, copy);
        }
        count += 1;
    }
    let (kind, origin) =
        (kind.as_deref().unwrap_or("kind"), found.map(|found| format!(" of {}", found.origin)));
    ensure!(
        count > 0,
        "no {kind}{} has generated types in this project. Add them with `cargo operator add types`",
        origin.unwrap_or_default()
    );
    changes.apply()?;
    print(&if changes.is_empty() {
        "the types are current".into()
    } else {
        changes.list(["created", "changed", "removed"])
    });
    Ok(())
}

/// The path in the package, and the text, of the file that was generated for `crd`.
fn file_of_types(package: &Path, crd: &ExternalCrd) -> Option<(std::path::PathBuf, String)> {
    let notice = crd.notice();
    walkdir::WalkDir::new(package.join("src")).sort_by_file_name().into_iter().flatten().find_map(|entry| {
        let text = fs::read_to_string(entry.path())
            .ok()
            .filter(|_| entry.path().extension() == Some("rs".as_ref()))?;
        let is_it = text.lines().any(|line| line.trim_start_matches('\u{feff}') == notice);
        is_it.then_some((entry.path().strip_prefix(package).ok()?.into(), text))
    })
}

/// The line endings that git can add on checkout are no change.
fn replace_if_changed(changes: &mut Changes, path: &Path, before: String, after: String) {
    if before.trim_start_matches('\u{feff}').lines().ne(after.lines()) {
        changes.replace(path, before, Some(after));
    }
}
