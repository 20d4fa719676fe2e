//! Reads a [`Strip`] of one or two tensors into registers, and writes results in its place.

use core::ops::Range;

use super::pack::Pack;
use super::strip::Strip;
use crate::abi::{Format, Operand};
use crate::device::{Reuse, global};
use crate::rules::Stored;

/// What a thread keeps in registers: both inputs of each held pack, as they are stored.
pub type Held<const N: usize, const PACKS: usize> = [[Pack<N>; 2]; PACKS];

/// One pack of both inputs, decoded. An unused input is zeros, and so is whatever lies outside the
/// strip's run.
pub type Values<R, const N: usize> = [[R; N]; 2];

/// Where one of a strip's packs lies.
pub struct Place<const N: usize> {
    /// Its number in the strip.
    pub pack: u32,
    /// The index of its first element in the tensor.
    pub index: u64,
    /// Those of its elements that lie in the strip's run.
    pub elements: Range<u32>,
    /// Whether it is whole and aligned. This is a constant wherever it is tested.
    is_held: bool,
}

impl<const N: usize> Place<N> {
    #[cfg_attr(gpu, inline(always))]
    fn held(pack: usize, index: u64) -> Self {
        Self { pack: pack as u32, index, elements: 0..N as u32, is_held: true }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn has(&self, element: usize) -> bool {
        self.elements.contains(&(element as u32))
    }

    /// Reads as many elements of another tensor, from `index` on. That tensor is stored as `S` or as
    /// `f32`, and gives zeros if it is absent.
    ///
    /// # Safety
    /// Those elements are live, nothing is writing them, and they are aligned if the strip is.
    #[cfg_attr(gpu, inline(always))]
    #[cfg_attr(not(feature = "layers"), allow(dead_code))]
    pub unsafe fn read<S: Stored<Real = f32>>(&self, tensor: Operand, index: u64) -> [f32; N] {
        // SAFETY: the caller's conditions.
        let read_as = |format: Format| unsafe {
            let size = if format.is_half() { 2 } else { 4 };
            if self.is_held {
                return Pack::<N>::load_reusing(tensor, index, size, Reuse::Soon).decode(format);
            }
            core::array::from_fn(|i| match self.has(i) {
                true => Pack::<1>::load_sized(tensor, index + i as u64, size).decode(format)[0],
                false => 0.0,
            })
        };
        if !tensor.is_present() {
            [0.0; N]
        } else if S::STORED_AS.is_half() && tensor.format().is_half() {
            read_as(S::STORED_AS)
        } else {
            read_as(Format::F32)
        }
    }

    /// Writes those of the pack's elements that are in `own`.
    ///
    /// # Safety
    /// `tensor` is laid out and aligned like the strip's, and no other thread uses those elements.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write(&self, tensor: Operand, pack: Pack<N>, own: Range<u32>) {
        let (own, index) =
            (own.start.max(self.elements.start)..own.end.min(self.elements.end), self.index);
        // SAFETY: the caller's conditions, and only a held pack is stored in one access.
        unsafe {
            if self.is_held && own == (0..N as u32) {
                pack.store_wide(tensor, index)
            } else {
                pack.store_elements(tensor, index, own)
            }
        }
    }
}

/// The tensors that strips run along, all stored as `S`, with `N` elements in 16 bytes.
///
/// For every unsafe method: the tensors are live, and the strip's run lies within them. The strip is
/// aligned only if they are, and no other thread writes its part of the inputs.
pub trait StripTensors<S: Stored, const N: usize> {
    /// 1 or 2.
    const INPUTS: usize;

    /// This is called at each use, so an address need not stay in registers that the data needs.
    fn inputs(&self) -> [Operand; 2];

    /// Absent if no results are wanted.
    fn output(&self) -> Operand;

    /// Starts reading the held packs of `strip`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load<const PACKS: usize>(
        &self,
        strip: &Strip<N, PACKS>,
        reuse: Reuse,
    ) -> Held<N, PACKS> {
        let inputs = self.inputs();
        let load_all = |reuse| {
            let mut held = [[Pack::ZERO; 2]; PACKS];
            strip.for_held(|pack, index| {
                for input in 0..Self::INPUTS {
                    // SAFETY: the trait's conditions, and a held pack is whole and aligned.
                    held[pack][input] = unsafe { Pack::load_wide(inputs[input], index, reuse) };
                }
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

    /// Reads each loose pack of `strip`, and shows it to `visit`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn for_loose<const PACKS: usize>(
        &self,
        strip: &Strip<N, PACKS>,
        mut visit: impl FnMut(&Place<N>, Values<S::Real, N>),
    ) {
        strip.for_loose(|pack, index, elements| {
            let (inputs, mut packs) = (self.inputs(), [Pack::ZERO; 2]);
            for input in 0..Self::INPUTS {
                // SAFETY: the trait's conditions, and these elements are inside the run.
                packs[input] =
                    unsafe { Pack::load_elements(inputs[input], index, elements.clone()) };
            }
            visit(&Place { pack, index, elements, is_held: false }, decode::<S, N>(packs));
        });
    }

    /// Reads `strip`, shows each pack to `absorb`, and keeps the held ones. `while_loading` runs
    /// while their loads are in flight.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn scan<const PACKS: usize, T>(
        &self,
        strip: &Strip<N, PACKS>,
        reuse: Reuse,
        while_loading: impl FnOnce() -> T,
        mut absorb: impl FnMut(&Place<N>, Values<S::Real, N>),
    ) -> (Held<N, PACKS>, T) {
        // SAFETY: the trait's conditions. Loose packs go first, while registers are free.
        let held = unsafe {
            self.for_loose(strip, &mut absorb);
            self.load(strip, reuse)
        };
        let (result, strip) = (while_loading(), strip.afresh());
        strip.for_held(|pack, index| absorb(&Place::held(pack, index), decode::<S, N>(held[pack])));
        (held, result)
    }

    /// Like [`Self::scan`], but keeps nothing, and shows `absorb` zeros for the packs that are not
    /// held. With a condition on each pack, ptxas would wait for one load before it starts the next.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn skim<const PACKS: usize>(
        &self,
        strip: &Strip<N, PACKS>,
        reuse: Reuse,
        mut absorb: impl FnMut(Values<S::Real, N>),
    ) {
        // SAFETY: the trait's conditions.
        let held = unsafe {
            self.for_loose(strip, |_, values| absorb(values));
            self.load(strip, reuse)
        };
        for pack in 0..PACKS {
            absorb(decode::<S, N>(held[pack]));
        }
    }

    /// Writes the `results` of each pack to the output, but only its elements in `own`.
    ///
    /// # Safety
    /// Also, `held` was read from `strip`, and no other thread uses those elements of the output.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn apply<const PACKS: usize>(
        &self,
        held: &Held<N, PACKS>,
        strip: &Strip<N, PACKS>,
        own: Range<u32>,
        results: impl Fn(&Place<N>, Values<S::Real, N>) -> [S::Real; N],
    ) {
        let (output, strip) = (self.output(), strip.afresh());
        if !output.is_present() {
            return;
        }
        // SAFETY: the caller's conditions.
        let write = |place: &Place<N>, values| unsafe {
            place.write(output, Pack::encode(S::STORED_AS, results(place, values)), own.clone());
        };
        strip.for_held(|pack, index| write(&Place::held(pack, index), decode::<S, N>(held[pack])));
        // SAFETY: the trait's conditions.
        unsafe { self.for_loose(&strip, write) };
    }

    /// Prefetches cache line number `line` of the `len` elements from `start`, if they reach it.
    #[cfg_attr(gpu, inline(always))]
    fn prefetch(&self, start: u64, len: u32, line: u32) {
        let (inputs, offset) = (self.inputs(), line * 8 * N as u32);
        if offset < len {
            for input in 0..Self::INPUTS {
                let bytes = (start + u64::from(offset)) * (16 / N) as u64;
                global::prefetch(inputs[input].address() + bytes);
            }
        }
    }
}

/// The values of one pack of both inputs.
#[cfg_attr(gpu, inline(always))]
pub fn decode<S: Stored, const N: usize>([first, second]: [Pack<N>; 2]) -> Values<S::Real, N> {
    [first.afresh().decode(S::STORED_AS), second.afresh().decode(S::STORED_AS)]
}

/// Tensors whose addresses are in the kernel's argument.
pub struct Operands<const INPUTS: usize> {
    pub inputs: [Operand; 2],
    pub output: Operand,
}

impl<S: Stored, const N: usize, const INPUTS: usize> StripTensors<S, N> for Operands<INPUTS> {
    const INPUTS: usize = INPUTS;

    #[cfg_attr(gpu, inline(always))]
    fn inputs(&self) -> [Operand; 2] {
        self.inputs
    }

    #[cfg_attr(gpu, inline(always))]
    fn output(&self) -> Operand {
        self.output
    }
}
