//! Updates of the loss scale.

use anyhow::Result;
use fusedstep::ops::UpdateScale;
use fusedstep::{Buffer, DType, LossScale, Stream};

use super::{Case, Tensors};

pub fn settings(case: &Case) -> Result<LossScale> {
    Ok(LossScale::dynamic()
        .initial(case.arg("init_scale")?)
        .growth_factor(case.arg("growth")?)
        .backoff_factor(case.arg("backoff")?)
        .growth_interval(case.arg("interval")?)
        .hysteresis(case.optional("hysteresis")?.unwrap_or(1)))
}

pub fn update_scale(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let policy = settings(case)?;
    let mut scale = Buffer::from_slice(stream, &[policy.initial as f32])?;
    let mut growth = Buffer::zeroed(stream, 1)?;
    let mut hysteresis = Buffer::from_slice(stream, &[policy.hysteresis as i32])?;

    let (mut scales, mut growths) = (Vec::new(), Vec::new());
    for found_inf in tensors.read(stream, "found_inf")? {
        let mut update = UpdateScale::new(policy, &mut scale, &mut growth);
        if case.op == "update_scale_hysteresis" {
            update = update.hysteresis_tracker(&mut hysteresis);
        }
        update.run(stream, &Buffer::from_slice(stream, &[i32::from(found_inf != 0.0)])?)?;
        scales.push(scale.to_vec(stream)?[0].into());
        growths.push(growth.to_vec(stream)?[0].into());
    }
    tensors.insert(stream, "scale", DType::F32, &scales)?;
    tensors.insert(stream, "growth_tracker", DType::I32, &growths)
}
