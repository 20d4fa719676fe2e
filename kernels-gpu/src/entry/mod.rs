//! The kernels. Each joins a rule to a collective, and is declared in [`crate::list`].
//!
//! "The contract" in a `SAFETY` comment is the launch contract in [`crate::abi`]. It is also the
//! safety condition of every kernel here.

pub mod compact;
pub mod control;
pub mod cross_entropy;
pub mod lamb;
pub mod linear;
pub mod mlp;
pub mod norm;
pub mod prepare;
pub mod ranks;
pub mod tuning;
pub mod update;
pub mod weight_norm;
