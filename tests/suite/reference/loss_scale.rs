//! Dynamic loss scaling with hysteresis.

use fusedstep::LossScale;

pub struct Scaler {
    settings: LossScale,
    pub scale: f64,
    pub clean_steps: u32,
    pub overflows_left: i32,
}

impl Scaler {
    pub fn new(settings: LossScale) -> Self {
        let overflows_left = settings.hysteresis as i32;
        Self { settings, scale: stored(settings.initial), clean_steps: 0, overflows_left }
    }

    pub fn update(&mut self, overflow: bool) {
        let settings = self.settings;
        if overflow {
            self.clean_steps = 0;
            self.overflows_left -= 1;
            if self.overflows_left <= 0 {
                self.scale = stored((self.scale * settings.backoff_factor).max(settings.floor));
            }
            return;
        }
        self.overflows_left = settings.hysteresis as i32;
        self.clean_steps += 1;
        if self.clean_steps >= settings.growth_interval {
            self.clean_steps = 0;
            let grown = stored(self.scale * settings.growth_factor);
            if grown.is_finite() {
                self.scale = grown;
            }
        }
    }
}

/// The scale is an `f32` by definition.
fn stored(scale: f64) -> f64 {
    f64::from(scale as f32)
}
