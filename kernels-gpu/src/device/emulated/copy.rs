//! `cp.async` on the CPU. A copy lands only when it is waited for, and until then its target holds
//! NaNs, so a missing wait or an early overwrite shows in the result.

use core::cell::RefCell;
use std::collections::VecDeque;
use std::vec::Vec;

use super::scheduler::{self, POISON};
use super::{global, shared};

enum Pending {
    Copy { offset: u32, words: [u32; 4] },
    EndOfGroup,
}

std::thread_local! {
    /// For each thread of the block.
    static QUEUES: RefCell<Vec<VecDeque<Pending>>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn forget_all() {
    QUEUES.with_borrow_mut(Vec::clear);
}

fn with_queue<T>(action: impl FnOnce(&mut VecDeque<Pending>) -> T) -> T {
    QUEUES.with_borrow_mut(|queues| {
        queues.resize_with(scheduler::grid().threads as usize, VecDeque::new);
        action(&mut queues[scheduler::position().thread as usize])
    })
}

/// # Safety
/// The `bytes`, at most 16, are live.
pub unsafe fn start(offset: u32, address: u64, bytes: u32) {
    let mut words = [0_u32; 4];
    let source = global::aligned(address, 16);
    // SAFETY: the caller's condition.
    unsafe {
        source.copy_to_nonoverlapping(words.as_mut_ptr().cast(), bytes as usize);
        shared::store_wide(offset, [POISON; 4]);
    }
    with_queue(|queue| queue.push_back(Pending::Copy { offset, words }));
}

pub fn commit() {
    with_queue(|queue| queue.push_back(Pending::EndOfGroup));
}

pub fn wait<const PENDING: u32>() {
    with_queue(|queue| {
        let groups = queue.iter().filter(|pending| matches!(pending, Pending::EndOfGroup)).count();
        for _ in PENDING as usize..groups {
            while let Some(Pending::Copy { offset, words }) = queue.pop_front() {
                // SAFETY: the conditions of `start`, which has checked the offset.
                unsafe { shared::store_wide(offset, words) };
            }
        }
    });
}
