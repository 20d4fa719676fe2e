//! A buffer cannot be dropped while a view of it is in use.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let buffer = Buffer::<f32>::zeroed(&stream, 4).unwrap();
    let view = buffer.view();
    drop(buffer);
    view.to_vec(&stream).unwrap();
}
