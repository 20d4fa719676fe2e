//! The manual's examples that use tch, as doc tests. They are apart from the other tests because
//! tch needs libtorch, and from the adapter because its package does not have the manual.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/manual.rs"));
