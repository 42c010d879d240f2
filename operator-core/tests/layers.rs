//! Each module of the crate uses only those that `lib.rs` declares in an earlier paragraph, so there is no cycle.

use std::{collections::BTreeMap, fs, path::Path};

use syn::{ItemMod, ItemUse, UseTree, visit::Visit};
use walkdir::WalkDir;

/// What follows each `crate::`, outside of tests.
#[derive(Default)]
struct Used(Vec<String>);

impl Used {
    fn add_roots(&mut self, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => self.0.push(path.ident.to_string()),
            UseTree::Name(name) => self.0.push(name.ident.to_string()),
            UseTree::Rename(name) => self.0.push(name.ident.to_string()),
            UseTree::Group(group) => group.items.iter().for_each(|item| self.add_roots(item)),
            UseTree::Glob(_) => self.0.push("*".into()),
        }
    }
}

impl Visit<'_> for Used {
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
            self.0.push(second.ident.to_string());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            syn::visit::visit_item_mod(self, module);
        }
    }
}

#[test]
fn a_module_uses_only_those_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let map = fs::read_to_string(source.join("lib.rs")).unwrap();
    let layers = BTreeMap::from_iter(map.split("\n\n").enumerate().flat_map(|(layer, paragraph)| {
        let modules = paragraph
            .lines()
            .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
        modules.map(move |module| (module, layer))
    }));

    let (mut imports, mut faults) = (0, Vec::new());
    for file in WalkDir::new(&source).into_iter().map(|file| file.unwrap().into_path()) {
        let name = file.strip_prefix(&source).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        if !name.ends_with(".rs")
            || name.ends_with("tests.rs")
            || name.contains("simulation")
            || module == "lib"
        {
            continue;
        }
        let mut used = Used::default();
        used.visit_file(&syn::parse_file(&fs::read_to_string(&file).unwrap()).unwrap());
        imports += used.0.len();
        let is_below = |other: &&String| {
            *other != module && layers.get(other.as_str()).is_none_or(|layer| *layer >= layers[module])
        };
        faults.extend(used.0.iter().filter(is_below).map(|other| format!("{name} uses {other}")));
    }
    assert!(imports > 100, "only {imports} imports were found");
    assert!(faults.is_empty(), "move what they share upwards: {faults:#?}");
}
