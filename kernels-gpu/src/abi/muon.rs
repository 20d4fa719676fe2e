//! The arguments of Muon's passes between the parameters and the iteration's scratch.

use super::{Matrix, Ptr, UpdateArgs, WideDivisor};
use crate::rules::muon::MuonStep;

/// Where one of Muon's matrices lies in its parameter, and so in the gradient and the state.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct Placement {
    /// Its first element.
    pub start: u64,
    /// The parameter's index in every column.
    pub tensor: u32,
    /// Whether it has a row for each input, rather than each output.
    pub is_transposed: bool,
}

/// How the matrices of a batch are cut into spans. A *run* is as much of a matrix as is contiguous
/// both in its parameter and in the scratch: all of it, or one row.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Runs {
    /// The elements in a run.
    pub len: u64,
    /// The elements from one row of a matrix to the next, in its parameter.
    pub pitch: u64,
    /// The spans in a run.
    pub spans_per_run: WideDivisor,
    /// The spans in a matrix.
    pub spans: WideDivisor,
}

impl Runs {
    /// The most elements in a span.
    pub const SPAN_LEN: u32 = 2048;

    /// For matrices like `x`, in `f16`, whose rows are `pitch` elements apart in their parameters.
    pub fn new(x: Matrix, pitch: u64) -> Self {
        let (rows, columns) = (x.rows, u64::from(x.columns));
        let is_dense = pitch == columns && x.pitch == 2 * columns;
        let (runs, len) = if is_dense { (1, u64::from(rows) * columns) } else { (rows, columns) };
        let per_run = len.div_ceil(Self::SPAN_LEN.into()) as u32;
        let [spans_per_run, spans] = [per_run, per_run * runs].map(WideDivisor::new);
        Self { len, pitch, spans_per_run, spans }
    }
}

/// A batch of matrices of one shape. Every pointer but `update`'s has a value for each matrix.
///
/// `guess` has a block for each matrix, and `normalise` has [`Self::NORMALISING_BLOCKS`]. The
/// other kernels have one for each span.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct MuonArgs {
    pub update: UpdateArgs<MuonStep>,
    pub placements: Ptr<Placement>,
    pub runs: Runs,
    /// In `f16`. It is `U` times its staging scale before the iteration, and `O` after it.
    pub x: Matrix,
    /// A batch whose matrices each have room for an `f64` for each span: its sum of `U`'s squares.
    pub squares: Matrix,
    /// The staging scales that `guess` chose.
    pub guesses: Ptr<f32>,
    /// What each `x` must be multiplied by to normalise it, as `normalise` found.
    pub factors: Ptr<f32>,
    /// Whether `apply` must do that, because the iteration has no rounds.
    pub is_unnormalised: bool,
}

impl MuonArgs {
    /// The blocks that share the rare work of staging a matrix again.
    pub const NORMALISING_BLOCKS: u32 = 8;
}

/// Adds a number to the diagonal of each square `f16` matrix of a batch, with a block for each.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct DiagonalArgs {
    pub matrix: Matrix,
    pub addend: f32,
}
