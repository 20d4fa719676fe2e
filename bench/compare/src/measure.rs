//! Runs `bench`, and `peers.py` after it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;

const OUR_PARTS: &[&str] = &["multi", "host", "weight_norm", "weight_norm_sweep"];
/// The peers' parts that take seconds, and so run by default.
const QUICK_PARTS: &[&str] = &["multi", "weight_norm"];
const REQUESTED_PARTS: &[&str] = &["weight_norm_compile", "adam_compile", "mlp"];

#[derive(Args)]
pub struct Options {
    /// What to measure. By default all of fusedstep, and the peers that need no compiling.
    #[arg(long, num_args = 1..)]
    #[arg(value_parser = PossibleValuesParser::new([OUR_PARTS, REQUESTED_PARTS].concat()))]
    parts: Vec<String>,
    /// Only these models of workloads.txt.
    #[arg(long, num_args = 1..)]
    works: Vec<String>,
    /// Leave out PyTorch and Apex.
    #[arg(long)]
    no_peers: bool,
    /// Where peers.py is.
    #[arg(long, hide = true, default_value = "peers.py")]
    script: PathBuf,
}

impl Options {
    fn among(&self, known: &[&str]) -> Vec<&str> {
        self.parts.iter().map(String::as_str).filter(|part| known.contains(part)).collect()
    }

    /// The parts for `bench`, which takes none to mean all. `None` if it has nothing to do.
    fn our_parts(&self) -> Option<Vec<&str>> {
        Some(self.among(OUR_PARTS)).filter(|ours| !ours.is_empty() || self.parts.is_empty())
    }

    fn peer_parts(&self) -> Option<Vec<&str>> {
        let parts = match self.parts.is_empty() {
            true => QUICK_PARTS.to_vec(),
            false => self.among(&[QUICK_PARTS, REQUESTED_PARTS].concat()),
        };
        Some(parts).filter(|parts| !parts.is_empty() && !self.no_peers)
    }

    fn finish(&self, command: &mut Command) -> Result<()> {
        if !self.works.is_empty() {
            command.arg("--works").args(&self.works);
        }
        let program = command.get_program().display().to_string();
        let status = command.status().with_context(|| format!("could not start `{program}`"))?;
        ensure!(status.success(), "`{program}` failed ({status})");
        Ok(())
    }
}

/// The files of rows that were written in `out`, and whether every program succeeded.
pub fn run(options: &Options, out: &Path) -> (Vec<PathBuf>, Result<()>) {
    let files = ["fusedstep.json", "peers.json"].map(|name| out.join(name));
    // What an interrupted run left must not pass for this one's.
    files.iter().for_each(|file| drop(fs::remove_file(file)));
    let outcome = ours(options, &files[0]).and_then(|()| peers(options, &files[1]));
    (files.into_iter().filter(|file| file.exists()).collect(), outcome)
}

fn ours(options: &Options, file: &Path) -> Result<()> {
    let Some(parts) = options.our_parts() else { return Ok(()) };
    let bench = env::current_exe()?.with_file_name(format!("bench{}", env::consts::EXE_SUFFIX));
    let outcome = options.finish(Command::new(bench).arg(file).args(parts));
    outcome.context("the benchmark did not finish; it needs an NVIDIA GPU and its driver")
}

fn peers(options: &Options, file: &Path) -> Result<()> {
    let Some(parts) = options.peer_parts() else { return Ok(()) };
    let import =
        Command::new("python3").args(["-c", "import torch"]).stderr(Stdio::null()).status();
    if !import.is_ok_and(|status| status.success()) {
        println!("python3 cannot import torch, so no peer is timed: `pip install torch` adds it");
        return Ok(());
    }
    let mut python = Command::new("python3");
    options.finish(python.arg(&options.script).arg(file).arg("--parts").args(parts))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(parts: &[&str]) -> Options {
        let parts = parts.iter().map(ToString::to_string).collect();
        Options { parts, works: vec![], no_peers: false, script: PathBuf::new() }
    }

    #[test]
    fn each_program_gets_only_its_own_parts() {
        let mixed = options(&["host", "multi", "adam_compile"]);
        assert_eq!(mixed.our_parts().unwrap(), ["host", "multi"]);
        assert_eq!(mixed.peer_parts().unwrap(), ["multi", "adam_compile"]);
        assert_eq!(options(&["host"]).peer_parts(), None);
        assert_eq!(options(&["adam_compile"]).our_parts(), None);
        assert_eq!(options(&[]).our_parts(), Some(vec![]));
    }
}
