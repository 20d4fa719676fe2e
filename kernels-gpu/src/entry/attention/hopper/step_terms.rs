//! The terms of a step's queries, on their way to the lanes that have those queries' columns.
//!
//! Each consumer warp copies them to shared memory for itself. TMA could not start at just any query,
//! and racecheck rejects a copy by the producer warp, of which only one lane arrives at the mbarrier.

use super::job::Window;
use crate::abi::AttentionGradArgs;
use crate::device::{WARP_SIZE, shared, warp};
use crate::entry::attention::scores::QUAD;
use crate::rules::attention::QueryTerms;

/// This lane's share of the terms of `8·N` queries. Only the first `N / 4` are used.
pub struct StepTerms<const N: usize>([[f32; 2]; N]);

impl<const N: usize> StepTerms<N> {
    /// Starts loading those of a window of one head, if there is such a step.
    ///
    /// # Safety
    /// The contract, and the window is one of that head's sequence.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(args: &AttentionGradArgs, step: Option<([u32; 2], Window)>) -> Self {
        let mut terms = [[QueryTerms::UNSEEING.offset, QueryTerms::UNSEEING.projection]; N];
        if let Some((head, Window { first, repeated })) = step {
            let shape = &args.forward.shape;
            let rows = AttentionGradArgs::term_rows(shape.queries);
            let of_head = args.terms.at(shape.first_row(head, rows));
            for round in 0..N / 4 {
                if own_query(round) >= repeated {
                    // SAFETY: a query that is not hidden is valid, so the first kernel left its terms.
                    terms[round] =
                        unsafe { of_head.read((first + own_query(round) as i32) as u32) };
                }
            }
        }
        Self(terms)
    }

    /// Puts them in shared memory from `offset` on, for [`with_term`].
    ///
    /// # Safety
    /// Every lane makes this call, and the warp alone has `64·N` bytes there.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(self, offset: u32) {
        // SAFETY: the caller's conditions. The barriers part these writes from the warp's reads.
        unsafe {
            warp::sync_warp();
            for round in 0..N / 4 {
                for term in 0..2 {
                    let place = offset + term_offset::<N>(term, own_query(round));
                    shared::store(place, (-self.0[round][term]).to_bits());
                }
            }
            warp::sync_warp();
        }
    }
}

#[cfg_attr(gpu, inline(always))]
fn own_query(round: usize) -> u32 {
    round as u32 * WARP_SIZE + warp::lane_id()
}

/// Where one term of a step's `query` lies among the step's terms. All offsets come before all
/// projections, and those of a lane's four columns in each 16 are neighbours. Both are subtracted, so
/// they are stored negated, which saves an instruction for each score.
#[cfg_attr(gpu, inline(always))]
fn term_offset<const N: usize>(term: usize, query: u32) -> u32 {
    let word = query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
    4 * ((8 * N * term) as u32 + word)
}

/// Calls `visit` with the index of each of this lane's scores, and with one term of its query.
///
/// # Safety
/// Shared memory has a step's terms from `offset` on.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn with_term<const N: usize>(
    offset: u32,
    term: usize,
    mut visit: impl FnMut([usize; 2], f32),
) {
    let own = offset + term_offset::<N>(term, warp::lane_id() % QUAD * 2);
    for pair in 0..N / 2 {
        // SAFETY: the caller's condition.
        let words = unsafe { shared::load_wide(own + term_offset::<N>(0, 16 * pair as u32)) };
        for score in 0..8 {
            let (next, i) = (score / 4, score % 4);
            visit([2 * pair + next, i], -f32::from_bits(words[2 * next + i % 2]));
        }
    }
}
