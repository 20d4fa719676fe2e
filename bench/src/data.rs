//! The workloads, and tensors of random values. Zeros can run faster than real data does.

use anyhow::Result;
use fusedstep::ops::{Scale, ScaleTensors};
use fusedstep::{Buffer, Float, Plan, Stream, View};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, StandardNormal, Uniform};

/// Each workload's name and its tensors' lengths.
pub fn workloads() -> Result<Vec<(&'static str, Vec<usize>)>> {
    let parse = |line: &'static str| {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap_or_default();
        Ok((name, words.map(str::parse).collect::<Result<_, _>>()?))
    };
    include_str!("../workloads.txt").lines().map(parse).collect()
}

/// How many values are drawn on the host, to be repeated into tensors on the device.
const DRAWN: usize = 1 << 22;

fn draw(stream: &Stream, distribution: impl Distribution<f32>) -> Result<Buffer<f32>> {
    let values: Vec<_> = distribution.sample_iter(SmallRng::seed_from_u64(0)).take(DRAWN).collect();
    Ok(Buffer::from_slice(stream, &values)?)
}

/// One separately allocated tensor for each length, which repeats `period` times `factor`.
fn repeat<T: Float>(
    stream: &Stream,
    period: View<'_, f32>,
    factor: f64,
    lengths: &[usize],
) -> Result<Vec<Buffer<T>>> {
    let buffers = lengths.iter().map(|&len| Buffer::zeroed(stream, len));
    let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let (mut pieces, mut piece_lengths) = (Vec::new(), Vec::new());
    for buffer in &mut buffers {
        let len = buffer.len();
        let cuts = (0..len).step_by(period.len()).map(|start| period.len().min(len - start));
        for piece in buffer.view_mut().split(cuts)? {
            piece_lengths.push(piece.len());
            pieces.push(ScaleTensors::new(period.slice(..piece.len())?, piece));
        }
    }
    Scale::new(factor).run(stream, &mut Plan::new(stream, piece_lengths)?, pieces)?;
    Ok(buffers)
}

/// Values from 0.001 to 0.101.
pub struct Pool(Buffer<f32>);

impl Pool {
    pub fn new(stream: &Stream) -> Result<Self> {
        draw(stream, Uniform::new(0.001, 0.101)?).map(Self)
    }

    /// One separately allocated tensor for each length.
    pub fn tensors<T: Float>(&self, stream: &Stream, lengths: &[usize]) -> Result<Vec<Buffer<T>>> {
        repeat(stream, self.0.view(), 1.0, lengths)
    }
}

/// Normally distributed values, with a mean of 0.
pub struct Normal {
    values: Buffer<f32>,
    start: usize,
}

impl Normal {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { values: draw(stream, StandardNormal)?, start: 0 })
    }

    /// Each tensor starts at another offset in the drawn values. Otherwise a weight's rows would be
    /// multiples of the input's.
    pub fn tensor<T: Float>(
        &mut self,
        stream: &Stream,
        len: usize,
        deviation: f64,
    ) -> Result<Buffer<T>> {
        self.start = (self.start + 10_007) % (DRAWN / 2);
        Ok(repeat(stream, self.values.view().slice(self.start..)?, deviation, &[len])?.remove(0))
    }
}
