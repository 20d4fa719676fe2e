//! What may differ between a checkpoint and the optimizer that loads it, and what a load did.

/// The changes that [`Optimizer::load_with`](crate::Optimizer::load_with) accepts. By default it
/// accepts none, like [`load`](crate::Optimizer::load).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct LoadOptions {
    pub(super) settings: Settings,
    pub(super) allows_added: bool,
    pub(super) allows_dropped: bool,
    pub(super) converts: bool,
}

/// Whose settings the run goes on with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Settings {
    /// The file's, with a warning if the optimizer's differ.
    #[default]
    Unchosen,
    Saved,
    Own,
}

impl LoadOptions {
    /// Options that accept no change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Restores the state, but keeps the optimizer's settings: each group's, the clipping limit,
    /// the kind of loss scale, the moving average's decay and the rounding seed. A loss scale or a
    /// moving average may then be added or dropped too.
    ///
    /// A dynamic loss scale goes on from the value that it had reached. The
    /// [multiplier](crate::Optimizer::set_lr_multiplier) is restored unless you have already set one.
    pub fn keep_settings(self) -> Self {
        Self { settings: Settings::Own, ..self }
    }

    /// Takes the file's settings, as `load` does, but without a warning if the optimizer's differ.
    /// This and [`keep_settings`](Self::keep_settings) replace each other.
    pub fn use_saved_settings(self) -> Self {
        Self { settings: Settings::Saved, ..self }
    }

    /// Accepts parameters that the file lacks. They start fresh, with a step count of 0.
    ///
    /// Together with [`allow_dropped`](Self::allow_dropped), it also accepts a parameter whose shape
    /// or algorithm has changed. Its saved state is ignored, and it starts fresh.
    pub fn allow_added(self) -> Self {
        Self { allows_added: true, ..self }
    }

    /// Accepts parameters that only the file has. Their state is ignored.
    pub fn allow_dropped(self) -> Self {
        Self { allows_dropped: true, ..self }
    }

    /// Converts state that was saved in another [`StateFormat`](crate::StateFormat) or for another
    /// type of parameter, and accepts a loss scale that was added or dropped.
    ///
    /// **Restore the parameters first**, cast to their new type. The load reads them, and writes
    /// those that hold all or part of their own master weights.
    pub fn convert(self) -> Self {
        Self { converts: true, ..self }
    }

    pub(super) fn keeps_settings(self) -> bool {
        self.settings == Settings::Own
    }

    /// Whether groups may differ from the file's, so that state goes by parameter name alone.
    pub(super) fn allows_regrouping(self) -> bool {
        self.keeps_settings() || self.allows_added || self.allows_dropped
    }
}

/// What [`Optimizer::load_with`](crate::Optimizer::load_with) did. Parameters are listed by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The parameters whose state came from the file, in the optimizer's order.
    pub restored: Vec<String>,
    /// Those of `restored` whose state changed format, or gained or lost master weights.
    pub converted: Vec<String>,
    /// The parameters that start with no state, in the optimizer's order.
    pub fresh: Vec<String>,
    /// The file's parameters whose state was not used, sorted.
    pub ignored: Vec<String>,
    /// Each setting that differed between the optimizer and the file, with both values, for a log.
    pub differing_settings: Vec<String>,
}
