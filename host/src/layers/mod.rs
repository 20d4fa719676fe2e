//! The layers of a transformer, each with its backward pass.
