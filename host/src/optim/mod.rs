//! The optimizer object, shared by every algorithm.
//!
//! `object.rs` defines [`Optimizer`] from the parts in `registry`, `state`, `family`, `model`,
//! `control` and `graphs`. Each of the other files adds one group of methods to it.

mod average;
mod builder;
mod control;
mod convert;
mod copy;
mod family;
mod format;
mod graphs;
mod grow;
mod inspect;
mod mailbox;
mod model;
mod object;
mod params;
mod persist;
mod ranks;
mod registry;
mod report;
mod resumption;
mod state;
mod steer;
mod step;
mod weights;

pub use self::builder::OptimizerBuilder;
pub use self::format::StateFormat;
pub use self::object::Optimizer;
pub use self::persist::{LoadOptions, LoadReport};
pub use self::report::{GradNorms, Report};
pub use self::step::Update;
