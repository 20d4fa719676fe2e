//! What every test needs: a device, inputs and comparisons.

mod allocations;
mod compare;
mod guarded;
mod property;
mod values;

use std::sync::LazyLock;

use fusedstep::{Device, Stream};

pub use self::allocations::host_allocations;
pub use self::compare::{assert_close, assert_close_at, assert_same_bits, refusal};
pub use self::guarded::{Guarded, Placement};
pub use self::property::{COMPUTED_IN_F32, for_all, length, list_of, placement};
pub use self::values::Values;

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
