//! The two ways to use the tensor cores. Everything else in the kernels is the same for both.

use super::held_rows::{GROUP, HeldRows, is_reached};
use crate::abi::{Layout, NT, TN};
use crate::collective::matrix::accumulator::{Accumulator, first_pair};
use crate::collective::matrix::tile::{Tile, moved, swapped_if};
use crate::collective::pack::Pack;
use crate::device::hopper::{dependent_launch, store_fragments, tma, wgmma};
use crate::device::{LeftOperand, afresh, copy, lane_afresh, opaque, shared, thread};
use crate::rules::Stored;
use crate::shapes::narrow::SIDE;

/// A warp's 16 × 64 elements, as the fragments of `A` for four k-blocks.
pub type Fragments = [[u32; 4]; 4];

/// Rounds a pair to a half type.
#[cfg_attr(gpu, inline(always))]
pub fn pack<T: Stored>(pair: [f32; 2]) -> u32 {
    Pack::encode(T::STORED_AS, pair).words()[0]
}

#[cfg_attr(gpu, inline(always))]
pub fn wait_for_copies() {
    copy::commit();
    copy::wait::<0>();
}

/// What this lane gives `ldmatrix` or `stmatrix` for each k-block of 16 × 64 elements from `corner` on.
#[cfg_attr(gpu, inline(always))]
pub fn fragment_offsets<T: Stored>(tile: &Tile<T>, corner: [u32; 2]) -> [u32; 4] {
    let lane = lane_afresh();
    let first = moved(corner, [lane % 16, lane / 16 * 8]);
    [0, 16, 32, 48].map(|right| tile.at_from(first, [0, right]))
}

/// Every thread of a warpgroup makes each call that multiplies. Its tiles are
/// [published](Self::publish), and nothing writes them until it has its results. In a product of tiles
/// each warp has 16 of the warpgroup's [`SIDE`] rows.
pub trait Cores {
    /// Comes before a kernel's first access to global memory.
    #[cfg_attr(gpu, inline(always))]
    fn begin() {}

    /// Orders this thread's writes to shared memory before the products that follow a barrier.
    #[cfg_attr(gpu, inline(always))]
    fn fence() {}

    /// Ends the block's reads of shared memory, and makes its writes there visible, and the copies that
    /// were [waited for](wait_for_copies).
    ///
    /// # Safety
    /// Every thread of the block makes this call.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn publish() {
        Self::fence();
        // SAFETY: the caller's condition.
        unsafe { thread::sync_threads() };
    }

    /// Starts the columns from `left` on of `rows` times a weight, which `L` may transpose. The `sums`
    /// are zero, and so is the weight past `k_len` along `k`. Their corner is in column `left`. If the
    /// warp has all of its rows `held`, their tile is not read, and need not be published.
    ///
    /// # Safety
    /// The trait's conditions.
    unsafe fn start_by_weight<T: Stored, L: Layout>(
        sums: &mut Accumulator<1, 8>,
        tiles: [&Tile<T>; 2],
        held: Option<Fragments>,
        left: u32,
        k_len: u32,
    );

    /// Starts adding the rows from `top` on of `dzᵀ·x`. The corner of the `sums` is among them.
    ///
    /// # Safety
    /// The trait's conditions.
    unsafe fn start_weight_grad<T: Stored, const N: usize>(
        sums: &mut Accumulator<1, N>,
        tiles: [&Tile<T>; 2],
        top: u32,
    );

    /// Waits for the oldest product that was started, which is that of `sums`, with `PENDING` others
    /// after it.
    ///
    /// # Safety
    /// The trait's conditions.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish<const PENDING: u32, const N: usize>(_sums: &mut Accumulator<1, N>) {}

    /// Writes 16 × 64 elements from `corner` on.
    ///
    /// # Safety
    /// Every lane makes this call, and no other warp is using that part of the tile.
    unsafe fn stage<T: Stored>(tile: &Tile<T>, corner: [u32; 2], fragments: Fragments);

    /// Calls `take` with the index and the sums of each group of `rows·weightᵀ` that `columns` reach.
    ///
    /// # Safety
    /// The trait's conditions.
    unsafe fn multiply_held<T: Stored, const GROUPS: usize>(
        rows: &HeldRows<GROUPS>,
        weight: &Tile<T>,
        columns: u32,
        take: impl FnMut(usize, Accumulator<2, 4>),
    );
}

/// With `mma.sync`, on any GPU.
pub struct Mma;

impl Cores for Mma {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn start_by_weight<T: Stored, L: Layout>(
        sums: &mut Accumulator<1, 8>,
        [rows, weight]: [&Tile<T>; 2],
        held: Option<Fragments>,
        _: u32,
        k_len: u32,
    ) {
        for group in 0..rows.columns / GROUP {
            if is_reached(group, opaque(k_len)) {
                for half in 0..2 {
                    let k_block = 2 * group + half;
                    // SAFETY: the trait's conditions.
                    unsafe {
                        if let Some(held) = held {
                            sums.multiply_held::<T, L>([held[k_block as usize]], weight, k_block);
                        } else {
                            sums.multiply::<T, L>([rows, weight], k_block);
                        }
                    }
                }
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn start_weight_grad<T: Stored, const N: usize>(
        sums: &mut Accumulator<1, N>,
        tiles: [&Tile<T>; 2],
        _: u32,
    ) {
        for k_block in 0..SIDE / 16 {
            // SAFETY: the trait's conditions.
            unsafe { sums.multiply::<T, TN>(tiles, k_block) };
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn stage<T: Stored>(tile: &Tile<T>, corner: [u32; 2], fragments: Fragments) {
        let first = moved(corner, first_pair());
        for i in 0..16 {
            let offset = tile.at_from(first, [i % 2 * 8, i / 2 * 8]);
            // SAFETY: the caller's conditions, and each pair has one lane.
            unsafe { shared::store(offset, fragments.as_flattened()[i as usize]) };
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply_held<T: Stored, const GROUPS: usize>(
        rows: &HeldRows<GROUPS>,
        weight: &Tile<T>,
        columns: u32,
        mut take: impl FnMut(usize, Accumulator<2, 4>),
    ) {
        for group in 0..GROUPS {
            if is_reached(group as u32, columns) {
                let mut sums = Accumulator::zero([0, GROUP * group as u32]);
                // Zeros past the inputs are multiplied too: around a branch, ptxas copies the sums.
                for k_block in 0..2 * GROUPS {
                    let of_a = rows.as_operand(k_block);
                    // SAFETY: the trait's conditions.
                    unsafe { sums.multiply_held::<T, NT>(of_a, weight, k_block as u32) };
                }
                take(group, sums);
            }
        }
    }
}

/// With `wgmma`, on Hopper.
pub struct Wgmma;

impl Cores for Wgmma {
    #[cfg_attr(gpu, inline(always))]
    fn begin() {
        dependent_launch::wait_for_earlier();
        dependent_launch::let_next_start();
    }

    #[cfg_attr(gpu, inline(always))]
    fn fence() {
        tma::fence();
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn start_by_weight<T: Stored, L: Layout>(
        sums: &mut Accumulator<1, 8>,
        [rows, weight]: [&Tile<T>; 2],
        held: Option<Fragments>,
        left: u32,
        _: u32,
    ) {
        let in_weight = |at| swapped_if(L::MN_MAJOR[1], at);
        let starts = [rows.start(), weight.at(in_weight([left, 0]))].map(afresh);
        // `wgmma` needs these registers written before its fence, and `afresh` makes the compiler do so.
        let held = held.map(|held| held.map(|words| words.map(afresh)));
        // SAFETY: the trait's conditions.
        unsafe {
            wgmma::fence();
            for k_block in 0..rows.columns / 16 {
                let a = match held {
                    Some(held) => LeftOperand::Registers(held[k_block as usize]),
                    None => LeftOperand::Shared(rows.operand(starts[0], [0, 16 * k_block])),
                };
                let b = weight.operand(starts[1], in_weight([0, 16 * k_block]));
                wgmma::start::<L, 8>(T::STORED_AS, (a, b), &mut sums.fragments[0], k_block != 0);
            }
            wgmma::commit();
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn start_weight_grad<T: Stored, const N: usize>(
        sums: &mut Accumulator<1, N>,
        [dz, x]: [&Tile<T>; 2],
        top: u32,
    ) {
        let starts = [dz.at([0, top]), x.start()].map(afresh);
        // SAFETY: the trait's conditions.
        unsafe {
            wgmma::fence();
            for k_block in 0..SIDE / 16 {
                let down = [16 * k_block, 0];
                let operands = [dz.operand(starts[0], down), x.operand(starts[1], down)];
                wgmma::multiply::<TN, N>(T::STORED_AS, operands, &mut sums.fragments[0]);
            }
            wgmma::commit();
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish<const PENDING: u32, const N: usize>(sums: &mut Accumulator<1, N>) {
        // SAFETY: the trait's conditions.
        unsafe { wgmma::finish::<PENDING>(&mut sums.fragments[0]) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn stage<T: Stored>(tile: &Tile<T>, corner: [u32; 2], fragments: Fragments) {
        let offsets = fragment_offsets(tile, corner);
        for k_block in 0..4 {
            // SAFETY: the caller's conditions.
            unsafe { store_fragments(offsets[k_block], fragments[k_block]) };
        }
    }

    /// One `wgmma` covers 16 of each warp's rows, and two groups if `columns` reach both.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply_held<T: Stored, const GROUPS: usize>(
        rows: &HeldRows<GROUPS>,
        weight: &Tile<T>,
        columns: u32,
        mut take: impl FnMut(usize, Accumulator<2, 4>),
    ) {
        for pair in 0..GROUPS / 2 {
            let first = 2 * pair;
            // SAFETY: the trait's conditions.
            unsafe {
                if is_reached(first as u32 + 1, columns) {
                    multiply_groups::<T, GROUPS, 8>(rows, weight, first, &mut take);
                } else if is_reached(first as u32, columns) {
                    multiply_groups::<T, GROUPS, 4>(rows, weight, first, &mut take);
                }
            }
        }
    }
}

/// Hopper's [`Cores::multiply_held`] for `8·N` columns, from the start of group `first` on.
///
/// # Safety
/// As for that.
#[cfg_attr(gpu, inline(always))]
unsafe fn multiply_groups<T: Stored, const GROUPS: usize, const N: usize>(
    rows: &HeldRows<GROUPS>,
    weight: &Tile<T>,
    first: usize,
    take: &mut impl FnMut(usize, Accumulator<2, 4>),
) {
    let (rows, mut both) = (rows.pinned(), [[[0.0; 4]; N]; 2]);
    // SAFETY: the caller's conditions.
    unsafe {
        wgmma::fence();
        for m in 0..2 {
            for k_block in 0..2 * GROUPS {
                let a = LeftOperand::Registers(rows.as_operand(k_block)[m]);
                let b = weight.operand(weight.start(), [GROUP * first as u32, 16 * k_block as u32]);
                wgmma::start::<NT, N>(T::STORED_AS, (a, b), &mut both[m], k_block != 0);
            }
            wgmma::commit();
        }
        wgmma::finish::<1>(&mut both[0]);
        wgmma::finish::<0>(&mut both[1]);
    }
    for index in 0..N / 4 {
        let group = first + index;
        let mut sums = Accumulator::zero([0, GROUP * group as u32]);
        for i in 0..8 {
            sums.fragments[i / 4][i % 4] = both[i / 4][4 * index + i % 4];
        }
        take(group, sums);
    }
}
