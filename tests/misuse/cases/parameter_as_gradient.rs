//! One buffer cannot be both a parameter and its gradient.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let mut buffer = Buffer::<f32>::zeroed(&stream, 4).unwrap();
    Update::new(buffer.view_mut(), buffer.view());
}
