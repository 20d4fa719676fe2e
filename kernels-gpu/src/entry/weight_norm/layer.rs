//! A block's view of its layer: all that it reads and writes in global memory.

use core::marker::PhantomData;
use core::ops::Range;

use crate::abi::{Column, Members, Operand, WeightNormArgs, WeightTensors};
use crate::collective::pack::Pack;
use crate::collective::strip::Strip;
use crate::device::{Reuse, global, thread};
use crate::rules::weight_norm::{Factors, Pass};
use crate::rules::{Real, Stored};

/// What a thread keeps on chip: `v` and, going backward, `dw` of each held pack.
pub type Held<const N: usize, const PACKS: usize> = [[Pack<N>; 2]; PACKS];

/// A slice's gain and saved norm, as they were loaded.
pub type SliceInputs = [Pack<1>; 2];

/// Where the addresses are. They are fetched at each use, because the data needs the registers.
#[derive(Clone, Copy)]
enum Source<'a> {
    Argument(&'a WeightTensors<Operand>),
    Table(&'a WeightTensors<Column>, u32),
}

/// Exists only in a launch for which the contract holds.
pub struct Layer<'a, S, const N: usize, const BACKWARD: bool> {
    source: Source<'a>,
    epsilon: &'a f64,
    stored: PhantomData<S>,
}

impl<'a, R: Real, S: Stored<Real = R>, const N: usize, const BACKWARD: bool>
    Layer<'a, S, N, BACKWARD>
{
    /// Layer `index` of the table.
    ///
    /// # Safety
    /// The contract holds for `args`, whose work includes that layer.
    #[inline(always)]
    pub unsafe fn in_table<Work>(args: &'a WeightNormArgs<Work>, index: u32) -> Self {
        Self {
            source: Source::Table(&args.columns, index),
            epsilon: &args.epsilon,
            stored: PhantomData,
        }
    }

    /// # Safety
    /// The contract holds for `args`, whose work has these `tensors`.
    #[inline(always)]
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
    #[inline(always)]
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

    #[inline(always)]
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
    #[inline(always)]
    pub fn is_aligned(&self) -> bool {
        let WeightTensors { v, dw, out, .. } = self.tensors();
        Pack::<N>::are_aligned::<R, 3>([v, if BACKWARD { dw } else { v }, out])
    }

    /// Reads a pack of each input with `read`.
    #[inline(always)]
    fn inputs(tensors: &WeightTensors<Operand>, read: impl Fn(Operand) -> Pack<N>) -> [Pack<N>; 2] {
        [read(tensors.v), if BACKWARD { read(tensors.dw) } else { Pack::ZERO }]
    }

    /// Starts reading the held packs of `strip`.
    ///
    /// # Safety
    /// The strip's run lies within the layer, and its alignment is [`Self::is_aligned`].
    #[inline(always)]
    pub unsafe fn load<const PACKS: usize>(
        &self,
        strip: &Strip<N, PACKS>,
        reuse: Reuse,
    ) -> Held<N, PACKS> {
        let tensors = self.tensors();
        let load_all = |reuse| {
            let mut held = [[Pack::ZERO; 2]; PACKS];
            strip.for_held(|pack, index| {
                // SAFETY: the caller's conditions, and a held pack is whole and aligned.
                held[pack] = Self::inputs(&tensors, |tensor| unsafe {
                    Pack::load_wide(tensor, index, reuse)
                });
            });
            held
        };
        // One branch, rather than one for each load.
        match reuse {
            Reuse::Never => load_all(Reuse::Never),
            Reuse::Soon => load_all(Reuse::Soon),
            Reuse::Nearby => load_all(Reuse::Nearby),
        }
    }

    #[inline(always)]
    fn decode([v, dw]: [Pack<N>; 2]) -> [[R; N]; 2] {
        [v.afresh().decode(S::STORED_AS), dw.afresh().decode(S::STORED_AS)]
    }

    /// Calls `visit` with the number, first element, lanes, `v` and `dw` of each loose pack.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    unsafe fn for_loose<const PACKS: usize>(
        &self,
        strip: &Strip<N, PACKS>,
        mut visit: impl FnMut(u32, u64, Range<u32>, [[R; N]; 2]),
    ) {
        strip.for_loose(|pack, index, lanes| {
            // SAFETY: the caller's conditions, and these lanes are inside the run.
            let read = |tensor| unsafe { Pack::load_lanes(tensor, index, lanes.clone()) };
            visit(pack, index, lanes.clone(), Self::decode(Self::inputs(&self.tensors(), read)));
        });
    }

    /// Reads `strip` and keeps it, calling `absorb` with the pack, lane, `v` and `dw` of each
    /// element; cut lanes give zeros. `meanwhile` runs while the loads are in flight.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    pub unsafe fn scan<const PACKS: usize, T>(
        &self,
        strip: &Strip<N, PACKS>,
        reuse: Reuse,
        meanwhile: impl FnOnce() -> T,
        mut absorb: impl FnMut(u32, usize, R, R),
    ) -> (Held<N, PACKS>, T) {
        // SAFETY: the caller's conditions. Loose packs go first, while registers are free.
        let held = unsafe {
            self.for_loose(strip, |pack, _, _, values| Self::by_lane(pack, values, &mut absorb));
            self.load(strip, reuse)
        };
        let result = meanwhile();
        strip.for_held(|pack, _| Self::by_lane(pack as u32, Self::decode(held[pack]), &mut absorb));
        (held, result)
    }

    /// Like [`Self::scan`], for a strip that another block will read again. Packs that are not
    /// there give zeros: with a condition on each, ptxas waits for one load before the next.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    pub unsafe fn skim<const PACKS: usize>(
        &self,
        strip: &Strip<N, PACKS>,
        reuse: Reuse,
        mut absorb: impl FnMut(u32, usize, R, R),
    ) {
        // SAFETY: the caller's conditions.
        let held = unsafe {
            self.for_loose(strip, |pack, _, _, values| Self::by_lane(pack, values, &mut absorb));
            self.load(strip, reuse)
        };
        for pack in 0..PACKS {
            Self::by_lane(pack as u32, Self::decode(held[pack]), &mut absorb);
        }
    }

    #[inline(always)]
    fn by_lane(pack: u32, [v, dw]: [[R; N]; 2], absorb: &mut impl FnMut(u32, usize, R, R)) {
        for lane in 0..N {
            absorb(pack, lane, v[lane], dw[lane]);
        }
    }

    /// Writes `w` or `dv` for `own` lanes of each pack, given the factors of each pack and lane.
    ///
    /// # Safety
    /// As for [`Self::load`], which gave `held`, and no other thread has those lanes' elements.
    #[inline(always)]
    pub unsafe fn apply<const PACKS: usize>(
        &self,
        held: &Held<N, PACKS>,
        strip: &Strip<N, PACKS>,
        own: Range<u32>,
        factors: impl Fn(u32, usize) -> Factors<R>,
    ) {
        let (out, strip) = (self.tensors().out, strip.afresh());
        if !out.is_present() {
            return;
        }
        let results = |pack, [v, dw]: [[R; N]; 2]| {
            let result = |lane| Pass::<BACKWARD>::apply(factors(pack, lane), v[lane], dw[lane]);
            Pack::<N>::encode(S::STORED_AS, core::array::from_fn(result))
        };
        // SAFETY: the caller's conditions. Only a held pack, which is aligned, is stored wide.
        unsafe {
            strip.for_held(|pack, index| match results(pack as u32, Self::decode(held[pack])) {
                results if own == (0..N as u32) => results.store_wide(out, index),
                results => results.store_lanes(out, index, own.clone()),
            });
            self.for_loose(&strip, |pack, index, lanes, values| {
                results(pack, values).store_lanes(
                    out,
                    index,
                    own.start.max(lanes.start)..own.end.min(lanes.end),
                );
            });
        }
    }

    /// Starts caching line number `line` of the `len` elements from `start`, if they have it.
    #[inline(always)]
    pub fn prefetch(&self, start: u64, len: u32, line: u32) {
        let (tensors, offset) = (self.tensors(), line * 8 * N as u32);
        let bytes = (start + u64::from(offset)) * (16 / N) as u64;
        if offset < len {
            global::prefetch(tensors.v.address() + bytes);
            if BACKWARD {
                global::prefetch(tensors.dw.address() + bytes);
            }
        }
    }

    /// Starts reading a slice's gain and saved norm.
    ///
    /// # Safety
    /// The layer has this slice.
    #[inline(always)]
    pub unsafe fn load_slice(&self, slice: u64) -> SliceInputs {
        let WeightTensors { gain, norms, .. } = self.tensors();
        let norms = if BACKWARD { norms } else { Operand::ABSENT };
        // SAFETY: the caller's condition; single elements are always aligned.
        unsafe { [Pack::load::<R>(gain, slice), Pack::load::<R>(norms, slice)] }
    }

    /// The gain and the saved norm.
    #[inline(always)]
    pub fn decode_slice([gain, norm]: SliceInputs) -> [R; 2] {
        [gain.decode(S::STORED_AS)[0], norm.decode(R::FORMAT)[0]]
    }

    /// A slice's factors. If there is a slice to `publish`, also writes its norm or `dg`.
    ///
    /// # Safety
    /// The layer has that slice, and no other thread publishes it.
    #[inline(always)]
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
