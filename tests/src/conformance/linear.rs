//! Scaling, weighted sums and norms.

use std::iter::zip;

use anyhow::{Result, bail};
use fusedstep::ops::{Axpby, AxpbyTensors, Checked, Norm, Scale, ScaleTensors};
use fusedstep::{DType, Stream};

use super::{Case, Tensors};
use crate::AnyBuffer;

pub fn scale(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [x, out, flag] = tensors.get(["x", "out", "flag"])?;
    let scale = Scale::new(case.arg::<f64>("scale")?).overflow(flag.typed_mut()?);
    scale_into(case, stream, scale, x, out)
}

pub fn l2norm_scale(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    add_norm_outputs(case, stream, tensors)?;
    let [x, out, flag, total, each] = tensors.get(["x", "out", "flag", "total", "per_tensor"])?;
    let scale = Scale::new(case.arg::<f64>("scale")?).overflow(flag.typed_mut()?);
    let scale = scale.total_norm(total.typed_mut()?).per_tensor_norms(each.typed_mut()?);
    scale_into(case, stream, scale, x, out)
}

fn scale_into(
    case: &Case,
    stream: &Stream,
    scale: Scale<'_>,
    x: &mut AnyBuffer,
    out: &mut AnyBuffer,
) -> Result<()> {
    let list = zip(case.list(x)?, case.list(out)?).map(|(x, out)| ScaleTensors::new(x, out));
    Ok(scale.run(stream, &mut case.plan(stream)?, list)?)
}

pub fn unscale(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [g, flag] = tensors.get(["g", "flag"])?;
    let inv_scale = case.on_device(stream, "inv_scale")?;
    let list = case.list(g)?.into_iter().map(ScaleTensors::in_place);
    let unscale = Scale::new(&inv_scale).overflow(flag.typed_mut()?);
    Ok(unscale.run(stream, &mut case.plan(stream)?, list)?)
}

pub fn axpby(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let checked = match case.arg::<String>("check")?.as_str() {
        "both" => Checked::Both,
        "x" => Checked::X,
        "y" => Checked::Y,
        other => bail!("argument `check` is `{other}`"),
    };
    let [x, y, out, flag] = tensors.get(["x", "y", "out", "flag"])?;
    let list = zip(zip(case.list(x)?, case.list(y)?), case.list(out)?);
    let list = list.map(|((x, y), out)| AxpbyTensors::new(x, y, out));
    let axpby = Axpby::new(case.arg::<f64>("a")?, case.arg::<f64>("b")?);
    Ok(axpby.overflow(flag.typed_mut()?, checked).run(stream, &mut case.plan(stream)?, list)?)
}

pub fn l2norm(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    add_norm_outputs(case, stream, tensors)?;
    let [x, flag, total, each] = tensors.get(["x", "flag", "total", "per_tensor"])?;
    let (list, flag) = (case.list(x)?, flag.typed_mut()?);
    let norm = Norm::l2().total(total.typed_mut()?).per_tensor(each.typed_mut()?);
    let inv_scale;
    let norm = match case.op.as_str() {
        "l2norm_mp" => norm.skip_or_raise(flag),
        "unscale_l2norm" => {
            inv_scale = case.on_device(stream, "inv_scale")?;
            norm.overflow(flag).unscale(&inv_scale)
        }
        _ => norm.overflow(flag),
    };
    Ok(norm.run(stream, &mut case.plan(stream)?, list)?)
}

/// The outputs start at −1, which no norm can be, so one that is never written fails the case.
fn add_norm_outputs(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    tensors.insert(stream, "total", DType::F32, &[-1.0])?;
    tensors.insert(stream, "per_tensor", DType::F32, &vec![-1.0; case.lengths()?.len()])
}
