//! The rotary embedding. A thread takes `N` elements from each half of one head: `N` whole pairs in
//! either pairing, so it can write them where it read them.
//!
//! Threads are numbered by sequence, position and then head, whichever way the tensor is laid out.
//! A block's heads then share a few rows of the tables, which stay in the L1 cache. Otherwise the
//! tables would double the traffic through the L2 cache.

use core::array::from_fn;

use super::tuning::OnePackTiling;
use crate::abi::{Format, Operand, RotaryArgs};
use crate::collective::pack::Pack;
use crate::device::{Reuse, global};
use crate::rules::Stored;
use crate::rules::rotary::rotate;

/// Where a pair lies.
struct Site {
    /// The index in the tensor of its head's first element.
    head_start: u64,
    /// The index in the tables of its position's first angle.
    table_start: u64,
    /// Its number within the head.
    pair: u32,
}

impl Site {
    #[cfg_attr(gpu, inline(always))]
    fn of(args: &RotaryArgs, index: u64) -> Self {
        let half_width = core::num::NonZeroU64::from(args.half_width);
        let (row, pair) = ((index / half_width) as u32, (index % half_width) as u32);
        let (token, head) = (row / args.heads, row % args.heads);
        let position = token % args.positions;
        let stored_row = match args.heads_first {
            true => (token - position) * args.heads.get() + head * args.positions.get() + position,
            false => row,
        };
        Self {
            head_start: u64::from(stored_row) * 2 * half_width.get(),
            table_start: u64::from(position) * half_width.get(),
            pair,
        }
    }
}

/// `N / 2` neighbouring entries of `table` from each of `starts`, kept in the cache for other heads.
///
/// # Safety
/// They are live, and aligned to their total size.
#[cfg_attr(gpu, inline(always))]
unsafe fn load_angles<const N: usize>(table: Operand, starts: [u64; 2]) -> [f32; N] {
    // SAFETY: the caller's conditions.
    let words = starts
        .map(|start| unsafe { global::load(table.address() + 4 * start, 2 * N, Reuse::Soon) });
    from_fn(|i| f32::from_bits(words[i / (N / 2)][i % (N / 2)]))
}

/// With 16-byte accesses, which hold `N` elements.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn wide<S: Stored, const N: usize>(args: &RotaryArgs) {
    let (x, y) = (args.x.known_as(S::STORED_AS), args.y.known_as(S::STORED_AS));
    let Some(index) = OnePackTiling::<N>::own_pack(args.pairs) else { return };
    let Site { head_start, table_start, pair } = Site::of(args, index);
    let columns = [pair, pair + args.half_width.get()];
    let angles =
        if args.interleaved { columns.map(|at| at / 2) } else { [pair, pair + N as u32 / 2] };
    let packs = columns.map(|column| head_start + u64::from(column));
    let angles = angles.map(|angle| table_start + u64::from(angle));

    // SAFETY: the contract. Half a head is a multiple of `N`, so the packs and their angles are
    // aligned and inside their rows, and no other thread has these packs.
    unsafe {
        let loaded = packs.map(|at| Pack::<N>::load_wide(x, at, Reuse::Never));
        let (cos, sin) = (load_angles::<N>(args.cos, angles), load_angles::<N>(args.sin, angles));
        let mut values: [[f32; N]; 2] = loaded.map(|pack| pack.decode(S::STORED_AS));
        // Turns pair `i`, whose elements are these two of the `2·N`.
        let mut turn = |i: usize, [u, v]: [usize; 2]| {
            let pair = [values[u / N][u % N], values[v / N][v % N]];
            [values[u / N][u % N], values[v / N][v % N]] =
                rotate(pair, cos[i], args.direction * sin[i]);
        };
        if args.interleaved {
            (0..N).for_each(|i| turn(i, [2 * i, 2 * i + 1]));
        } else {
            (0..N).for_each(|i| turn(i, [i, N + i]));
        }
        for half in 0..2 {
            Pack::encode(S::STORED_AS, values[half]).store_wide(y, packs[half]);
        }
    }
}

/// A pair at a time, for any width, alignment and format.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn narrow(args: &RotaryArgs) {
    let Some(index) = OnePackTiling::<1>::own_pack(args.pairs) else { return };
    let Site { head_start, table_start, pair } = Site::of(args, index);
    let columns = match args.interleaved {
        true => [2 * pair, 2 * pair + 1],
        false => [pair, pair + args.half_width.get()],
    };
    let elements = columns.map(|column| head_start + u64::from(column));
    // SAFETY: the contract. Single elements are aligned, and no other thread has this pair.
    unsafe {
        let read = |from: Operand, at| Pack::<1>::load::<f32>(from, at).decode(from.format())[0];
        let [cos, sin]: [f32; 2] = [args.cos, args.sin]
            .map(|table| read(table.known_as(Format::F32), table_start + u64::from(pair)));
        let turned = rotate(elements.map(|at| read(args.x, at)), cos, args.direction * sin);
        for which in 0..2 {
            Pack::store(args.y, elements[which], [turned[which]]);
        }
    }
}
