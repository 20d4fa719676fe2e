//! Tensors of 2³¹ + 5 elements, through every operation and optimizer.
//!
//! Each is zeros apart from its two ends, which hold the elements on either side of 2³¹ and those
//! that a 32-bit index would wrap to. Zeros stay zeros and add nothing to a norm, so the references
//! need only the ends. No test holds more than 52 GB.
//!
//! The emulator cannot hold such tensors. It runs these tests on short ones, which checks the tests.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fusedstep::ops::{
    self, Axpby, AxpbyTensors, Checked, ClipGradNorm, LambStage1, LambStage1Tensors, LambStage2,
    LambStage2Tensors, Norm, Scale, ScaleTensors, Step, StepTensors,
};
use fusedstep::weight_norm::{Backward, Forward, WeightNorm};
use fusedstep::{
    Adagrad, Adam, Buffer, DType, GradAccumulator, Lamb, LossScale, LossScaler, MatrixLayout, Muon,
    NormType, Optimizer, Plan, State, StateFormat, Stream, TensorRef, Update, View, bf16, f16,
};
use fusedstep_tests::Number;

use crate::muon::reference as muon;
use crate::reference::{self, Rule, l2, scaled};
use crate::support::*;
use crate::weight_norm::{Inputs, Outputs, Shape, assert_slice};

const LEN: usize = if cfg!(feature = "cuda") { 1 << 31 } else { 1 << 14 } + 5;
const END: usize = 6;

/// Exact in every type.
const P: [f64; 2 * END] =
    [1.0, -0.5, 0.25, 0.75, -1.0, 0.5, -0.25, 0.125, -0.75, 0.375, 0.625, -0.875];
const G: [f64; 2 * END] =
    [0.5, 0.25, -1.0, 0.125, 0.75, -0.5, 1.0, -0.375, 0.625, -0.25, 0.875, -0.75];
const ZEROS: [f64; 2 * END] = [0.0; 2 * END];

/// One test's turn with the device's memory. Make it first, so that it is dropped last.
pub struct Turn {
    pub stream: Stream,
    _exclusive: MutexGuard<'static, ()>,
}

impl Turn {
    pub fn take() -> Self {
        static MEMORY: Mutex<()> = Mutex::new(());
        Self { _exclusive: MEMORY.lock().unwrap_or_else(PoisonError::into_inner), stream: stream() }
    }

    fn plan(&self) -> Plan {
        Plan::new(&self.stream, [LEN]).unwrap()
    }

    fn tensor<T: Number>(&self, ends: &[f64; 2 * END]) -> Buffer<T> {
        self.tensor_of(LEN, ends)
    }

    fn tensor_of<T: Number>(&self, len: usize, ends: &[f64; 2 * END]) -> Buffer<T> {
        let mut buffer = Buffer::zeroed(&self.stream, len).unwrap();
        let (mut parts, ends) =
            (buffer.view_mut().split([END, len - 2 * END, END]).unwrap(), ends.map(T::narrow));
        parts[0].copy_from(&self.stream, &ends[..END]).unwrap();
        parts[2].copy_from(&self.stream, &ends[END..]).unwrap();
        buffer
    }

    /// Both ends, or the whole of a short view.
    fn ends<T: Number>(&self, view: View<'_, T>) -> Vec<f64> {
        let parts = match view.len() {
            len if len > 2 * END => {
                vec![view.slice(..END).unwrap(), view.slice(len - END..).unwrap()]
            }
            _ => vec![view],
        };
        parts.iter().flat_map(|part| part.to_vec(&self.stream).unwrap()).map(T::widen).collect()
    }

    #[track_caller]
    fn assert_ends<T: Number>(&self, buffer: &Buffer<T>, exact: &[f64]) {
        assert_close("the ends", T::DTYPE, &self.ends(buffer.view()), exact);
    }

    fn scalar<T: Number>(&self) -> Buffer<T> {
        Buffer::zeroed(&self.stream, 1).unwrap()
    }
}

fn ending_in(second_last: f64, last: f64) -> [f64; 2 * END] {
    let mut ends = ZEROS;
    ends[2 * END - 2..].copy_from_slice(&[second_last, last]);
    ends
}

#[test]
fn norms() -> Outcome {
    fn check<T: Number + fusedstep::Float>(turn: &Turn) -> Outcome {
        let x = turn.tensor::<T>(&ending_in(3.0, 4.0));
        for (norm_type, exact) in [(NormType::L2, 5.0), (NormType::Max, 4.0)] {
            let (mut total, mut each) = (turn.scalar(), turn.scalar());
            let norm = Norm::new(norm_type).total(&mut total).per_tensor(&mut each);
            norm.run(&turn.stream, &mut turn.plan(), [&x])?;
            turn.assert_ends(&total, &[exact]);
            turn.assert_ends(&each, &[exact]);
        }
        Ok(())
    }
    let turn = Turn::take();
    check::<f32>(&turn).and_then(|()| check::<f16>(&turn))
}

#[test]
fn scaling_clipping_and_zeroing() -> Outcome {
    let turn = Turn::take();
    let (stream, plan) = (&turn.stream, &mut turn.plan());
    let (mut x, mut out, mut total) =
        (turn.tensor::<f32>(&G), turn.tensor::<bf16>(&P), turn.scalar());
    Scale::new(2.0).run(stream, plan, [ScaleTensors::new(&x, &mut out)])?;
    turn.assert_ends(&out, &scaled(&G, 2.0));

    Scale::new(4.0).total_norm(&mut total).run(stream, plan, [ScaleTensors::in_place(&mut x)])?;
    turn.assert_ends(&x, &scaled(&G, 4.0));
    turn.assert_ends(&total, &[l2(&G)]);

    ClipGradNorm::new(1.0, &mut total).run(stream, plan, [&mut x])?;
    turn.assert_ends(&x, &scaled(&G, 1.0 / l2(&G)));

    ops::zero(stream, plan, [&mut x])?;
    turn.assert_ends(&x, &ZEROS);
    Ok(())
}

#[test]
fn sums_and_an_overflow_in_the_last_element() -> Outcome {
    let turn = Turn::take();
    let (stream, plan) = (&turn.stream, &mut turn.plan());
    let (x, mut y) = (turn.tensor::<f16>(&G), turn.tensor::<f32>(&P));
    Axpby::new(2.0, -3.0).run(stream, plan, [AxpbyTensors::over_y(&x, &mut y)])?;
    turn.assert_ends(&y, &reference::axpby(2.0, &G, -3.0, &P));

    let mut sums = GradAccumulator::new(stream, [LEN])?;
    sums.add(stream, 0.5, [Some(&x)])?;
    assert_eq!(turn.ends(sums.grads().next().unwrap()), scaled(&G, 0.5));

    let (mut bad, mut flag) = (turn.tensor::<f16>(&ending_in(0.0, f64::NAN)), turn.scalar::<i32>());
    let sum = Axpby::new(1.0, 1.0).overflow(&mut flag, Checked::X);
    sum.run(stream, plan, [AxpbyTensors::over_y(&bad, &mut y)])?;
    let mut scaler = LossScaler::new(stream, LossScale::dynamic())?;
    scaler.unscale(stream, plan, [&mut bad])?;
    assert_eq!([flag.to_vec(stream)?, scaler.overflow().to_vec(stream)?], [[1], [1]]);
    Ok(())
}

/// `P` with state that is all zeros.
fn fresh(dtype: DType, states: Vec<State>) -> Parameter {
    let zeros = |state| if state == State::RunningNorm { vec![0.0] } else { ZEROS.into() };
    let states: HashMap<_, _> = states.into_iter().map(|state| (state, zeros(state))).collect();
    Parameter { dtype, values: P.into(), states }
}

/// Adam would need four tensors of 17 GB. Adagrad runs the same loop on three.
#[test]
fn operations_in_f64() -> Outcome {
    let turn = Turn::take();
    let (stream, plan, adagrad) = (&turn.stream, &mut turn.plan(), Adagrad::new(0.1));
    let [mut p, mut g, mut h] = [&P, &G, &ZEROS].map(|ends| turn.tensor::<f64>(ends));
    let tensors = StepTensors::new(&mut p, &g).state(State::SumOfSquares, &mut h);
    Step::new(adagrad, 1).run(stream, plan, [tensors])?;
    turn.assert_ends(&p, &adagrad.apply(1, &fresh(DType::F64, adagrad.states()), &G).values);

    Scale::new(0.3).run(stream, plan, [ScaleTensors::in_place(&mut g)])?;
    turn.assert_ends(&g, &scaled(&G, 0.3));
    ops::zero(stream, plan, [&mut g])?;
    turn.assert_ends(&g, &ZEROS);
    Ok(())
}

#[test]
fn lamb_stages() -> Outcome {
    let turn = Turn::take();
    let (stream, plan, lamb) = (&turn.stream, &mut turn.plan(), Lamb::new(0.1));
    let [mut p, mut m, mut v, mut u] =
        [&P, &ZEROS, &ZEROS, &ZEROS].map(|ends| turn.tensor::<f32>(ends));
    let (g, mut p_norm, mut u_norm) = (turn.tensor::<f16>(&G), turn.scalar(), turn.scalar());
    let first = LambStage1Tensors {
        param: (&p).into(),
        grad: (&g).into(),
        first_moment: m.view_mut(),
        second_moment: v.view_mut(),
        direction: (&mut u).into(),
    };
    LambStage1::new(Step::new(lamb, 1)).run(stream, plan, [first])?;
    Norm::l2().per_tensor(&mut p_norm).run(stream, plan, [&p])?;
    Norm::l2().per_tensor(&mut u_norm).run(stream, plan, [&u])?;
    let second = LambStage2Tensors { param: (&mut p).into(), direction: (&u).into() };
    LambStage2::new(lamb, &p_norm, &u_norm).run(stream, plan, [second])?;
    turn.assert_ends(&p, &lamb.apply(1, &fresh(DType::F32, lamb.states()), &G).values);
    Ok(())
}

/// The kernels count within a block in `u32`, so these go past 2³² as well.
#[test]
fn weight_norm() -> Outcome {
    const PAST: usize = if cfg!(feature = "cuda") { 1 << 32 } else { 1 << 15 };
    let (turn, epsilon) = (Turn::take(), 0.25);
    let stream = &turn.stream;
    // Short rows, rows for a team, long rows, split columns and whole columns.
    for (width, kept) in [(7, 0), (1024, 0), (PAST / 16 + 1, 0), (1024, 1), (PAST / 16 + 1, 1)] {
        let shape = Shape::new(&[(PAST + PAST / 64).div_ceil(width), width], kept, DType::F16);
        let (len, slices, unwritten) = (shape.len(), shape.slices(), [f64::NAN; 2 * END]);
        let [v, dw, mut w, mut dv] =
            [&P, &G, &unwritten, &unwritten].map(|ends| turn.tensor_of::<f16>(len, ends));
        let [g, mut dg] = [&G, &unwritten].map(|ends| turn.tensor_of::<f16>(slices, ends));
        let mut norm =
            WeightNorm::builder(stream).layer("huge", shape.layer()).epsilon(epsilon).build()?;
        let [dw, v, g] = [&dw, &v, &g].map(Into::into);
        norm.forward(stream, [Forward { v, g, w: (&mut w).into() }])?;
        norm.backward(stream, [Backward { dw, v, g, dv: (&mut dv).into(), dg: (&mut dg).into() }])?;

        let [w, dv, dg] = [w, dv, dg].map(|buffer| turn.ends(buffer.view()));
        let found = Outputs { w, norms: turn.ends(norm.norms::<f32>("huge")?), dv, dg };
        let inputs = Inputs { v: P.into(), g: G.into(), dw: G.into() };
        // As far as the ends go, there are two rows or twelve columns.
        for end in 0..2 * END {
            let members = match (kept, end) {
                (1, _) => vec![end],
                (_, 0) => (0..END).collect(),
                (_, end) if end == 2 * END - 1 => (END..2 * END).collect(),
                _ => Vec::new(),
            };
            assert_slice(&shape, epsilon, (end, &members), &inputs, &found);
        }
    }
    Ok(())
}

for_each_algorithm!(stateless_step, optimizer_step);

fn stateless_step<A: Subject>() -> Outcome {
    let (turn, settings) = (Turn::take(), A::typical());
    let (mut p, g, mut norms) = (turn.tensor::<f32>(&P), turn.tensor::<bf16>(&G), turn.scalar());
    let (mut step, mut states) = (Step::new(settings, 2), Vec::new());
    for state in settings.states().into_iter().filter(|&state| state != State::RunningNorm) {
        states.push((state, turn.tensor::<f32>(&ZEROS)));
    }
    if settings.states().contains(&State::RunningNorm) {
        step = step.running_norms(&mut norms);
    }
    let tensors = StepTensors::new(&mut p, &g);
    let tensors =
        states.iter_mut().fold(tensors, |tensors, (kind, state)| tensors.state(*kind, state));
    step.run(&turn.stream, &mut turn.plan(), [tensors])?;

    let exact = settings.apply(2, &fresh(DType::F32, settings.states()), &G);
    turn.assert_ends(&p, &exact.values);
    states.iter().for_each(|(kind, state)| turn.assert_ends(state, &exact.states[kind]));
    Ok(())
}

fn optimizer_step<A: Subject>() -> Outcome {
    let (turn, settings) = (Turn::take(), A::typical());
    let (mut p, g) = (turn.tensor::<bf16>(&P), turn.tensor::<f16>(&G));
    let mut optimizer = Optimizer::builder(&turn.stream)
        .group("all", settings, [("p", &p)])
        .loss_scale(LossScale::fixed(2.0))
        .clip_global_norm(0.5)
        .build()?;
    optimizer.step(&turn.stream, [Update::new(&mut p, &g)])?;
    let norm = optimizer.wait_report(&turn.stream)?.grad_norm;
    assert_close("the norm", DType::F32, &[norm.into()], &[l2(&G) / 2.0]);

    let mut before = fresh(DType::Bf16, settings.states());
    before.states.insert(State::MasterWeights, P.into());
    let clip = reference::clip_factor(l2(&G) / 2.0, 0.5, A::ADDED_TO_NORM);
    let exact = settings.apply(1, &before, &scaled(&G, clip / 2.0));
    turn.assert_ends(&p, &exact.values);
    for (&state, exact) in &exact.states {
        assert_close(
            state.name(),
            DType::F32,
            &turn.ends(optimizer.state::<f32>("p", state).unwrap()),
            exact,
        );
    }
    Ok(())
}

/// The second step decodes what the first stored. A steady gradient moves a weight by `lr` in each,
/// and 8-bit moments change the second move by at most an eighth.
#[test]
fn compact_state() -> Outcome {
    let turn = Turn::take();
    for format in [StateFormat::Remainder, StateFormat::Bf16Moments, StateFormat::EightBit] {
        let [mut p, g] = [&P, &G].map(|ends| turn.tensor::<bf16>(ends));
        let builder = Optimizer::builder(&turn.stream).group("all", Adam::new(0.25), [("p", &p)]);
        let mut optimizer = builder.state_format(format).build()?;
        for _ in 0..2 {
            optimizer.step(&turn.stream, [Update::new(&mut p, &g)])?;
        }
        for (end, found) in turn.ends(p.view()).into_iter().enumerate() {
            let exact = P[end] - 0.5 * G[end].signum();
            assert!((found - exact).abs() < 0.25 / 8.0, "{format:?}: {found} is not {exact}");
        }
    }
    Ok(())
}

/// The ends are in the first and the last row, of one matrix or of a stack. They share no column.
#[test]
fn muon_on_a_wide_matrix_and_on_a_stack() -> Outcome {
    let turn = Turn::take();
    let (wide, stack) = match cfg!(feature = "cuda") {
        true => ([64, (1 << 25) + 8], [(1 << 15) + 1, 256, 256]),
        false => ([4, 16], [3, 8, 8]),
    };
    let settings = Muon::new(1.0).ns_steps(2).layout("p", MatrixLayout::stack());
    let direction = |shape, u: &[f64]| muon::flat(&muon::exact(&settings, &muon::matrix(shape, u)));
    let together = direction([2, 2 * END], &[&G[..END], &ZEROS, &G[END..]].concat());
    let cases = [
        (&wide[..], [&together[..END], &together[3 * END..]].concat()),
        (&stack[..], G.chunks(END).flat_map(|row| direction([1, END], row)).collect()),
    ];
    for (shape, expected) in cases {
        let len = shape.iter().product();
        let (mut p, g) = (turn.tensor_of::<f32>(len, &ZEROS), turn.tensor_of::<bf16>(len, &G));
        let named = [("p", TensorRef::from(&p).with_shape(shape))];
        let builder = Optimizer::builder(&turn.stream).group("all", settings.clone(), named);
        builder.build()?.step(&turn.stream, [Update::new(&mut p, &g)])?;
        let found = -muon::matrix([2, END], &turn.ends(p.view()));
        assert!(muon::distance(&found, &muon::matrix([2, END], &expected)) < 0.006, "{found}");
    }
    Ok(())
}
