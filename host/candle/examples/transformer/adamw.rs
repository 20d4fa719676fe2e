//! The same AdamW, from candle and from fusedstep.

use anyhow::Result;
use candle_core::{Device, Var};
use candle_nn::{Optimizer as _, ParamsAdamW};
use fusedstep_candle::{Adam, Optimizer, WeightDecay};

use crate::train::PEAK_RATE;

const BETAS: (f64, f64) = (0.9, 0.99);
const DECAY: f64 = 0.1;

pub fn settings() -> Adam {
    Adam::adamw(PEAK_RATE).betas(BETAS).weight_decay(WeightDecay::Decoupled(DECAY))
}

pub fn from_candle(vars: Vec<(String, Var)>) -> Result<candle_nn::AdamW> {
    let (beta1, beta2) = BETAS;
    let settings =
        ParamsAdamW { lr: PEAK_RATE, beta1, beta2, weight_decay: DECAY, ..ParamsAdamW::default() };
    Ok(candle_nn::AdamW::new(vars.into_iter().map(|(_, var)| var).collect(), settings)?)
}

pub fn from_fusedstep(device: &Device, vars: Vec<(String, Var)>) -> Result<Optimizer<Adam>> {
    Ok(Optimizer::builder(device).group("all", settings(), vars).strict().build()?)
}

/// What fusedstep has allocated for the optimizer, which candle's own count lacks.
pub fn state_bytes(optimizer: &Optimizer<Adam>) -> usize {
    optimizer.stream().device().allocated_bytes()
}
