//! The optimizer as a `candle_nn::Optimizer`.

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use fusedstep::Algorithm;

use super::Optimizer;

impl<A: Algorithm> candle_nn::Optimizer for Optimizer<A> {
    type Config = A;

    /// One group, `all`, in which errors call each variable by its position. Like candle's
    /// optimizers, it leaves out variables that are not floating-point.
    fn new(vars: Vec<Var>, settings: A) -> Result<Self> {
        let digits = vars.len().to_string().len();
        let vars = vars.into_iter().enumerate().filter(|(_, var)| var.dtype().is_float());
        let vars: Vec<_> = vars.map(|(index, var)| (format!("{index:0digits$}"), var)).collect();
        let device = vars.first().map_or(&Device::Cpu, |(_, var)| var.device());
        Ok(Self { named: false, ..Self::builder(device).group("all", settings, vars).build()? })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        Ok(Optimizer::step(self, grads)?)
    }

    /// Applies the loss scale, too.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        Ok(Optimizer::backward_step(self, loss)?)
    }

    /// The first group's rate, or 0 if there are no groups.
    fn learning_rate(&self) -> f64 {
        self.first_group.as_ref().and_then(|group| self.inner.group_lr(group).ok()).unwrap_or(0.0)
    }

    /// [`set_lr`](Optimizer::set_lr). If that refuses the rate, the next step returns its error
    /// and changes nothing.
    fn set_learning_rate(&mut self, lr: f64) {
        self.refused_rate = self.set_lr(lr).err();
    }
}
