//! Runs a folder of recorded cases: `conformance DIR`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use fusedstep::Stream;
use fusedstep_tests::conformance::Folder;

fn main() -> ExitCode {
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Whether every case passed.
fn run() -> Result<bool> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(Into::into).collect();
    let [folder] = &arguments[..] else { bail!("usage: conformance DIR") };
    let read = |name| {
        let path = folder.join(name);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let (cases, tensors) = (read("cases.json")?, read("tensors.safetensors")?);
    let folder = Folder::parse(&cases, &tensors)?;

    let device = fusedstep_tests::open_device()?;
    println!("running on {device}");
    let summary = folder.run(&Stream::new(&device)?);
    println!("{summary}");
    Ok(summary.failures.is_empty())
}
