//! Times fusedstep on a GPU, by the same method as `peers.py`.

mod data;
mod host;
mod multi;
mod timer;
mod weight_norm;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use fusedstep::{Device, Stream};

use crate::timer::Timer;

#[derive(Parser)]
struct Arguments {
    /// The JSON file to write.
    out: PathBuf,
    /// What to measure. By default, everything.
    parts: Vec<Part>,
    /// Only workloads whose names contain one of these.
    #[arg(long, num_args = 1..)]
    works: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Part {
    /// The multi-tensor operations and the whole step.
    Multi,
    /// Queueing time, memory overhead and start-up.
    Host,
    /// Weight norm on the shapes that the peers run.
    WeightNorm,
    /// Weight norm on row lengths and column counts from 1 to 2²².
    WeightNormSweep,
}

fn main() -> Result<()> {
    if std::env::var_os(host::COLD_START_CHILD).is_some() {
        return host::cold_start_child();
    }
    let arguments = Arguments::parse();
    let wanted = |part| arguments.parts.is_empty() || arguments.parts.contains(&part);
    let stream = Stream::new(&Device::cuda(0)?)?;
    println!("{}", stream.device());
    let mut timer = Timer::new(&stream, arguments.out.clone(), arguments.works.clone())?;
    if wanted(Part::Multi) {
        multi::run(&mut timer)?;
    }
    if wanted(Part::WeightNorm) {
        weight_norm::shapes(&mut timer)?;
    }
    if wanted(Part::WeightNormSweep) {
        weight_norm::sweep(&mut timer)?;
    }
    if wanted(Part::Host) {
        host::run(&mut timer)?;
    }
    Ok(())
}
