//! Sixteen bytes of a matrix's row: what a thread moves with one vectorised access.

use core::array::from_fn;
use core::marker::PhantomData;

use crate::abi::{Format, Matrix, Operand, Ptr, VECTOR_BYTES};
use crate::collective::pack::Pack;
use crate::device::{Reuse, global, shared};
use crate::rules::{Real, Stored};

/// A vector's elements, decoded. Those past [`Vector::LEN`] are never used, and take no registers.
pub type Values<T> = [<T as Stored>::Real; 8];

/// Elements of type `T`, as they are stored.
pub struct Vector<T>([u32; 4], PhantomData<T>);

impl<T> Clone for Vector<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Vector<T> {}

/// Evaluates `$body` with `$pack` as the [`Pack`] that holds a vector of `T`.
macro_rules! with_pack {
    (|$pack:ident| $body:expr) => {
        match Self::LEN {
            8 => with_pack!(8, $pack, $body),
            4 => with_pack!(4, $pack, $body),
            _ => with_pack!(2, $pack, $body),
        }
    };
    ($len:literal, $pack:ident, $body:expr) => {{
        type $pack = Pack<$len>;
        $body
    }};
}

impl<T: Stored> Vector<T> {
    /// The bytes of an element.
    pub const SIZE: u32 = T::STORED_AS.size();
    /// Elements in a vector.
    pub const LEN: u32 = VECTOR_BYTES / Self::SIZE;
    pub const ZERO: Self = Self([0; 4], PhantomData);

    #[cfg_attr(gpu, inline(always))]
    pub fn from_words(words: [u32; 4]) -> Self {
        Self(words, PhantomData)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn words(self) -> [u32; 4] {
        self.0
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn values(self) -> Values<T> {
        Pack::from_words(self.0).decode(T::STORED_AS)
    }

    /// Rounds `value(i)` for each element `i`.
    #[cfg_attr(gpu, inline(always))]
    pub fn from_fn(mut value: impl FnMut(usize) -> T::Real) -> Self {
        // Not `array::from_fn`, which the compiler does not inline on a branch that it thinks rare.
        let mut values = [T::Real::ZERO; 8];
        for i in 0..Self::LEN as usize {
            values[i] = value(i);
        }
        let words = match T::STORED_AS {
            Format::F64 => Pack::encode(Format::F64, [values[0], values[1]]).words(),
            format => with_pack!(|P| P::encode(format, from_fn(|i| values[i].to_f32())).words()),
        };
        Self(words, PhantomData)
    }

    /// How many elements of the vector at `[row, column]` the matrix has.
    #[cfg_attr(gpu, inline(always))]
    pub fn len_in(matrix: &Matrix, [row, column]: [u32; 2]) -> u32 {
        if row < matrix.rows { matrix.columns.saturating_sub(column).min(Self::LEN) } else { 0 }
    }

    /// With zeros in all but the first `len` elements.
    #[cfg_attr(gpu, inline(always))]
    pub fn first(self, len: u32) -> Self {
        if len == Self::LEN {
            return self;
        }
        let mask = |word: usize| match (len * Self::SIZE).saturating_sub(4 * word as u32) {
            0 => 0,
            2 => 0xffff,
            _ => u32::MAX,
        };
        Self(from_fn(|word| self.0[word] & mask(word)), PhantomData)
    }

    /// Reads from `[row, column]` on, where `column` is a multiple of [`Self::LEN`]. Outside the
    /// matrix it gives zeros.
    ///
    /// # Safety
    /// The matrix is live and of `T`, and no other thread is writing the vector.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(matrix: &Matrix, at: [u32; 2]) -> Self {
        let (address, len) =
            (matrix.address_of(at[0], at[1], Self::SIZE), Self::len_in(matrix, at));
        // SAFETY: the caller's conditions. Only elements inside the matrix are read.
        let words = unsafe {
            if len == Self::LEN && matrix.is_aligned() {
                Self::load_aligned(address).0
            } else if len != 0 {
                with_pack!(|P| P::load_elements(Self::operand(address), 0, 0..len).words())
            } else {
                [0; 4]
            }
        };
        Self(words, PhantomData)
    }

    /// Writes the elements that are inside the matrix.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other thread is reading the vector.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(self, matrix: &Matrix, at: [u32; 2]) {
        let (address, len) =
            (matrix.address_of(at[0], at[1], Self::SIZE), Self::len_in(matrix, at));
        // SAFETY: the caller's conditions. Only elements inside the matrix are written.
        unsafe {
            if len == Self::LEN && matrix.is_aligned() {
                self.store_aligned(address, Reuse::Soon);
            } else if len != 0 {
                with_pack!(|P| P::from_words(self.0).store_elements(
                    Self::operand(address),
                    0,
                    0..len
                ));
            }
        }
    }

    /// # Safety
    /// As for [`global::load`], of 16 bytes.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_aligned(address: u64) -> Self {
        // SAFETY: the caller's conditions.
        Self(unsafe { global::load(address, 16, Reuse::Soon) }, PhantomData)
    }

    /// # Safety
    /// As for [`global::store`], of 16 bytes.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_aligned(self, address: u64, reuse: Reuse) {
        // SAFETY: the caller's conditions.
        unsafe {
            match reuse {
                Reuse::Never => global::store(address, 16, self.0),
                _ => global::store_cached(address, 16, self.0),
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn operand(address: u64) -> Operand {
        Operand::new(Ptr::new(address), T::STORED_AS)
    }

    /// # Safety
    /// As for [`shared::load_wide`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_shared(offset: u32) -> Self {
        // SAFETY: the caller's conditions.
        Self(unsafe { shared::load_wide(offset) }, PhantomData)
    }

    /// # Safety
    /// As for [`shared::store_wide`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_shared(self, offset: u32) {
        // SAFETY: the caller's conditions.
        unsafe { shared::store_wide(offset, self.0) }
    }
}
