//! Moving a loss scale that the caller owns.

use fusedstep_kernels::abi::{Flag, UpdateScaleArgs};
use fusedstep_kernels::list;

use crate::check::Checker;
use crate::{Error, LossScale, Result, Stream, View, ViewMut};

/// Updates a loss scale in place, as a [`LossScaler`](crate::LossScaler) does its own.
///
/// This is PyTorch's `update_scale` and Apex's `update_scale_hysteresis`. Every view has one element.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct UpdateScale<'a> {
    policy: LossScale,
    scale: ViewMut<'a, f32>,
    growth_tracker: ViewMut<'a, i32>,
    hysteresis_tracker: Option<ViewMut<'a, i32>>,
}

impl<'a> UpdateScale<'a> {
    /// Moves `scale` by `policy`, whose `initial` plays no part. Start `growth_tracker` at 0.
    pub fn new(
        policy: LossScale,
        scale: impl Into<ViewMut<'a, f32>>,
        growth_tracker: impl Into<ViewMut<'a, i32>>,
    ) -> Self {
        Self {
            policy,
            scale: scale.into(),
            growth_tracker: growth_tracker.into(),
            hysteresis_tracker: None,
        }
    }

    /// The overflows left before backing off, which a `hysteresis` above 1 needs. Start it there.
    pub fn hysteresis_tracker(self, tracker: impl Into<ViewMut<'a, i32>>) -> Self {
        Self { hysteresis_tracker: Some(tracker.into()), ..self }
    }

    /// Queues the operation. Any non-zero `found_inf` is one overflow; it is not cleared.
    pub fn run<'f>(self, stream: &Stream, found_inf: impl Into<View<'f, i32>>) -> Result<()> {
        let policy = self.policy.to_policy()?;
        if policy.hysteresis > 1 && self.hysteresis_tracker.is_none() {
            return Err(Error::MissingTensor { tensor: "`hysteresis_tracker`".into() });
        }
        let args = Checker::run(stream, |check| {
            Ok(UpdateScaleArgs {
                policy,
                scale: check.output("scale", self.scale, 1)?,
                growth_tracker: check.output("growth_tracker", self.growth_tracker, 1)?,
                hysteresis_tracker: self
                    .hysteresis_tracker
                    .map(|tracker| check.output("hysteresis_tracker", tracker, 1))
                    .transpose()?,
                overflow: Flag(Some(check.input("found_inf", found_inf.into(), 1)?)),
            })
        })?;
        // SAFETY: each address was checked as one element of its type, and none overlap.
        unsafe { stream.launch(&list::control::update_scale, 1, args) }
    }
}
