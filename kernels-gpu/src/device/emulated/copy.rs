//! `cp.async` on the CPU. Until a copy is waited for, its target holds NaNs.

use super::pending::Pending;
use super::scheduler::POISON;
use super::{global, shared};

std::thread_local! {
    /// Each copy's offset and words.
    pub(super) static COPIES: Pending<(u32, [u32; 4])> = const { Pending::new() };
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
    COPIES.with(|copies| copies.start((offset, words)));
}

pub fn commit() {
    COPIES.with(Pending::commit);
}

pub fn wait<const PENDING: u32>() {
    // SAFETY: the conditions of `start`, which has checked the offset.
    let land = |(offset, words)| unsafe { shared::store_wide(offset, words) };
    COPIES.with(|copies| copies.finish(PENDING, land));
}
