//! Dynamic loss scaling (arXiv:1710.03740), with Apex's hysteresis.

/// How a loss scale moves. A fixed scale has both factors 1.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ScalePolicy {
    /// Multiplies the scale after `growth_interval` clean steps in a row.
    pub growth_factor: f64,
    /// Multiplies it on the `hysteresis`-th overflow in a row, and on each one after.
    pub backoff_factor: f64,
    /// At least 1.
    pub growth_interval: i32,
    /// At least 1.
    pub hysteresis: i32,
    /// Backing off stops here.
    pub floor: f32,
}

/// What changes from step to step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ScaleState {
    /// What the loss is multiplied by.
    pub scale: f32,
    /// Clean steps since the last overflow or growth.
    pub growth_tracker: i32,
    /// Overflows left before backing off. It goes negative in a long run of them.
    pub hysteresis_tracker: i32,
}

impl ScalePolicy {
    /// The state after one step. The scale never grows to infinity or falls through the floor.
    #[inline(always)]
    pub fn advance(&self, old: ScaleState, overflow: bool) -> ScaleState {
        let times = |factor: f64| (f64::from(old.scale) * factor) as f32;
        if overflow {
            let hysteresis_tracker = old.hysteresis_tracker.saturating_sub(1);
            let lowered = times(self.backoff_factor).max(self.floor).min(old.scale);
            let scale = if hysteresis_tracker > 0 { old.scale } else { lowered };
            return ScaleState { scale, growth_tracker: 0, hysteresis_tracker };
        }
        let clean_steps = old.growth_tracker.saturating_add(1);
        let due = clean_steps >= self.growth_interval;
        let raised = times(self.growth_factor);
        ScaleState {
            scale: if due && raised.is_finite() { raised } else { old.scale },
            growth_tracker: if due { 0 } else { clean_steps },
            hysteresis_tracker: self.hysteresis,
        }
    }

    /// Whether an overflow at this scale is one that backing off cannot cure: the scale is at its
    /// floor, or is fixed.
    #[inline(always)]
    pub fn is_at_floor(&self, state: ScaleState) -> bool {
        state.scale <= self.floor || self.backoff_factor >= 1.0
    }
}

/// `1 / scale`, formed in `f64` as PyTorch does.
#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    (1.0 / f64::from(scale)) as f32
}
