//! The gated activation, forward and backward.

use super::tuning::OnePackTiling;
use crate::abi::{GatedArgs, GatedBackwardArgs, GatedForwardArgs};
use crate::rules::Stored;
use crate::rules::gated::Gate;
use crate::rules::special::Precision;

/// Applies `rule` to this block's span, with a copy of the loop for each gate, so that the choice is
/// made once and not for every element.
///
/// # Safety
/// The contract holds for `args`.
#[cfg_attr(gpu, inline(always))]
unsafe fn map<S: Stored, const N: usize, const IN: usize, const OUT: usize>(
    args: &GatedArgs<IN, OUT>,
    rule: impl Fn(Gate, [f32; IN], Precision) -> [f32; OUT],
) {
    let span = OnePackTiling::<N>::span_of_single(args.len);
    let inputs = args.inputs.map(|input| input.known_as(S::STORED_AS));
    let outputs = args.outputs.map(|output| output.known_as(S::STORED_AS));
    let precision = Precision::for_storing(S::STORED_AS);
    macro_rules! with {
        ($gate:expr) => {
            // SAFETY: the span is this block's alone, and the contract makes every operand cover it.
            unsafe { OnePackTiling::<N>::map(span, inputs, outputs, |values| rule($gate, values, precision)) }
        };
    }
    match args.gate {
        Gate::Silu => with!(Gate::Silu),
        Gate::Gelu => with!(Gate::Gelu),
        Gate::GeluTanh => with!(Gate::GeluTanh),
    }
}

/// `N` elements fill 16 bytes.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn forward<S: Stored, const N: usize>(args: &GatedForwardArgs) {
    // SAFETY: the contract.
    unsafe { map::<S, N, _, _>(args, Gate::forward) }
}

/// As [`forward`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn backward<S: Stored, const N: usize>(args: &GatedBackwardArgs) {
    // SAFETY: the contract.
    unsafe { map::<S, N, _, _>(args, Gate::backward) }
}
