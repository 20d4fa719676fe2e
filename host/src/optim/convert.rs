//! State in any format as `f32` on the host and back, by the kernels' own rules.

use std::iter::zip;
use std::ops::Range;

use fusedstep_kernels::rules::compact::{BLOCK_LEN, Compact, Floor};
use fusedstep_kernels::rules::random::HALF;
use fusedstep_kernels::rules::state::StateSpec;

use super::format::{MASTER, Part, StateFormat};
use crate::Result;

/// Gives a range of a part's bytes.
pub type Source<'a> = &'a dyn Fn(Part, Range<usize>) -> Result<Vec<u8>>;

/// Takes a range of a part's bytes.
pub type Sink<'a> = &'a dyn Fn(Part, Range<usize>, &[u8]) -> Result<()>;

/// A range of one parameter's elements, which starts at the start of a block.
#[derive(Clone)]
pub struct Piece {
    pub format: StateFormat,
    /// The parameter's moments.
    pub states: &'static [StateSpec],
    pub elements: Range<usize>,
}

impl Piece {
    /// The elements that pass through the host at once.
    const LEN: usize = 1 << 18;

    /// The elements of each piece of a parameter of `len` elements.
    pub fn ranges(len: usize) -> impl Iterator<Item = Range<usize>> {
        (0..len).step_by(Self::LEN).map(move |start| start..len.min(start + Self::LEN))
    }

    /// Moment number `which` of [`Self::states`].
    pub fn read_moment(&self, source: Source<'_>, which: usize) -> Result<Vec<f32>> {
        let floors = match self.format {
            StateFormat::EightBit => self.read(source, Part::Floors(self.states.len()))?,
            _ => Vec::new(),
        };
        let decode = |(index, code)| {
            let floor = floors.get(index / BLOCK_LEN * self.states.len() + which);
            self.moments().decode(
                self.states[which].sign,
                code,
                Floor(f32::from_bits(floor.copied().unwrap_or(0))),
            )
        };
        let codes = self.read(source, Part::State(self.states[which]))?;
        Ok(codes.into_iter().enumerate().map(decode).collect())
    }

    /// The master weights, given the bytes of the half-precision parameter.
    pub fn read_master(&self, source: Source<'_>, param: &[u8]) -> Result<Vec<f32>> {
        if self.format == StateFormat::Full {
            let bits = self.read(source, MASTER)?;
            return Ok(bits.into_iter().map(f32::from_bits).collect());
        }
        let halves = zip(from_bytes(param, 2), self.read(source, Part::Remainder)?);
        Ok(halves.map(|(param, remainder)| Compact::join(param, remainder)).collect())
    }

    /// Rounds each of the moments to nearest.
    pub fn write_moments(&self, sink: Sink<'_>, moments: &[Vec<f32>]) -> Result<()> {
        let part = Part::Floors(moments.len());
        let mut floors = vec![0; part.len(self.elements.len())];
        for (which, values) in moments.iter().enumerate() {
            let (sign, mut codes) = (self.states[which].sign, Vec::new());
            for (index, block) in values.chunks(BLOCK_LEN).enumerate() {
                let largest = block.iter().fold(0.0, |largest, value| value.abs().max(largest));
                let floor = Floor::under(largest, sign);
                floors[index * moments.len() + which] = floor.0.to_bits();
                codes.extend(block.iter().map(|&x| self.moments().encode(sign, x, floor, HALF)));
            }
            self.write(sink, Part::State(self.states[which]), codes)?;
        }
        let has_floors = self.format == StateFormat::EightBit && !moments.is_empty();
        if has_floors { self.write(sink, part, floors) } else { Ok(()) }
    }

    /// Returns the bytes that the parameter must have, if it is part of the master weights.
    pub fn write_master(&self, sink: Sink<'_>, master: &[f32]) -> Result<Option<Vec<u8>>> {
        let Some(compact) = self.format.compact() else {
            let bits = master.iter().map(|weight| weight.to_bits()).collect();
            return self.write(sink, MASTER, bits).map(|()| None);
        };
        let (param, remainder) = master.iter().map(|&weight| compact.split(weight, HALF)).unzip();
        self.write(sink, Part::Remainder, remainder).map(|()| Some(to_bytes(param, 2)))
    }

    /// The rules for the moments. Those of `Full` are `f32` too.
    fn moments(&self) -> Compact {
        self.format.compact().unwrap_or(Compact::Remainder)
    }

    fn read(&self, source: Source<'_>, part: Part) -> Result<Vec<u32>> {
        let bytes = source(part, self.format.bytes(part, self.elements.clone()))?;
        Ok(from_bytes(&bytes, self.format.size(part)))
    }

    fn write(&self, sink: Sink<'_>, part: Part, codes: Vec<u32>) -> Result<()> {
        let range = self.format.bytes(part, self.elements.clone());
        sink(part, range, &to_bytes(codes, self.format.size(part)))
    }
}

fn from_bytes(bytes: &[u8], size: usize) -> Vec<u32> {
    let code = |bytes: &[u8]| bytes.iter().fold(0, |code, &byte| code >> 8 | u32::from(byte) << 24);
    bytes.chunks(size).map(code).collect()
}

fn to_bytes(codes: Vec<u32>, size: usize) -> Vec<u8> {
    codes.into_iter().flat_map(|code| code.to_le_bytes().into_iter().skip(4 - size)).collect()
}
