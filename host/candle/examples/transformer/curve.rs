//! Trains once with `bf16` parameters, and prints the held-out loss as CSV.

use std::fmt;

use anyhow::Result;
use candle_core::{DType, Device};
use clap::ValueEnum;
use fusedstep_candle::{Optimizer, StateFormat};

use crate::adamw;
use crate::train::Recipe;

pub const CSV_HEADER: &str = "format,seed,step,held_out_loss";

/// How the optimizer's state is stored. Others are compared with the first.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    /// Master weights and moments in f32.
    Full,
    /// A 16-bit remainder in place of each master weight.
    Remainder,
    /// That, with moments in bf16.
    Bf16Moments,
    /// An 8-bit remainder and 8-bit moments.
    EightBit,
}

impl From<Format> for StateFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Full => Self::Full,
            Format::Remainder => Self::Remainder,
            Format::Bf16Moments => Self::Bf16Moments,
            Format::EightBit => Self::EightBit,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no format is hidden").get_name())
    }
}

pub fn run(device: &Device, recipe: &Recipe, format: Format) -> Result<()> {
    let (run, _) = recipe.train(device, DType::BF16, |vars| {
        let builder = Optimizer::builder(device).group("all", adamw::settings(), vars).strict();
        Ok(builder
            .build_with(|options| options.state_format(format.into()).rounding_seed(recipe.seed))?)
    })?;
    println!("{CSV_HEADER}");
    for (step, loss) in run.curve {
        println!("{format},{},{step},{loss}", recipe.seed);
    }
    eprintln!("{format}, seed {}: {:.3?} a step", recipe.seed, run.step_time);
    Ok(())
}
