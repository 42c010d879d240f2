//! The CRDs of other projects, which a package keeps in its folder `external-crds` for tests and for `dev`.

use std::{path::Path, sync::LazyLock};

use serde_json::Value;

use crate::{
    error::{Context, Error, Result},
    manifests, naming,
};

/// The name of the folder in the package.
pub const FOLDER: &str = "external-crds";

/// Reads the CRDs of the package in `package`, in the order of their files' names.
pub fn read(package: &Path) -> Result<Vec<Value>> {
    let folder = package.join(FOLDER);
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let entries =
        std::fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<_> = entries.cannot(format_args!("read {}", folder.display()))?;
    files.retain(|file| manifests::is_manifest(file));
    files.sort();
    let objects: Vec<_> = files.iter().map(manifests::read).collect::<Result<_>>()?;
    Ok(objects.into_iter().flatten().filter(naming::is_crd).collect())
}

/// The CRDs of the package whose tests are running.
pub(crate) fn of_this_package() -> Result<&'static [Value]> {
    static CRDS: LazyLock<Result<Vec<Value>, String>> = LazyLock::new(|| {
        let package = std::env::var_os("CARGO_MANIFEST_DIR");
        package.map_or(Ok(Vec::new()), |package| read(package.as_ref()).map_err(|error| error.0))
    });
    CRDS.as_deref().map_err(|error| Error(error.clone()))
}

/// Adds the package's external CRDs to `crds`, apart from those of which `crds` has a namesake.
pub(crate) fn add_to(crds: &mut Vec<Value>) -> Result {
    for crd in of_this_package()? {
        if crds.iter().all(|given| given["metadata"]["name"] != crd["metadata"]["name"]) {
            crds.push(crd.clone());
        }
    }
    Ok(())
}
