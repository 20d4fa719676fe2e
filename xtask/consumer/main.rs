//! A new user's first program: one optimizer step. `cargo xtask package` builds it outside the
//! workspace.

use fusedstep::{Adam, Buffer, Device, Optimizer, Stream, Update};

fn main() -> fusedstep::Result<()> {
    let device = if cfg!(feature = "cuda") { Device::cuda(0)? } else { Device::emulator() };
    let stream = Stream::new(&device)?;
    let mut weight = Buffer::from_slice(&stream, &[1.0_f32, 1.0])?;
    let grad = Buffer::from_slice(&stream, &[3.0_f32, -4.0])?;
    let mut optimizer =
        Optimizer::builder(&stream).group("all", Adam::new(0.25), [("weight", &weight)]).build()?;
    optimizer.step(&stream, [Update::new(&mut weight, &grad)])?;

    // Adam's first step moves each weight by the learning rate, against its gradient.
    let found = weight.to_vec(&stream)?;
    assert!((found[0] - 0.75).abs() < 1e-6 && (found[1] - 1.25).abs() < 1e-6, "{found:?}");
    println!("a new program took a step on {device}");
    Ok(())
}
