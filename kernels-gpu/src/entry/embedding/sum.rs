//! The sum of each id's run of the sorted list.
//!
//! One id can be half of a batch, and one thread must not add all of its rows. So a tree of partial
//! sums stands over the list, and a run is summed from the highest nodes that lie inside it. With
//! four children to a node instead of 32:
//!
//! ```text
//! sorted ids   0 0 2 2 │ 2 2 2 2 │ 2 2 2 2 │ 2 5 5 7
//! level 1       unused │    a    │    b    │ unused        dtable[2] = dy + dy + a + b + dy
//! ```
//!
//! Only a node whose ids are all equal can lie inside a run, so no other is computed.
//!
//! Indices that come from the scratch are limited before use. A program that races on the ids or the
//! scratch from another stream then gets wrong numbers, and no wild access.

use crate::abi::{FAN_IN_BITS, Format, Operand, RunSumArgs, nodes_before_level, nodes_in_level};
use crate::collective::pack::Pack;
use crate::device::opaque;
use crate::entry::tuning::OnePackTiling;

/// The rows that a thread loads before it adds the first. More would take registers from the many
/// threads that only write zeros. Chosen by counting.
const ROWS_IN_FLIGHT: usize = 4;

const FAN_IN: u32 = 1 << FAN_IN_BITS;

/// A thread's running sum of `N` neighbouring columns.
struct Sum<'a, const N: usize> {
    args: &'a RunSumArgs,
    column: u64,
    values: [f32; N],
}

impl<const N: usize> Sum<'_, N> {
    /// Adds `count` nodes of `level`, from number `first`, in order.
    ///
    /// # Safety
    /// The contract holds, and earlier launches have computed those nodes.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add(&mut self, level: u32, first: u32, count: u32) {
        let RunSumArgs { dy, nodes, sorted, width, len, .. } = *self.args;
        let (source, before) =
            (if level == 0 { dy } else { nodes }, nodes_before_level(len, level));
        let (mut node, end) = (first, first + count);
        while node < end {
            let mut packs = [Pack::<N>::ZERO; ROWS_IN_FLIGHT];
            // SAFETY: the caller's conditions. Only nodes below `end` are read.
            unsafe {
                let rows: [u32; ROWS_IN_FLIGHT] = core::array::from_fn(|i| {
                    let node = (node + i as u32).min(end - 1);
                    if level == 0 { sorted.read(node).position.min(len - 1) } else { before + node }
                });
                for i in 0..ROWS_IN_FLIGHT {
                    if node + (i as u32) < end {
                        let index = u64::from(rows[i]) * width.get() + self.column;
                        packs[i] = Pack::load::<f32>(source, index);
                    }
                }
            }
            for pack in packs {
                let values: [f32; N] = pack.decode(source.format());
                for i in 0..N {
                    self.values[i] += values[i];
                }
            }
            node = opaque(node + ROWS_IN_FLIGHT as u32);
        }
    }

    /// Adds the sorted rows `start..end`, which are one run.
    ///
    /// # Safety
    /// The contract holds, and the whole tree has been computed.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_run(&mut self, mut start: u32, end: u32) {
        while start < end {
            // The highest level with a node that starts here and ends inside the run.
            let fitting_bits = u32::BITS - 1 - (end - start).leading_zeros();
            let level = start.trailing_zeros().min(fitting_bits) / FAN_IN_BITS;
            let first = nodes_in_level(start, level);
            let count = nodes_in_level(end - start, level).min(FAN_IN - first % FAN_IN);
            // SAFETY: the caller's conditions, and these nodes lie inside the run.
            unsafe { self.add(level, first, count) };
            start += count << (FAN_IN_BITS * level);
        }
    }

    /// # Safety
    /// `matrix` has that row, whose columns no other thread uses.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(self, matrix: Operand, row: u32) {
        let index = u64::from(row) * self.args.width.get() + self.column;
        // SAFETY: the caller's conditions.
        unsafe { Pack::store(matrix, index, self.values) }
    }
}

/// This thread's row of a result that has `rows`, and an empty sum for it.
#[cfg_attr(gpu, inline(always))]
fn own_row<const N: usize>(args: &RunSumArgs, rows: u32) -> Option<(u32, Sum<'_, N>)> {
    let index = OnePackTiling::<N>::own_pack(u64::from(rows) * args.width.get())?;
    Some(((index / args.width) as u32, Sum { args, column: index % args.width, values: [0.0; N] }))
}

/// Finds where each id's run starts, by a binary search.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn starts(args: &RunSumArgs) {
    let Some(id) = OnePackTiling::<1>::own_pack(u64::from(args.rows) + 1) else { return };
    let (id, mut low, mut high) = (id as u32, 0, args.len);
    // SAFETY: the contract. The middle is below `len`, and each thread has its own id.
    unsafe {
        while low < high {
            let middle = (low + high) / 2;
            (low, high) =
                if args.sorted.read(middle).id < id { (middle + 1, high) } else { (low, middle) };
        }
        args.starts.write(id, low);
    }
}

/// Computes one level of the tree.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn nodes<const N: usize>(args: &RunSumArgs) {
    let RunSumArgs { sorted, nodes, len, level, .. } = *args;
    let Some((node, mut sum)) = own_row::<N>(args, nodes_in_level(len, level)) else { return };
    let [start, end] = [node, node + 1].map(|node| node << (FAN_IN_BITS * level));
    // SAFETY: the contract. If a node's ids are equal then so are each child's, and the
    // launch before computed them.
    unsafe {
        if sorted.read(start).id == sorted.read(end - 1).id {
            sum.add(level - 1, node * FAN_IN, FAN_IN);
            sum.store(nodes.known_as(Format::F32), nodes_before_level(len, level) + node);
        }
    }
}

/// Writes every row of the table's gradient, or NaN throughout if an id was out of range.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<const N: usize>(args: &RunSumArgs) {
    let Some((row, mut sum)) = own_row::<N>(args, args.rows) else { return };
    // SAFETY: the contract, and `starts` has an entry after the last row's.
    unsafe {
        let [start, end, ids_in_range] =
            [row, row + 1, args.rows].map(|id| args.starts.read(id).min(args.len));
        if ids_in_range < args.len {
            sum.values = [f32::NAN; N];
        }
        sum.add_run(start, end);
        sum.store(args.dtable, row);
    }
}
