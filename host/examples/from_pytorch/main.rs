//! Takes over a run from PyTorch's AdamW, and checks that it ends where PyTorch does.
//!
//! ```sh
//! python3 host/examples/from_pytorch/run_adamw.py target/from_pytorch
//! cargo run --example from_pytorch target/from_pytorch
//! ```

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use fusedstep::{Adam, Buffer, Device, LoadOptions, LossScale, Optimizer, Stream, Update};
use safetensors::SafeTensors;

/// As in run_adamw.py.
const NAMES: [&str; 4] = ["0.weight", "2.weight", "0.bias", "2.bias"];
const STEPS: usize = 10;

/// Rounding differs. One step moves a parameter by about 0.01.
const TOLERANCE: f32 = 2e-6;

fn main() -> Result<()> {
    let folder = env::args_os().nth(1).context("pass the folder that run_adamw.py wrote")?;
    let folder = PathBuf::from(folder);
    let file = fs::read(folder.join("run.safetensors"))
        .with_context(|| format!("run `run_adamw.py {}` first", folder.display()))?;
    let run = SafeTensors::deserialize(&file)?;

    let device = if cfg!(feature = "cuda") { Device::cuda(0)? } else { Device::emulator() };
    let stream = Stream::new(&device)?;
    let upload = |prefix: &str| -> Result<Vec<Buffer<f32>>> {
        let one =
            |name| Ok(Buffer::from_slice(&stream, &read(&run, &format!("{prefix}.{name}"))?)?);
        NAMES.into_iter().map(one).collect()
    };

    // Only the groups and names must match. Every setting comes from the checkpoint.
    let mut params = upload("before")?;
    let named = || NAMES.into_iter().zip(&params);
    let mut optimizer = Optimizer::builder(&stream)
        .group("weights", Adam::new(0.0), named().filter(|(name, _)| name.ends_with("weight")))
        .group("biases", Adam::new(0.0), named().filter(|(name, _)| name.ends_with("bias")))
        .loss_scale(LossScale::dynamic())
        .build()?;
    let options = LoadOptions::new().use_saved_settings();
    optimizer.load_with(&stream, folder.join("optimizer.safetensors"), &mut params, options)?;

    for step in 0..STEPS {
        let grads = upload(&format!("grad{step}"))?;
        optimizer.step(&stream, params.iter_mut().zip(&grads).map(|(p, g)| Update::new(p, g)))?;
    }

    let report = optimizer.wait_report(&stream)?;
    let scale = read(&run, "scale")?;
    ensure!(scale == [report.loss_scale], "the scale is {}, not {scale:?}", report.loss_scale);
    let mut largest = 0.0_f32;
    for (name, param) in NAMES.into_iter().zip(&params) {
        let theirs = read(&run, &format!("after.{name}"))?;
        for (ours, theirs) in param.to_vec(&stream)?.into_iter().zip(theirs) {
            let difference = (ours - theirs).abs();
            ensure!(difference <= TOLERANCE, "`{name}` has {ours} where PyTorch has {theirs}");
            largest = largest.max(difference);
        }
    }
    println!("Reached step {} on {device}, within {largest:.1e} of PyTorch.", report.step);
    Ok(())
}

fn read(file: &SafeTensors<'_>, name: &str) -> Result<Vec<f32>> {
    let (values, _) = file.tensor(name)?.data().as_chunks();
    Ok(values.iter().copied().map(f32::from_le_bytes).collect())
}
