//! The command `add webhook`.

use anyhow::{Context, Result, bail};
use heck::ToKebabCase;
use serde_json::json;
use toml_edit::{Array, DocumentMut, InlineTable, value};

use super::{edits::Edits, existing_kind, sample_of, survey::Survey, write};
use crate::{
    changes::Changes,
    print,
    project::{self, Project},
    scaffold::{self, Subject, names},
    template::template,
};

/// The built-in kinds for which an object with only a name is valid.
const PLAIN_KINDS: [&str; 4] = ["ConfigMap", "Namespace", "Secret", "ServiceAccount"];

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The kind whose writes it sees, such as Backup or Pod
    #[arg(long, value_parser = names::kind)]
    kind: String,

    /// Its API group, if two kinds have that name
    #[arg(long, value_parser = names::group)]
    group: Option<String>,

    /// Only the `#[validate]` hook [default: both]
    #[arg(long)]
    validate: bool,

    /// Only the `#[mutate]` hook
    #[arg(long)]
    mutate: bool,

    /// The name of the struct that has the hooks [default: the kind's, with Webhook after it]
    #[arg(long, value_name = "NAME", value_parser = names::kind)]
    controller_name: Option<String>,

    #[command(flatten)]
    project: project::Choice,
}

pub(super) fn run(
    Settings { kind, group, validate, mutate, controller_name, project }: &Settings,
) -> Result<()> {
    let project = Project::find(project)?;
    let survey = Survey::of(&project)?;
    let Some(Subject::Existing { import, example, .. }) =
        existing_kind(kind, group.as_deref(), &survey, &project)?
    else {
        bail!(
            "{kind} is neither built in nor in this project. Check --kind and --group, or declare it first with `cargo operator add controller`"
        );
    };
    let controller = controller_name.clone().unwrap_or_else(|| format!("{kind}Webhook"));
    let module = names::module(&controller);
    if let Some(file) = survey.file_that_defines(&controller).or(survey.file_of(["controllers", &module])) {
        bail!(
            "{} has a `{controller}` or its module already. Add hooks there, or pass --controller-name",
            file.display()
        );
    }

    // A webhook's test needs a real API server, which accepts only a valid object. So use a sample of the project, or a
    // name-only object of a kind that needs nothing more.
    let example = sample_of(kind, &project)?.or(example.filter(|_| PLAIN_KINDS.contains(&kind.as_str())));
    let example = example.filter(|_| survey.has_operator_function);
    let mut values = json!({
        "kind": kind, "controller": controller, "controller_name": controller.to_kebab_case(), "library": survey.library,
        "validate": *validate || !mutate, "mutate": *mutate || !validate,
    });
    scaffold::name_existing_kind(&mut values, kind, &import, example.as_ref());
    let test = example.as_ref().map(|_| (format!("tests/{module}.rs"), template!("webhook/test.rs")));
    let templates = [(format!("src/controllers/{module}.rs"), template!("webhook/controller.rs"))]
        .into_iter()
        .chain(test);
    let files = scaffold::render_all(templates, &values, kind, project.folder())?;

    let mut edits = Edits::new(&survey);
    edits.declare("controllers", &scaffold::declaration(&module, &controller));
    edits.register("controller", "controllers", &controller);
    let mut changes = Changes::under(project.folder());
    let manifest =
        std::fs::read_to_string(&project.package.manifest_path).context("cannot read Cargo.toml")?;
    if !project
        .package
        .dependencies
        .iter()
        .any(|used| is_core(used) && used.features.iter().any(|feature| feature == "webhooks"))
    {
        let edited = with_feature(&manifest).context("nothing was changed. Give operator-core the feature `webhooks` in Cargo.toml, and run this again")?;
        changes.replace("Cargo.toml", manifest, Some(edited));
    }
    write(&project, files, edits, changes)?;

    if example.is_none() {
        print(&format!(
            "It has no test. One takes a `pub fn operator()` in src/lib.rs, and a sample of {kind} to start from."
        ));
    }
    if project.folder().join("config").exists() {
        print("Run `cargo operator generate`, since the manifests have changed.");
    }
    Ok(())
}

fn is_core(used: &cargo_metadata::Dependency) -> bool {
    used.name == "operator-core" && used.kind == cargo_metadata::DependencyKind::Normal
}

/// Returns `manifest` with the feature `webhooks` added to operator-core. The rest of the text keeps its formatting.
fn with_feature(manifest: &str) -> Option<String> {
    let mut document: DocumentMut = manifest.parse().ok()?;
    let dependencies = document.get_mut("dependencies")?.as_table_like_mut()?;
    let core = dependencies.get_mut("operator-core")?;
    if let Some(version) = core.as_value().filter(|version| version.is_str()) {
        let mut table = toml_edit::Value::from(InlineTable::from_iter([("version", version.as_str()?)]));
        *table.decor_mut() = version.decor().clone();
        *core = value(table);
    }
    core.as_table_like_mut()?
        .entry("features")
        .or_insert(value(Array::new()))
        .as_array_mut()?
        .push("webhooks");
    core.as_inline_table_mut().filter(|table| !table.is_dotted()).into_iter().for_each(InlineTable::fmt);
    // Restore the byte order mark and the carriage returns, which the parser drops.
    let (mark, text) =
        (manifest.matches('\u{feff}').next().filter(|mark| manifest.starts_with(mark)), document.to_string());
    let text =
        if manifest.contains("\r\n") { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text };
    Some(format!("{}{}", mark.unwrap_or_default(), text.trim_start_matches('\u{feff}')))
}

#[cfg(test)]
mod tests {
    use super::with_feature;

    #[test]
    fn the_feature_goes_into_each_way_of_writing_a_dependency() {
        for (before, after) in [
            (
                "[dependencies]\noperator-core = \"0.1\" # ours\n",
                "[dependencies]\noperator-core = { version = \"0.1\", features = [\"webhooks\"] } # ours\n",
            ),
            (
                "[dependencies]\noperator-core.workspace = true\n",
                "[dependencies]\noperator-core.workspace = true\noperator-core.features = [\"webhooks\"]\n",
            ),
            (
                "\u{feff}[dependencies.operator-core]\r\nfeatures = [\"a\"]\r\n",
                "\u{feff}[dependencies.operator-core]\r\nfeatures = [\"a\", \"webhooks\"]\r\n",
            ),
        ] {
            assert_eq!(with_feature(before).as_deref(), Some(after));
        }
        assert_eq!(with_feature("[dependencies]\ncore = { package = \"operator-core\" }\n"), None);
    }
}
