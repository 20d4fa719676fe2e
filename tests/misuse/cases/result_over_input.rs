//! A result cannot be written over an input.

use fusedstep::{ops::*, *};

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let mut plan = Plan::new(&stream, [1]).unwrap();
    let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
    Norm::l2().total(&mut buffer).run(&stream, &mut plan, [&buffer]);
}
