//! The multi-tensor operations and the whole mixed-precision step, with the peers' arguments.

use anyhow::{Result, ensure};
use fusedstep::ops::{Axpby, AxpbyTensors, Checked, Norm, Scale, ScaleTensors, Step, StepTensors};
use fusedstep::{
    Adagrad, Adam, Algorithm, Buffer, Float, Lamb, Lion, LossScale, NovoGrad, Optimizer,
    OptimizerBuilder, Plan, Sgd, State, StateFormat, Stream, Update, WeightDecay, bf16, f16,
};

use crate::data::workloads;
use crate::timer::{Case, Timer};

pub fn run(timer: &mut Timer<'_>) -> Result<()> {
    for (work, lengths) in workloads()? {
        if timer.wants(work) {
            let elements: usize = lengths.iter().sum();
            let unroll = if elements > 200_000_000 { 1 } else { 4 };
            let case =
                |op, bytes_each: usize| Case { work, op, bytes: bytes_each * elements, unroll };
            whole_step::<f32>(timer, case("amp-step-f32", 32), &lengths, |builder| builder)?;
            whole_step::<f16>(timer, case("amp-step-f16", 30), &lengths, |builder| builder)?;
            for (op, bytes_each, format) in [
                ("amp-step-remainder", 28, StateFormat::Remainder),
                ("amp-step-bf16-moments", 20, StateFormat::Bf16Moments),
                ("amp-step-8bit", 14, StateFormat::EightBit),
            ] {
                whole_step::<bf16>(timer, case(op, bytes_each), &lengths, |builder| {
                    builder.state_format(format)
                })?;
            }
            // The average adds a read and a write of an `f32` to the step without it.
            whole_step::<f16>(timer, case("amp-step-average", 38), &lengths, |builder| {
                builder.moving_average(0.999)
            })?;
            operations(timer, case, &lengths)?;
        }
    }
    Ok(())
}

/// AdamW with dynamic loss scaling and clipping.
pub fn amp_optimizer<T: Float>(
    stream: &Stream,
    params: &[Buffer<T>],
    format: StateFormat,
) -> fusedstep::Result<Optimizer<Adam>> {
    amp_builder(stream, params).state_format(format).build()
}

fn amp_builder<'a, T: Float>(
    stream: &'a Stream,
    params: &'a [Buffer<T>],
) -> OptimizerBuilder<'a, Adam> {
    let named = params.iter().enumerate().map(|(index, param)| (index.to_string(), param));
    Optimizer::builder(stream)
        .group("all", Adam::adamw(1e-3), named)
        .loss_scale(LossScale::dynamic().initial(1.0))
        .clip_global_norm(1.0)
}

fn whole_step<T: Float>(
    timer: &mut Timer<'_>,
    case: Case<'_>,
    lengths: &[usize],
    options: impl FnOnce(OptimizerBuilder<'_, Adam>) -> OptimizerBuilder<'_, Adam>,
) -> Result<()> {
    let mut params = timer.pool.tensors::<T>(timer.stream, lengths)?;
    let grads = timer.pool.tensors::<T>(timer.stream, lengths)?;
    let mut optimizer = options(amp_builder(timer.stream, &params)).build()?;
    timer.measure(case, |stream| {
        optimizer.step(stream, params.iter_mut().zip(&grads).map(|(p, g)| Update::new(p, g)))
    })?;
    let report = optimizer.wait_report(timer.stream)?;
    ensure!(report.step > 0 && report.skipped_steps == 0, "skipped steps were timed: {report:?}");
    Ok(())
}

struct Model {
    plan: Plan,
    grads: Vec<Buffer<f32>>,
    params: Vec<Buffer<f32>>,
    states: [Vec<Buffer<f32>>; 2],
}

impl Model {
    /// Runs `step`, giving each parameter the states that `kinds` names.
    fn step<A: Algorithm>(
        &mut self,
        stream: &Stream,
        step: Step<'_, A>,
        kinds: &[State],
    ) -> fusedstep::Result<()> {
        let [first, second] = &mut self.states;
        let rows = self.params.iter_mut().zip(&self.grads).zip(first.iter_mut().zip(second));
        let tensors = rows.map(|((param, grad), (first, second))| {
            let states = kinds.iter().zip([first, second]);
            states.fold(StepTensors::new(param, grad), |tensors, (&kind, state)| {
                tensors.state(kind, state)
            })
        });
        step.run(stream, &mut self.plan, tensors)
    }
}

fn operations<'a>(
    timer: &mut Timer<'_>,
    case: impl Fn(&'a str, usize) -> Case<'a>,
    lengths: &[usize],
) -> Result<()> {
    let stream = timer.stream;
    let list = || timer.pool.tensors::<f32>(stream, lengths);
    let mut model = Model {
        plan: Plan::new(stream, lengths.to_vec())?,
        grads: list()?,
        params: list()?,
        states: [list()?, list()?],
    };
    let half_grads = timer.pool.tensors::<f16>(stream, lengths)?;
    let (mut flag, mut total) = (Buffer::zeroed(stream, 1)?, Buffer::zeroed(stream, 1)?);
    let mut norms = Buffer::zeroed(stream, lengths.len())?;

    let Model { plan, grads, params, states } = &mut model;
    timer.measure(case("unscale", 8), |stream| {
        Scale::new(1.0).overflow(&mut flag).run(
            stream,
            plan,
            grads.iter_mut().map(ScaleTensors::in_place),
        )
    })?;
    timer.measure(case("axpby", 12), |stream| {
        let rows = grads.iter().zip(&*params).zip(&mut states[0]);
        let tensors = rows.map(|((x, y), out)| AxpbyTensors::new(x, y, out));
        Axpby::new(0.5, 0.5).overflow(&mut flag, Checked::Both).run(stream, plan, tensors)
    })?;
    timer.measure(case("l2norm", 4), |stream| {
        Norm::l2()
            .total(&mut total)
            .per_tensor(&mut norms)
            .overflow(&mut flag)
            .run(stream, plan, &*grads)
    })?;
    timer.measure(case("l2norm-f16", 2), |stream| {
        Norm::l2().total(&mut total).per_tensor(&mut norms).overflow(&mut flag).run(
            stream,
            plan,
            &half_grads,
        )
    })?;

    let moments = [State::FirstMoment, State::SecondMoment];
    let (l2, decoupled) = (WeightDecay::L2(0.01), WeightDecay::Decoupled(0.01));
    timer.measure(case("adagrad", 20), |stream| {
        model.step(
            stream,
            Step::new(Adagrad::new(1e-3).weight_decay(l2), 5),
            &[State::SumOfSquares],
        )
    })?;
    timer.measure(case("sgd", 20), |stream| {
        model.step(
            stream,
            Step::new(Sgd::new(1e-3).momentum(0.9).weight_decay(l2), 5),
            &[State::Momentum],
        )
    })?;
    timer.measure(case("adam", 28), |stream| {
        model.step(stream, Step::new(Adam::adamw(1e-3), 5), &moments)
    })?;
    timer.measure(case("lion", 20), |stream| {
        model.step(stream, Step::new(Lion::new(1e-4).weight_decay(decoupled), 5), &moments[..1])
    })?;
    timer.measure(case("novograd", 24), |stream| {
        let novograd = NovoGrad::new(1e-3).betas((0.9, 0.98)).weight_decay(decoupled);
        model.step(
            stream,
            Step::new(novograd, 5).running_norms(&mut norms).skip_or_raise(&mut flag),
            &moments[..1],
        )
    })?;
    timer.measure(case("lamb", 44), |stream| {
        Norm::l2().total(&mut total).run(stream, &mut model.plan, &model.grads)?;
        model.step(
            stream,
            Step::new(Lamb::new(1e-3), 5).clip(&total, 1.0).skip_or_raise(&mut flag),
            &moments,
        )
    })?;
    ensure!(flag.to_vec(stream)? == [0], "an overflow made the benchmark skip work");
    Ok(())
}
