//! The embedding. Going forward it gathers rows. Going backward it sorts the ids, so that each row's
//! gradients are one run of the sorted list, and then sums each run in a fixed order.

pub mod gather;
pub mod sort;
pub mod sum;
