//! The command `new`, which creates a project with one controller.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;

use crate::{
    changes::Changes,
    external::source::CrdSource,
    print,
    scaffold::{
        Shape, Subject,
        built_in::BuiltIn,
        names, rustfmt,
        source::{self, Source},
    },
    shell_word,
    template::{render, template},
};

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The folder to make. Its name becomes that of the package and of the operator
    #[arg(value_name = "NAME")]
    folder: PathBuf,

    /// The API group of the kind, which is a domain of yours such as shop.example.com. Leave it out for a built-in kind
    #[arg(long, value_parser = names::group)]
    group: Option<String>,

    #[command(flatten)]
    shape: Shape,

    /// The kind is a custom one whose CRD another project installs. --crd and --from-cluster imply this
    #[arg(long, requires = "source")]
    external: bool,

    #[command(flatten)]
    crd: CrdSource,

    #[command(flatten)]
    source: source::Choice,
}

const FILES: [(&str, &str); 10] = [
    ("Cargo.toml", template!("project/Cargo.toml")),
    ("README.md", template!("project/README.md")),
    ("Dockerfile", template!("project/Dockerfile")),
    (".dockerignore", template!("project/dockerignore")),
    (".gitignore", template!("project/gitignore")),
    (".github/workflows/ci.yml", template!("project/ci.yml")),
    ("src/main.rs", template!("project/main.rs")),
    ("src/lib.rs", template!("project/lib.rs")),
    ("src/api/mod.rs", template!("project/api.rs")),
    ("src/controllers/mod.rs", template!("project/controllers.rs")),
];

pub(crate) fn run(
    Settings { folder: typed, group, mut shape, crd, source, external: _ }: Settings,
) -> Result<()> {
    let folder =
        if typed.file_name().is_some() { std::path::absolute(&typed)? } else { typed.canonicalize()? };
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    names::operator(&name).map_err(|reason| anyhow!(reason))?;
    check_empty(&folder)?;
    let crd = crd.settle(&mut shape, group.as_deref())?;
    let (example, group) = (crd.as_ref().and_then(|crd| crd.sample()), group.filter(|_| crd.is_none()));
    let (kind, built_in) = (&shape.kind, BuiltIn::named(&shape.kind));
    let subject = match (&group, built_in.map(Subject::built_in)) {
        _ if let Some(crd) = &crd => crd.subject(example.clone()),
        (Some(group), _) => Subject::New {
            group: names::own_group(group)
                .map_err(|reason| anyhow!("a new kind cannot be in {group}: {reason}"))?,
        },
        (None, Some(existing)) => shape.check_existing(&existing).map(|()| existing)?,
        (None, None) => {
            bail!("{kind} is a new kind. Pass --group with a domain of yours, such as shop.example.com")
        }
    };
    let (source, library) = (Source::find(&source)?, name.replace('-', "_"));
    let (is_nested, install) = (is_in_workspace(&folder), source.install_command());

    let [api_lines, controller_lines] = shape.declarations();
    let api_lines = crd.as_ref().map(|crd| crd.declaration()).or(group.as_ref().map(|_| api_lines));
    let values = json!({
        "name": name, "library": library, "kind": kind, "is_new": group.is_some(), "controller": shape.controller(),
        "api_module": shape.api_module(), "controller_module": shape.controller_module(),
        "api_lines": api_lines, "controller_lines": controller_lines,
        "core": with_secure_metrics(&source.dependency("operator-core")), "testing": source.dependency("operator-testing"),
        "patches": source.patches(), "install": install.as_ref().map(|command| json!(command).to_string()),
        "rust": env!("CARGO_PKG_RUST_VERSION"), "is_nested": is_nested,
    });
    let mut changes = Changes::under(&folder);
    for (path, template) in FILES {
        let text = render(template, &values)?;
        changes.create(path, if path.ends_with(".rs") { rustfmt::format(text, &folder) } else { text })?;
    }
    for (path, text) in shape.files(&subject, Some(&library), &folder)? {
        changes.create(path, text)?;
    }
    if let Some(crd) = &crd {
        let sample = example.map(|example| crd.sample_file(&example)).transpose()?;
        crd.files(&folder)?
            .into_iter()
            .chain(sample)
            .try_for_each(|(path, text)| changes.create(path, text))?;
    }
    changes.apply()?;

    let mut said = changes.list(["created"; 3]);
    if group.is_some() && built_in.is_some() {
        said += &format!("\nThis {kind} is a new kind. For Kubernetes' own, leave --group out.\n");
    }
    if is_nested {
        said += "\nIt is a workspace of its own. To make it a member of the one around it, see the end of its Cargo.toml.\n";
    }
    if install.is_none() {
        said += "\nIt takes the framework from this machine, which its Dockerfile and its CI workflow cannot reach.\n\
            Before you use those, point its Cargo.toml at a git URL or a release.\n";
    }
    print(&format!(
        "{said}\nNext:\n\n    cd {}\n    cargo test\n    cargo operator dev\n    cargo operator generate",
        shell_word(&typed.to_string_lossy())
    ));
    Ok(())
}

/// Adds the feature to a dependency, which is either a version or an inline table.
fn with_secure_metrics(dependency: &str) -> String {
    let fields =
        dependency.strip_suffix(" }").map_or_else(|| format!("{{ version = {dependency}"), str::to_owned);
    format!("{fields}, features = [\"secure-metrics\"] }}")
}

/// Fails if `folder` exists and is not empty. A fresh clone of an empty repository counts as empty.
fn check_empty(folder: &Path) -> Result<()> {
    let entries = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot use {} as a folder", folder.display()))?,
    };
    let mut names = entries.flatten().map(|entry| entry.file_name());
    match names.find(|name| name != ".git" && name != ".DS_Store") {
        Some(name) => bail!(
            "{} is not empty: it has {}. Choose another name, or use `cargo operator add` in a project",
            folder.display(),
            name.display()
        ),
        None => Ok(()),
    }
}

/// Whether `folder` is inside a Cargo workspace. cargo refuses to build a package that is inside a workspace without
/// being a member.
fn is_in_workspace(folder: &Path) -> bool {
    let declares_one = |folder: &Path| {
        let manifest = std::fs::read_to_string(folder.join("Cargo.toml")).unwrap_or_default();
        manifest.parse::<toml::Table>().is_ok_and(|manifest| manifest.contains_key("workspace"))
    };
    folder.ancestors().any(declares_one)
}
