//! What a step costs besides its kernels: queueing time, memory and start-up.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use fusedstep::{Buffer, Device, Float, Stream, Update, View, ViewMut, f16};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::data::workloads;
use crate::multi::amp_optimizer;
use crate::timer::{Timer, median};

/// Set for the process that [`cold_start`] times.
pub const COLD_START_CHILD: &str = "FUSEDSTEP_BENCH_COLD_START";

pub fn run(timer: &mut Timer<'_>) -> Result<()> {
    for tensors in [400, 4000] {
        for (views, raw) in [("buffers", false), ("raw views", true)] {
            let microseconds = queueing(timer, tensors, raw)?;
            timer.figure(
                &format!("{tensors} tensors, {views}"),
                "queue-step",
                microseconds,
                "µs",
            )?;
        }
    }
    for (work, lengths) in workloads()? {
        let percent = overhead::<f32>(timer.stream, &lengths, 8)?;
        timer.figure(work, "overhead-f32", percent, "%")?;
        let percent = overhead::<f16>(timer.stream, &lengths, 12)?;
        timer.figure(work, "overhead-f16", percent, "%")?;
    }
    let seconds = median((0..3).map(|_| cold_start()).collect::<Result<_>>()?);
    timer.figure("400 tensors", "cold-start", seconds, "s")
}

/// The host's median time in `step`, with the gradients shuffled to new addresses each time. Raw
/// views are the slow case: they must be sorted to check for overlap.
fn queueing(timer: &Timer<'_>, tensors: usize, raw: bool) -> Result<f64> {
    let (stream, device) = (timer.stream, timer.stream.device());
    let mut params = timer.pool.tensors::<f16>(stream, &vec![4096; tensors])?;
    let mut grads = timer.pool.tensors::<f16>(stream, &vec![4096; tensors])?;
    let mut optimizer = amp_optimizer(stream, &params)?;
    let mut random = SmallRng::seed_from_u64(0);
    let mut samples = Vec::new();
    for _ in 0..501 {
        grads.shuffle(&mut random);
        let updates = params.iter_mut().zip(&grads).map(|(param, grad)| {
            if !raw {
                return Ok(Update::new(param, grad));
            }
            // SAFETY: the addresses are those of buffers that outlive the wait below.
            unsafe {
                let param = ViewMut::<f16>::from_raw(device, param.view().address(), param.len())?;
                Ok(Update::new(
                    param,
                    View::<f16>::from_raw(device, grad.view().address(), grad.len())?,
                ))
            }
        });
        let updates = updates.collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        optimizer.step(stream, updates)?;
        samples.push(start.elapsed().as_secs_f64() * 1e6);
        stream.synchronize()?;
    }
    Ok(median(samples))
}

/// What an optimizer allocates beyond `state_bytes` an element, as a share of the parameters.
fn overhead<T: Float>(stream: &Stream, lengths: &[usize], state_bytes: usize) -> Result<f64> {
    let params = lengths
        .iter()
        .map(|&len| Buffer::<T>::zeroed(stream, len))
        .collect::<Result<Vec<_>, _>>()?;
    let elements: usize = lengths.iter().sum();
    let before = stream.device().allocated_bytes();
    let _optimizer = amp_optimizer(stream, &params)?;
    let extra = stream.device().allocated_bytes() - before - state_bytes * elements;
    Ok(100.0 * extra as f64 / (size_of::<T>() * elements) as f64)
}

/// Seconds for a new process, with the driver's cache off, to open the GPU and finish a step.
fn cold_start() -> Result<f64> {
    let mut child = Command::new(std::env::current_exe()?);
    let output = child.env(COLD_START_CHILD, "1").env("CUDA_CACHE_DISABLE", "1").output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

pub fn cold_start_child() -> Result<()> {
    let start = Instant::now();
    let stream = Stream::new(&Device::cuda(0)?)?;
    let list = || {
        (0..400)
            .map(|_| Buffer::from_slice(&stream, &[f16::ONE; 4096]))
            .collect::<Result<Vec<_>, _>>()
    };
    let (mut params, grads) = (list()?, list()?);
    let mut optimizer = amp_optimizer(&stream, &params)?;
    optimizer.step(
        &stream,
        params.iter_mut().zip(&grads).map(|(param, grad)| Update::new(param, grad)),
    )?;
    ensure!(optimizer.wait_report(&stream)?.step == 1, "the step was skipped");
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}
