//! Dividing a `VarStore` into groups.

use std::collections::BTreeMap;

use fusedstep::interop::split_for_muon;
use fusedstep::{Adam, AnyAlgorithm, GroupSettings, Muon};
use tch::{Device, nn};

use crate::bridge::Bridge;
use crate::optimizer::{Member, named_views};
use crate::store::Store;
use crate::{Error, Optimizer, Result, Variable};

/// Divides a `VarStore`'s variables into an [`Optimizer`]'s groups.
#[derive(Debug)]
#[must_use = "a builder does nothing until it is built"]
pub struct OptimizerBuilder<A: GroupSettings> {
    device: Device,
    store: Store,
    groups: Vec<(String, A, Vec<Variable>)>,
    /// The first error from a method that cannot return one. `build` does.
    refused: Option<Error>,
}

impl<A: GroupSettings> OptimizerBuilder<A> {
    pub(crate) fn new(vars: &nn::VarStore) -> Self {
        Self { device: vars.device(), store: Store::new(vars), groups: Vec::new(), refused: None }
    }

    /// Adds a group with its own settings, of the variables that `select` accepts and no earlier
    /// group has. They may mix `Float`, `Half` and `BFloat16`.
    ///
    /// Every variable that requires a gradient must end up in a group. A frozen one need not, and
    /// then has no state.
    pub fn group(
        mut self,
        name: impl Into<String>,
        settings: A,
        select: impl FnMut(&Variable) -> bool,
    ) -> Self {
        let name = name.into();
        match self.store.select_for(&name, select) {
            Ok(vars) => self.with_group(name, settings, vars),
            Err(error) => self.refuse(error),
        }
    }

    /// Adds a group for each of tch's group numbers, named after it, without the frozen variables.
    pub(crate) fn numbered_groups(mut self, settings: A) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for var in self.store.select(|var| var.tensor.requires_grad()) {
            groups.entry(var.group).or_default().push(var);
        }
        groups.into_iter().fold(self, |builder, (number, vars)| {
            builder.with_group(number.to_string(), settings.clone(), vars)
        })
    }

    /// Checks everything, allocates the state and compiles the kernels. Waits for the device.
    pub fn build(self) -> Result<Optimizer<A>> {
        self.build_with(|options| options)
    }

    /// Like [`build`](Self::build), with any option of [fusedstep's
    /// builder](fusedstep::OptimizerBuilder), such as loss scaling, clipping, a moving average or
    /// a state format. See the [crate's example](crate).
    pub fn build_with(
        self,
        options: impl FnOnce(fusedstep::OptimizerBuilder<'_, A>) -> fusedstep::OptimizerBuilder<'_, A>,
    ) -> Result<Optimizer<A>> {
        let Self { device, mut store, groups, refused } = self;
        refused.map_or(Ok(()), Err)?;
        store.require_grouped()?;
        let bridge = Bridge::new(device)?;
        let mut builder = options(fusedstep::Optimizer::builder(bridge.stream()));
        let lent = groups.iter().map(|(_, _, vars)| Member::enrol(&bridge, vars));
        let (members, loans): (Vec<_>, Vec<_>) = lent.collect::<Result<_>>()?;
        for (((name, settings, _), members), loans) in groups.into_iter().zip(&members).zip(&loans)
        {
            builder = builder.group(name, settings, named_views(members, loans)?);
        }
        let inner = builder.build()?;
        drop(loans);
        Optimizer::assemble(inner, bridge, store, members.into_iter().flatten().collect())
    }

    fn with_group(mut self, name: String, settings: A, vars: Vec<Variable>) -> Self {
        self.store.mark_grouped(&vars);
        self.groups.push((name, settings, vars));
        self
    }

    fn refuse(self, error: Error) -> Self {
        Self { refused: self.refused.or(Some(error)), ..self }
    }
}

impl OptimizerBuilder<AnyAlgorithm> {
    /// Adds the remaining variables as two groups: `muon` for the hidden matrices, and `adamw` for
    /// the vectors and for everything in `outer_layers`, which are the embeddings and the output
    /// layer. Frozen variables are left out. See [`fusedstep::OptimizerBuilder::muon_with_adamw`].
    pub fn muon_with_adamw(mut self, muon: Muon, adamw: Adam, outer_layers: &[&str]) -> Self {
        let vars = self.store.select(|_| true).into_iter().map(|var| (var.name.clone(), var));
        let shape = |var: &Variable| Some(var.tensor.size().iter().map(|&n| n as usize).collect());
        match split_for_muon(vars, shape, outer_layers) {
            Ok(split) => {
                // Frozen variables go only now, since `outer_layers` may name them.
                let [hidden, others] = [split.muon, split.adamw].map(|vars| {
                    vars.into_iter().map(|(_, var)| var).filter(|var| var.tensor.requires_grad())
                });
                self.with_group("muon".into(), muon.into(), hidden.collect()).with_group(
                    "adamw".into(),
                    adamw.into(),
                    others.collect(),
                )
            }
            Err(error) => self.refuse(error.into()),
        }
    }
}
