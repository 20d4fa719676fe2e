//! Seeded inputs.

use std::ops::Range;

use fusedstep::Stream;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::{Guarded, Placement};

/// A source of numbers that are the same on every run and machine.
pub struct Values(Xoshiro256PlusPlus);

impl Values {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn within(&mut self, range: Range<f64>, len: usize) -> Vec<f64> {
        (0..len).map(|_| range.start + self.0.random::<f64>() * (range.end - range.start)).collect()
    }

    /// Values from −1 to 1, the size that [`assert_close`](super::assert_close) assumes.
    pub fn signed(&mut self, len: usize) -> Vec<f64> {
        self.within(-1.0..1.0, len)
    }

    /// A tensor of [`signed`](Self::signed) values.
    pub fn tensor(&mut self, stream: &Stream, at: impl Into<Placement>, len: usize) -> Guarded {
        Guarded::new(stream, at, &self.signed(len))
    }

    pub fn index(&mut self, len: usize) -> usize {
        self.0.random_range(0..len)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }
}
