//! The workloads, and tensors of random values. Zeros can run faster than real data does.

use anyhow::Result;
use fusedstep::ops::{Scale, ScaleTensors};
use fusedstep::{Buffer, Float, Plan, Stream};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// Each workload's name and its tensors' lengths.
pub fn workloads() -> Result<Vec<(&'static str, Vec<usize>)>> {
    let parse = |line: &'static str| {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap_or_default();
        Ok((name, words.map(str::parse).collect::<Result<_, _>>()?))
    };
    include_str!("../workloads.txt").lines().map(parse).collect()
}

/// Values from 0.001 to 0.101, repeated into tensors on the device.
pub struct Pool(Buffer<f32>);

impl Pool {
    const LEN: usize = 1 << 22;

    pub fn new(stream: &Stream) -> Result<Self> {
        let mut random = SmallRng::seed_from_u64(0);
        let values: Vec<f32> = (0..Self::LEN).map(|_| random.random_range(0.001..0.101)).collect();
        Ok(Self(Buffer::from_slice(stream, &values)?))
    }

    /// One separately allocated tensor for each length.
    pub fn tensors<T: Float>(&self, stream: &Stream, lengths: &[usize]) -> Result<Vec<Buffer<T>>> {
        let buffers = lengths.iter().map(|&len| Buffer::zeroed(stream, len));
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let (mut pieces, mut piece_lengths) = (Vec::new(), Vec::new());
        for buffer in &mut buffers {
            let len = buffer.len();
            let cuts = (0..len).step_by(Self::LEN).map(|start| Self::LEN.min(len - start));
            for piece in buffer.view_mut().split(cuts)? {
                piece_lengths.push(piece.len());
                pieces.push(ScaleTensors::new(self.0.view().slice(..piece.len())?, piece));
            }
        }
        Scale::new(1.0).run(stream, &mut Plan::new(stream, piece_lengths)?, pieces)?;
        Ok(buffers)
    }
}
