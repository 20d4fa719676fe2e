//! Sixteen bytes of a matrix's row: what a thread moves at once.

use core::array::from_fn;
use core::marker::PhantomData;

use crate::abi::{CELL_BYTES, Format, Matrix, Operand, Ptr};
use crate::collective::pack::Pack;
use crate::device::{Reuse, global, shared};
use crate::rules::{Real, Stored};

/// A cell's values. Those past [`Cell::LANES`] mean nothing, and cost nothing.
pub type Values<T> = [<T as Stored>::Real; 8];

pub struct Cell<T>([u32; 4], PhantomData<T>);

impl<T> Clone for Cell<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Cell<T> {}

/// Evaluates `$body` with `$pack` as the [`Pack`] that holds a cell of `T`.
macro_rules! with_pack {
    (|$pack:ident| $body:expr) => {
        match Self::LANES {
            8 => with_pack!(8, $pack, $body),
            4 => with_pack!(4, $pack, $body),
            _ => with_pack!(2, $pack, $body),
        }
    };
    ($lanes:literal, $pack:ident, $body:expr) => {{
        type $pack = Pack<$lanes>;
        $body
    }};
}

impl<T: Stored> Cell<T> {
    /// The bytes of an element.
    pub const SIZE: u32 = if T::STORED_AS.is_half() { 2 } else { size_of::<T::Real>() as u32 };
    /// Elements in a cell.
    pub const LANES: u32 = CELL_BYTES / Self::SIZE;
    pub const ZERO: Self = Self([0; 4], PhantomData);

    #[inline(always)]
    pub fn values(self) -> Values<T> {
        Pack::from_words(self.0).decode(T::STORED_AS)
    }

    /// Rounds `value(lane)` for each lane.
    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(usize) -> T::Real) -> Self {
        let words = match T::STORED_AS {
            Format::F64 => Pack::<2>::encode(Format::F64, from_fn(value)).words(),
            format => with_pack!(|P| P::encode(format, from_fn(|i| value(i).to_f32())).words()),
        };
        Self(words, PhantomData)
    }

    /// How many lanes of the cell at `[row, column]` the matrix has.
    #[inline(always)]
    pub fn lanes_in(matrix: &Matrix, [row, column]: [u32; 2]) -> u32 {
        if row < matrix.rows { matrix.columns.saturating_sub(column).min(Self::LANES) } else { 0 }
    }

    /// With zeros in all but the first `lanes`.
    #[inline(always)]
    pub fn first(self, lanes: u32) -> Self {
        if lanes == Self::LANES {
            return self;
        }
        let mask = |word: usize| match (lanes * Self::SIZE).saturating_sub(4 * word as u32) {
            0 => 0,
            2 => 0xffff,
            _ => u32::MAX,
        };
        Self(from_fn(|word| self.0[word] & mask(word)), PhantomData)
    }

    /// Reads from `[row, column]` on, where `column` is a multiple of [`Self::LANES`]. Outside the
    /// matrix it gives zeros.
    ///
    /// # Safety
    /// The matrix is live and of `T`, and no other thread is writing the cell.
    #[inline(always)]
    pub unsafe fn load(matrix: &Matrix, at: [u32; 2]) -> Self {
        let (address, lanes) =
            (matrix.address_of(at[0], at[1], Self::SIZE), Self::lanes_in(matrix, at));
        // SAFETY: the caller's conditions. Only lanes inside the matrix are read.
        let words = unsafe {
            if lanes == Self::LANES && matrix.is_aligned() {
                Self::load_aligned(address).0
            } else if lanes != 0 {
                with_pack!(|P| P::load_lanes(Self::operand(address), 0, 0..lanes).words())
            } else {
                [0; 4]
            }
        };
        Self(words, PhantomData)
    }

    /// Writes the lanes that are inside the matrix.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other thread is reading the cell.
    #[inline(always)]
    pub unsafe fn store(self, matrix: &Matrix, at: [u32; 2]) {
        let (address, lanes) =
            (matrix.address_of(at[0], at[1], Self::SIZE), Self::lanes_in(matrix, at));
        // SAFETY: the caller's conditions. Only lanes inside the matrix are written.
        unsafe {
            if lanes == Self::LANES && matrix.is_aligned() {
                self.store_aligned(address, Reuse::Soon);
            } else if lanes != 0 {
                with_pack!(|P| P::from_words(self.0).store_lanes(
                    Self::operand(address),
                    0,
                    0..lanes
                ));
            }
        }
    }

    /// # Safety
    /// As for [`global::load`], of 16 bytes.
    #[inline(always)]
    pub unsafe fn load_aligned(address: u64) -> Self {
        // SAFETY: the caller's conditions.
        Self(unsafe { global::load(address, 16, Reuse::Soon) }, PhantomData)
    }

    /// # Safety
    /// As for [`global::store`], of 16 bytes.
    #[inline(always)]
    pub unsafe fn store_aligned(self, address: u64, reuse: Reuse) {
        // SAFETY: the caller's conditions.
        unsafe {
            match reuse {
                Reuse::Never => global::store(address, 16, self.0),
                _ => global::store_cached(address, 16, self.0),
            }
        }
    }

    #[inline(always)]
    fn operand(address: u64) -> Operand {
        Operand::new(Ptr::new(address), T::STORED_AS)
    }

    /// # Safety
    /// As for [`shared::load_wide`].
    #[inline(always)]
    pub unsafe fn load_shared(offset: u32) -> Self {
        // SAFETY: the caller's conditions.
        Self(unsafe { shared::load_wide(offset) }, PhantomData)
    }

    /// # Safety
    /// As for [`shared::store_wide`].
    #[inline(always)]
    pub unsafe fn store_shared(self, offset: u32) {
        // SAFETY: the caller's conditions.
        unsafe { shared::store_wide(offset, self.0) }
    }
}
