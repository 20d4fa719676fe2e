//! The layers of the row engine: the cross-entropy, the norms and the softmax.

use anyhow::Result;
use fusedstep::layers::{
    CrossEntropy, CrossEntropyTensors, Normalization, NormalizationBackward, NormalizationForward,
    Softmax, SoftmaxBackward, SoftmaxForward,
};

use super::Rig;

pub fn cross_entropy(rig: &mut Rig<'_, '_>) -> Result<()> {
    for (rows, classes) in [(8192, 49_152), (8192, 50_257), (4096, 128_256), (131_072, 1000)] {
        let (work, len) = (format!("{rows}x{classes} bfloat16"), rows * classes);
        if !rig.wants(&["cross-entropy-both"], &work) {
            continue;
        }
        let layer = CrossEntropy::new(classes);
        let (logits, mut grad) = (rig.random(len, 1.0)?, rig.zeros::<fusedstep::bf16>(len)?);
        let (labels, mut loss) = (rig.upload(Rig::ids(rows, classes))?, rig.zeros(1)?);
        let mut scratch = rig.zeros(layer.scratch_bytes(rows)?)?;
        rig.measure(("cross-entropy-both", &work), (2 * len, 0), |stream| {
            let tensors = CrossEntropyTensors::new(&logits, &labels, &mut loss, &mut scratch);
            layer.run(stream, tensors.grad(&mut grad))
        })?;
    }
    Ok(())
}

pub fn norms(rig: &mut Rig<'_, '_>) -> Result<()> {
    for (rows, width) in [(32_768, 576), (16_384, 4096), (524_288, 128)] {
        for (layer, name, has_bias) in [
            (Normalization::layer_norm(width), "layer-norm", true),
            (Normalization::rms_norm(width), "rms-norm", false),
        ] {
            let (work, len) = (format!("{rows}x{width} bfloat16"), rows * width);
            let [forward_op, both_op] = ["forward", "both"].map(|pass| format!("{name}-{pass}"));
            if !rig.wants(&[&forward_op, &both_op], &work) {
                continue;
            }
            let [x, dy, y, dx] = [(); 4].map(|()| rig.random(len, 1.0));
            let (x, dy, mut y, mut dx) = (x?, dy?, y?, dx?);
            let [weight, dw, bias, db] = [(); 4].map(|()| rig.random(width, 1.0));
            let (weight, mut dw) = (weight?, dw?);
            let (bias, mut db) = (has_bias.then_some(bias?), has_bias.then_some(db?));
            let mut statistics = rig.zeros(layer.statistics_len(rows))?;
            let mut scratch = rig.zeros(layer.scratch_bytes(rows)?)?;
            let mut forward = |stream: &_, statistics: &mut fusedstep::Buffer<f32>| {
                let tensors = NormalizationForward::new(&x, &mut y).statistics(statistics);
                layer.forward(stream, tensors.weight(&weight).bias(bias.as_ref()))
            };
            rig.measure((&forward_op, &work), (2 * len, 0), |stream| {
                forward(stream, &mut statistics)
            })?;
            rig.measure((&both_op, &work), (5 * len, 0), |stream| {
                forward(stream, &mut statistics)?;
                let tensors = NormalizationBackward::new(&x, &statistics, &dy).weight(&weight);
                let tensors = tensors.dx(&mut dx).dweight(&mut dw).dbias(db.as_mut());
                layer.backward(stream, tensors.scratch(&mut scratch))
            })?;
        }
    }
    Ok(())
}

pub fn softmax(rig: &mut Rig<'_, '_>) -> Result<()> {
    for (rows, width) in [(65_536, 1024), (16_384, 4096)] {
        let (work, len) = (format!("{rows}x{width} bfloat16"), rows * width);
        if !rig.wants(&["softmax-both"], &work) {
            continue;
        }
        let layer = Softmax::new(width);
        let [x, dy, y, dx] = [(); 4].map(|()| rig.random(len, 1.0));
        let (x, dy, mut y, mut dx) = (x?, dy?, y?, dx?);
        rig.measure(("softmax-both", &work), (5 * len, 0), |stream| {
            layer.forward(stream, SoftmaxForward::new(&x, &mut y))?;
            layer.backward(stream, SoftmaxBackward::new(&y, &dy, &mut dx))
        })?;
    }
    Ok(())
}
