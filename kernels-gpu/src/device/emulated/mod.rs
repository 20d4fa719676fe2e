//! The device layer on the CPU. Each function has the conditions of its twin in `gpu`, and
//! reports a [`Fault`](scheduler::Fault) where it can see one broken.

pub mod copy;
pub mod hopper;
pub mod machine;
pub mod mailbox;
pub mod matrix;
mod pending;
mod scheduler;
mod stack;

pub use core::convert::{identity as afresh, identity as opaque};

pub mod thread {
    use super::scheduler::{self, Wait};

    #[inline]
    pub fn thread_idx_x() -> u32 {
        scheduler::position().thread
    }

    #[inline]
    pub fn block_dim_x() -> u32 {
        scheduler::grid().threads
    }

    #[inline]
    pub fn grid_dim_x() -> u32 {
        scheduler::grid().blocks
    }

    #[inline]
    pub fn block_idx_x() -> u32 {
        scheduler::position().block
    }

    /// # Safety
    /// Every thread of the block makes this call.
    #[track_caller]
    pub unsafe fn sync_threads() {
        scheduler::wait(Wait::Barrier(core::panic::Location::caller()));
    }
}

pub mod warp {
    use super::scheduler;

    #[inline]
    pub fn lane_id() -> u32 {
        scheduler::position().thread % crate::device::WARP_SIZE
    }

    /// # Safety
    /// Every lane of the warp makes this call.
    pub unsafe fn shuffle_xor(value: u32, mask: u32) -> u32 {
        // SAFETY: the caller's condition.
        unsafe { shuffle(value, lane_id() ^ mask) }
    }

    /// # Safety
    /// Every lane of the warp makes this call.
    pub unsafe fn shuffle(value: u32, lane: u32) -> u32 {
        scheduler::exchange([value], |lanes| lanes[lane as usize][0])
    }

    /// # Safety
    /// Every lane of the warp makes this call.
    pub unsafe fn sync_warp() {
        scheduler::exchange([], |_| ());
    }
}

/// For both functions, `offset` is inside `args`.
pub mod argument {
    pub unsafe fn address<Args>(args: &Args, offset: usize) -> u64 {
        core::ptr::from_ref(args) as u64 + offset as u64
    }

    pub unsafe fn read<Args, T>(args: &Args, offset: usize) -> T {
        // SAFETY: the caller vouches for a `T` there.
        unsafe { core::ptr::from_ref(args).byte_add(offset).cast::<T>().read() }
    }
}

pub mod shared {
    use super::scheduler;

    /// # Safety
    /// The word was written before the last barrier.
    pub unsafe fn load(offset: u32) -> u32 {
        scheduler::with_shared(offset, |&mut [word]| word)
    }

    /// # Safety
    /// No other thread uses the word between the last barrier and the next.
    pub unsafe fn store(offset: u32, word: u32) {
        scheduler::with_shared(offset, |slot| *slot = [word]);
    }

    /// # Safety
    /// As for [`load`].
    pub unsafe fn load_wide(offset: u32) -> [u32; 4] {
        scheduler::with_shared(offset, |words| *words)
    }

    /// # Safety
    /// As for [`store`].
    pub unsafe fn store_wide(offset: u32, words: [u32; 4]) {
        scheduler::with_shared(offset, |slot| *slot = words);
    }
}

pub mod global {
    use core::sync::atomic::{AtomicU64, Ordering};

    use super::scheduler::{self, Fault};
    use crate::device::Reuse;

    #[inline]
    pub(super) fn aligned(address: u64, bytes: usize) -> *mut u8 {
        if !address.is_multiple_of(bytes as u64) {
            scheduler::fail(Fault::Misaligned { address, bytes });
        }
        address as *mut u8
    }

    /// # Safety
    /// The 2, 4, 8 or 16 `bytes` are live.
    #[inline]
    pub unsafe fn load(address: u64, bytes: usize, _: Reuse) -> [u32; 4] {
        let mut words = [0; 4];
        // SAFETY: the caller's condition, and `words` holds 16 bytes.
        unsafe { aligned(address, bytes).copy_to_nonoverlapping(words.as_mut_ptr().cast(), bytes) };
        words
    }

    /// # Safety
    /// The 2, 4, 8 or 16 `bytes` are live.
    #[inline]
    pub unsafe fn store(address: u64, bytes: usize, words: [u32; 4]) {
        // SAFETY: the caller's condition, and `words` holds 16 bytes.
        unsafe { aligned(address, bytes).copy_from_nonoverlapping(words.as_ptr().cast(), bytes) };
    }

    pub use self::store as store_cached;

    pub fn prefetch(_address: u64) {}

    /// # Safety
    /// The word is live, and the host only accesses it atomically.
    pub unsafe fn store_for_host(address: u64, word: u64) {
        // SAFETY: the caller's conditions, and the alignment is checked.
        unsafe { AtomicU64::from_ptr(aligned(address, 8).cast()) }.store(word, Ordering::Relaxed);
    }
}

/// For every function here, the counter must be live and aligned.
pub mod counter {
    use super::scheduler::{self, Fault};

    pub unsafe fn advance_in_order(address: u64, last: u32) -> u32 {
        // SAFETY: the module's conditions, and one emulated thread runs at a time.
        let counter = unsafe { &mut *(address as *mut u32) };
        let next = if *counter >= last { 0 } else { *counter + 1 };
        core::mem::replace(counter, next)
    }

    pub unsafe fn advance(address: u64, last: u32) {
        // SAFETY: the module's conditions.
        unsafe { advance_in_order(address, last) };
    }

    /// Earlier blocks have all finished, so any wait here would be for a later one.
    pub unsafe fn wait_above(address: u64, value: u32) {
        // SAFETY: the module's conditions.
        if unsafe { (address as *const u32).read() } <= value {
            scheduler::fail(Fault::WaitsForLaterBlock { block: scheduler::position().block });
        }
    }
}

pub mod convert {
    use half::{bf16, f16};

    #[inline]
    fn split(word: u32) -> [u16; 2] {
        [word as u16, (word >> 16) as u16]
    }

    #[inline]
    fn join([low, high]: [u16; 2]) -> u32 {
        u32::from(low) | u32::from(high) << 16
    }

    #[inline]
    pub fn permute(low: u32, high: u32, bytes: u32) -> u32 {
        let all = (u64::from(low) | u64::from(high) << 32).to_le_bytes();
        u32::from_le_bytes([0, 4, 8, 12].map(|digit| all[(bytes >> digit & 7) as usize]))
    }

    pub fn unpack_f16(word: u32) -> [f32; 2] {
        split(word).map(|bits| f16::from_bits(bits).to_f32())
    }

    pub fn pack_f16(pair: [f32; 2]) -> u32 {
        join(pair.map(|value| f16::from_f32(value).to_bits()))
    }

    pub fn pack_non_negative(format: crate::abi::Format, pair: [f32; 2]) -> u32 {
        let pair = pair.map(|value| if value <= 0.0 { 0.0 } else { value });
        if format == crate::abi::Format::F16 { pack_f16(pair) } else { pack_bf16(pair) }
    }

    pub fn unpack_bf16(word: u32) -> [f32; 2] {
        split(word).map(|bits| bf16::from_bits(bits).to_f32())
    }

    pub fn pack_bf16(pair: [f32; 2]) -> u32 {
        join(pair.map(|value| bf16::from_f32(value).to_bits()))
    }
}

pub mod math {
    /// The GPU's last bits may differ, here and in the other approximations.
    #[inline]
    pub fn approximate_exp2(x: f32) -> f32 {
        flush_to_zero(x.exp2())
    }

    #[inline]
    #[cfg_attr(not(feature = "layers"), allow(dead_code))]
    pub fn approximate_log2(x: f32) -> f32 {
        flush_to_zero(x).log2()
    }

    #[inline]
    pub fn approximate_reciprocal(x: f32) -> f32 {
        flush_to_zero(1.0 / flush_to_zero(x))
    }

    fn flush_to_zero(x: f32) -> f32 {
        if x.is_subnormal() { 0.0_f32.copysign(x) } else { x }
    }

    #[inline]
    pub fn mul_hi(a: u32, b: u32) -> u32 {
        a.carrying_mul(b, 0).1
    }

    #[inline]
    pub fn sqrt_f32(x: f32) -> f32 {
        x.sqrt()
    }

    #[inline]
    pub fn sqrt_f64(x: f64) -> f64 {
        x.sqrt()
    }

    #[inline]
    pub fn fma_f32(a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline]
    pub fn fma_f64(a: f64, b: f64, c: f64) -> f64 {
        a.mul_add(b, c)
    }
}
