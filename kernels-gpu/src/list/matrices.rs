//! The kernels of a dense layer's three GEMMs, and the MLP's own.

// `Identity` has no fields. C has no such struct, but both sides of a launch are Rust.
#![allow(improper_ctypes_definitions)]

use crate::abi::*;
use crate::entry::gemm::reduce::{reduce, reduce_as_dependent};
use crate::entry::gemm::{self, mma, scalar, thin};
use crate::entry::mlp::output_grad::output_grad;
use crate::kernel::kernels;
use crate::rules::{Bf16, F16};
use crate::shapes::*;

/// A Hopper GEMM as a function of its argument alone. A tile's shape cannot be a generic parameter.
macro_rules! hopper {
    ($type:ty, $shape:expr) => {
        |args| gemm::hopper::gemm::<$type, _, _, { $shape.fragments_across() }>(args, $shape)
    };
}
#[cfg(any(feature = "layers", feature = "muon"))]
pub(super) use hopper;

kernels! {
    /// GEMMs in true `f32`.
    scalar_f32 {
        forward(GemmArgs<NT, Activate>) = scalar::gemm::<f32, _, _, 8>, SCALAR.portable(1);
        input_grad(GemmArgs<NN, ActivationGrad>) = scalar::gemm::<f32, _, _, 8>, SCALAR.portable(1);
        weight_grad(GemmArgs<TN, Identity>) = scalar::gemm::<f32, _, _, 8>, SCALAR.portable(2);
    }
    /// GEMMs in true `f64`.
    scalar_f64 {
        forward(GemmArgs<NT, Activate>) = scalar::gemm::<f64, _, _, 4>, SCALAR.portable(1);
        input_grad(GemmArgs<NN, ActivationGrad>) = scalar::gemm::<f64, _, _, 4>, SCALAR.portable(1);
        weight_grad(GemmArgs<TN, Identity>) = scalar::gemm::<f64, _, _, 4>, SCALAR.portable(2);
    }
    /// GEMMs in `f32` for a layer with very few outputs.
    thin_f32 {
        forward(GemmArgs<NT, Activate>) = thin::small_n::<f32, _, 8, false>, DIRECT;
        input_grad(GemmArgs<NN, ActivationGrad>) = thin::small_k::<f32, _>, DIRECT;
        weight_grad(GemmArgs<TN, Identity>) = thin::small_m::<f32, _>, THIN_TEAM_BOUNDS;
    }
    /// GEMMs in `f64` for a layer with very few outputs.
    thin_f64 {
        forward(GemmArgs<NT, Activate>) = thin::small_n::<f64, _, 8, false>, DIRECT;
        input_grad(GemmArgs<NN, ActivationGrad>) = thin::small_k::<f64, _>, DIRECT;
        weight_grad(GemmArgs<TN, Identity>) = thin::small_m::<f64, _>, THIN_TEAM_BOUNDS;
    }
    /// A forward GEMM in TF32 for a layer with very few outputs.
    thin_tf32 {
        forward(GemmArgs<NT, Activate>) = thin::small_n::<f32, _, 2, true>, THIN_TF32_BOUNDS;
    }
    /// GEMMs in `f16`, with `mma.sync`.
    mma_f16 {
        forward(GemmArgs<NT, Activate>) = mma::gemm::<F16, _, _>, MMA_BOUNDS;
        input_grad(GemmArgs<NN, ActivationGrad>) = mma::gemm::<F16, _, _>, MMA_BOUNDS;
        weight_grad(GemmArgs<TN, Identity>) = mma::gemm::<F16, _, _>, MMA_BOUNDS;
    }
    /// GEMMs in `bf16`, with `mma.sync`.
    mma_bf16 {
        forward(GemmArgs<NT, Activate>) = mma::gemm::<Bf16, _, _>, MMA_BOUNDS;
        input_grad(GemmArgs<NN, ActivationGrad>) = mma::gemm::<Bf16, _, _>, MMA_BOUNDS;
        weight_grad(GemmArgs<TN, Identity>) = mma::gemm::<Bf16, _, _>, MMA_BOUNDS;
    }
    /// GEMMs in TF32, with `mma.sync`.
    mma_tf32 {
        forward(GemmArgs<NT, Activate>) = mma::gemm::<f32, _, _>, MMA_BOUNDS;
        input_grad(GemmArgs<NN, ActivationGrad>) = mma::gemm::<f32, _, _>, MMA_BOUNDS;
        weight_grad(GemmArgs<TN, Identity>) = mma::gemm::<f32, _, _>, MMA_BOUNDS;
    }
    /// GEMMs in `f16` on Hopper, in large tiles.
    hopper_large_f16 {
        forward(HopperArgs<NT, Activate>) = hopper!(F16, HOPPER_LARGE), HOPPER_LARGE.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(F16, HOPPER_LARGE), HOPPER_LARGE.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(F16, HOPPER_LARGE), HOPPER_LARGE.hopper();
    }
    /// A forward GEMM in `f16` on Hopper, in large tiles with a fourth stage.
    hopper_deep_f16 {
        forward(HopperArgs<NT, Activate>) = hopper!(F16, HOPPER_DEEP), HOPPER_DEEP.hopper();
    }
    /// GEMMs in `f16` on Hopper, in tiles 192 wide.
    hopper_192_f16 {
        forward(HopperArgs<NT, Activate>) = hopper!(F16, HOPPER_192), HOPPER_192.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(F16, HOPPER_192), HOPPER_192.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(F16, HOPPER_192), HOPPER_192.hopper();
    }
    /// A weight's gradient in `f16` on Hopper, in square tiles.
    hopper_square_f16 {
        weight_grad(HopperArgs<TN, Identity>) = hopper!(F16, HOPPER_SQUARE), HOPPER_SQUARE.hopper();
    }
    /// GEMMs in `f16` on Hopper, in medium tiles.
    hopper_medium_f16 {
        forward(HopperArgs<NT, Activate>) = hopper!(F16, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(F16, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(F16, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
    }
    /// GEMMs in `f16` on Hopper, in small tiles.
    hopper_small_f16 {
        forward(HopperArgs<NT, Activate>) = hopper!(F16, HOPPER_SMALL), HOPPER_SMALL.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(F16, HOPPER_SMALL), HOPPER_SMALL.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(F16, HOPPER_SMALL), HOPPER_SMALL.hopper();
    }
    /// GEMMs in `f16` on Hopper, in tiny tiles.
    hopper_tiny_f16 {
        forward(HopperArgs<NT, Activate>) = hopper!(F16, HOPPER_TINY), HOPPER_TINY.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(F16, HOPPER_TINY), HOPPER_TINY.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(F16, HOPPER_TINY), HOPPER_TINY.hopper();
    }
    /// GEMMs in `bf16` on Hopper, in large tiles.
    hopper_large_bf16 {
        forward(HopperArgs<NT, Activate>) = hopper!(Bf16, HOPPER_LARGE), HOPPER_LARGE.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(Bf16, HOPPER_LARGE), HOPPER_LARGE.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(Bf16, HOPPER_LARGE), HOPPER_LARGE.hopper();
    }
    /// A forward GEMM in `bf16` on Hopper, in large tiles with a fourth stage.
    hopper_deep_bf16 {
        forward(HopperArgs<NT, Activate>) = hopper!(Bf16, HOPPER_DEEP), HOPPER_DEEP.hopper();
    }
    /// GEMMs in `bf16` on Hopper, in tiles 192 wide.
    hopper_192_bf16 {
        forward(HopperArgs<NT, Activate>) = hopper!(Bf16, HOPPER_192), HOPPER_192.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(Bf16, HOPPER_192), HOPPER_192.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(Bf16, HOPPER_192), HOPPER_192.hopper();
    }
    /// A weight's gradient in `bf16` on Hopper, in square tiles.
    hopper_square_bf16 {
        weight_grad(HopperArgs<TN, Identity>) = hopper!(Bf16, HOPPER_SQUARE), HOPPER_SQUARE.hopper();
    }
    /// GEMMs in `bf16` on Hopper, in medium tiles.
    hopper_medium_bf16 {
        forward(HopperArgs<NT, Activate>) = hopper!(Bf16, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(Bf16, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(Bf16, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
    }
    /// GEMMs in `bf16` on Hopper, in small tiles.
    hopper_small_bf16 {
        forward(HopperArgs<NT, Activate>) = hopper!(Bf16, HOPPER_SMALL), HOPPER_SMALL.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(Bf16, HOPPER_SMALL), HOPPER_SMALL.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(Bf16, HOPPER_SMALL), HOPPER_SMALL.hopper();
    }
    /// GEMMs in `bf16` on Hopper, in tiny tiles.
    hopper_tiny_bf16 {
        forward(HopperArgs<NT, Activate>) = hopper!(Bf16, HOPPER_TINY), HOPPER_TINY.hopper();
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(Bf16, HOPPER_TINY), HOPPER_TINY.hopper();
        weight_grad(HopperArgs<TN, Identity>) = hopper!(Bf16, HOPPER_TINY), HOPPER_TINY.hopper();
    }
    /// GEMMs in TF32 on Hopper.
    hopper_tf32 {
        forward(HopperArgs<NT, Activate>) = hopper!(f32, HOPPER_TF32), HOPPER_TF32.hopper_for(Format::F32);
        input_grad(HopperArgs<NN, ActivationGrad>) = hopper!(f32, HOPPER_TF32), HOPPER_TF32.hopper_for(Format::F32);
        weight_grad(HopperArgs<TN, Identity>) = hopper!(f32, HOPPER_TF32), HOPPER_TF32.hopper_for(Format::F32);
    }
    /// A forward GEMM in TF32 on Hopper, in large tiles.
    hopper_large_tf32 {
        forward(HopperArgs<NT, Activate>) = hopper!(f32, HOPPER_LARGE), HOPPER_LARGE.hopper_for(Format::F32);
    }
    /// The copy of `B` that those GEMMs read.
    hopper_operand {
        copy_tf32(Tf32CopyArgs) = gemm::hopper::tf32::copy, DIRECT_ON_HOPPER;
    }
    /// The ends of split-K GEMMs in `f32`.
    split_k_f32 {
        forward(ReduceArgs<Activate>) = reduce::<f32, _>, DIRECT;
        input_grad(ReduceArgs<ActivationGrad>) = reduce::<f32, _>, DIRECT;
        weight_grad(ReduceArgs<Identity>) = reduce::<f32, _>, DIRECT;
    }
    /// The ends of split-K GEMMs in `f64`.
    split_k_f64 {
        forward(ReduceArgs<Activate>) = reduce::<f64, _>, DIRECT;
        input_grad(ReduceArgs<ActivationGrad>) = reduce::<f64, _>, DIRECT;
        weight_grad(ReduceArgs<Identity>) = reduce::<f64, _>, DIRECT;
    }
    /// The ends of split-K GEMMs in `f16`.
    split_k_f16 {
        forward(ReduceArgs<Activate>) = reduce::<F16, _>, DIRECT;
        input_grad(ReduceArgs<ActivationGrad>) = reduce::<F16, _>, DIRECT;
        weight_grad(ReduceArgs<Identity>) = reduce::<F16, _>, DIRECT;
    }
    /// The ends of split-K GEMMs in `bf16`.
    split_k_bf16 {
        forward(ReduceArgs<Activate>) = reduce::<Bf16, _>, DIRECT;
        input_grad(ReduceArgs<ActivationGrad>) = reduce::<Bf16, _>, DIRECT;
        weight_grad(ReduceArgs<Identity>) = reduce::<Bf16, _>, DIRECT;
    }
    /// The ends of split-K GEMMs in TF32 on Hopper.
    hopper_split_k_f32 {
        forward(ReduceArgs<Activate>) = reduce_as_dependent::<f32, _>, DIRECT_ON_HOPPER;
        input_grad(ReduceArgs<ActivationGrad>) = reduce_as_dependent::<f32, _>, DIRECT_ON_HOPPER;
        weight_grad(ReduceArgs<Identity>) = reduce_as_dependent::<f32, _>, DIRECT_ON_HOPPER;
    }
    /// The ends of split-K GEMMs in `f16` on Hopper.
    hopper_split_k_f16 {
        forward(ReduceArgs<Activate>) = reduce_as_dependent::<F16, _>, DIRECT_ON_HOPPER;
        input_grad(ReduceArgs<ActivationGrad>) = reduce_as_dependent::<F16, _>, DIRECT_ON_HOPPER;
        weight_grad(ReduceArgs<Identity>) = reduce_as_dependent::<F16, _>, DIRECT_ON_HOPPER;
    }
    /// The ends of split-K GEMMs in `bf16` on Hopper.
    hopper_split_k_bf16 {
        forward(ReduceArgs<Activate>) = reduce_as_dependent::<Bf16, _>, DIRECT_ON_HOPPER;
        input_grad(ReduceArgs<ActivationGrad>) = reduce_as_dependent::<Bf16, _>, DIRECT_ON_HOPPER;
        weight_grad(ReduceArgs<Identity>) = reduce_as_dependent::<Bf16, _>, DIRECT_ON_HOPPER;
    }
    /// An MLP's last `dZ`.
    mlp {
        output_grad_f32(OutputGradArgs) = output_grad::<f32>, DIRECT;
        output_grad_f64(OutputGradArgs) = output_grad::<f64>, DIRECT;
        output_grad_f16(OutputGradArgs) = output_grad::<F16>, DIRECT;
        output_grad_bf16(OutputGradArgs) = output_grad::<Bf16>, DIRECT;
    }
}
