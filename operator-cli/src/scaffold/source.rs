//! Decides where a new project gets the framework from. The default is the source from which this program was
//! installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

use crate::shell_word;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LIBRARIES: [&str; 3] = ["operator-core", "operator-macros", "operator-testing"];

#[derive(clap::Args)]
#[command(next_help_heading = "The framework [default: from where this program was installed]")]
pub(crate) struct Choice {
    /// Take it from this git repository
    #[arg(long, value_name = "URL", conflicts_with = "path")]
    git: Option<String>,

    /// And at this revision
    #[arg(long, requires = "git")]
    rev: Option<String>,

    /// Take it from this checkout
    #[arg(long, value_name = "FOLDER")]
    path: Option<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Source {
    /// A registry. If `index` is `None`, it is cargo's default registry.
    Registry {
        index: Option<String>,
    },
    Git {
        url: String,
        revision: Option<String>,
    },
    /// The root folder of a local checkout of the repository.
    Checkout(PathBuf),
    /// A folder in which the archives of `cargo package` were unpacked.
    Unpacked(PathBuf),
}

impl Source {
    pub(crate) fn find(Choice { git, rev, path }: &Choice) -> Result<Self> {
        if let Some(url) = git {
            ensure!(
                url.contains("://"),
                "cargo cannot use {url:?} as a git URL. Start it with https://, ssh:// or file://"
            );
            return Ok(Self::Git { url: url.clone(), revision: rev.clone() });
        } else if let Some(path) = path {
            let folder =
                path.canonicalize().with_context(|| format!("cannot find --path {}", path.display()))?;
            let found = folder.ancestors().take(2).find_map(Self::in_folder);
            return found.with_context(|| {
                format!("{} has no operator-core. Pass the root of a checkout as --path", folder.display())
            });
        }
        let program = std::env::current_exe().and_then(|program| program.canonicalize()).ok();
        let receipt = program.and_then(|program| {
            std::fs::read_to_string(program.parent()?.parent()?.join(".crates.toml")).ok()
        });
        let built_in = || Self::beside(Path::new(env!("CARGO_MANIFEST_DIR")));
        Ok(receipt
            .as_deref()
            .and_then(Self::in_receipt)
            .or_else(built_in)
            .unwrap_or(Self::Registry { index: None }))
    }

    /// Reads this program's source from the `.crates.toml` that `cargo install` writes. An entry there looks like
    /// `"operator-cli 0.1.0 (git+URL#REVISION)"`.
    fn in_receipt(receipt: &str) -> Option<Self> {
        let receipt: toml::Table = receipt.parse().ok()?;
        let prefix = format!("{} {VERSION} (", env!("CARGO_PKG_NAME"));
        let id = receipt
            .get("v1")?
            .as_table()?
            .keys()
            .find_map(|id| id.strip_prefix(&prefix)?.strip_suffix(')'))?;
        match id.split_once('+')? {
            ("git", address) => {
                let (url, revision) = address.rsplit_once('#')?;
                Some(Self::Git { url: url.split('?').next()?.into(), revision: Some(revision.into()) })
            }
            ("path", url) => Self::beside(Path::new(
                &*percent_decode_str(url.strip_prefix("file://")?).decode_utf8().ok()?,
            )),
            (_, index) if index.contains("crates.io") => Some(Self::Registry { index: None }),
            ("registry", index) => Some(Self::Registry { index: Some(index.into()) }),
            _ => Some(Self::Registry { index: Some(id.into()) }),
        }
    }

    /// Looks for the framework's crates next to `package`, which is the folder of this program's own source.
    fn beside(package: &Path) -> Option<Self> {
        // Do not use a folder that cargo has downloaded, because cargo may delete it later.
        let is_download = package.join(".cargo-ok").exists();
        Self::in_folder(package.parent()?).filter(|_| !is_download)
    }

    fn in_folder(folder: &Path) -> Option<Self> {
        let has_all = |ending: &str| {
            LIBRARIES.iter().all(|name| folder.join(format!("{name}{ending}/Cargo.toml")).is_file())
        };
        let checkout = has_all("").then(|| Self::Checkout(folder.into()));
        checkout.or_else(|| has_all(&format!("-{VERSION}")).then(|| Self::Unpacked(folder.into())))
    }

    /// Returns the text that follows `package =` among the dependencies of a `Cargo.toml`.
    pub(crate) fn dependency(&self, package: &str) -> String {
        let fields = match self {
            Self::Registry { index: None } | Self::Unpacked(_) => return quoted(VERSION),
            Self::Registry { index: Some(index) } => {
                vec![("version", VERSION.into()), ("registry-index", index.clone())]
            }
            Self::Git { url, revision } => {
                [("git", url.clone())].into_iter().chain(revision.clone().map(|id| ("rev", id))).collect()
            }
            Self::Checkout(root) => vec![("path", root.join(package).display().to_string())],
        };
        format!(
            "{{ {} }}",
            Vec::from_iter(fields.iter().map(|(name, value)| format!("{name} = {}", quoted(value))))
                .join(", ")
        )
    }

    /// Returns the lines of the `[patch]` section. Only unpacked packages need one, because they depend on each other
    /// through the registry.
    pub(crate) fn patches(&self) -> Vec<String> {
        let Self::Unpacked(folder) = self else { return Vec::new() };
        let path = |name| quoted(&folder.join(format!("{name}-{VERSION}")).display().to_string());
        LIBRARIES.iter().map(|name| format!("{name} = {{ path = {} }}", path(name))).collect()
    }

    /// Returns the command that installs this program from the same source on another machine, or `None` if the source
    /// is local.
    pub(crate) fn install_command(&self) -> Option<String> {
        let arguments = match self {
            Self::Registry { index } => [("--version", VERSION)]
                .into_iter()
                .chain(index.as_deref().map(|index| ("--index", index)))
                .collect(),
            Self::Git { url, revision } if !url.starts_with("file:") => Vec::from_iter(
                [("--git", url.as_str())].into_iter().chain(revision.as_deref().map(|id| ("--rev", id))),
            ),
            Self::Git { .. } | Self::Checkout(_) | Self::Unpacked(_) => return None,
        };
        let arguments: String =
            arguments.iter().map(|(flag, value)| format!(" {flag} {}", shell_word(value))).collect();
        Some(format!("cargo install --locked{arguments} operator-cli"))
    }
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dependency(id: &str) -> Option<String> {
        let receipt = format!(
            "[v1]\n\"other 1.0.0 (path+file:///x)\" = [\"x\"]\n\"operator-cli {VERSION} ({id})\" = [\"cargo-operator\"]"
        );
        Source::in_receipt(&receipt).map(|source| source.dependency("operator-core").replace(VERSION, "V"))
    }

    #[test]
    fn the_receipt_of_cargo_install_names_the_source() {
        let cases = [
            (
                "git+https://example.com/a.git?branch=next#0a1b",
                r#"{ git = "https://example.com/a.git", rev = "0a1b" }"#,
            ),
            ("registry+https://example.com/crates.io-index", r#""V""#),
            (
                "registry+https://example.com/index",
                r#"{ version = "V", registry-index = "https://example.com/index" }"#,
            ),
            (
                "sparse+https://example.com/index/",
                r#"{ version = "V", registry-index = "sparse+https://example.com/index/" }"#,
            ),
        ];
        for (id, expected) in cases {
            assert_eq!(dependency(id).unwrap(), expected);
        }
    }

    #[test]
    fn a_path_counts_only_while_the_libraries_are_there() {
        let root = tempfile::tempdir().unwrap();
        let id = format!("path+file://{}/my%20code/operator-cli", root.path().display());
        assert_eq!(dependency(&id), None);
        for library in LIBRARIES.map(|name| root.path().join("my code").join(name)) {
            std::fs::create_dir_all(&library).unwrap();
            std::fs::write(library.join("Cargo.toml"), "").unwrap();
        }
        assert_eq!(
            dependency(&id).unwrap(),
            format!(r#"{{ path = "{}/my code/operator-core" }}"#, root.path().display())
        );
    }
}
