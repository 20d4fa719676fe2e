//! The three kernels that each family has for one type and width.

use fusedstep_kernels::kernel::Kernel;

pub struct Kernels<Forward: 'static, Backward: 'static> {
    pub forward: &'static Kernel<Forward>,
    pub query_grad: &'static Kernel<Backward>,
    pub key_grad: &'static Kernel<Backward>,
}

/// Those of one PTX module.
macro_rules! kernels {
    ($module:ident) => {{
        use fusedstep_kernels::list::$module::{forward, key_grad, query_grad};
        Kernels { forward: &forward, query_grad: &query_grad, key_grad: &key_grad }
    }};
}
pub(super) use kernels;
