//! `cargo xtask build-ptx`: from the kernels' source to the modules that programs embed.

mod assemble;
pub mod compile;
mod split;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use fusedstep_kernels::list;

const FOLDER: &str = "kernels-gpu/ptx";

/// File names and their contents.
type Files = BTreeMap<String, String>;

/// Builds the modules whose names start with one of `only`, or all of them if it is empty.
pub fn build(check: bool, require_ptxas: bool, only: &[String]) -> Result<()> {
    let is_wanted =
        |name: &str| only.is_empty() || only.iter().any(|prefix| name.starts_with(prefix));
    let mut entries = list::all();
    entries.retain(|entry| is_wanted(entry.module));
    ensure!(!entries.is_empty(), "no module's name starts with one of {only:?}");

    let some_modules = entries.iter().map(|entry| entry.module).filter(|_| !only.is_empty());
    let modules = split::modules(&compile::assembly(&some_modules.collect())?, &entries)?;
    let bytes: usize = modules.values().map(String::len).sum();
    let files: Files =
        modules.into_iter().map(|(module, text)| (format!("{module}.ptx"), text)).collect();

    let folder = Path::new(FOLDER);
    let mut stale = stale_files(folder, &files)?;
    stale.retain(|name| is_wanted(name));
    if check && !stale.is_empty() {
        bail!("{FOLDER} is stale ({}): run `cargo xtask build-ptx`", stale.join(", "));
    }
    for name in stale {
        match files.get(&name) {
            Some(text) => fs::write(folder.join(name), text)?,
            None => fs::remove_file(folder.join(name))?,
        }
    }
    assemble::check(folder, &entries, require_ptxas)?;
    println!("{} kernels, {} kB of PTX, up to date", entries.len(), bytes / 1000);
    Ok(())
}

/// The files that `folder` lacks, has in excess or has with other contents.
fn stale_files(folder: &Path, wanted: &Files) -> Result<Vec<String>> {
    let differs =
        |name: &&String| fs::read_to_string(folder.join(name)).ok().as_ref() != wanted.get(*name);
    let mut stale: Vec<String> = wanted.keys().filter(differs).cloned().collect();
    for file in fs::read_dir(folder)? {
        let name = file?.file_name().display().to_string();
        if !wanted.contains_key(&name) {
            stale.push(name);
        }
    }
    Ok(stale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_missing_and_leftover_files_are_stale() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["same", "changed", "leftover"] {
            fs::write(folder.path().join(name), "old").unwrap();
        }
        let wanted = [("same", "old"), ("changed", "new"), ("missing", "new")];
        let wanted = wanted.map(|(name, text)| (name.to_owned(), text.to_owned())).into();
        assert_eq!(
            stale_files(folder.path(), &wanted).unwrap(),
            ["changed", "missing", "leftover"]
        );
    }
}
