//! The optimizer as a `candle_nn::Optimizer`.

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use fusedstep::GroupSettings;

use super::Optimizer;

impl<A: GroupSettings> candle_nn::Optimizer for Optimizer<A> {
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

    /// The rate of the first group whose own rate is not 0, times the
    /// [multiplier](Optimizer::set_lr_multiplier). It is 0 if there is no such group.
    fn learning_rate(&self) -> f64 {
        self.leading_rate() * self.inner.lr_multiplier()
    }

    /// Makes `learning_rate` return `lr`. Groups with different rates keep their
    /// proportions, even through a rate of 0, because this then sets the
    /// [multiplier](Optimizer::set_lr_multiplier). A group that is added later joins in
    /// proportion to the rates that the others had before the schedule began.
    ///
    /// If the rate is refused, the next step returns the error and changes nothing.
    fn set_learning_rate(&mut self, lr: f64) {
        let leading = self.leading_rate();
        let all_equal = self.rates().all(|rate| rate == leading);
        let outcome = match all_equal {
            true => self.overwrite_rate(leading, lr),
            false => self.set_lr_multiplier(lr / leading),
        };
        self.refused_rate = outcome.err();
    }
}

/// The rate that all groups had before `set_learning_rate` replaced it, and the last that it set.
#[derive(Clone, Copy)]
pub struct OverwrittenRate {
    before: f64,
    now: f64,
}

impl<A: GroupSettings> Optimizer<A> {
    /// Sets the groups' own rates, which are all `old`, so that `group_lr` shows the schedule.
    fn overwrite_rate(&mut self, old: f64, lr: f64) -> crate::Result<()> {
        self.set_lr(lr)?;
        let earlier = self.overwritten_rate.filter(|rate| rate.now == old && rate.before != 0.0);
        let before = earlier.map_or(old, |rate| rate.before);
        self.overwritten_rate = Some(OverwrittenRate { before, now: lr });
        self.set_lr_multiplier(1.0)
    }

    /// Gives all groups but the last, which is new, their rate from before the schedule. Otherwise
    /// the proportions would depend on where the schedule stood when that group came.
    pub(super) fn move_schedule_to_multiplier(&mut self) -> crate::Result<()> {
        let Some(OverwrittenRate { before, now }) = self.overwritten_rate.take() else {
            return Ok(());
        };
        let mut old_groups: Vec<_> = self.inner.group_names().map(String::from).collect();
        old_groups.pop();
        if before == 0.0 || self.rates().take(old_groups.len()).any(|rate| rate != now) {
            return Ok(());
        }
        self.set_lr_multiplier(self.inner.lr_multiplier() * now / before)?;
        old_groups.iter().try_for_each(|group| self.set_group_lr(group, before))
    }

    /// Each group's own learning rate.
    fn rates(&self) -> impl Iterator<Item = f64> {
        self.inner.group_names().filter_map(|group| self.inner.group_lr(group).ok())
    }

    fn leading_rate(&self) -> f64 {
        self.rates().find(|&rate| rate != 0.0).unwrap_or(0.0)
    }
}
