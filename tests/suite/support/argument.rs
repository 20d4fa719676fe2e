//! The scalars and flags that operations take, in each of their forms.

use std::ops::Range;

use fusedstep::Stream;
use fusedstep::ops::Scalar;
use proptest::prelude::*;

use super::Guarded;

/// A number to pass from the host or on the device.
#[derive(Clone, Copy, Debug)]
pub struct Argument {
    pub value: f64,
    on_device: bool,
}

impl Argument {
    pub fn within(range: Range<f64>) -> impl Strategy<Value = Self> {
        (range, any::<bool>()).prop_map(|(value, on_device)| Self {
            value: if on_device { f64::from(value as f32) } else { value },
            on_device,
        })
    }

    pub fn place(self, stream: &Stream) -> PlacedArgument {
        PlacedArgument(self.value, self.on_device.then(|| Guarded::f32(stream, &[self.value])))
    }
}

pub struct PlacedArgument(f64, Option<Guarded>);

impl<'a> From<&'a PlacedArgument> for Scalar<'a> {
    fn from(PlacedArgument(value, buffer): &'a PlacedArgument) -> Self {
        buffer.as_ref().map_or(Self::Host(*value), |buffer| Self::Device(buffer.view()))
    }
}

/// A flag's value before a call: mostly clear, and when raised not always by 1.
pub fn flag_value() -> impl Strategy<Value = i32> {
    prop_oneof![10 => Just(0), 1 => Just(1), 1 => Just(-7)]
}

/// Checks that a flag is now 1 if the call should have raised it, and otherwise still `before`.
#[track_caller]
pub fn assert_flag(stream: &Stream, flag: &Guarded, before: i32, raised: bool) {
    assert_eq!(flag.scalar(stream), f64::from(if raised { 1 } else { before }), "the flag");
}
