//! Arithmetic on numbers that are known only to lie in a range, with worst-case error bounds.

use fusedstep::DType;
use ndarray::{Array2, ArrayView2, Zip};

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub struct Format {
    /// The gap above 1.
    pub epsilon: f64,
    least_normal: f64,
    largest: f64,
    ties_away: bool,
}

impl Format {
    pub const TF32: Self = Self { epsilon: 1.0 / 1024.0, ties_away: true, ..Self::F32 };
    const F32: Self = Self::new(f32::EPSILON as f64, f32::MIN_POSITIVE as f64, f32::MAX as f64);

    const fn new(epsilon: f64, least_normal: f64, largest: f64) -> Self {
        Self { epsilon, least_normal, largest, ties_away: false }
    }

    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self::new(1.0 / 1024.0, 1.0 / 16_384.0, 65_504.0),
            DType::Bf16 => Self { epsilon: 1.0 / 128.0, ..Self::F32 },
            DType::F32 => Self::F32,
            _ => Self::new(f64::EPSILON, f64::MIN_POSITIVE, f64::MAX),
        }
    }

    /// To nearest, in one step, which `half`'s conversions from `f64` do not promise.
    fn round(self, value: f64) -> f64 {
        const EXPONENT: u64 = 0x7ff << 52;
        let gap = f64::from_bits(value.to_bits() & EXPONENT).max(self.least_normal) * self.epsilon;
        let gaps = value / gap;
        let rounded = gap * if self.ties_away { gaps.round() } else { gaps.round_ties_even() };
        if rounded.abs() > self.largest { rounded * f64::INFINITY } else { rounded }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub fn point(value: f64) -> Self {
        Self { low: value, high: value }
    }

    pub fn around(middle: f64, radius: f64) -> Self {
        Self { low: middle - radius, high: middle + radius }
    }

    pub fn middle(self) -> f64 {
        (self.low + self.high) / 2.0
    }

    pub fn radius(self) -> f64 {
        (self.high - self.low) / 2.0
    }

    /// The largest absolute value.
    pub fn size(self) -> f64 {
        self.high.max(-self.low)
    }

    pub fn contains(self, value: f64) -> bool {
        self.low <= value && value <= self.high
    }

    /// The least interval that holds both.
    pub fn or(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    /// Rounding keeps order, so the ends stay the ends. Often they meet, and the error is gone.
    pub fn rounded(self, format: Format) -> Self {
        Self { low: format.round(self.low), high: format.round(self.high) }
    }

    /// `function`, whose slope is at most `steepest`, computed to within `error`.
    pub fn through(self, function: fn(f64) -> f64, steepest: f64, error: f64) -> Self {
        Self::around(function(self.middle()), steepest * self.radius() + error)
    }

    /// The product, computed to within a relative `error`.
    pub fn times(self, other: Self, error: f64) -> Self {
        let spread = self.size() * other.radius() + self.radius() * other.middle().abs();
        Self::around(self.middle() * other.middle(), spread + error * self.size() * other.size())
    }
}

/// `a·b`, whose elements are in `stored`, summed in any order with `epsilon`.
///
/// A sum of n terms that are not 0 errs by at most `2n·ε·Σ|term|`. Rounding to nearest would need
/// only `n·ε/2`, but tensor cores truncate each term and then the sum, and in `f64` this function
/// errs as much as the kernel does. Integers add up exactly while `Σ|term|` is below `2/ε`.
pub fn product(
    a: ArrayView2<'_, Interval>,
    b: ArrayView2<'_, Interval>,
    stored: Format,
    epsilon: f64,
) -> Array2<Interval> {
    let dot = |of_a: &dyn Fn(Interval) -> f64, of_b: &dyn Fn(Interval) -> f64| {
        a.mapv(of_a).dot(&b.mapv(of_b))
    };
    // Tensor cores line terms up by their exponents, and a subnormal has the least normal one.
    let size = |x: Interval| if x.size() == 0.0 { 0.0 } else { x.size().max(stored.least_normal) };
    let (middles, sizes) = (dot(&Interval::middle, &Interval::middle), dot(&size, &size));
    let integers = a.iter().chain(b).all(|x| x.low == x.high && x.low.fract() == 0.0);
    if integers && sizes.iter().all(|size| size * epsilon < 2.0) {
        return middles.mapv(Interval::point);
    }
    let present = |x: Interval| f64::from(x.size() != 0.0);
    let spreads = dot(&Interval::size, &Interval::radius) + dot(&Interval::radius, &Interval::size);
    let underflow = f64::from(f32::MIN_POSITIVE);
    let sums = Zip::from(&middles).and(&spreads).and(&sizes);
    sums.and(&dot(&present, &present)).map_collect(|&middle, spread, size, terms| {
        Interval::around(middle, spread + terms * (2.0 * epsilon * size + underflow))
    })
}

#[test]
fn rounding_agrees_with_the_element_types() {
    let edges = [0.0, 1e-8, 3e-8, 9e-8, 6e-5, 257.0, 259.0, 2049.0, 2051.0, 65_519.0, 65_520.0];
    let values = crate::support::Values::new(0).signed(1000).into_iter().chain(edges);
    for value in values.map(|value| f64::from(value as f32)) {
        let (in_f16, in_bf16) = (fusedstep::f16::from_f32, fusedstep::bf16::from_f32);
        assert_eq!(Format::of(DType::F16).round(value), in_f16(value as f32).to_f64());
        assert_eq!(Format::of(DType::Bf16).round(value), in_bf16(value as f32).to_f64());
        assert_eq!(Format::of(DType::F32).round(value / 3.0), f64::from((value / 3.0) as f32));
        assert_eq!(Format::of(DType::F64).round(value / 3.0), value / 3.0);
    }
}
