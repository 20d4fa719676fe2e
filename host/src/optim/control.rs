//! What all of an optimizer's groups share: the loss scale, the step's verdict and the settings
//! that belong to no group.

use std::sync::Arc;

use fusedstep_kernels::abi::{Progress, Steering};

use super::mailbox::Mailbox;
use crate::memory::{Array, Mirrored};
use crate::{LossScale, LossScaler, Result, Stream, settings};

/// Whose the scaler is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// The optimizer's, fixed at 1.
    None,
    Own,
    Shared,
}

/// The loss scale that the builder was given.
pub enum Scale {
    None,
    Own(LossScale),
    Shared(LossScaler),
}

/// The settings that belong to no group, as the caller gave them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Knobs {
    pub max_norm: Option<f64>,
    pub lr_multiplier: f64,
    /// The decay of the moving average, if there is one.
    pub average_decay: Option<f64>,
}

impl Knobs {
    /// Checks them, and converts them for the kernels.
    pub fn to_steering(self) -> Result<Steering> {
        let max_norm = self.max_norm.unwrap_or(f64::INFINITY);
        let decay = self.average_decay.unwrap_or(0.0);
        settings::require(
            "moving_average",
            decay,
            (0.0..=1.0).contains(&decay),
            "a decay from 0 to 1",
        )?;
        Ok(Steering {
            lr_multiplier: settings::non_negative("lr_multiplier", self.lr_multiplier)?,
            max_norm: settings::limit("clip_global_norm", max_norm)? as f32,
            average_rate: (1.0 - decay) as f32,
        })
    }

    /// The same settings with one spelling of "no clipping", since JSON has no infinity.
    fn normalised(self) -> Self {
        Self { max_norm: self.max_norm.filter(|limit| limit.is_finite()), ..self }
    }
}

pub struct Control {
    knobs: Knobs,
    /// Whether the caller has set the multiplier, even to 1.
    pub multiplier_is_chosen: bool,
    pub steering: Arc<Mirrored<Steering>>,
    pub progress: Array<Progress>,
    pub scaler: LossScaler,
    pub scaling: Scaling,
    pub mailbox: Mailbox,
}

impl Control {
    pub fn new(stream: &Stream, knobs: Knobs, scale: Scale) -> Result<Self> {
        const WHAT: &str = "the optimizer's tables";
        let steering = knobs.to_steering()?;
        let (scaler, scaling) = match scale {
            Scale::None => {
                (LossScaler::for_optimizer(stream, LossScale::fixed(1.0))?, Scaling::None)
            }
            Scale::Own(settings) => (LossScaler::for_optimizer(stream, settings)?, Scaling::Own),
            Scale::Shared(scaler) => (scaler, Scaling::Shared),
        };
        Ok(Self {
            knobs: knobs.normalised(),
            multiplier_is_chosen: false,
            steering: Arc::new(Mirrored::new(stream, WHAT, vec![steering])?),
            progress: Array::from_slice(stream, WHAT, &[Progress::default()])?,
            mailbox: Mailbox::new(stream.device(), scaler.status(stream)?.scale)?,
            scaler,
            scaling,
        })
    }

    pub fn knobs(&self) -> Knobs {
        self.knobs
    }

    /// Checks and takes new settings. They reach the device with the next upload of `steering`.
    pub fn set_knobs(&mut self, knobs: Knobs) -> Result<()> {
        let steering = knobs.to_steering()?;
        self.steering.change(0, |old| *old = steering);
        self.knobs = knobs.normalised();
        Ok(())
    }
}
