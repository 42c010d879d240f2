//! Installing a package from conda-forge.

use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
};

use crate::error::{Context, Error, Result};

pub(super) fn install(installer: &Path, package: &str, folder: &Path) -> Result<()> {
    // Run one install at a time. Installs into different folders share conda's package cache, whose own locks time out.
    let turn = File::create(folder.with_file_name("conda.lock")).cannot("create conda.lock")?;
    turn.lock().cannot("lock conda.lock")?;
    let mut command = Command::new(installer);
    command.args([
        "create",
        "--yes",
        "--quiet",
        "--override-channels",
        "--channel",
        "conda-forge",
        "--prefix",
    ]);
    command.arg(folder).args(package.split_whitespace()).stdin(Stdio::null());
    let output = command.output().cannot(format_args!("run {}", installer.display()))?;
    if output.status.success() {
        return Ok(());
    }
    let said =
        String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    Err(Error(format!(
        "{} could not install {package} ({}): {}",
        installer.display(),
        output.status,
        said.trim()
    )))
}
