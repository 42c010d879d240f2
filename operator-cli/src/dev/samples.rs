//! The objects in a `samples` folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use operator_testing::manifests;
use serde_json::Value;

pub(super) struct Sample {
    pub(super) file: PathBuf,
    pub(super) object: Value,
}

/// In the order of the files' names, except that what others live in comes first.
pub(super) fn read(folder: &Path) -> Result<Vec<Sample>> {
    let entries =
        std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<_> =
        entries.with_context(|| format!("cannot read the folder {}", folder.display()))?;
    files.sort();
    let mut samples = Vec::new();
    for file in files.into_iter().filter(|file| is_manifest(file)) {
        let objects = manifests::read(&file)?;
        samples.extend(objects.into_iter().map(|object| Sample { file: file.clone(), object }));
    }
    samples.sort_by_key(|sample| {
        !matches!(sample.object["kind"].as_str(), Some("Namespace" | "CustomResourceDefinition"))
    });
    Ok(samples)
}

/// Editors keep hidden files beside the real ones, and kustomize its list of them.
fn is_manifest(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.rsplit_once('.').is_some_and(|(stem, ending)| {
        matches!(ending, "yaml" | "yml" | "json") && !stem.starts_with('.') && stem != "kustomization"
    })
}
