//! The layers that run on the element-wise loop: rotary embedding, gated activation and embedding.

use crate::abi::*;
use crate::entry;
use crate::entry::embedding::gather::{GatherTiling, gather};
use crate::entry::embedding::sort::{self, SORT};
use crate::entry::embedding::sum;
use crate::entry::tuning::OnePackTiling;
use crate::kernel::{Bounds, kernels};
use crate::rules::{Bf16, F16};

const fn one_pack<const N: usize>(min_blocks: u32) -> Bounds {
    OnePackTiling::<N>::single_bounds(min_blocks)
}

kernels! {
    /// The rotary embedding.
    rotary {
        wide_f32(RotaryArgs) = entry::rotary::wide::<f32, 4>, one_pack::<4>(5);
        wide_f16(RotaryArgs) = entry::rotary::wide::<F16, 8>, one_pack::<8>(5);
        wide_bf16(RotaryArgs) = entry::rotary::wide::<Bf16, 8>, one_pack::<8>(5);
        narrow(RotaryArgs) = entry::rotary::narrow, one_pack::<1>(6);
    }
    /// The gated activation of `f32`.
    gated_f32 {
        forward(GatedForwardArgs) = entry::gated::forward::<f32, 4>, one_pack::<4>(6);
        backward(GatedBackwardArgs) = entry::gated::backward::<f32, 4>, one_pack::<4>(5);
    }
    /// The gated activation of `f16`.
    gated_f16 {
        forward(GatedForwardArgs) = entry::gated::forward::<F16, 8>, one_pack::<8>(6);
        backward(GatedBackwardArgs) = entry::gated::backward::<F16, 8>, one_pack::<8>(5);
    }
    /// The gated activation of `bf16`.
    gated_bf16 {
        forward(GatedForwardArgs) = entry::gated::forward::<Bf16, 8>, one_pack::<8>(6);
        backward(GatedBackwardArgs) = entry::gated::backward::<Bf16, 8>, one_pack::<8>(5);
    }
    /// The embedding's forward pass.
    embedding {
        wide(GatherArgs) = gather::<8>, GatherTiling::<8>::single_bounds(4);
        narrow(GatherArgs) = gather::<1>, GatherTiling::<1>::single_bounds(4);
    }
    /// The embedding's backward pass.
    embedding_grad {
        count(SortArgs) = sort::count, SORT;
        scatter(SortArgs) = sort::scatter, SORT;
        starts(RunSumArgs) = sum::starts, one_pack::<1>(4);
        wide_nodes(RunSumArgs) = sum::nodes::<8>, one_pack::<8>(3);
        narrow_nodes(RunSumArgs) = sum::nodes::<1>, one_pack::<1>(4);
        wide_rows(RunSumArgs) = sum::rows::<8>, one_pack::<8>(3);
        narrow_rows(RunSumArgs) = sum::rows::<1>, one_pack::<1>(4);
    }
}
