//! A small model, and comparing tensors.

use anyhow::Result;
use fusedstep_tch::{GroupSettings, Optimizer};
use tch::{Device, Kind, Tensor, nn};

/// Makes tests of these functions, which take a device.
macro_rules! on_each_device {
    ($($test:ident),+ $(,)?) => {
        on_each_device!(cpu: tch::Device::Cpu; $($test)+);
        #[cfg(feature = "cuda")]
        on_each_device!(gpu: tch::Device::Cuda(0); $($test)+);
    };
    ($module:ident: $device:expr; $($test:ident)+) => {
        mod $module {
            $(#[test]
            fn $test() -> anyhow::Result<()> {
                super::$test($device)
            })+
        }
    };
}

/// Asserts that a call fails with this variant of the adapter's error, and a message with this text.
macro_rules! assert_refused {
    ($call:expr, $variant:ident, $text:expr) => {
        match $call {
            Err(error @ fusedstep_tch::Error::$variant { .. }) => {
                assert!(error.to_string().contains($text), "{error}")
            }
            other => panic!("it gave {other:?}"),
        }
    };
}

/// Numbers from −1 to 1 that depend only on `seed`, unlike those of libtorch's shared generator.
pub fn pattern(shape: &[i64], seed: i64, device: Device) -> Tensor {
    let len: i64 = shape.iter().product();
    let values: Vec<_> = (0..len).map(|i| ((i * 7 + seed * 13 + 1) as f32).sin()).collect();
    Tensor::from_slice(&values).reshape(shape).to(device)
}

pub fn channels_last(tensor: &Tensor) -> Tensor {
    tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1)
}

/// Variables of several ranks and odd sizes, one of them empty, and a buffer. `bias` is in tch's
/// group 1.
pub fn model(kind: Kind, device: Device) -> nn::VarStore {
    let vars = nn::VarStore::new(device);
    let shapes: [(_, &[i64]); 5] = [
        ("matrix", &[7, 19]),
        ("bias", &[7]),
        ("kernel", &[5, 4, 3, 2]),
        ("scalar", &[]),
        ("empty", &[0, 3]),
    ];
    for (seed, (name, shape)) in (0..).zip(shapes) {
        let path = vars.root().set_group(usize::from(name == "bias"));
        let _ = path.add(name, pattern(shape, seed, device).to_kind(kind), true);
    }
    let _ = vars.root().ones_no_train("buffer", &[3]);
    vars
}

pub fn var(vars: &nn::VarStore, name: &str) -> Tensor {
    vars.variables()[name].shallow_clone()
}

/// The squared distance of these variables from targets that change with `step`.
pub fn loss_of(vars: &nn::VarStore, names: &[&str], step: i64) -> Tensor {
    let term = |name: &&str| {
        let var = var(vars, name).to_kind(Kind::Float);
        (&var - pattern(&var.size(), 100 + step, var.device())).square().sum(Kind::Float)
    };
    names.iter().map(term).sum()
}

pub const NAMES: [&str; 5] = ["matrix", "bias", "kernel", "scalar", "empty"];

pub fn loss(vars: &nn::VarStore, step: i64) -> Tensor {
    loss_of(vars, &NAMES, step)
}

pub fn train(
    optimizer: &mut Optimizer<impl GroupSettings>,
    vars: &nn::VarStore,
    steps: impl IntoIterator<Item = i64>,
) -> Result<()> {
    steps.into_iter().try_for_each(|step| Ok(optimizer.backward_step(&loss(vars, step))?))
}

/// In row-major order, whatever the layout.
pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.detach().to_kind(Kind::Float).flatten(0, -1).try_into().expect("it is flat")
}

pub fn weights(vars: &nn::VarStore) -> Vec<f32> {
    NAMES.iter().flat_map(|name| values(&var(vars, name))).collect()
}

/// For numbers of about 1, after a few steps whose arithmetic differs only in `f32`'s rounding.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() < 2e-6, "element {index}: {found}, not {expected}");
    }
}
