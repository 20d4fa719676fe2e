//! The `Mlp` object. Its passes are compared with the stateless ones, which have their own tests.

mod file;
mod init;
mod passes;
mod training;

use fusedstep::mlp::{Mlp, Network};
use fusedstep::{Buffer, Float, Stream, View};
use fusedstep_tests::Number;

use crate::support::Values;

/// With the default options, and for batches of up to 8.
fn small<T: Float>(stream: &Stream, widths: &[usize], seed: u64) -> Mlp<T> {
    Mlp::new(stream, Network::new(widths, T::DTYPE).unwrap(), 8, seed).unwrap()
}

fn random<T: Number>(stream: &Stream, len: usize, values: &mut Values) -> Buffer<T> {
    let values: Vec<_> = values.signed(len).into_iter().map(T::narrow).collect();
    Buffer::from_slice(stream, &values).unwrap()
}

/// The views' values, one after another.
fn read<'a, T: Number>(stream: &Stream, views: impl IntoIterator<Item = View<'a, T>>) -> Vec<f64> {
    views.into_iter().flat_map(|view| view.to_vec(stream).unwrap()).map(T::widen).collect()
}

fn read_params<T: Float + Number>(stream: &Stream, mlp: &Mlp<T>) -> Vec<f64> {
    read(stream, mlp.params().map(|(_, param)| param))
}
