//! The end of a split product: adds up its parts, in a fixed order.

use core::mem::offset_of;

use super::epilogue::finish;
use crate::abi::{Addends, CELL_BYTES, FORWARD, INPUT_GRAD, SumPartsArgs};
use crate::collective::matrix::cell::Cell;
use crate::collective::matrix::job::divide;
use crate::collective::reduce;
use crate::device::{argument, thread};
use crate::rules::{Real, Stored};
use crate::shapes::THREADS;

/// Parts that a thread starts reading before it waits for the first.
const IN_FLIGHT: usize = 4;

pub unsafe fn sum_parts<T: Stored>(args: &SumPartsArgs) {
    let SumPartsArgs { part_bytes, parts, team, .. } = *args;
    let (index, rank) = divide(thread::block_idx_x() * THREADS + thread::thread_idx_x(), team);
    // A cell of a half type is two cells of partial sums.
    let (lanes, wide_lanes) = (Cell::<T>::LANES, Cell::<T::Real>::LANES);
    let results = args.addends[0].first;
    let across = results.columns.div_ceil(lanes);
    let (which, (row, cell)) = match index.checked_sub(results.rows * across) {
        Some(cell) => (1, (0, cell)),
        None => (0, divide(index, across)),
    };
    let offset = offset_of!(SumPartsArgs, addends) + which * size_of::<Addends>();
    // SAFETY: this is `args.addends[which]`.
    let Addends { first, epilogue } = unsafe { argument::read(args, offset) };
    let at = [row, cell * lanes];
    let address = first.address_of(at[0], at[1], Cell::<T::Real>::SIZE);
    let inside = Cell::<T>::lanes_in(&first, at);

    let mut totals = [T::Real::ZERO; 8];
    let mut part = rank;
    while part < parts {
        let mut loaded = [[Cell::<T::Real>::ZERO; 2]; IN_FLIGHT];
        for cells in &mut loaded {
            for half in 0..lanes / wide_lanes {
                if part < parts && half * wide_lanes < inside {
                    let offset = u64::from(part) * part_bytes + u64::from(half * CELL_BYTES);
                    // SAFETY: the contract. The matrix has the first lane, and its pitch the rest.
                    cells[half as usize] = unsafe { Cell::load_aligned(address + offset) };
                }
            }
            part += team;
        }
        for cells in loaded {
            for lane in 0..lanes as usize {
                let wide_lanes = wide_lanes as usize;
                totals[lane] = totals[lane] + cells[lane / wide_lanes].values()[lane % wide_lanes];
            }
        }
    }
    // SAFETY: the contract. Every lane shuffles, and one of each team writes.
    unsafe {
        let cell = reduce::lanes_of_each(totals, lanes as usize, team);
        let cell = Cell::<T>::from_fn(|lane| cell[lane]);
        // With no activation, the epilogue of `INPUT_GRAD` serves `WEIGHT_GRAD` too.
        match (rank, args.product) {
            (0, FORWARD) => finish::<T, FORWARD>(&epilogue, at, cell),
            (0, _) => finish::<T, INPUT_GRAD>(&epilogue, at, cell),
            _ => {}
        }
    }
}
