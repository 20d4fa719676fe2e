//! A block's view of its layer: all that it reads and writes in global memory.

use core::marker::PhantomData;

use crate::abi::{Column, Members, Operand, WeightNormArgs, WeightTensors};
use crate::collective::held::StripTensors;
use crate::collective::pack::Pack;
use crate::device::thread;
use crate::rules::weight_norm::{Factors, Pass};
use crate::rules::{Real, Stored};

/// A slice's gain and saved norm, as they were loaded.
pub type SliceInputs = [Pack<1>; 2];

/// Where the addresses are. They are fetched at each use, because the data needs the registers.
#[derive(Clone, Copy)]
enum Source<'a> {
    Argument(&'a WeightTensors<Operand>),
    Table(&'a WeightTensors<Column>, u32),
}

/// One layer's tensors. Making one is unsafe, so holding one shows that the launch contract holds.
pub struct LayerTensors<'a, S, const N: usize, const BACKWARD: bool> {
    source: Source<'a>,
    epsilon: &'a f64,
    stored: PhantomData<S>,
}

impl<'a, R: Real, S: Stored<Real = R>, const N: usize, const BACKWARD: bool>
    LayerTensors<'a, S, N, BACKWARD>
{
    /// LayerTensors `index` of the table.
    ///
    /// # Safety
    /// The contract holds for `args`, whose work includes that layer.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn in_table<Work>(args: &'a WeightNormArgs<Work>, index: u32) -> Self {
        Self {
            source: Source::Table(&args.columns, index),
            epsilon: &args.epsilon,
            stored: PhantomData,
        }
    }

    /// # Safety
    /// The contract holds for `args`, whose work has these `tensors`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn in_argument<Work>(
        args: &'a WeightNormArgs<Work>,
        tensors: &'a WeightTensors<Operand>,
    ) -> Self {
        Self { source: Source::Argument(tensors), epsilon: &args.epsilon, stored: PhantomData }
    }

    /// This block's layer among `members`, its geometry, and the block's number within it.
    ///
    /// # Safety
    /// The contract holds for `args`, whose work is `members`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of_block<Work, G>(
        args: &'a WeightNormArgs<Work>,
        members: &Members<G>,
    ) -> (Self, &'a G, u32) {
        let block = thread::block_idx_x();
        // SAFETY: the contract gives each block a member, which nothing writes.
        unsafe {
            let member = members.members.borrow(members.member_of.read(block));
            (Self::in_table(args, member.layer), &member.geometry, block - member.first_block)
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn tensors(&self) -> WeightTensors<Operand> {
        let tensors = match self.source {
            Source::Argument(tensors) => *tensors,
            // SAFETY: the contract gives each member an entry in every column.
            Source::Table(columns, layer) => columns.map(|column| unsafe { column.read(layer) }),
        };
        let stored = tensors.map(|tensor| tensor.known_as(S::STORED_AS));
        WeightTensors { norms: tensors.norms.known_as(R::FORMAT), ..stored }
    }

    /// Whether 16-byte accesses are possible.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_aligned(&self) -> bool {
        let WeightTensors { v, dw, out, .. } = self.tensors();
        Pack::<N>::are_aligned::<R, 3>([v, if BACKWARD { dw } else { v }, out])
    }

    /// A function that starts reading a slice's gain and saved norm. It fetches their addresses once,
    /// for all of its calls.
    ///
    /// # Safety
    /// The layer has each slice that the function is given.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn slice_loader(&self) -> impl Fn(u64) -> SliceInputs {
        let WeightTensors { gain, norms, .. } = self.tensors();
        let norms = if BACKWARD { norms } else { Operand::ABSENT };
        // SAFETY: the caller's condition; single elements are always aligned.
        move |slice| unsafe { [Pack::load::<R>(gain, slice), Pack::load::<R>(norms, slice)] }
    }

    /// The gain and the saved norm.
    #[cfg_attr(gpu, inline(always))]
    pub fn decode_slice([gain, norm]: SliceInputs) -> [R; 2] {
        [gain.decode(S::STORED_AS)[0], norm.decode(R::FORMAT)[0]]
    }

    /// A slice's factors. If there is a slice to `publish`, also writes its norm or `dg`.
    ///
    /// # Safety
    /// The layer has that slice, and no other thread publishes it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn settle(&self, sum: R, [gain, norm]: [R; 2], publish: Option<u64>) -> Factors<R> {
        let (factors, result) =
            Pass::<BACKWARD>::settle(sum, gain, norm, R::from_f64(*self.epsilon));
        if let Some(slice) = publish {
            let WeightTensors { gain_out, norms, .. } = self.tensors();
            // SAFETY: the caller's conditions.
            unsafe {
                Pack::store(gain_out, slice, [result]);
                Pack::store(if BACKWARD { Operand::ABSENT } else { norms }, slice, [result]);
            }
        }
        factors
    }
}

/// The inputs are `v` and, going backward, `dw`. The output is `w` or `dv`.
impl<S: Stored, const N: usize, const BACKWARD: bool> StripTensors<S, N>
    for LayerTensors<'_, S, N, BACKWARD>
{
    const INPUTS: usize = if BACKWARD { 2 } else { 1 };

    #[cfg_attr(gpu, inline(always))]
    fn inputs(&self) -> [Operand; 2] {
        let WeightTensors { v, dw, .. } = self.tensors();
        [v, dw]
    }

    #[cfg_attr(gpu, inline(always))]
    fn output(&self) -> Operand {
        self.tensors().out
    }
}
