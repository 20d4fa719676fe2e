//! Every kernel of fusedstep, compiled to PTX for a GPU and to native code for the emulator.
//!
//! This crate is an implementation detail with no stable API: programs depend on `fusedstep`.
//!
//! | Module | Holds | Must not know |
//! | --- | --- | --- |
//! | [`rules`] | the arithmetic, as pure functions | pointers, threads |
//! | [`abi`] | `repr(C)` arguments, shared with the host | the back end |
//! | `device` | everything that differs between the GPU and the emulator | any operation |
//! | `collective` | the chunk loop, the reductions and tiled products | any operation |
//! | `entry` | kernels, each joining a rule to a collective | the back end |
//! | [`shapes`] | the tiles of the GEMM's and the MLP's kernels, shared with the host | |
//! | [`list`] | each kernel's name, arguments and launch bounds | |
//!
//! On a GPU a kernel is one function, so that its arrays stay in registers. `entry` and `collective`
//! force that only under `cfg(gpu)`, which the PTX build sets. For the emulator it would make
//! compilation several times slower.

#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(abi_ptx, stdarch_nvptx, asm_experimental_arch, core_intrinsics, link_llvm_intrinsics),
    allow(internal_features)
)]
// A loop over constant indices unrolls into registers; most here index several arrays at once.
#![allow(clippy::needless_range_loop)]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

pub mod abi;
mod collective;
mod device;
mod entry;
pub mod kernel;
pub mod list;
pub mod rules;
pub mod shapes;

#[cfg(not(target_arch = "nvptx64"))]
pub use device::emulated::machine as emulator;
