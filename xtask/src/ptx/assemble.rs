//! Assembles the PTX with ptxas, to report registers and refuse local memory.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fusedstep_kernels::list;

use crate::tools;

/// The oldest supported GPU, and the one that the kernels are tuned on.
const ARCHITECTURES: [&str; 2] = ["sm_80", "sm_90"];

const MISSING: &str = "ptxas is not installed, so registers and spills are unchecked: \
    run `.ci/install`, or put the CUDA toolkit's bin folder on PATH";

#[derive(Debug, PartialEq)]
struct Usage {
    kernel: String,
    registers: u32,
    /// The stack frame and spills together.
    local_bytes: u32,
}

pub fn check(folder: &Path, required: bool) -> Result<()> {
    let Some(ptxas) = tools::cuda_program("ptxas") else {
        ensure!(!required, MISSING);
        eprintln!("warning: {MISSING}");
        return Ok(());
    };
    let mut offenders = Vec::new();
    println!("{:<32} registers on {}", "kernel", ARCHITECTURES.join(", "));
    for module in list::ALL.iter().map(|entry| entry.module).collect::<BTreeSet<_>>() {
        let mut usages = Vec::new();
        for architecture in ARCHITECTURES {
            let result = Command::new(&ptxas)
                .args(["--verbose", "--gpu-name", architecture, "--output-file"])
                .arg(format!("target/gpu/{module}.{architecture}.cubin"))
                .arg(folder.join(format!("{module}.ptx")))
                .output()?;
            let report = String::from_utf8_lossy(&result.stderr);
            ensure!(result.status.success(), "ptxas rejects `{module}`:\n{report}");
            usages.extend(parse(&report)?);
        }
        for entry in list::ALL.iter().filter(|entry| entry.module == module) {
            let of_kernel = || usages.iter().filter(|usage| usage.kernel == entry.name);
            let registers: Vec<_> = of_kernel().map(|usage| usage.registers.to_string()).collect();
            ensure!(
                registers.len() == ARCHITECTURES.len(),
                "ptxas did not report `{}`",
                entry.name
            );
            println!("{:<32} {}", entry.name, registers.join(", "));
            if let Some(usage) = of_kernel().find(|usage| usage.local_bytes != 0) {
                offenders.push(format!("{} ({} bytes)", entry.name, usage.local_bytes));
            }
        }
    }
    ensure!(
        offenders.is_empty(),
        "these kernels spill or have a stack frame: {}",
        offenders.join(", ")
    );
    Ok(())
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
