//! The pointwise losses, of `bf16` predictions and `f32` targets.

use anyhow::Result;
use fusedstep::ops::{PointwiseLoss, PointwiseLossTensors};

use super::Rig;

pub fn pointwise(rig: &mut Rig<'_, '_>) -> Result<()> {
    for (operation, kind) in [
        (PointwiseLoss::mean_squared_error(), "mse"),
        (PointwiseLoss::huber(1.0), "huber"),
        (PointwiseLoss::binary_cross_entropy_with_logits(), "bce"),
    ] {
        for (rows, width) in [(32_768, 1), (1_048_576, 16)] {
            let (work, len) = (format!("{rows}x{width} bfloat16 {kind}"), rows * width);
            if !rig.wants(&["pointwise-loss-both"], &work) {
                continue;
            }
            let (predictions, mut grad) = (rig.random(len, 1.0)?, rig.random(len, 1.0)?);
            let targets = rig.upload(Rig::ids(len, 2).map(|label| label as f32))?;
            let mut loss = rig.zeros::<f32>(1)?;
            let mut scratch = rig.zeros(operation.scratch_bytes(len)?)?;
            rig.measure(("pointwise-loss-both", &work), (4 * len, 0), |stream| {
                let tensors =
                    PointwiseLossTensors::new(&predictions, &targets, &mut loss, &mut scratch);
                operation.run(stream, tensors.grad(&mut grad))
            })?;
        }
    }
    Ok(())
}
