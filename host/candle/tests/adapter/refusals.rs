//! Bad input gets an error that names the tensor, and changes nothing.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Storage, Tensor, Var};
use candle_nn::Optimizer as _;
use fusedstep_candle::{Optimizer, Sgd};

use crate::support::*;

#[test]
fn variables_that_are_tied_or_of_other_types_are_refused() -> Outcome {
    on_each_device(|device| {
        let x = var(&[1.0], DType::F32, device)?;
        assert_says(subtractor(&[&x, &Var::from_tensor(&x)?]), &["`a`", "`b`", "tied"]);
        assert_says(Optimizer::new(vec![x.clone(), x.clone()], Sgd::new(1.0)), &["tied"]);
        for dtype in [DType::F64, DType::U32] {
            let other = Var::zeros(1, dtype, device)?;
            assert_says(subtractor(&[&x, &other]), &["variable `b`", dtype.as_str(), "bf16"]);
        }
        Ok(())
    })
}

#[test]
fn one_bad_gradient_stops_the_whole_step() -> Outcome {
    on_each_device(|device| {
        let (x, y) =
            (Var::ones((2, 3), DType::F32, device)?, Var::ones((2, 3), DType::F32, device)?);
        let mut optimizer = subtractor(&[&x, &y])?;
        for (bad, words) in [
            (Tensor::ones((3, 2), DType::F32, device)?, ["gradient of `b`", "[3, 2]"]),
            (Tensor::ones((2, 3), DType::F64, device)?, ["gradient of `b`", "f64"]),
            (y.as_detached_tensor(), ["`b`", "overlap"]),
            (x.as_detached_tensor(), ["`a`", "overlap"]),
        ] {
            assert_says(optimizer.step(&grads([(&x, x.ones_like()?), (&y, bad)])), &words);
        }
        assert_eq!([values(&x)?, values(&y)?], [[1.0; 6]; 2]);
        assert_eq!(optimizer.wait_report()?.step, 0);
        Ok(())
    })
}

#[test]
fn a_rate_that_the_trait_cannot_refuse_fails_the_next_step() -> Outcome {
    on_each_device(|device| {
        let x = var(&[1.0], DType::F32, device)?;
        let (mut optimizer, one) = (subtractor(&[&x])?, grads([(&x, x.ones_like()?)]));
        optimizer.set_learning_rate(f64::NAN);
        assert_says(optimizer.step(&one), &["`lr`", "NaN"]);
        assert_eq!((values(&x)?, optimizer.learning_rate()), (vec![1.0], 1.0));

        optimizer.set_learning_rate(-1.0);
        optimizer.set_learning_rate(0.25);
        optimizer.step(&one)?;
        assert_eq!(values(&x)?, [0.75]);
        Ok(())
    })
}

#[test]
fn a_shape_that_exceeds_its_storage_is_refused() -> Outcome {
    let short = |is_variable| {
        let storage = Storage::Cpu(CpuStorage::F32(vec![0.0; 2]));
        Tensor::from_storage(storage, 3, BackpropOp::none(), is_variable)
    };
    assert_says(
        subtractor(&[&Var::from_tensor(&short(true))?]),
        &["variable `a`", "more elements"],
    );
    let x = Var::zeros(3, DType::F32, &Device::Cpu)?;
    assert_says(subtractor(&[&x])?.step(&grads([(&x, short(false))])), &["more elements"]);
    Ok(())
}

struct Replace(CpuStorage);

impl InplaceOp1 for Replace {
    fn name(&self) -> &'static str {
        "replace"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        *storage = self.0.clone();
        Ok(())
    }
}

#[test]
fn a_storage_that_a_custom_operation_replaced_is_not_written_at_its_old_address() -> Outcome {
    let x = Var::zeros(2, DType::F32, &Device::Cpu)?;
    let (mut optimizer, ones) = (subtractor(&[&x])?, grads([(&x, x.ones_like()?)]));
    x.inplace_op1(&Replace(CpuStorage::F32(vec![5.0; 2])))?;
    assert_says(optimizer.step(&ones), &["`a`", "address"]);
    optimizer.reload_vars()?;
    optimizer.step(&ones)?;
    assert_eq!(values(&x)?, [4.0; 2]);

    x.inplace_op1(&Replace(CpuStorage::U8(vec![5; 2])))?;
    assert_says(optimizer.step(&ones), &["variable `a`", "not stored as"]);
    Ok(())
}
