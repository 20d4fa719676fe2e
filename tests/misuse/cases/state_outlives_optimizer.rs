//! An optimizer's state cannot outlive it.

use fusedstep::*;

fn main() {
    let stream = Stream::new(&Device::emulator()).unwrap();
    let optimizer = Optimizer::<Adam>::builder(&stream).build().unwrap();
    let scale = optimizer.loss_scale();
    drop(optimizer);
    scale.len();
}
