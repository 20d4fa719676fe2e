//! The inputs and the timer that every layer's rows share.

use anyhow::Result;
use fusedstep::{Buffer, Element, Stream, bf16};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::data::Normal;
use crate::timer::{Case, Timer};

/// Runs in each graph, as for the peers.
const UNROLL: usize = 4;
/// A run with this many takes milliseconds, and has a graph to itself.
const MANY_FLOPS: usize = 2_000_000_000_000;

pub struct Rig<'a, 'stream> {
    timer: &'a mut Timer<'stream>,
    normal: Normal,
}

impl<'a, 'stream> Rig<'a, 'stream> {
    pub fn new(timer: &'a mut Timer<'stream>) -> Result<Self> {
        Ok(Self { normal: Normal::new(timer.stream)?, timer })
    }

    /// Whether `--works` asks for any of these rows. It is matched against "`op` `work`".
    pub fn wants(&self, ops: &[&str], work: &str) -> bool {
        ops.iter().any(|op| self.timer.wants(&format!("{op} {work}")))
    }

    /// Normally distributed values.
    pub fn random(&mut self, len: usize, deviation: f64) -> Result<Buffer<bf16>> {
        self.normal.tensor(self.timer.stream, len, deviation)
    }

    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Ok(Buffer::zeroed(self.timer.stream, len)?)
    }

    pub fn upload<T: Element>(&self, values: impl Iterator<Item = T>) -> Result<Buffer<T>> {
        Ok(Buffer::from_slice(self.timer.stream, &values.collect::<Vec<_>>())?)
    }

    /// Ids or labels, drawn evenly from those below `limit`.
    pub fn ids(len: usize, limit: usize) -> impl Iterator<Item = i32> {
        let mut random = SmallRng::seed_from_u64(0);
        (0..len).map(move |_| random.random_range(0..limit as i32))
    }

    /// Times a row, if it is wanted. It must move at least `elements` of `bf16`, and is rated by
    /// those unless it has `flops`.
    pub fn measure(
        &mut self,
        (op, work): (&str, &str),
        (elements, flops): (usize, usize),
        run: impl FnMut(&Stream) -> fusedstep::Result<()>,
    ) -> Result<()> {
        if !self.wants(&[op], work) {
            return Ok(());
        }
        let unroll = if flops < MANY_FLOPS { UNROLL } else { 1 };
        let bytes = elements * size_of::<bf16>();
        self.timer.measure_flops(Case { work, op, bytes, unroll }, flops, run)
    }
}
