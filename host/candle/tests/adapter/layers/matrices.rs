//! The linear layer and the MLP.
