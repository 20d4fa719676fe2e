//! Several steps of `torch.optim` with `GradScaler` and `clip_grad_norm_`.

use std::iter::zip;

use anyhow::{Result, bail, ensure};
use fusedstep::{Adagrad, Adam, Algorithm, DType, Optimizer, Sgd, Stream, Update, WeightDecay};

use super::{Case, Tensors, loss_scale};
use crate::AnyBuffer;

/// Arguments that are left out take PyTorch's defaults.
pub fn train(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let (lr, maximize) = (case.arg("lr")?, case.switch("maximize")?);
    let number = |name, default| anyhow::Ok(case.optional(name)?.unwrap_or(default));
    let l2 = WeightDecay::L2(number("weight_decay", 0.0)?);
    match case.arg::<String>("optimizer")?.as_str() {
        name @ ("adam" | "adamw") => {
            let decoupled = WeightDecay::Decoupled(number("weight_decay", 0.01)?);
            let adam = Adam::new(lr)
                .betas(case.optional("betas")?.unwrap_or((0.9, 0.999)))
                .epsilon(number("eps", 1e-8)?)
                .weight_decay(if name == "adamw" { decoupled } else { l2 })
                .amsgrad(case.switch("amsgrad")?);
            steps(case, stream, tensors, adam.maximize(maximize))
        }
        "sgd" => {
            let sgd = Sgd::new(lr)
                .momentum(number("momentum", 0.0)?)
                .dampening(number("dampening", 0.0)?)
                .nesterov(case.switch("nesterov")?);
            steps(case, stream, tensors, sgd.weight_decay(l2).maximize(maximize))
        }
        "adagrad" => {
            let adagrad = Adagrad::new(lr).epsilon(number("eps", 1e-10)?);
            steps(case, stream, tensors, adagrad.weight_decay(l2).maximize(maximize))
        }
        other => bail!("unknown optimizer `{other}`"),
    }
}

fn steps<A: Algorithm>(
    case: &Case,
    stream: &Stream,
    tensors: &mut Tensors,
    settings: A,
) -> Result<()> {
    let &[steps, width] = tensors.shape("grads")? else { bail!("`grads` is not a matrix") };
    let count = case.lengths()?.len();
    ensure!(tensors.shape("has_grad")? == [steps, count], "`has_grad` is not {steps} by {count}");
    let (grads, has_grad) = (tensors.read(stream, "grads")?, tensors.read(stream, "has_grad")?);
    let grad_type = tensors.dtype("grads")?;

    let [p] = tensors.get(["p"])?;
    let named = case.list(p)?.into_iter().enumerate().map(|(index, p)| (index.to_string(), p));
    let mut optimizer = Optimizer::builder(stream)
        .group("all", settings, named)
        .loss_scale(loss_scale::settings(case)?)
        .clip_global_norm(case.optional::<f64>("max_norm")?)
        .build()?;

    let (mut scales, mut norms) = (Vec::new(), Vec::new());
    for step in 0..steps {
        let mut row = AnyBuffer::new(stream, grad_type, &grads[step * width..][..width])?;
        let updates = zip(zip(case.list(p)?, case.list(&mut row)?), &has_grad[step * count..]);
        let updates = updates.map(|((p, g), &has_grad)| match has_grad != 0.0 {
            true => Update::new(p, g),
            false => Update::without_grad(p),
        });
        optimizer.step(stream, updates)?;
        let report = optimizer.wait_report(stream)?;
        scales.push(report.loss_scale.into());
        norms.push(report.grad_norm.into());
    }
    tensors.insert(stream, "scale", DType::F32, &scales)?;
    tensors.insert(stream, "grad_norm", DType::F32, &norms)
}
