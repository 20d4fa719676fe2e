//! Layer norm and RMS norm, on the row engine. `CENTRED` chooses layer norm, `S` is the storage type,
//! and `N` is the number of its elements in 16 bytes.

mod backward;
mod columns;
mod forward;

pub use backward::backward;
pub use forward::forward;
