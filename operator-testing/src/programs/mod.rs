//! Finding the programs that tests need, and installing those that are missing.
//!
//! The places are tried in this order:
//!
//! 1. the folder that `KUBEBUILDER_ASSETS` names;
//! 2. the cache: `OPERATOR_TESTING_CACHE`, or else `operator-testing` in the user's cache folder;
//! 3. the `PATH`;
//! 4. an install from conda-forge into the cache, if there is a `micromamba`, `mamba` or `conda`;
//! 5. the official envtest archive, checked against its SHA-512. It has etcd, kube-apiserver and
//!    kubectl. `OPERATOR_TESTING_ENVTEST_INDEX` can name a mirror of its index.

mod conda;
mod envtest;
mod install;

use std::{
    env,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use self::install::Install;
use crate::error::{Context, Error, Result};

/// The Kubernetes release that is installed, unless a test asks for another.
const KUBERNETES: &str = "1.34";
const KUBERNETES_SERVER: &str = "kubernetes-server=1.34";

/// A program, and the conda-forge package that provides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program {
    name: &'static str,
    package: &'static str,
    is_pinned: bool,
}

impl Program {
    /// etcd.
    pub const ETCD: Self = Self::new("etcd", "etcd");
    /// kube-apiserver.
    pub const KUBE_APISERVER: Self = Self::new("kube-apiserver", KUBERNETES_SERVER);
    /// kube-controller-manager, which has the garbage collector.
    pub const KUBE_CONTROLLER_MANAGER: Self = Self::new("kube-controller-manager", KUBERNETES_SERVER);
    /// kubectl.
    pub const KUBECTL: Self = Self::new("kubectl", "kubernetes-client=1.34");

    /// Describes the program `name` from the conda-forge `package`. The package can have a version, as in `etcd=3.4`.
    /// If the program needs other packages too, list them in `package`, separated by spaces.
    pub const fn new(name: &'static str, package: &'static str) -> Self {
        Self { name, package, is_pinned: false }
    }

    /// Takes the program only from its conda-forge package, for a test that needs exactly that version.
    #[doc(hidden)]
    #[must_use]
    pub const fn pinned(self) -> Self {
        Self { is_pinned: true, ..self }
    }

    /// Returns the path of the program, and installs the program first if it is missing. Processes that call this at
    /// the same time share one installation.
    pub async fn find(self) -> Result<PathBuf> {
        self.find_in_release(None).await
    }

    /// Like [`find`](Self::find), for one of the Kubernetes servers. If a `release` such as `1.33` is given, the `PATH`
    /// and `KUBEBUILDER_ASSETS` are skipped.
    pub(crate) async fn find_in_release(self, release: Option<String>) -> Result<PathBuf> {
        tokio::task::spawn_blocking(move || Places::from_environment().find(self, release.as_deref()))
            .await
            .cannot("look for a program")?
    }

    fn is_in_envtest(self) -> bool {
        !self.is_pinned && matches!(self.name, "etcd" | "kube-apiserver" | "kubectl")
    }
}

/// Where programs are looked for.
struct Places {
    assets: Option<PathBuf>,
    cache: PathBuf,
    path: Vec<PathBuf>,
    /// The values of `MAMBA_EXE` and `CONDA_EXE`. conda is usually a shell function, and these variables name its
    /// program.
    conda_programs: Vec<PathBuf>,
    envtest_index: String,
}

impl Places {
    fn from_environment() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let path_in = |name| variable(name).and_then(|path| std::path::absolute(path).ok());
        let user_cache = path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let default_cache = user_cache.unwrap_or_else(|| PathBuf::from("target")).join("operator-testing");
        Self {
            assets: path_in("KUBEBUILDER_ASSETS"),
            cache: path_in("OPERATOR_TESTING_CACHE").unwrap_or(default_cache),
            path: env::split_paths(&variable("PATH").unwrap_or_default())
                .filter(|folder| folder.is_absolute())
                .collect(),
            conda_programs: ["MAMBA_EXE", "CONDA_EXE"].into_iter().filter_map(path_in).collect(),
            envtest_index: variable("OPERATOR_TESTING_ENVTEST_INDEX")
                .map_or_else(|| envtest::INDEX.to_owned(), |url| url.to_string_lossy().into_owned()),
        }
    }

    fn find(&self, program: Program, release: Option<&str>) -> Result<PathBuf> {
        let (name, is_pinned) = (program.name, program.is_pinned || release.is_some());
        if let Some(assets) = self.assets.as_ref().filter(|assets| !is_pinned && !assets.is_dir()) {
            return Err(Error(format!(
                "KUBEBUILDER_ASSETS names {}, which is no folder. Correct or unset it",
                assets.display()
            )));
        }
        let package = &release
            .map_or_else(|| program.package.to_owned(), |release| format!("kubernetes-server={release}"));
        let release = release.unwrap_or(KUBERNETES);
        let from_conda = Install::new(&self.cache, &format!("conda-{package}"));
        let from_envtest = Install::new(&self.cache, &format!("envtest-{release}"));
        let folders = (self.assets.clone().filter(|_| !is_pinned).into_iter())
            .chain(from_conda.programs())
            .chain(from_envtest.programs().filter(|_| !program.is_pinned))
            .chain(self.path.iter().filter(|_| !is_pinned).cloned());
        if let Some(found) = find_in(folders, name) {
            return Ok(found);
        }

        let in_install =
            |install: &Install| find_in(install.programs(), name).ok_or(Error(format!("it has no {name}")));
        let mut failures = Vec::new();
        match self.installer() {
            Some(installer) => {
                let installed =
                    from_conda.complete(package, |folder, _| conda::install(&installer, package, folder));
                match installed.and_then(|()| in_install(&from_conda)) {
                    Ok(found) => return Ok(found),
                    Err(error) => failures.push(format!("- conda-forge: {error}")),
                }
            }
            None => failures.push("- conda-forge: there is no micromamba, mamba or conda on the PATH".into()),
        }
        if program.is_in_envtest() {
            let download = |folder: &Path, progress: &_| {
                envtest::install(&self.envtest_index, release, folder, progress)
            };
            match from_envtest
                .complete("the envtest archive", download)
                .and_then(|()| in_install(&from_envtest))
            {
                Ok(found) => return Ok(found),
                Err(error) => failures.push(format!("- the envtest archive: {error}")),
            }
        }
        let by_hand = if is_pinned {
            String::new()
        } else {
            format!(
                " Or install {name} yourself, on the PATH or in the folder that KUBEBUILDER_ASSETS names."
            )
        };
        Err(Error(format!(
            "cannot find or install {name}.\n{}\nInstall micromamba, and {package} will be fetched from conda-forge.{by_hand}",
            failures.join("\n")
        )))
    }

    fn installer(&self) -> Option<PathBuf> {
        let on_path =
            ["micromamba", "mamba", "conda"].iter().find_map(|name| find_in(self.path.iter().cloned(), name));
        on_path.or_else(|| self.conda_programs.iter().find(|program| is_executable(program)).cloned())
    }
}

fn find_in(folders: impl IntoIterator<Item = PathBuf>, name: &str) -> Option<PathBuf> {
    folders.into_iter().map(|folder| folder.join(name)).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests;
