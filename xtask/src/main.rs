//! The workspace's chores.

mod artifacts;
mod bench;
mod bundle;
mod conformance;
mod imports;
mod package;
mod ptx;
mod release;
mod tools;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// The chores of the fusedstep workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Time fusedstep beside PyTorch on a GPU, and write the results with a table and a chart.
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Build the GPU tests, benchmark and examples into bundle/, for a machine with no Rust.
    Bundle {
        /// Build the candle adapter's tests and example into bundle-candle/ instead. Needs nvcc.
        #[arg(long)]
        candle: bool,
        /// Build the tch adapter's tests and examples into bundle-tch/ instead.
        #[arg(long, conflicts_with = "candle")]
        tch: bool,
    },
    /// Compile the kernels to the PTX in kernels-gpu/ptx, and check it with ptxas if that is installed.
    BuildPtx {
        /// Write nothing, and fail if the committed PTX is stale.
        #[arg(long)]
        check: bool,
        /// Fail if ptxas is missing, and assemble for the consumer cards too, as CI does.
        #[arg(long)]
        require_ptxas: bool,
        /// Build only the modules whose names start with one of these, which is much quicker.
        #[arg(long, num_args = 1.., value_name = "PREFIX")]
        only: Vec<String>,
    },
    /// Look for files that import each other, and for what the code map says a folder must not know.
    CheckImports,
    /// Build the last release's tests and examples against today's library, and run the quick ones.
    CheckRelease {
        /// Run all its tests, the candle adapter's included.
        #[arg(long)]
        all: bool,
    },
    /// Run clippy on the kernels as they are compiled for the GPU.
    ClippyPtx,
    /// Run a folder of recorded cases, in the format of tests/conformance.
    Conformance(conformance::Options),
    /// Pack the published crates, run a new program against them, and check the sizes of both.
    Package,
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<()> {
    let caller = std::env::current_dir()?;
    std::env::set_current_dir(tools::root())?;
    match Chore::parse() {
        Chore::Bench { arguments } => bench::run(&arguments, &caller),
        Chore::Bundle { candle: true, .. } => bundle::candle(),
        Chore::Bundle { tch: true, .. } => bundle::tch(),
        Chore::Bundle { .. } => bundle::library(),
        Chore::BuildPtx { check, require_ptxas, only } => ptx::build(check, require_ptxas, &only),
        Chore::CheckImports => imports::check(),
        Chore::CheckRelease { all } => release::check(all),
        Chore::ClippyPtx => ptx::compile::clippy(),
        Chore::Conformance(options) => conformance::run(&caller, &options),
        Chore::Package => package::check(),
    }
}
