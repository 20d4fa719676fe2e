//! Building an optimizer from named variables.

use std::collections::BTreeMap;
use std::sync::PoisonError;

use candle_core::{Device, Var};
use candle_nn::VarMap;
use fusedstep::interop::split_for_muon;
use fusedstep::{Adam, AnyAlgorithm, GroupSettings, Muon};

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
    is_strict: bool,
    frozen: Vec<String>,
    may_be_unused: Vec<String>,
    /// An error from a method that cannot return one. `build` does.
    refused: Option<fusedstep::Error>,
}

#[derive(Debug)]
struct Group<A> {
    name: String,
    settings: A,
    len: usize,
}

impl<A: GroupSettings> OptimizerBuilder<A> {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            groups: Vec::new(),
            vars: Variables::default(),
            is_strict: false,
            frozen: Vec::new(),
            may_be_unused: Vec::new(),
            refused: None,
        }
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

    /// Makes a step fail with [`Error::MissingGradients`](crate::Error::MissingGradients), and change
    /// nothing, if a variable has no gradient. Otherwise that gives one warning, and the variable is
    /// left out of the step. Always use this: some of candle's layers silently cut gradients off.
    ///
    /// ```
    /// use candle_core::{Device, Var};
    /// use fusedstep_candle::{Error, Optimizer, Sgd};
    ///
    /// let [x, y] = [(); 2].map(|()| Var::new(&[[1.0_f32, 2.0]], &Device::Cpu).unwrap());
    /// let vars = [("x", x.clone()), ("y", y.clone())];
    /// let mut sgd = Optimizer::builder(&Device::Cpu).group("all", Sgd::new(0.1), vars).strict().build()?;
    ///
    /// let loss = (candle_nn::ops::softmax_last_dim(&x)? * y.as_tensor())?.sum_all()?;
    /// let Err(Error::MissingGradients { names, .. }) = sgd.backward_step(&loss) else { panic!() };
    /// assert_eq!(names, ["x"]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ///
    /// With several ranks, each checks its own gradients before it makes any collective call.
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// Leaves these variables out of every step on purpose, until [`Optimizer::unfreeze`]. Their
    /// gradients, if they have any, are ignored, and do not count towards the norm.
    ///
    /// They still have state. To save that memory, put them in no group, and use
    /// [`Optimizer::add_group`] if they are to train later.
    pub fn frozen(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.frozen.extend(names.into_iter().map(|name| name.as_ref().into()));
        self
    }

    /// Lets these variables go without a gradient in some steps, as an expert does when it gets no
    /// token. They are trained in the steps where they have one.
    pub fn allow_unused(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.may_be_unused.extend(names.into_iter().map(|name| name.as_ref().into()));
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
        let Self { device, groups, mut vars, is_strict, frozen, may_be_unused, refused } = self;
        refused.map_or(Ok(()), Err)?;
        vars.change_roles(frozen, |role| role.is_frozen = true)?;
        vars.change_roles(may_be_unused, |role| role.may_be_unused = true)?;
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
        let mut optimizer = Optimizer::assemble(inner, bridge, vars)?;
        optimizer.set_strict(is_strict);
        Ok(optimizer)
    }
}

impl OptimizerBuilder<AnyAlgorithm> {
    /// Adds a model as two groups: `muon` for its hidden matrices, and `adamw` for its vectors and
    /// for everything in `outer_layers`, which are its embeddings and its output layer. See
    /// [`fusedstep::OptimizerBuilder::muon_with_adamw`].
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use candle_nn::{VarBuilder, VarMap};
    /// use fusedstep_candle::{Adam, Muon, Optimizer, named_vars};
    ///
    /// let (device, vars) = (Device::Cpu, VarMap::new());
    /// let builder = VarBuilder::from_varmap(&vars, DType::F32, &device);
    /// candle_nn::linear(4, 4, builder.pp("hidden"))?;
    /// candle_nn::linear(4, 10, builder.pp("lm_head"))?;
    ///
    /// let optimizer = Optimizer::builder(&device)
    ///     .muon_with_adamw(Muon::new(0.02), Adam::adamw(3e-4), named_vars(&vars), &["lm_head"])
    ///     .build()?;
    /// assert_eq!(optimizer.inner().param_names().next(), Some("hidden.weight"));
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn muon_with_adamw(
        self,
        muon: Muon,
        adamw: Adam,
        vars: impl IntoIterator<Item = (impl Into<String>, Var)>,
        outer_layers: &[&str],
    ) -> Self {
        let vars = vars.into_iter().map(|(name, var)| (name.into(), var));
        match split_for_muon(vars, |var| Some(var.dims().into()), outer_layers) {
            Ok(split) => self.group("muon", muon.into(), split.muon).group(
                "adamw",
                adamw.into(),
                split.adamw,
            ),
            Err(error) => Self { refused: Some(error), ..self },
        }
    }
}
