//! The body of a pre-norm transformer.

use std::iter::zip;
use std::sync::Arc;

use candle_core::{Module, Result, Tensor};

use super::arguments::Arguments;
use super::autograd::{Gradients, attach, is_tracked};
use super::branch::{Backward, Branch, Fused};
use super::kernels::{bridge_to, output_if};
use super::norm_modules::RmsNorm;
use super::normalization::Norm;
use crate::bridge::Bridge;

/// `x ← x + branch(norm(x))`, for each of its norms and branches in turn.
///
/// If every branch has kernels, the whole stack is one operation. Each residual is then added by the
/// branch's last GEMM, and its gradient by the norm's kernel, so neither costs a pass of its own.
/// Frozen blocks at the start of the stack save no activations, if its input is frozen too.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{Activation, VarBuilder, VarMap};
/// use fusedstep_candle::layers::{ResidualStack, feed_forward, rms_norm, self_attention};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::BF16, &Device::Cpu);
/// let norm = |name| rms_norm(64, 1e-5, vb.pp(name));
/// let mut stack = ResidualStack::new();
/// stack.push(norm("input_layernorm")?, self_attention(64, 2, 1, 32, vb.pp("self_attn"))?);
/// stack.push(norm("post_attention_layernorm")?, feed_forward(64, 256, Activation::Silu, vb.pp("mlp"))?);
///
/// let x = Tensor::ones((2, 5, 64), DType::BF16, &Device::Cpu)?;
/// assert_eq!(stack.forward(&x)?.dims(), x.dims());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ResidualStack {
    blocks: Vec<(RmsNorm, Arc<dyn Branch>)>,
}

/// What the backward pass needs of one norm and branch.
struct Saved {
    norm: Norm,
    x: Tensor,
    statistics: Tensor,
    branch: Backward,
    /// Whether a variable lies before this block.
    needs_dx: bool,
}

impl ResidualStack {
    /// An empty stack, which returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a norm and the branch that it feeds, after those that are there.
    pub fn push(&mut self, norm: RmsNorm, branch: impl Branch) {
        self.blocks.push((norm, Arc::new(branch)));
    }

    fn block_by_block(&self, x: Tensor) -> Result<Tensor> {
        self.blocks.iter().try_fold(x, |x, (norm, branch)| branch.forward(&norm.forward(&x)?)? + x)
    }
}

impl Module for ResidualStack {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (arguments, x) = Arguments::new("residual_stack", "x", x)?;
        let (mut norms, mut branches) = (Vec::new(), Vec::new());
        for (norm, branch) in &self.blocks {
            norms.push(norm.0.checked(&x)?.0);
            branches.push(branch.fuse(&arguments, &x)?);
        }
        let branches =
            branches.into_iter().collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        match branches.zip(bridge_to(x.device())?) {
            Some((branches, bridge)) => Ok(as_one_operation(&bridge, x, zip(norms, branches))?),
            None => self.block_by_block(x),
        }
    }
}

fn as_one_operation(
    bridge: &Bridge,
    mut x: Tensor,
    blocks: impl Iterator<Item = (Norm, Box<dyn Fused>)>,
) -> crate::Result<Tensor> {
    // The operation's inputs: the first `x`, and the parameters of each block that is saved.
    let (mut inputs, mut saved) = (vec![Some(x.clone())], Vec::new());
    for (norm, branch) in blocks {
        let needs_dx = is_tracked(&inputs[0]) || !saved.is_empty();
        let parameters = [vec![norm.weight.clone()], branch.parameters()].concat();
        let (normed, statistics) = norm.launch_forward(bridge, x.clone(), None)?;
        let (y, branch) = branch.forward(bridge, normed, Some(x.clone()))?;
        if needs_dx || parameters.iter().any(is_tracked) {
            inputs.extend(parameters);
            saved.push(Saved { norm, x, statistics, branch, needs_dx });
        }
        x = y;
    }

    attach(inputs, x, move |bridge, _, dy| {
        let (mut dy, mut by_block) = (Some(dy), Vec::new());
        for block in saved.iter().rev() {
            let (dx, gradients) = block.backward(bridge, dy.expect("a later block computed it"))?;
            by_block.push(gradients);
            dy = dx;
        }
        Ok([dy].into_iter().chain(by_block.into_iter().rev().flatten()).collect())
    })
}

impl Saved {
    /// Returns `dx`, and the gradients of the norm's weight and of the branch's parameters.
    fn backward(&self, bridge: &Bridge, dy: Tensor) -> crate::Result<(Option<Tensor>, Gradients)> {
        let Self { norm, x, statistics, branch, needs_dx } = self;
        let mut gradients = branch(bridge, dy.clone(), *needs_dx || is_tracked(&norm.weight))?;
        let Some(dnormed) = gradients[0].take() else { return Ok((None, gradients)) };
        let (saved, dx) =
            ([x.clone(), statistics.clone(), dnormed], output_if(*needs_dx, bridge, x)?);
        let mut of_norm = norm.launch_backward(bridge, saved, Some(dy), dx)?;
        gradients[0] = of_norm[1].take();
        Ok((of_norm[0].take(), gradients))
    }
}
