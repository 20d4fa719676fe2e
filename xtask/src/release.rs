//! `cargo xtask check-release`: builds the last release's tests, examples and benchmark against
//! today's library. They are programs written for that release, so they must compile and pass.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::tools;

/// The commit of version 0.1.0.
const RELEASE: &str = "f3e88ffd268cb4a80feeb92b64be5e318add1586";

/// A workspace of the release's programs, with no library of its own.
const FOLDER: &str = "target/last-release";

/// What is taken from the release.
const PROGRAMS: [&str; 6] =
    ["Cargo.toml", "bench", "tests", "host/examples", "host/candle/examples", "host/candle/tests"];

/// The parts of the release's suite that take most of its time. Today's suite has the same tests.
const SLOW_TESTS: [&str; 4] = ["mlp::", "weight_norm::", "huge::", "_long"];

/// The one test of the release that no longer holds. It marks a file as version 2 to stand for a
/// version from the future, and today's library reads version 2. Today's suite has it with version 3.
const OUTDATED_TEST: &str = "--skip=a_newer_version_is_named_whatever_its_record_holds";

const LIBRARY: [&str; 3] =
    ["--package=fusedstep-tests", "--package=fusedstep-bench", "--package=release-examples"];
const ADAPTER: &str = "--package=release-adapter";

/// With `all`, it runs every other test of the release, the adapter's included.
pub fn check(all: bool) -> Result<()> {
    extract()?;
    let run = |mut cargo: Command, arguments: &[&[&str]]| {
        // Today's target folder already has most of the dependencies.
        cargo.current_dir(FOLDER).env("CARGO_TARGET_DIR", tools::root().join("target"));
        tools::run(cargo.args(arguments.concat()))
    };
    let type_check = &["check", "--quiet", "--all-targets", "--all-features"];
    run(tools::cargo_with_cuda(), &[type_check, &LIBRARY])?;
    run(tools::cargo_with_empty_nvcc(), &[type_check, &[ADAPTER]])?;
    println!("the release's programs compile, with every feature");

    let (suite, mut cargo) =
        (&["test", "--quiet", "--test=suite", LIBRARY[0], "--", OUTDATED_TEST], tools::cargo());
    if all {
        run(cargo, &[suite])?;
        return run(tools::cargo(), &[&["test", "--quiet", "--tests", ADAPTER]]);
    }
    cargo.env("PROPTEST_CASES", "4");
    run(cargo, &[suite, SLOW_TESTS.map(|name| ["--skip", name]).as_flattened()])
}

fn extract() -> Result<()> {
    let mut find = Command::new("git");
    ensure!(
        find.args(["cat-file", "-e", RELEASE]).stderr(Stdio::null()).status()?.success(),
        "this checkout lacks the last release's commit, {RELEASE}: run `git fetch --unshallow`, or \
         clone the repository with its history"
    );
    let folder = Path::new(FOLDER);
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    let archive = format!("{FOLDER}/source.tar");
    tools::run(
        Command::new("git").args(["archive", "--output", &archive, RELEASE]).args(PROGRAMS),
    )?;
    tools::run(Command::new("tar").args(["-xf", &archive, "-C", FOLDER]))?;

    // The two libraries' folders become packages that have only their tests and examples.
    fs::copy("xtask/release/examples.toml", folder.join("host/Cargo.toml"))?;
    fs::copy("xtask/release/adapter.toml", folder.join("host/candle/Cargo.toml"))?;
    fs::copy("Cargo.lock", folder.join("Cargo.lock"))?;
    let manifest = fs::read_to_string(folder.join("Cargo.toml"))?;
    let manifest =
        manifest.replace("\"kernels-gpu\", \"host\"", "\"host\"").replace(", \"xtask\"", "");
    let manifest = manifest.replace("path = \"", "path = \"../../");
    Ok(fs::write(folder.join("Cargo.toml"), manifest)?)
}
