//! Parses a project's source to find its modules, its kinds, and the calls that build its operator.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use syn::{
    Attribute, Expr, ExprMethodCall, GenericArgument, Item, Meta, ReturnType, Token, Type, UseTree,
    Visibility,
    punctuated::Punctuated,
    spanned::Spanned,
    visit::{self, Visit},
};

use crate::project::Project;

pub(super) struct Survey {
    /// The name of the library's crate.
    pub(super) library: String,
    /// Whether the library has a `pub fn operator()`, for tests to call.
    pub(super) has_operator_function: bool,
    /// The modules of the library and of the binaries. The library's root module comes first.
    pub(super) modules: Vec<Module>,
    pub(super) kinds: Vec<OwnKind>,
    pub(super) chains: Vec<Chain>,
    /// Every call of the form `.method::<Type>()`, as the method's name and the segments of the type's path.
    pub(super) registered: Vec<(String, Vec<String>)>,
}

/// A file of the project, or a `mod name { ... }` inside one.
pub(super) struct Module {
    /// The file's path, relative to the project's folder.
    pub(super) file: PathBuf,
    pub(super) text: String,
    /// The module's path from the root of the library. It is `None` for a module of a binary.
    pub(super) path: Option<Vec<String>>,
    pub(super) items: Vec<Item>,
    /// The byte offset in the file at which a new last item would go.
    pub(super) end: usize,
    /// Whether the module and its submodules are in the files that their names imply, with no `#[path]` attribute.
    pub(super) is_conventional: bool,
}

pub(super) struct OwnKind {
    pub(super) name: String,
    pub(super) group: String,
    pub(super) plural: Option<String>,
    /// The path by which the library's modules can name the kind's type. It is `None` if a binary declares the kind.
    pub(super) path: Option<String>,
}

/// `Operator::new(..)` and the calls that follow it.
pub(super) struct Chain {
    /// The index in `Survey::modules` of the module that contains the chain.
    pub(super) module: usize,
    /// The name of each call, and the byte offset at which the call ends.
    pub(super) calls: Vec<(String, usize)>,
}

impl Survey {
    pub(super) fn of(project: &Project) -> Result<Self> {
        let targets = &project.package.targets;
        let library = targets.iter().find(|target| target.is_lib()).context(
            "the package has no library, which a controller's tests would need. Move the operator into src/lib.rs",
        )?;
        let mut modules = Vec::new();
        for target in [library].into_iter().chain(targets.iter().filter(|target| target.is_bin())) {
            let root = target.src_path.as_std_path();
            let file = root.strip_prefix(project.folder()).unwrap_or(root);
            let path = target.is_lib().then(Vec::new);
            read_file(project.folder(), file, file.parent().unwrap_or(file), path, &mut modules)?;
        }
        let mut calls = Calls::default();
        for (position, module) in modules.iter().enumerate() {
            calls.module = position;
            let own_items = module.items.iter().filter(|item| !matches!(item, Item::Mod(_)));
            own_items.for_each(|item| calls.visit_item(item));
        }
        let is_operator_function = |item: &Item| {
            matches!(item, Item::Fn(function) if function.sig.ident == "operator"
                && matches!(function.vis, Visibility::Public(_))
                && function.sig.inputs.is_empty()
                && function.sig.asyncness.is_none()
                && matches!(&function.sig.output, ReturnType::Type(_, output) if names_of(output).last().is_some_and(|last| last == "Operator")))
        };
        Ok(Self {
            library: library.name.replace('-', "_"),
            has_operator_function: modules
                .iter()
                .take(1)
                .flat_map(|root| &root.items)
                .any(is_operator_function),
            kinds: modules.iter().flat_map(|module| kinds_in(module, &modules)).collect(),
            chains: calls.chains,
            registered: calls.registered,
            modules,
        })
    }

    /// Returns the file of the library's module with this path, if the module exists.
    pub(super) fn file_of(&self, path: [&str; 2]) -> Option<&Path> {
        let is_it = |module: &&Module| module.end > 0 && module.path.as_ref().is_some_and(|own| *own == path);
        self.modules.iter().find(is_it).map(|module| module.file.as_path())
    }

    pub(super) fn file_that_defines(&self, name: &str) -> Option<&Path> {
        let defines = |module: &&Module| {
            let is_kind = kinds_in(module, &[]).any(|kind| kind.name == name);
            is_kind
                || module.items.iter().any(|item| match item {
                    Item::Struct(item) => item.ident == name,
                    Item::Enum(item) => item.ident == name,
                    Item::Type(item) => item.ident == name,
                    _ => false,
                })
        };
        self.modules.iter().find(defines).map(|module| module.file.as_path())
    }
}

/// Parses `file`, and adds its module and all its submodules to `found`. `folder` holds the files of the submodules.
fn read_file(
    root: &Path,
    file: &Path,
    folder: &Path,
    path: Option<Vec<String>>,
    found: &mut Vec<Module>,
) -> Result<()> {
    let text = std::fs::read_to_string(root.join(file))
        .with_context(|| format!("cannot read {}", file.display()))?;
    // Replace a byte order mark with three spaces. syn would drop the mark, and its byte offsets would then be off by
    // three.
    let parsed = syn::parse_str::<syn::File>(&text.replacen('\u{feff}', "   ", 1)).map_err(|error| {
        anyhow!(
            "{}, line {}, is not valid Rust ({error}). Mend that first",
            file.display(),
            error.span().start().line
        )
    })?;
    let module =
        Module { file: file.into(), end: text.len(), text, path, items: parsed.items, is_conventional: true };
    read_module(root, module, folder, found)
}

fn read_module(root: &Path, module: Module, folder: &Path, found: &mut Vec<Module>) -> Result<()> {
    let (file, text, path, items) =
        (module.file.clone(), module.text.clone(), module.path.clone(), module.items.clone());
    found.push(module);
    for item in items {
        let Item::Mod(item) = item else { continue };
        if is_for_tests(&item.attrs) {
            continue;
        }
        let name = item.ident.to_string();
        let (inner, path) = (folder.join(&name), path.clone().map(|path| [path, vec![name]].concat()));
        let is_conventional = !item.attrs.iter().any(|attribute| attribute.path().is_ident("path"));
        let mut files = [inner.with_extension("rs"), inner.join("mod.rs")].into_iter();
        let (file, text) = (file.clone(), text.clone());
        match item.content {
            Some((braces, items)) => {
                let end = braces.span.close().byte_range().start;
                read_module(root, Module { file, text, path, items, end, is_conventional }, &inner, found)?;
            }
            None => match files.find(|file| is_conventional && root.join(file).is_file()) {
                Some(file) => read_file(root, &file, &inner, path, found)?,
                None => {
                    found.push(Module { file, text, path, items: Vec::new(), end: 0, is_conventional: false })
                }
            },
        }
    }
    Ok(())
}

fn names_of(named: &Type) -> Vec<String> {
    let Type::Path(named) = named else { return Vec::new() };
    named.path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

/// Whether `item` is a `use` that brings `name` into scope.
pub(super) fn imports(item: &Item, name: &str) -> bool {
    fn has(tree: &UseTree, name: &str) -> bool {
        match tree {
            UseTree::Path(path) => has(&path.tree, name),
            UseTree::Group(group) => group.items.iter().any(|tree| has(tree, name)),
            UseTree::Name(leaf) => leaf.ident == name,
            UseTree::Rename(leaf) => leaf.rename == name,
            UseTree::Glob(_) => false,
        }
    }
    matches!(item, Item::Use(item) if has(&item.tree, name))
}

pub(super) fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute
            .meta
            .require_list()
            .is_ok_and(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
    })
}

fn kinds_in<'a>(module: &'a Module, all: &'a [Module]) -> impl Iterator<Item = OwnKind> + 'a {
    module.items.iter().filter_map(move |item| {
        let attributes = match item {
            Item::Struct(item) => &item.attrs,
            Item::Enum(item) => &item.attrs,
            _ => return None,
        };
        let name = kube_option(attributes, "kind")?;
        let type_name = kube_option(attributes, "root").unwrap_or_else(|| name.clone());
        let path = module.path.as_ref().map(|path| {
            // Name the type through the outermost module that re-exports it.
            let exports = |depth: &usize| {
                let (holder, inner) =
                    (all.iter().find(|holder| holder.path.as_deref() == path.get(..*depth)), &path[*depth..]);
                holder.is_some_and(|holder| {
                    holder
                        .items
                        .iter()
                        .any(|item| inner.iter().any(|from| re_exports(item, from, &type_name)))
                })
            };
            let depth = (0..path.len()).find(exports).unwrap_or(path.len());
            [&["crate".to_owned()], &path[..depth], std::slice::from_ref(&type_name)].concat().join("::")
        });
        Some(OwnKind {
            group: kube_option(attributes, "group")?,
            plural: kube_option(attributes, "plural"),
            name,
            path,
        })
    })
}

fn kube_option(attributes: &[Attribute], name: &str) -> Option<String> {
    let lists = attributes.iter().filter(|attribute| attribute.path().is_ident("kube"));
    let options =
        lists.filter_map(|list| list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).ok());
    options.flatten().find_map(|option| {
        match option.require_name_value().ok().filter(|pair| pair.path.is_ident(name))?.value {
            Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(ref text), .. }) => Some(text.value()),
            _ => None,
        }
    })
}

/// Whether `item` is a `pub use` of `name`, or of everything, from the module `child`.
fn re_exports(item: &Item, child: &str, name: &str) -> bool {
    fn has(tree: &UseTree, child: &str, name: &str, is_inside: bool) -> bool {
        match tree {
            UseTree::Path(path) => has(&path.tree, child, name, path.ident == child),
            UseTree::Group(group) => group.items.iter().any(|tree| has(tree, child, name, is_inside)),
            UseTree::Name(leaf) => is_inside && leaf.ident == name,
            UseTree::Glob(_) => is_inside,
            UseTree::Rename(_) => false,
        }
    }
    matches!(item, Item::Use(item) if !matches!(item.vis, Visibility::Inherited) && has(&item.tree, child, name, false))
}

#[derive(Default)]
struct Calls {
    module: usize,
    chains: Vec<Chain>,
    registered: Vec<(String, Vec<String>)>,
}

impl Visit<'_> for Calls {
    fn visit_item_fn(&mut self, function: &syn::ItemFn) {
        if !is_for_tests(&function.attrs) {
            visit::visit_item_fn(self, function);
        }
    }

    /// Visits the receiver first, so that each method call can extend the chain that ends at its receiver.
    fn visit_expr_method_call(&mut self, call: &ExprMethodCall) {
        visit::visit_expr_method_call(self, call);
        let (method, receiver_end) = (call.method.to_string(), call.receiver.span().byte_range().end);
        if let Some(GenericArgument::Type(named)) = call.turbofish.iter().flat_map(|fish| &fish.args).next() {
            self.registered.push((method.clone(), names_of(named)));
        }
        let is_receiver = |chain: &&mut Chain| {
            chain.module == self.module && chain.calls.last().is_some_and(|(_, end)| *end == receiver_end)
        };
        if let Some(chain) = self.chains.iter_mut().find(is_receiver) {
            chain.calls.push((method, call.paren_token.span.close().byte_range().end));
        }
    }

    fn visit_expr_call(&mut self, call: &syn::ExprCall) {
        visit::visit_expr_call(self, call);
        let Expr::Path(function) = &*call.func else { return };
        if function.path.segments.iter().rev().take(2).map(|segment| &segment.ident).eq(["new", "Operator"]) {
            let calls = vec![("new".into(), call.paren_token.span.close().byte_range().end)];
            self.chains.push(Chain { module: self.module, calls });
        }
    }
}
