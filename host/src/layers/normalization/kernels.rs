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
}

impl Kernels {
    /// For a `format` that is not `f64`. The kernels for `whole` rows need them aligned and in one
    /// round, and give the same bits as the others. That of RMS norm does not sum the bias's gradient.
    pub fn of(kind: Kind, format: Format, whole: bool) -> Self {
        macro_rules! kernels {
            ($whole:ident, $any:ident) => {
                if whole { kernels!($whole) } else { kernels!($any) }
            };
            ($module:ident) => {
                Self {
                    forward: &list::$module::forward,
                    add_forward: &list::$module::add_forward,
                    backward: &list::$module::backward,
                }
            };
        }
        match (kind, format) {
            (Kind::Layer, Format::F16) => kernels!(layer_norm_f16, layer_norm_any_f16),
            (Kind::Layer, Format::Bf16) => kernels!(layer_norm_bf16, layer_norm_any_bf16),
            (Kind::Layer, _) => kernels!(layer_norm_f32, layer_norm_any_f32),
            (Kind::Rms, Format::F16) => kernels!(rms_norm_f16, rms_norm_any_f16),
            (Kind::Rms, Format::Bf16) => kernels!(rms_norm_bf16, rms_norm_any_bf16),
            (Kind::Rms, _) => kernels!(rms_norm_f32, rms_norm_any_f32),
        }
    }
}
