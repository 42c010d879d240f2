//! The command `generate`, which lays out the output of the operator's own `manifests` command for [`kustomize`] and as
//! a Helm [`chart`], and adds the files for [`monitoring`].
//!
//! The command overwrites or removes a file only if the file starts with the notice from [`mark`].

mod chart;
mod holes;
mod kustomize;
mod monitoring;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use heck::ToSnakeCase;
use operator_core::inspection::unsafe_changes;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    changes::Changes,
    print,
    project::{self, Project},
    samples,
};

#[derive(clap::Args)]
#[command(
    after_help = "The image, the namespace and the operator's flags come from [package.metadata.operator] in Cargo.toml."
)]
pub(crate) struct Settings {
    /// Write nothing, and fail if any file is stale
    #[arg(long)]
    check: bool,

    /// Write the CRDs even if they have changed in a way that can hurt stored objects
    #[arg(long, conflicts_with = "check")]
    accept_unsafe: bool,

    /// Where `config/` and `charts/` go [default: the package's folder]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,

    #[command(flatten)]
    project: project::Choice,
}

/// The settings in `[package.metadata.operator]`. They are kept in `Cargo.toml`, so that `--check` needs no flags.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Metadata {
    image: Option<String>,
    namespace: Option<String>,
    flags: Vec<String>,
}

/// The text of each file, by its path.
#[derive(Default)]
struct Files {
    generated: BTreeMap<PathBuf, String>,
    /// The files that are created once, and then belong to the user and are never overwritten.
    seeds: BTreeMap<PathBuf, String>,
}

pub(crate) async fn run(Settings { check, accept_unsafe, output, project }: &Settings) -> Result<()> {
    let project = Project::find(project)?;
    let (package, root) = (&project.package, output.as_deref().unwrap_or(project.folder()));
    let Metadata { image, namespace, flags } = Option::deserialize(&package.metadata["operator"])
        .context("cannot use [package.metadata.operator] of Cargo.toml")?
        .unwrap_or_default();
    ensure!(
        !flags.iter().any(|flag| flag.split('=').next() == Some("--namespace")),
        "[package.metadata.operator] of Cargo.toml has --namespace among its flags. Set `namespace` there instead"
    );
    // An image tag cannot contain the `+` that a version can have.
    let image = image
        .unwrap_or_else(|| format!("{}:{}", package.name.to_lowercase(), package.version).replace('+', "_"));
    let (samples, operator) = (samples::read_if_any(&project.samples())?, project.build().await?);
    let manifests = async |namespace: Option<&str>| {
        let mut arguments = vec!["manifests", "--image", &image];
        arguments.extend(namespace.into_iter().flat_map(|namespace| ["--namespace", namespace]));
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        let plain = operator.objects(&[&arguments[..], &flags].concat()).await?;
        if !monitoring::has_secure_metrics(&plain) {
            return Ok(plain);
        }
        // kustomize and Helm each have their own switches for these two.
        arguments.extend(["--service-monitor", "--network-policy"]);
        operator.objects(&[arguments, flags].concat()).await
    };

    let mut files = Files::default();
    let objects = manifests(namespace.as_deref()).await?;
    kustomize::add(&mut files, &objects, &samples)?;
    let chart = chart::add(&mut files, manifests(Some(holes::NAMESPACE)).await?, package, &image)?;
    let changes = files.changes_under(root, &chart)?;
    if changes.is_empty() {
        print("config/ and the chart are current");
    } else if *check {
        bail!(
            "these files are stale. Run `cargo operator generate`:\n{}",
            changes.list(["missing", "differs", "left over"]).trim_end()
        );
    } else {
        if !accept_unsafe {
            check_crds(root, &objects)?;
        }
        changes.apply()?;
        print(&changes.list(["created", "changed", "removed"]));
    }
    Ok(())
}

/// Fails if one of the CRDs among `objects` cannot safely replace the one that was written before.
fn check_crds(root: &Path, objects: &[Value]) -> Result<()> {
    let mut lines = String::new();
    for entry in fs::read_dir(root.join("config/crd/bases")).into_iter().flatten() {
        let file = entry?.path();
        let notice = mark(file.strip_prefix(root)?);
        if !fs::read_to_string(&file).is_ok_and(|text| text.contains(notice.trim_end())) {
            continue;
        }
        let written = operator_testing::manifests::read(&file)
            .context("cannot compare with the last CRD. Restore its file, or pass --accept-unsafe")?;
        for old in &written {
            let name = text_at(old, "/metadata/name");
            let changes = match objects
                .iter()
                .find(|new| new["kind"] == old["kind"] && text_at(new, "/metadata/name") == name)
            {
                Some(new) => unsafe_changes(old, new).iter().map(ToString::to_string).collect(),
                None => {
                    vec!["it is removed, and a tool that prunes would delete it with all its objects".into()]
                }
            };
            lines.extend(changes.iter().map(|change: &String| format!("- {name}: {change}\n")));
        }
    }
    ensure!(
        lines.is_empty(),
        "nothing was changed, since these changes can hurt objects that are already stored:\n{lines}\
         The operator's `check` counts such objects in a cluster. If there are none, pass --accept-unsafe"
    );
    Ok(())
}

impl Files {
    fn changes_under(mut self, root: &Path, chart: &str) -> Result<Changes> {
        let mut changes = Changes::under(root);
        let found = ["config", chart]
            .into_iter()
            .flat_map(|folder| walkdir::WalkDir::new(root.join(folder)).sort_by_file_name());
        for entry in found.flatten().filter(|entry| !entry.file_type().is_dir()) {
            let path = entry.path().strip_prefix(root)?;
            // Ignore CRLF line endings, which git can add on checkout, and a byte order mark, which an editor can add.
            let old = fs::read_to_string(entry.path()).unwrap_or_default();
            let plain = old.trim_start_matches('\u{feff}').replace("\r\n", "\n");
            self.seeds.remove(path);
            match (self.generated.remove(path).map(|text| mark(path) + &text), plain.starts_with(&mark(path)))
            {
                (Some(_), false) => bail!(
                    "nothing was changed, since {} was not written by this command. Move it away, or pass --output",
                    entry.path().display()
                ),
                (new, true) if new.as_ref() != Some(&plain) => {
                    changes.replace(path, old, new);
                }
                _ => {}
            }
        }
        let generated = self.generated.into_iter().map(|(path, text)| (path.clone(), mark(&path) + &text));
        generated.chain(self.seeds).try_for_each(|(path, text)| changes.create(path, text))?;
        Ok(changes)
    }

    /// Appends a YAML document to the file at `path`, so that objects with the same path share one file.
    fn append(&mut self, path: impl Into<PathBuf>, document: &str) {
        let text = self.generated.entry(path.into()).or_default();
        *text += "---\n";
        *text += document;
    }
}

/// The notice at the start of a generated file. The notice includes the file's path, so that a copy which the user
/// makes under another name does not count as generated.
fn mark(path: &Path) -> String {
    let notice = format!("`cargo operator generate` writes {}, and will overwrite any edit.", path.display());
    match path.extension().is_some_and(|ending| ending == "json") {
        // JSON has no comments, so the notice opens the top-level object, and the file's text supplies the other
        // fields.
        true => format!("{{\n  \"__comment\": {},\n", Value::from(notice)),
        false => format!("# {}\n", notice.replace(char::is_control, " ")),
    }
}

fn deployment_in(objects: &[Value]) -> Result<&Value> {
    objects.iter().find(|object| object["kind"] == "Deployment").context("`manifests` printed no Deployment")
}

/// The name of the file for `object`, following kubebuilder's naming.
fn file_name(object: &Value) -> String {
    let [group, plural] = ["/spec/group", "/spec/names/plural"].map(|pointer| text_at(object, pointer));
    match text_at(object, "/kind") {
        "CustomResourceDefinition" => format!("{group}_{plural}.yaml"),
        "Deployment" => "manager.yaml".into(),
        kind => format!("{}.yaml", kind.trim_start_matches("Cluster").to_snake_case()),
    }
}

fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
