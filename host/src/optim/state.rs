//! What an optimizer keeps for each parameter.

use std::ops::Range;

use fusedstep_kernels::abi::{Format, Operand, Ptr};
use fusedstep_kernels::rules::compact::BLOCK_LEN;

use super::format::{Part, StateFormat};
use crate::memory::{Arena, Array, Owner, Region};
use crate::{DType, Result, State, Stream, View};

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
    /// Its memory, for use on `stream` alone: no other stream or graph would keep it alive.
    ///
    /// # Safety
    /// It is live at its registered address for all work that is queued on `stream` with the view.
    pub unsafe fn bytes<'a>(&self, stream: &'a Stream) -> View<'a, u8> {
        let Self { dtype, len, operand, .. } = *self;
        Region { address: operand.address(), len, dtype, owner: Owner::Lent(stream) }.as_bytes()
    }
}

/// The state of all parameters, zeroed at first.
pub struct Storage {
    pub format: StateFormat,
    /// Bytes. Compact tensors have room for whole blocks.
    tensors: Arena,
    /// What each tensor of the arena is, and its parameter's length.
    parts: Vec<(Part, usize)>,
    /// Each parameter's tensors in the arena.
    ranges: Vec<Range<usize>>,
    /// Updates applied to each parameter.
    pub counters: Array<u64>,
    /// Each parameter's key to the bits that round its state.
    pub keys: Array<u32>,
    /// One for each parameter, if the algorithm has them.
    running_norms: Option<Array<f32>>,
}

impl Storage {
    /// Takes each parameter's length and parts.
    pub fn new(
        stream: &Stream,
        format: StateFormat,
        params: impl Iterator<Item = (usize, Vec<Part>)>,
        keys: &[u32],
    ) -> Result<Self> {
        const WHAT: &str = "the optimizer's state";
        let (mut parts, mut ranges, mut running_norms) = (Vec::new(), Vec::new(), false);
        for (len, mut own) in params {
            running_norms |= own.pop_if(|part| *part == Part::State(State::RunningNorm)).is_some();
            ranges.push(parts.len()..parts.len() + own.len());
            parts.extend(own.into_iter().map(|part| (part, len)));
        }
        let unit = format.compact().map_or(1, |_| BLOCK_LEN);
        let sizes = parts
            .iter()
            .map(|&(part, len)| (DType::U8, format.bytes(part, 0..len.next_multiple_of(unit)).end));
        Ok(Self {
            tensors: Arena::zeroed_as(stream, WHAT, sizes)?,
            counters: Array::zeroed(stream, WHAT, ranges.len())?,
            keys: Array::from_slice(stream, WHAT, keys)?,
            running_norms: running_norms
                .then(|| Array::zeroed(stream, WHAT, ranges.len()))
                .transpose()?,
            format,
            parts,
            ranges,
        })
    }

    /// The bytes of one part of a parameter, if it has that.
    pub fn bytes(&self, param: usize, part: Part) -> Option<View<'_, u8>> {
        if part == Part::State(State::RunningNorm) {
            return Some(self.running_norms.as_ref()?.view(param..param + 1).region.as_bytes());
        }
        let index = self.ranges[param].clone().find(|&index| self.parts[index].0 == part)?;
        let used = self.format.bytes(part, 0..self.parts[index].1);
        self.tensors.view_as(index).slice(used).ok()
    }

    /// The table's entry for one part of a parameter.
    pub fn operand(&self, param: usize, part: Part) -> Operand {
        self.bytes(param, part)
            .map_or(Operand::ABSENT, |view| Operand::new(Ptr::new(view.address()), Format::F32))
    }

    /// Queues the zeroing of every remainder, which makes each master weight its parameter.
    pub fn clear_remainders(&self, stream: &Stream) -> Result<()> {
        let queue = stream.eager("reloading parameters")?;
        let all = (0..self.ranges.len()).filter_map(|param| self.bytes(param, Part::Remainder));
        // SAFETY: the bytes are ours, and the queue is not capturing.
        all.filter(|bytes| !bytes.is_empty())
            .try_for_each(|bytes| unsafe { queue.zero(bytes.address(), bytes.len()) })
    }

    /// Has `stream`'s graph keep the tensors alive, which kernels reach only through the table.
    pub fn retain(&self, stream: &Stream) {
        self.tensors.retain(stream);
    }

    pub fn running_norms(&self, stream: &Stream) -> Option<Ptr<f32>> {
        self.running_norms.as_ref().map(|norms| norms.ptr(stream))
    }
}

/// The keys of parameters with these names. They depend on neither order nor rank.
pub fn rounding_keys(seed: u64, names: &[String]) -> Vec<u32> {
    let key = |name: &String| crc32fast::hash(&[&seed.to_le_bytes(), name.as_bytes()].concat());
    names.iter().map(key).collect()
}
