//! Compact state, which reaches the adapter as an option.

use candle_core::{DType, Device, Var};
use fusedstep_candle::{Adam, LossScale, Optimizer, StateFormat};

use crate::support::*;

const RATE: f64 = 1e-3;

/// The length ends in the middle of a block.
fn start(device: &Device, format: StateFormat) -> Outcome<([Var; 1], Optimizer<Adam>)> {
    let vars = [Var::from_tensor(&wave(75, 0, DType::BF16, device)?)?];
    let builder = Optimizer::builder(device).group("all", Adam::adamw(RATE), named(&vars));
    let optimizer = builder.build_with(|options| {
        options.state_format(format).loss_scale(LossScale::fixed(4.0)).clip_global_norm(1.0)
    })?;
    Ok((vars, optimizer))
}

/// Returns the master weights.
fn train(vars: &[Var], optimizer: &mut Optimizer<Adam>, steps: usize) -> Outcome<Vec<f32>> {
    for _ in 0..steps {
        optimizer.step(&wave_grads(vars, 0)?)?;
    }
    Ok(optimizer.read_master("a")?)
}

#[test]
fn every_format_follows_full_state_and_resumes_exactly() -> Outcome {
    on_each_device(|device| {
        let (vars, mut optimizer) = start(device, StateFormat::Full)?;
        let full = train(&vars, &mut optimizer, 6)?;
        // Each weight moves by the rate in each step. A tolerance is a share of that distance.
        for (format, tolerance) in [
            (StateFormat::Remainder, 0.0),
            (StateFormat::Bf16Moments, 0.02),
            (StateFormat::EightBit, 0.25),
        ] {
            let file = tempfile::NamedTempFile::new()?;
            let (vars, mut optimizer) = start(device, format)?;
            assert_eq!(optimizer.inner().state_format(), format);
            train(&vars, &mut optimizer, 3)?;
            optimizer.save(&file)?;
            let (copies, mut resumed) = start(device, format)?;
            resumed.load(&file)?;
            copies[0].set(&vars[0])?;

            let masters = train(&vars, &mut optimizer, 3)?;
            assert_eq!(train(&copies, &mut resumed, 3)?, masters);
            let gap = masters.iter().zip(&full).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(f64::from(gap) <= tolerance * 6.0 * RATE, "{format:?} is off by {gap}");
        }
        Ok(())
    })
}

#[test]
fn a_checkpoint_converts_to_another_format() -> Outcome {
    on_each_device(|device| {
        let file = tempfile::NamedTempFile::new()?;
        let (vars, mut compact) = start(device, StateFormat::Remainder)?;
        train(&vars, &mut compact, 3)?;
        compact.save(&file)?;

        let (copies, mut full) = start(device, StateFormat::Full)?;
        copies[0].set(&vars[0])?;
        assert_says(full.load(&file), &["load_converting"]);
        full.load_converting(&file)?;
        assert_eq!(train(&copies, &mut full, 3)?, train(&vars, &mut compact, 3)?);
        assert_says(full.read_master("b"), &["no variable named `b`"]);
        Ok(())
    })
}
