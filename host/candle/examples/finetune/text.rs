//! The text, as batches of tokens.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{Device, Tensor};

/// A tenth of the text is held out, but at least one window and at most this many.
const MAX_HELD_OUT_WINDOWS: usize = 64;

/// The text is tokenized in pieces of about this size, since a tokenizer needs a hundred times the
/// memory of its input.
const PIECE_BYTES: usize = 1 << 20;

/// 2⁶⁴ over the golden ratio. Its multiples wrap around more evenly than random numbers would.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// A tokenizer that neither pads nor truncates, and whose ids the model has.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: usize,
}

impl Tokenizer {
    pub fn load(path: &Path, vocabulary: usize) -> Result<Self> {
        let inner = tokenizers::Tokenizer::from_file(path).map_err(Error::from_boxed);
        let mut inner = inner.with_context(|| format!("cannot read {}", path.display()))?;
        inner.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self { inner, vocabulary })
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let most = text.floor_char_boundary(PIECE_BYTES);
            let line_end = text[..most].rfind('\n').filter(|_| most < text.len());
            let (piece, rest) = text.split_at(line_end.map_or(most, |end| end + 1));
            ids.extend(self.inner.encode_fast(piece, false).map_err(Error::from_boxed)?.get_ids());
            text = rest;
        }
        let (largest, size) = (ids.iter().copied().max().unwrap_or(0), self.vocabulary);
        ensure!(
            (largest as usize) < size,
            "the tokenizer gave id {largest}, but `vocab_size` is {size}"
        );
        Ok(ids)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(Error::from_boxed)
    }
}

/// Windows of the text, and the token that follows each position. Both are windows × context.
pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
}

pub struct Text {
    pub tokens: Vec<u32>,
    held_out_start: usize,
    context: usize,
    device: Device,
}

impl Text {
    pub fn load(
        path: &Path,
        tokenizer: &Tokenizer,
        context: usize,
        device: &Device,
    ) -> Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let tokens = tokenizer.encode(&text)?;
        let (len, least) = (tokens.len(), 2 * (context + 1));
        ensure!(
            len >= least,
            "{} is too short: it has {len} tokens, and a window to train on and one to hold out take \
             {least}; pass more text or a smaller `--context`",
            path.display()
        );
        let held_out = (len / 10 / context).clamp(1, MAX_HELD_OUT_WINDOWS) * context + 1;
        Ok(Self { tokens, held_out_start: len - held_out, context, device: device.clone() })
    }

    /// Tells this text from another, so that a run is not resumed on the wrong one.
    pub fn fingerprint(&self) -> u64 {
        self.tokens.iter().fold(1, |sum, &id| sum.wrapping_mul(GOLDEN_STEP).wrapping_add(id.into()))
    }

    /// A run's batch number `index`. It depends on no earlier batch, so a resumed run needs no state.
    pub fn training_batch(&self, seed: u64, index: u64, windows: usize) -> Result<Batch> {
        let choices = (self.held_out_start - self.context) as u128;
        let start = |window: u64| {
            let fraction = window.wrapping_add(seed.rotate_left(32)).wrapping_mul(GOLDEN_STEP);
            ((u128::from(fraction) * choices) >> 64) as usize
        };
        let first = index * windows as u64;
        self.batch(&Vec::from_iter((first..).take(windows).map(start)))
    }

    /// All the held-out text, in batches of up to `windows`.
    pub fn held_out_batches(&self, windows: usize) -> Result<Vec<Batch>> {
        let starts = (self.held_out_start..self.tokens.len() - 1).step_by(self.context);
        Vec::from_iter(starts).chunks(windows).map(|starts| self.batch(starts)).collect()
    }

    fn batch(&self, starts: &[usize]) -> Result<Batch> {
        let shifted = |shift| {
            let window = move |&start| &self.tokens[start + shift..][..self.context];
            let ids = starts.iter().flat_map(window).copied().collect();
            Tensor::from_vec(ids, (starts.len(), self.context), &self.device)
        };
        Ok(Batch { inputs: shifted(0)?, targets: shifted(1)? })
    }
}
