//! Arguments of the gated activation.

use super::Operand;
use crate::rules::gated::Gate;

/// Every operand that is present has `len` elements, in the kernel's format. The launch has
/// [`Bounds::blocks_for`](crate::kernel::Bounds::blocks_for) that length.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct GatedArgs<const IN: usize, const OUT: usize> {
    pub inputs: [Operand; IN],
    pub outputs: [Operand; OUT],
    pub len: u64,
    pub gate: Gate,
}

/// From `[gate, up]` to `[y]`.
pub type GatedForwardArgs = GatedArgs<2, 1>;

/// From `[gate, up, dy]` to `[dgate, dup]`, either of which may be absent.
pub type GatedBackwardArgs = GatedArgs<3, 2>;
