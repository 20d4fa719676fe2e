//! Runs a layer in every way that it can run, and compares it with a reference.

use anyhow::{Context, ensure};
use candle_core::{DType, Device, Result, Tensor, Var};
use fusedstep_candle::layers::with_emulator;

use crate::support::*;

/// Runs a test on candle's CPU operations, on the emulator, and with the `cuda` feature on a GPU. It
/// is told whether fusedstep's kernels run.
pub fn on_each_path(test: impl Fn(&Device, bool) -> Outcome) -> Outcome {
    test(&Device::Cpu, false).context("on candle's operations")?;
    with_emulator(|| on_each_device(|device| test(device, true)))
}

/// How an input lies in its variable's storage.
#[derive(Clone, Copy, Debug)]
enum Storage {
    Dense,
    /// One element after the start, and so unaligned.
    Offset,
    /// Every second element.
    Strided,
}

impl Storage {
    /// The same values, as a differentiable function of `tensor`.
    fn of(self, tensor: &Tensor) -> Result<Tensor> {
        let (flat, last) = (tensor.flatten_all()?, tensor.rank());
        match self {
            Self::Dense => Ok(tensor.clone()),
            Self::Offset => Tensor::cat(&[&flat, &flat], 0)?
                .pad_with_zeros(0, 1, 0)?
                .narrow(0, 1, flat.elem_count())?
                .reshape(tensor.shape()),
            Self::Strided => {
                Tensor::stack(&[tensor, tensor], last)?.narrow(last, 0, 1)?.squeeze(last)
            }
        }
    }
}

pub trait Function: Fn(&[Tensor]) -> Result<Tensor> {}

impl<F: Fn(&[Tensor]) -> Result<Tensor>> Function for F {}

/// Checks the value and each gradient of `ours` against those of `theirs`, which runs in `f32` on the
/// CPU. It tries every path, type and kind of storage, and freezes each input in turn.
pub fn assert_matches(shapes: &[&[usize]], ours: impl Function, theirs: impl Function) -> Outcome {
    assert_matches_within(1.0, shapes, ours, theirs)
}

/// Likewise, for a function that rounds this many times.
pub fn assert_matches_within(
    roundings: f32,
    shapes: &[&[usize]],
    ours: impl Function,
    theirs: impl Function,
) -> Outcome {
    for (dtype, tolerance) in [(DType::F32, 3e-5), (DType::F16, 2e-3), (DType::BF16, 1.6e-2)] {
        let inputs = shapes.iter().enumerate().map(|(seed, &shape)| noise(shape, seed, dtype));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let wide = inputs.iter().map(|input| input.to_dtype(DType::F32));
        let expected = evaluate(&theirs, &wide.collect::<Result<Vec<_>>>()?, Storage::Dense, None)?;

        let storages = [Storage::Dense, Storage::Offset, Storage::Strided].map(|kind| (kind, None));
        let frozen = (0..shapes.len()).map(|input| (Storage::Dense, Some(input)));
        let cases: Vec<_> = storages.into_iter().chain(frozen).collect();
        on_each_path(|device, has_kernels| {
            let inputs = inputs.iter().map(|input| input.to_device(device));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            cases.iter().try_for_each(|&(storage, frozen)| {
                let compare = || {
                    let found = evaluate(&ours, &inputs, storage, frozen)?;
                    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
                        if index.checked_sub(1).is_some_and(|input| Some(input) == frozen) {
                            ensure!(found.is_none() || !has_kernels, "it has a gradient");
                            continue;
                        }
                        let pair = found.as_ref().zip(expected.as_ref());
                        let (found, expected) = pair.context("a gradient is missing")?;
                        assert_close(found, expected, roundings * tolerance)
                            .with_context(|| format!("result {index}, where 0 is the value"))?;
                    }
                    Ok(())
                };
                compare()
                    .with_context(|| format!("{dtype:?}, {storage:?}, frozen input {frozen:?}"))
            })
        })?;
    }
    Ok(())
}

/// The function's value, and then each input's gradient.
fn evaluate(
    function: &impl Function,
    inputs: &[Tensor],
    storage: Storage,
    frozen: Option<usize>,
) -> Result<Vec<Option<Tensor>>> {
    let leaves = inputs.iter().enumerate().map(|(index, input)| match Some(index) == frozen {
        true => Ok(input.clone()),
        false => Var::from_tensor(input).map(Var::into_inner),
    });
    let leaves = leaves.collect::<Result<Vec<_>>>()?;
    let y = function(&leaves.iter().map(|leaf| storage.of(leaf)).collect::<Result<Vec<_>>>()?)?;
    // Exact in every type, so that only the layer rounds.
    let dy = noise(y.dims(), 99, DType::BF16)?.to_dtype(DType::F32)?.to_device(y.device())?;
    let grads = (y.to_dtype(DType::F32)? * dy)?.sum_all()?.backward()?;
    Ok([Some(y)].into_iter().chain(leaves.iter().map(|leaf| grads.get(leaf).cloned())).collect())
}

/// Values from −1 to 1 on the CPU. Unlike a [`wave`], they do not make matrices of low rank.
pub fn noise(shape: &[usize], seed: usize, dtype: DType) -> Result<Tensor> {
    let value = |index: usize| ((index + 17 * seed + 1).pow(2) as f64).sin();
    let values = (0..shape.iter().product()).map(value);
    Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?.to_dtype(dtype)
}

/// Allows `tolerance` times the sum of an element's size and the root mean square of all.
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32) -> Outcome {
    ensure!(found.shape() == expected.shape(), "{found:?} is not shaped like {expected:?}");
    let (found, expected) = (values(found)?, values(expected)?);
    let rms = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let is_close = (found - expected).abs() <= tolerance * (expected.abs() + rms);
        ensure!(is_close, "element {index} is {found}, not {expected}");
    }
    Ok(())
}

#[test]
fn a_wrong_value_or_a_wrong_or_missing_gradient_is_noticed() {
    let check = |ours: fn(&Tensor) -> Result<Tensor>| {
        assert_matches(&[&[3]], |x| ours(&x[0]), |x| x[0].sqr())
            .map_err(|error| format!("{error:#}"))
    };
    assert_says(check(|x| x.sqr()? * 1.001), &["result 0"]);
    assert_says(check(|x| x * x.detach()), &["result 1"]);
    assert_says(check(|x| x.detach().sqr()), &["missing"]);
}
