//! What a block's threads do together, written once for every kernel.

pub mod chunk;
pub mod matrix;
pub mod pack;
pub mod reduce;
pub mod rendezvous;
pub mod strip;
