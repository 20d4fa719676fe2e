//! One buffer cannot be written twice in a list.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let mut plan = Plan::new(&stream, [1]).unwrap();
    let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
    ops::zero(&stream, &mut plan, [buffer.view_mut(), buffer.view_mut()]);
}
