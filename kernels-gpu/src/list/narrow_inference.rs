//! The kernels that run a narrow MLP and keep nothing for a backward pass.

use crate::abi::*;
use crate::entry::mlp::inference::infer;
use crate::kernel::kernels;
use crate::rules::{Bf16, F16};
use crate::shapes::inference;

kernels! {
    /// In `f16`, at most 64 wide.
    inference_64_f16 {
        layers(NarrowArgs) = infer::<F16, 2>, inference(64);
    }
    /// In `f16`, at most 128 wide.
    inference_128_f16 {
        layers(NarrowArgs) = infer::<F16, 4>, inference(128);
    }
    /// In `bf16`, at most 64 wide.
    inference_64_bf16 {
        layers(NarrowArgs) = infer::<Bf16, 2>, inference(64);
    }
    /// In `bf16`, at most 128 wide.
    inference_128_bf16 {
        layers(NarrowArgs) = infer::<Bf16, 4>, inference(128);
    }
}
