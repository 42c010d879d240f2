//! The command `add controller`.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::json;

use super::{edits::Edits, existing_kind, sample_of, survey::Survey, types, write};
use crate::{
    changes::Changes,
    external::source::CrdSource,
    print,
    project::{self, Project},
    scaffold::{Shape, Subject, names, plural},
};

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[command(flatten)]
    shape: Shape,

    /// The API group of a new kind [default: that of the project's other kinds]
    #[arg(long, value_parser = names::group)]
    group: Option<String>,

    /// The kind is a custom one whose CRD another project installs. --crd and --from-cluster imply this
    #[arg(long)]
    external: bool,

    #[command(flatten)]
    source: CrdSource,

    #[command(flatten)]
    project: project::Choice,
}

pub(super) fn run(Settings { mut shape, group, external, source, project }: Settings) -> Result<()> {
    let project = Project::find(&project)?;
    let (crd, shape) = (source.settle(&mut shape, group.as_deref())?, &shape);
    ensure!(
        !external || crd.is_some() || group.is_some(),
        "--external needs the kind's CRD. Pass --crd FILE or --from-cluster, or --group for empty types"
    );
    let survey = Survey::of(&project)?;
    let (mut edits, mut files) = (Edits::new(&survey), Vec::new());
    let subject = match &crd {
        Some(crd) => {
            files = types::declare(crd, &survey, &project, &mut edits)?;
            let sample = sample_of(&crd.kind, &project)?;
            let made_up = sample.is_none().then(|| crd.sample()).flatten();
            files.extend(made_up.as_ref().map(|example| crd.sample_file(example)).transpose()?);
            crd.subject(sample.or(made_up))
        }
        None => subject_of(shape, group.as_deref(), external, &survey, &project)?,
    };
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

    let library = survey.has_operator_function.then_some(survey.library.as_str());
    files.extend(shape.files(&subject, library, project.folder())?);
    let [api_lines, controller_lines] = shape.declarations();
    if is_new {
        edits.declare("api", &api_lines);
    }
    if matches!(subject, Subject::New { .. }) {
        edits.register("crd", "api", &shape.kind);
    }
    edits.declare("controllers", &controller_lines);
    edits.register("controller", "controllers", &shape.controller());
    let has_test = files.iter().any(|(path, _)| path.starts_with("tests/"));
    write(&project, files, edits, Changes::under(project.folder()))?;
    match &subject {
        Subject::New { group } if survey.kinds.iter().all(|own| own.group != *group) => {
            print(&format!(
                "The CRD in {group} is now this operator's to install. For another project's, there is --external."
            ));
        }
        Subject::Existing { external: Some(_), .. } => {
            print("Its types are empty. With --crd FILE, they would have been made from its CRD.");
        }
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

fn subject_of(
    shape: &Shape,
    group: Option<&str>,
    is_external: bool,
    survey: &Survey,
    project: &Project,
) -> Result<Subject> {
    let kind = &shape.kind;
    let metadata = json!({"name": "example"});
    if let Some(existing) = existing_kind(kind, group, survey, project)? {
        return shape.check_existing(&existing).map(|()| existing);
    }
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
    Ok(Subject::New { group: group.into() })
}
