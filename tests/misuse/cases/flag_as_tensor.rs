//! A flag is not a tensor.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    Update::without_grad(&mut Buffer::<i32>::zeroed(&stream, 1).unwrap());
}
