//! A progress bar on a terminal, and a line for each epoch wherever the output goes.

use anyhow::Result;
use fusedstep::Report;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Progress {
    bar: ProgressBar,
    /// Each step's loss in the current epoch.
    losses: Vec<f32>,
}

pub fn heading() {
    println!("epoch     loss  grad norm  loss scale  skipped");
}

impl Progress {
    pub fn new(steps_done: usize, steps: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30.cyan/blue} {pos}/{len} steps  {msg}")?;
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(steps_done as u64);
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), losses: Vec::new() })
    }

    pub fn step(&mut self, loss: f32, report: Option<Report>) {
        self.losses.push(loss);
        if let Some(Report { loss_scale, skipped_steps, .. }) = report {
            let message = format!("loss {loss:.4}, scale {loss_scale}, {skipped_steps} skipped");
            self.bar.set_message(message);
        }
        self.bar.inc(1);
    }

    pub fn epoch(&mut self, epoch: usize, report: Report) {
        let Report { grad_norm, loss_scale, skipped_steps, .. } = report;
        let steps = self.losses.len() as f32;
        let loss = self.losses.drain(..).sum::<f32>() / steps;
        self.bar.suspend(|| {
            println!("{epoch:>5}{loss:>9.4}{grad_norm:>11.3}{loss_scale:>12}{skipped_steps:>9}");
        });
    }
}
