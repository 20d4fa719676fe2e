//! Attention's kernels for Hopper. Each type and width has a module, since a model needs only one.

use crate::abi::*;
use crate::entry::attention::hopper::{self, Tiling};
use crate::kernel::kernels;
use crate::rules::{Bf16, F16};

/// The kernel `$name`, with the step of its [`Tiling`].
macro_rules! tiled {
    ($name:ident, $type:ty, $width:literal) => {
        hopper::$name::<$type, { $width / 8 }, { Tiling::$name($width).step as usize / 8 }>
    };
}

type Forward = HopperAttentionArgs<AttentionArgs>;
type Backward = HopperAttentionArgs<AttentionGradArgs>;

kernels! {
    /// Heads of 32 and 64 in `f16`.
    attention_hopper_64_f16 {
        forward(Forward) = tiled!(forward, F16, 64), Tiling::forward(64).bounds();
        query_grad(Backward) = tiled!(query_grad, F16, 64), Tiling::query_grad(64).bounds();
        key_grad(Backward) = tiled!(key_grad, F16, 64), Tiling::key_grad(64).bounds();
    }
    /// Heads of 32 and 64 in `bf16`.
    attention_hopper_64_bf16 {
        forward(Forward) = tiled!(forward, Bf16, 64), Tiling::forward(64).bounds();
        query_grad(Backward) = tiled!(query_grad, Bf16, 64), Tiling::query_grad(64).bounds();
        key_grad(Backward) = tiled!(key_grad, Bf16, 64), Tiling::key_grad(64).bounds();
    }
    /// Heads of 128 in `f16`.
    attention_hopper_128_f16 {
        forward(Forward) = tiled!(forward, F16, 128), Tiling::forward(128).bounds();
        query_grad(Backward) = tiled!(query_grad, F16, 128), Tiling::query_grad(128).bounds();
        key_grad(Backward) = tiled!(key_grad, F16, 128), Tiling::key_grad(128).bounds();
    }
    /// Heads of 128 in `bf16`.
    attention_hopper_128_bf16 {
        forward(Forward) = tiled!(forward, Bf16, 128), Tiling::forward(128).bounds();
        query_grad(Backward) = tiled!(query_grad, Bf16, 128), Tiling::query_grad(128).bounds();
        key_grad(Backward) = tiled!(key_grad, Bf16, 128), Tiling::key_grad(128).bounds();
    }
}
