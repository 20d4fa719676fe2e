//! Attention's rules, applied to a warp's scores where the tensor cores leave them.
//!
//! A lane has two rows of each fragment. They are numbered through the accumulator, so that its row
//! `r` lies `8·r` below its first. The four lanes of a quad share their rows.

use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::reduce;
use crate::device::{afresh, lane_afresh};
use crate::rules::attention::{Mask, RunningSoftmax, weight};

/// The lanes that share a row.
pub const QUAD: u32 = 4;

/// Something for each of a lane's rows.
pub type PerRow<V, const M: usize> = [[V; 2]; M];

/// Calls `visit` with the number of each of this lane's rows, and the index of that in a [`PerRow`].
#[cfg_attr(gpu, inline(always))]
pub fn each_row<const M: usize>(mut visit: impl FnMut(u32, [usize; 2])) {
    let first = lane_afresh() / QUAD;
    for row in 0..2 * M {
        visit(first + 8 * row as u32, [row / 2, row % 2]);
    }
}

/// Sets to −∞ the scores that `mask` hides, where rows are queries. The warp's first score is that
/// of `first_query` and `first_key`. The one that goes with the columns may be a negative `i32`.
#[cfg_attr(gpu, inline(always))]
pub fn mask_keys<const M: usize, const N: usize>(
    scores: &mut Accumulator<M, N>,
    mask: Mask,
    [first_query, first_key]: [u32; 2],
) {
    let own_key = first_key.wrapping_add(lane_afresh() % QUAD * 2);
    each_row::<M>(|row, at| {
        let seen = mask.keys_seen(first_query + row) as i32 - own_key as i32;
        scores.map_row(at, |by, score| if (by as i32) < seen { score } else { f32::NEG_INFINITY });
    });
}

/// Like [`mask_keys`], where rows are keys. It leaves the scores of queries past the valid ones,
/// whose [terms](crate::rules::attention::QueryTerms::UNSEEING) hide them.
#[cfg_attr(gpu, inline(always))]
pub fn mask_queries<const M: usize, const N: usize>(
    scores: &mut Accumulator<M, N>,
    mask: Mask,
    [first_query, first_key]: [u32; 2],
) {
    let own_query = first_query.wrapping_add(lane_afresh() % QUAD * 2);
    each_row::<M>(|row, at| {
        let blind = mask.first_query(first_key + row) as i32 - own_query as i32;
        scores.map_row(at, |by, score| if (by as i32) < blind { f32::NEG_INFINITY } else { score });
    });
}

/// The online softmax of a warp's queries. Until the end, a lane sums only its own weights.
pub struct Softmaxes<const M: usize>(PerRow<RunningSoftmax, M>);

impl<const M: usize> Softmaxes<M> {
    pub const EMPTY: Self = Self([[RunningSoftmax::EMPTY; 2]; M]);

    /// Turns `scores` into weights. Returns what each row's earlier weighted values must shrink by.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn absorb<const N: usize>(
        &mut self,
        scores: &mut Accumulator<M, N>,
        exponent_scale: f32,
    ) -> PerRow<f32, M> {
        let mut shrinks = [[1.0; 2]; M];
        each_row::<M>(|_, at @ [m, half]| {
            let softmax = &mut self.0[m][half];
            // SAFETY: the caller's condition.
            let largest = unsafe { reduce::lanes(scores.reduce_row(at, f32::max), QUAD, f32::max) };
            shrinks[m][half] = softmax.raise(largest, exponent_scale);
            scores.map_row(at, |_, score| weight(score, exponent_scale, softmax.largest));
            let sum = softmax.sum + scores.reduce_row(at, |a, b| a + b);
            // Pinned here, or the weights would stay in registers until the next step.
            softmax.sum = f32::from_bits(afresh(sum.to_bits()));
        });
        shrinks
    }

    /// Returns what multiplies each row's weighted values, and its log-sum-exp.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finish(self, reciprocal: impl Fn(f32) -> f32) -> [PerRow<f32, M>; 2] {
        let [mut factors, mut logs] = [[[0.0; 2]; M]; 2];
        each_row::<M>(|_, [m, half]| {
            let own = self.0[m][half];
            // SAFETY: the caller's condition.
            let sum = unsafe { reduce::lanes(own.sum, QUAD, |a, b| a + b) };
            let whole = RunningSoftmax { sum, ..own };
            (factors[m][half], logs[m][half]) =
                (whole.normalizer(&reciprocal), whole.log_sum_exp());
        });
        [factors, logs]
    }
}

/// Multiplies each row by its factor.
#[cfg_attr(gpu, inline(always))]
pub fn scale_rows<const M: usize, const N: usize>(
    sums: &mut Accumulator<M, N>,
    factors: PerRow<f32, M>,
) {
    each_row::<M>(|_, at @ [m, half]| sums.map_row(at, |_, sum| sum * factors[m][half]));
}

/// Multiplies the first `valid` rows by `factor`. The others, which may hold NaN, become zeros.
#[cfg_attr(gpu, inline(always))]
pub fn scale_valid_rows<const M: usize, const N: usize>(
    sums: &mut Accumulator<M, N>,
    factor: f32,
    valid: u32,
) {
    each_row::<M>(|row, at| {
        sums.map_row(at, |_, sum| if row < valid { sum * factor } else { 0.0 })
    });
}
