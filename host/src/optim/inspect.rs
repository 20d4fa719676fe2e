//! Looking at an optimizer's state.

use std::ops::Range;

use safetensors::Dtype;

use super::convert::Piece;
use super::format::Part;
use super::object::Optimizer;
use crate::memory::Region;
use crate::{
    DType, Error, Float, GroupSettings, Result, State, StateFormat, Stream, TensorRef, View,
};

impl<A: GroupSettings> Optimizer<A> {
    /// How the state is stored in groups that have no format of their own.
    pub fn state_format(&self) -> StateFormat {
        self.default_format
    }

    /// How one group's state is stored.
    pub fn group_state_format(&self, group: &str) -> Result<StateFormat> {
        Ok(self.group(group)?.kept.format)
    }

    /// A view of a parameter's state, without a copy. Like any view, it is ordered only after work
    /// on the stream that you use it on.
    ///
    /// `T` is the type that it is kept in: `f32`, or `bf16` with
    /// [`StateFormat::Bf16Moments`]. For any format, see [`read_state`](Self::read_state) and
    /// [`read_master`](Self::read_master).
    ///
    /// # Errors
    /// [`Error::UnknownName`], [`Error::NoSuchState`], [`Error::OnOtherRank`], or
    /// [`Error::WrongType`] for another `T`.
    pub fn state<T: Float>(&self, param: &str, state: State) -> Result<View<'_, T>> {
        let (index, part) = (self.own_index(param)?, Part::State(state.spec()));
        let bytes = self.part(index, part)?;
        let (dtype, expected) = match self.model.registry.kept(index).format.dtype(part) {
            Dtype::F32 => (DType::F32, "f32"),
            Dtype::BF16 => (DType::Bf16, "bf16"),
            _ => (DType::U8, "it to `read_state` instead, which decodes 8-bit moments"),
        };
        if T::DTYPE != dtype {
            let tensor = format!("the type asked for `{}` of `{param}`", state.name());
            return Err(Error::WrongType { tensor, found: T::DTYPE, expected });
        }
        Ok(bytes.cast())
    }

    /// Waits for `stream` and for earlier steps on any stream, and returns
    /// a parameter's state, decoded from whatever format it has.
    /// Compact formats have no [`State::MasterWeights`]: see [`read_master`](Self::read_master).
    pub fn read_state(&self, stream: &Stream, param: &str, state: State) -> Result<Vec<f32>> {
        let index = self.own_index(param)?;
        self.follow_steps(stream)?;
        let piece = self.piece(index, 0..self.model.registry.params[index].len);
        match piece.states.iter().position(|&moment| moment == state.spec()) {
            Some(which) => piece.read_moment(&self.source(stream, index), which),
            None => self.state(param, state)?.to_vec(stream),
        }
    }

    /// Waits for `stream` and for earlier steps on any stream, and returns
    /// the full-precision values of the parameter `name`, which
    /// is `param`: its master weights in any format, or itself if it is `f32`.
    ///
    /// # Errors
    /// [`Error::UnknownName`], [`Error::OnOtherRank`], or [`Error::ParameterMoved`] for another
    /// tensor.
    pub fn read_master<'t>(
        &self,
        stream: &Stream,
        name: &str,
        param: impl Into<TensorRef<'t>>,
    ) -> Result<Vec<f32>> {
        let (index, region) = (self.own_index(name)?, param.into().region);
        let Region { address, len, dtype, .. } = region;
        let registered = self.model.registry.params[index];
        let moved = len != 0 && address != registered.operand.address();
        if moved || (len, dtype) != (registered.len, registered.dtype) {
            return Err(Error::ParameterMoved { tensor: format!("`param` of `{name}`") });
        }
        self.require_live_weights()?;
        self.follow_steps(stream)?;
        if dtype == DType::F32 {
            return View::new(region).to_vec(stream);
        }
        self.resumption
            .follow(stream, |other| (other == index).then(|| TensorRef::flat(region)))?;
        let bytes = region.as_bytes().to_vec(stream)?;
        self.piece(index, 0..len).read_master(&self.source(stream, index), &bytes)
    }

    /// Waits for `stream` and for earlier steps on any stream, and returns
    /// the updates applied to each parameter, in order.
    pub fn step_counts(&self, stream: &Stream) -> Result<Vec<u64>> {
        self.follow_steps(stream)?;
        // SAFETY: any bits are a valid `u64`.
        unsafe { self.model.storage.counters.read(stream) }
    }

    /// Makes `stream` wait, on the device, for the steps that were queued on other streams.
    fn follow_steps(&self, stream: &Stream) -> Result<()> {
        self.model.plan.hold(stream, stream.eager("reading from the device")?)
    }

    /// The index of a parameter whose state is here.
    fn own_index(&self, param: &str) -> Result<usize> {
        let index = self.model.registry.param_index(param)?;
        match self.other_owner(index) {
            Some(rank) => Err(Error::OnOtherRank { param: param.into(), rank }),
            None => Ok(index),
        }
    }

    pub(super) fn part(&self, index: usize, part: Part) -> Result<View<'_, u8>> {
        self.model.storage.bytes(index, part).ok_or_else(|| Error::NoSuchState {
            param: self.model.registry.names[index].clone(),
            state: if let Part::State(state) = part {
                State::of(state)
            } else {
                State::MasterWeights
            },
        })
    }

    pub(super) fn piece(&self, index: usize, elements: Range<usize>) -> Piece {
        let kept = self.model.registry.kept(index);
        Piece { format: kept.format, states: kept.moments(), elements }
    }

    fn source(
        &self,
        stream: &Stream,
        index: usize,
    ) -> impl Fn(Part, Range<usize>) -> Result<Vec<u8>> {
        move |part, range| self.part(index, part)?.slice(range)?.to_vec(stream)
    }
}
