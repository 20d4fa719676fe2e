//! Safe code cannot make a view from an address.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    View::<f32>::from_raw(stream.device(), 256, 1);
}
