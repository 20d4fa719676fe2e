//! The output layer that is fused with its loss.

use anyhow::Result;
use fusedstep::DType;
use fusedstep::layers::{
    CrossEntropy, LinearCrossEntropy, LinearCrossEntropyBackward, LinearCrossEntropyForward,
};

use super::Rig;

/// Both passes, as an autograd calls them: the incoming gradient of 1 is on the device.
pub fn linear_cross_entropy(rig: &mut Rig<'_, '_>) -> Result<()> {
    const OP: &str = "linear-cross-entropy-both";
    for (rows, width, classes) in [(16_384, 576, 49_152), (8192, 2048, 128_256)] {
        let work = format!("{rows}x{width}x{classes} bfloat16");
        if !rig.wants(&[OP], &work) {
            continue;
        }
        let layer = LinearCrossEntropy::new(width, CrossEntropy::new(classes));
        let (x, weight) = (rig.random(rows * width, 1.0)?, rig.random(classes * width, 0.02)?);
        let (labels, dloss) =
            (rig.upload(Rig::ids(rows, classes))?, rig.upload([1_f32].into_iter())?);
        let (mut dx, mut dweight) = (rig.random(x.len(), 1.0)?, rig.random(weight.len(), 1.0)?);
        let mut loss = rig.zeros(1)?;
        let mut scratch = rig.zeros(layer.scratch_bytes(rows, DType::Bf16)?)?;
        rig.measure((OP, &work), (0, 6 * rows * width * classes), |stream| {
            let tensors =
                LinearCrossEntropyForward::new(&x, &weight, &labels, &mut loss, &mut scratch);
            layer.forward(stream, tensors.dx(&mut dx).dweight(&mut dweight))?;
            let tensors = LinearCrossEntropyBackward::new(&dloss);
            layer.backward(stream, tensors.dx(&mut dx).dweight(&mut dweight))
        })?;
    }
    Ok(())
}
