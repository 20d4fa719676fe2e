//! Turns each Rust example of the README and of `docs/*.md` into a doc test, so that a new page
//! needs no entry in any list.
//!
//! This is also the build script of `candle-manual` and `tch-manual`, which take the examples that
//! use those libraries.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The package of each adapter's examples, and a word that only those have.
const ADAPTERS: [(&str, &str); 2] = [("candle-manual", "candle"), ("tch-manual", "fusedstep_tch")];

fn main() -> io::Result<()> {
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it"));
    let adapter = ADAPTERS.iter().find(|(folder, _)| package.ends_with(folder));
    let root = package.join(if adapter.is_some() { "../.." } else { ".." });
    let mut pages = vec![root.join("README.md")];
    for entry in fs::read_dir(root.join("docs"))? {
        pages.extend(Some(entry?.path()).filter(|path| path.extension() == Some("md".as_ref())));
    }

    let mut tests = String::new();
    for page in &pages {
        for (line, example) in examples(&fs::read_to_string(page)?) {
            if ADAPTERS.iter().find(|(_, word)| example.contains(word)) == adapter {
                add_test(&mut tests, page, line, &example).expect("a string can be written to");
            }
        }
    }
    for watched in ["README.md", "docs"] {
        println!("cargo::rerun-if-changed={}", root.join(watched).display());
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("manual.rs"), tests)
}

/// Each block that opens with "```rust", with its fences, and the number of its first line.
fn examples(page: &str) -> Vec<(usize, String)> {
    let mut lines = (1..).zip(page.lines());
    let mut found = Vec::new();
    while let Some((number, fence)) = lines.find(|(_, line)| line.trim().starts_with("```rust")) {
        let code = lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```");
        let block: Vec<_> = [fence.trim()].into_iter().chain(code).chain(["```"]).collect();
        found.push((number, block.join("\n")));
    }
    found
}

/// The test is named after its page and line, as in `interop_11`.
fn add_test(tests: &mut String, page: &Path, line: usize, example: &str) -> std::fmt::Result {
    let page = page.file_stem().unwrap_or_default().to_string_lossy().replace(['-', '.'], "_");
    let mut name = format!("{}_{line}", page.to_lowercase());
    if example.contains("Cudarc") || example.contains("Nccl") {
        writeln!(tests, "#[cfg(feature = \"nccl\")]")?;
        name += "_with_features";
    }
    writeln!(tests, "#[doc = {example:?}] mod {name} {{}}")
}
