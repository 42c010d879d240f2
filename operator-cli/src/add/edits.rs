//! Inserts lines into the user's source files. This module never changes or removes a line, and skips a line that is
//! already present.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use syn::{Item, Visibility, spanned::Spanned};

use super::survey::{Module, Survey, imports, is_for_tests};
use crate::{changes::Changes, scaffold::rustfmt};

/// An offset in a file, and the text that goes there.
type Insertion = (usize, String);

pub(super) struct Edits<'a> {
    survey: &'a Survey,
    /// For each file, its original text and the insertions to make in that text.
    insertions: BTreeMap<&'a Path, (&'a str, Vec<Insertion>)>,
    new_files: Vec<(PathBuf, String)>,
    unplaced: Vec<String>,
}

impl<'a> Edits<'a> {
    pub(super) fn new(survey: &'a Survey) -> Self {
        Self { survey, insertions: BTreeMap::new(), new_files: Vec::new(), unplaced: Vec::new() }
    }

    /// Adds a `mod` line and a `pub use` line to the library's module `parent`, and creates that module if it is
    /// missing.
    pub(super) fn declare(&mut self, parent: &str, [declaration, export]: &[String; 2]) {
        let Some(root) = self.survey.modules.first() else { return };
        let is_parent = |module: &&Module| module.path.as_ref().is_some_and(|path| *path == [parent]);
        let is_hidden = |item: &Item| matches!(item, Item::Mod(item) if item.ident == parent && !matches!(item.vis, Visibility::Public(_)));
        // The module must be public if code outside the library names its items. Tests name the kinds in `api`, and a
        // binary that builds the operator names the controllers.
        let is_named_outside = parent == "api"
            || self.survey.chains.iter().all(|chain| self.survey.modules[chain.module].path.is_none());
        if is_named_outside && root.items.iter().any(is_hidden) {
            self.unplaced.push(format!("in {}, `pub` before `mod {parent}`", root.file.display()));
        }
        match self.survey.modules.iter().find(is_parent) {
            _ if root.file != Path::new("src/lib.rs") => {
                self.unplaced.push("the library, in src/lib.rs".into())
            }
            None if root.items.iter().any(|item| imports(item, parent)) => {
                self.unplaced.push(format!(
                    "in src/lib.rs, a module `{parent}`, and another name for the `use` that has that one"
                ));
            }
            None => {
                self.add_item(
                    root,
                    &format!("pub mod {parent};"),
                    |item| matches!(item, Item::Mod(item) if item.content.is_none()),
                );
                self.new_files
                    .push((format!("src/{parent}/mod.rs").into(), format!("{declaration}\n\n{export}\n")));
            }
            Some(module) if !module.is_conventional => {
                self.unplaced.push(format!("the file of the module `{parent}`, as src/{parent}/mod.rs"));
            }
            Some(module) => {
                self.add_item(
                    module,
                    declaration,
                    |item| matches!(item, Item::Mod(item) if item.content.is_none()),
                );
                self.add_item(
                    module,
                    export,
                    |item| matches!(item, Item::Use(item) if !matches!(item.vis, Visibility::Inherited)),
                );
            }
        }
    }

    /// Adds `.method::<parent::name>()` to the chain of calls that builds the operator, after the last call of `new`,
    /// `crd` or the same method.
    pub(super) fn register(&mut self, method: &str, parent: &str, name: &str) {
        let Survey { modules, chains, registered, library, .. } = self.survey;
        let is_it = |path: &[String]| path == [name] || path.ends_with(&[parent.into(), name.into()]);
        if registered.iter().any(|(called, with)| called == method && is_it(with)) {
            return;
        }
        let in_library = Vec::from_iter(chains.iter().filter(|chain| modules[chain.module].path.is_some()));
        let ((&[chain], _) | (&[], [chain])) = (in_library.as_slice(), chains.as_slice()) else {
            let count = if chains.is_empty() { "none was found" } else { "there are several" };
            let line = format!(
                "after the right `Operator::new(..)` ({count}), `.{method}::<crate::{parent}::{name}>()`"
            );
            return self.unplaced.push(line);
        };
        let module = &modules[chain.module];
        let prefix = match module.path.as_deref() {
            Some([]) => String::new(),
            Some(_) => "crate::".into(),
            None => format!("{library}::"),
        };
        let goes_before = |called: &str| matches!(called, "new" | "crd") || called == method;
        let Some((_, end)) = chain.calls.iter().rfind(|(called, _)| goes_before(called)) else { return };
        // If the preceding call is on its own line, put the new call on its own line too.
        let line = module.text[..*end].rsplit('\n').next().unwrap_or_default();
        let indentation = line.trim_start().starts_with('.').then(|| format!("\n{}", indentation_of(line)));
        self.insert(
            module,
            *end,
            format!("{}.{method}::<{prefix}{parent}::{name}>()", indentation.unwrap_or_default()),
        );
    }

    pub(super) fn unplaced(&self) -> Vec<String> {
        self.unplaced.clone()
    }

    pub(super) fn add_to(self, changes: &mut Changes, folder: &Path) -> Result<()> {
        self.new_files.into_iter().try_for_each(|(path, text)| changes.create(path, text))?;
        for (file, (original, mut insertions)) in self.insertions {
            let (mut text, line_end) =
                (original.to_owned(), if original.contains("\r\n") { "\r\n" } else { "\n" });
            insertions.sort_by_key(|(offset, _)| *offset);
            insertions
                .iter()
                .rev()
                .for_each(|(offset, new)| text.insert_str(*offset, &new.replace('\n', line_end)));
            changes.replace(file, original.into(), Some(rustfmt::keep_formatted(original, text, folder)));
        }
        Ok(())
    }

    /// Inserts `line` after the last item that `is_like` accepts, or at the end of the module if there is no such item.
    fn add_item(&mut self, module: &'a Module, line: &str, is_like: fn(&Item) -> bool) {
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        let text_of = |item: &Item| squeezed(module.text.get(item.span().byte_range()).unwrap_or_default());
        if module.items.iter().any(|item| text_of(item).ends_with(&squeezed(line))) {
            return;
        }
        let after_last = module
            .items
            .iter()
            .rfind(|item| is_like(item) && !matches!(item, Item::Mod(item) if is_for_tests(&item.attrs)))
            .and_then(|item| {
                let end = item.span().byte_range().end;
                let rest = module.text[end..module.end].split(['\r', '\n']).next()?;
                let indentation = indentation_of(module.text[..end].rsplit('\n').next()?);
                let ends_line = rest.trim().is_empty() || rest.trim_start().starts_with("//");
                Some((if ends_line { end + rest.len() } else { end }, format!("\n{indentation}{line}")))
            });
        let (offset, text) = after_last.unwrap_or_else(|| {
            // Insert before the test module, because clippy warns about items after it.
            match module
                .items
                .iter()
                .find(|item| matches!(item, Item::Mod(item) if is_for_tests(&item.attrs)))
            {
                Some(tests) => (tests.span().byte_range().start, format!("{line}\n\n")),
                None => (module.end, format!("\n{line}\n")),
            }
        });
        self.insert(module, offset, text);
    }

    fn insert(&mut self, module: &'a Module, offset: usize, text: String) {
        self.insertions.entry(&module.file).or_insert((&module.text, Vec::new())).1.push((offset, text));
    }
}

fn indentation_of(line: &str) -> &str {
    &line[..line.len() - line.trim_start().len()]
}
