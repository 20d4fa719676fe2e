use std::sync::{PoisonError, RwLock};

use anyhow::Context;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Shape, Tensor, Var};
use fusedstep_candle::{Optimizer, Sgd};

pub type Outcome<T = ()> = anyhow::Result<T>;

/// Opening a device waits for the whole GPU, which would spoil another test's capture.
pub static GPU: RwLock<()> = RwLock::new(());

/// Runs a test on the CPU, and with the `cuda` feature on each of candle's two kinds of stream.
pub fn on_each_device(test: impl Fn(&Device) -> Outcome) -> Outcome {
    test(&Device::Cpu).context("on the CPU")?;
    if cfg!(feature = "cuda") {
        let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
        test(&Device::new_cuda(0)?).context("on the per-thread stream")?;
        test(&Device::new_cuda_with_stream(0)?).context("on a stream of its own")?;
    }
    Ok(())
}

/// Values between -1 and 1 that depend on `seed`.
pub fn wave(
    shape: impl Into<Shape>,
    seed: usize,
    dtype: DType,
    device: &Device,
) -> Outcome<Tensor> {
    let shape = shape.into();
    let values = (0..shape.elem_count()).map(|index| (0.7 * (index + 31 * seed + 1) as f32).sin());
    let values = Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?;
    Ok(values.to_dtype(dtype)?.to_device(device)?)
}

pub fn var(values: &[f32], dtype: DType, device: &Device) -> Outcome<Var> {
    Ok(Var::from_tensor(&Tensor::new(values, device)?.to_dtype(dtype)?)?)
}

pub fn values(tensor: &Tensor) -> Outcome<Vec<f32>> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

pub fn grads<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = GradStore::default();
    for (var, grad) in pairs {
        store.insert(var, grad);
    }
    store
}

/// Names the variables `a`, `b` and so on.
pub fn named<'a>(vars: impl IntoIterator<Item = &'a Var>) -> Vec<(char, Var)> {
    ('a'..).zip(vars.into_iter().cloned()).collect()
}

/// Subtracts each gradient from its variable.
pub fn subtractor(vars: &[&Var]) -> fusedstep_candle::Result<Optimizer<Sgd>> {
    let all = named(vars.iter().copied());
    Optimizer::builder(vars[0].device()).group("all", Sgd::new(1.0), all).build()
}

/// Variables of each type and of awkward sizes: one spans two chunks, and one is a scalar.
pub fn mixed_vars(device: &Device) -> Outcome<Vec<Var>> {
    let kinds: [(&[usize], _); 4] =
        [(&[3, 2801], DType::F32), (&[5, 7], DType::F16), (&[33], DType::BF16), (&[], DType::F32)];
    let vars = kinds.iter().map(|&(shape, dtype)| wave(shape, shape.len(), dtype, device));
    vars.map(|values| Ok(Var::from_tensor(&values?)?)).collect()
}

pub fn wave_grads(vars: &[Var], step: usize) -> Outcome<GradStore> {
    let grad = |var: &Var| wave(var.shape(), step + 5, var.dtype(), var.device());
    Ok(grads(vars.iter().map(|var| Ok((var, grad(var)?))).collect::<Outcome<Vec<_>>>()?))
}

/// Checks that there is an error, whose message has these words.
#[track_caller]
pub fn assert_says<T, E: ToString>(result: Result<T, E>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
