//! What every test needs: a device, inputs and comparisons.

mod algorithms;
mod allocations;
mod argument;
mod compare;
mod guarded;
mod list;
mod lone_rank;
mod model;
mod parameter;
mod property;
mod values;
mod warnings;

use std::sync::LazyLock;

use fusedstep::{Device, Stream};

pub(crate) use self::algorithms::for_each_algorithm;
pub use self::algorithms::{Subject, lively_scale, norm_type, slow_decay};
pub use self::allocations::host_allocations;
pub use self::argument::{Argument, assert_flag, flag_value};
pub(crate) use self::compare::assert_refused;
pub use self::compare::{assert_close, assert_close_at, assert_same_bits, refusal};
pub use self::guarded::{Guarded, Placement};
pub use self::list::{Shapes, assert_list_close, assert_unchanged, plan_for, read_all, tensors};
pub use self::lone_rank::LoneRank;
pub use self::model::{EVERY_STATE, Model, Options, group_of, read_state};
pub use self::parameter::{Parameter, assert_same_parameters, state_type};
pub use self::property::{COMPUTED_IN_F32, for_all, shapes, shapes_or_f64, staggered};
pub use self::values::Values;
pub use self::warnings::{assert_warns_once, warnings};

/// What a test returns, so that it can use `?`.
pub type Outcome = fusedstep::Result<()>;

/// A handle of the test's own, whose `allocated_bytes` other tests do not move.
pub fn private_device() -> Device {
    fusedstep_tests::open_device().expect("the device under test must open")
}

/// The device under test. It is shared so that a GPU compiles each kernel once.
pub fn device() -> Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(private_device);
    DEVICE.clone()
}

/// A new stream on [`device`].
pub fn stream() -> Stream {
    Stream::new(&device()).unwrap()
}
