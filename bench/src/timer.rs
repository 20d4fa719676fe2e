//! Measures, prints and records rows.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Result, ensure};
use fusedstep::{Buffer, Graph, Stream};
use serde_json::{Value, json};

use crate::data::Pool;

const WARM_UPS: usize = 2;
const BATCHES: usize = 7;
const REPEATS: usize = 5;

/// GEMMs reach the GPU's power limit, and its clock stays low for a while after. Without a rest,
/// a time would depend on what ran before it.
const REST: Duration = Duration::from_millis(500);

unsafe extern "C" {
    fn cuStreamGetCtx(stream: *mut c_void, context: &mut *mut c_void) -> c_int;
    fn cuCtxSetCurrent(context: *mut c_void) -> c_int;
    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, bytes: usize, stream: *mut c_void) -> c_int;
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// What to measure.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub work: &'a str,
    pub op: &'a str,
    /// The fewest bytes that the operation must read and write.
    pub bytes: usize,
    /// How many runs one graph holds, so that launching it adds little to a short run's time.
    pub unroll: usize,
}

pub struct Timer<'a> {
    pub stream: &'a Stream,
    pub pool: Pool,
    works: Vec<String>,
    out: PathBuf,
    rows: Vec<Value>,
    /// The driver's copy, in bytes a microsecond.
    copy_rate: f64,
}

impl<'a> Timer<'a> {
    pub fn new(stream: &'a Stream, out: PathBuf, works: Vec<String>) -> Result<Self> {
        let pool = Pool::new(stream)?;
        let mut timer = Self { stream, pool, works, out, rows: Vec::new(), copy_rate: 0.0 };
        timer.measure_copy()?;
        Ok(timer)
    }

    pub fn wants(&self, work: &str) -> bool {
        self.works.is_empty() || self.works.iter().any(|part| work.contains(part))
    }

    fn measure_copy(&mut self) -> Result<()> {
        const BYTES: usize = 2 << 30;
        let buffers: Vec<Buffer<f32>> = self.pool.tensors(self.stream, &[BYTES / 4; 2])?;
        let [source, target] = [0, 1].map(|index| buffers[index].view().address());
        let (stream, mut context) = (self.stream.as_raw(), ptr::null_mut());
        // SAFETY: the stream is live, and its context outlives this program's use of it.
        let mut status = unsafe { cuStreamGetCtx(stream, &mut context) | cuCtxSetCurrent(context) };
        let eager = self.microseconds(|| {
            // SAFETY: both buffers have this size, and outlive the wait that ends each batch.
            status |= unsafe { cuMemcpyDtoDAsync_v2(target, source, BYTES, stream) };
            Ok(())
        })?;
        ensure!(status == 0, "the driver's copy failed");
        self.copy_rate = (2 * BYTES) as f64 / eager;
        println!("copy: {:.0} GB/s", self.copy_rate / 1e3);
        self.record("2GiB", "copy", json!({ "bytes": 2 * BYTES, "flops": 0, "eager": eager }))
    }

    /// The device's time for one `run`: the median of several batches.
    fn microseconds(&self, mut run: impl FnMut() -> fusedstep::Result<()>) -> Result<f64> {
        (0..WARM_UPS).try_for_each(|_| run())?;
        let mut samples = Vec::new();
        for _ in 0..BATCHES {
            let batch = self.stream.time(|| (0..REPEATS).try_for_each(|_| run()))?;
            samples.push(batch.as_secs_f64() * 1e6 / REPEATS as f64);
        }
        Ok(median(samples))
    }

    /// Times `run` as it is queued, and replayed from a graph.
    pub fn measure(
        &mut self,
        case: Case<'_>,
        run: impl FnMut(&Stream) -> fusedstep::Result<()>,
    ) -> Result<()> {
        self.measure_flops(case, 0, run)
    }

    /// Times `run` in the same way. Unless `flops` is 0, its rate is in FLOP/s instead of bytes.
    pub fn measure_flops(
        &mut self,
        case: Case<'_>,
        flops: usize,
        mut run: impl FnMut(&Stream) -> fusedstep::Result<()>,
    ) -> Result<()> {
        let Case { work, op, bytes, unroll } = case;
        let eager = self.microseconds(|| run(self.stream))?;
        let captured = Graph::capture(self.stream.device(), |stream| {
            (0..unroll).try_for_each(|_| run(stream))
        })?;
        if flops != 0 {
            thread::sleep(REST);
        }
        let graph = self.microseconds(|| captured.launch(self.stream))? / unroll as f64;
        let rate = match flops {
            0 => format!("{:>6.1}%", 100.0 * bytes as f64 / graph / self.copy_rate),
            _ => format!("{:>6.1} TFLOP/s", flops as f64 / graph / 1e6),
        };
        println!("{op:<22}{work:<34}{eager:>9.1} eager{graph:>9.1} graph{rate}");
        let row = json!({ "bytes": bytes, "flops": flops, "eager": eager, "graph": graph });
        self.record(work, op, row)
    }

    /// Records a figure that is not a kernel's time.
    pub fn figure(&mut self, work: &str, op: &str, value: f64, unit: &str) -> Result<()> {
        println!("{op:<22}{work:<34}{value:>9.3} {unit}");
        self.record(work, op, json!({ "value": value, "unit": unit }))
    }

    fn record(&mut self, work: &str, op: &str, mut row: Value) -> Result<()> {
        (row["work"], row["op"], row["peer"]) = (work.into(), op.into(), "fusedstep".into());
        self.rows.push(row);
        Ok(std::fs::write(&self.out, serde_json::to_string(&self.rows)?)?)
    }
}
