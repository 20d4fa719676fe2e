//! A view for reading cannot be written.

use fusedstep::{ops::*, *};

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
    ScaleTensors::in_place(buffer.view());
}
