//! `add`: one more controller in a project, which its user may have edited.
//!
//! The [`survey`] reads the source, and [`edits`] puts lines into it. If any line has no place, nothing is written.

mod edits;
mod survey;

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;

use self::{edits::Edits, survey::Survey};
use crate::{
    changes::Changes,
    print,
    project::{self, Project},
    samples,
    scaffold::{Shape, Subject, built_in::BuiltIn, names, plural},
};

#[derive(clap::Subcommand)]
pub(crate) enum Addition {
    /// Add a controller for a new kind, a built-in one, another project's, or one that this project has
    Controller {
        #[command(flatten)]
        shape: Shape,

        /// The API group of a new kind [default: that of the project's other kinds]
        #[arg(long, value_parser = names::group)]
        group: Option<String>,

        /// The kind is a custom one whose CRD another project installs
        #[arg(long, requires = "group")]
        external: bool,

        #[command(flatten)]
        project: project::Choice,
    },
}

pub(crate) fn run(Addition::Controller { shape, group, external, project }: &Addition) -> Result<()> {
    let project = Project::find(project)?;
    let survey = Survey::of(&project)?;
    let subject = subject_of(shape, group.as_deref(), *external, &survey, &project)?;
    let is_new = matches!(subject, Subject::New { .. } | Subject::Existing { external: Some(_), .. });
    for name in [shape.controller()].into_iter().chain(shape.types().into_iter().filter(|_| is_new)) {
        if let Some(file) = survey.file_that_defines(&name) {
            let remedy =
                if name == shape.controller() { "Pass --controller-name" } else { "Choose another kind" };
            bail!("{} has a `{name}` already. {remedy}", file.display());
        }
    }

    let modules = [("controllers", shape.controller_module())]
        .into_iter()
        .chain(is_new.then(|| ("api", shape.api_module())));
    for (parent, module) in modules {
        if let Some(file) = survey.file_of([parent, &module]) {
            bail!(
                "there is a module {parent}::{module} already, in {}. Rename that, or choose another kind",
                file.display()
            );
        }
    }

    let files =
        shape.files(&subject, survey.has_operator_function.then_some(&survey.library), project.folder())?;
    let mut edits = Edits::new(&survey);
    let [api_lines, controller_lines] = shape.declarations();
    if is_new {
        edits.declare("api", &api_lines);
    }
    if matches!(subject, Subject::New { .. }) {
        edits.register("crd", "api", &shape.kind);
    }
    edits.declare("controllers", &controller_lines);
    edits.register("controller", "controllers", &shape.controller());
    let unplaced = [edits.unplaced(), missing_dependencies(&project, &files)].concat();
    ensure!(
        unplaced.is_empty(),
        "nothing was changed, since some lines have no clear place. Add them, and run this again:\n- {}",
        unplaced.join("\n- ")
    );

    let mut changes = Changes::under(project.folder());
    let has_test = files.iter().any(|(path, _)| path.starts_with("tests/"));
    files.into_iter().try_for_each(|(path, text)| changes.create(path, text))?;
    edits.add_to(&mut changes, project.folder())?;
    changes.apply()?;
    print(&changes.list(["created", "changed", "removed"]));
    match &subject {
        Subject::New { group } if survey.kinds.iter().all(|own| own.group != *group) => {
            print(&format!(
                "The CRD in {group} is now this operator's to install. For another project's, there is --external."
            ));
        }
        Subject::Existing { external: Some(_), .. } => print("For `dev`, put its CRD among the samples."),
        Subject::New { .. } | Subject::Existing { .. } => {}
    }
    if !has_test {
        print(&format!(
            "It has no test. One takes a `pub fn operator()` in src/lib.rs, and a sample of {} to start from.",
            shape.kind
        ));
    }
    if project.folder().join("config").exists() {
        print("Run `cargo operator generate`, since the roles have changed.");
    }
    Ok(())
}

/// A kind of the project's goes before a built-in one, unless `group` decides.
fn subject_of(
    shape: &Shape,
    group: Option<&str>,
    is_external: bool,
    survey: &Survey,
    project: &Project,
) -> Result<Subject> {
    let kind = &shape.kind;
    let metadata = json!({"name": "example"});
    let own =
        survey.kinds.iter().find(|own| own.name == *kind && group.is_none_or(|group| group == own.group));
    let existing = if let Some(own) = own {
        let samples = samples::read_if_any(&project.samples())?.into_iter().map(|sample| sample.object);
        let mut example = samples.into_iter().find(|object| object["kind"] == *kind.as_str());
        example.iter_mut().for_each(|object| object["metadata"] = metadata.clone());
        let import = own
            .path
            .clone()
            .with_context(|| format!("{kind} is declared in a binary. Move it into the library"))?;
        Subject::Existing {
            import,
            plural: own.plural.clone().unwrap_or_else(|| plural::of(kind)),
            example,
            external: None,
        }
    } else if let Some(built_in) =
        BuiltIn::named(kind).filter(|built_in| group.is_none_or(|group| built_in.is_in(group)))
    {
        ensure!(
            kind != "Event",
            "a controller of Events would be woken by its own. For a new kind of that name, pass a --group of yours"
        );
        let example = json!({"apiVersion": built_in.api_version, "kind": kind, "metadata": metadata});
        Subject::Existing {
            import: built_in.rust_path(),
            plural: built_in.plural.into(),
            example: Some(example),
            external: None,
        }
    } else {
        let groups = Vec::from_iter(BTreeSet::from_iter(survey.kinds.iter().map(|own| own.group.as_str())));
        let group = match (group, groups.as_slice()) {
            (Some(group), _) | (None, &[group]) => group,
            (None, []) => {
                bail!("{kind} is a new kind. Pass --group with a domain of yours, such as shop.example.com")
            }
            (None, _) => {
                bail!("{kind} is a new kind. Pass --group, perhaps with one of: {}", groups.join(", "))
            }
        };
        let plural = shape.plural.clone().unwrap_or_else(|| plural::of(kind));
        if is_external {
            ensure!(
                group.contains('.'),
                "there is no built-in {kind} in {group}, and the group of a custom kind has a dot. Check both"
            );
            let example = json!({"apiVersion": format!("{group}/{}", shape.version()), "kind": kind, "metadata": metadata, "spec": {}});
            return Ok(Subject::Existing {
                import: format!("crate::api::{kind}"),
                plural,
                example: Some(example),
                external: Some(group.into()),
            });
        }
        names::own_group(group).map_err(|reason| {
            anyhow!("a new kind cannot be in {group}: {reason}. For another project's kind, pass --external")
        })?;
        for own in survey.kinds.iter().filter(|own| own.group == group) {
            let is_like = |one: &str, other: &str| {
                one.eq_ignore_ascii_case(other) || one.strip_suffix("List") == Some(other)
            };
            ensure!(
                !is_like(kind, &own.name) && !is_like(&own.name, kind),
                "Kubernetes could not tell {kind} from {}, or from a list of those. Choose another kind",
                own.name
            );
            let is_taken = own.plural.clone().unwrap_or_else(|| plural::of(&own.name)) == plural;
            ensure!(
                !is_taken,
                "{} has the plural {plural} already. Choose another kind, or pass --plural",
                own.name
            );
        }
        return Ok(Subject::New { group: group.into() });
    };
    ensure!(
        shape.plural.is_none() && shape.api_version.is_none(),
        "--plural and --api-version are for a new kind, and there is a {kind} already. Remove them"
    );
    Ok(existing)
}

/// The crates that `files` name and the manifest does not.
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
