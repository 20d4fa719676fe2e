//! Bad input gets an error with the variable's name, and nothing is written.

use anyhow::Result;
use fusedstep_tch::{Optimizer, Sgd, open_device};
use tch::{Device, Kind, Tensor, nn};

use crate::support::*;

on_each_device!(
    unsuitable_variables,
    variables_whose_type_shape_or_layout_changed,
    sparse_and_outdated_gradients,
    mistaken_groups_and_names,
);

fn unsuitable_variables(device: Device) -> Result<()> {
    let ones = || Tensor::ones([4, 6], (Kind::Float, device));
    let build = |tensors: &[Tensor]| {
        let vars = nn::VarStore::new(device);
        for (name, tensor) in ["x", "y"].into_iter().zip(tensors) {
            let _ = vars.root().add(name, tensor.shallow_clone(), true);
        }
        Optimizer::new(&vars, Sgd::new(0.1))
    };
    assert_refused!(build(&[ones().to_kind(Kind::Double)]), WrongType, "`x` is Double");
    for tensor in [
        ones().narrow(1, 0, 3),
        ones().select(1, 0),
        ones().get(0).expand([2, 6], false),
        ones().internal_neg_view(),
        // On the CPU, so that a GPU need not load its sparse library.
        ones().to(Device::Cpu).to_sparse_sparse_dim(2).to(device),
        ones().to(Device::Cpu).to_sparse_csr(None).to(device),
    ] {
        assert_refused!(build(&[ones(), tensor]), NotDense, "`y`");
    }
    let tied = ones();
    assert_refused!(build(&[tied.shallow_clone(), tied]), Fusedstep, "`y`");
    Ok(())
}

fn variables_whose_type_shape_or_layout_changed(device: Device) -> Result<()> {
    let vars = model(Kind::Float, device);
    let mut optimizer = Optimizer::new(&vars, Sgd::new(0.1))?;
    loss(&vars, 0).backward();
    let (before, mut kernel) = (weights(&vars), var(&vars, "kernel"));
    let original = kernel.data();
    for (changed, text) in [
        (original.to_kind(Kind::Half), "`kernel` is now Half [5, 4, 3, 2] but was Float"),
        (original.narrow(0, 0, 2), "is now Float [2, 4, 3, 2]"),
        (channels_last(&original), "is now Float channels-last [5, 4, 3, 2]"),
    ] {
        kernel.set_data(&changed);
        assert_refused!(optimizer.step(), VariableChanged, text);
    }
    kernel.set_data(&original);
    assert_eq!(weights(&vars), before);
    optimizer.step()?;
    assert_ne!(weights(&vars), before);
    Ok(())
}

fn sparse_and_outdated_gradients(device: Device) -> Result<()> {
    let vars = model(Kind::Float, device);
    let mut kernel = var(&vars, "kernel");
    loss(&vars, 0).backward();
    kernel.set_data(&channels_last(&kernel));
    let (mut optimizer, before) = (Optimizer::new(&vars, Sgd::new(0.1))?, weights(&vars));
    assert_refused!(optimizer.step(), GradientDiffers, "`kernel`");

    let rows = Tensor::from_slice(&[0_i64, 2]).to(device);
    let loss = Tensor::embedding(&var(&vars, "matrix"), &rows, -1, false, true).sum(Kind::Float);
    assert_refused!(optimizer.backward_step(&loss), NotDense, "the gradient of `matrix`");
    assert_eq!(weights(&vars), before);
    Ok(())
}

fn mistaken_groups_and_names(device: Device) -> Result<()> {
    let (vars, sgd) = (model(Kind::Float, device), Sgd::new(0.1));
    let builder = || Optimizer::builder(&vars).group("most", sgd, |var| var.group == 0);
    assert_refused!(builder().build(), Ungrouped, "`bias`");
    let misspelt = builder().group("rest", sgd, |var| var.name == "bais");
    assert_refused!(misspelt.build(), EmptyGroup, "`rest`");
    let mut optimizer = builder().group("rest", sgd, |_| true).build()?;
    assert_refused!(optimizer.read_master("buffer"), UnknownName, "`buffer`");
    assert_refused!(optimizer.backward_step(&var(&vars, "bias")), Tch, "scalar outputs");
    Ok(())
}

#[test]
fn unsupported_devices() {
    assert_refused!(open_device(Device::Mps), UnsupportedDevice, "Mps");
    if !cfg!(feature = "cuda") {
        assert_refused!(open_device(Device::Cuda(0)), UnsupportedDevice, "`cuda` feature");
    }
}
