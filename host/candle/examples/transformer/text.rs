//! Newton's *Opticks*, as batches of characters.

use std::collections::BTreeSet;

use candle_core::{Device, Result, Tensor};
use rand::{Rng, RngExt};

const OPTICKS: &[u8] = include_bytes!("data/opticks.txt");

/// The last tenth of the book is never trained on.
const HELD_OUT_SHARE: usize = 10;
pub const HELD_OUT_BATCHES: usize = 16;

/// Windows of the text, and the character that follows each position.
pub struct Batch {
    /// `[windows, context]`.
    pub inputs: Tensor,
    /// `[windows · context]`.
    pub targets: Tensor,
}

pub struct Text {
    /// The text as tokens. A byte's token is its position among the distinct bytes that occur.
    tokens: Vec<u32>,
    held_out_start: usize,
    context: usize,
    pub vocabulary: usize,
}

impl Text {
    pub fn new(context: usize) -> Self {
        let alphabet = Vec::from_iter(BTreeSet::from_iter(OPTICKS));
        let rank = |byte| alphabet.partition_point(|&other| other < byte) as u32;
        Self {
            tokens: OPTICKS.iter().map(rank).collect(),
            held_out_start: OPTICKS.len() - OPTICKS.len() / HELD_OUT_SHARE,
            context,
            vocabulary: alphabet.len(),
        }
    }

    pub fn random_batch(
        &self,
        windows: usize,
        rng: &mut impl Rng,
        device: &Device,
    ) -> Result<Batch> {
        let starts = (0..windows).map(|_| rng.random_range(0..self.held_out_start - self.context));
        self.batch(&starts.collect::<Vec<_>>(), device)
    }

    /// [`HELD_OUT_BATCHES`] batches, whose windows are spread evenly over the held-out text.
    pub fn held_out_batches(
        &self,
        windows: usize,
        device: &Device,
    ) -> impl Iterator<Item = Result<Batch>> {
        let room = self.tokens.len() - self.held_out_start - self.context;
        let start =
            move |window| self.held_out_start + window * room / (windows * HELD_OUT_BATCHES);
        (0..HELD_OUT_BATCHES).map(move |batch| {
            self.batch(&Vec::from_iter((batch * windows..(batch + 1) * windows).map(start)), device)
        })
    }

    fn batch(&self, starts: &[usize], device: &Device) -> Result<Batch> {
        let shifted = |shift| {
            let window = move |&start| &self.tokens[start + shift..][..self.context];
            Tensor::from_iter(starts.iter().flat_map(window).copied(), device)
        };
        Ok(Batch {
            inputs: shifted(0)?.reshape((starts.len(), self.context))?,
            targets: shifted(1)?,
        })
    }
}
