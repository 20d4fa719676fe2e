//! The memory that an optimizer keeps for each parameter.

use std::sync::Arc;

use fusedstep_kernels::abi::{Format, Operand, Ptr};
use fusedstep_kernels::rules::compact::BLOCK_LEN;
use fusedstep_kernels::rules::state::StateSpec;

use super::format::{Part, StateFormat};
use crate::memory::{Arena, Array};
use crate::{DType, Result, Stream, View};

const WHAT: &str = "the optimizer's state";
const RUNNING_NORM: Part = Part::State(StateSpec::RUNNING_NORM);

/// One tensor for [`Storage::allocate`].
pub struct Request {
    pub param: usize,
    pub part: Part,
    pub format: StateFormat,
    /// The parameter's elements on this rank.
    pub len: usize,
}

/// The state of all parameters, zeroed at first. A tensor never moves once it is allocated.
#[derive(Clone)]
pub struct Storage {
    /// One for each call of [`Self::allocate`].
    arenas: Vec<Arc<Arena>>,
    /// Each parameter's tensors.
    parts: Vec<Vec<Placed>>,
    /// Updates applied to each parameter.
    pub counters: Array<u64>,
    /// Each parameter's key to the bits that round its state.
    pub keys: Array<u32>,
    /// One for each parameter, whether its rule uses it or not. `prepare` indexes them directly.
    pub running_norms: Array<f32>,
}

#[derive(Clone, Copy)]
struct Placed {
    part: Part,
    arena: usize,
    index: usize,
    /// The bytes in use. A compact tensor has room for whole blocks after them.
    bytes: usize,
}

impl Storage {
    /// Storage for as many parameters as there are `keys`. The first keep the state that they have
    /// in `earlier`, and the others have none yet.
    pub fn new(stream: &Stream, earlier: Option<&Self>, keys: &[u32]) -> Result<Self> {
        let mut parts = earlier.map_or(Vec::new(), |earlier| earlier.parts.clone());
        parts.resize(keys.len(), Vec::new());
        Ok(Self {
            arenas: earlier.map_or(Vec::new(), |earlier| earlier.arenas.clone()),
            parts,
            counters: padded(stream, earlier.map(|earlier| &earlier.counters), keys.len())?,
            running_norms: padded(
                stream,
                earlier.map(|earlier| &earlier.running_norms),
                keys.len(),
            )?,
            keys: Array::from_slice(stream, WHAT, keys)?,
        })
    }

    /// Allocates those of these tensors that do not exist yet, all at once. Waits for `stream`.
    pub fn allocate(
        &mut self,
        stream: &Stream,
        requests: impl Iterator<Item = Request>,
    ) -> Result<()> {
        let missing: Vec<_> =
            requests.filter(|new| self.find(new.param, new.part).is_none()).collect();
        let room = |&Request { part, format, len, .. }: &Request| {
            let unit = format.compact().map_or(1, |_| BLOCK_LEN);
            let len = if part == RUNNING_NORM { 0 } else { len.next_multiple_of(unit) };
            (DType::U8, format.bytes(part, 0..len).end)
        };
        let arena = self.arenas.len();
        self.arenas.push(Arc::new(Arena::zeroed_as(stream, WHAT, missing.iter().map(room))?));
        for (index, Request { param, part, format, len }) in missing.into_iter().enumerate() {
            let bytes = format.bytes(part, 0..len).end;
            self.parts[param].push(Placed { part, arena, index, bytes });
        }
        Ok(())
    }

    /// The bytes of one part of a parameter, if it has that.
    pub fn bytes(&self, param: usize, part: Part) -> Option<View<'_, u8>> {
        let Placed { arena, index, bytes, .. } = self.find(param, part)?;
        if part == RUNNING_NORM {
            return Some(self.running_norms.view(param..param + 1).region.as_bytes());
        }
        self.arenas[arena].view_as(index).slice(..bytes).ok()
    }

    /// A state that is stored as `f32`, if the parameter has it.
    pub fn floats(&self, param: usize, state: StateSpec) -> Option<View<'_, f32>> {
        self.bytes(param, Part::State(state)).map(View::cast)
    }

    /// The table's entry for one part of a parameter.
    pub fn operand(&self, param: usize, part: Part) -> Operand {
        self.bytes(param, part)
            .map_or(Operand::ABSENT, |view| Operand::new(Ptr::new(view.address()), Format::F32))
    }

    /// Queues the zeroing of one part of a parameter, if it has that.
    pub fn clear(&self, stream: &Stream, param: usize, part: Part) -> Result<()> {
        let Some(bytes) = self.bytes(param, part).filter(|bytes| !bytes.is_empty()) else {
            return Ok(());
        };
        bytes.region.require_suits(stream, "the optimizer")?;
        // SAFETY: the bytes are ours and on this device, and the queue is not capturing.
        unsafe { stream.eager("clearing state")?.zero(bytes.address(), bytes.len()) }
    }

    /// Makes a graph that `stream` is capturing keep the tensors alive. Kernels find them through
    /// the table, so no launch would do that.
    pub fn retain(&self, stream: &Stream) {
        self.arenas.iter().for_each(|arena| arena.retain(stream));
    }

    fn find(&self, param: usize, part: Part) -> Option<Placed> {
        self.parts[param].iter().find(|placed| placed.part == part).copied()
    }
}

/// A new array of `len` values: those of `earlier`, and then zeros.
fn padded<T: bytemuck::Pod>(
    stream: &Stream,
    earlier: Option<&Array<T>>,
    len: usize,
) -> Result<Array<T>> {
    // SAFETY: any bits are a valid `Pod`.
    let mut values = earlier.map_or(Ok(Vec::new()), |array| unsafe { array.read(stream) })?;
    values.resize(len, T::zeroed());
    Array::from_slice(stream, WHAT, &values)
}

/// The keys of parameters with these names. They depend on neither order nor rank.
pub fn rounding_keys(seed: u64, names: &[String]) -> Vec<u32> {
    let key = |name: &String| crc32fast::hash(&[&seed.to_le_bytes(), name.as_bytes()].concat());
    names.iter().map(key).collect()
}
