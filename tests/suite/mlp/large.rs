//! Networks that fill a GPU, the benchmark's among them. The default kernels and the portable ones
//! must each agree with the library's `f64` kernels, which the other tests hold to the reference.

use std::iter::zip;

use fusedstep::mlp::Activation;
use fusedstep::{Buffer, Float, Plan, Stream, bf16, f16};
use fusedstep_tests::Number;

use super::case::{ByRole, Case, Precision, Role};
use super::inputs::Data;
use super::interval::Format;
use super::passes::both_passes;
use crate::huge::Turn;
use crate::support::*;

/// Inputs repeat after this many elements, which saves drawing them all. It is prime, so that no
/// two rows are alike.
const PERIOD: usize = 1_000_003;
const REPEATS: usize = 20;
const DLRM: &[usize] = &[480, 1024, 1024, 512, 256, 1];

/// A case's tensors, with room for any choice of kernels.
struct Tensors<T: Float>(ByRole<Buffer<T>>);

impl<T: Number + Float> Tensors<T> {
    fn new(stream: &Stream, case: &Case, periods: &ByRole<Vec<f64>>) -> Self {
        let mut tensors = Self(case.by_role(|role| {
            let len = case.on_every_kernel().iter().map(|case| case.len(role)).max();
            Buffer::zeroed(stream, len.unwrap()).unwrap()
        }));
        periods.iter().for_each(|(&role, period)| tensors.fill(stream, role, period));
        tensors
    }

    fn fill(&mut self, stream: &Stream, role: Role, period: &[f64]) {
        let period: Vec<_> = period.iter().copied().map(T::narrow).collect();
        let buffer = self.0.get_mut(&role).unwrap();
        for start in (0..buffer.len()).step_by(period.len()) {
            let len = period.len().min(buffer.len() - start);
            let mut part = buffer.view_mut().slice(start..start + len).unwrap();
            part.copy_from(stream, &period[..len]).unwrap();
        }
    }

    /// Spoils what earlier passes left.
    fn clear(&mut self, stream: &Stream) {
        let outputs = self.0.iter_mut().filter(|(role, _)| !role.is_input());
        let outputs: Vec<_> = outputs.map(|(_, buffer)| buffer).collect();
        let mut plan = Plan::new(stream, outputs.iter().map(|buffer| buffer.len())).unwrap();
        fusedstep::ops::zero(stream, &mut plan, outputs).unwrap();
    }

    /// The outputs of the last of several runs.
    fn run(&mut self, stream: &Stream, case: &Case, runs: usize) -> ByRole<Vec<T>> {
        self.clear(stream);
        (0..runs).try_for_each(|_| both_passes(stream, case, &mut self.0)).unwrap();
        let outputs = self.0.iter().filter(|(role, _)| role.is_output());
        outputs.map(|(&role, buffer)| (role, buffer.to_vec(stream).unwrap())).collect()
    }
}

/// The tensors, and the results in `f64`.
fn prepare<T: Number + Float>(
    stream: &Stream,
    case: &Case,
    data: Data,
) -> (Tensors<T>, ByRole<Vec<f64>>) {
    let periods = data.draw_up_to(PERIOD, case, &mut Values::new(0));
    let in_f64 = Case { precision: Precision::F64, ..case.clone() };
    // In `f64` the tensors take gigabytes.
    let turn = Turn::take();
    let exact = Tensors::new(stream, &in_f64, &periods).run(stream, &in_f64, 1);
    drop(turn);
    (Tensors::new(stream, case, &periods), exact)
}

/// The hidden values are integers that every type holds, so only the results are rounded.
fn check_integers<T: Number + Float>(case: &Case) {
    let stream = &stream();
    let (mut tensors, exact) = prepare::<T>(stream, case, Data::Integers);
    for case in case.on_every_kernel() {
        for (role, found) in tensors.run(stream, &case, 1) {
            let exact = &exact[&role];
            let differs = |(found, &exact): (&T, _)| found.widen() != T::narrow(exact).widen();
            if let Some(at) = zip(&found, exact).position(differs) {
                panic!("{role} is {:?} at {at}, not {}, in {case:?}", found[at], exact[at]);
            }
        }
    }
}

/// The relative error that dense data may have, as a root mean square.
///
/// A worst-case bound would say nothing after a few wide layers. But errors that are independent add
/// as squares, and these weights pass them on at about their size. Each layer of each pass rounds up
/// to three times and adds up one sum, and each rounding is counted at its largest. A layer's slope
/// also brings back the errors of the layers before it.
fn allowed_error(case: &Case) -> f64 {
    let rounded =
        if case.precision == Precision::Tf32 { Format::TF32 } else { Format::of(case.dtype()) };
    let [rounding, summing] = [rounded.epsilon, f32::EPSILON.into()].map(|epsilon| epsilon / 2.0);
    let terms = case.widths.iter().fold(case.batch, |most, &width| most.max(width)) as f64;
    let stages = (2 * case.layers() + (1..=case.layers()).sum::<usize>()) as f64;
    (stages * (3.0 * rounding.powi(2) + terms * summing.powi(2))).sqrt()
}

/// GELU stands in for ReLU, whose gradient jumps when a rounding error crosses its kink.
fn check_reals<T: Number + Float>(case: &Case) {
    /// How many times that error one element may have: 8 deviations, where its row and column make
    /// its terms 8 times the usual size.
    const OUTLIER: f64 = 64.0;
    let (stream, case) = (&stream(), case.clone().with(Activation::Gelu));
    let (mut tensors, exact) = prepare::<T>(stream, &case, Data::DenseReals);
    // One bias's gradient may cancel to nothing, so it is judged with its weight's.
    let layers = (0..case.layers()).map(|l| vec![Role::WeightGrad(l), Role::BiasGrad(l)]);
    let groups: Vec<_> = layers.chain([vec![Role::Y], vec![Role::Dx]]).collect();
    for case in case.on_every_kernel() {
        let found = tensors.run(stream, &case, 1);
        for roles in &groups {
            let (mut count, mut squares, mut errors, mut worst) = (0.0, 0.0, 0.0, 0.0_f64);
            for (found, exact) in roles.iter().flat_map(|role| zip(&found[role], &exact[role])) {
                let error = (found.widen() - exact).powi(2);
                (count, squares, errors) = (count + 1.0, squares + exact * exact, errors + error);
                worst = worst.max(error);
            }
            let [typical, worst] =
                [errors, worst * count].map(|sum| (sum / squares).sqrt() / allowed_error(&case));
            let what = format!("{} of {case:?}", roles[0]);
            assert!(typical < 1.0 && worst < OUTLIER, "{what}: {typical} and {worst} of allowed");
        }
        for (role, again) in tensors.run(stream, &case, REPEATS) {
            let [first, again] = [&found[&role], &again].map(|x| bytemuck::cast_slice::<T, u8>(x));
            assert!(first == again, "{role} of {case:?} does not repeat");
        }
    }
}

/// Integers and reals are separate tests, so that they run side by side.
macro_rules! networks {
    ($($name:ident: $widths:expr, $batch:expr, $precision:ident as $T:ty;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_integers_long() {
                check_integers::<$T>(&Case::new($widths, $batch, Precision::$precision));
            }

            #[test]
            fn on_reals_long() {
                check_reals::<$T>(&Case::new($widths, $batch, Precision::$precision));
            }
        }
    )+};
}

networks! {
    a_small_batch: DLRM, 1024, F16 as f16;
    a_large_batch: DLRM, 32_768, F16 as f16;
    narrow_layers: &[64, 64, 64, 64, 16], 1 << 20, F16 as f16;
    square_layers: &[4096, 4096, 4096], 8192, F16 as f16;
    single_precision: DLRM, 1024, F32 as f32;
    tf32: DLRM, 4099, Tf32 as f32;
    split_tf32_gemms_beside_copies: &[2056, 2056, 2056, 136], 260, Tf32 as f32;
    the_widest_fused_layers: &[128, 128, 120, 128], 70_001, F16 as f16;
    partial_tiles: &[1000, 2056, 776], 5003, Bf16 as bf16;
    jobs_of_one_and_two_steps: &[56, 1000, 120, 1000], 20_003, F16 as f16;
    ragged_rows: &[479, 1023, 509, 3], 8191, F16 as f16;
    one_output: &[1024, 1], 32_771, Bf16 as bf16;
}
