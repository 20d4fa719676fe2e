//! The way from a consumer's accumulator to `C`, through a staging tile in shared memory.
//!
//! If the epilogue suits TMA, that stores the tile. Otherwise the warp applies the epilogue and stores
//! the tile itself. A slow epilogue, such as an activation, would keep the tensor cores waiting. So its
//! results leave late, during the steps of the next job, in rounds of one vector to a lane.
//!
//! A [deep](TileShape::is_deep) tile has room for half of its results. TMA takes the left half in the
//! next job's first step. The right half waits in registers until that job's middle step, so that the
//! warp seldom has to wait for the room.

use core::mem::offset_of;

use crate::abi::{HopperArgs, Layout, Output, TensorMap, VECTOR_BYTES};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::tile::{Team, Tile, moved};
use crate::collective::matrix::unaligned::Words;
use crate::collective::matrix::vector::Vector;
use crate::collective::matrix::warp_rows::RoundedRows;
use crate::device::hopper::{is_leader, mbarrier, tma};
use crate::device::{Mbarrier, WARP_SIZE, afresh, argument, opaque, warp};
use crate::entry::gemm::epilogue::Epilogue;
use crate::rules::{Real, Stored};
use crate::shapes::{STEP_BYTES, TileShape};

pub const WARP_ROWS: u32 = TensorMap::RESULT_BOX_ROWS;

/// The vectors in a panel's row, and so the lanes that share the row.
const LANES_ACROSS: u32 = STEP_BYTES / VECTOR_BYTES;
const PANEL_ROUNDS: u32 = WARP_ROWS * LANES_ACROSS / WARP_SIZE;
/// The rounds of the widest staging tile.
const MAX_ROUNDS: u32 = 4 * PANEL_ROUNDS;

/// One consumer warp's staging tile. Before the results, it holds the epilogue's source.
///
/// For every unsafe method: the contract holds, every lane makes the call, and no other warp has the
/// rows of `C` from `corner` on.
pub struct Results<'a, T, L, E> {
    args: &'a HopperArgs<L, E>,
    tile: Tile<T>,
    /// Where the source arrives, and in which phase.
    arrival: Mbarrier,
    arrival_parity: u32,
    /// Whether results may leave during the next job. A small tile has no need, since another block can
    /// use the tensor cores meanwhile.
    may_leave_late: bool,
    /// The matrix, the row and the column of `C` at which late results start.
    place: [u32; 3],
    /// The rounds that they still need. With TMA, any value but 0 means that results are waiting.
    rounds: u32,
    /// Whether the right half of the late results may wait in registers, as [`RoundedRows`].
    may_hold_half: bool,
}

impl<'a, T: Stored<Real = f32>, L: Layout, E: Epilogue> Results<'a, T, L, E> {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(args: &'a HopperArgs<L, E>, shape: TileShape, warp: u32, ring: Ring) -> Self {
        Self {
            args,
            tile: Ring::own_results(shape, warp),
            arrival: ring.own_mbarrier(warp),
            arrival_parity: 0,
            may_leave_late: E::MAY_BE_SLOW && !shape.is_small(),
            place: [0; 3],
            rounds: 0,
            may_hold_half: E::MAY_BE_SLOW && T::STORED_AS.is_half() && shape.is_deep(),
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn loads_source(&self) -> bool {
        const { assert!(!(E::MAY_HAVE_SOURCE && E::MAY_BE_SLOW), "both would need the tile") };
        let source = self.args.gemm.output.epilogue.source();
        E::MAY_HAVE_SOURCE && self.args.tma_epilogue && source.is_present()
    }

    /// Calls `copy` with the offset of each of the tile's panels, and its position in a tensor map.
    #[cfg_attr(gpu, inline(always))]
    fn each_panel(&self, (batch_index, corner): (u32, [u32; 2]), copy: impl Fn(u32, &[u32])) {
        for panel in 0..self.tile.columns / Tile::<T>::STEP {
            let at = [0, panel * Tile::<T>::STEP];
            let position = TensorMap::position(T::STORED_AS, batch_index, moved(corner, at));
            copy(self.tile.at(at), TensorMap::coordinates::<L>(&position));
        }
    }

    /// Call it once before each [`Self::stage`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_loading_source(&self, batch_index: u32, corner: [u32; 2]) {
        if !self.loads_source() {
            return;
        }
        let corner = corner.map(afresh);
        // SAFETY: the type's conditions. The leader made the last stores from these panels.
        unsafe {
            let map = argument::address(self.args, offset_of!(HopperArgs<L, E>, source));
            if is_leader() {
                tma::wait_for_stores();
                mbarrier::arrive_expecting(self.arrival, self.tile.end() - self.tile.start());
                self.each_panel((batch_index, corner), |offset, at| {
                    tma::load(offset, map, at, self.arrival)
                });
            }
            warp::sync_warp();
        }
    }

    /// Puts a job's results in the tile, after as much of the epilogue as works in registers, and sends
    /// them unless they can leave during the next job. A deep tile's right half then waits in `held`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stage<const N: usize>(
        &mut self,
        mut accumulator: Accumulator<1, N>,
        (batch_index, corner): (u32, [u32; 2]),
        is_last_job: bool,
        held: &mut RoundedRows<N>,
    ) {
        const { assert!(!E::MAY_HAVE_SOURCE || T::STORED_AS.is_half() || N <= 16, "no room") };
        let (epilogue, tile) = (&self.args.gemm.output.epilogue, &self.tile);
        // SAFETY: the type's conditions, and the source has arrived before it is read.
        unsafe {
            let [of_product, of_source] = epilogue.weights(batch_index);
            if E::BLENDS {
                accumulator.scale(of_product);
            }
            if self.loads_source() {
                mbarrier::wait(self.arrival, self.arrival_parity);
                self.arrival_parity ^= 1;
                match E::BLENDS {
                    true => {
                        accumulator.combine_rows(tile, |sum, x| Real::mul_add(of_source, x, sum))
                    }
                    false => epilogue.combine_rows(&mut accumulator, tile),
                }
            }
        }
        if self.may_hold_half && self.args.tma_epilogue && !is_last_job {
            epilogue.with_encoding::<T>(true, |encode| *held = accumulator.round_rows(encode));
            // SAFETY: the type's conditions.
            return unsafe {
                self.stage_held(held, 0);
                self.postpone((batch_index, corner))
            };
        }
        // A deep tile, or a large one of `f32`, is staged in halves.
        let parts = 8 * N as u32 / tile.columns;
        for part in 0..parts {
            let left = part * self.tile.columns;
            tma::wait_for_stores();
            // SAFETY: the type's conditions. What was in the tile has been sent, and a warp barrier
            // lies between the reading of it and the staging.
            unsafe {
                warp::sync_warp();
                let is_final = self.args.tma_epilogue || self.leaves_in_words();
                epilogue.with_encoding::<T>(is_final, |encode| {
                    accumulator.stage_rows((&self.tile, left), encode)
                });
                let place = (batch_index, moved(corner, [0, left]));
                if self.can_leave_late() && !is_last_job && part + 1 == parts {
                    self.postpone(place);
                } else {
                    self.send_now(place);
                }
            }
        }
    }

    /// Fills the tile with the held results from column `left` on, once TMA has read what it had.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn stage_held<const N: usize>(&self, held: &RoundedRows<N>, left: u32) {
        tma::wait_for_stores();
        // SAFETY: the type's conditions, and a warp barrier follows the leader's wait.
        unsafe {
            warp::sync_warp();
            held.stage((&self.tile, left));
        }
    }

    /// Rounds store whole vectors, so they need aligned matrices. A deep tile leaves late only by TMA.
    #[cfg_attr(gpu, inline(always))]
    fn can_leave_late(&self) -> bool {
        let output = &self.args.gemm.output;
        let is_allowed = self.may_leave_late && !self.may_hold_half;
        is_allowed && output.c.is_aligned() && output.epilogue.by_product().is_aligned()
    }

    /// Whether the staged results are final, and TMA cannot store them only because `C` is unaligned.
    /// Words leave a row at a time, which would idle most lanes if a row is only one vector long.
    #[cfg_attr(gpu, inline(always))]
    fn leaves_in_words(&self) -> bool {
        let Output { c, epilogue, .. } = &self.args.gemm.output;
        let needs_source = E::BLENDS || epilogue.source().is_present();
        let is_wide = c.columns > Vector::<T>::LEN;
        !needs_source && epilogue.works_in_registers() && !c.is_aligned() && is_wide
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn send_now(&self, place @ (batch_index, corner): (u32, [u32; 2])) {
        // SAFETY: the type's conditions, and a warp barrier follows the staging.
        unsafe {
            if self.args.tma_epilogue {
                return self.send_by_tma(place);
            }
            warp::sync_warp();
            let (output, lane) = (&self.args.gemm.output, afresh(warp::lane_id()));
            if !self.leaves_in_words() {
                let team = Team::warp(lane, 0, WARP_ROWS);
                return output.finish_rows((&self.tile, team), batch_index, corner);
            }
            let mut at = [0, 0];
            while opaque(at[1]) < self.tile.columns {
                let panel = Tile::<T>::new(self.tile.at(at), [WARP_ROWS, Tile::<T>::STEP]);
                let c = output.c.in_batch(batch_index);
                Words::new(&panel, (lane, WARP_SIZE), &c, moved(corner, at)).drain();
                at[1] = opaque(at[1] + Tile::<T>::STEP);
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn send_by_tma(&self, place: (u32, [u32; 2])) {
        tma::fence();
        // SAFETY: the type's conditions, and a warp barrier follows the fence.
        unsafe {
            warp::sync_warp();
            let map = argument::address(self.args, offset_of!(HopperArgs<L, E>, c));
            if is_leader() {
                self.each_panel(place, |offset, at| tma::store(offset, map, at));
            }
            warp::sync_warp();
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn postpone(&mut self, (batch_index, [top, left]): (u32, [u32; 2])) {
        let columns = self.args.gemm.output.c.columns.saturating_sub(left).min(self.tile.columns);
        self.rounds = columns.div_ceil(Tile::<T>::STEP) * PANEL_ROUNDS;
        self.place = [batch_index, top, left];
        // SAFETY: the type's conditions.
        unsafe { warp::sync_warp() };
    }

    /// Call it in each of a job's `steps`, counted from 0. By their end the last job's results have left.
    /// `held` must be what the last [`Self::stage`] wrote.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn send_share<const N: usize>(
        &mut self,
        step: u32,
        steps: u32,
        held: &RoundedRows<N>,
    ) {
        if !self.may_leave_late || self.rounds == 0 {
            return;
        }
        let [batch_index, corner @ ..] = self.place;
        if self.may_hold_half {
            let half = self.tile.columns;
            // SAFETY: the type's conditions. The left half is sent before the right replaces it.
            return unsafe {
                if step == 0 {
                    self.send_by_tma((batch_index, corner.map(afresh)));
                }
                if step == steps / 2 {
                    self.rounds = 0;
                    self.stage_held(held, half);
                    self.send_by_tma((batch_index, moved(corner.map(afresh), [0, half])));
                }
            };
        }
        if self.args.tma_epilogue {
            self.rounds = 0;
            // SAFETY: the type's conditions.
            return unsafe { self.send_by_tma((batch_index, corner.map(afresh))) };
        }
        let share = MAX_ROUNDS >> steps.min(MAX_ROUNDS).checked_ilog2().unwrap_or(0);
        loop {
            self.rounds -= 1;
            let (round, lane) = (afresh(self.rounds), warp::lane_id());
            let first = [lane / LANES_ACROSS, lane % LANES_ACROSS * Vector::<T>::LEN];
            let down = round % PANEL_ROUNDS * (WARP_ROWS / PANEL_ROUNDS);
            let at = moved(first, [down, round / PANEL_ROUNDS * Tile::<T>::STEP]);
            // SAFETY: the type's conditions. A warp barrier followed the staging, each vector falls to
            // one lane of one round, and the results could leave late.
            unsafe {
                let vector = Vector::<T>::load_shared(self.tile.at(at));
                self.args.gemm.output.finish_aligned(batch_index, moved(corner, at), vector);
            }
            // A step ends at a multiple of the share, which is a power of two.
            if round & (share - 1) == 0 {
                return;
            }
        }
    }
}
