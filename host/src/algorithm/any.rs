//! Settings whose algorithm is known only at run time, and the public traits over all settings.
//!
//! An `Optimizer` holds every group's settings in this form. Each value brings its own algorithm's
//! code with it, so a program links only the kernels of the algorithms that it names.

use std::any::Any;
use std::fmt::{self, Debug};

use fusedstep_kernels::rules::Prepare;
use fusedstep_kernels::rules::state::StateSpec;
use serde_json::value::RawValue;

use super::definition::{Definition, Facts, Stateless};
use super::passes::Members;
use super::updater::{Updater, UpdaterOf};
use crate::memory::Shape;
use crate::{Error, Result, Stream};

/// An update rule with its settings: [`Adam`](crate::Adam), [`Sgd`](crate::Sgd),
/// [`Lion`](crate::Lion), [`Adagrad`](crate::Adagrad), [`NovoGrad`](crate::NovoGrad) or
/// [`Lamb`](crate::Lamb). It can drive an [`Optimizer`](crate::Optimizer) or a stateless
/// [`Step`](crate::ops::Step).
///
/// The trait is sealed: only this crate can implement it.
#[allow(private_bounds)]
pub trait Algorithm:
    GroupSettings + Stateless + Copy + Debug + PartialEq + Send + Sync + 'static
{
}

impl<A: Stateless> Algorithm for A {}

/// The settings of a group of an [`Optimizer`](crate::Optimizer): one [`Algorithm`]'s, `Muon`'s, or
/// [`AnyAlgorithm`] for groups that differ in algorithm.
///
/// The trait is sealed: only this crate can implement it.
#[allow(private_bounds)]
pub trait GroupSettings: Erase + Clone + Debug + PartialEq + Send + Sync + 'static {}

impl<A: Erase + Clone + Debug + PartialEq + Send + Sync + 'static> GroupSettings for A {}

/// The settings of any algorithm, so that one [`Optimizer`](crate::Optimizer) can give each group
/// its own. All groups still share one norm, clip, skip, loss scale, report and checkpoint.
///
/// ```
/// use fusedstep::{Adam, AnyAlgorithm, Buffer, Device, Lion, Optimizer, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let [matrix, embedding] = [(); 2].map(|()| Buffer::<f32>::zeroed(&stream, 4).unwrap());
/// let optimizer = Optimizer::<AnyAlgorithm>::builder(&stream)
///     .group("matrices", Lion::new(1e-4).into(), [("matrix", &matrix)])
///     .group("embeddings", Adam::adamw(3e-4).into(), [("embedding", &embedding)])
///     .clip_global_norm(1.0)
///     .build()?;
/// assert_eq!(optimizer.settings("matrices")?.get(), Some(Lion::new(1e-4)));
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone)]
pub struct AnyAlgorithm(Box<dyn Erased>);

impl AnyAlgorithm {
    /// The settings, if they are an `A`.
    pub fn get<A: GroupSettings>(&self) -> Option<A> {
        A::from_erased(&*self.0)
    }
}

impl<A: Definition> From<A> for AnyAlgorithm {
    fn from(settings: A) -> Self {
        Self(settings.into_erased())
    }
}

impl PartialEq for AnyAlgorithm {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(&*other.0)
    }
}

impl Debug for AnyAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Converts between the public settings of a group and the form that an `Optimizer` holds.
pub(crate) trait Erase: Sized {
    /// What stands for the algorithm while an optimizer has no groups.
    const WITHOUT_GROUPS: Facts;

    fn into_erased(self) -> Box<dyn Erased>;

    fn from_erased(settings: &dyn Erased) -> Option<Self>;
}

impl<A: Definition> Erase for A {
    const WITHOUT_GROUPS: Facts = A::FACTS;

    fn into_erased(self) -> Box<dyn Erased> {
        Box::new(Typed(self))
    }

    fn from_erased(settings: &dyn Erased) -> Option<Self> {
        settings.as_any().downcast_ref().cloned()
    }
}

impl Erase for AnyAlgorithm {
    const WITHOUT_GROUPS: Facts = Facts::new(Facts::MIXED);

    fn into_erased(self) -> Box<dyn Erased> {
        self.0
    }

    fn from_erased(settings: &dyn Erased) -> Option<Self> {
        Some(Self(settings.boxed()))
    }
}

/// A [`Definition`] as a trait object. Most methods are that trait's.
pub(crate) trait Erased: Debug + Send + Sync {
    fn facts(&self) -> Facts;

    fn learning_rate(&self) -> f64;

    fn set_learning_rate(&mut self, lr: f64);

    fn used_states(&self) -> &'static [StateSpec];

    /// Every state that the algorithm can keep.
    fn all_states(&self) -> &'static [StateSpec];

    /// Checks the settings for an `Optimizer`.
    fn check(&self) -> Result<()>;

    /// [`Definition::check_change`], which also refuses another algorithm.
    fn check_change(&self, new: &dyn Erased, is_fresh: bool) -> Result<()>;

    fn fixed_difference(&self, new: &dyn Erased) -> Option<&'static str>;

    fn work(&self, name: &str, shape: Shape, len: usize) -> usize;

    fn to_json(&self) -> serde_json::Result<Box<RawValue>>;

    /// A checkpoint's settings of the same algorithm, through [`Definition::resuming`].
    fn parse(
        &self,
        json: &RawValue,
        is_shared: &dyn Fn(&str) -> bool,
    ) -> serde_json::Result<Box<dyn Erased>>;

    /// The updater of `members`, whose groups all have this algorithm.
    fn updater(
        &self,
        stream: &Stream,
        members: Members<'_, dyn Erased>,
    ) -> Result<Box<dyn Updater>>;

    /// The public settings.
    fn as_any(&self) -> &dyn Any;

    fn boxed(&self) -> Box<dyn Erased>;

    fn equals(&self, other: &dyn Erased) -> bool;
}

impl Clone for Box<dyn Erased> {
    fn clone(&self) -> Self {
        self.boxed()
    }
}

/// Keeps the methods of [`Erased`] off the public settings, which have their own of the same names.
struct Typed<A>(A);

impl<A: Debug> Debug for Typed<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<A: Definition> Erased for Typed<A> {
    fn facts(&self) -> Facts {
        A::FACTS
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.0.set_lr(lr);
    }

    fn used_states(&self) -> &'static [StateSpec] {
        self.0.used_states()
    }

    fn all_states(&self) -> &'static [StateSpec] {
        A::Rule::STATES
    }

    fn check(&self) -> Result<()> {
        self.0.to_group().and_then(|_| self.0.check_for_optimizer())
    }

    fn check_change(&self, new: &dyn Erased, is_fresh: bool) -> Result<()> {
        let Some(new) = new.as_any().downcast_ref() else {
            let (setting, value) = ("the algorithm".into(), new.facts().name.into());
            return Err(Error::InvalidSetting { setting, value, expected: A::FACTS.name });
        };
        self.0.check_change(new, is_fresh)
    }

    fn fixed_difference(&self, new: &dyn Erased) -> Option<&'static str> {
        self.0.fixed_difference(new.as_any().downcast_ref()?)
    }

    fn work(&self, name: &str, shape: Shape, len: usize) -> usize {
        self.0.work(name, shape, len)
    }

    fn to_json(&self) -> serde_json::Result<Box<RawValue>> {
        serde_json::value::to_raw_value(&self.0)
    }

    fn parse(
        &self,
        json: &RawValue,
        is_shared: &dyn Fn(&str) -> bool,
    ) -> serde_json::Result<Box<dyn Erased>> {
        Ok(self.0.resuming(serde_json::from_str(json.get())?, is_shared).into_erased())
    }

    fn updater(
        &self,
        stream: &Stream,
        members: Members<'_, dyn Erased>,
    ) -> Result<Box<dyn Updater>> {
        let Members {
            groups,
            params,
            tensors,
            compact,
            averages,
            max_scratch_bytes,
            keys,
            counters,
        } = members;
        let groups = groups.iter().map(|group| group.as_any().downcast_ref::<A>());
        let groups = groups.collect::<Option<_>>().expect("members share one algorithm");
        let members = Members {
            groups,
            params,
            tensors,
            compact,
            averages,
            max_scratch_bytes,
            keys,
            counters,
        };
        Ok(Box::new(UpdaterOf::new(stream, &members)?))
    }

    fn as_any(&self) -> &dyn Any {
        &self.0
    }

    fn boxed(&self) -> Box<dyn Erased> {
        self.0.clone().into_erased()
    }

    fn equals(&self, other: &dyn Erased) -> bool {
        other.as_any().downcast_ref() == Some(&self.0)
    }
}
