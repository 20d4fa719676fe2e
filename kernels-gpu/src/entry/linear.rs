//! Scaling, weighted sums and zeroing.

use super::norm::write_partials;
use super::tuning::{LINEAR, LinearTiling};
use crate::abi::{AxpbyArgs, ScaleArgs, ScaleNormArgs, ZeroArgs};
use crate::device::thread;
use crate::rules::Real;
use crate::rules::norm::NormKind::L2;

/// `out = x·factor` over this block's span, calling `observe` with each `x`.
///
/// # Safety
/// The [launch contract](crate::abi) holds for `args`.
#[cfg_attr(gpu, inline(always))]
unsafe fn scale_span<R: Real>(args: &ScaleArgs, factor: R, mut observe: impl FnMut(R)) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = LinearTiling::span(args.chunks, thread::block_idx_x());
        let (x, out) = (args.x.read(span.tensor), args.out.read(span.tensor));
        if span.is_empty() || !x.is_present() {
            return;
        }
        let mut fits = true;
        LinearTiling::map(span, [x], [out], |[x]: [R; 1]| {
            observe(x);
            let keep = args.keep_non_finite && !x.fits(R::FORMAT);
            let scaled = if keep { x } else { x * factor };
            fits &= scaled.fits(out.format());
            [scaled]
        });
        args.overflow.raise_if(!fits);
    }
}

/// `out = x·factor`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn scale<R: Real>(args: &ScaleArgs) {
    // SAFETY: the contract.
    unsafe {
        let (clip, norm_is_finite) = args.clip.factor();
        let within_limit = args.clip.norm.is_some() && clip == 1.0;
        if !within_limit && (norm_is_finite || !args.skip_non_finite_norm) {
            scale_span(args, args.factor.get::<R>() * R::from_f32(clip), |_| ());
        }
    }
}

/// `out = x·factor`, and each block's sum of `x²`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn scale_and_norm(args: &ScaleNormArgs) {
    let mut squares = 0.0;
    // SAFETY: the contract, and every thread reaches the reduction.
    unsafe {
        scale_span(&args.scale, args.scale.factor.get(), |x| squares = L2.absorb(squares, x));
        write_partials([(L2, squares, args.squares)], LINEAR.threads, thread::block_idx_x());
    }
}

/// `out = a·x + b·y`. Both products are always formed, so `0·∞` is NaN.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn axpby(args: &AxpbyArgs) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = LinearTiling::span(args.chunks, thread::block_idx_x());
        let [x, y, out] = [args.x, args.y, args.out].map(|column| column.read(span.tensor));
        let (a, b) = (args.a.get::<f32>(), args.b.get::<f32>());
        if span.is_empty() || !x.is_present() {
            return;
        }
        let mut overflow = false;
        LinearTiling::map(span, [x, y], [out], |[x, y]: [f32; 2]| {
            overflow |= (args.check_x & !x.is_finite()) | (args.check_y & !y.is_finite());
            [a * x + b * y]
        });
        args.overflow.raise_if(overflow);
    }
}

/// `out = 0`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn zero<R: Real>(args: &ZeroArgs) {
    // SAFETY: the contract gives this block its span, in a column that covers it.
    unsafe {
        let span = LinearTiling::span(args.chunks, thread::block_idx_x());
        LinearTiling::map(span, [], [args.out.read(span.tensor)], |[]| [R::ZERO]);
    }
}
