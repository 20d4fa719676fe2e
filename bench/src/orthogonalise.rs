//! Muon's direction for a stack of matrices, for `muon_accuracy.py` to compare with PyTorch's.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use fusedstep::{
    Buffer, Device, MatrixLayout, Muon, NewtonSchulz, Optimizer, Stream, TensorRef, Update,
};

#[derive(Parser)]
struct Arguments {
    /// Raw `f32` matrices. The file is replaced by their `−s·O` in the Gram form, in the plain form,
    /// and in the Gram form on the portable kernel.
    file: PathBuf,
    /// The number of matrices, and their rows and columns.
    #[arg(num_args = 3, required = true)]
    shape: Vec<usize>,
}

fn main() -> Result<()> {
    let Arguments { file, shape } = Arguments::parse();
    let stream = Stream::new(&Device::cuda(0)?)?;
    let grads = Buffer::<f32>::from_slice(&stream, bytemuck::cast_slice(&fs::read(&file)?))?;
    let gram = Muon::new(1.0).momentum(0.0).layout("stack", MatrixLayout::stack());
    let mut steps = Vec::new();
    for settings in [gram.clone(), gram.clone().ns_form(NewtonSchulz::Plain), gram.portable(true)] {
        let mut weights = Buffer::<f32>::zeroed(&stream, grads.len())?;
        let named = [("stack", TensorRef::from(&weights).with_shape(&shape))];
        let mut optimizer = Optimizer::builder(&stream).group("all", settings, named).build()?;
        optimizer.step(&stream, [Update::new(&mut weights, &grads)])?;
        steps.extend_from_slice(&weights.to_vec(&stream)?);
    }
    Ok(fs::write(file, bytemuck::cast_slice(&steps))?)
}
