//! Changes several files together, so that either every change is made or none.

use std::{
    fs,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

/// The pending changes to the files under one folder.
pub(crate) struct Changes {
    root: PathBuf,
    changes: Vec<Change>,
}

/// The text of one file before and after the change. `None` means that the file does not exist.
struct Change {
    path: PathBuf,
    before: Option<String>,
    after: Option<String>,
}

impl Changes {
    pub(crate) fn under(root: &Path) -> Self {
        Self { root: root.into(), changes: Vec::new() }
    }

    /// Adds a new file to the changes. Fails if anything already exists at `path`.
    pub(crate) fn create(&mut self, path: impl Into<PathBuf>, text: String) -> Result<()> {
        let path = path.into();
        let is_free = self.root.join(&path).symlink_metadata().is_err();
        ensure!(is_free, "{} is there already. Move it away, since it would be overwritten", path.display());
        self.changes.push(Change { path, before: None, after: Some(text) });
        Ok(())
    }

    /// Adds a change to an existing file. If `after` is `None`, the file will be removed.
    pub(crate) fn replace(&mut self, path: impl Into<PathBuf>, before: String, after: Option<String>) {
        self.changes.push(Change { path: path.into(), before: Some(before), after });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Returns one line for each file. The line starts with the word `new`, `changed` or `removed` that the caller
    /// passes.
    pub(crate) fn list(&self, [new, changed, removed]: [&str; 3]) -> String {
        let line = |Change { path, before, after }: &Change| {
            let word = before.as_ref().map_or(new, |_| if after.is_some() { changed } else { removed });
            format!("{word:>9} {}\n", path.display())
        };
        self.changes.iter().map(line).collect()
    }

    /// Makes the changes. If one fails, the earlier changes are undone.
    pub(crate) fn apply(&self) -> Result<()> {
        let mut new_folders = Vec::new();
        for (position, Change { path, before, after }) in self.changes.iter().enumerate() {
            let path = self.root.join(path);
            let missing = path
                .ancestors()
                .skip(1)
                .take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists());
            new_folders.splice(..0, missing.map(Path::to_owned));
            if let Err(error) = turn(&path, before.as_deref(), after.as_deref()) {
                for Change { path, before, after } in self.changes[..position].iter().rev() {
                    let _ = turn(&self.root.join(path), after.as_deref(), before.as_deref());
                }
                new_folders.iter().for_each(|folder| drop(fs::remove_dir(folder)));
                return Err(error).with_context(|| {
                    format!("nothing was changed, since {} cannot be written", path.display())
                });
            }
        }
        Ok(())
    }
}

/// Changes a file atomically from the text `from` to the text `to`, where `None` means that the file does not exist.
fn turn(path: &Path, from: Option<&str>, to: Option<&str>) -> std::io::Result<()> {
    if from.is_some() && Some(fs::read_to_string(path)?.as_str()) != from {
        return Err(std::io::Error::other("it has changed since it was read"));
    }
    let Some(text) = to else { return fs::remove_file(path) };
    // Resolve a symbolic link, so that its target is replaced and the link is kept.
    let path = if from.is_some() { path.canonicalize()? } else { path.to_owned() };
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(text.as_bytes())?;
    if from.is_none() {
        return Ok(file.persist_noclobber(&path).map(drop)?);
    }
    file.as_file().set_permissions(path.metadata()?.permissions())?;
    Ok(file.persist(&path).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_fails_undoes_those_before_it() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for name in ["edited", "removed", "raced"] {
            fs::write(at(name), "old").unwrap();
        }
        let mut changes = Changes::under(root.path());
        changes.create("deep/down/new", "new".into()).unwrap();
        changes.replace("edited", "old".into(), Some("new".into()));
        changes.replace("removed", "old".into(), None);
        changes.replace("raced", "old".into(), Some("new".into()));
        fs::write(at("raced"), "the user's").unwrap();

        assert!(format!("{:#}", changes.apply().unwrap_err()).contains("it has changed since it was read"));
        let read = |name| fs::read_to_string(at(name)).unwrap();
        assert_eq!(["edited", "removed", "raced"].map(read), ["old", "old", "the user's"]);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 3);
    }
}
