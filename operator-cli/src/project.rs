//! Finds the operator's Cargo package, builds its binary, and runs the binary's subcommands.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Once,
};

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{Message, MetadataCommand, Package, Target};
use serde_json::Value;

#[derive(clap::Args)]
pub(crate) struct Choice {
    /// The operator's package [default: the one in this folder]
    #[arg(long, short, value_name = "NAME")]
    package: Option<String>,

    /// The operator's binary, if the package has several
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,
}

pub(crate) struct Project {
    pub(crate) package: Package,
    binary: String,
    /// All the packages of the workspace.
    pub(crate) fellows: Vec<Package>,
    pub(crate) workspace: PathBuf,
}

impl Project {
    pub(crate) fn find(Choice { package, bin }: &Choice) -> Result<Self> {
        let workspace =
            MetadataCommand::new().no_deps().exec().context("run this in the operator's folder")?;
        let here = std::env::current_dir()?;
        let is_operator = |package: &&Package| {
            binaries(package).next().is_some()
                && package.dependencies.iter().any(|used| used.name == "operator-core")
        };
        let operators: Vec<_> = workspace.packages.iter().filter(is_operator).collect();
        let names = operators.iter().map(|package| package.name.as_str()).collect::<Vec<_>>().join(", ");
        let chosen = match (package, operators.as_slice()) {
            (Some(name), _) => workspace.packages.iter().find(|package| *package.name == *name),
            (None, [only]) => Some(*only),
            (None, _) => operators.iter().copied().find(|package| here.starts_with(folder_of(package))),
        };
        let package = match (chosen, package) {
            (Some(chosen), _) => chosen.clone(),
            _ if operators.is_empty() => bail!("no package here has a binary that uses operator-core"),
            (None, Some(name)) => bail!("there is no package {name:?}. Pass --package with one of: {names}"),
            (None, None) => bail!("there are several operators here. Pass --package with one of: {names}"),
        };

        let names: Vec<_> = binaries(&package).map(|target| target.name.as_str()).collect();
        let binary = match (bin.as_deref().or(package.default_run.as_deref()), names.as_slice()) {
            (_, []) => bail!("the package {} has no binary. Pass --package with an operator", package.name),
            (Some(name), _) if names.contains(&name) => name,
            (None, [only]) => only,
            (None, _) if names.contains(&package.name.as_str()) => &package.name,
            _ => bail!("pass --bin with one of the binaries of {}: {}", package.name, names.join(", ")),
        };
        let binary = binary.to_owned();
        Ok(Self { package, binary, fellows: workspace.packages, workspace: workspace.workspace_root.into() })
    }

    pub(crate) fn folder(&self) -> &Path {
        folder_of(&self.package)
    }

    pub(crate) fn samples(&self) -> PathBuf {
        self.folder().join("samples")
    }

    /// Builds the binary, and lets cargo print its progress and errors to the terminal.
    pub(crate) async fn build(&self) -> Result<Executable> {
        let mut cargo = tokio::process::Command::new(cargo());
        cargo.args(["build", "--message-format=json-render-diagnostics", "--bin", &self.binary]);
        cargo
            .arg("--manifest-path")
            .arg(&self.package.manifest_path)
            .args(["--package", &self.package.id.repr]);
        operator_testing::hide_own_package(cargo.as_std_mut());
        let build = cargo.stdout(Stdio::piped()).kill_on_drop(true).spawn().context("cannot run cargo")?;
        let output = build.wait_with_output().await?;
        ensure!(output.status.success(), "{} does not build. Mend the errors above", self.binary);
        let executable = Message::parse_stream(output.stdout.as_slice()).find_map(|message| match message {
            Ok(Message::CompilerArtifact(artifact)) if artifact.target.name == self.binary => {
                artifact.executable
            }
            _ => None,
        });
        let path = executable.with_context(|| format!("cargo did not say where it put {}", self.binary))?;
        Ok(Executable(path.into()))
    }
}

/// An operator that has been built.
pub(crate) struct Executable(pub(crate) PathBuf);

impl Executable {
    /// Returns the output of `describe --format=json`, which lists the operator's controllers and what each does.
    pub(crate) async fn outline(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.output(&["describe", "--format=json"]).await?)?)
    }

    /// The objects that a subcommand prints.
    pub(crate) async fn objects(&self, arguments: &[&str]) -> Result<Vec<Value>> {
        let origin = format!("the output of `{}`", arguments.join(" "));
        Ok(operator_testing::manifests::parse(&self.output(arguments).await?, &origin)?)
    }

    /// Runs a subcommand and returns its output. Environment variables that would change the generated roles are
    /// removed.
    pub(crate) async fn output(&self, arguments: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::new(&self.0);
        command.args(arguments).env_remove("POD_NAMESPACE").env_remove("WATCH_NAMESPACE");
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LEADER_ELECT"))
        {
            command.env_remove(name);
        }
        let (name, output) =
            (self.0.file_name().unwrap_or_default().display(), command.kill_on_drop(true).output().await);
        let output = output.with_context(|| format!("cannot run {}", self.0.display()))?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{name} {}` fails:\n{}", arguments.join(" "), said.trim());
        // Print warnings only once. The binary may be run several times, and would give the same warnings each time.
        static WARNED: Once = Once::new();
        if !said.trim().is_empty() {
            WARNED.call_once(|| eprint!("{said}"));
        }
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn cargo() -> OsString {
    std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into())
}

pub(crate) fn folder_of(package: &Package) -> &Path {
    package.manifest_path.parent().unwrap_or(&package.manifest_path).as_std_path()
}

fn binaries(package: &Package) -> impl Iterator<Item = &Target> {
    package.targets.iter().filter(|target| target.is_bin())
}
