//! Building an optimizer, which is when all its memory is allocated.

use std::sync::Arc;

use fusedstep_kernels::abi::{Operand, Progress};
use fusedstep_kernels::list;

use super::state::rounding_keys;
use super::{Mailbox, NamedGroup, Optimizer, Param, Ranks, Scaling, StateFormat, Storage, to_row};
use crate::distributed::{Communicator, Mode, Peers};
use crate::memory::Array;
use crate::{Algorithm, LossScale, LossScaler, Plan, Result, Stream, TensorRef, settings};

/// Gathers an [`Optimizer`]'s parameters and options.
#[must_use = "a builder does nothing until it is built"]
pub struct OptimizerBuilder<'a, A: Algorithm> {
    stream: &'a Stream,
    groups: Vec<NamedGroup<A>>,
    names: Vec<String>,
    /// Each with its group's index.
    params: Vec<(usize, TensorRef<'a>)>,
    scale: Scale,
    max_norm: Option<f64>,
    format: StateFormat,
    rounding_seed: u64,
    ranks: Option<(Mode, Arc<dyn Communicator>)>,
}

enum Scale {
    None,
    Own(LossScale),
    Shared(LossScaler),
}

impl<'a, A: Algorithm> OptimizerBuilder<'a, A> {
    pub(super) fn new(stream: &'a Stream) -> Self {
        let (groups, names, params, format, rounding_seed, ranks) = Default::default();
        Self {
            stream,
            groups,
            names,
            params,
            format,
            rounding_seed,
            ranks,
            scale: Scale::None,
            max_norm: A::DEFAULT_MAX_NORM,
        }
    }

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
        for (name, param) in params {
            self.names.push(name.into());
            self.params.push((self.groups.len(), param.into()));
        }
        self.groups.push(NamedGroup { name: name.into(), settings });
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
    /// does. `None` is the default, except for [`Lamb`](crate::Lamb).
    pub fn clip_global_norm(self, max_norm: impl Into<Option<f64>>) -> Self {
        Self { max_norm: max_norm.into(), ..self }
    }

    /// Stores the state in a smaller format. [`build`](Self::build) refuses one that does not suit
    /// the algorithm or a parameter.
    pub fn state_format(self, format: StateFormat) -> Self {
        Self { format, ..self }
    }

    /// Seeds the stochastic rounding of a [`StateFormat`]. It is 0 by default. The random bits
    /// depend only on this, a parameter's name and step count, and the element.
    pub fn rounding_seed(self, rounding_seed: u64) -> Self {
        Self { rounding_seed, ..self }
    }

    /// Makes each step average the gradients of all `ranks` first. Every rank keeps all the state,
    /// and makes the same update. See [`distributed`](crate::distributed).
    ///
    /// A rank without a gradient for a parameter adds zeros. If no rank has one, the parameter is
    /// left out of the step.
    pub fn data_parallel(self, ranks: impl Communicator) -> Self {
        Self { ranks: Some((Mode::DataParallel, Arc::new(ranks))), ..self }
    }

    /// Like [`data_parallel`](Self::data_parallel), but each parameter's state is on one rank,
    /// which updates it and sends it to the others
    /// ([Rajbhandari et al.](https://arxiv.org/abs/1910.02054), stage 1).
    pub fn sharded(self, ranks: impl Communicator) -> Self {
        Self { ranks: Some((Mode::Sharded, Arc::new(ranks))), ..self }
    }

    /// Checks everything, allocates the state and compiles the kernels. Waits for the stream, and
    /// for any other ranks.
    ///
    /// # Errors
    /// With several ranks, it fails on all or none: [`RanksDiffer`](crate::Error::RanksDiffer)
    /// unless all have the same settings and parameters, and
    /// [`RankFailed`](crate::Error::RankFailed) for another's error.
    pub fn build(mut self) -> Result<Optimizer<A>> {
        let Some((mode, communicator)) = self.ranks.take() else { return self.build_here(None) };
        let (stream, peers) = (self.stream, Peers::new(self.stream, communicator)?);
        let params: Vec<_> = self.params.iter().map(|&(_, param)| param).collect();
        let built = self.build_here(Some((mode, &peers))).and_then(|mut optimizer| {
            optimizer.fingerprints(stream, mode, &params).map(|prints| (optimizer, prints))
        });
        let optimizer = peers.agree(stream, "build", built)?;
        Ok(Optimizer { peers: Some(peers), ..optimizer })
    }

    /// All that involves no other rank.
    fn build_here(self, peers: Option<(Mode, &Peers)>) -> Result<Optimizer<A>> {
        let Self { stream, groups, names, params, scale, max_norm, format, rounding_seed, .. } =
            self;
        settings::unique("group", groups.iter().map(|group| &group.name))?;
        settings::unique("parameter", &names)?;
        let group_rows = groups.iter().map(|group| to_row(&group.name, &group.settings));
        let group_rows = group_rows.collect::<Result<Vec<_>>>()?;
        for (name, (group, param)) in names.iter().zip(&params) {
            format.check(name, param.dtype(), &groups[*group].settings)?;
        }
        let progress = Progress { max_norm: device_max_norm(max_norm)?, ..Progress::default() };
        let (scaler, scaling) = match scale {
            Scale::None => (LossScaler::new(stream, LossScale::fixed(1.0))?, Scaling::None),
            Scale::Own(settings) => (LossScaler::new(stream, settings)?, Scaling::Own),
            Scale::Shared(scaler) => (scaler, Scaling::Shared),
        };
        let scale = scaler.status(stream)?.scale;

        const WHAT: &str = "the optimizer's tables";
        let group_of: Vec<u32> = params.iter().map(|&(group, _)| group as u32).collect();
        let mut lengths: Vec<_> = params.iter().map(|(_, param)| param.len()).collect();
        let ranks = peers.map(|peers| Ranks::new(stream, peers, &lengths, &names)).transpose()?;
        if let Some(ranks) = &ranks {
            ranks.exchange.shares.keep_ours(&mut lengths);
        }
        let needs = params.iter().zip(&lengths).map(|((group, param), &len)| {
            (len, format.parts(param.dtype(), &groups[*group].settings))
        });
        let running_norms = groups.iter().any(|group| group.settings.tensor_norm().is_some());
        let mut optimizer = Optimizer {
            storage: Storage::new(stream, format, needs, &rounding_keys(rounding_seed, &names))?,
            rounding_seed,
            plan: Plan::named(stream, "the optimizer", lengths.clone(), names)?,
            params: params
                .iter()
                .map(|&(group, param)| Param {
                    group,
                    dtype: param.dtype(),
                    len: param.len(),
                    operand: Operand::ABSENT,
                })
                .collect(),
            groups,
            group_table: Array::from_slice(stream, WHAT, &group_rows)?,
            group_rows,
            group_of: Array::from_slice(stream, WHAT, &group_of)?,
            progress: Array::from_slice(stream, WHAT, &[progress])?,
            max_norm,
            scaler,
            scaling,
            mailbox: Mailbox::new(stream.device(), scale)?,
            partly_loaded: false,
            ranks,
            peers: None,
        };
        optimizer.reload_params(stream, params.into_iter().map(|(_, param)| param))?;

        let mut kernels = optimizer.kernels(stream).entries();
        kernels.push(&list::control::decide.entry);
        match running_norms {
            true => kernels.extend([&list::both_norms::partials.entry, &list::norm::combine.entry]),
            false => kernels.push(&list::l2_norm::partials.entry),
        }
        kernels.into_iter().try_for_each(|kernel| stream.device().backend().load(kernel))?;
        Ok(optimizer)
    }
}

/// Checks a clipping limit. On the device, infinity stands for none.
pub(super) fn device_max_norm(max_norm: Option<f64>) -> Result<f32> {
    max_norm.map_or(Ok(f32::INFINITY), |limit| {
        Ok(settings::positive("clip_global_norm", limit)? as f32)
    })
}

impl<A: Algorithm> std::fmt::Debug for OptimizerBuilder<'_, A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OptimizerBuilder").field("params", &self.names).finish_non_exhaustive()
    }
}
