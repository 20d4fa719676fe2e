//! The kernels of matrix products and of the MLP.

use crate::abi::*;
use crate::entry::mlp;
use crate::kernel::kernels;
use crate::rules::{Bf16, F16};
use crate::shapes::*;

/// A Hopper product as a function of its argument alone. A shape cannot be a generic parameter.
macro_rules! on_hopper {
    ($type:ty, $product:expr, $shape:expr) => {
        |args| mlp::hopper::product::<$type, $product, { $shape.eights() }>(args, $shape)
    };
}

kernels! {
    /// An MLP's products in true `f32`.
    scalar_f32 {
        forward(ProductArgs) = mlp::scalar::product::<f32, 8, FORWARD>, SCALAR.portable(1);
        input_grad(ProductArgs) = mlp::scalar::product::<f32, 8, INPUT_GRAD>, SCALAR.portable(1);
        weight_grad(ProductArgs) = mlp::scalar::product::<f32, 8, WEIGHT_GRAD>, SCALAR.portable(2);
    }
    /// An MLP's products in true `f64`.
    scalar_f64 {
        forward(ProductArgs) = mlp::scalar::product::<f64, 4, FORWARD>, SCALAR.portable(1);
        input_grad(ProductArgs) = mlp::scalar::product::<f64, 4, INPUT_GRAD>, SCALAR.portable(1);
        weight_grad(ProductArgs) = mlp::scalar::product::<f64, 4, WEIGHT_GRAD>, SCALAR.portable(2);
    }
    /// The products of an MLP's layer with very few outputs, in `f32`.
    thin_f32 {
        forward(ProductArgs) = mlp::thin::forward::<f32>, DIRECT;
        input_grad(ProductArgs) = mlp::thin::input_grad::<f32>, DIRECT;
        weight_grad(ProductArgs) = mlp::thin::weight_grad::<f32>, DIRECT;
    }
    /// The products of an MLP's layer with very few outputs, in `f64`.
    thin_f64 {
        forward(ProductArgs) = mlp::thin::forward::<f64>, DIRECT;
        input_grad(ProductArgs) = mlp::thin::input_grad::<f64>, DIRECT;
        weight_grad(ProductArgs) = mlp::thin::weight_grad::<f64>, DIRECT;
    }
    /// An MLP's products in `f16`, with `mma.sync`.
    mma_f16 {
        forward(ProductArgs) = mlp::mma::product::<F16, FORWARD>, MMA.portable(2);
        input_grad(ProductArgs) = mlp::mma::product::<F16, INPUT_GRAD>, MMA.portable(2);
        weight_grad(ProductArgs) = mlp::mma::product::<F16, WEIGHT_GRAD>, MMA.portable(2);
    }
    /// An MLP's products in `bf16`, with `mma.sync`.
    mma_bf16 {
        forward(ProductArgs) = mlp::mma::product::<Bf16, FORWARD>, MMA.portable(2);
        input_grad(ProductArgs) = mlp::mma::product::<Bf16, INPUT_GRAD>, MMA.portable(2);
        weight_grad(ProductArgs) = mlp::mma::product::<Bf16, WEIGHT_GRAD>, MMA.portable(2);
    }
    /// An MLP's products in TF32, with `mma.sync`.
    mma_tf32 {
        forward(ProductArgs) = mlp::mma::product::<f32, FORWARD>, MMA.portable(2);
        input_grad(ProductArgs) = mlp::mma::product::<f32, INPUT_GRAD>, MMA.portable(2);
        weight_grad(ProductArgs) = mlp::mma::product::<f32, WEIGHT_GRAD>, MMA.portable(1);
    }
    /// An MLP's products in `f16` on Hopper, in large tiles.
    hopper_large_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
    }
    /// An MLP's products in `f16` on Hopper, in medium tiles.
    hopper_medium_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
    }
    /// An MLP's products in `f16` on Hopper, in small tiles.
    hopper_small_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
    }
    /// An MLP's products in `f16` on Hopper, in tiny tiles.
    hopper_tiny_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_TINY), HOPPER_TINY.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in large tiles.
    hopper_large_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in medium tiles.
    hopper_medium_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in small tiles.
    hopper_small_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in tiny tiles.
    hopper_tiny_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_TINY), HOPPER_TINY.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
    }
    /// All layers of an MLP in `f16` that is at most 64 wide.
    narrow_64_f16 {
        forward(NarrowArgs) = mlp::narrow::forward::<F16, 2, 8>, narrow(64, false);
        backward(NarrowArgs) = mlp::narrow::backward::<F16, 2, 8, 4>, narrow(64, true);
    }
    /// All layers of an MLP in `f16` that is at most 128 wide.
    narrow_128_f16 {
        forward(NarrowArgs) = mlp::narrow::forward::<F16, 1, 16>, narrow(128, false);
        backward(NarrowArgs) = mlp::narrow::backward::<F16, 1, 16, 16>, narrow(128, true);
    }
    /// All layers of an MLP in `bf16` that is at most 64 wide.
    narrow_64_bf16 {
        forward(NarrowArgs) = mlp::narrow::forward::<Bf16, 2, 8>, narrow(64, false);
        backward(NarrowArgs) = mlp::narrow::backward::<Bf16, 2, 8, 4>, narrow(64, true);
    }
    /// All layers of an MLP in `bf16` that is at most 128 wide.
    narrow_128_bf16 {
        forward(NarrowArgs) = mlp::narrow::forward::<Bf16, 1, 16>, narrow(128, false);
        backward(NarrowArgs) = mlp::narrow::backward::<Bf16, 1, 16, 16>, narrow(128, true);
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `f32`.
    mlp_f32 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<f32>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<f32>, DIRECT;
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `f64`.
    mlp_f64 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<f64>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<f64>, DIRECT;
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `f16`.
    mlp_f16 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<F16>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<F16>, DIRECT;
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `bf16`.
    mlp_bf16 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<Bf16>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<Bf16>, DIRECT;
    }
}
