//! A lent view cannot outlive its stream.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let view = unsafe { View::<f32>::lent(&stream, 0, 0) }.unwrap();
    drop(stream);
    view.len();
}
