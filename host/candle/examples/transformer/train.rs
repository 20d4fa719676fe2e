//! One training run, with any of candle's optimizers or ours.

use std::f64::consts::PI;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Var};
use candle_nn::Optimizer;
use clap::builder::RangedU64ValueParser as Within;
use fusedstep_candle::pool;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::model::{HEAD_WIDTH, Model, Size};
use crate::text::{HELD_OUT_BATCHES, Text};

pub const PEAK_RATE: f64 = 3e-3;

/// The first steps load kernels, so they are not timed.
const UNTIMED_STEPS: usize = 3;

#[derive(Clone, Debug, clap::Args)]
pub struct Recipe {
    /// Optimizer steps.
    #[arg(long, default_value_t = 300, value_parser = Within::<usize>::new().range(10..))]
    pub steps: usize,
    /// Steps between measurements of the held-out loss.
    #[arg(long, default_value_t = 50, value_parser = Within::<usize>::new().range(1..))]
    pub every: usize,
    /// Decides the first weights and the batches.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Transformer blocks.
    #[arg(long, default_value_t = 2)]
    pub layers: usize,
    /// Attention heads, each adding 32 to the model's width.
    #[arg(long, default_value_t = 4, value_parser = Within::<usize>::new().range(1..=256))]
    pub heads: usize,
    /// Characters in a window.
    #[arg(long, default_value_t = 64, value_parser = Within::<usize>::new().range(1..=4096))]
    pub context: usize,
    /// Windows in a batch.
    #[arg(long, default_value_t = 16, value_parser = Within::<usize>::new().range(1..=4096))]
    pub batch: usize,
}

pub struct Run {
    pub parameters: usize,
    /// Steps taken, and the held-out loss after them.
    pub curve: Vec<(usize, f32)>,
    /// The mean time of a whole step: batch, forward, backward and optimizer.
    pub step_time: Duration,
    /// The most that candle had allocated on a GPU during a step.
    pub candle_peak_bytes: Option<usize>,
}

impl Recipe {
    /// Rises for a twentieth of the run, and falls along a cosine to a tenth of the peak.
    fn rate(&self, step: usize) -> f64 {
        let progress = step as f64 / self.steps as f64;
        PEAK_RATE * (20.0 * progress).min(1.0) * (0.55 + 0.45 * (PI * progress).cos())
    }

    /// Trains a new model, with the optimizer that `make_optimizer` makes for its variables.
    pub fn train<O: Optimizer>(
        &self,
        device: &Device,
        dtype: DType,
        make_optimizer: impl FnOnce(Vec<(String, Var)>) -> Result<O>,
    ) -> Result<(Run, O)> {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        let text = Text::new(self.context);
        let size = Size {
            vocabulary: text.vocabulary,
            context: self.context,
            width: self.heads * HEAD_WIDTH,
            layers: self.layers,
        };
        let model = Model::new(&size, dtype, device, &mut rng)?;
        let mut optimizer = make_optimizer(model.vars.clone())?;
        let mut take_steps = |steps: std::ops::Range<usize>| {
            for step in steps {
                optimizer.set_learning_rate(self.rate(step + 1));
                let batch = text.random_batch(self.batch, &mut rng, device)?;
                optimizer.backward_step(&model.loss(&batch)?)?;
            }
            device.synchronize()
        };

        let (mut curve, mut elapsed, mut candle_peak_bytes) = (Vec::new(), Duration::ZERO, None);
        let mut taken = 0;
        for end in (0..self.steps).step_by(self.every).chain([self.steps]) {
            let first_timed = UNTIMED_STEPS.clamp(taken, end);
            take_steps(taken..first_timed)?;
            pool::reset_peak(device)?;
            let start = Instant::now();
            take_steps(first_timed..end)?;
            elapsed += start.elapsed();
            candle_peak_bytes = candle_peak_bytes.max(pool::peak_bytes(device)?);
            taken = end;

            let mut loss = 0.0;
            for batch in text.held_out_batches(self.batch, device) {
                loss += model.loss(&batch?)?.to_scalar::<f32>()? / HELD_OUT_BATCHES as f32;
            }
            ensure!(loss.is_finite(), "the held-out loss is {loss} after {taken} steps");
            curve.push((taken, loss));
        }
        let run = Run {
            parameters: model.vars.iter().map(|(_, var)| var.elem_count()).sum(),
            curve,
            step_time: elapsed.div_f64((self.steps - UNTIMED_STEPS) as f64),
            candle_peak_bytes,
        };
        Ok((run, optimizer))
    }
}
