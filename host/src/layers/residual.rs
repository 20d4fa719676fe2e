//! The kernels of a linear layer's GEMMs that add a residual. They are never split.

use fusedstep_kernels::abi::{AddResidual, Format, HopperArgs, NN, NT};
use fusedstep_kernels::list::{
    residual_bf16, residual_f16, residual_f32, residual_hopper_bf16, residual_hopper_f16,
};
use fusedstep_kernels::shapes::{HOPPER_192, HOPPER_LARGE, MMA, SCALAR};

use crate::gemm::{Kernels, Tiled};

/// Defines `$name`, which gives the kernels of that name for a format that is not `f64`.
macro_rules! kernels_of {
    ($name:ident, $name_192:ident, $layout:ty) => {
        pub fn $name(format: Format) -> Kernels<$layout, AddResidual> {
            type Tiles = &'static [Tiled<HopperArgs<$layout, AddResidual>>];
            static F16: Tiles = &[
                (HOPPER_LARGE, &residual_hopper_f16::$name),
                (HOPPER_192, &residual_hopper_f16::$name_192),
            ];
            static BF16: Tiles = &[
                (HOPPER_LARGE, &residual_hopper_bf16::$name),
                (HOPPER_192, &residual_hopper_bf16::$name_192),
            ];
            let (hopper, portable) = match format {
                Format::F16 => (F16, (MMA, &residual_f16::$name)),
                Format::Bf16 => (BF16, (MMA, &residual_bf16::$name)),
                _ => (&[][..], (SCALAR, &residual_f32::$name)),
            };
            Kernels::tiled(format, hopper, portable)
        }
    };
}

kernels_of!(forward, forward_192, NT);
kernels_of!(input_grad, input_grad_192, NN);
