//! Arguments of the softmax cross-entropy.
//!
//! Beyond the launch contract: the logits and their gradient are `batch` × `classes`, in the
//! kernel's format, and a launch has the grid that [`CrossEntropyArgs::grid`] gives.

use super::{Operand, Ptr, Scalar};
use crate::device::WARP_SIZE;
use crate::kernel::Grid;

/// The most rows, and the most classes.
pub const MAX_LOSS_EXTENT: u32 = 1 << 30;

/// The logits that a thread loads before it waits for the first. Not tuned by measurement.
pub const LOGITS_IN_FLIGHT: usize = 4;

/// The most threads on a row. With few rows under way at once, even long ones stay in the L2 cache
/// between their three readings.
pub const MAX_LOSS_TEAM: u32 = 1024;

/// The block that teams of up to a warp share.
const SHARED_BLOCK: u32 = 128;

/// Each row's loss, and the gradient of their mean.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct CrossEntropyArgs {
    pub logits: Operand,
    /// One for each row, of any value.
    pub labels: Ptr<i32>,
    /// Receives a number for each row, in the type that the kernel computes in.
    pub row_losses: Ptr<u8>,
    /// Written if present.
    pub grad: Operand,
    /// Multiplies the gradient.
    pub loss_scale: Scalar,
    pub batch: u32,
    /// At least 1.
    pub classes: u32,
}

impl CrossEntropyArgs {
    /// The threads on a row: a power of two. It depends on nothing but the classes, and so neither
    /// does the order of a row's sum.
    #[inline(always)]
    pub(crate) fn team(&self) -> u32 {
        self.classes.div_ceil(2 * LOGITS_IN_FLIGHT as u32).min(MAX_LOSS_TEAM).next_power_of_two()
    }

    /// A team of more than a warp has a block to itself.
    pub fn grid(&self) -> Grid {
        let threads = if self.team() <= WARP_SIZE { SHARED_BLOCK } else { self.team() };
        Grid { blocks: self.batch.div_ceil(threads / self.team()), threads }
    }
}

/// The mean of the rows' losses, or 0 if there are none. The launch has one block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct MeanLossArgs {
    /// `batch` numbers of the kernel's type.
    pub row_losses: Ptr<u8>,
    /// Receives one.
    pub loss: Ptr<u8>,
    pub batch: u32,
}
