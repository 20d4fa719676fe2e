//! The checks on each tensor of a call.

use std::cell::Cell;

use fusedstep_kernels::abi::{Operand, Ptr};

use super::expected::{Len, SCRATCH_ALIGNMENT, Types, scratch_bytes};
use super::footprint::{Access, Footprint};
use super::label::Label;
use crate::memory::{Owner, Region};
use crate::{
    Element, Error, MaybeTensor, MaybeTensorMut, Result, Stream, TensorRef, View, ViewMut,
};

thread_local! {
    /// Kept between calls, so that only a thread's first call allocates.
    static SPARE: Cell<Option<Footprint>> = const { Cell::new(None) };
}

/// More tensors than any operation outside a plan takes.
const SPARE_CAPACITY: usize = 16;

/// Checks the tensors of one call on one stream.
///
/// An address that it returns may go to a kernel only after [`Self::finish`] has passed.
pub struct Checker<'a> {
    stream: &'a Stream,
    footprint: &'a mut Footprint,
    /// What errors call the entries of the call's list. Without names they give indices.
    names: &'a [String],
}

impl<'a> Checker<'a> {
    /// Checks a whole call: `bind` checks each tensor and returns the kernels' arguments, which
    /// are passed on only if no output overlaps anything else.
    pub fn run<T>(stream: &Stream, bind: impl FnOnce(&mut Checker<'_>) -> Result<T>) -> Result<T> {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        let mut footprint = spare.unwrap_or_else(|| Footprint::with_capacity(SPARE_CAPACITY));
        footprint.clear();
        let mut checker = Checker::new(stream, &mut footprint, &[]);
        let outcome = bind(&mut checker).and_then(|args| checker.finish().map(|()| args));
        let _ = SPARE.try_with(|spare| spare.set(Some(footprint)));
        outcome
    }

    /// For an object that keeps its own `footprint`, and clears it at the start of each call.
    #[inline(always)]
    pub fn new(stream: &'a Stream, footprint: &'a mut Footprint, names: &'a [String]) -> Self {
        Self { stream, footprint, names }
    }

    /// Checks a floating-point input. One that is `None` gives [`Operand::ABSENT`].
    pub fn read<'t>(
        &mut self,
        label: impl Into<Label>,
        tensor: impl Into<MaybeTensor<'t>>,
        types: impl Into<Types>,
        len: impl Into<Len>,
    ) -> Result<Operand> {
        let Some(tensor) = tensor.into().0 else { return Ok(Operand::ABSENT) };
        self.tensor(label.into(), tensor, types.into(), len.into(), Access::Read)
    }

    /// Checks a floating-point output. One that is `None` gives [`Operand::ABSENT`].
    pub fn write<'t>(
        &mut self,
        label: impl Into<Label>,
        tensor: impl Into<MaybeTensorMut<'t>>,
        types: impl Into<Types>,
        len: impl Into<Len>,
    ) -> Result<Operand> {
        let Some(tensor) = tensor.into().0 else { return Ok(Operand::ABSENT) };
        self.tensor(label.into(), tensor.0, types.into(), len.into(), Access::Write)
    }

    /// Allows an `input` to be exactly the same elements as an `output`, both already checked, for
    /// a kernel that reads each element before it writes it. Any other overlap is still refused.
    pub fn may_alias(&mut self, input: Operand, output: Operand) {
        if input == output {
            self.footprint.forget_read_under_write(input.address());
        }
    }

    /// Checks an input whose type is known at compile time, such as labels or a flag.
    pub fn input<T: Element>(
        &mut self,
        label: impl Into<Label>,
        view: View<'_, T>,
        len: impl Into<Len>,
    ) -> Result<Ptr<T>> {
        self.region(label.into(), view.region, len.into(), Access::Read)
    }

    /// Checks an output whose type is known at compile time.
    pub fn output<T: Element>(
        &mut self,
        label: impl Into<Label>,
        view: ViewMut<'_, T>,
        len: impl Into<Len>,
    ) -> Result<Ptr<T>> {
        self.region(label.into(), view.region(), len.into(), Access::Write)
    }

    /// Checks that `scratch` has [`scratch_bytes`] for `needed`, and returns the start of `needed`
    /// bytes inside it that is aligned to 256.
    pub fn scratch(&mut self, scratch: ViewMut<'_, u8>, needed: usize) -> Result<Ptr<u8>> {
        let start = self.output("scratch", scratch, Len::AtLeast(scratch_bytes(needed)))?;
        Ok(Ptr::new(start.address().next_multiple_of(SCRATCH_ALIGNMENT as u64)))
    }

    /// Checks a floating-point tensor for either kind of access.
    #[inline(always)]
    pub fn tensor(
        &mut self,
        label: Label,
        tensor: TensorRef<'_>,
        types: Types,
        len: Len,
        access: Access,
    ) -> Result<Operand> {
        let Some(format) = tensor.dtype().format().filter(|_| types.admits(tensor.dtype())) else {
            let (found, expected) = (tensor.dtype(), types.describe());
            return Err(Error::WrongType { tensor: self.describe(label), found, expected });
        };
        if !tensor.contiguous {
            return Err(Error::NotContiguous { tensor: self.describe(label) });
        }
        Ok(Operand::new(self.region(label, tensor.region, len, access)?, format))
    }

    /// What an error calls the tensor with this label.
    pub fn describe(&self, label: impl Into<Label>) -> String {
        label.into().describe(self.names)
    }

    /// Fails if any output overlaps anything else.
    pub fn finish(&mut self) -> Result<()> {
        self.footprint.check_overlap(self.names)
    }

    #[inline(always)]
    fn region<T>(
        &mut self,
        label: Label,
        region: Region<'_>,
        len: Len,
        access: Access,
    ) -> Result<Ptr<T>> {
        let (used, long_enough) = len.compare(region.len);
        if !region.suits(self.stream) || !long_enough {
            return Err(wrong_place_or_length(self.stream, self.describe(label), region, used));
        }
        match region.owner {
            Owner::Library(allocation) => self.stream.retain(allocation),
            Owner::Foreign(_) | Owner::Lent(_) => self.footprint.distrust_borrows(),
        }
        self.footprint.add(label, region.address, used * region.dtype.size(), access);
        Ok(Ptr::new(region.address))
    }
}

#[cold]
fn wrong_place_or_length(
    stream: &Stream,
    tensor: String,
    region: Region<'_>,
    expected: usize,
) -> Error {
    let place = region.require_suits(stream, &tensor);
    place.err().unwrap_or(Error::LengthMismatch { tensor, found: region.len, expected })
}
