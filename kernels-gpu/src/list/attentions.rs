//! The portable kernels of attention. Each type and width has a module, since a model needs only one.

use crate::abi::*;
use crate::entry::attention::portable;
use crate::kernel::{Bounds, kernels};
use crate::rules::{Bf16, F16};

/// The kernel `$name`, which is number `$which` in [`AttentionTile::for_width`].
macro_rules! tiled {
    ($name:ident, $type:ty, $width:literal, $which:literal) => {{
        const TILE: AttentionTile = AttentionTile::for_width($width)[$which];
        const M: usize = (TILE.rows / AttentionTile::WARPS / 16) as usize;
        portable::$name::<$type, { $width / 8 }, M, { TILE.step as usize / 8 }, { TILE.holds_rows }>
    }};
}

/// Its bounds. The forward pass keeps one tile, and the others two.
const fn bounds(width: u32, which: usize) -> Bounds {
    portable::bounds(AttentionTile::for_width(width)[which], width, if which == 0 { 1 } else { 2 })
}

type Forward = PortableArgs<AttentionArgs>;
type Backward = PortableArgs<AttentionGradArgs>;

kernels! {
    /// Heads of 32 in `f16`.
    attention_32_f16 {
        forward(Forward) = tiled!(forward, F16, 32, 0), bounds(32, 0);
        query_grad(Backward) = tiled!(query_grad, F16, 32, 1), bounds(32, 1);
        key_grad(Backward) = tiled!(key_grad, F16, 32, 2), bounds(32, 2);
    }
    /// Heads of 32 in `bf16`.
    attention_32_bf16 {
        forward(Forward) = tiled!(forward, Bf16, 32, 0), bounds(32, 0);
        query_grad(Backward) = tiled!(query_grad, Bf16, 32, 1), bounds(32, 1);
        key_grad(Backward) = tiled!(key_grad, Bf16, 32, 2), bounds(32, 2);
    }
    /// Heads of 64 in `f16`.
    attention_64_f16 {
        forward(Forward) = tiled!(forward, F16, 64, 0), bounds(64, 0);
        query_grad(Backward) = tiled!(query_grad, F16, 64, 1), bounds(64, 1);
        key_grad(Backward) = tiled!(key_grad, F16, 64, 2), bounds(64, 2);
    }
    /// Heads of 64 in `bf16`.
    attention_64_bf16 {
        forward(Forward) = tiled!(forward, Bf16, 64, 0), bounds(64, 0);
        query_grad(Backward) = tiled!(query_grad, Bf16, 64, 1), bounds(64, 1);
        key_grad(Backward) = tiled!(key_grad, Bf16, 64, 2), bounds(64, 2);
    }
    /// Heads of 128 in `f16`.
    attention_128_f16 {
        forward(Forward) = tiled!(forward, F16, 128, 0), bounds(128, 0);
        query_grad(Backward) = tiled!(query_grad, F16, 128, 1), bounds(128, 1);
        key_grad(Backward) = tiled!(key_grad, F16, 128, 2), bounds(128, 2);
    }
    /// Heads of 128 in `bf16`.
    attention_128_bf16 {
        forward(Forward) = tiled!(forward, Bf16, 128, 0), bounds(128, 0);
        query_grad(Backward) = tiled!(query_grad, Bf16, 128, 1), bounds(128, 1);
        key_grad(Backward) = tiled!(key_grad, Bf16, 128, 2), bounds(128, 2);
    }
}
