//! `cargo xtask check-imports`: no files import each other in a circle, and no folder uses what the
//! code map says that it must not know.

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::source::Crate;

const CODE_MAP: &str = "docs/architecture.md";
const CRATES: [&str; 4] =
    ["kernels-gpu/src/lib.rs", "host/src/lib.rs", "host/candle/src/lib.rs", "host/tch/src/lib.rs"];
const TEST_CRATES: [&str; 2] = ["tests/src/lib.rs", "tests/suite/main.rs"];

/// What each phrase of the code map's last column rules out, as the starts of paths.
const MEANINGS: &[(&str, &[&str])] = &[
    ("pointers", &["abi::pointer", "device::global", "device::shared"]),
    ("threads", &["device::thread", "device::warp", "collective", "entry"]),
    ("the back end", &["device::gpu", "device::emulated"]),
    ("kernels", &["entry", "list", "fusedstep_kernels::list"]),
    (
        "any operation",
        &[
            "entry",
            "list",
            "abi::dense",
            "abi::mlp",
            "abi::weight_norm",
            "abi::cross_entropy",
            "ops",
            "layers",
        ],
    ),
    ("the mlp", &["mlp", "abi::mlp", "entry::mlp"]),
    ("a dense layer", &["abi::dense", "entry::dense", "rules::activation"]),
    ("tensors", &["memory", "check", "plan"]),
    ("any optimizer", &["algorithm", "optim"]),
    ("who owns the state", &["optim", "ops"]),
    (
        "any formula",
        &[
            "fusedstep_kernels::rules::adagrad",
            "fusedstep_kernels::rules::adam",
            "fusedstep_kernels::rules::lamb",
            "fusedstep_kernels::rules::lion",
            "fusedstep_kernels::rules::novograd",
            "fusedstep_kernels::rules::sgd",
        ],
    ),
    ("the library's private parts", &["fusedstep_kernels"]),
    ("the kernels' rules", &["fusedstep_kernels"]),
];

pub fn check() -> Result<()> {
    let code_map = fs::read_to_string(CODE_MAP)?;
    let rules = rules(&code_map)?;
    let mut faults = Vec::new();
    for root in CRATES {
        let source = Crate::read(Path::new(root))?;
        faults.extend(circles(&source).into_iter().chain(forbidden_uses(&source, &rules)));
    }
    for root in TEST_CRATES {
        faults.extend(forbidden_uses(&Crate::read(Path::new(root))?, &rules));
    }
    ensure!(faults.is_empty(), "the imports break the rules of {CODE_MAP}:\n{}", faults.join("\n"));
    println!(
        "no files import each other in a circle, and the code map's {} rules hold",
        rules.len()
    );
    Ok(())
}

/// A file or folder, and something that it must not know.
struct Rule<'a> {
    place: &'a Path,
    phrase: &'a str,
    forbidden: &'static [&'static str],
}

/// Reads the table under the heading "Code map".
fn rules(page: &str) -> Result<Vec<Rule<'_>>> {
    let table = page.lines().skip_while(|line| !line.ends_with("| Must not know |")).skip(2);
    let mut rules = Vec::new();
    for row in table.take_while(|line| line.starts_with('|')) {
        let place = Path::new(row.split('`').nth(1).context("a row of the code map has no path")?);
        ensure!(place.exists(), "the code map lists {}, which does not exist", place.display());
        let phrases = row.rsplit('|').nth(1).unwrap_or_default().split(',').map(str::trim);
        for phrase in phrases.filter(|phrase| !phrase.is_empty()) {
            let meaning = MEANINGS.iter().find(|(known, _)| known.eq_ignore_ascii_case(phrase));
            let unknown =
                || format!("say what \"{phrase}\" rules out, in `MEANINGS` of {}", file!());
            rules.push(Rule { place, phrase, forbidden: meaning.with_context(unknown)?.1 });
        }
    }
    ensure!(!rules.is_empty(), "{CODE_MAP} has no table with a column \"Must not know\"");
    Ok(rules)
}

fn forbidden_uses(source: &Crate, rules: &[Rule<'_>]) -> BTreeSet<String> {
    let mut faults = BTreeSet::new();
    for (module, rule) in source.0.values().flat_map(|m| rules.iter().map(move |rule| (m, rule))) {
        for written in module.references.iter().filter(|_| module.file.starts_with(rule.place)) {
            let paths = [written, &source.resolve(written).1].map(|path| path.join("::") + "::");
            let matches = |start| paths.iter().any(|path| path.starts_with(&format!("{start}::")));
            if rule.forbidden.iter().any(matches) {
                let (file, item) = (module.file.display(), written.join("::"));
                faults
                    .insert(format!("{file} uses `{item}`, but must not know \"{}\"", rule.phrase));
            }
        }
    }
    faults
}

/// Each set of files in one folder that reach each other through their imports. A folder's `mod.rs`
/// is the others' parent, which may both use them and define what they share.
fn circles(source: &Crate) -> BTreeSet<String> {
    let is_leaf = |file: &Path| !file.ends_with("mod.rs") && !file.ends_with("lib.rs");
    let mut imports = BTreeMap::<&Path, BTreeSet<&Path>>::new();
    for module in source.0.values().filter(|module| is_leaf(&module.file)) {
        let used = module.references.iter().map(|path| &*source.resolve(path).0.file);
        let is_sibling =
            |file: &&Path| *file != module.file && file.parent() == module.file.parent();
        imports.insert(&module.file, used.filter(is_sibling).collect());
    }
    let reaches = |from: &Path, to: &Path| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(file) = next.pop() {
            next.extend(imports.get(file).into_iter().flatten().filter(|&&used| seen.insert(used)));
        }
        seen.contains(to)
    };
    let circle_of = |file: &Path| {
        let members = imports.keys().filter(|other| reaches(file, other) && reaches(other, file));
        let members: Vec<_> = members.map(|member| member.display().to_string()).collect();
        (!members.is_empty()).then(|| format!("these import each other: {}", members.join(", ")))
    };
    imports.keys().filter_map(|file| circle_of(file)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_circle_and_a_forbidden_use_are_found_through_re_exports() -> Result<()> {
        let folder = tempfile::tempdir()?;
        for (name, text) in [
            ("lib.rs", "mod a; mod b; mod c; mod optim; pub use b::*; pub use optim::Optimizer;"),
            ("a.rs", "use crate::{B, Optimizer}; pub struct A;"),
            ("b.rs", "pub struct B(super::a::A); #[cfg(test)] mod tests { use crate::c::C; }"),
            ("c.rs", "pub struct C(crate::B);"),
            ("optim.rs", "pub struct Optimizer;"),
        ] {
            fs::write(folder.path().join(name), text)?;
        }
        let source = Crate::read(&folder.path().join("lib.rs"))?;
        let [a, b] = ["a.rs", "b.rs"].map(|name| folder.path().join(name).display().to_string());
        assert_eq!(circles(&source), [format!("these import each other: {a}, {b}")].into());

        let rule = Rule { place: folder.path(), phrase: "Any optimizer", forbidden: &["optim"] };
        let expected = format!("{a} uses `Optimizer`, but must not know \"Any optimizer\"");
        assert_eq!(forbidden_uses(&source, &[rule]), [expected].into());
        Ok(())
    }
}
