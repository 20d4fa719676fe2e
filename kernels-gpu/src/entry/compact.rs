//! The update of `bf16` parameters with compact state: decode, apply the same rule, encode.

use super::tuning::{Bf16MomentsTiling, EightBitTiling, UpdateTiling};
use super::update::{Average, Tensor};
use crate::abi::{CompactArgs, Format, Operand};
use crate::collective::chunk::{PackWork, Place, Tiling};
use crate::collective::pack::Pack;
use crate::collective::reduce;
use crate::device::convert::unpack_bf16;
use crate::device::thread;
use crate::rules::compact::{BLOCK_LEN, Compact, Floor};
use crate::rules::random::Generator;
use crate::rules::state::{MAX_STATES, Sign};
use crate::rules::{Element, Rule};

/// [`Compact::Remainder`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn remainder<Step: Rule<Real = f32>, const AVERAGE: bool>(args: &CompactArgs<Step>) {
    // SAFETY: the contract.
    unsafe { update::<Step, AVERAGE, _, _, _>(args, Compact::Remainder, UpdateTiling {}) }
}

/// [`Compact::Bf16Moments`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn bf16_moments<Step: Rule<Real = f32>, const AVERAGE: bool>(args: &CompactArgs<Step>) {
    // SAFETY: the contract.
    unsafe { update::<Step, AVERAGE, _, _, _>(args, Compact::Bf16Moments, Bf16MomentsTiling {}) }
}

/// [`Compact::EightBit`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn eight_bit<Step: Rule<Real = f32>, const AVERAGE: bool>(args: &CompactArgs<Step>) {
    // SAFETY: the contract.
    unsafe { update::<Step, AVERAGE, _, _, _>(args, Compact::EightBit, EightBitTiling {}) }
}

/// # Safety
/// The contract holds for `args`, whose state is in `format`, and the launch has this tiling.
#[cfg_attr(gpu, inline(always))]
unsafe fn update<
    Step: Rule<Real = f32>,
    const AVERAGE: bool,
    const THREADS: u32,
    const N: usize,
    const PACKS: usize,
>(
    args: &CompactArgs<Step>,
    format: Compact,
    _: Tiling<THREADS, N, PACKS>,
) {
    // SAFETY: the contract gives this block its span, in columns that cover it. All its threads
    // take the same branches.
    unsafe {
        let span = Tiling::<THREADS, N, PACKS>::span(args.update.chunks, thread::block_idx_x());
        // These loads come before the early return. After it, they could not start until the
        // loads that decide it had finished, which would cost a second trip to memory.
        let floors = args.floors.read(span.tensor);
        let average = Average::read::<AVERAGE>(&args.update.average, span.tensor);
        let random = Generator::new(args.keys.read(span.tensor), args.counters.read(span.tensor));
        let mut tensor = Tensor::read(&args.update, span.tensor);
        if span.is_empty() || !tensor.step.active {
            return;
        }
        let aligned =
            Pack::<N>::are_aligned::<f32, _>([tensor.copy.known_as(Format::Bf16), tensor.grad]);

        // A full, aligned span with a `bf16` gradient gets its own copy of the code, in which the
        // compiler drops every test of those conditions.
        let usual = tensor.grad.is_present()
            & (tensor.grad.format() == Format::Bf16)
            & tensor.state[0].is_present()
            & tensor.state[Step::LAYOUT.rounded - 1].is_present();
        if usual & aligned & Tiling::<THREADS, N, PACKS>::fills(span) {
            tensor.grad = tensor.grad.known_as(Format::Bf16);
            let work = Work::<Step, N> { format, tensor, floors, average, random, aligned: true };
            Tiling::<THREADS, N, PACKS>::whole_packs(span, &work);
        } else {
            let work = Work::<Step, N> { format, tensor, floors, average, random, aligned };
            Tiling::<THREADS, N, PACKS>::ragged_packs(span, &work);
        }
    }
}

/// One tensor's update, in packs of `N`. Its operands meet the contract.
struct Work<Step: Rule, const N: usize> {
    format: Compact,
    tensor: Tensor<Step>,
    floors: Operand,
    average: Average,
    random: Generator,
    /// Whether the parameter and its gradient are aligned for whole packs. The state always is.
    aligned: bool,
}

#[derive(Clone, Copy)]
struct Loaded<const N: usize> {
    param: Pack<N>,
    grad: Pack<N>,
    grad_format: Format,
    remainder: Pack<N>,
    moments: [Pack<N>; MAX_STATES],
    floors: Pack<1>,
    average: Pack<N>,
}

impl<Step: Rule<Real = f32>, const N: usize> Work<Step, N> {
    /// How many of the rule's states this format can hold. A lossy one holds only those that may
    /// be rounded, and the host refuses settings that need more.
    #[cfg_attr(gpu, inline(always))]
    fn moments(&self) -> usize {
        if self.format == Compact::Remainder {
            Step::LAYOUT.per_element
        } else {
            Step::LAYOUT.rounded
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn has_floors(&self) -> bool {
        self.format == Compact::EightBit && self.tensor.state[0].is_present()
    }

    #[cfg_attr(gpu, inline(always))]
    fn is_wide(&self, place: Place) -> bool {
        self.aligned && place.len == N as u32
    }

    #[cfg_attr(gpu, inline(always))]
    fn decode(&self, loaded: &Loaded<N>, i: usize) -> Element<f32> {
        let remainder = loaded.remainder.codes(self.format.remainder_bytes())[i];
        let floors = unpack_bf16(loaded.floors.codes(4)[0]);
        // A state that the format lacks reads as −∞. That lets the compiler drop AMSGrad's
        // comparison with its maximum, which −∞ never wins.
        let mut state = [f32::NEG_INFINITY; MAX_STATES];
        for which in 0..MAX_STATES {
            if which < self.moments() {
                let code = loaded.moments[which].codes(self.format.moment_bytes())[i];
                let (sign, floor) = (Step::LAYOUT.signs[which], Floor(floors[which % 2]));
                state[which] = self.format.decode(sign, code, floor);
            }
        }
        Element { param: Compact::join(loaded.param.codes(2)[i], remainder), state }
    }

    /// # Safety
    /// `place` is this thread's alone.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_masters(&self, place: Place, masters: [f32; N], noise: [u32; N]) {
        let (Place { index, len }, size) = (place, self.format.remainder_bytes());
        let Tensor { weight: remainder, copy: param, .. } = self.tensor;
        let (mut params, mut remainders) = ([0; N], [0; N]);
        for i in 0..N {
            (params[i], remainders[i]) = self.format.split(masters[i], noise[i]);
        }
        // SAFETY: as for the load.
        unsafe {
            if len != 0 {
                Pack::of_codes(remainders, size).store_sized(remainder, index, size);
            }
            if self.is_wide(place) {
                return Pack::of_codes(params, 2).store_sized(param, index, 2);
            }
            for i in 0..N {
                if (i as u32) < len {
                    Pack::of_codes([params[i]], 2).store_sized(param, index + i as u64, 2);
                }
            }
        }
    }

    /// # Safety
    /// `place` is this thread's alone, and every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_moments(&self, place: Place, moments: [[f32; N]; MAX_STATES], noise: [u32; N]) {
        let (Place { index, len }, size) = (place, self.format.moment_bytes());
        let (state, mut floors) = (self.tensor.state, [Floor(0.0); MAX_STATES]);
        // SAFETY: as for the load. The threads that share a floor have all read the old one
        // before the shuffle that finds the new one, which the first of them then writes.
        unsafe {
            for which in 0..MAX_STATES {
                if which >= self.moments() || !state[which].is_present() {
                    continue;
                }
                let (sign, values) = (Step::LAYOUT.signs[which], moments[which]);
                if self.has_floors() {
                    floors[which] = Self::floor(values, sign);
                }
                let codes: [u32; N] = core::array::from_fn(|i| {
                    self.format.encode(sign, values[i], floors[which], noise[i])
                });
                if len != 0 {
                    Pack::of_codes(codes, size).store_sized(state[which], index, size);
                }
            }
            if self.has_floors() && len != 0 && index.is_multiple_of(BLOCK_LEN as u64) {
                let both = floors[0].0.to_bits() >> 16 | floors[1].0.to_bits();
                let (block, size) = (index / BLOCK_LEN as u64, 2 * self.moments());
                Pack::of_codes([both], 4).store_sized(self.floors, block, size);
            }
        }
    }

    /// The floor of the block that `values` are part of.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn floor(values: [f32; N], sign: Sign) -> Floor {
        let mut largest = values[0].abs();
        for i in 1..N {
            largest = largest.max(values[i].abs());
        }
        // SAFETY: the caller's condition. Neighbouring lanes hold neighbouring packs.
        Floor::under(unsafe { reduce::lanes(largest, (BLOCK_LEN / N) as u32, f32::max) }, sign)
    }
}

impl<Step: Rule<Real = f32>, const N: usize> PackWork for Work<Step, N> {
    type Loaded = Loaded<N>;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, place: Place) -> Loaded<N> {
        let Tensor { grad, weight: remainder, copy: param, state, .. } = self.tensor;
        let Place { index, len } = place;
        let mut loaded = Loaded {
            param: Pack::ZERO,
            grad: Pack::ZERO,
            grad_format: grad.format(),
            remainder: Pack::ZERO,
            moments: [Pack::ZERO; MAX_STATES],
            floors: Pack::ZERO,
            average: Pack::ZERO,
        };
        if len == 0 {
            return loaded;
        }
        // SAFETY: the state has room for whole packs. The caller's tensors are read whole only
        // where they are whole and aligned.
        unsafe {
            loaded.remainder = Pack::load_sized(remainder, index, self.format.remainder_bytes());
            for which in 0..MAX_STATES {
                if which < self.moments() && state[which].is_present() {
                    loaded.moments[which] =
                        Pack::load_sized(state[which], index, self.format.moment_bytes());
                }
            }
            if self.has_floors() {
                loaded.floors =
                    Pack::load_sized(self.floors, index / BLOCK_LEN as u64, 2 * self.moments());
            }
            loaded.average = Pack::load::<f32>(self.average.values, index);
            if self.is_wide(place) {
                loaded.param = Pack::load_sized(param, index, 2);
                loaded.grad = Pack::load::<f32>(grad, index);
                return loaded;
            }
            let (mut params, mut grads) = ([0; N], [0.0; N]);
            for i in 0..N {
                if (i as u32) < len {
                    let index = index + i as u64;
                    [params[i]] = Pack::load_sized(param, index, 2).codes(2);
                    [grads[i]] = Pack::load::<f32>(grad, index).decode::<f32>(grad.format());
                }
            }
            let (param, grad) = (Pack::of_codes(params, 2), Pack::encode(Format::F32, grads));
            Loaded { param, grad, grad_format: Format::F32, ..loaded }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish(&self, place: Place, loaded: Loaded<N>) {
        let (step, grads) = (&self.tensor.step, loaded.grad.decode(loaded.grad_format));
        let (mut masters, mut moments) = ([0.0; N], [[0.0; N]; MAX_STATES]);
        for i in 0..N {
            let new = step.rule.update(self.decode(&loaded, i), step.gradient(grads[i]));
            masters[i] = new.param;
            for which in 0..MAX_STATES {
                // What lies past a tensor's end must not reach its last block's floor.
                moments[which][i] = if (i as u32) < place.len { new.state[which] } else { 0.0 };
            }
        }
        let means = loaded.average.decode::<f32>(Format::F32);
        let means: [f32; N] = core::array::from_fn(|i| self.average.update(means[i], masters[i]));
        let noise = self.random.noise(place.index / N as u64);
        // SAFETY: the caller's conditions.
        unsafe {
            if place.len != 0 {
                Pack::store(self.average.values, place.index, means);
            }
            self.store_masters(place, masters, noise);
            self.store_moments(place, moments, noise);
        }
    }
}
