//! The command `update types`, which generates the types of other projects' kinds again from newer CRDs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use operator_testing::external_crds;
use serde_json::Value;

use super::{ExternalCrd, NOTICE, source::CrdSource};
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
    let (mut changes, mut count, saved) = (Changes::under(package), 0, external_crds::read(package)?);
    for file in generated_files(package) {
        let GeneratedFile { path, text, crd, version, .. } = &file;
        if kind.as_ref().is_some_and(|kind| !file.kind.eq_ignore_ascii_case(kind)) {
            continue;
        }
        let (is_it, version) =
            (|new: &&Value| new["metadata"]["name"] == **crd, api_version.as_ref().unwrap_or(version));
        let new = match (&found, saved.iter().find(is_it)) {
            (Some(found), _) if found.crds.iter().any(|new| is_it(&new)) => {
                found.pick(Some(&file.kind), crd.split_once('.').map(|(_, group)| group), Some(version))?
            }
            (Some(_), _) => continue,
            (None, Some(copy)) => ExternalCrd::new(copy, Some(version))?,
            (None, None) => bail!(
                "{} has no copy of the CRD {crd}. Pass --crd FILE or --from-cluster",
                external_crds::FOLDER
            ),
        };
        let [(_, types), (copy_path, copy)] = new.files(package)?;
        replace_if_changed(&mut changes, path, text.clone(), types);
        match fs::read_to_string(package.join(&copy_path)) {
            _ if found.is_none() => {}
            Ok(before) => replace_if_changed(&mut changes, copy_path.as_ref(), before, copy),
            Err(_) => changes.create(copy_path, copy)?,
        }
        count += 1;
    }
    let (kind, origin) =
        (kind.as_deref().unwrap_or("kind"), found.map(|found| format!(" of {}", found.origin)));
    ensure!(
        count > 0,
        "no {kind}{} has generated types in this project, in a file whose first line says so. Add them with \
         `cargo operator add types`",
        origin.unwrap_or_default()
    );
    changes.apply()?;
    print(&if changes.is_empty() {
        "the types are current".into()
    } else {
        changes.list(["created", "changed", "removed"])
    });
    if let Some(version) = api_version.as_ref().filter(|_| !changes.is_empty()) {
        print(&format!("Move your samples and tests to {version} too."));
    }
    Ok(())
}

/// A file of generated types, and what its first lines say.
struct GeneratedFile {
    /// The path in the package.
    path: PathBuf,
    text: String,
    crd: String,
    kind: String,
    version: String,
}

fn generated_files(package: &Path) -> impl Iterator<Item = GeneratedFile> {
    let entries = walkdir::WalkDir::new(package.join("src")).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.path().extension() == Some("rs".as_ref())).filter_map(move |entry| {
        let text = fs::read_to_string(entry.path()).ok()?;
        let after = |start: &str, end: char| Some(text.split_once(start)?.1.split_once(end)?.0.to_owned());
        let [kind, version] =
            ["KIND", "VERSION"].map(|name| after(&format!("const {name}: &'static str = \""), '"'));
        let (path, crd) = (entry.path().strip_prefix(package).ok()?.into(), after(NOTICE, ',')?);
        Some(GeneratedFile { path, crd, kind: kind?, version: version?, text })
    })
}

/// The line endings that git can add on checkout are no change.
fn replace_if_changed(changes: &mut Changes, path: &Path, before: String, after: String) {
    if before.trim_start_matches('\u{feff}').lines().ne(after.lines()) {
        changes.replace(path, before, Some(after));
    }
}
