//! Bad arguments, which get the same errors on every path.

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::Activation::{Silu, Swiglu};
use fusedstep_candle::layers::{
    CrossEntropy, Embedding, MlpActivation, Reduction, RmsNorm, Rotary, Softmax, ops,
};

use super::compare::*;
use crate::support::*;

#[test]
fn a_wrong_shape_is_named() -> Outcome {
    on_each_path(|device, _| {
        let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, device).unwrap();
        let (x, ids) = (ones(&[2, 4]), Tensor::zeros(3, DType::U32, device)?);
        assert_says(ops::gated(&x, &ones(&[4, 2]), Silu), &["`up` of `gated`", "[4, 2]", "[2, 4]"]);
        assert_says(ops::rms_norm(&x, &ones(&[2]), 1e-5), &["`weight` of `rms_norm`", "[4]"]);
        assert_says(ops::layer_norm(&x, None, &ones(&[1, 4]), 1e-5), &["`bias` of `layer_norm`"]);
        let norm = RmsNorm::new(ones(&[4]), 1e-5);
        assert_says(norm.forward_with_residual(&x, &ones(&[8])), &["`residual`", "[2, 4]"]);
        assert_says(ops::softmax_last_dim(&ones(&[])), &["`x` of `softmax`", "last axis"]);
        assert_says(ops::cross_entropy(&x, &ids), &["`labels` of `cross_entropy`", "[2]"]);
        assert_says(ops::embedding(&ones(&[4]), &ids), &["`table` of `embedding`", "two axes"]);
        assert_says(
            ops::weight_norm(&x, &ones(&[2]), Some(0)),
            &["`g` of `weight_norm`", "[2, 1]"],
        );

        let (weight, none) = (ones(&[3, 4]), MlpActivation::None);
        assert_says(ops::linear(&x, &weight.t()?, None), &["`weight` of `linear`", "[4, 4]"]);
        assert_says(ops::linear(&x, &weight, &ones(&[4])), &["`bias` of `linear`", "[3]"]);
        assert_says(ops::mlp(&x, &[(&weight, None); 2], none), &["`layers[1].weight`", "[3, 3]"]);
        assert_says(ops::mlp(&x, &[], none), &["`layers` is empty"]);
        assert_says(
            CrossEntropy::new().linear_loss(&x, &weight, &ids),
            &["`labels` of `linear_loss`"],
        );

        let (heads, table) = (ones(&[1, 2, 3, 4]), ones(&[3, 2]));
        assert_says(ops::rope(&x, &table, &table), &["`x` of `rope`", "four axes"]);
        assert_says(
            ops::rope(&heads, &table, &ones(&[3, 4])),
            &["`sin` of `rope`", "[3 or more, 2]"],
        );
        assert_says(
            Rotary::new(3, 4, 1e4, device)?.forward_from(&heads, 1),
            &["`cos`", "4 or more"],
        );
        Ok(())
    })
}

#[test]
fn a_wrong_type_is_named() -> Outcome {
    on_each_path(|device, _| {
        let ones = |dtype| Tensor::ones((1, 1), dtype, device).unwrap();
        let (x, half) = (ones(DType::F32), ones(DType::F16));
        assert_says(ops::softmax_last_dim(&ones(DType::F64)), &["`x` of `softmax` is f64", "bf16"]);
        assert_says(ops::gated(&x, &half, Silu), &["`up` of `gated` is f16; pass f32"]);
        assert_says(
            ops::rms_norm(&ones(DType::BF16), &half.get(0)?, 1e-5),
            &["`weight`", "bf16 or f32"],
        );
        assert_says(ops::embedding(&x, &x), &["`ids` of `embedding` is f32", "u32 or i64"]);
        Ok(())
    })
}

#[test]
fn a_wrong_setting_is_named() -> Outcome {
    on_each_path(|device, _| {
        let (x, label) = (Tensor::ones(2, DType::F32, device)?, Tensor::new(0_u32, device)?);
        assert_says(ops::rms_norm(&x, None, -1.0), &["`eps` is -1"]);
        assert_says(
            RmsNorm::new(x.clone(), 0.0).weight_offset(f64::NAN).forward(&x),
            &["`weight_offset` is NaN"],
        );
        assert_says(Softmax::new(0.0).forward(&x), &["`scale` is 0"]);
        assert_says(ops::weight_norm(&x, &x, Some(1)), &["`dim` is 1"]);
        assert_says(Rotary::new(1, 3, 1e4, device), &["`head_width` is 3"]);
        assert_says(Rotary::new(usize::MAX, 2, 1e4, device), &["`positions`", "2^31"]);
        assert_says(Embedding::new(x.unsqueeze(0)?, 3).forward(&label), &["`hidden_size` is 3"]);
        assert_says(ops::gated(&x, &x, Swiglu), &["`activation` is Swiglu"]);
        let loss = CrossEntropy::new();
        for (loss, words) in [
            (loss.label_smoothing(1.5), "`label_smoothing` is 1.5"),
            (loss.z_loss(-1.0), "`z_loss` is -1"),
            (loss.soft_cap(0.0), "`soft_cap` is 0"),
            (loss.reduction(Reduction::DividedBy(0.0)), "`reduction` is 0"),
            (loss.classes(3), "`classes` is 3"),
        ] {
            assert_says(loss.loss(&x, &label), &[words]);
        }
        Ok(())
    })
}

#[test]
fn an_id_out_of_range_is_named_on_the_host_and_gives_nan_on_a_gpu() -> Outcome {
    on_each_path(|device, _| {
        let table = Tensor::ones((2, 3), DType::F32, device)?;
        // The last two have the low bits of a valid id and of the ignored label.
        for id in [3_i64, -1, (1 << 32) + 1, (1 << 32) - 100] {
            let ids = Tensor::new(&[0, id], device)?;
            for (result, name) in [
                (ops::embedding(&table, &ids), "`ids`"),
                (ops::cross_entropy(&table, &ids), "`labels`"),
            ] {
                match device {
                    Device::Cuda(_) => assert!(values(&result?)?.last().unwrap().is_nan()),
                    _ => assert_says(result, &["element 1", name, &format!("is {id};")]),
                }
            }
        }
        Ok(())
    })
}

#[cfg(feature = "cuda")]
#[test]
fn a_tensor_on_another_device_is_named() -> Outcome {
    on_each_device(|device| {
        let (x, on_cpu) =
            (Tensor::ones(2, DType::F32, device)?, Tensor::new(&[1.0_f32; 2], &Device::Cpu)?);
        if device.is_cuda() {
            assert_says(ops::gated(&x, &on_cpu, Silu), &["`up` of `gated` is on Cpu", "`gate`"]);
            assert_says(ops::gated(&on_cpu, &x, Silu), &["`up` of `gated` is on Cuda", "`gate`"]);
        }
        Ok(())
    })
}
