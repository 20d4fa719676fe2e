//! The scaled softmax, on the row engine.

use core::array::from_fn;
use core::marker::PhantomData;

use crate::abi::{SOFTMAX_LIMITS, SoftmaxArgs};
use crate::collective::held::{Operands, Place, Values};
use crate::collective::rows::{Packing, Row, RowRule, Team, reduce_and_map};
use crate::device::thread;
use crate::rules::softmax::{self, OnlineSum, weight};
use crate::rules::{Real, Stored};

/// `y` from `x`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn forward<S: Stored<Real = f32>, const N: usize>(args: &SoftmaxArgs) {
    // SAFETY: the contract.
    unsafe { run::<S, N, 1>(args, &Forward::<S> { scale: args.scale, stored: PhantomData }) }
}

/// `dx` from `y` and `dy`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn backward<S: Stored<Real = f32>, const N: usize>(args: &SoftmaxArgs) {
    // SAFETY: the contract.
    unsafe { run::<S, N, 2>(args, &Backward { scale: args.scale }) }
}

/// # Safety
/// The contract holds for `args`, which has `INPUTS` inputs.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<S: Stored<Real = f32>, const N: usize, const INPUTS: usize>(
    args: &SoftmaxArgs,
    rule: &impl RowRule<f32, N>,
) {
    let mut team = Team::of_thread(args.rows.geometry.team);
    let packing = Packing::FromTensor { aligned: args.aligned };
    let row = Row::new(&args.rows, &team, thread::block_idx_x().into(), packing);
    let tensors = Operands::<INPUTS> { inputs: args.inputs, output: args.output };
    // SAFETY: the caller's conditions, and every thread makes the call.
    unsafe { reduce_and_map::<S, N, { SOFTMAX_LIMITS.packs }>(&tensors, &row, &mut team, rule) }
}

struct Forward<S> {
    scale: f32,
    stored: PhantomData<S>,
}

impl<S: Stored<Real = f32>, const N: usize> RowRule<f32, N> for Forward<S> {
    type Sums = OnlineSum<f32>;
    type Extra = ();
    /// The row's maximum, and what multiplies its weights.
    type Factors = [f32; 2];

    #[cfg_attr(gpu, inline(always))]
    fn start(&self) -> OnlineSum<f32> {
        OnlineSum::empty()
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_extra(&self) {}

    #[cfg_attr(gpu, inline(always))]
    unsafe fn absorb(&self, sums: &mut OnlineSum<f32>, place: &Place<N>, [x, _]: Values<f32, N>) {
        let z = from_fn(|i| if place.has(i) { self.scale * x[i] } else { f32::NEG_INFINITY });
        *sums = sums.absorb::<S, N>(z, |_| true);
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn settle(&self, team: &mut Team, sums: OnlineSum<f32>, (): ()) -> [f32; 2] {
        // SAFETY: the trait's conditions.
        unsafe {
            let largest = team.max(sums.largest);
            let [sum] = team.sum([sums.sum_under::<S>(largest)]);
            [largest, softmax::normalizer(sum)]
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn results(&self, factors: &[f32; 2], _: &Place<N>, [x, _]: Values<f32, N>) -> [f32; N] {
        let [largest, normalizer] = *factors;
        from_fn(|i| weight::<S>(self.scale * x[i], largest) * normalizer)
    }
}

struct Backward {
    scale: f32,
}

impl<const N: usize> RowRule<f32, N> for Backward {
    /// `Σ dy·y`.
    type Sums = f32;
    type Extra = ();
    type Factors = f32;

    #[cfg_attr(gpu, inline(always))]
    fn start(&self) -> f32 {
        0.0
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_extra(&self) {}

    #[cfg_attr(gpu, inline(always))]
    unsafe fn absorb(&self, sum: &mut f32, _: &Place<N>, [y, dy]: Values<f32, N>) {
        for i in 0..N {
            *sum = Real::mul_add(y[i], dy[i], *sum);
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn settle(&self, team: &mut Team, sum: f32, (): ()) -> f32 {
        // SAFETY: the trait's conditions.
        unsafe { team.sum([sum])[0] }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn results(&self, projection: &f32, _: &Place<N>, [y, dy]: Values<f32, N>) -> [f32; N] {
        from_fn(|i| softmax::backward(self.scale, y[i], dy[i], *projection))
    }
}
