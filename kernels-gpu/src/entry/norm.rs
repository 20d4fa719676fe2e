//! Norms, in two passes and without atomics.

use core::ops::Range;

use super::tuning::{HalfNormTiling, NORM, NormTiling, WIDE_BLOCK};
use crate::abi::{CombineArgs, Format, LONG_TENSOR_CHUNKS, NormArgs, Ptr};
use crate::collective::reduce;
use crate::device::{WARP_SIZE, thread, warp};
use crate::rules::norm::NormKind::{self, L2, Max};

/// How many partial results a thread loads before it uses any, to hide the loads' latency.
const IN_FLIGHT: usize = 8;

/// Finds each chunk's sum of squares, and with `MAXIMA` its largest magnitude.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn partials<const MAXIMA: bool>(args: &NormArgs) {
    // Last chunk first: an update that follows starts with what is still in the L2 cache.
    let chunk = args.chunk_count - 1 - thread::block_idx_x();
    let (mut squares, mut largest) = (0.0, 0.0);
    // SAFETY: the contract gives this block one chunk, and no thread leaves before the reductions.
    unsafe {
        let span = NormTiling::span(args.chunks, chunk);
        let (x, factor) = (args.x.read(span.tensor), args.factor.get::<f32>());
        let absorb = |[x]: [f32; 1]| {
            squares = L2.absorb(squares, x * factor);
            largest = Max.absorb(largest, x * factor);
            []
        };
        if x.is_present() && !args.skip.is_raised() {
            match x.format() {
                Format::F16 => HalfNormTiling::map(span, [x.known_as(Format::F16)], [], absorb),
                Format::Bf16 => HalfNormTiling::map(span, [x.known_as(Format::Bf16)], [], absorb),
                _ => NormTiling::map(span, [x.known_as(Format::F32)], [], absorb),
            }
        }
        let squares = (L2, squares, args.squares);
        if MAXIMA {
            write_partials([squares, (Max, largest, args.maxima)], NORM.threads, chunk);
        } else {
            write_partials([squares], NORM.threads, chunk);
        }
    }
}

/// Reduces each partial result over the block, into element `index` of its output.
///
/// # Safety
/// As for [`reduce::block`], and that element is this block's alone.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn write_partials<const COUNT: usize>(
    partials: [(NormKind, f32, Ptr<f32>); COUNT],
    threads: u32,
    index: u32,
) {
    let values: [f32; COUNT] = core::array::from_fn(|which| partials[which].1);
    // SAFETY: the caller's conditions, and one thread writes.
    unsafe {
        let merged = reduce::block(values, threads, |which, a, b| partials[which].0.merge(a, b));
        if thread::thread_idx_x() == 0 {
            for which in 0..COUNT {
                partials[which].2.write(index, merged[which]);
            }
        }
    }
}

/// The norm that `partials[range]` add up to, in every thread of a [`WIDE_BLOCK`].
///
/// # Safety
/// Every thread makes this call, once, and `partials[range]` is live.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn finish_in_block(kind: NormKind, partials: Ptr<f32>, range: Range<u32>) -> f32 {
    // SAFETY: the caller's conditions.
    kind.finish(unsafe { merge_in_block(kind, partials, range) })
}

/// Like [`finish_in_block`], but without an L2 norm's square root, so that more can be added.
///
/// # Safety
/// As for [`finish_in_block`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn merge_in_block(kind: NormKind, partials: Ptr<f32>, range: Range<u32>) -> f32 {
    let (threads, merge) = (WIDE_BLOCK.threads, |a, b| kind.merge(a, b));
    // SAFETY: the caller's conditions.
    unsafe {
        let share = reduce::strided::<_, IN_FLIGHT>(
            partials,
            range,
            thread::thread_idx_x(),
            threads,
            merge,
        );
        reduce::block([share], threads, |_, a, b| merge(a, b))[0]
    }
}

/// Turns partial results into the total norm and each tensor's.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn combine(args: &CombineArgs) {
    let (block, blocks) = (thread::block_idx_x(), args.blocks_per_job());
    let [first, second] = args.jobs;
    let (job, block) = if block < blocks { (first, block) } else { (second, block - blocks) };
    // SAFETY: the contract. Every tensor index is checked or comes from `long_tensors`; whole
    // blocks or warps take each branch; and one thread writes each norm.
    unsafe {
        let partials_of = |tensors: Range<u32>| {
            let start = |tensor| args.first_chunks.read(tensor) * args.partials_per_chunk;
            start(tensors.start)..start(tensors.end)
        };
        let publish = |out: Ptr<f32>, index: u32, norm: f32, rank: u32| {
            if rank == 0 {
                out.write(index, norm);
                args.overflow.raise_if(!norm.is_finite());
            }
        };
        if block <= args.long_count {
            let (out, tensors) = match block.checked_sub(1) {
                None => (job.total, 0..args.tensors),
                Some(long) => {
                    let tensor = args.long_tensors.read(long);
                    (job.per_tensor, tensor..tensor + 1)
                }
            };
            let Some(out) = out else { return };
            let norm = finish_in_block(job.kind, job.partials, partials_of(tensors.clone()));
            publish(out, tensors.start, norm, thread::thread_idx_x());
        } else {
            let first_tensor = (block - 1 - args.long_count) * (WIDE_BLOCK.threads / WARP_SIZE);
            let tensor = first_tensor + thread::thread_idx_x() / WARP_SIZE;
            let (Some(out), true) = (job.per_tensor, tensor < args.tensors) else { return };
            let range = partials_of(tensor..tensor + 1);
            if range.end - range.start <= LONG_TENSOR_CHUNKS * args.partials_per_chunk {
                let merge = |a, b| job.kind.merge(a, b);
                let share = reduce::strided::<_, IN_FLIGHT>(
                    job.partials,
                    range,
                    warp::lane_id(),
                    WARP_SIZE,
                    merge,
                );
                let norm = job.kind.finish(reduce::lanes(share, WARP_SIZE, merge));
                publish(out, tensor, norm, warp::lane_id());
            }
        }
    }
}
