//! `wgmma` on the CPU. It reads shared memory only when it is waited for.

use core::array::from_fn;

use super::swizzled;
use crate::abi::{Format, Layout};
use crate::device::emulated::pending::Pending;
use crate::device::emulated::{matrix, scheduler};
use crate::device::{LeftOperand, SharedOperand, WARP_SIZE};

std::thread_local! {
    pub(in crate::device::emulated) static WGMMAS: Pending<Product> = const { Pending::new() };
}

/// One thread's part of a `wgmma`.
pub(in crate::device::emulated) struct Product {
    format: Format,
    a: Left,
    b: SharedOperand,
    mn_major: [bool; 2],
    adds: bool,
}

enum Left {
    Shared(SharedOperand),
    /// The thread's two rows, gathered from its neighbours' registers.
    Rows([[f32; 16]; 2]),
}

/// The 16 values of `k` in one row of an operand.
fn row_of(format: Format, operand: SharedOperand, mn_major: bool, row: u32) -> [f32; 16] {
    let offset = operand.tile + operand.skip;
    let pairs = scheduler::with_all_shared(|words| {
        let word_at = |byte: u32| words[swizzled(byte) as usize / 4];
        if !mn_major {
            return from_fn(|pair| word_at(offset + 128 * row + 4 * pair as u32));
        }
        let top = offset + row / 64 * operand.panel_bytes + row % 64 * 2;
        let element = |k: usize| word_at(top + 128 * k as u32) >> (16 * (row % 2)) & 0xffff;
        from_fn(|pair| element(2 * pair) | element(2 * pair + 1) << 16)
    });
    matrix::decode(format, pairs)
}

/// The two rows of `A` that this lane shares with three others.
fn gather(format: Format, fragments: [u32; 4]) -> [[f32; 16]; 2] {
    let first_lane = (scheduler::position().thread % WARP_SIZE / 4 * 4) as usize;
    scheduler::exchange(fragments, |lanes| {
        let word = |row: usize, pair: usize| lanes[first_lane + pair % 4][pair / 4 * 2 + row];
        from_fn(|row| matrix::decode(format, from_fn(|pair| word(row, pair))))
    })
}

fn perform(Product { format, a, b, mn_major, adds }: Product, c: &mut [[f32; 4]]) {
    let thread = scheduler::position().thread;
    let (warp, lane) = (thread / WARP_SIZE % 4, thread % WARP_SIZE);
    let a = match a {
        Left::Shared(a) => {
            [0, 8].map(|down| row_of(format, a, mn_major[0], 16 * warp + lane / 4 + down))
        }
        Left::Rows(rows) => rows,
    };
    for (n, c) in (0..).zip(c) {
        let b = [0, 1].map(|next| row_of(format, b, mn_major[1], 8 * n + lane % 4 * 2 + next));
        for i in 0..4 {
            let before = if adds { c[i] } else { 0.0 };
            c[i] = (0..16).fold(before, |sum, k| sum + a[i / 2][k] * b[i % 2][k]);
        }
    }
}

pub unsafe fn fence() {}

pub unsafe fn multiply<L: Layout, const N: usize>(
    format: Format,
    [a, b]: [SharedOperand; 2],
    c: &mut [[f32; 4]; N],
) {
    // SAFETY: the caller's conditions.
    unsafe { start::<L, N>(format, (LeftOperand::Shared(a), b), c, true) }
}

/// Each word then decodes as its number and a zero, so there are still 16 values of `k`.
pub unsafe fn multiply_tf32<const N: usize>(a: [u32; 4], b: SharedOperand, _: &mut [[f32; 4]; N]) {
    queue(Format::F32, (LeftOperand::Registers(a), b), [false; 2], true);
}

pub unsafe fn start<L: Layout, const N: usize>(
    format: Format,
    (a, b): (LeftOperand, SharedOperand),
    _: &mut [[f32; 4]; N],
    adds: bool,
) {
    queue(format, (a, b), L::MN_MAJOR, adds);
}

/// Not generic, and not inlined into the kernels' unrolled loops, which saves compile time.
#[inline(never)]
fn queue(format: Format, (a, b): (LeftOperand, SharedOperand), mn_major: [bool; 2], adds: bool) {
    let a = match a {
        LeftOperand::Shared(a) => Left::Shared(a),
        LeftOperand::Registers(fragments) => Left::Rows(gather(format, fragments)),
    };
    WGMMAS.with(|products| products.start(Product { format, a, b, mn_major, adds }));
}

pub unsafe fn commit() {
    WGMMAS.with(Pending::commit);
}

pub unsafe fn wait<const PENDING: u32>(c: &mut [[f32; 4]]) {
    WGMMAS.with(|products| products.finish(PENDING, |product| perform(product, c)));
}

#[cfg_attr(not(feature = "layers"), allow(unused_imports))]
pub use self::wait as finish;

#[cfg_attr(not(feature = "layers"), allow(dead_code))]
pub fn pin(_: &mut [[f32; 4]]) {}
