//! Assembles the PTX with ptxas, to report registers and refuse local memory.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fusedstep_kernels::kernel::{Entry, Target};

use crate::tools;

/// The oldest supported GPU and the one that the kernels are tuned on, and with `consumer_cards` also
/// those whose registers ptxas allots differently.
fn architectures(target: Target, consumer_cards: bool) -> &'static [&'static str] {
    match target {
        Target::Portable if consumer_cards => &["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"],
        Target::Portable => &["sm_80", "sm_90"],
        Target::Hopper => &["sm_90a"],
    }
}

const MISSING: &str = "ptxas is not installed, so registers and spills are unchecked: \
    run `.ci/install`, or put the CUDA toolkit's bin folder on PATH";

#[derive(Debug, PartialEq)]
struct Usage {
    kernel: String,
    registers: u32,
    /// The stack frame and spills together.
    local_bytes: u32,
}

pub fn check(folder: &Path, entries: &[&Entry], required: bool) -> Result<()> {
    let Some(ptxas) = tools::cuda_program("ptxas") else {
        ensure!(!required, MISSING);
        eprintln!("warning: {MISSING}");
        return Ok(());
    };
    let mut offenders = Vec::new();
    println!("{:<36} registers", "kernel");
    for entries in entries.chunk_by(|a, b| a.module == b.module) {
        let (module, architectures) =
            (entries[0].module, architectures(entries[0].bounds.target, required));
        let reports =
            architectures.iter().map(|architecture| assemble(&ptxas, folder, module, architecture));
        let usages = reports.collect::<Result<Vec<_>>>()?;
        for entry in entries {
            let mut line = format!("{:<36}", entry.name);
            for (architecture, usages) in architectures.iter().zip(&usages) {
                let usage = usages.iter().find(|usage| usage.kernel == entry.name);
                let usage =
                    usage.with_context(|| format!("ptxas did not report `{}`", entry.name))?;
                line += &format!(" {} on {architecture}", usage.registers);
                if usage.local_bytes != 0 {
                    offenders.push(format!(
                        "{} ({} bytes on {architecture})",
                        entry.name, usage.local_bytes
                    ));
                }
            }
            println!("{line}");
        }
    }
    ensure!(
        offenders.is_empty(),
        "these kernels spill or have a stack frame: {}",
        offenders.join(", ")
    );
    Ok(())
}

/// Leaves the cubin in `target/gpu`, with the PTX and the report that it came from, and so runs
/// ptxas only on modules that have changed.
fn assemble(ptxas: &Path, folder: &Path, module: &str, architecture: &str) -> Result<Vec<Usage>> {
    let source = folder.join(format!("{module}.ptx"));
    let output = |extension| format!("target/gpu/{module}.{architecture}.{extension}");
    if fs::read(output("ptx")).ok() != Some(fs::read(&source)?) {
        let result = Command::new(ptxas)
            .args(["--verbose", "--gpu-name", architecture, "--output-file", &output("cubin")])
            .arg(&source)
            .output()?;
        let report = String::from_utf8_lossy(&result.stderr);
        ensure!(result.status.success(), "ptxas rejects `{module}`:\n{report}");
        ensure!(
            !report.contains("serialized"),
            "ptxas makes `{module}` wait for each product:\n{report}"
        );
        fs::write(output("txt"), report.as_bytes())?;
        fs::copy(&source, output("ptx"))?;
    }
    parse(&fs::read_to_string(output("txt"))?)
}

fn parse(report: &str) -> Result<Vec<Usage>> {
    let parse_kernel = |section: &str| {
        let number_before = |label: &str| {
            section.split_once(label)?.0.split_whitespace().last()?.parse::<u32>().ok()
        };
        let local = ["bytes stack frame", "bytes spill stores", "bytes spill loads"];
        Some(Usage {
            kernel: section.split_once('\'')?.0.to_owned(),
            registers: number_before("registers")?,
            local_bytes: local.into_iter().map(number_before).sum::<Option<u32>>()?,
        })
    };
    let sections = report.split("Compiling entry function '").skip(1);
    sections
        .map(|section| parse_kernel(section).context("ptxas's report has an unknown form"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spills_are_read_from_the_report() {
        let report = "ptxas info : Compiling entry function 'k' for 'sm_90'\n\
            16 bytes stack frame, 8 bytes spill stores, 4 bytes spill loads\n\
            ptxas info : Used 40 registers, used 0 barriers";
        let expected = Usage { kernel: "k".into(), registers: 40, local_bytes: 28 };
        assert_eq!(parse(report).unwrap(), [expected]);
    }
}
