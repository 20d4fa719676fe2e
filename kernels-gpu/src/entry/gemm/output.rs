//! What every GEMM kernel does with its results.

use super::epilogue::Epilogue;
use crate::abi::{GemmArgs, Layout, Matrix, Output};
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::tile::{Team, Tile, moved};
use crate::collective::matrix::vector::Vector;
use crate::device::Reuse;
use crate::rules::Stored;

impl<E: Epilogue> Output<E> {
    /// Applies the epilogue to a rounded vector of `C`, and stores as much of it as `C` has.
    ///
    /// # Safety
    /// The contract, and this thread alone has the vector.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn finish<T: Stored>(
        &self,
        batch_index: u32,
        at: [u32; 2],
        vector: Vector<T>,
    ) {
        if Vector::<T>::len_in(&self.c, at) == 0 {
            return;
        }
        // SAFETY: the caller's conditions.
        unsafe {
            self.epilogue.apply(batch_index, at, vector).store(&self.c.in_batch(batch_index), at)
        }
    }

    /// Like [`Self::finish`] in far fewer instructions, for an epilogue that
    /// [may be slow](Epilogue::MAY_BE_SLOW). It stores the whole vector if `C` has any of it.
    ///
    /// # Safety
    /// As for that, and `C` and the by-product are aligned.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn finish_aligned<T: Stored>(
        &self,
        batch_index: u32,
        [row, column]: [u32; 2],
        vector: Vector<T>,
    ) {
        let is_inside = (row < self.c.rows) & (column < self.c.columns);
        let store = |matrix: Matrix, vector: Vector<T>| {
            let address = matrix.in_batch(batch_index).address_of(row, column, Vector::<T>::SIZE);
            if is_inside & matrix.is_present() {
                // SAFETY: the caller's conditions. The rest of a row's last vector is its padding.
                unsafe { vector.store_aligned(address, Reuse::Soon) };
            }
        };
        let by_product = self.epilogue.by_product();
        store(self.c, self.epilogue.compute(vector, |vector| store(by_product, vector)));
    }

    /// [`Self::finish`]es a team's rows of a staged tile, which starts at `corner` of `C`.
    ///
    /// # Safety
    /// The contract. The team alone has these rows, and a barrier has followed their staging.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn finish_rows<T: Stored>(
        &self,
        (tile, team): (&Tile<T>, Team),
        batch_index: u32,
        corner: [u32; 2],
    ) {
        // SAFETY: the caller's conditions, and each vector falls to one thread.
        team.each_vector::<T>(tile.columns_in(&self.c, corner), |at| unsafe {
            if tile.columns.is_power_of_two() || at[1] < tile.columns {
                self.finish::<T>(batch_index, moved(corner, at), Vector::load_shared(tile.at(at)));
            }
        });
    }
}

impl<L: Layout, E: Epilogue> GemmArgs<L, E> {
    /// The row that this job adds to its results. Only the first split-K slice adds one.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn added_row(&self, job: &Job) -> Matrix {
        let row = self.output.epilogue.added_row().in_batch(job.batch_index);
        Matrix { columns: if job.slice == 0 { row.columns } else { 0 }, ..row }
    }

    /// Whether this job also sums `A` along `k`. Of the tiles that read the same `A`, the first does.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn sums_a(&self, job: &Job) -> bool {
        L::MN_MAJOR[0] && self.output.sums_of_a.is_present() && job.corner[1] == 0
    }

    /// Where this job's `C` goes if the GEMM is split.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn partial_c(&self, job: &Job) -> Matrix {
        self.partials.of(job.slice, job.batch_index)[0]
    }

    /// Where this job's sums of `A` go: unrounded if the GEMM is split, and otherwise rounded.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn sums_of_a(&self, job: &Job) -> Matrix {
        match self.partials.is_present() {
            true => self.partials.of(job.slice, job.batch_index)[1],
            false => self.output.sums_of_a.in_batch(job.batch_index),
        }
    }

    /// # Safety
    /// The contract. Every lane makes this call, in a job that [`Self::sums_a`].
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn store_sums_of_a<T: Stored>(&self, sums: &ColumnSums<T>, job: &Job) {
        // SAFETY: the caller's conditions; no other job has these columns of this slice.
        unsafe {
            match self.partials.is_present() {
                true => sums.store::<T::Real>(&self.sums_of_a(job), job.corner[0]),
                false => sums.store::<T>(&self.sums_of_a(job), job.corner[0]),
            }
        }
    }
}
