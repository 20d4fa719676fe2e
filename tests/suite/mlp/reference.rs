//! The MLP in `f64` intervals: the range that each result must lie in.
//!
//! It rounds where the library says that it does, so most half-precision results have only one
//! right value. Where a ReLU's input may be on either side of 0, its gradient may be either too.

use std::f64::consts::{PI, SQRT_2};
use std::iter::zip;

use fusedstep::mlp::Activation;
use ndarray::{Array2, ArrayView2, Axis, Zip, concatenate};

use super::case::{ACTIVATIONS, ByRole, Case, PRECISIONS, Precision, Role};
use super::inputs::Data;
use super::interval::{Format, Interval, product};
use crate::support::{Values, state_type};

type Matrix = Array2<Interval>;

/// The error allowed in a sigmoid, a tanh, Φ or a saved slope, in gaps above 1.
const FUNCTION_ERROR: f64 = 4.0;

fn sigmoid(z: f64) -> f64 {
    1.0 / (1.0 + (-z).exp())
}

fn normal_distribution(z: f64) -> f64 {
    libm::erfc(-z / SQRT_2) / 2.0
}

fn gelu(z: f64) -> f64 {
    z * normal_distribution(z)
}

fn gelu_slope(z: f64) -> f64 {
    normal_distribution(z) + z * (-z * z / 2.0).exp() / (2.0 * PI).sqrt()
}

fn silu(z: f64) -> f64 {
    z * sigmoid(z)
}

fn silu_slope(z: f64) -> f64 {
    sigmoid(z) * (1.0 + z * sigmoid(-z))
}

/// The tanh in GELU's approximation, and the slope of its argument.
fn inner_tanh(z: f64) -> (f64, f64) {
    let factor = (2.0 / PI).sqrt();
    ((factor * (z + 0.044_715 * z.powi(3))).tanh(), factor * (1.0 + 0.134_145 * z * z))
}

fn gelu_tanh(z: f64) -> f64 {
    z / 2.0 * (1.0 + inner_tanh(z).0)
}

fn gelu_tanh_slope(z: f64) -> f64 {
    let (tanh, inner_slope) = inner_tanh(z);
    (1.0 + tanh + z * (1.0 - tanh * tanh) * inner_slope) / 2.0
}

/// How a case computes.
struct Arithmetic {
    stored: Format,
    /// What a product rounds its inputs to, if not `stored`.
    multiplied: Option<Format>,
    /// Of the sums and the activations.
    epsilon: f64,
}

impl Arithmetic {
    fn of(case: &Case) -> Self {
        Self {
            stored: Format::of(case.dtype()),
            multiplied: (case.precision == Precision::Tf32).then_some(Format::TF32),
            epsilon: Format::of(state_type(case.dtype())).epsilon,
        }
    }

    fn operand(&self, matrix: &Matrix) -> Matrix {
        self.multiplied.map_or_else(|| matrix.clone(), |to| matrix.mapv(|x| x.rounded(to)))
    }

    fn product(&self, a: ArrayView2<'_, Interval>, b: ArrayView2<'_, Interval>) -> Matrix {
        product(a, b, self.stored, self.epsilon).mapv_into(|sum| sum.rounded(self.stored))
    }

    /// φ(z).
    fn activate(&self, activation: Activation, z: Interval) -> Interval {
        let error = FUNCTION_ERROR * self.epsilon;
        match activation {
            Activation::None => z,
            Activation::Relu => Interval { low: z.low.max(0.0), high: z.high.max(0.0) },
            Activation::Sigmoid => z.through(sigmoid, 0.25, error).rounded(self.stored),
            Activation::Tanh => {
                z.through(f64::tanh, 1.0, error * z.size().min(1.0)).rounded(self.stored)
            }
            Activation::Gelu => z.through(gelu, 1.13, error * z.size()).rounded(self.stored),
            Activation::GeluTanh => {
                z.through(gelu_tanh, 1.13, error * z.size()).rounded(self.stored)
            }
            Activation::Silu => z.through(silu, 1.1, error * z.size()).rounded(self.stored),
            other => unimplemented!("{other:?}"),
        }
    }

    /// dY·φ′.
    fn dz(&self, activation: Activation, dy: Interval, z: Interval, y: Interval) -> Interval {
        let (zero, error) = (Interval::point(0.0), FUNCTION_ERROR * self.epsilon);
        // In these slopes 1 − σ is multiplied by up to `z·u′`, until σ rounds to 1.
        let gate_error = |factor: f64| error * (1.0 + factor * z.size().min(40.0));
        let slope = match activation {
            Activation::None => return dy,
            Activation::Relu if y.low > 0.0 => return dy,
            Activation::Relu if y.high > 0.0 => return dy.or(zero),
            Activation::Relu => return zero,
            Activation::Sigmoid => y.through(|y| y * (1.0 - y), 1.0, self.epsilon * y.size()),
            Activation::Tanh => y.through(|y| 1.0 - y * y, 2.0, self.epsilon),
            Activation::Gelu => z.through(gelu_slope, 0.8, error).rounded(self.stored),
            Activation::GeluTanh => {
                z.through(gelu_tanh_slope, 0.8, gate_error(2.0)).rounded(self.stored)
            }
            Activation::Silu => z.through(silu_slope, 0.5, gate_error(1.0)).rounded(self.stored),
            other => unimplemented!("{other:?}"),
        };
        dy.times(slope, 2.0 * self.epsilon).rounded(self.stored)
    }
}

/// The bounds of every output.
pub struct Bounds(pub ByRole<Vec<Interval>>);

impl Bounds {
    pub fn new(case: &Case, inputs: &ByRole<Vec<f64>>) -> Self {
        let arithmetic = Arithmetic::of(case);
        let input = |role| {
            ArrayView2::from_shape(case.shape(role), &inputs[&role]).unwrap().mapv(Interval::point)
        };
        let ones = Matrix::from_elem([case.batch, 1], Interval::point(1.0));

        let (mut y, mut kept) = (input(Role::X), Vec::new());
        for layer in 0..case.layers() {
            let [x, w] = [y, input(Role::Weight(layer))].map(|matrix| arithmetic.operand(&matrix));
            // A bias is the weight of one more input, which is always 1.
            let z = match case.bias.then(|| input(Role::Bias(layer))) {
                Some(bias) => arithmetic.product(
                    concatenate![Axis(1), x, ones].view(),
                    concatenate![Axis(0), w.t(), bias].view(),
                ),
                None => arithmetic.product(x.view(), w.t()),
            };
            y = z.mapv(|z| arithmetic.activate(case.activation_of(layer), z));
            kept.push((x, w, z, y.clone()));
        }

        let (mut outputs, mut dy) = (ByRole::from([(Role::Y, y)]), input(Role::Dy));
        for (layer, (x, w, z, y)) in kept.iter().enumerate().rev() {
            let exact_dz = (Zip::from(&dy).and(z).and(y))
                .map_collect(|&dy, &z, &y| arithmetic.dz(case.activation_of(layer), dy, z, y));
            let dz = arithmetic.operand(&exact_dz);
            // The bias's gradient may come from a product too.
            let either = Zip::from(&dz).and(&exact_dz).map_collect(|dz, &exact| dz.or(exact));
            outputs.insert(Role::BiasGrad(layer), arithmetic.product(ones.t(), either.view()));
            outputs.insert(Role::WeightGrad(layer), arithmetic.product(dz.t(), x.view()));
            dy = arithmetic.product(dz.view(), w.view());
        }
        outputs.insert(Role::Dx, dy);
        let roles = case.roles().into_iter().filter(|role| role.is_output());
        Self(roles.map(|role| (role, outputs[&role].iter().copied().collect())).collect())
    }

    #[track_caller]
    pub fn assert_hold(&self, case: &Case, outputs: &ByRole<Vec<f64>>) {
        for (&role, bounds) in &self.0 {
            let (found, columns) = (&outputs[&role], case.shape(role)[1]);
            assert_eq!(found.len(), bounds.len(), "the length of {role}");
            let mut wrong = (0..found.len()).filter(|&at| !bounds[at].contains(found[at]));
            let Some(at) = wrong.next() else { continue };
            let (row, column, others) = (at / columns, at % columns, wrong.count());
            let (found, Interval { low, high }) = (found[at], bounds[at]);
            panic!(
                "{role} is {found:?} at ({row}, {column}), not from {low:?} to {high:?}, and \
                 {others} more elements are wrong, in {case:?}"
            );
        }
    }

    /// The results, which must have only one right value each.
    #[track_caller]
    pub fn exact(&self) -> ByRole<Vec<f64>> {
        let only = |bounds: &Interval| {
            assert_eq!(bounds.low, bounds.high, "the reference is not exact");
            bounds.low
        };
        self.0.iter().map(|(&role, all)| (role, all.iter().map(only).collect())).collect()
    }
}

#[test]
fn the_functions_have_their_tabulated_values() {
    for (found, known) in [
        (sigmoid(1.0), 0.731_058_578_630_004_9),
        (gelu(1.0), 0.841_344_746_068_542_9),
        (gelu(-2.0), -0.045_500_263_896_358_42),
        (silu_slope(1.0), 0.927_670_511_871_486_7),
        (gelu_tanh(1.0), 0.841_191_990_608_276_8),
        (gelu_slope(1.0), 1.083_315_470_587_686_3),
    ] {
        approx::assert_abs_diff_eq!(found, known, epsilon = 1e-15);
    }
}

/// Losing the last term of a sum is like an input whose last row or column is 0.
#[test]
fn the_bounds_leave_no_room_for_a_lost_term() {
    let pairs = PRECISIONS.map(|precision| ACTIVATIONS.map(|activation| (precision, activation)));
    for (precision, activation) in pairs.into_iter().flatten() {
        let case = Case::new(&[33, 33, 33, 33], 65, precision).with(activation);
        let inputs = Data::Reals.draw(&case, &mut Values::new(0));
        let right = Bounds::new(&case, &inputs);
        let check = |input: Role, lost: fn(usize) -> bool, outputs: &[Role]| {
            let mut inputs = inputs.clone();
            let elements = inputs.get_mut(&input).unwrap().iter_mut().enumerate();
            elements.filter(|&(at, _)| lost(at)).for_each(|(_, element)| *element = 0.0);
            let wrong = Bounds::new(&case, &inputs);
            for role in outputs {
                let pairs = zip(&right.0[role], &wrong.0[role]);
                let caught = pairs.filter(|(a, b)| a.high < b.low || b.high < a.low).count();
                assert!(10 * caught > case.len(*role), "only {caught} of {role} in {case:?}");
            }
        };
        let (last_column, last_row) = (|at| at % 33 == 32, |at| at / 33 == 64);
        check(Role::X, last_column, &[Role::Y]);
        check(Role::Dy, last_column, &[Role::Dx]);
        check(Role::Dy, last_row, &[Role::WeightGrad(0), Role::WeightGrad(2), Role::BiasGrad(0)]);
    }
}
