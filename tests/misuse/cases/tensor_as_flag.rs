//! A tensor is not a flag.

use fusedstep::{ops::*, *};

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
    Scale::new(2.0).overflow(&mut buffer);
}
