//! Which kernels a norm launches.

use fusedstep_kernels::abi::{Format, NormBackwardArgs, NormForwardArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Layer,
    Rms,
}

pub struct Kernels {
    pub forward: &'static Kernel<NormForwardArgs>,
    /// Adds the residual first.
    pub add_forward: &'static Kernel<NormForwardArgs>,
    pub backward: &'static Kernel<NormBackwardArgs>,
    /// Sums the bias's gradient too.
    pub biased_backward: &'static Kernel<NormBackwardArgs>,
}

impl Kernels {
    /// For rows that are not `f64`. A layer norm mostly has a bias, so it has one backward kernel.
    pub fn of(kind: Kind, format: Format) -> Self {
        macro_rules! kernels {
            ($module:ident, $backward:ident) => {
                Self {
                    forward: &list::$module::forward,
                    add_forward: &list::$module::add_forward,
                    backward: &list::$module::$backward,
                    biased_backward: &list::$module::biased_backward,
                }
            };
        }
        match (kind, format) {
            (Kind::Layer, Format::F16) => kernels!(layer_norm_f16, biased_backward),
            (Kind::Layer, Format::Bf16) => kernels!(layer_norm_bf16, biased_backward),
            (Kind::Layer, _) => kernels!(layer_norm_f32, biased_backward),
            (Kind::Rms, Format::F16) => kernels!(rms_norm_f16, backward),
            (Kind::Rms, Format::Bf16) => kernels!(rms_norm_bf16, backward),
            (Kind::Rms, _) => kernels!(rms_norm_f32, backward),
        }
    }
}
