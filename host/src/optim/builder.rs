//! Building an optimizer, which is when its memory is allocated.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::control::{Control, Knobs, Scale};
use super::format::StateFormat;
use super::graphs::Graphs;
use super::model::{Model, Options};
use super::object::{Latest, Optimizer};
use super::ranks::fingerprints;
use super::registry::{NewGroup, Registry};
use super::steer::tables;
use crate::distributed::{Communicator, Mode, Peers};
use crate::{Error, GroupSettings, LossScale, LossScaler, Result, Stream, TensorRef};

/// Gathers an [`Optimizer`]'s parameters and options.
#[must_use = "a builder does nothing until it is built"]
pub struct OptimizerBuilder<'a, A: GroupSettings> {
    stream: &'a Stream,
    groups: Vec<NewGroup<'a>>,
    /// An error from `group`, which cannot return one. `build` does.
    refused: Option<Error>,
    scale: Scale,
    /// `None` until the caller chooses, since the default depends on the algorithms.
    max_norm: Option<Option<f64>>,
    format: StateFormat,
    group_formats: Vec<(String, StateFormat)>,
    average_decay: Option<f64>,
    options: Options,
    communicator: Option<Arc<dyn Communicator>>,
    settings: PhantomData<A>,
}

impl<A: GroupSettings> Optimizer<A> {
    /// Starts building an optimizer on the stream's device.
    pub fn builder(stream: &Stream) -> OptimizerBuilder<'_, A> {
        OptimizerBuilder {
            stream,
            groups: Vec::new(),
            refused: None,
            scale: Scale::None,
            max_norm: None,
            format: StateFormat::Full,
            group_formats: Vec::new(),
            average_decay: None,
            options: Options::default(),
            communicator: None,
            settings: PhantomData,
        }
    }
}

impl<'a, A: GroupSettings> OptimizerBuilder<'a, A> {
    /// Adds a group of named parameters with its own settings.
    ///
    /// Parameters may mix `f32`, `f16` and `bf16`. Each step takes them in the order that they are
    /// added. Master weights start from their values at [`build`](Self::build).
    pub fn group(
        mut self,
        name: impl Into<String>,
        settings: A,
        params: impl IntoIterator<Item = (impl Into<String>, impl Into<TensorRef<'a>>)>,
    ) -> Self {
        match NewGroup::new(name, settings, StateFormat::Full, params) {
            Ok(group) => self.groups.push(group),
            Err(error) => self.refused = Some(error),
        }
        self
    }

    /// Expects gradients of the loss times [`Optimizer::loss_scale`], and updates that in each step.
    pub fn loss_scale(self, settings: LossScale) -> Self {
        Self { scale: Scale::Own(settings), ..self }
    }

    /// Uses a scaler that other optimizers may use too. Call its [`update`](LossScaler::update)
    /// after they have all stepped.
    pub fn shared_scaler(self, scaler: &LossScaler) -> Self {
        Self { scale: Scale::Shared(scaler.share()), ..self }
    }

    /// Clips the unscaled gradients of all groups together to this L2 norm, as `clip_grad_norm_`
    /// does. `None` or infinity means no clipping, and the norm is still reported. That is the
    /// default, unless a group uses [`Lamb`](crate::Lamb).
    pub fn clip_global_norm(self, max_norm: impl Into<Option<f64>>) -> Self {
        Self { max_norm: Some(max_norm.into()), ..self }
    }

    /// Stores the state in a smaller format, in every group that has no
    /// [format of its own](Self::group_state_format). [`build`](Self::build) refuses one that does
    /// not suit a group's algorithm or parameters.
    pub fn state_format(self, format: StateFormat) -> Self {
        Self { format, ..self }
    }

    /// Gives the group of this name its own state format, as in 8-bit state for the matrices and
    /// full state for the embeddings. The group may be added before or after this call.
    pub fn group_state_format(mut self, group: impl Into<String>, format: StateFormat) -> Self {
        self.group_formats.push((group.into(), format));
        self
    }

    /// Keeps an exponential moving average of the weights, in 4 more bytes an element.
    ///
    /// It starts from the parameters. Each update of a parameter then sets
    /// `a ← decay·a + (1 − decay)·w`, in the same pass and from the full-precision weight. A step
    /// that is skipped leaves it alone. See [`Optimizer::swap_in_average`].
    pub fn moving_average(self, decay: f64) -> Self {
        let options = Options { averages: true, ..self.options };
        Self { average_decay: Some(decay), options, ..self }
    }

    /// Makes each step post every parameter's gradient norm to the host, for
    /// [`Optimizer::grad_norms`] and [`Optimizer::last_skipped_norms`]. This adds two small
    /// launches to a step, and no pass over the gradients.
    pub fn watch_gradients(self) -> Self {
        Self { options: Options { watches: true, ..self.options }, ..self }
    }

    /// Seeds the stochastic rounding of a [`StateFormat`]. It is 0 by default. The random bits
    /// depend only on this, a parameter's name and step count, and the element.
    pub fn rounding_seed(self, rounding_seed: u64) -> Self {
        Self { options: Options { rounding_seed, ..self.options }, ..self }
    }

    /// Limits the scratch of all [`Muon`](crate::Muon) groups together, which is 1 GiB by default.
    /// It is never less than the largest matrix needs. A lower limit takes more launches, and
    /// changes no result.
    #[cfg(feature = "muon")]
    pub fn max_scratch_bytes(self, bytes: usize) -> Self {
        Self { options: Options { max_scratch_bytes: Some(bytes), ..self.options }, ..self }
    }

    /// Makes each step average the gradients of all `ranks` first. Every rank keeps all the state,
    /// and makes the same update. See [`distributed`](crate::distributed).
    ///
    /// A rank without a gradient for a parameter adds zeros. If no rank has one, the parameter is
    /// left out of the step.
    pub fn data_parallel(self, ranks: impl Communicator) -> Self {
        self.with_ranks(Mode::DataParallel, Arc::new(ranks))
    }

    /// Like [`data_parallel`](Self::data_parallel), but each parameter's state is on one rank,
    /// which updates it and sends it to the others
    /// ([Rajbhandari et al.](https://arxiv.org/abs/1910.02054), stage 1).
    pub fn sharded(self, ranks: impl Communicator) -> Self {
        self.with_ranks(Mode::Sharded, Arc::new(ranks))
    }

    /// Checks everything, allocates the state and compiles the kernels. Waits for the stream, and
    /// for any other ranks.
    ///
    /// # Errors
    /// With several ranks, it fails on all or none: [`RanksDiffer`](crate::Error::RanksDiffer)
    /// unless all have the same settings and parameters, and
    /// [`RankFailed`](crate::Error::RankFailed) for another's error.
    pub fn build(mut self) -> Result<Optimizer<A>> {
        let Some(communicator) = self.communicator.take() else { return self.build_here(None) };
        let (stream, peers) = (self.stream, Peers::new(self.stream, communicator)?);
        let params = NewGroup::tensors(&self.groups);
        let built = self.build_here(Some(&peers)).and_then(|optimizer| {
            let prints = fingerprints(stream, &optimizer.model, &optimizer.control, &params)?;
            Ok((optimizer, prints))
        });
        let optimizer = peers.agree(stream, "build", built)?;
        Ok(Optimizer { peers: Some(peers), ..optimizer })
    }

    fn with_ranks(self, mode: Mode, communicator: Arc<dyn Communicator>) -> Self {
        let options = Options { mode: Some(mode), ..self.options };
        Self { communicator: Some(communicator), options, ..self }
    }

    /// The part of [`Self::build`] that involves no other rank.
    fn build_here(mut self, peers: Option<&Peers>) -> Result<Optimizer<A>> {
        self.refused.take().map_or(Ok(()), Err)?;
        self.assign_formats()?;
        let Self { stream, groups, average_decay, .. } = self;
        let registry = Registry::default().with(&groups)?;
        let facts = groups.iter().map(|group| group.settings.facts());
        let default_max_norm =
            facts.chain([A::WITHOUT_GROUPS]).find_map(|facts| facts.default_max_norm);
        let max_norm = self.max_norm.unwrap_or(default_max_norm);
        let control = Control::new(
            stream,
            Knobs { max_norm, lr_multiplier: 1.0, average_decay },
            self.scale,
        )?;

        let mut model = Model::new(stream, (registry, self.options), None, peers)?;
        let params = NewGroup::tensors(&groups);
        model.bind(stream, &params)?;
        model.follow_params(stream, 0, &params)?;
        Ok(Optimizer {
            peers: None,
            graphs: Graphs::new(tables(&model, &control)),
            model,
            control,
            default_format: self.format,
            latest: Latest::Build,
            resumption: Default::default(),
            stashed_params: None,
            remainders_cleared: Default::default(),
            settings: PhantomData,
        })
    }

    /// Gives each group the last format that was named for it, or else the builder's.
    fn assign_formats(&mut self) -> Result<()> {
        let mut named: HashMap<_, _> = self.group_formats.iter().cloned().collect();
        for group in &mut self.groups {
            group.format = named.remove(&group.name).unwrap_or(self.format);
        }
        named
            .into_keys()
            .min()
            .map_or(Ok(()), |name| Err(Error::UnknownName { kind: "group", name }))
    }
}

#[cfg(feature = "muon")]
impl<'a> OptimizerBuilder<'a, crate::AnyAlgorithm> {
    /// Adds a model as two groups: `muon` for its hidden matrices, and then `adamw` for its vectors
    /// and for everything in `outer_layers`, which are its embeddings and its output layer.
    ///
    /// A parameter is in a layer if that is its name, or whole parts of its name between dots. A
    /// vector has at most one axis longer than 1. Every parameter needs its
    /// [shape](TensorRef::with_shape), and steps take them in the order of [`Optimizer::param_names`].
    ///
    /// ```
    /// use fusedstep::{Adam, Buffer, Device, Muon, Optimizer, Stream, TensorRef};
    ///
    /// let stream = Stream::new(&Device::emulator())?;
    /// let [embedding, weight, bias] = [(); 3].map(|()| Buffer::<f32>::zeroed(&stream, 6).unwrap());
    /// let params = [
    ///     ("embed.weight", TensorRef::from(&embedding).with_shape(&[3, 2])),
    ///     ("layer.weight", TensorRef::from(&weight).with_shape(&[3, 2])),
    ///     ("layer.bias", TensorRef::from(&bias).with_shape(&[6])),
    /// ];
    /// let optimizer = Optimizer::builder(&stream)
    ///     .muon_with_adamw(Muon::new(0.02), Adam::adamw(3e-4), params, &["embed"])
    ///     .build()?;
    /// assert!(optimizer.param_names().eq(["layer.weight", "embed.weight", "layer.bias"]));
    /// # Ok::<(), fusedstep::Error>(())
    /// ```
    ///
    /// [`build`](Self::build) refuses a layer that no parameter is in.
    pub fn muon_with_adamw(
        self,
        muon: crate::Muon,
        adamw: crate::Adam,
        params: impl IntoIterator<Item = (impl Into<String>, impl Into<TensorRef<'a>>)>,
        outer_layers: &[&str],
    ) -> Self {
        use crate::algorithm::split_for_muon;

        let params = params.into_iter().map(|(name, param)| (name.into(), param.into()));
        let params = crate::plan::collect_tensors(params);
        match params.and_then(|params| split_for_muon(params, TensorRef::shape, outer_layers)) {
            Ok(split) => self.group("muon", muon.into(), split.muon).group(
                "adamw",
                adamw.into(),
                split.adamw,
            ),
            Err(error) => Self { refused: Some(error), ..self },
        }
    }
}

impl<A: GroupSettings> fmt::Debug for OptimizerBuilder<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            self.groups.iter().flat_map(|group| &group.params).map(|(name, _)| name).collect();
        f.debug_struct("OptimizerBuilder").field("params", &names).finish_non_exhaustive()
    }
}
