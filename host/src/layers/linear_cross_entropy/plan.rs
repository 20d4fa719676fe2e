//! How the fused output layer cuts up a batch to fit its scratch. None of it depends on the device.
//!
//! ```text
//! scratch:  | divisor, row losses | running sums of dW | one chunk's logits | split-K |
//! ```
//!
//! Every chunk reads and rewrites the running sums, so chunks are as large as they can be.

use fusedstep_kernels::abi::{Accumulate, Format, Matrix};

use crate::dense::Splits;
use crate::gemm::{Cursor, SplitLimits};
use crate::layers::matrices::SPLIT_LIMITS;
use crate::memory;

const LINE_BYTES: u64 = memory::LINE_BYTES as u64;

/// A band starts at a whole patch, which also aligns its columns of the logits.
const PATCH_ROWS: u32 = Accumulate::PATCH[0];
const PATCH_COLUMNS: u32 = Accumulate::PATCH[1];

/// The rows of the largest job. Chunks and bands are multiples of it where they can be.
const JOB_ROWS: u32 = 256;

/// Split-K keeps at least one part in this many of the scratch.
const SPLIT_K_SHARE: u64 = 64;

/// The sizes of a call.
#[derive(Clone, Copy, Debug)]
pub struct Extents {
    pub rows: u32,
    pub width: u32,
    /// The weight's rows: the classes, and any padding after them.
    pub weight_rows: u32,
    pub format: Format,
}

/// Where the `f32` sums of a half-precision `dW` are kept between chunks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunningSums {
    /// There is no `dW`, or it is `f32` and so holds its own.
    None,
    /// Half of them are in `dW`'s own memory. That fits 128,256 × 2,048 in one band.
    HalfInScratch,
    InScratch,
}

impl RunningSums {
    /// For this `dW`, which may be absent.
    pub fn of(dweight: Matrix, format: Format) -> Self {
        if !dweight.is_present() || !format.is_half() {
            Self::None
        } else if dweight.is_aligned()
            && [dweight.rows % PATCH_ROWS, dweight.columns % PATCH_COLUMNS] == [0, 0]
        {
            Self::HalfInScratch
        } else {
            Self::InScratch
        }
    }

    /// How many matrices the size of `dW` they take from the scratch.
    fn matrices(self) -> u64 {
        match self {
            Self::None => 0,
            Self::HalfInScratch => 1,
            Self::InScratch => 2,
        }
    }
}

/// The pieces of a call, and their places in the scratch.
#[derive(Clone, Copy)]
pub struct Plan {
    /// The logits of a whole chunk.
    pub logits: Matrix,
    /// The rows of `dW` that one pass over the batch makes. There is more than one band only if all
    /// the running sums do not fit, and each band then computes the logits again.
    pub band_rows: u32,
    /// For a whole band. Those that are not in the scratch are absent.
    pub sums: [Matrix; 2],
    split_k: (Cursor, SplitLimits),
}

impl Extents {
    /// The scratch with which the batch is one chunk. It never falls as the rows grow.
    pub fn unchunked_bytes(self) -> u64 {
        let splits = self.splits((Cursor { address: 0 }, SPLIT_LIMITS), self.rows);
        let logits = self.logits_pitch() * u64::from(self.rows);
        self.losses_bytes() + logits + splits.forward.bytes.max(splits.backward_bytes())
    }

    /// Scratch that is enough for [`Plan::new`] whatever the tensors: it has room for a chunk of one
    /// row, in the quarter that the running sums leave, and for the narrowest band.
    pub fn least_bytes(self) -> u64 {
        let band = 2 * self.sums_pitch() * u64::from(PATCH_ROWS) + 2 * LINE_BYTES;
        let chunked = self.losses_bytes() + 5 * self.logits_pitch().max(band);
        chunked.min(self.unchunked_bytes())
    }

    /// The divisor of the mean, and then each row's loss.
    fn losses_bytes(self) -> u64 {
        (4 * (1 + u64::from(self.rows))).next_multiple_of(LINE_BYTES)
    }

    /// Rows are whole cache lines, so that a vocabulary such as 50,257 takes the fast kernels.
    fn logits_pitch(self) -> u64 {
        (u64::from(self.weight_rows) * u64::from(self.format.size())).next_multiple_of(LINE_BYTES)
    }

    fn sums_columns(self) -> u32 {
        self.width.next_multiple_of(PATCH_COLUMNS)
    }

    fn sums_pitch(self) -> u64 {
        2 * u64::from(self.sums_columns())
    }

    fn splits(self, split_k: (Cursor, SplitLimits), rows: u32) -> Splits {
        Splits::new(split_k, self.format, [rows, self.width, self.weight_rows], false)
    }
}

impl Plan {
    /// For the `bytes` of scratch from an aligned `start` on: at least [`Extents::least_bytes`].
    pub fn new(extents: Extents, sums: RunningSums, start: u64, bytes: u64) -> Self {
        let Extents { rows, weight_rows, .. } = extents;
        let (mut cursor, pitch) = (Cursor { address: start }, extents.logits_pitch());
        cursor.skip(extents.losses_bytes());
        let end = match pitch * u64::from(rows) <= bytes - extents.losses_bytes() {
            true => None,
            false => {
                Some(start + bytes - bytes.saturating_sub(extents.losses_bytes()) / SPLIT_K_SHARE)
            }
        };

        let (mut band_rows, mut chunk_rows, mut matrices) =
            (weight_rows, rows, [Matrix::ABSENT; 2]);
        if let Some(end) = end {
            // With less than a quarter left for the logits, chunks would be so short that moving the
            // running sums would cost more than another band does.
            let for_sums = (end - cursor.address) / 4 * 3;
            if let Some(most) = for_sums.checked_div(sums.matrices() * extents.sums_pitch()) {
                band_rows = even_pieces(weight_rows.next_multiple_of(PATCH_ROWS), most, PATCH_ROWS);
            }
            for matrix in matrices.iter_mut().take(sums.matrices() as usize) {
                *matrix = cursor.matrix([band_rows, extents.sums_columns()], 2);
            }
            chunk_rows = even_pieces(rows, (end - cursor.address) / pitch, 1);
        }
        let logits = Matrix::new(cursor.address, [chunk_rows, weight_rows], pitch);
        cursor.skip(pitch * u64::from(chunk_rows));
        let left = SPLIT_LIMITS.bytes.min(start + bytes - cursor.address);
        let split_k = (cursor, SplitLimits { bytes: left, ..SPLIT_LIMITS });
        Self { logits, band_rows, sums: matrices, split_k }
    }

    /// The split-K scratch for a chunk of `rows`.
    pub fn splits(&self, extents: Extents, rows: u32) -> Splits {
        extents.splits(self.split_k, rows)
    }
}

/// The length that cuts `total` into the fewest pieces of at most `most`, as evenly as multiples of
/// [`JOB_ROWS`] allow, or of `unit` if `most` is less than that.
fn even_pieces(total: u32, most: u64, unit: u32) -> u32 {
    let Some(most) = u32::try_from(most).ok().filter(|&most| most < total) else { return total };
    let unit = if most >= JOB_ROWS { JOB_ROWS } else { unit };
    total.div_ceil(total.div_ceil(most / unit * unit)).next_multiple_of(unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan([rows, width, weight_rows]: [u32; 3], sums: RunningSums, bytes: u64) -> Plan {
        Plan::new(Extents { rows, width, weight_rows, format: Format::Bf16 }, sums, 256, bytes)
    }

    #[test]
    fn real_models_get_few_chunks_and_bands() {
        for (extents, chunk_rows, band_rows) in [
            ([4096, 576, 49_152], 4096, 49_152),
            ([16_384, 576, 49_152], 8192, 49_152),
            ([16_384, 768, 50_257], 8192, 50_272),
            ([8192, 2048, 128_256], 2048, 128_256),
            ([8192, 4096, 128_256], 2048, 64_256),
        ] {
            let plan = plan(extents, RunningSums::HalfInScratch, (1 << 30) - 255);
            assert_eq!((plan.logits.rows, plan.band_rows), (chunk_rows, band_rows), "{extents:?}");
        }
    }

    #[test]
    fn every_plan_stays_inside_its_scratch() {
        let sizes = [1, 7, 33, 300, 5000, 1 << 20];
        let pairs = sizes.into_iter().flat_map(|first| sizes.map(|second| (first, second)));
        for [rows, width, weight_rows] in pairs.flat_map(|(a, b)| sizes.map(|c| [a, b, c])) {
            let least = Extents { rows, width, weight_rows, format: Format::Bf16 }.least_bytes();
            for sums in [RunningSums::None, RunningSums::HalfInScratch, RunningSums::InScratch] {
                for bytes in [least, least + 100, 2 * least + 1, 50 * least] {
                    let Plan { logits, band_rows, split_k: (cursor, limits), .. } =
                        plan([rows, width, weight_rows], sums, bytes);
                    assert!(logits.rows >= 1 && band_rows >= 1);
                    assert!(cursor.address + limits.bytes <= 256 + bytes);
                }
            }
        }
    }
}
