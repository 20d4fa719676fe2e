//! The forward pass.

use crate::abi::GatherArgs;
use crate::collective::chunk::{PackWork, Place, Tiling};
use crate::collective::pack::Pack;

/// A load must first wait for its id, so a thread keeps four in flight. Chosen by counting.
pub type GatherTiling<const N: usize> = Tiling<256, N, 4>;

struct Gather<'a, const N: usize>(&'a GatherArgs);

impl<const N: usize> PackWork for Gather<'_, N> {
    type Loaded = Pack<N>;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, place: Place) -> Pack<N> {
        let GatherArgs { table, ids, width, rows, .. } = *self.0;
        // All ones is a NaN in every format.
        let mut pack = Pack::of_codes([u32::MAX; N], 2);
        // SAFETY: the contract. A pack that exists is whole and in one row, which has an id, and
        // that is checked against the table. A negative id becomes a large one.
        unsafe {
            if place.len != 0 {
                let id = ids.read((place.index / width) as u32) as u32;
                if id < rows {
                    let index = u64::from(id) * width.get() + place.index % width;
                    pack = Pack::load_sized(table, index, 2);
                }
            }
        }
        pack
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish(&self, place: Place, pack: Pack<N>) {
        if place.len != 0 {
            // SAFETY: the contract, and the pack is whole and this thread's alone.
            unsafe { pack.store_sized(self.0.y, place.index, 2) };
        }
    }
}

/// Copies `N` two-byte elements at a time.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn gather<const N: usize>(args: &GatherArgs) {
    let span = GatherTiling::<N>::span_of_single(args.len);
    // SAFETY: the span is this block's, and all its threads take one branch.
    unsafe {
        if GatherTiling::<N>::fills(span) {
            GatherTiling::<N>::whole_packs(span, &Gather::<N>(args));
        } else {
            GatherTiling::<N>::ragged_packs(span, &Gather::<N>(args));
        }
    }
}
