//! A view cannot outlive its buffer.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let view = {
        let brief = Buffer::<f32>::zeroed(&stream, 1).unwrap();
        brief.view()
    };
    view.len();
}
