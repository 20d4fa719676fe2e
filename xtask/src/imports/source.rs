//! Reads what each file of a crate defines and refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// A path from the crate's root without `crate::`, or another crate's name and a path in that.
pub type ItemPath = Vec<String>;

/// Every file of a crate, by its module's path. Unit tests are left out.
pub struct Crate(pub BTreeMap<ItemPath, Module>);

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// What it uses. An item that it only re-exports is not here.
    pub references: BTreeSet<ItemPath>,
    /// The names that its `use` items bind.
    aliases: BTreeMap<String, ItemPath>,
    globs: Vec<ItemPath>,
    defined: BTreeSet<String>,
}

impl Crate {
    /// `root` is its `lib.rs` or `main.rs`.
    pub fn read(root: &Path) -> Result<Self> {
        let mut all = Self(BTreeMap::new());
        all.add(Vec::new(), root.into(), root.parent().context("a crate's root is a file")?)?;
        Ok(all)
    }

    /// `folder` is where the module's children are.
    fn add(&mut self, path: ItemPath, file: PathBuf, folder: &Path) -> Result<()> {
        let context = || format!("reading {}", file.display());
        let text = fs::read_to_string(&file).with_context(context)?;
        let syntax = syn::parse_file(&text).with_context(context)?;
        let mut reader = Reader { scope: path.clone(), depth: path.len(), ..Reader::default() };
        reader.module.defined = syntax.items.iter().filter_map(name_of).collect();
        reader.visit_file(&syntax);
        let (module, children) = reader.finish();
        self.0.insert(path.clone(), Module { file, ..module });
        for child in children {
            let (folder, plain) = (folder.join(&child), folder.join(format!("{child}.rs")));
            let file = if plain.is_file() { plain } else { folder.join("mod.rs") };
            self.add([&path[..], &[child]].concat(), file, &folder)?;
        }
        Ok(())
    }

    /// The file that defines an item, and the item's path there. It follows re-exports.
    pub fn resolve(&self, path: &[String]) -> (&Module, ItemPath) {
        let in_file = (0..=path.len()).rev().find(|&len| self.0.contains_key(&path[..len]));
        let (module, rest) = path.split_at(in_file.unwrap_or(0));
        let module = &self.0[module];
        let Some(name) = rest.first() else { return (module, path.into()) };
        if let Some(target) = module.aliases.get(name).filter(|&target| !path.starts_with(target)) {
            return self.resolve(&[target, &rest[1..]].concat());
        }
        let defines =
            |glob: &&ItemPath| self.0.get(*glob).is_some_and(|m| m.defined.contains(name));
        match module.globs.iter().find(defines).filter(|_| !module.defined.contains(name)) {
            Some(glob) => self.resolve(&[glob, rest].concat()),
            None => (module, path.into()),
        }
    }
}

#[derive(Default)]
struct Reader {
    module: Module,
    /// The path of the file's module, and then of the inline modules that are open.
    scope: ItemPath,
    /// How much of `scope` is the file's.
    depth: usize,
    children: Vec<String>,
    /// Paths in the code that start with a name, which a `use` anywhere in the file may bind.
    relative: Vec<ItemPath>,
}

impl Reader {
    fn finish(mut self) -> (Module, Vec<String>) {
        for path in std::mem::take(&mut self.relative) {
            if let Some(target) = self.module.aliases.get(&path[0]) {
                self.module.references.insert([target, &path[1..]].concat());
            } else if path.len() > 1 && self.children.contains(&path[0]) {
                self.module.references.insert([&self.scope[..], &path].concat());
            } else if path[0] == "fusedstep_kernels" {
                self.module.references.insert(path);
            }
        }
        (self.module, self.children)
    }

    fn absolute(&self, path: &[String]) -> ItemPath {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match path[0].as_str() {
            "crate" => path[1..].into(),
            "self" => [&self.scope, &path[1..]].concat(),
            name if ups > 0 || self.module.defined.contains(name) => {
                [&self.scope[..self.scope.len() - ups], &path[ups..]].concat()
            }
            _ => path.into(),
        }
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree, is_reexport: bool) {
        let joined = |name: &syn::Ident| match name == "self" && !prefix.is_empty() {
            true => prefix.to_vec(),
            false => [prefix, &[name.to_string()]].concat(),
        };
        let (path, alias) = match tree {
            UseTree::Path(path) => {
                return self.import(&joined(&path.ident), &path.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(prefix, tree, is_reexport));
            }
            UseTree::Glob(_) => return self.module.globs.push(self.absolute(prefix)),
            UseTree::Name(name) => (joined(&name.ident), None),
            UseTree::Rename(rename) => (joined(&rename.ident), Some(rename.rename.to_string())),
        };
        let target = self.absolute(&path);
        if !is_reexport {
            self.module.references.insert(target.clone());
        }
        self.module.aliases.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), target);
    }
}

impl Visit<'_> for Reader {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        // An import for one target is how `device` hides its back ends, so it is not followed.
        if !has_cfg(&item.attrs, &["test", "doc", "target_arch"]) {
            self.import(&[], &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if has_cfg(&item.attrs, &["test"]) {
            return;
        }
        if item.content.is_none() && self.scope.len() == self.depth {
            return self.children.push(item.ident.to_string());
        }
        self.scope.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.scope.pop();
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names: ItemPath =
            path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if names.len() > 1 && ["crate", "super", "self"].contains(&names[0].as_str()) {
            self.module.references.insert(self.absolute(&names));
        } else {
            self.relative.push(names);
        }
        visit::visit_path(self, path);
    }

    /// The path in `pub(in …)` is no use of anything.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn has_cfg(attributes: &[Attribute], words: &[&str]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.filter(|list| list.path.is_ident("cfg")).any(|list| {
        list.tokens.to_string().split([' ', '(', ')']).any(|word| words.contains(&word))
    })
}

fn name_of(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Mod(item) => &item.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}
