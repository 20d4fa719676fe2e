//! Chooses between the families of kernels.

use fusedstep_kernels::abi::{AttentionArgs, AttentionGradArgs, AttentionShape, Format};

use super::{hopper, portable};
use crate::{Result, Stream};

/// What picks the kernels for a call.
///
/// For each unsafe method: the argument's tensors are of this type and width, live, on the stream's
/// device and retained by the stream, and what is written overlaps nothing else.
#[derive(Clone, Copy)]
pub struct Variant {
    pub format: Format,
    pub width: u32,
    /// Whether only the portable kernels may run.
    pub portable: bool,
}

impl Variant {
    pub unsafe fn forward(self, stream: &Stream, args: AttentionArgs) -> Result<()> {
        let forward = match !self.portable && hopper::takes_forward(stream, &args) {
            true => hopper::forward,
            false => portable::forward,
        };
        // SAFETY: the type's conditions, and those kernels take this call.
        unsafe { forward(stream, (self.format, self.width), args) }
    }

    pub unsafe fn backward(self, stream: &Stream, args: AttentionGradArgs) -> Result<()> {
        let backward = match !self.portable && hopper::takes_backward(stream, &args) {
            true => hopper::backward,
            false => portable::backward,
        };
        // SAFETY: the type's conditions, and those kernels take this call.
        unsafe { backward(stream, (self.format, self.width), args) }
    }
}

/// The aligned scratch that the backward pass needs, on any GPU.
pub fn scratch_bytes(shape: &AttentionShape) -> usize {
    let rows = AttentionGradArgs::term_rows(shape.queries);
    shape.first_row([shape.batch, 0], rows) * size_of::<[f32; 2]>()
}
