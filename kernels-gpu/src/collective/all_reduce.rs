//! Sums across a *group* of blocks, which all need the totals before they can go on.
//!
//! Each block adds up its own threads' values and sends the sums to its mailboxes. Then it reads the
//! mailboxes of the whole group and adds those up, so every block gets the same bits.
//!
//! A message is a sum and the number of its turn, in one word. So it needs no fence or counter, which
//! would cost an H100 about a microsecond more. Turns alternate between two sets of mailboxes. A block
//! reuses a set only once it has everyone's messages of the turn between, which they sent after
//! reading that set.

use super::reduce::{load_shared, store_shared};
use crate::abi::{GROUP_THREADS, Mailboxes, Ptr};
use crate::device::{WARP_SIZE, afresh, mailbox, shared, thread, warp};

/// Where each area of shared memory starts, counted in `f32`.
const OWN_SUMS: u32 = 0;
const GROUP_SUMS: u32 = OWN_SUMS + GROUP_THREADS;
const VALUES: u32 = GROUP_SUMS + GROUP_THREADS;

/// The shared memory that it uses, from offset 0, if each thread has `values` values.
pub const fn shared_bytes(values: usize) -> u32 {
    4 * (VALUES + GROUP_THREADS * values as u32)
}

/// One block's end of its group's sums. The launch is cooperative, and has [`GROUP_THREADS`] threads
/// in a block and [`shared_bytes`]. Every thread of the group makes each call.
pub struct AllReduce<'a> {
    mailboxes: &'a Mailboxes,
    /// The group's mailboxes.
    sets: Ptr<u64>,
    /// The block's number in the group.
    member: u32,
    /// The last turn. It counts on from one launch to the next, so mailboxes need no reset.
    turn: u32,
}

impl<'a> AllReduce<'a> {
    /// # Safety
    /// The type's conditions and those of [`Mailboxes`] hold, and each block has its own place.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn join(mailboxes: &'a Mailboxes, group: u32, member: u32) -> Self {
        let sets = mailboxes.messages.at((2 * group * mailboxes.set_len()) as usize);
        // SAFETY: the caller's conditions. Only this block writes its turn, when it leaves.
        let turn = unsafe { mailboxes.turns.read(thread::block_idx_x()) };
        Self { mailboxes, sets, member, turn }
    }

    /// Adds value `i` of thread `t` to sum number `(t·N + i) % width`, over the whole group. Each of a
    /// block's first `width` threads gets the sum of its own number.
    ///
    /// # Safety
    /// The type's conditions.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum<const N: usize>(&mut self, values: [f32; N]) -> f32 {
        let (rank, width) = (thread::thread_idx_x(), self.mailboxes.width);
        self.turn = self.turn.wrapping_add(1);
        let set = self.sets.at((self.turn % 2 * self.mailboxes.set_len()) as usize);
        // SAFETY: the caller's conditions. Each area of shared memory is written before one of these
        // three barriers and read before the next, and a block sends only to its own mailboxes.
        unsafe {
            let own = self.fold(OWN_SUMS, transposed_sum(values));
            if rank < width {
                let message = u64::from(self.turn) << 32 | u64::from(own.to_bits());
                mailbox::send(set.at((self.member * width + rank) as usize).address(), message);
            }
            self.fold(GROUP_SUMS, self.receive(set))
        }
    }

    /// Keeps the turn for the next launch.
    ///
    /// # Safety
    /// The type's conditions, and the block has taken a turn since it joined.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn leave(self) {
        if thread::thread_idx_x() == 0 {
            // SAFETY: every thread read the word before that turn's barriers.
            unsafe { self.mailboxes.turns.write(thread::block_idx_x(), self.turn) };
        }
    }

    /// Waits for this thread's share of the turn's messages, and adds them up. They all belong to sum
    /// number `thread % width`.
    ///
    /// # Safety
    /// The type's conditions, and `set` is the turn's.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn receive(&self, set: Ptr<u64>) -> f32 {
        /// Enough to read 64 sums from each of 66 blocks, which is half an H100, all at once.
        const IN_FLIGHT: usize = 9;
        let (len, mut first, mut sum) = (self.mailboxes.set_len(), 0, 0.0);
        while first < len {
            let mut messages = [u64::from(self.turn) << 32; IN_FLIGHT];
            let index = first + thread::thread_idx_x();
            let (address, left) = (set.at(index as usize).address(), len.saturating_sub(index));
            for i in 0..IN_FLIGHT {
                let offset = i as u32 * GROUP_THREADS;
                if offset < left {
                    // SAFETY: the caller's conditions, and the set has that mailbox.
                    messages[i] = unsafe { mailbox::read(address + 8 * u64::from(offset)) };
                }
            }
            let (mut is_missing, mut share) = (false, 0.0);
            for message in messages {
                is_missing |= (message >> 32) as u32 != self.turn;
                share += f32::from_bits(message as u32);
            }
            // SAFETY: the loop's condition is the same in every lane.
            if !unsafe { mailbox::must_read_again(is_missing) } {
                (first, sum) = (first + IN_FLIGHT as u32 * GROUP_THREADS, sum + share);
            }
        }
        sum
    }

    /// Adds up the values of threads that are `width` apart, for the first `width` threads.
    ///
    /// # Safety
    /// The type's conditions, and a barrier has passed since `area` was last read.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fold(&self, area: u32, mut value: f32) -> f32 {
        let (rank, width, mut sum) = (afresh(thread::thread_idx_x()), self.mailboxes.width, 0.0);
        // SAFETY: the caller's conditions. Each thread writes its own word, before the barrier.
        unsafe {
            let mut mask = width;
            while mask < WARP_SIZE {
                value += f32::from_bits(warp::shuffle_xor(value.to_bits(), mask));
                mask *= 2;
            }
            store_shared(area + rank, value);
            thread::sync_threads();
            if rank < width {
                for run in 0..GROUP_THREADS / WARP_SIZE {
                    let index = rank + run * width.max(WARP_SIZE);
                    sum += if index < GROUP_THREADS { load_shared(area + index) } else { 0.0 };
                }
            }
        }
        sum
    }
}

/// Lays the block's values end to end, and adds up those that are a block's threads apart. So each
/// thread is left with a share of only one sum.
///
/// # Safety
/// The conditions of [`AllReduce`], and a barrier has passed since the last call.
#[cfg_attr(gpu, inline(always))]
unsafe fn transposed_sum<const N: usize>(values: [f32; N]) -> f32 {
    const { assert!(N.is_multiple_of(4), "the values are stored four at a time") };
    let (rank, mut sum) = (thread::thread_idx_x(), 0.0);
    // SAFETY: the caller's conditions. Each thread writes its own words, before the barrier.
    unsafe {
        for quad in 0..N / 4 {
            let words = core::array::from_fn(|i| values[4 * quad + i].to_bits());
            shared::store_wide(4 * (VALUES + rank * N as u32 + 4 * quad as u32), words);
        }
        thread::sync_threads();
        for run in 0..N as u32 {
            sum += load_shared::<f32>(VALUES + run * GROUP_THREADS + rank);
        }
    }
    sum
}
