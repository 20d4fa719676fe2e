//! A warp's share of a product, in the layout of the tensor cores, and its `mma.sync` loop.

use core::array::from_fn;

use super::cell::Cell;
use super::tile::{Tile, moved, swapped_if};
use crate::abi::{CELL_BYTES, Format, Matrix, Product, transposed};
use crate::collective::pack::Pack;
use crate::device::{Reuse, WARP_SIZE, afresh, convert, global, matrix, shared, thread, warp};
use crate::rules::Stored;
use crate::rules::activation::relu_backward;
use crate::shapes::THREADS;

/// `16·M` × `8·N` sums from `corner` of a tile on, which is a multiple of that size. In each 16 × 8
/// of them, a lane holds a pair of neighbours, and the pair 8 rows below.
///
/// Every lane of the warp makes each unsafe call.
pub struct Sums<const M: usize, const N: usize> {
    pub values: [[[f32; 4]; N]; M],
    corner: [u32; 2],
}

impl<const M: usize, const N: usize> Sums<M, N> {
    #[inline(always)]
    pub fn zero(corner: [u32; 2]) -> Self {
        Self { values: [[[0.0; 4]; N]; M], corner }
    }

    /// Where this lane's first pair is in the tile.
    #[inline(always)]
    fn first_pair(&self) -> [u32; 2] {
        let lane = afresh(thread::thread_idx_x()) % WARP_SIZE;
        moved(self.corner, [lane / 4, lane % 4 * 2])
    }

    /// Replaces each of this lane's pairs, given its rows and columns from the first.
    #[inline(always)]
    fn map_pairs(&mut self, mut change: impl FnMut([u32; 2], [f32; 2]) -> [f32; 2]) {
        for n in 0..N {
            for row in 0..2 * M {
                let (four, i) = (&mut self.values[row / 2][n], row % 2 * 2);
                [four[i], four[i + 1]] =
                    change([8 * row as u32, 8 * n as u32], [four[i], four[i + 1]]);
            }
        }
    }

    /// Replaces each of this lane's pairs, given its offset in `tile`.
    #[inline(always)]
    fn map_pairs_in<T: Stored>(
        &mut self,
        tile: &Tile<T>,
        change: impl Fn(u32, [f32; 2]) -> [f32; 2],
    ) {
        let first = self.first_pair();
        self.map_pairs(|at, pair| change(tile.at_from(first, at), pair));
    }

    /// Adds the product of `a` and `b` over the 32 bytes' worth of `k` that is number `slice`.
    /// Returns the squares of `a`.
    ///
    /// # Safety
    /// The tiles are filled, and nothing is writing them.
    #[inline(always)]
    pub unsafe fn multiply<T: Stored, const PRODUCT: Product>(
        &mut self,
        [a, b]: [&Tile<T>; 2],
        slice: u32,
    ) -> [[u32; 4]; M] {
        let [a_transposed, b_transposed] = transposed(PRODUCT);
        let k = slice * 2 * Cell::<T>::LANES;
        // SAFETY: the caller's conditions.
        unsafe {
            let of_a: [_; M] =
                from_fn(|m| squares(a, (self.corner[0], [16 * m as u32, k]), a_transposed, false));
            for pair in 0..N / 2 {
                let of_b = squares(b, (self.corner[1], [16 * pair as u32, k]), b_transposed, true);
                for m in 0..M {
                    for next in 0..2 {
                        let (b, c) = (
                            [of_b[2 * next], of_b[2 * next + 1]],
                            &mut self.values[m][2 * pair + next],
                        );
                        *c = matrix::multiply(T::STORED_AS, of_a[m], b, *c);
                    }
                }
            }
            of_a
        }
    }

    /// Adds its bias to each column.
    #[inline(always)]
    pub unsafe fn add_bias<T: Stored<Real = f32>>(&mut self, bias: &Bias) {
        for n in 0..N {
            for next in 0..2 {
                let holder = 8 * n as u32 % WARP_SIZE + warp::lane_id() % 4 * 2 + next as u32;
                let [held] = Pack::from_words([bias.0[n / 4], 0, 0, 0]).decode::<f32>(T::STORED_AS);
                // SAFETY: the type's condition.
                let value = f32::from_bits(unsafe { warp::shuffle(held.to_bits(), holder) });
                for row in 0..2 * M {
                    self.values[row / 2][n][row % 2 * 2 + next] += value;
                }
            }
        }
    }

    /// Takes the sums as `dy`, and turns them into `dz`, given ReLU's outputs.
    ///
    /// # Safety
    /// The tile is filled, and nothing is writing this warp's part of it.
    #[inline(always)]
    pub unsafe fn relu_backward<T: Stored<Real = f32>>(&mut self, outputs: &Tile<T>) {
        self.map_pairs_in(outputs, |offset, dy| {
            // SAFETY: the caller's conditions.
            let word = unsafe { shared::load(offset) };
            let y: [f32; 2] = Pack::from_words([word, 0, 0, 0]).decode(T::STORED_AS);
            [relu_backward(dy[0], y[0]), relu_backward(dy[1], y[1])]
        });
    }

    /// Rounds the sums to `T` and puts them in `tile`. A half type may go `through_relu`, for free.
    ///
    /// # Safety
    /// No other warp is using that part of the tile.
    #[inline(always)]
    pub unsafe fn stage<T: Stored>(&mut self, tile: &Tile<T>, through_relu: bool) {
        let put = |offset: u32, pair: [f32; 2], words: [u32; 4]| {
            for word in 0..Cell::<T>::SIZE / 2 {
                // SAFETY: the caller's condition, and each pair has one lane.
                unsafe { shared::store(offset + 4 * word, words[word as usize]) };
            }
            pair
        };
        if through_relu {
            self.map_pairs_in(tile, |offset, z| {
                put(offset, z, [convert::pack_relu(T::STORED_AS, z); 4])
            });
        } else {
            self.map_pairs_in(tile, |offset, z| {
                put(offset, z, Pack::encode(T::STORED_AS, z).words())
            });
        }
    }

    /// Writes the sums to a matrix of partial sums, in which the tile starts at `tile_corner`.
    ///
    /// # Safety
    /// The matrix is live, aligned and of `f32`, and no other warp is using that part of it.
    #[inline(always)]
    pub unsafe fn store(&mut self, partials: &Matrix, tile_corner: [u32; 2]) {
        let [top, left] = moved(tile_corner, self.first_pair());
        let rest = Matrix {
            address: partials.address_of(top, left, 4),
            pitch: partials.pitch,
            rows: partials.rows.saturating_sub(top),
            columns: partials.columns.saturating_sub(left),
        };
        self.map_pairs(|[row, column], pair| {
            if row < rest.rows && column < rest.columns {
                let words = Pack::encode(Format::F32, pair).words();
                // SAFETY: the caller's conditions. The pitch has room for a last pair's second half.
                unsafe { global::store_cached(rest.address_of(row, column, 4), 8, words) };
            }
            pair
        });
    }

    /// Writes the sums to memory in an order of their own, which every warp of the block may share.
    ///
    /// # Safety
    /// `area` is live and aligned, has room for the sums of all [`THREADS`], and is the block's.
    #[inline(always)]
    pub unsafe fn park(&self, area: u64) {
        for (i, four) in self.values.as_flattened().iter().enumerate() {
            // SAFETY: the caller's conditions.
            unsafe {
                Cell::<f32>::from_fn(|lane| four[lane]).store_aligned(parking(area, i), Reuse::Soon)
            };
        }
    }

    /// # Safety
    /// As for [`Self::park`], which this thread has called.
    #[inline(always)]
    pub unsafe fn unpark(&mut self, area: u64) {
        for (i, four) in self.values.as_flattened_mut().iter_mut().enumerate() {
            // SAFETY: the caller's conditions.
            let values = unsafe { Cell::<f32>::load_aligned(parking(area, i)) }.values();
            *four = from_fn(|lane| values[lane]);
        }
    }
}

#[inline(always)]
fn parking(area: u64, index: usize) -> u64 {
    area + u64::from(thread::thread_idx_x() * CELL_BYTES)
        + index as u64 * u64::from(THREADS * CELL_BYTES)
}

/// The four squares of an operand that start at `[m or n, k]` = `[first + by[0], by[1]]`. `A` takes
/// them down and then along `k`, and `B` takes them `along_first`.
///
/// # Safety
/// As for [`Sums::multiply`].
#[inline(always)]
unsafe fn squares<T: Stored>(
    tile: &Tile<T>,
    (first, by): (u32, [u32; 2]),
    transposed: bool,
    along_first: bool,
) -> [u32; 4] {
    let lane = warp::lane_id();
    let offset = |square: u32, in_square: [u32; 2]| {
        let [down, along] = swapped_if(along_first, [square % 2, square / 2]);
        let corner = swapped_if(transposed, [first + 8 * down, Cell::<T>::LANES * along]);
        tile.at_from(moved(corner, in_square), swapped_if(transposed, by))
    };
    // SAFETY: the caller's conditions.
    let words = unsafe {
        if transposed && T::STORED_AS == Format::F32 {
            // `ldmatrix` transposes only numbers of 2 bytes.
            from_fn(|square| shared::load(offset(square as u32, [lane % 4, lane / 4])))
        } else {
            matrix::load(offset(lane / 8, [lane % 8, 0]), transposed)
        }
    };
    if T::STORED_AS == Format::F32 { words.map(matrix::round_to_tf32) } else { words }
}

/// The bias of a warp's columns, as stored. Lane `l` holds that of columns `l`, `l + 32` and so on.
/// It is read before the main loop, which hides the wait.
pub struct Bias([u32; 8]);

impl Bias {
    /// Starts reading the bias of `8·eights` columns from `first` on. An absent one gives zeros.
    ///
    /// # Safety
    /// `bias` is live and of `T`, and nothing is writing it.
    #[inline(always)]
    pub unsafe fn load<T: Stored>(bias: &Matrix, first: u32, eights: usize) -> Self {
        let size = Cell::<T>::SIZE;
        Self(from_fn(|i| match first + i as u32 * WARP_SIZE + warp::lane_id() {
            // SAFETY: the caller's conditions, and the bias has this column.
            column if i < eights / 4 && column < bias.columns => unsafe {
                global::load(bias.address_of(0, column, size), size as usize, Reuse::Soon)[0]
            },
            _ => 0,
        }))
    }
}
