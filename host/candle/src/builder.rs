//! Building an optimizer from named variables.

use std::collections::BTreeMap;
use std::sync::PoisonError;

use candle_core::{Device, Var};
use candle_nn::VarMap;
use fusedstep::GroupSettings;

use crate::bridge::Bridge;
use crate::optimizer::Variables;
use crate::{Optimizer, Result};

/// A `VarMap`'s variables with their names, sorted by name.
pub fn named_vars(vars: &VarMap) -> impl Iterator<Item = (String, Var)> + use<> {
    let vars = vars.data().lock().unwrap_or_else(PoisonError::into_inner);
    BTreeMap::from_iter(vars.clone()).into_iter()
}

/// Gathers an [`Optimizer`]'s variables.
#[derive(Debug)]
#[must_use = "a builder does nothing until it is built"]
pub struct OptimizerBuilder<A: GroupSettings> {
    device: Device,
    groups: Vec<Group<A>>,
    vars: Variables,
}

#[derive(Debug)]
struct Group<A> {
    name: String,
    settings: A,
    len: usize,
}

impl<A: GroupSettings> OptimizerBuilder<A> {
    pub(crate) fn new(device: &Device) -> Self {
        Self { device: device.clone(), groups: Vec::new(), vars: Variables::default() }
    }

    /// Adds a group of named variables with its own settings.
    ///
    /// Variables may mix `f32`, `f16` and `bf16`. They are sorted by name, so the order of a hash
    /// map changes no result. List tied weights once.
    pub fn group(
        mut self,
        name: impl Into<String>,
        settings: A,
        vars: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Self {
        let vars = Variables::sorted(vars);
        self.groups.push(Group { name: name.into(), settings, len: vars.count() });
        self.vars.append(vars);
        self
    }

    /// Checks everything, allocates the state and compiles the kernels. Waits for the device.
    pub fn build(self) -> Result<Optimizer<A>> {
        self.build_with(|options| options)
    }

    /// Like [`build`](Self::build), with any option of [fusedstep's
    /// builder](fusedstep::OptimizerBuilder), such as loss scaling, a moving average or each
    /// group's state format. See the [crate's example](crate).
    pub fn build_with(
        self,
        options: impl FnOnce(fusedstep::OptimizerBuilder<'_, A>) -> fusedstep::OptimizerBuilder<'_, A>,
    ) -> Result<Optimizer<A>> {
        let Self { device, groups, vars } = self;
        let bridge = Bridge::new(&device)?;
        // Before the locks are taken, in case `options` reads a variable.
        let builder = options(fusedstep::Optimizer::builder(bridge.stream()));
        let inner = bridge.lend(&vars.loans(), &[], |params, _| {
            let mut params = vars.named(params);
            let builder = groups.into_iter().fold(builder, |builder, group| {
                builder.group(group.name, group.settings, params.by_ref().take(group.len))
            });
            builder.build()
        })?;
        Optimizer::assemble(inner, bridge, vars)
    }
}
