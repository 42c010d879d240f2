//! Detects changes to files by polling their modification times and sizes, which works on any file system.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use crate::project::{Project, folder_of};

const GLANCE: Duration = Duration::from_millis(250);

type Stamps = BTreeMap<PathBuf, (Option<SystemTime>, u64)>;

/// A set of files and folders, with each file's modification time and size at the last check.
pub(super) struct Watched {
    roots: BTreeSet<PathBuf>,
    stamps: Stamps,
}

impl Watched {
    /// Watches the source of the project, and of its path dependencies.
    pub(super) fn source_of(project: &Project) -> Self {
        let (mut packages, mut pending) = (BTreeSet::new(), vec![project.folder().to_owned()]);
        let mut roots = BTreeSet::from([project.workspace.join("Cargo.toml")]);
        roots.insert(project.folder().join(operator_testing::external_crds::FOLDER));
        while let Some(folder) = pending.pop() {
            roots.extend(["Cargo.toml", "build.rs", "src"].map(|name| folder.join(name)));
            let package = project.fellows.iter().find(|package| folder_of(package) == folder);
            let Some(package) = package.filter(|_| packages.insert(folder.clone())) else { continue };
            let targets = package.targets.iter().filter(|target| target.is_lib() || target.is_bin());
            roots.extend(targets.map(|target| target.src_path.clone().into()));
            let used = package
                .dependencies
                .iter()
                .filter(|used| used.kind != cargo_metadata::DependencyKind::Development);
            pending.extend(used.filter_map(|used| used.path.clone().map(Into::into)));
        }
        Self::new(roots)
    }

    pub(super) fn folder(folder: &Path) -> Self {
        Self::new([folder.to_owned()].into())
    }

    fn new(roots: BTreeSet<PathBuf>) -> Self {
        Self { stamps: stamps(&roots), roots }
    }

    /// Also watches the files of `more`. Files that were already watched keep their old stamps, so that no change is
    /// lost.
    pub(super) fn include(&mut self, more: Self) {
        let is_new = |(path, _): &(PathBuf, _)| !self.roots.iter().any(|root| path.starts_with(root));
        self.stamps.extend(Vec::from_iter(more.stamps.into_iter().filter(is_new)));
        self.roots.extend(more.roots);
    }

    /// Waits until the files have changed, and have then stayed the same for one polling interval. This is cancel-safe.
    pub(super) async fn changed(&mut self) {
        let mut last = self.stamps.clone();
        loop {
            tokio::time::sleep(GLANCE).await;
            let now = stamps(&self.roots);
            if now != self.stamps && now == last {
                return self.stamps = now;
            }
            last = now;
        }
    }
}

fn stamps(roots: &BTreeSet<PathBuf>) -> Stamps {
    let is_editors = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() > 0 && (name.starts_with(['.', '#']) || name.ends_with('~'))
    };
    let entries = roots.iter().flat_map(|root| {
        walkdir::WalkDir::new(root).follow_links(true).into_iter().filter_entry(|entry| !is_editors(entry))
    });
    let stamp = |entry: walkdir::DirEntry| {
        let metadata = entry.metadata().ok().filter(|metadata| metadata.is_file())?;
        Some((entry.into_path(), (metadata.modified().ok(), metadata.len())))
    };
    entries.flatten().filter_map(stamp).collect()
}
