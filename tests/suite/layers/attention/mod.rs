//! Attention. Each test runs the fastest kernels that the device has, and the portable ones.

mod accuracy;
mod case;
mod edges;
mod huge;
mod reference;
mod refusals;
mod storage;
