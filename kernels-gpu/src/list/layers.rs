//! The kernels of the transformer layers.

use crate::kernel::kernels;

kernels! {}
