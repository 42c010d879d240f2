//! The objects in a `samples` folder.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use operator_testing::manifests;
use serde_json::Value;

pub(crate) struct Sample {
    pub(crate) file: PathBuf,
    pub(crate) line: u64,
    pub(crate) object: Value,
}

impl Sample {
    /// Whether the sample is a Namespace or a CRD, which must exist before other samples can be applied.
    pub(crate) fn holds_others(&self) -> bool {
        matches!(self.object["kind"].as_str(), Some("Namespace" | "CustomResourceDefinition"))
    }

    pub(crate) fn place(&self) -> String {
        format!("{}, line {}", self.file.display(), self.line)
    }
}

/// Like [`read`], but returns no samples if the folder does not exist.
pub(crate) fn read_if_any(folder: &Path) -> Result<Vec<Sample>> {
    if folder.exists() { read(folder) } else { Ok(Vec::new()) }
}

/// Reads the samples in the order of their file names, except that Namespaces and CRDs come first.
pub(crate) fn read(folder: &Path) -> Result<Vec<Sample>> {
    let entries =
        std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<_> =
        entries.with_context(|| format!("cannot read the folder {}", folder.display()))?;
    files.sort();
    let mut samples = Vec::new();
    for file in files.into_iter().filter(|file| manifests::is_manifest(file)) {
        let objects = manifests::read_with_lines(&file)?;
        samples.extend(objects.into_iter().map(|(line, object)| Sample { file: file.clone(), line, object }));
    }
    let mut seen = HashMap::new();
    for sample in &samples {
        if let Some(twin) = identity(&sample.object).and_then(|identity| seen.insert(identity, sample)) {
            bail!("{} and {} are the same object. Rename or remove one", twin.place(), sample.place());
        }
    }
    samples.sort_by_key(|sample| !sample.holds_others());
    Ok(samples)
}

/// The fields that identify an object. Returns `None` for an object with only a `generateName`, which is never a
/// duplicate.
pub(crate) fn identity(object: &Value) -> Option<[&Value; 4]> {
    Some([
        &object["apiVersion"],
        &object["kind"],
        &object["metadata"]["namespace"],
        object["metadata"].get("name")?,
    ])
}
