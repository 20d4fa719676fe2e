//! Slicing uses up a view for writing, so two slices cannot overlap.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
    let view = buffer.view_mut();
    let _parts = [view.slice(..1), view.slice(..1)];
}
