//! Runs a kernel on the CPU: one block after another, each thread a coroutine.
//!
//! A thread runs until it ends or must wait. A warp's lanes meet at shuffles and matrix
//! instructions, and a block's warps meet at barriers. This checks indexing and arithmetic; it says
//! nothing about memory ordering.

use core::ptr;
use std::vec::Vec;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

pub use super::hopper::tensor_map;
use super::pending::Pending;
pub use super::scheduler::Fault;
use super::scheduler::{GRID, PENDING_OFFERS, POISON, POSITION, Position, SHARED, Wait, YIELDER};
use super::{copy, hopper};
use crate::device::WARP_SIZE;
use crate::kernel::{Entry, Grid};

/// Unoptimised kernels have large frames. Pages that are never touched cost nothing.
const STACK_BYTES: usize = 1 << 20;

type Thread = Coroutine<(), Wait, (), DefaultStack>;

/// An emulated multiprocessor. It keeps its threads' stacks between launches.
#[derive(Default)]
pub struct Machine {
    stacks: Vec<DefaultStack>,
}

impl Machine {
    /// A machine with no stacks yet.
    pub const fn new() -> Self {
        Self { stacks: Vec::new() }
    }

    /// Runs a kernel to its end.
    ///
    /// # Safety
    /// `args` points to the kernel's argument, which meets the contract in [`crate::abi`].
    pub unsafe fn launch(
        &mut self,
        entry: &Entry,
        Grid { blocks, threads }: Grid,
        args: *const (),
    ) -> Result<(), Fault> {
        let count = threads as usize;
        GRID.set(Grid { blocks, threads });
        while self.stacks.len() < count {
            self.stacks.push(DefaultStack::new(STACK_BYTES).map_err(|_| Fault::NoStacks)?);
        }
        let body = entry.thread;
        let run = move |yielder: &Yielder<(), Wait>, ()| {
            YIELDER.set(yielder);
            // SAFETY: the caller's condition.
            unsafe { body(args) };
            YIELDER.set(ptr::null());
        };
        let mut threads = Vec::with_capacity(count);
        for block in 0..blocks {
            SHARED.with_borrow_mut(|words| {
                words.clear();
                words.resize(entry.bounds.shared_bytes as usize / 4, POISON);
            });
            copy::COPIES.with(Pending::forget_all);
            hopper::STORES.with(Pending::forget_all);
            hopper::wgmma::WGMMAS.with(Pending::forget_all);
            let stacks = self.stacks.drain(self.stacks.len() - count..);
            threads.extend(stacks.map(|stack| Thread::with_stack(stack, run)));
            let outcome = run_block(block, &mut threads);
            self.stacks.extend(threads.drain(..).map(|mut thread| {
                // SAFETY: kernels own nothing that needs dropping, so a fault may abandon them.
                unsafe { thread.force_reset() };
                thread.into_stack()
            }));
            outcome?;
        }
        Ok(())
    }
}

fn run_block(block: u32, threads: &mut [Thread]) -> Result<(), Fault> {
    let stops = &mut [Wait::Nothing; 32][..threads.len() / WARP_SIZE as usize];
    let may_go_on = |stop: &Wait| match *stop {
        Wait::Phase { barrier, parity } => hopper::mbarrier::parity(barrier) != parity,
        stop => stop == Wait::Nothing,
    };
    loop {
        while let Some(warp) = stops.iter().position(may_go_on) {
            let lanes = &mut threads[warp * WARP_SIZE as usize..][..WARP_SIZE as usize];
            stops[warp] = run_warp(block, warp as u32, lanes)?;
        }
        if stops.iter().any(|stop| matches!(stop, Wait::Phase { .. })) {
            return Err(Fault::EndlessPhase { block });
        }
        if stops.iter().any(|&stop| stop != stops[0]) {
            return Err(Fault::MissedBarrier { block });
        }
        if stops[0] == Wait::Finished {
            return Ok(());
        }
        stops.fill(Wait::Nothing);
    }
}

/// Runs a warp through its shuffles, until it ends or reaches a barrier.
fn run_warp(block: u32, warp: u32, lanes: &mut [Thread]) -> Result<Wait, Fault> {
    loop {
        let mut reached = None;
        for (thread, lane) in (warp * WARP_SIZE..).zip(&mut *lanes) {
            POSITION.set(Position { block, thread });
            let stop = match lane.resume(()) {
                CoroutineResult::Yield(Wait::Failed(fault)) => return Err(fault),
                CoroutineResult::Yield(reason) => reason,
                CoroutineResult::Return(()) => Wait::Finished,
            };
            match *reached.get_or_insert(stop) {
                first if first == stop => {}
                first if first == Wait::Shuffle || stop == Wait::Shuffle => {
                    return Err(Fault::MissedShuffle { block });
                }
                _ => return Err(Fault::MissedBarrier { block }),
            }
        }
        match reached {
            Some(Wait::Shuffle) => PENDING_OFFERS.set(1 - PENDING_OFFERS.get()),
            stop => return Ok(stop.unwrap_or(Wait::Finished)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Reuse, global, shared, thread, warp};
    use crate::kernel::Bounds;

    fn run(thread: unsafe fn(*const ())) -> Result<(), Fault> {
        let bounds = Bounds::new(64, 1, 16);
        let entry = Entry {
            module: "test",
            #[cfg(feature = "ptx")]
            ptx: "",
            name: "test",
            bounds,
            thread,
        };
        let buffer = [0_u128; 2];
        // SAFETY: these kernels read at most the 32 bytes of `buffer`. The conditions that they
        // break on purpose are the ones that the emulator checks.
        unsafe {
            Machine::new().launch(&entry, Grid { blocks: 2, threads: 64 }, buffer.as_ptr().cast())
        }
    }

    #[test]
    fn a_barrier_that_a_warp_or_a_lane_misses_is_reported() {
        fn up_to<const THREADS: u32>(_: *const ()) {
            if thread::block_idx_x() == 0 || thread::thread_idx_x() < THREADS {
                // SAFETY: see `run`.
                unsafe { thread::sync_threads() };
            }
        }
        assert_eq!(run(up_to::<64>), Ok(()));
        assert_eq!(run(up_to::<32>), Err(Fault::MissedBarrier { block: 1 }));
        assert_eq!(run(up_to::<63>), Err(Fault::MissedBarrier { block: 1 }));
    }

    #[test]
    fn a_shuffle_that_a_lane_misses_is_reported() {
        let outcome = run(|_| {
            if warp::lane_id() != 7 {
                // SAFETY: see `run`.
                unsafe { warp::shuffle_xor(0, 1) };
            }
        });
        assert_eq!(outcome, Err(Fault::MissedShuffle { block: 0 }));
    }

    #[test]
    fn a_phase_that_nothing_ends_is_reported() {
        fn expecting<const ARRIVALS: u32>(_: *const ()) {
            // SAFETY: see `run`.
            unsafe {
                if thread::thread_idx_x() == 0 {
                    hopper::mbarrier::init(crate::device::Mbarrier(0), ARRIVALS);
                }
                thread::sync_threads();
                hopper::mbarrier::arrive(crate::device::Mbarrier(0));
                hopper::mbarrier::wait(crate::device::Mbarrier(0), 0);
            }
        }
        assert_eq!(run(expecting::<64>), Ok(()));
        assert_eq!(run(expecting::<65>), Err(Fault::EndlessPhase { block: 0 }));
    }

    #[test]
    fn a_copy_lands_only_when_its_group_is_waited_for() {
        let outcome = run(|buffer| {
            // SAFETY: see `run`.
            let first_word = || unsafe { shared::load(0) };
            // SAFETY: see `run`.
            unsafe { copy::start(0, buffer as u64, 16) };
            copy::commit();
            copy::wait::<1>();
            assert_eq!(first_word(), POISON);
            copy::wait::<0>();
            assert_eq!(first_word(), 0);
        });
        assert_eq!(outcome, Ok(()));
    }

    #[test]
    fn bad_addresses_are_reported() {
        // SAFETY: see `run`.
        let wide = run(|buffer| _ = unsafe { global::load(buffer as u64 + 8, 16, Reuse::Never) });
        assert!(matches!(wide, Err(Fault::Misaligned { bytes: 16, .. })));
        // SAFETY: see `run`.
        let outside = run(|_| unsafe { shared::store(16, 0) });
        assert_eq!(outside, Err(Fault::SharedAccess { offset: 16 }));
    }
}
