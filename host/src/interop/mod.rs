//! What an adapter for another framework is built from.

mod warn;

pub use warn::WarnOnce;
