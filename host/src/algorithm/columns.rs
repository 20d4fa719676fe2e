//! Which column of a plan's table holds each tensor of an update.

use fusedstep_kernels::rules::state::MAX_STATES;

use crate::plan::Slot;

pub const GRAD: Slot = Slot::nth(0);
/// The master weights or their remainders where there are any, or else the parameter.
pub const WEIGHT: Slot = Slot::nth(1);
/// The parameter, where it has master weights.
pub const COPY: Slot = Slot::nth(2);
/// The rule's states, in the order that it declares them.
pub const STATE: [Slot; MAX_STATES] = [Slot::nth(3), Slot::nth(4), Slot::nth(5)];
/// The scales of 8-bit moments.
pub const FLOORS: Slot = Slot::nth(6);
/// The moving average of the weights.
pub const AVERAGE: Slot = Slot::nth(7);
