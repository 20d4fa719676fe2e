//! Layer norm and RMS norm, as modules that hold their parameters.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, LayerNormConfig, VarBuilder};

use super::normalization::Norm;

/// In place of [`candle_nn::LayerNorm`], which cuts the gradient of a contiguous input.
#[derive(Clone, Debug)]
pub struct LayerNorm(Norm);

impl LayerNorm {
    /// With a weight and a bias, which may be `f32` under half-precision rows.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(Norm::new(true, Some(&weight), Some(&bias), eps))
    }

    /// With only a weight.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self(Norm::new(true, Some(&weight), None, eps))
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias.as_ref()
    }
}

/// In place of [`candle_nn::RmsNorm`], which cuts the gradient of a contiguous input.
#[derive(Clone, Debug)]
pub struct RmsNorm(pub(super) Norm);

impl RmsNorm {
    /// With a weight, which may be `f32` under half-precision rows.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(Norm::new(false, Some(&weight), None, eps))
    }
}

/// What the two modules share.
macro_rules! norm_module {
    ($name:ident) => {
        impl $name {
            /// Multiplies by `offset + weight`, a sum that is formed in `f32`. Gemma's offset is 1.
            #[must_use]
            pub fn weight_offset(self, offset: f64) -> Self {
                Self(Norm { offset, ..self.0 })
            }

            /// The weight, without any offset.
            pub fn weight(&self) -> &Tensor {
                self.0.weight.as_ref().expect("every constructor takes a weight")
            }

            /// ε.
            pub fn eps(&self) -> f64 {
                self.0.eps
            }

            /// The norm of `x + residual`, and that sum, from one kernel in each direction.
            pub fn forward_with_residual(
                &self,
                x: &Tensor,
                residual: &Tensor,
            ) -> Result<(Tensor, Tensor)> {
                Ok(self.0.forward_with_residual(x, residual)?)
            }
        }

        impl Module for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                Ok(self.0.forward(x)?)
            }
        }
    };
}

norm_module!(LayerNorm);
norm_module!(RmsNorm);

/// Loads or makes `weight` and `bias`, as [`candle_nn::layer_norm()`] does. `config` may be just ε.
pub fn layer_norm(
    width: usize,
    config: impl Into<LayerNormConfig>,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let theirs = candle_nn::layer_norm(width, config, vb)?;
    Ok(LayerNorm(Norm::new(
        theirs.remove_mean(),
        Some(theirs.weight()),
        theirs.bias(),
        theirs.eps(),
    )))
}

/// Like [`layer_norm()`], with only `weight`.
pub fn layer_norm_no_bias(width: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    layer_norm(width, LayerNormConfig { eps, remove_mean: true, affine: false }, vb)
}

/// Loads or makes `weight`, as [`candle_nn::rms_norm()`] does.
pub fn rms_norm(width: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm::new(candle_nn::rms_norm(width, eps, vb)?.weight().clone(), eps))
}

/// Gemma's RMS norm, which multiplies by `1 + weight`. A new `weight` is zeros.
pub fn gemma_rms_norm(width: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm::new(vb.get_with_hints(width, "weight", Init::Const(0.0))?, eps).weight_offset(1.0))
}
