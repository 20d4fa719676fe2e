//! One layer's matrices, once a pass has checked its tensors.

use fusedstep_kernels::abi::{Activate, ActivationGrad, Identity, Matrix, Output};
use fusedstep_kernels::rules::activation::Activation;

/// Those that a pass does not use are absent.
#[derive(Clone, Copy)]
pub struct LayerMatrices {
    pub x: Matrix,
    pub weight: Matrix,
    /// The layer's output, with its bias and activation.
    pub forward: Output<Activate>,
    /// `dW` and `db`.
    pub grads: Output<Identity>,
}

impl LayerMatrices {
    /// With no parameters or gradients yet.
    pub fn new(activation: Activation, x: Matrix, y: Matrix, slopes: Option<Matrix>) -> Self {
        let absent = Matrix::ABSENT;
        let activate = Activate { bias: absent, slopes: slopes.unwrap_or(absent), activation };
        let grads = Output::new(absent, Identity);
        Self { x, weight: absent, forward: Output::new(y, activate), grads }
    }

    /// What turns the gradient of this layer's output into its `dz`.
    pub fn derivative(&self) -> ActivationGrad {
        self.forward.epilogue.grad(self.forward.c)
    }
}
