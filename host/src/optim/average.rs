//! Evaluating with the moving average of the weights. The update's own kernels keep the average.

use fusedstep_kernels::rules::state::StateSpec;

use super::control::Knobs;
use super::copy::copy;
use super::object::Optimizer;
use crate::memory::Arena;
use crate::{Error, GroupSettings, Result, Stream, TensorMut, TensorRef};

impl<A: GroupSettings> Optimizer<A> {
    /// The decay of the [moving average](crate::OptimizerBuilder::moving_average), if there is one.
    pub fn average_decay(&self) -> Option<f64> {
        self.control.knobs().average_decay
    }

    /// Changes the decay of the moving average for the steps that follow, captured ones too. A
    /// decay that starts low lets the average forget the initial weights. Does not wait.
    pub fn set_average_decay(&mut self, stream: &Stream, decay: f64) -> Result<()> {
        self.require_average("set_average_decay")?;
        self.set_knobs(stream, Knobs { average_decay: Some(decay), ..self.control.knobs() })
    }

    /// Overwrites every parameter with its moving average, rounded to the parameter's type, for
    /// evaluating or exporting the model. Waits for `stream`. With several ranks, all must call it.
    ///
    /// The optimizer keeps a copy of the parameters until
    /// [`swap_out_average`](Self::swap_out_average). Until then, stepping, replaying a step,
    /// saving and loading fail with [`Error::AverageSwappedIn`].
    ///
    /// ```
    /// use fusedstep::{Buffer, Device, Optimizer, Sgd, Stream, Update};
    ///
    /// let stream = Stream::new(&Device::emulator())?;
    /// let mut weight = Buffer::from_slice(&stream, &[1.0_f32])?;
    /// let grad = Buffer::from_slice(&stream, &[1.0_f32])?;
    /// let builder = Optimizer::builder(&stream).group("all", Sgd::new(1.0), [("w", &weight)]);
    /// let mut sgd = builder.moving_average(0.75).build()?;
    /// sgd.step(&stream, [Update::new(&mut weight, &grad)])?;
    ///
    /// sgd.swap_in_average(&stream, [&mut weight])?;
    /// assert_eq!(weight.to_vec(&stream)?, [0.75]);
    /// sgd.swap_out_average(&stream, [&mut weight])?;
    /// assert_eq!(weight.to_vec(&stream)?, [0.0]);
    /// # Ok::<(), fusedstep::Error>(())
    /// ```
    pub fn swap_in_average<'t>(
        &mut self,
        stream: &Stream,
        params: impl IntoIterator<Item = impl Into<TensorMut<'t>>>,
    ) -> Result<()> {
        self.require_average("swap_in_average")?;
        self.model.plan.in_sequence(stream, "swapping weights", |queue| queue.synchronize())?;
        let params = self.model.gather(params, |param| param.into().0);
        let stashed = self.stash(stream, &params).map(|stash| (stash, vec![]));
        self.stashed_params = Some(self.agree(stream, "swap_in_average", stashed)?);
        self.graphs.set_average_swapped_in(true);

        let averages = self.model.paired_with(StateSpec::MOVING_AVERAGE, 0..params.len(), &params);
        copy(stream, averages.map(|(_, (param, average))| (average, param)))?;
        self.share_params(stream, &params)
    }

    /// Undoes [`swap_in_average`](Self::swap_in_average): every parameter gets back the value that
    /// it had, bit for bit. Does nothing if the average is not swapped in. Waits for `stream`.
    pub fn swap_out_average<'t>(
        &mut self,
        stream: &Stream,
        params: impl IntoIterator<Item = impl Into<TensorMut<'t>>>,
    ) -> Result<()> {
        self.require_average("swap_out_average")?;
        let params = self.model.gather(params, |param| param.into().0);
        self.model.check_params(stream, &params)?;
        if let Some(stash) = &self.stashed_params {
            copy(stream, (0..).zip(params).map(|(index, param)| (stash.tensor(index), param)))?;
        }
        self.stashed_params = None;
        self.graphs.set_average_swapped_in(false);
        Ok(())
    }

    /// Checks the parameters, and returns a copy of them.
    fn stash(&mut self, stream: &Stream, params: &[TensorRef<'_>]) -> Result<Arena> {
        self.require_ready()?;
        self.model.check_params(stream, params)?;
        self.resumption.follow(stream, |index| params.get(index).copied())?;
        let sizes = params.iter().map(|param| (param.dtype(), param.len()));
        let stash = Arena::zeroed_as(stream, "a copy of the parameters", sizes)?;
        copy(stream, (0..).zip(params).map(|(index, &param)| (param, stash.tensor(index))))?;
        Ok(stash)
    }

    fn require_average(&self, call: &'static str) -> Result<()> {
        if self.model.options.averages {
            return Ok(());
        }
        Err(Error::NotBuiltWith { call, option: "moving_average" })
    }
}
