//! Adding a group to an optimizer that is already running.

use std::iter;

use super::format::StateFormat;
use super::model::Model;
use super::object::Optimizer;
use super::ranks::fingerprints;
use super::registry::NewGroup;
use super::steer::tables;
use crate::distributed::Fingerprint;
use crate::{GroupSettings, Result, Stream, TensorRef};

impl<A: GroupSettings> Optimizer<A> {
    /// Adds a group of new parameters, as when layers that were frozen start to train. They cost
    /// no state until this call. Waits for `stream`. With several ranks, all must call it.
    ///
    /// Their state and step counts start from zero, in the builder's
    /// [`state_format`](crate::OptimizerBuilder::state_format). The other groups, the loss scale
    /// and the clipping limit stay as they are. Each step then takes the new parameters after the
    /// old ones, so a graph that holds an earlier step fails with
    /// [`Error::GraphOutdated`](crate::Error::GraphOutdated).
    ///
    /// ```
    /// use fusedstep::{Adam, Buffer, Device, Optimizer, Stream, Update};
    ///
    /// let stream = Stream::new(&Device::emulator())?;
    /// let [mut head, mut body, grad] = [(); 3].map(|()| Buffer::<f32>::zeroed(&stream, 4).unwrap());
    /// let builder = Optimizer::builder(&stream).group("head", Adam::new(1e-3), [("head.w", &head)]);
    /// let mut adam = builder.build()?;
    /// adam.step(&stream, [Update::new(&mut head, &grad)])?;
    ///
    /// adam.add_group(&stream, "body", Adam::new(1e-5), [("body.w", &body)])?;
    /// adam.step(&stream, [Update::new(&mut head, &grad), Update::new(&mut body, &grad)])?;
    /// assert_eq!(adam.step_counts(&stream)?, [2, 1]);
    /// # Ok::<(), fusedstep::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`build`](crate::OptimizerBuilder::build), which leave the optimizer unchanged.
    pub fn add_group<'t>(
        &mut self,
        stream: &Stream,
        name: impl Into<String>,
        settings: A,
        params: impl IntoIterator<Item = (impl Into<String>, impl Into<TensorRef<'t>>)>,
    ) -> Result<()> {
        self.add_group_in_format(stream, name, settings, self.default_format, params)
    }

    /// Like [`add_group`](Self::add_group), with a state format of the group's own.
    pub fn add_group_in_format<'t>(
        &mut self,
        stream: &Stream,
        name: impl Into<String>,
        settings: A,
        format: StateFormat,
        params: impl IntoIterator<Item = (impl Into<String>, impl Into<TensorRef<'t>>)>,
    ) -> Result<()> {
        self.model.plan.in_sequence(stream, "adding a group", |queue| queue.synchronize())?;
        let group = NewGroup::new(name, settings, format, params);
        let grown = group.and_then(|group| self.grown(stream, group));
        self.model = self.agree(stream, "add_group", grown)?;
        self.resumption.extend(&self.model);
        self.graphs.outdate(tables(&self.model, &self.control));
        Ok(())
    }

    /// The model with one more group, and what the ranks must agree on about it.
    fn grown(&self, stream: &Stream, group: NewGroup<'_>) -> Result<(Model, Vec<Fingerprint>)> {
        self.require_ready()?;
        self.graphs.require_none_foreign("adding a group")?;
        let (old, groups) = (&self.model, [group]);
        let registry = old.registry.with(&groups)?;
        let mut model =
            Model::new(stream, (registry, old.options), Some(&old.storage), self.peers.as_ref())?;

        // SAFETY: `bind` only compares the old parameters' addresses with the new ones'.
        let old_params = old.registry.params.iter().map(|param| unsafe { param.tensor(stream) });
        let new_params = NewGroup::tensors(&groups);
        model.bind(stream, &iter::chain(old_params, new_params.clone()).collect::<Vec<_>>())?;
        model.follow_params(stream, old.registry.params.len(), &new_params)?;
        let prints = match self.peers {
            Some(_) => fingerprints(stream, &model, &self.control, &new_params)?,
            None => Vec::new(),
        };
        Ok((model, prints))
    }
}
