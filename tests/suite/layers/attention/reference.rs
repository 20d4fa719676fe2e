//! Attention for one head in `f64`, as the papers write it, and the error that rounding may add.

use fusedstep::DType;
use ndarray::{Array1, Array2, ArrayView2, Axis, Zip};

/// Exact values, and what is known of the terms that each is a sum of.
pub struct Sums {
    pub exact: Array2<f64>,
    /// The sum of the squares of the terms.
    squares: Array2<f64>,
    /// The error that does not come from rounding a term relatively.
    slack: Array2<f64>,
}

impl Sums {
    pub fn zeros(shape: (usize, usize)) -> Self {
        let [exact, squares, slack] = [(); 3].map(|()| Array2::zeros(shape));
        Self { exact, squares, slack }
    }

    /// `factor·weights·rows`, where each weight may be off by its `errors` before it is rounded.
    fn of(factor: f64, [weights, errors, rows]: [ArrayView2<'_, f64>; 3]) -> Self {
        Self {
            exact: weights.dot(&rows) * factor,
            squares: weights.pow2().dot(&rows.pow2()) * factor * factor,
            slack: errors.dot(&rows.abs()) * factor,
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.exact += &other.exact;
        self.squares += &other.squares;
        self.slack += &other.slack;
    }

    /// Allows one rounding of the result, and one of each term's weight. The terms' errors are
    /// independent, so they add up as squares, and the bound is at least 7 standard deviations.
    #[track_caller]
    pub fn assert_near(&self, what: &str, dtype: DType, found: ArrayView2<'_, f64>) {
        let (relative, least) = rounding(dtype);
        for (at, &exact) in self.exact.indexed_iter() {
            let allowed = relative * (exact.abs() + 4.0 * self.squares[at].sqrt());
            let (allowed, found) = (allowed + self.slack[at] + least, found[at]);
            assert!(
                (found - exact).abs() <= allowed,
                "{what} at {at:?} is {found}, not {exact} ± {allowed}"
            );
        }
    }
}

/// The most that rounding changes a number by: relatively, and among the subnormal numbers.
fn rounding(dtype: DType) -> (f64, f64) {
    if dtype == DType::F16 { (2_f64.powi(-11), 2_f64.powi(-25)) } else { (2_f64.powi(-8), 1e-37) }
}

/// The relative error of sums and exponentials in `f32`.
const ARITHMETIC: f64 = 2e-5;

/// One head's valid rows, after the softmax.
pub struct Head<'a> {
    inputs: [ArrayView2<'a, f64>; 3],
    scale: f64,
    dtype: DType,
    probabilities: Array2<f64>,
    pub log_sum_exp: Array1<f64>,
}

impl<'a> Head<'a> {
    pub fn new(inputs: [ArrayView2<'a, f64>; 3], scale: f64, causal: bool, dtype: DType) -> Self {
        let [q, k, _] = inputs;
        let (mut scores, mut log_sum_exp) = (q.dot(&k.t()), Array1::zeros(q.nrows()));
        for (i, mut row) in scores.rows_mut().into_iter().enumerate() {
            let seen =
                if causal { (i + 1 + k.nrows()).saturating_sub(q.nrows()) } else { k.nrows() };
            let largest = row.iter().take(seen).fold(f64::NEG_INFINITY, |a, &b| a.max(scale * b));
            let sum: f64 = row.iter().take(seen).map(|s| (scale * s - largest).exp()).sum();
            log_sum_exp[i] = largest + sum.ln();
            for (j, score) in row.iter_mut().enumerate() {
                *score = if j < seen { (scale * *score - largest).exp() / sum } else { 0.0 };
            }
        }
        Self { inputs, scale, dtype, probabilities: scores, log_sum_exp }
    }

    /// The errors of weights that are `P` times numbers of these `sizes`. An exponent's error grows
    /// with the scores.
    fn errors(&self, mut sizes: Array2<f64>) -> Array2<f64> {
        let (least, logs) = (rounding(self.dtype).1, self.log_sum_exp.view().insert_axis(Axis(1)));
        Zip::from(&mut sizes).and(&self.probabilities).and_broadcast(logs).for_each(
            |size, &p, log| {
                *size = if p == 0.0 {
                    0.0
                } else {
                    ARITHMETIC * (1.0 + log.abs() / 16.0) * p * *size + least
                };
            },
        );
        sizes
    }

    pub fn forward(&self) -> Sums {
        let errors = self.errors(Array2::ones(self.probabilities.dim()));
        Sums::of(1.0, [self.probabilities.view(), errors.view(), self.inputs[2].view()])
    }

    /// `dq`, `dk` and `dv`, given the `y` that the forward pass stored.
    pub fn backward(&self, y: ArrayView2<'_, f64>, dy: ArrayView2<'_, f64>) -> [Sums; 3] {
        let ([q, k, v], p) = (self.inputs, &self.probabilities);
        let along_rows = |terms: Array2<f64>| terms.sum_axis(Axis(1)).insert_axis(Axis(1));
        let ds = p * (dy.dot(&v.t()) - along_rows(&dy * &y));
        let of_ds = self.errors(dy.abs().dot(&v.abs().t()) + along_rows((&dy * &y).abs()));
        let of_p = self.errors(Array2::ones(p.dim()));
        [
            Sums::of(self.scale, [ds.view(), of_ds.view(), k.view()]),
            Sums::of(self.scale, [ds.t(), of_ds.t(), q.view()]),
            Sums::of(1.0, [p.t(), of_p.t(), dy.view()]),
        ]
    }
}

/// Half precision is too coarse for finite differences of the kernels, so they check their reference.
#[test]
fn the_gradients_match_finite_differences() -> crate::support::Outcome {
    let (mut values, width) = (crate::support::Values::new(0), 2);
    let [q, k, v, dy] = [4, 3, 3, 4].map(|rows| values.signed(rows * width));
    let matrix = |x: &[f64]| Array2::from_shape_vec((x.len() / width, width), x.to_vec()).unwrap();
    let passes = |inputs: [&[f64]; 3]| {
        let inputs = inputs.map(matrix);
        let head = Head::new(inputs.each_ref().map(|x| x.view()), 0.7, true, DType::F16);
        let y = head.forward().exact;
        let grads = head.backward(y.view(), matrix(&dy).view());
        (y.into_iter().collect(), grads.map(|grad| grad.exact.into_iter().collect::<Vec<_>>()))
    };
    let inputs = [&q[..], &k, &v];
    for (which, grad) in passes(inputs).1.iter().enumerate() {
        crate::layers::checks::assert_is_gradient("a gradient", grad, (inputs[which], &dy), |x| {
            Ok(passes(std::array::from_fn(|i| if i == which { x } else { inputs[i] })).0)
        })?;
    }
    Ok(())
}

#[test]
#[should_panic(expected = "y at (0, 0)")]
fn one_key_missing_among_hundreds_is_noticed() {
    let (q, v) =
        (Array2::zeros((1, 1)), Array2::from_shape_fn((300, 1), |(j, _)| (-1_f64).powi(j as i32)));
    let head = Head::new([q.view(), v.view(), v.view()], 1.0, false, DType::Bf16);
    head.forward().assert_near("y", DType::Bf16, (&q + 1.0 / 299.0).view());
}
