//! What a step costs besides its kernels: queueing time, memory and start-up.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use fusedstep::{Buffer, Device, Float, StateFormat, Stream, Update, View, ViewMut, bf16, f16};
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
        for (op, format) in [
            ("memory-full", StateFormat::Full),
            ("memory-remainder", StateFormat::Remainder),
            ("memory-bf16-moments", StateFormat::Bf16Moments),
            ("memory-8bit", StateFormat::EightBit),
        ] {
            timer.figure(
                work,
                op,
                bytes_each(timer.stream, &lengths, format)?,
                "bytes a parameter",
            )?;
        }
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
    let mut optimizer = amp_optimizer(stream, &params, StateFormat::Full)?;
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
    let elements: usize = lengths.iter().sum();
    let [params, optimizer] = allocations::<T>(stream, lengths, StateFormat::Full)?;
    Ok(100.0 * (optimizer - state_bytes * elements) as f64 / params as f64)
}

/// What training allocates for each `bf16` parameter: itself, a gradient like it, and its state.
fn bytes_each(stream: &Stream, lengths: &[usize], format: StateFormat) -> Result<f64> {
    let [params, optimizer] = allocations::<bf16>(stream, lengths, format)?;
    Ok((2 * params + optimizer) as f64 / lengths.iter().sum::<usize>() as f64)
}

/// The device's bytes for parameters of these lengths, and for their optimizer.
fn allocations<T: Float>(
    stream: &Stream,
    lengths: &[usize],
    format: StateFormat,
) -> Result<[usize; 2]> {
    let allocated = || stream.device().allocated_bytes();
    let start = allocated();
    let params = lengths.iter().map(|&len| Buffer::<T>::zeroed(stream, len));
    let params = params.collect::<Result<Vec<_>, _>>()?;
    let middle = allocated();
    let _optimizer = amp_optimizer(stream, &params, format)?;
    Ok([middle - start, allocated() - middle])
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
    let mut optimizer = amp_optimizer(&stream, &params, StateFormat::Full)?;
    optimizer.step(
        &stream,
        params.iter_mut().zip(&grads).map(|(param, grad)| Update::new(param, grad)),
    )?;
    ensure!(optimizer.wait_report(&stream)?.step == 1, "the step was skipped");
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}
