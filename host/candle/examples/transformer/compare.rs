//! Trains twice in `f32`, with candle's AdamW and with ours, and checks that the curves agree.

use anyhow::{Result, ensure};
use candle_core::{DType, Device};

use crate::train::{Recipe, Run};
use crate::{adamw, memory};

/// The two round differently, and training amplifies that.
const TOLERANCE: f32 = 2e-3;

pub fn run(device: &Device, recipe: &Recipe) -> Result<()> {
    let (theirs, _) = recipe.train(device, DType::F32, adamw::from_candle)?;
    let (ours, optimizer) =
        recipe.train(device, DType::F32, |vars| adamw::from_fusedstep(device, vars))?;

    println!("{} parameters; held-out loss in nats for each character", ours.parameters);
    println!("{:>12}{:>14}{:>14}", "step", "candle", "fusedstep");
    for ((step, theirs), (_, ours)) in theirs.curve.iter().zip(&ours.curve) {
        println!("{step:>12}{theirs:>14.5}{ours:>14.5}");
    }
    println!("{:>12}{:>14.3?}{:>14.3?}", "whole step", theirs.step_time, ours.step_time);
    println!(
        "{:>12}{:>14}{:>14}",
        "peak memory",
        memory::describe(theirs.candle_peak_bytes, 0),
        memory::describe(ours.candle_peak_bytes, adamw::state_bytes(&optimizer)),
    );
    let gap = largest_gap(&theirs, &ours);
    ensure!(gap <= TOLERANCE, "the curves differ by {gap:.1e} of the loss, over {TOLERANCE:.0e}");
    println!("the curves agree to {gap:.1e} of the loss");
    Ok(())
}

fn largest_gap(a: &Run, b: &Run) -> f32 {
    a.curve.iter().zip(&b.curve).map(|((_, a), (_, b))| (a - b).abs() / a).fold(0.0, f32::max)
}

#[cfg(test)]
mod tests {
    use fusedstep_candle::{Optimizer, WeightDecay};

    use super::*;

    #[test]
    fn the_curves_agree_and_would_not_without_weight_decay() -> Result<()> {
        const SHORT_RUN_TOLERANCE: f32 = 1e-5;
        let device = &crate::open_device()?;
        let recipe =
            Recipe { steps: 30, every: 15, seed: 1, layers: 1, heads: 1, context: 8, batch: 4 };
        let (theirs, _) = recipe.train(device, DType::F32, adamw::from_candle)?;
        let (ours, _) =
            recipe.train(device, DType::F32, |vars| adamw::from_fusedstep(device, vars))?;
        let [(0, first), (15, _), (30, last)] = ours.curve[..] else { panic!("{:?}", ours.curve) };
        assert!(last < 0.85 * first, "{:?}", ours.curve);
        assert!(
            largest_gap(&theirs, &ours) < SHORT_RUN_TOLERANCE,
            "{:?}",
            (theirs.curve, ours.curve)
        );

        let undecayed = adamw::settings().weight_decay(WeightDecay::L2(0.0));
        let (other, _) = recipe.train(device, DType::F32, |vars| {
            Ok(Optimizer::builder(device).group("all", undecayed, vars).strict().build()?)
        })?;
        assert!(largest_gap(&theirs, &other) > 10.0 * SHORT_RUN_TOLERANCE);
        Ok(())
    }
}
