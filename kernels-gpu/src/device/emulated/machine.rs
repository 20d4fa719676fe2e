//! Runs a kernel on the CPU: one block after another, each thread a coroutine.
//!
//! A thread runs until it ends or must wait. A warp's lanes meet at shuffles and matrix
//! instructions, and a block's warps meet at barriers. The blocks of a cooperative launch all start
//! together, and each runs until it is missing another's message. This checks indexing and
//! arithmetic; it says nothing about memory ordering.

use core::{mem, ptr};
use std::vec;
use std::vec::Vec;

use corosensei::{Coroutine, CoroutineResult, Yielder};

pub use super::hopper::tensor_map;
use super::pending::Pending;
pub use super::scheduler::Fault;
use super::scheduler::{GRID, PENDING_OFFERS, POISON, POSITION, Position, SHARED, Wait, YIELDER};
use super::stack::ThreadStack;
use super::{copy, hopper, mailbox};
use crate::device::WARP_SIZE;
use crate::kernel::{Entry, Grid};

type Thread = Coroutine<(), Wait, (), ThreadStack>;

/// An emulated multiprocessor. It keeps its threads' stacks between launches.
#[derive(Default)]
pub struct Machine {
    stacks: Vec<ThreadStack>,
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
        let together = if entry.bounds.cooperative { blocks.max(1) } else { 1 };
        GRID.set(Grid { blocks, threads });
        while self.stacks.len() < count * together as usize {
            self.stacks.push(ThreadStack::new(self.stacks.len()).ok_or(Fault::NoStacks)?);
        }
        let body = entry.thread;
        let run = move |yielder: &Yielder<(), Wait>, ()| {
            YIELDER.set(yielder);
            // SAFETY: the caller's condition.
            unsafe { body(args) };
            YIELDER.set(ptr::null());
        };
        for first in (0..blocks).step_by(together as usize) {
            copy::COPIES.with(Pending::forget_all);
            hopper::STORES.with(Pending::forget_all);
            hopper::wgmma::WGMMAS.with(Pending::forget_all);
            let start = |offset: u32| {
                let stacks = self.stacks.drain(self.stacks.len() - count..);
                Block {
                    index: first + offset,
                    first_seat: offset as usize * count,
                    threads: stacks.map(|stack| Thread::with_stack(stack, run)).collect(),
                    stops: vec![Wait::Nothing; count / WARP_SIZE as usize],
                    shared: vec![POISON; entry.bounds.shared_bytes as usize / 4],
                }
            };
            let mut running: Vec<_> = (0..together).map(start).collect();
            let outcome = run_together(&mut running);
            let threads = running.into_iter().flat_map(|block| block.threads);
            self.stacks.extend(threads.map(|mut thread| {
                // SAFETY: kernels own nothing that needs dropping, so a fault may abandon them.
                unsafe { thread.force_reset() };
                thread.into_stack()
            }));
            outcome?;
        }
        Ok(())
    }
}

/// A block that has started.
struct Block {
    index: u32,
    /// The [`Position::seat`] of its first thread.
    first_seat: usize,
    threads: Vec<Thread>,
    /// Why each warp is not running.
    stops: Vec<Wait>,
    shared: Vec<u32>,
}

/// Runs each block in turn for as long as it can go on, until they have all ended.
fn run_together(blocks: &mut [Block]) -> Result<(), Fault> {
    loop {
        let mut waiting = None;
        for block in &mut *blocks {
            SHARED.set(mem::take(&mut block.shared));
            if run_block(block)? == Wait::Message {
                waiting.get_or_insert(block.index);
            }
            block.shared = SHARED.take();
        }
        match (waiting, mailbox::HAS_NEWS.take()) {
            (None, _) => return Ok(()),
            (Some(block), false) => return Err(Fault::NoMessage { block }),
            (Some(_), true) => {}
        }
    }
}

/// Runs a block through its barriers, until it ends or is missing a message.
fn run_block(block: &mut Block) -> Result<Wait, Fault> {
    let &mut Block { index: block, first_seat, ref mut threads, ref mut stops, .. } = block;
    let may_go_on = |stop: &Wait| match *stop {
        Wait::Phase { barrier, parity } => hopper::mbarrier::parity(barrier) != parity,
        stop => stop == Wait::Nothing,
    };
    stops.iter_mut().filter(|stop| **stop == Wait::Message).for_each(|stop| *stop = Wait::Nothing);
    loop {
        while let Some(warp) = stops.iter().position(may_go_on) {
            let lanes = &mut threads[warp * WARP_SIZE as usize..][..WARP_SIZE as usize];
            stops[warp] = run_warp((block, first_seat), warp as u32, lanes)?;
        }
        if stops.contains(&Wait::Message) {
            return Ok(Wait::Message);
        }
        if stops.iter().any(|stop| matches!(stop, Wait::Phase { .. })) {
            return Err(Fault::EndlessPhase { block });
        }
        if stops.iter().any(|&stop| stop != stops[0]) {
            return Err(Fault::MissedBarrier { block });
        }
        if stops[0] == Wait::Finished {
            return Ok(Wait::Finished);
        }
        stops.fill(Wait::Nothing);
    }
}

/// Runs a warp through its shuffles, until it ends or must wait for other warps.
fn run_warp(
    (block, first_seat): (u32, usize),
    warp: u32,
    lanes: &mut [Thread],
) -> Result<Wait, Fault> {
    loop {
        let mut reached = None;
        for (thread, lane) in (warp * WARP_SIZE..).zip(&mut *lanes) {
            POSITION.set(Position { block, thread, seat: first_seat + thread as usize });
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
        run_with(Bounds::new(64, 1, 16), thread)
    }

    fn run_with(bounds: Bounds, thread: unsafe fn(*const ())) -> Result<(), Fault> {
        let entry = Entry {
            module: "test",
            #[cfg(feature = "ptx")]
            ptx: "",
            name: "test",
            bounds,
            thread,
        };
        let mut buffer = [0_u128; 2];
        // SAFETY: these kernels use at most the 32 bytes of `buffer`. The conditions that they
        // break on purpose are the ones that the emulator checks.
        unsafe {
            Machine::new().launch(&entry, Grid { blocks: 2, threads: 64 }, (&raw mut buffer).cast())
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
    fn only_a_cooperative_block_can_wait_for_a_later_one() {
        fn swap<const SENDERS: u32>(buffer: *const ()) {
            let block = thread::block_idx_x();
            let [own, other] = [block, 1 - block].map(|block| buffer as u64 + 8 * u64::from(block));
            // SAFETY: see `run`.
            unsafe {
                shared::store(0, block);
                if block < SENDERS {
                    mailbox::send(own, 1);
                }
                while mailbox::must_read_again(mailbox::read(other) == 0) {}
                assert_eq!(shared::load(0), block);
            }
        }
        let cooperative = Bounds { cooperative: true, ..Bounds::new(64, 1, 16) };
        assert_eq!(run_with(cooperative, swap::<2>), Ok(()));
        assert_eq!(run_with(cooperative, swap::<1>), Err(Fault::NoMessage { block: 0 }));
        assert_eq!(run(swap::<2>), Err(Fault::NoMessage { block: 0 }));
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
