//! The optimizers: each one's settings, and the launches of its update.
//!
//! An algorithm does not know who owns its state. It serves both an `Optimizer` and the stateless
//! `ops::Step`. `docs/extending.md` explains how to add one.

mod adagrad;
mod adam;
mod any;
pub(crate) mod columns;
mod common;
mod definition;
mod elementwise;
mod lamb;
mod lion;
#[cfg(feature = "muon")]
mod muon;
mod novograd;
mod passes;
mod sgd;
mod state;
#[cfg(test)]
mod tests;
mod updater;

pub use self::adagrad::Adagrad;
pub use self::adam::Adam;
pub(crate) use self::any::Erased;
pub use self::any::{Algorithm, AnyAlgorithm, GroupSettings};
pub use self::common::{NormType, WeightDecay};
pub(crate) use self::definition::{Definition, Facts, KernelSettings};
pub use self::lamb::Lamb;
pub(crate) use self::lamb::StoredDirection;
pub use self::lion::Lion;
#[cfg(feature = "muon")]
pub use self::muon::{AdjustLr, MatrixLayout, Muon, MuonSplit, NewtonSchulz, split_for_muon};
pub use self::novograd::NovoGrad;
pub(crate) use self::passes::{Launch, Member, Members, Pipeline};
pub use self::sgd::Sgd;
pub use self::state::State;
pub(crate) use self::updater::Updater;
