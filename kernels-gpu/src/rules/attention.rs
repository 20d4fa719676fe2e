//! Attention for one head, with a scale `k` (arXiv:2205.14135 and 2307.08691).
//!
//! ```text
//! forward:   S = Q·Kᵀ, masked    L = ln Σ exp(k·S)    P = exp(k·S − L)    Y = P·V
//! backward:  D = Σ dY·Y          dP = dY·Vᵀ           dS = P·(dP − D)
//!            dV = Pᵀ·dY          dQ = k·dS·K          dK = k·dSᵀ·Q
//! ```
//!
//! Exponents are kept in base 2, so that a weight is one fused multiply-add and one `ex2`. A masked
//! score is −∞.

use core::f32::consts::{LN_2, LOG2_E};
use core::ops::Range;

use super::Real;
use crate::device::math::{approximate_exp2, approximate_log2};

/// Which keys each query of one sequence sees: always a run that starts at key 0.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    /// The valid queries. Later ones see nothing.
    pub queries: u32,
    /// The valid keys.
    pub keys: u32,
    /// Query `i` sees no key past `i + reach`.
    reach: i32,
}

impl Mask {
    /// A causal mask is aligned at the bottom right, so that the last query sees every key.
    #[inline(always)]
    pub fn new(queries: u32, keys: u32, causal: bool) -> Self {
        Self { queries, keys, reach: keys as i32 - if causal { queries as i32 } else { 0 } }
    }

    /// How many keys `query` sees.
    #[inline(always)]
    pub fn keys_seen(self, query: u32) -> u32 {
        let reached = (query as i32 + self.reach + 1).max(0) as u32;
        if query < self.queries { reached.min(self.keys) } else { 0 }
    }

    /// The first query that sees `key`, as all later valid ones do. It is `queries` if none does.
    #[inline(always)]
    pub fn first_query(self, key: u32) -> u32 {
        if key < self.keys { (key as i32 - self.reach).max(0) as u32 } else { self.queries }
    }

    /// How many keys any of `queries`, which is not empty, sees.
    #[inline(always)]
    pub fn keys_seen_by_any(self, queries: Range<u32>) -> u32 {
        let last = queries.end.min(self.queries).max(queries.start + 1) - 1;
        self.keys_seen(last)
    }

    /// How many keys all of `queries`, which is not empty, see. Scores before that need no mask.
    #[inline(always)]
    pub fn keys_seen_by_all(self, queries: Range<u32>) -> u32 {
        if queries.end <= self.queries { self.keys_seen(queries.start) } else { 0 }
    }

    /// The tiles of `tile` queries in which some query sees `first_key` or a later key.
    #[inline(always)]
    pub fn query_tiles(self, first_key: u32, tile: u32) -> Range<u32> {
        let (first, end) = (self.first_query(first_key), self.queries.div_ceil(tile));
        if first < self.queries { first / tile..end } else { end..end }
    }
}

/// What turns a score into an exponent of 2.
#[inline(always)]
pub fn exponent_scale(scale: f32) -> f32 {
    scale * LOG2_E
}

/// `2^(score·exponent_scale − offset)`.
#[inline(always)]
pub fn weight(score: f32, exponent_scale: f32, offset: f32) -> f32 {
    approximate_exp2(Real::mul_add(score, exponent_scale, -offset))
}

/// The online softmax of one query's scores (arXiv:1805.02867).
#[derive(Clone, Copy, Debug)]
pub struct RunningSoftmax {
    /// The largest exponent so far, which is the offset of every [`weight`].
    pub largest: f32,
    /// The sum of the weights so far.
    pub sum: f32,
}

impl RunningSoftmax {
    /// Before any key. The offset is finite, or a masked score would give `2^(−∞ + ∞)`.
    pub const EMPTY: Self = Self { largest: f32::MIN, sum: 0.0 };

    /// Makes way for scores of up to `largest_score`. Returns the factor by which the sum has
    /// shrunk, which the caller applies to its weighted values.
    #[inline(always)]
    pub fn raise(&mut self, largest_score: f32, exponent_scale: f32) -> f32 {
        let largest = self.largest.max(largest_score * exponent_scale);
        let shrink = approximate_exp2(self.largest - largest);
        *self = Self { largest, sum: self.sum * shrink };
        shrink
    }

    /// `L`, which is −∞ for a query that saw no key.
    #[inline(always)]
    pub fn log_sum_exp(self) -> f32 {
        (self.largest + approximate_log2(self.sum)) * LN_2
    }

    /// What multiplies the weighted values: 0 for a query that saw no key.
    #[inline(always)]
    pub fn normalizer(self, reciprocal: impl Fn(f32) -> f32) -> f32 {
        if self.sum == 0.0 { 0.0 } else { reciprocal(self.sum) }
    }
}

/// What the backward pass needs to know of one query.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QueryTerms {
    /// `L` in base 2: the offset under which a [`weight`] is `P`.
    pub offset: f32,
    /// `D`.
    pub projection: f32,
}

impl QueryTerms {
    /// For a query that sees no key. Every finite score then has a `P` of 0, even without a mask.
    pub const UNSEEING: Self = Self { offset: f32::INFINITY, projection: 0.0 };

    /// From `L` and `D`.
    #[inline(always)]
    pub fn new(log_sum_exp: f32, projection: f32) -> Self {
        match log_sum_exp {
            f32::NEG_INFINITY => Self::UNSEEING,
            _ => Self { offset: log_sum_exp * LOG2_E, projection },
        }
    }

    /// One element of `P`.
    #[inline(always)]
    pub fn probability(self, score: f32, exponent_scale: f32) -> f32 {
        weight(score, exponent_scale, self.offset)
    }

    /// One element of `dS`, from those of `P` and `dP`.
    #[inline(always)]
    pub fn score_grad(self, probability: f32, probability_grad: f32) -> f32 {
        probability * (probability_grad - self.projection)
    }
}
