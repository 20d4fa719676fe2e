//! A loss scaler in a checkpoint, alone or as part of an optimizer's.

use std::path::Path;

use fusedstep_kernels::abi::Scaler;
use serde::{Deserialize, Serialize};

use super::{Contents, Description, Kind, Reader};
use crate::{LossScale, LossScaler, Result, Stream, settings};

const SCALER: Kind = Kind { name: "fusedstep-loss-scaler", newest_version: 1 };

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScalerRecord {
    scale: f64,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: u32,
    hysteresis: u32,
    floor: f64,
    growth_tracker: i32,
    hysteresis_tracker: i32,
    /// An overflow that a shared scaler has collected and not yet acted on.
    found_inf: bool,
}

impl ScalerRecord {
    pub fn of(scaler: &Scaler) -> Self {
        let LossScale {
            initial,
            growth_factor,
            backoff_factor,
            growth_interval,
            hysteresis,
            floor,
        } = LossScale::of(scaler);
        Self {
            scale: initial,
            growth_factor,
            backoff_factor,
            growth_interval,
            hysteresis,
            floor,
            growth_tracker: scaler.state.growth_tracker,
            hysteresis_tracker: scaler.state.hysteresis_tracker,
            found_inf: scaler.overflow != 0,
        }
    }

    pub fn to_scaler(self) -> Result<Scaler> {
        let Self {
            scale, growth_factor, backoff_factor, growth_interval, hysteresis, floor, ..
        } = self;
        let settings = LossScale {
            initial: scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            hysteresis,
            floor,
        };
        let mut scaler = settings.to_scaler()?;
        let tracker = self.growth_tracker;
        scaler.state.growth_tracker =
            settings::require("growth_tracker", tracker, tracker >= 0, "0 or more")?;
        scaler.state.hysteresis_tracker = self.hysteresis_tracker;
        scaler.overflow = self.found_inf.into();
        Ok(scaler)
    }
}

impl LossScaler {
    /// Saves the scale, its trackers and its settings, atomically. Waits for `stream`.
    ///
    /// An optimizer's checkpoint already includes its scaler, shared or not.
    pub fn save(&self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        let record = ScalerRecord::of(&self.read(stream)?);
        let description = Description { kind: SCALER, version: 1, record, notes: None::<()> };
        super::save(path.as_ref(), description, &Contents::new(), std::iter::empty())
    }

    /// Restores what [`save`](Self::save) wrote, or changes nothing. Waits for `stream`.
    pub fn load(&mut self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        let reader = Reader::open(path.as_ref(), SCALER)?;
        reader.check(&Contents::new(), |_| false)?;
        let scaler = reader.record::<ScalerRecord>()?.to_scaler();
        self.restore(stream, scaler.map_err(|error| reader.damaged(error))?)
    }
}
