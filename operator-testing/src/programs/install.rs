//! One installation in the cache folder. An installation is used only once it is complete, and a file lock lets only
//! one process at a time install it.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::error::{Context, Result};

const COMPLETE: &str = ".complete";

pub(super) struct Install {
    folder: PathBuf,
    lock: PathBuf,
}

impl Install {
    pub(super) fn new(cache: &Path, name: &str) -> Self {
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '.', "-");
        Self { folder: cache.join(&name), lock: cache.join(format!("{name}.lock")) }
    }

    /// Returns the folder that holds the programs, if the installation is complete.
    pub(super) fn programs(&self) -> Option<PathBuf> {
        self.folder.join(COMPLETE).exists().then(|| self.folder.join("bin"))
    }

    /// Calls `fill` to create the folder, unless another process completes the installation first. The folder is filled
    /// in place instead of being renamed afterwards, because conda writes the folder's path into the installed files.
    pub(super) fn complete(
        &self,
        what: &str,
        fill: impl FnOnce(&Path, &ProgressBar) -> Result<()>,
    ) -> Result<()> {
        let folder = self.folder.display();
        let cache = self.lock.parent().unwrap_or(&self.lock);
        let lock = fs::create_dir_all(cache).and_then(|()| File::create(&self.lock));
        let lock = lock.cannot(format_args!(
            "write to {} (set OPERATOR_TESTING_CACHE to use another folder)",
            cache.display()
        ))?;
        if lock.try_lock().is_err() {
            say(&format!("waiting for another process to install {what}"));
            lock.lock().cannot(format_args!("lock {}", self.lock.display()))?;
        }
        if self.programs().is_some() {
            return Ok(());
        }
        if self.folder.exists() {
            fs::remove_dir_all(&self.folder)
                .cannot(format_args!("remove the unfinished install in {folder}"))?;
        }
        say(&format!("installing {what} into {folder}"));
        let began = Instant::now();
        let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_spinner());
        let progress = ProgressBar::new_spinner().with_style(style);
        progress.enable_steady_tick(Duration::from_millis(200));
        let filled = fill(&self.folder, &progress);
        progress.finish_and_clear();
        filled.inspect_err(|_| drop(fs::remove_dir_all(&self.folder)))?;
        fs::write(self.folder.join(COMPLETE), "").cannot(format_args!("write to {folder}"))?;
        say(&format!("installed {what} in {} s", began.elapsed().as_secs()));
        Ok(())
    }
}

/// Writes directly to standard error. The test runner would capture `eprintln!`, and the user would not learn why the
/// test is taking so long.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "operator-testing: {message}");
}
