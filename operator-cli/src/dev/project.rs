//! The operator's package, as cargo knows it.

use std::{path::PathBuf, process::Stdio};

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{Message, MetadataCommand, Package, Target};

pub(super) struct Project {
    package: String,
    binary: String,
    pub(super) samples: PathBuf,
}

impl Project {
    pub(super) fn find(package: Option<&str>, binary: Option<&str>) -> Result<Self> {
        let workspace =
            MetadataCommand::new().no_deps().exec().context("run this in the operator's folder")?;
        let here = std::env::current_dir()?;
        let is_operator = |package: &&Package| {
            binaries(package).next().is_some()
                && package.dependencies.iter().any(|used| used.name == "operator-core")
        };
        let operators: Vec<_> = workspace.packages.iter().filter(is_operator).collect();
        let names = operators.iter().map(|package| package.name.as_str()).collect::<Vec<_>>().join(", ");
        let folder_of = |package: &Package| package.manifest_path.as_std_path().with_file_name("");
        let chosen = match (package, operators.as_slice()) {
            (Some(name), _) => workspace.packages.iter().find(|package| *package.name == *name),
            (None, [only]) => Some(*only),
            (None, _) => operators.iter().copied().find(|package| here.starts_with(folder_of(package))),
        };
        let package = match (chosen, package) {
            (Some(chosen), _) => chosen,
            _ if operators.is_empty() => bail!("no package here has a binary that uses operator-core"),
            (None, Some(name)) => bail!("there is no package {name:?}. Pass --package with one of: {names}"),
            (None, None) => bail!("there are several operators here. Pass --package with one of: {names}"),
        };

        let names: Vec<_> = binaries(package).map(|target| target.name.as_str()).collect();
        let binary = match (binary.or(package.default_run.as_deref()), names.as_slice()) {
            (_, []) => bail!("the package {} has no binary. Pass --package with an operator", package.name),
            (Some(name), _) if names.contains(&name) => name,
            (None, [only]) => only,
            _ => bail!("pass --bin with one of the binaries of {}: {}", package.name, names.join(", ")),
        };
        let samples = folder_of(package).join("samples");
        Ok(Self { package: package.id.to_string(), binary: binary.to_owned(), samples })
    }

    /// Builds the binary, with cargo's own progress and errors on show, and returns its path.
    pub(super) async fn build(&self) -> Result<PathBuf> {
        let mut cargo =
            tokio::process::Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo.args(["build", "--message-format=json-render-diagnostics"]);
        cargo.args(["--package", &self.package, "--bin", &self.binary]);
        // `cargo run` describes this program in variables that build scripts watch, so that every
        // other build would start from scratch.
        for (name, _) in std::env::vars_os() {
            if name
                .to_str()
                .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
            {
                cargo.env_remove(name);
            }
        }
        let build = cargo.stdout(Stdio::piped()).kill_on_drop(true).spawn().context("cannot run cargo")?;
        let output = build.wait_with_output().await?;
        ensure!(output.status.success(), "{} does not build. Mend the errors above", self.binary);
        let executable = Message::parse_stream(output.stdout.as_slice()).find_map(|message| match message {
            Ok(Message::CompilerArtifact(artifact)) if artifact.target.name == self.binary => {
                artifact.executable
            }
            _ => None,
        });
        executable.map(Into::into).with_context(|| format!("cargo did not say where it put {}", self.binary))
    }
}

fn binaries(package: &Package) -> impl Iterator<Item = &Target> {
    package.targets.iter().filter(|target| target.is_bin())
}
