//! Which tile, split-K slice and matrix of the batch a block works on.

use core::ops::Range;

use crate::abi::{GemmArgs, Layout, Schedule, Triangle};
use crate::shapes::{STEP_BYTES, TileShape};

/// One block's share of a job.
#[derive(Clone)]
pub struct Job {
    /// The first row and column of its tile.
    pub corner: [u32; 2],
    pub slice: u32,
    pub batch_index: u32,
    /// The slice's steps along `k`.
    pub steps: Range<u32>,
}

impl Job {
    /// The share of block number `block`, in a grid that has a cluster for every job.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(schedule: &Schedule, shape: TileShape, block: u32) -> Self {
        let (index, rank_in_cluster) = (block / shape.cluster, block % shape.cluster);
        let (slice_of_batch, tile) = schedule.tiles.count().divide(index);
        let (batch_index, slice) = schedule.slices.divide(slice_of_batch);
        let [row, column] = schedule.tiles.position(tile);
        let first_step = slice * schedule.steps_per_slice;
        Self {
            corner: [row * shape.job_rows() + rank_in_cluster * shape.rows, column * shape.columns],
            slice,
            batch_index,
            steps: first_step..schedule.steps.min(first_step + schedule.steps_per_slice),
        }
    }
}

/// For a layout that is [chosen at launch](Layout::IS_CHOSEN_AT_LAUNCH), whose tiles are square and
/// whose elements have two bytes.
impl Job {
    /// Moves a job of a folded [`Triangle`] to its place in `C`. Any other stays where it is.
    #[cfg_attr(gpu, inline(always))]
    pub fn unfold<L: Layout, E>(&mut self, gemm: &GemmArgs<L, E>, shape: TileShape) {
        if gemm.layout.is_triangle() {
            let (side, [top, left]) = (shape.columns, self.corner);
            let triangle = Triangle(gemm.output.c.rows.div_ceil(side));
            let [row, column] = triangle.unfold([top / side, left / side]);
            self.corner = [row * side + top % side, column * side];
        }
    }

    /// The step from which operand `which` is MN-major. That is no sooner for `A` than for `B`.
    #[cfg_attr(gpu, inline(always))]
    pub fn first_mn_major_step(&self, layout: &impl Layout, shape: TileShape, which: usize) -> u32 {
        layout.first_mn_major(which, self.corner[which], shape.columns) / (STEP_BYTES / 2)
    }
}
