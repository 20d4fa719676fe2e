//! The optimizer object, shared by every algorithm.

mod builder;
mod convert;
mod format;
mod inspect;
mod persist;
mod ranks;
mod report;
mod state;
mod step;

use std::fmt;

use fusedstep_kernels::abi::Progress;
use fusedstep_kernels::rules::Group;

pub use self::builder::OptimizerBuilder;
pub use self::format::StateFormat;
use self::ranks::Ranks;
use self::report::Mailbox;
pub use self::report::Report;
use self::state::{Param, Storage};
pub use self::step::Update;
use crate::distributed::Peers;
use crate::memory::Array;
use crate::{Algorithm, Error, LossScaler, Plan, Result, Stream, View, settings};

/// An optimizer for any [`Algorithm`], with everything that mixed-precision training needs.
///
/// It owns the moments, the `f32` master weights of half-precision parameters, a step count for
/// each parameter and the loss scale. You own the parameters and gradients, and pass them to each
/// [`step`](Self::step). See the [crate's example](crate).
pub struct Optimizer<A: Algorithm> {
    /// First, so that after a panic the collectives are abandoned before freeing waits for them.
    peers: Option<Peers>,
    /// Present if `peers` is.
    ranks: Option<Ranks>,
    /// Knows the parameters' names, and the lengths of those that are updated here.
    plan: Plan,
    params: Vec<Param>,
    groups: Vec<NamedGroup<A>>,
    /// The groups as the kernel reads them, and a staging copy so that updates do not allocate.
    group_table: Array<Group<A::Rule>>,
    group_rows: Vec<Group<A::Rule>>,
    group_of: Array<u32>,
    storage: Storage,
    rounding_seed: u64,
    progress: Array<Progress>,
    max_norm: Option<f64>,
    scaler: LossScaler,
    scaling: Scaling,
    mailbox: Mailbox,
    partly_loaded: bool,
}

struct NamedGroup<A> {
    name: String,
    settings: A,
}

/// Whose the scaler is.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    /// The optimizer's, fixed at 1.
    None,
    Own,
    Shared,
}

impl<A: Algorithm> Optimizer<A> {
    /// Starts building an optimizer on the stream's device.
    pub fn builder(stream: &Stream) -> OptimizerBuilder<'_, A> {
        OptimizerBuilder::new(stream)
    }

    /// One element on the device: what to multiply the loss by before the backward pass. It is 1
    /// without loss scaling.
    pub fn loss_scale(&self) -> View<'_, f32> {
        self.scaler.scale()
    }

    /// Sets every group's learning rate for the steps that follow, captured ones too. Does not wait.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`], also while the groups' rates differ, since one rate would erase
    /// the difference. Use [`set_group_lr`](Self::set_group_lr) for those.
    pub fn set_lr(&mut self, stream: &Stream, lr: f64) -> Result<()> {
        settings::non_negative("lr", lr)?;
        let rate = |group: &NamedGroup<A>| group.settings.learning_rate();
        if let Some([a, b]) = self.groups.array_windows().find(|[a, b]| rate(a) != rate(b)) {
            return Err(Error::InvalidSetting {
                setting: "`lr`".into(),
                value: format!(
                    "{:?} in group `{}` but {:?} in `{}`",
                    rate(a),
                    a.name,
                    rate(b),
                    b.name
                ),
                expected: "a rate for each group with `set_group_lr`",
            });
        }
        self.change_groups(stream, |_, settings| settings.with_lr(lr))
    }

    /// Sets one group's learning rate for the steps that follow, captured ones too. Does not wait.
    pub fn set_group_lr(&mut self, stream: &Stream, group: &str, lr: f64) -> Result<()> {
        self.set_settings(stream, group, self.settings(group)?.with_lr(lr))
    }

    /// A group's current learning rate.
    pub fn group_lr(&self, group: &str) -> Result<f64> {
        Ok(self.settings(group)?.learning_rate())
    }

    /// A group's current settings.
    pub fn settings(&self, group: &str) -> Result<A> {
        Ok(self.groups[self.group_index(group)?].settings)
    }

    /// Replaces a group's settings for the steps that follow, captured ones too. Does not wait.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`], also for a change that would add or drop a state tensor, such as
    /// turning AMSGrad on.
    pub fn set_settings(&mut self, stream: &Stream, group: &str, settings: A) -> Result<()> {
        let index = self.group_index(group)?;
        self.check_change(index, &settings)?;
        self.change_groups(stream, |group, old| if group == index { settings } else { old })
    }

    fn group_index(&self, name: &str) -> Result<usize> {
        settings::position("group", self.groups.iter().map(|group| &group.name), name)
    }

    /// Checks that a group can take these settings with the state that it has.
    fn check_change(&self, index: usize, settings: &A) -> Result<()> {
        let NamedGroup { name, settings: old } = &self.groups[index];
        to_row(name, settings)?;
        if settings.used_states() == old.used_states() {
            return Ok(());
        }
        Err(Error::InvalidSetting {
            setting: format!("the state needed by group `{name}`"),
            value: format!("{:?}", settings.used_states()),
            expected: "what the group was built with, or build a new optimizer",
        })
    }

    /// Queues an upload of each group's new settings, which have been checked.
    fn change_groups(&mut self, stream: &Stream, new: impl Fn(usize, A) -> A) -> Result<()> {
        for (index, (group, row)) in self.groups.iter().zip(&mut self.group_rows).enumerate() {
            *row = to_row(&group.name, &new(index, group.settings))?;
        }
        // SAFETY: the queue is this device's and not capturing, and the rows are ordinary memory.
        self.plan.in_sequence(stream, "changing settings", |queue| unsafe {
            self.group_table.write(queue, 0, &self.group_rows)
        })?;
        for (index, group) in self.groups.iter_mut().enumerate() {
            group.settings = new(index, group.settings);
        }
        Ok(())
    }
}

/// Checks a group's settings, naming the group in an error.
fn to_row<A: Algorithm>(group: &str, settings: &A) -> Result<Group<A::Rule>> {
    let row = settings.to_group().and_then(|row| settings.check_for_optimizer().map(|()| row));
    row.map_err(|error| match error {
        Error::InvalidSetting { setting, value, expected } => Error::InvalidSetting {
            setting: format!("{setting} of group `{group}`"),
            value,
            expected,
        },
        other => other,
    })
}

impl<A: Algorithm> fmt::Debug for Optimizer<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups: Vec<_> =
            self.groups.iter().map(|group| (&group.name, group.settings)).collect();
        f.debug_struct("Optimizer")
            .field("params", &self.params.len())
            .field("groups", &groups)
            .field("max_norm", &self.max_norm)
            .finish_non_exhaustive()
    }
}
