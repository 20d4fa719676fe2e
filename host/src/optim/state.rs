//! What an optimizer keeps for each parameter.

use std::ops::Range;

use fusedstep_kernels::abi::{Operand, Ptr};

use crate::memory::{Arena, Array, Owner, Region};
use crate::{DType, Device, Result, State, Stream, View};

/// What is known of a parameter besides its name.
#[derive(Clone, Copy)]
pub struct Param {
    pub group: usize,
    pub dtype: DType,
    pub len: usize,
    /// Its address and format. A step must bring the same, or the list is out of order.
    pub operand: Operand,
}

impl Param {
    /// Its memory.
    ///
    /// # Safety
    /// It is live at its registered address on `device`, for as long as the view is used.
    pub unsafe fn bytes<'a>(&self, device: &'a Device) -> View<'a, u8> {
        let Self { dtype, len, operand, .. } = *self;
        Region { address: operand.address(), len, dtype, owner: Owner::Foreign(device) }.as_bytes()
    }
}

/// The state of all parameters, zeroed at first.
pub struct Storage {
    tensors: Arena,
    /// What each tensor of the arena is.
    kinds: Vec<State>,
    /// Each parameter's tensors in the arena.
    ranges: Vec<Range<usize>>,
    /// Updates applied to each parameter.
    pub counters: Array<u64>,
    /// One for each parameter, if the algorithm has them.
    running_norms: Option<Array<f32>>,
}

impl Storage {
    /// Takes each parameter's length, type, and the states that its group uses.
    pub fn new(
        stream: &Stream,
        params: impl Iterator<Item = (usize, DType, &'static [State])>,
        running_norms: bool,
    ) -> Result<Self> {
        const WHAT: &str = "the optimizer's state";
        let (mut kinds, mut lengths, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for (len, dtype, states) in params {
            let start = kinds.len();
            kinds.extend(states);
            kinds.extend((dtype != DType::F32).then_some(State::MasterWeights));
            lengths.resize(kinds.len(), len);
            ranges.push(start..kinds.len());
        }
        Ok(Self {
            tensors: Arena::zeroed(stream, WHAT, lengths.into_iter())?,
            counters: Array::zeroed(stream, WHAT, ranges.len())?,
            running_norms: running_norms
                .then(|| Array::zeroed(stream, WHAT, ranges.len()))
                .transpose()?,
            kinds,
            ranges,
        })
    }

    /// Every state of one parameter.
    pub fn states(&self, param: usize) -> impl Iterator<Item = (State, View<'_, f32>)> {
        let tensors =
            self.ranges[param].clone().map(|index| (self.kinds[index], self.tensors.view(index)));
        tensors.chain(
            self.running_norms
                .iter()
                .map(move |norms| (State::RunningNorm, norms.view(param..param + 1))),
        )
    }

    /// One state of a parameter, if it has that.
    pub fn state(&self, param: usize, state: State) -> Option<View<'_, f32>> {
        self.states(param).find(|(kind, _)| *kind == state).map(|(_, view)| view)
    }

    /// The table's entry for one state of a parameter.
    pub fn operand(&self, param: usize, state: State) -> Operand {
        self.state(param, state).map_or(Operand::ABSENT, |view| {
            Operand::new(Ptr::new(view.address()), fusedstep_kernels::abi::Format::F32)
        })
    }

    /// Has `stream`'s graph keep the tensors alive, which kernels reach only through the table.
    pub fn retain(&self, stream: &Stream) {
        self.tensors.retain(stream);
    }

    pub fn running_norms(&self, stream: &Stream) -> Option<Ptr<f32>> {
        self.running_norms.as_ref().map(|norms| norms.ptr(stream))
    }
}
