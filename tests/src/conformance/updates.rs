//! Apex's multi-tensor optimizers.

use std::iter::zip;

use anyhow::{Result, bail};
use fusedstep::State::{FirstMoment, MasterWeights, Momentum, SecondMoment, SumOfSquares};
use fusedstep::ops::{
    LambStage1, LambStage1Tensors, LambStage2, LambStage2Tensors, Step, StepTensors,
};
use fusedstep::{
    Adagrad, Adam, Algorithm, Buffer, DType, Lamb, NormType, NovoGrad, Sgd, State, Stream,
    WeightDecay,
};

use super::{Case, Tensors};

const MOMENTS: [(State, &str); 2] = [(FirstMoment, "m"), (SecondMoment, "v")];

/// What the reference does with the flag.
#[derive(Clone, Copy)]
enum FlagUse {
    Ignore,
    Skip,
    Raise,
    SkipOrRaise,
}

pub fn sgd(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let sgd = Sgd::new(case.arg("lr")?)
        .momentum(case.arg("momentum")?)
        .dampening(case.arg("dampening")?)
        .nesterov(case.switch("nesterov")?)
        .weight_decay(decay(case, case.switch("wd_after_momentum")?)?);
    let step = Step::new(sgd, if case.switch("first_run")? { 1 } else { 2 });
    let step = step.unscale(case.arg::<f64>("scale")?);
    run(case, stream, tensors, step, &[(Momentum, "buf")], FlagUse::Skip)
}

pub fn adam(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let adam = Adam::new(case.arg("lr")?)
        .betas(betas(case)?)
        .epsilon(case.arg("eps")?)
        .weight_decay(decay_by_mode(case)?)
        .bias_correction(case.switch("bias_correction")?);
    if case.op == "adam" {
        let step = Step::new(adam, case.arg::<u64>("step")?);
        return run(case, stream, tensors, step, &MOMENTS, FlagUse::Ignore);
    }
    let scalars = DeviceScalars::new(case, stream)?;
    run(case, stream, tensors, scalars.step(adam), &MOMENTS, FlagUse::Skip)
}

pub fn adagrad(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let adagrad = Adagrad::new(case.arg("lr")?).epsilon(case.arg("eps")?);
    let step = Step::new(adagrad.weight_decay(decay_by_mode(case)?), 1);
    run(case, stream, tensors, step, &[(SumOfSquares, "h")], FlagUse::Ignore)
}

pub fn novograd(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let novograd = NovoGrad::new(case.arg("lr")?)
        .betas(betas(case)?)
        .epsilon(case.arg("eps")?)
        .weight_decay(decay_by_mode(case)?)
        .bias_correction(case.switch("bias_correction")?)
        .grad_averaging(case.switch("grad_averaging")?)
        .norm_type(if case.arg::<f64>("norm_type")? == 0.0 { NormType::Max } else { NormType::L2 });
    let mut norms = tensors.take("grad_norms")?;
    let step = Step::new(novograd, case.arg::<u64>("step")?).running_norms(norms.typed_mut()?);
    run(case, stream, tensors, step, &[(FirstMoment, "m")], FlagUse::Raise)?;
    tensors.put_back("grad_norms", norms);
    Ok(())
}

pub fn lamb(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let lamb = Lamb::new(case.arg("lr")?)
        .betas(betas(case)?)
        .epsilon(case.arg("eps")?)
        .weight_decay(decay_by_mode(case)?)
        .bias_correction(case.switch("bias_correction")?)
        .grad_averaging(case.switch("grad_averaging")?)
        .always_adapt(case.switch("use_nvlamb")?);
    let norm = case.on_device(stream, "global_grad_norm")?;
    if case.op == "lamb" {
        let step = Step::new(lamb, case.arg::<u64>("step")?);
        let step = step.clip(&norm, case.arg::<f64>("max_grad_norm")?);
        return run(case, stream, tensors, step, &MOMENTS, FlagUse::Raise);
    }
    let (scalars, limit) =
        (DeviceScalars::new(case, stream)?, case.on_device(stream, "max_grad_norm")?);
    run(
        case,
        stream,
        tensors,
        scalars.step(lamb).clip(&norm, &limit),
        &MOMENTS,
        FlagUse::SkipOrRaise,
    )
}

pub fn lamb_stage1(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    MOMENTS.iter().try_for_each(|(_, role)| tensors.convert(stream, role, DType::F32))?;
    let [g, p, m, v, u, rates] = tensors.get(["g", "p", "m", "v", "u", "per_tensor_decay"])?;
    let lengths = case.lengths()?.iter().copied();
    let m = m.typed_mut()?.view_mut().split(lengths.clone())?;
    let v = v.typed_mut()?.view_mut().split(lengths)?;
    let list = zip(zip(zip(case.list(p)?, case.list(g)?), zip(m, v)), case.list(u)?);
    let list = list.map(|(((p, g), (first_moment, second_moment)), direction)| LambStage1Tensors {
        param: p.into(),
        grad: g.into(),
        first_moment,
        second_moment,
        direction,
    });

    let norm = case.on_device(stream, "global_grad_norm")?;
    let lamb = Lamb::new(0.0).betas(betas(case)?).epsilon(case.arg("eps")?);
    let step = Step::new(lamb, case.arg::<u64>("step")?)
        .per_tensor_decay(rates.typed()?)
        .clip(&norm, case.arg::<f64>("max_grad_norm")?);
    Ok(LambStage1::new(step).run(stream, &mut case.plan(stream)?, list)?)
}

pub fn lamb_stage2(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [p, u, p_norms, u_norms] = tensors.get(["p", "u", "param_norms", "update_norms"])?;
    let list = zip(case.list(p)?, case.list(u)?);
    let list = list.map(|(param, u)| LambStage2Tensors { param, direction: u.into() });
    let lamb = Lamb::new(case.arg("lr")?).weight_decay(decay(case, true)?);
    let lamb = lamb.always_adapt(case.switch("use_nvlamb")?);
    let stage = LambStage2::new(lamb, p_norms.typed()?, u_norms.typed()?);
    Ok(stage.run(stream, &mut case.plan(stream)?, list)?)
}

fn betas(case: &Case) -> Result<(f64, f64)> {
    Ok((case.arg("beta1")?, case.arg("beta2")?))
}

fn decay(case: &Case, decoupled: bool) -> Result<WeightDecay> {
    let rate = case.arg("weight_decay")?;
    Ok(if decoupled { WeightDecay::Decoupled(rate) } else { WeightDecay::L2(rate) })
}

fn decay_by_mode(case: &Case) -> Result<WeightDecay> {
    match case.arg::<i64>("mode")? {
        mode @ (0 | 1) => decay(case, mode == 1),
        other => bail!("argument `mode` is {other}"),
    }
}

/// What the capturable forms read from the device.
struct DeviceScalars {
    lr: Buffer<f32>,
    step: Buffer<i32>,
    inv_scale: Buffer<f32>,
}

impl DeviceScalars {
    fn new(case: &Case, stream: &Stream) -> Result<Self> {
        Ok(Self {
            lr: case.on_device(stream, "lr")?,
            step: Buffer::from_slice(stream, &[case.arg("step")?])?,
            inv_scale: case.on_device(stream, "inv_scale")?,
        })
    }

    fn step<A: Algorithm>(&self, algorithm: A) -> Step<'_, A> {
        Step::new(algorithm, &self.step).device_lr(&self.lr).unscale(&self.inv_scale)
    }
}

/// Runs `step` on `g`, the parameter and `states`, each of which comes with its role.
fn run<A: Algorithm>(
    case: &Case,
    stream: &Stream,
    tensors: &mut Tensors,
    step: Step<'_, A>,
    states: &[(State, &str)],
    flag_use: FlagUse,
) -> Result<()> {
    let (param, master) = match (tensors.has("copy"), tensors.has("master")) {
        (true, _) => ("copy", Some((MasterWeights, "p"))),
        (false, has_master) => ("p", has_master.then_some((MasterWeights, "master"))),
    };
    let state_type = if tensors.dtype(param)? == DType::F64 { DType::F64 } else { DType::F32 };
    let mut taken = Vec::new();
    for &(state, role) in states.iter().chain(&master) {
        tensors.convert(stream, role, state_type)?;
        taken.push((state, role, tensors.take(role)?));
    }

    let raised = tensors.read(stream, "flag")? != [0.0];
    let [p, g, flag] = tensors.get([param, "g", "flag"])?;
    let step = match flag_use {
        FlagUse::Skip => step.skip_if(flag.typed()?),
        FlagUse::Ignore => step,
        // `skip_or_raise` would skip where the reference does not, and the flag is already raised.
        FlagUse::Raise if raised => step,
        FlagUse::Raise | FlagUse::SkipOrRaise => step.skip_or_raise(flag.typed_mut()?),
    };
    let mut list: Vec<_> =
        zip(case.list(p)?, case.list(g)?).map(|(p, g)| StepTensors::new(p, g)).collect();
    for (state, _, buffer) in &mut taken {
        list =
            zip(list, case.list(buffer)?).map(|(entry, part)| entry.state(*state, part)).collect();
    }
    step.run(stream, &mut case.plan(stream)?, list)?;
    taken.into_iter().for_each(|(_, role, buffer)| tensors.put_back(role, buffer));
    Ok(())
}
