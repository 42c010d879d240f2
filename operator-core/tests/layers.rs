//! Three rules for the source: a module uses only those that `lib.rs` declares in an earlier paragraph, so there is no
//! cycle; no two types share a name; and every `select!` is biased.

use std::{collections::BTreeMap, fs, path::Path};

use syn::{Item, ItemMod, ItemUse, UseTree, visit::Visit};
use walkdir::WalkDir;

/// What one file uses and defines, outside of its tests.
#[derive(Default)]
struct Names {
    /// What follows each `crate::`.
    modules: Vec<String>,
    types: Vec<String>,
    /// The text of each `select!`.
    selects: Vec<String>,
}

impl Names {
    fn add_roots(&mut self, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => self.modules.push(path.ident.to_string()),
            UseTree::Name(name) => self.modules.push(name.ident.to_string()),
            UseTree::Rename(name) => self.modules.push(name.ident.to_string()),
            UseTree::Group(group) => group.items.iter().for_each(|item| self.add_roots(item)),
            UseTree::Glob(_) => self.modules.push("*".into()),
        }
    }
}

impl Visit<'_> for Names {
    fn visit_item_use(&mut self, item: &ItemUse) {
        if let UseTree::Path(path) = &item.tree
            && path.ident == "crate"
        {
            self.add_roots(&path.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let [first, second, ..] = Vec::from_iter(&path.segments)[..]
            && first.ident == "crate"
        {
            self.modules.push(second.ident.to_string());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Struct(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            _ => None,
        };
        self.types.extend(name.map(ToString::to_string));
        syn::visit::visit_item(self, item);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let is_select = call.path.segments.last().is_some_and(|name| name.ident == "select");
        self.selects.extend(is_select.then(|| call.tokens.to_string()));
        syn::visit::visit_macro(self, call);
    }

    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            syn::visit::visit_item_mod(self, module);
        }
    }
}

/// Each source file but `lib.rs` and the tests, by its path under `src`.
fn files() -> impl Iterator<Item = (String, Names)> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    WalkDir::new(&source).into_iter().filter_map(move |file| {
        let file = file.unwrap().into_path();
        let name = file.strip_prefix(&source).unwrap().to_str().unwrap().to_owned();
        let is_test = name.ends_with("tests.rs") || name.contains("simulation");
        (name.ends_with(".rs") && name != "lib.rs" && !is_test).then(|| {
            let mut names = Names::default();
            names.visit_file(&syn::parse_file(&fs::read_to_string(&file).unwrap()).unwrap());
            (name, names)
        })
    })
}

#[test]
fn no_two_types_share_a_name() {
    let mut places = BTreeMap::<String, Vec<String>>::new();
    for (file, names) in files() {
        names.types.into_iter().for_each(|name| places.entry(name).or_default().push(file.clone()));
    }
    assert!(places.len() > 100, "only {} types were found", places.len());
    places.retain(|_, files| files.len() > 1);
    assert!(places.is_empty(), "rename all but one of each: {places:?}");
}

/// tokio polls the branches of any other `select!` in an order that no seed controls.
#[test]
fn every_select_is_biased() {
    let selects = Vec::from_iter(files().flat_map(|(file, names)| {
        names.selects.into_iter().map(move |branches| (file.clone(), branches.starts_with("biased")))
    }));
    assert!(selects.len() > 10, "only {} were found", selects.len());
    let unbiased = Vec::from_iter(selects.iter().filter(|(_, is_biased)| !is_biased));
    assert!(unbiased.is_empty(), "add `biased;`, so that a simulation repeats exactly: {unbiased:?}");
}

#[test]
fn a_module_uses_only_those_above_it() {
    let map = include_str!("../src/lib.rs");
    let layers = BTreeMap::from_iter(map.split("\n\n").enumerate().flat_map(|(layer, paragraph)| {
        let modules = paragraph
            .lines()
            .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
        modules.map(move |module| (module, layer))
    }));

    let (mut imports, mut faults) = (0, Vec::new());
    for (name, used) in files() {
        let module = name.split(['/', '.']).next().unwrap();
        imports += used.modules.len();
        let is_below = |other: &&String| {
            *other != module && layers.get(other.as_str()).is_none_or(|layer| *layer >= layers[module])
        };
        faults.extend(used.modules.iter().filter(is_below).map(|other| format!("{name} uses {other}")));
    }
    assert!(imports > 100, "only {imports} imports were found");
    assert!(faults.is_empty(), "move what they share upwards: {faults:#?}");
}
