//! A warp's share of a GEMM's results, in the tensor cores' register layout, and its `mma.sync` loop.

use core::array::from_fn;

use super::tile::{Tile, moved, swapped_if};
use super::vector::Vector;
use crate::abi::{Format, Layout, Matrix, VECTOR_BYTES};
use crate::collective::pack::Pack;
use crate::device::{Reuse, global, lane_afresh, matrix, shared, thread, warp};
use crate::rules::Stored;
use crate::shapes::THREADS;

/// `M` × `N` fragments of 16 × 8 sums each. In a fragment, lane `l` holds a pair of neighbours in
/// row `l / 4`, from column `2·(l % 4)` on, and then the pair 8 rows below.
///
/// Every lane of the warp makes each unsafe call.
pub struct Accumulator<const M: usize, const N: usize> {
    pub fragments: [[[f32; 4]; N]; M],
    /// Where it starts in its block's tile: a multiple of its own size.
    corner: [u32; 2],
}

/// The fragments of both operands that an [`Accumulator`] needs for one k-block.
pub struct KBlock<const M: usize, const N: usize> {
    of_a: [[u32; 4]; M],
    of_b: [[u32; 2]; N],
}

impl<const M: usize, const N: usize> KBlock<M, N> {
    pub const ZERO: Self = Self { of_a: [[0; 4]; M], of_b: [[0; 2]; N] };
}

impl<const M: usize, const N: usize> Accumulator<M, N> {
    #[cfg_attr(gpu, inline(always))]
    pub fn zero(corner: [u32; 2]) -> Self {
        Self { fragments: [[[0.0; 4]; N]; M], corner }
    }

    /// Where this lane's first pair is in the tile.
    #[cfg_attr(gpu, inline(always))]
    pub fn first_pair(&self) -> [u32; 2] {
        moved(self.corner, first_pair())
    }

    /// Replaces each of this lane's pairs. `change` is also told how far it is from the first pair.
    #[cfg_attr(gpu, inline(always))]
    fn map_pairs(&mut self, mut change: impl FnMut([u32; 2], [f32; 2]) -> [f32; 2]) {
        for n in 0..N {
            for row in 0..2 * M {
                let (four, i) = (&mut self.fragments[row / 2][n], row % 2 * 2);
                [four[i], four[i + 1]] =
                    change([8 * row as u32, 8 * n as u32], [four[i], four[i + 1]]);
            }
        }
    }

    /// Replaces each of this lane's pairs. `change` is also told its offset in `tile`.
    #[cfg_attr(gpu, inline(always))]
    fn map_pairs_in<T: Stored>(
        &mut self,
        tile: &Tile<T>,
        change: impl Fn(u32, [f32; 2]) -> [f32; 2],
    ) {
        let first = self.first_pair();
        self.map_pairs(|at, pair| change(tile.at_from(first, at), pair));
    }

    /// Adds the product of `a` and `b` over one k-block: the 32 bytes' worth of `k` that one
    /// `mma.sync` takes. Returns the fragments of `a`.
    ///
    /// # Safety
    /// The tiles are filled, and nothing is writing them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn multiply<T: Stored, L: Layout>(
        &mut self,
        [a, b]: [&Tile<T>; 2],
        k_block: u32,
    ) -> [[u32; 4]; M] {
        // SAFETY: the caller's conditions.
        unsafe {
            let of_a = load_operand::<T, L, M>(a, self.corner[0], k_block);
            self.multiply_held::<T, L>(of_a, b, k_block);
            of_a
        }
    }

    /// Like [`Self::multiply`], where the fragments of `A` are in registers already.
    ///
    /// # Safety
    /// As for that.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn multiply_held<T: Stored, L: Layout>(
        &mut self,
        of_a: [[u32; 4]; M],
        b: &Tile<T>,
        k_block: u32,
    ) {
        let k = k_block * 2 * Vector::<T>::LEN;
        // SAFETY: the caller's conditions.
        unsafe {
            for pair in 0..N / 2 {
                let at = (self.corner[1], [16 * pair as u32, k]);
                let of_b = load_fragments(b, at, L::MN_MAJOR[1], true);
                for m in 0..M {
                    for next in 0..2 {
                        let b = [of_b[2 * next], of_b[2 * next + 1]];
                        let c = &mut self.fragments[m][2 * pair + next];
                        *c = matrix::multiply(T::STORED_AS, of_a[m], b, *c);
                    }
                }
            }
        }
    }

    /// Adds the product of the `held` k-block, and meanwhile replaces it with one from the tiles. Each
    /// fragment of `B` takes the registers of the one just used, so only `A` needs two sets.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn multiply_and_reload<T: Stored, L: Layout>(
        &mut self,
        held: &mut KBlock<M, N>,
        [a, b]: &[Tile<T>; 2],
        k_block: u32,
    ) {
        let k = k_block * 2 * Vector::<T>::LEN;
        // SAFETY: the caller's conditions.
        unsafe {
            let of_a = load_operand::<T, L, M>(a, self.corner[0], k_block);
            for pair in 0..N / 2 {
                self.multiply_pair::<T>(held, pair);
                let at = (self.corner[1], [16 * pair as u32, k]);
                let words = load_fragments(b, at, L::MN_MAJOR[1], true);
                held.of_b[2 * pair] = [words[0], words[1]];
                held.of_b[2 * pair + 1] = [words[2], words[3]];
            }
            held.of_a = of_a;
        }
    }

    /// Adds the product of the `held` k-block.
    ///
    /// # Safety
    /// The type's condition.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn multiply_last<T: Stored>(&mut self, held: &KBlock<M, N>) {
        for pair in 0..N / 2 {
            // SAFETY: the type's condition.
            unsafe { self.multiply_pair::<T>(held, pair) };
        }
    }

    /// Adds that product to a `pair` of columns of fragments. It goes down one and up the other, so
    /// each `mma.sync` shares an operand with the last. On an H100 that is 2% faster than row by row.
    ///
    /// # Safety
    /// The type's condition.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply_pair<T: Stored>(&mut self, held: &KBlock<M, N>, pair: usize) {
        for next in 0..2 {
            for i in 0..M {
                let (m, n) = (if next == 0 { i } else { M - 1 - i }, 2 * pair + next);
                let c = &mut self.fragments[m][n];
                // SAFETY: the type's condition.
                *c = unsafe { matrix::multiply(T::STORED_AS, held.of_a[m], held.of_b[n], *c) };
            }
        }
    }

    /// Multiplies each sum by `factor`.
    #[cfg_attr(gpu, inline(always))]
    pub fn scale(&mut self, factor: f32) {
        self.map_pairs(|_, pair| [pair[0] * factor, pair[1] * factor]);
    }

    /// Replaces each sum by `combine(sum, element)`, with the element at its place in `tile`.
    ///
    /// # Safety
    /// The tile is filled, and nothing is writing this warp's part of it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn combine_with<T: Stored<Real = f32>>(
        &mut self,
        tile: &Tile<T>,
        combine: impl Fn(f32, f32) -> f32,
    ) {
        self.map_pairs_in(tile, |offset, sums| {
            let mut words = [0; 4];
            for word in 0..Vector::<T>::SIZE / 2 {
                // SAFETY: the caller's conditions.
                words[word as usize] = unsafe { shared::load(offset + 4 * word) };
            }
            let elements: [f32; 2] = Pack::from_words(words).decode(T::STORED_AS);
            [combine(sums[0], elements[0]), combine(sums[1], elements[1])]
        });
    }

    /// Rounds the sums to `T` and puts them in `tile`.
    ///
    /// # Safety
    /// No other warp is using that part of the tile.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stage<T: Stored>(&mut self, tile: &Tile<T>) {
        // SAFETY: the caller's condition.
        unsafe { self.stage_with(tile, |pair| Pack::encode(T::STORED_AS, pair).words()) }
    }

    /// Like [`Self::stage`], where `round` turns a pair of sums into the words that store it.
    ///
    /// # Safety
    /// As for that.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stage_with<T: Stored>(
        &mut self,
        tile: &Tile<T>,
        round: impl Fn([f32; 2]) -> [u32; 4],
    ) {
        self.map_pairs_in(tile, |offset, pair| {
            let words = round(pair);
            for word in 0..Vector::<T>::SIZE / 2 {
                // SAFETY: the caller's condition, and each pair has one lane.
                unsafe { shared::store(offset + 4 * word, words[word as usize]) };
            }
            pair
        });
    }

    /// Writes the sums, unrounded, to a matrix in which the tile starts at `tile_corner`.
    ///
    /// # Safety
    /// The matrix is live, aligned and of `f32`, and no other warp is using that part of it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(&mut self, partials: &Matrix, tile_corner: [u32; 2]) {
        let [top, left] = moved(tile_corner, self.first_pair());
        let shape = [partials.rows.saturating_sub(top), partials.columns.saturating_sub(left)];
        let rest = Matrix::new(partials.address_of(top, left, 4), shape, partials.pitch);
        self.map_pairs(|[row, column], pair| {
            if row < rest.rows && column < rest.columns {
                let words = Pack::encode(Format::F32, pair).words();
                // SAFETY: the caller's conditions. Rows are padded to whole vectors, so there is
                // room for the second half of a last pair.
                unsafe { global::store_cached(rest.address_of(row, column, 4), 8, words) };
            }
            pair
        });
    }

    /// Saves the sums to memory in register order, which makes every access fully coalesced. Only
    /// [`Self::unpark`] can read them.
    ///
    /// # Safety
    /// `area` is live and aligned, has room for the sums of all [`THREADS`], and is the block's.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn park(&self, area: u64) {
        for (i, four) in self.fragments.as_flattened().iter().enumerate() {
            let vector = Vector::<f32>::from_fn(|element| four[element]);
            // SAFETY: the caller's conditions.
            unsafe { vector.store_aligned(parking(area, i), Reuse::Soon) };
        }
    }

    /// # Safety
    /// As for [`Self::park`], which this thread has called.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn unpark(&mut self, area: u64) {
        for (i, four) in self.fragments.as_flattened_mut().iter_mut().enumerate() {
            // SAFETY: the caller's conditions.
            let values = unsafe { Vector::<f32>::load_aligned(parking(area, i)) }.values();
            *four = from_fn(|element| values[element]);
        }
    }
}

/// What a lane can do with its own sums, with no help from the others. A row is `[m, half]`: the upper
/// or the lower of the lane's two in fragments `m`.
#[cfg(feature = "layers")]
impl<const M: usize, const N: usize> Accumulator<M, N> {
    /// Replaces each of this lane's sums in a row. `change` is also told how far it is from the first.
    #[cfg_attr(gpu, inline(always))]
    pub fn map_row(&mut self, [m, half]: [usize; 2], change: impl Fn(u32, f32) -> f32) {
        for n in 0..N {
            for next in 0..2 {
                let sum = &mut self.fragments[m][n][2 * half + next];
                *sum = change((8 * n + next) as u32, *sum);
            }
        }
    }

    /// Merges this lane's sums in a row, in two chains that do not wait for each other.
    #[cfg_attr(gpu, inline(always))]
    pub fn reduce_row(&self, [m, half]: [usize; 2], merge: impl Fn(f32, f32) -> f32) -> f32 {
        let (row, i) = (&self.fragments[m], 2 * half);
        let mut chains = [row[0][i], row[0][i + 1]];
        for n in 1..N {
            chains = [merge(chains[0], row[n][i]), merge(chains[1], row[n][i + 1])];
        }
        merge(chains[0], chains[1])
    }

    /// Rounds the 16 columns of a k-block to a half type, as the fragments of `A` in another product.
    /// The two layouts agree, so nothing moves between lanes.
    #[cfg_attr(gpu, inline(always))]
    pub fn as_operand<T: Stored>(&self, k_block: usize) -> [[u32; 4]; M] {
        let mut of_a = [[0; 4]; M];
        for m in 0..M {
            for word in 0..4 {
                let (four, i) = (self.fragments[m][2 * k_block + word / 2], word % 2 * 2);
                of_a[m][word] = Pack::encode(T::STORED_AS, [four[i], four[i + 1]]).words()[0];
            }
        }
        of_a
    }
}

/// Where this lane's first pair is in a fragment.
#[cfg_attr(gpu, inline(always))]
pub fn first_pair() -> [u32; 2] {
    let lane = lane_afresh();
    [lane / 4, lane % 4 * 2]
}

/// The fragments of `A` for one k-block, in `16·M` rows from `top` on.
///
/// # Safety
/// As for [`Accumulator::multiply`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn load_operand<T: Stored, L: Layout, const M: usize>(
    a: &Tile<T>,
    top: u32,
    k_block: u32,
) -> [[u32; 4]; M] {
    let k = k_block * 2 * Vector::<T>::LEN;
    // SAFETY: the caller's conditions.
    from_fn(|m| unsafe { load_fragments(a, (top, [16 * m as u32, k]), L::MN_MAJOR[0], false) })
}

/// The address at which this thread parks fragment number `index`.
#[cfg_attr(gpu, inline(always))]
fn parking(area: u64, index: usize) -> u64 {
    area + u64::from(thread::thread_idx_x() * VECTOR_BYTES)
        + index as u64 * u64::from(THREADS * VECTOR_BYTES)
}

/// The four 8-row fragments of an operand that start at `[m or n, k]` = `[first + by[0], by[1]]`.
/// `mma.sync` wants `A`'s going down and then along `k`, and `B`'s `along_first`.
///
/// # Safety
/// As for [`Accumulator::multiply`].
#[cfg_attr(gpu, inline(always))]
unsafe fn load_fragments<T: Stored>(
    tile: &Tile<T>,
    (first, by): (u32, [u32; 2]),
    mn_major: bool,
    along_first: bool,
) -> [u32; 4] {
    let lane = warp::lane_id();
    let offset = |fragment: u32, in_fragment: [u32; 2]| {
        let [down, along] = swapped_if(along_first, [fragment % 2, fragment / 2]);
        let corner = swapped_if(mn_major, [first + 8 * down, Vector::<T>::LEN * along]);
        tile.at_from(moved(corner, in_fragment), swapped_if(mn_major, by))
    };
    // SAFETY: the caller's conditions.
    let words = unsafe {
        if mn_major && T::STORED_AS == Format::F32 {
            // `ldmatrix` transposes only numbers of 2 bytes.
            from_fn(|fragment| shared::load(offset(fragment as u32, [lane % 4, lane / 4])))
        } else {
            matrix::load(offset(lane / 8, [lane % 8, 0]), mn_major)
        }
    };
    if T::STORED_AS == Format::F32 { words.map(matrix::round_to_tf32) } else { words }
}
