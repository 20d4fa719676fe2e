//! What becomes of a product's results, a cell at a time.

use crate::abi::{Epilogue, FORWARD, INPUT_GRAD, Matrix, Partials, Product, WEIGHT_GRAD};
use crate::collective::matrix::cell::Cell;
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::tile::{Team, Tile, moved};
use crate::rules::Stored;
use crate::rules::activation::{Activation, gelu, relu, relu_backward, sigmoid, sigmoid_backward};
use crate::rules::special::Precision;

/// `y = φ(z)` for the cell at `at`. It saves the slopes if the backward pass needs them.
///
/// # Safety
/// The contract, and this thread alone has the cell.
#[inline(always)]
pub unsafe fn activate<T: Stored>(epilogue: &Epilogue, at: [u32; 2], cell: Cell<T>) -> Cell<T> {
    let z = cell.values();
    match epilogue.activation {
        Activation::None => cell,
        Activation::Relu => Cell::from_fn(|i| relu(z[i])),
        Activation::Sigmoid => Cell::from_fn(|i| sigmoid(z[i], Precision::Full)),
        Activation::Gelu => {
            let mut slopes = z;
            let y = Cell::from_fn(|i| {
                let (y, slope) = gelu(z[i], Precision::Full);
                slopes[i] = slope;
                y
            });
            // SAFETY: the caller's conditions.
            unsafe { Cell::<T>::from_fn(|i| slopes[i]).store(&epilogue.saved, at) };
            y
        }
    }
}

/// `dz = dy·φ′`, given the cell of [`Epilogue::saved`].
#[inline(always)]
pub fn differentiate<T: Stored>(activation: Activation, cell: Cell<T>, saved: Cell<T>) -> Cell<T> {
    let (dy, saved) = (cell.values(), saved.values());
    match activation {
        Activation::None => cell,
        Activation::Relu => Cell::from_fn(|i| relu_backward(dy[i], saved[i])),
        Activation::Sigmoid => Cell::from_fn(|i| sigmoid_backward(dy[i], saved[i])),
        Activation::Gelu => Cell::from_fn(|i| dy[i] * saved[i]),
    }
}

/// Takes a cell of a product, with its bias added, through the rest of the epilogue.
///
/// # Safety
/// As for [`activate`].
#[inline(always)]
pub unsafe fn finish<T: Stored, const PRODUCT: Product>(
    epilogue: &Epilogue,
    at: [u32; 2],
    cell: Cell<T>,
) {
    if Cell::<T>::lanes_in(&epilogue.out, at) == 0 {
        return;
    }
    // SAFETY: the caller's conditions.
    unsafe {
        let result = match PRODUCT {
            FORWARD => activate(epilogue, at, cell),
            INPUT_GRAD => differentiate(epilogue.activation, cell, Cell::load(&epilogue.saved, at)),
            _ => cell,
        };
        result.store(&epilogue.out, at);
    }
}

/// [`finish`]es a team's rows of a tile that starts at `corner`.
///
/// # Safety
/// The contract. The team alone has these rows, and a barrier has followed their staging.
#[inline(always)]
pub unsafe fn finish_rows<T: Stored, const PRODUCT: Product>(
    epilogue: &Epilogue,
    (tile, team): (&Tile<T>, Team),
    corner: [u32; 2],
) {
    // SAFETY: the caller's conditions, and each cell falls to one thread.
    team.each_cell::<T>(tile.columns_in(&epilogue.out, corner), |at| unsafe {
        finish::<T, PRODUCT>(epilogue, moved(corner, at), Cell::load_shared(tile.at(at)));
    });
}

/// Whether this job also sums `db`. Of the tiles that see the same `dZ`, the first does.
#[inline(always)]
pub fn sums_bias_grad<const PRODUCT: Product>(epilogue: &Epilogue, job: &Job) -> bool {
    PRODUCT == WEIGHT_GRAD && epilogue.bias.is_present() && job.corner[1] == 0
}

/// The bias that this job adds. Of the parts of a split product, the first does.
#[inline(always)]
pub fn bias_of<const PRODUCT: Product>(epilogue: &Epilogue, job: &Job) -> Matrix {
    let adds_bias = PRODUCT == FORWARD && job.part == 0;
    Matrix { columns: if adds_bias { epilogue.bias.columns } else { 0 }, ..epilogue.bias }
}

/// # Safety
/// The contract. Every lane makes this call, in a job that [`sums_bias_grad`].
#[inline(always)]
pub unsafe fn store_bias_grad<T: Stored>(
    sums: &ColumnSums<T>,
    (epilogue, partials): (&Epilogue, &Partials),
    job: &Job,
) {
    // SAFETY: the caller's conditions; no other job has these columns of this part.
    unsafe {
        if partials.is_present() {
            sums.store::<T::Real>(&partials.part(job.part)[1], job.corner[0]);
        } else {
            sums.store::<T>(&epilogue.bias, job.corner[0]);
        }
    }
}
