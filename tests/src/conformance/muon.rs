//! Several steps of `torch.optim.Muon` on one matrix.

use anyhow::{Result, bail};
use fusedstep::{DType, Muon, Optimizer, State, Stream, TensorRef, Update};

use super::tensors::whole;
use super::{Case, Tensors};

/// Arguments that are left out take PyTorch's defaults.
pub fn muon(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let defaults = Muon::new(case.arg("lr")?);
    let coefficients = case.optional("ns_coefficients")?.unwrap_or(defaults.ns_coefficients[0]);
    let settings = Muon::new(defaults.lr)
        .weight_decay(case.optional("weight_decay")?.unwrap_or(defaults.weight_decay))
        .momentum(case.optional("momentum")?.unwrap_or(defaults.momentum))
        .nesterov(case.optional("nesterov")?.unwrap_or(defaults.nesterov))
        .epsilon(case.optional("eps")?.unwrap_or(defaults.epsilon))
        .adjust_lr(case.optional("adjust_lr_fn")?.unwrap_or(defaults.adjust_lr))
        .ns_steps(case.optional("ns_steps")?.unwrap_or(defaults.ns_steps))
        .ns_coefficients([coefficients]);
    let &[steps, rows, columns] = tensors.shape("grads")? else {
        bail!("`grads` is not a stack of matrices")
    };
    let shape = tensors.shape("p")?.to_vec();

    let [p, grads] = tensors.get(["p", "grads"])?;
    let named = [("p", TensorRef::from(whole(p)?).with_shape(&shape))];
    let mut optimizer = Optimizer::builder(stream).group("all", settings, named).build()?;
    for grad in grads.split(&vec![rows * columns; steps])? {
        optimizer.step(stream, [Update::new(whole(p)?, grad)])?;
    }
    let momentum = optimizer.read_state(stream, "p", State::Momentum)?;
    let momentum: Vec<_> = momentum.into_iter().map(f64::from).collect();
    tensors.insert(stream, "buf", DType::F32, &momentum)
}
