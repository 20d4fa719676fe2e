//! Muon's passes on either side of the iteration, which is made of GEMMs.
//!
//! | Kernel | Does | Bytes for an `f32` element |
//! | --- | --- | --- |
//! | [`guess`] | Chooses each matrix's staging scale from a sample | |
//! | [`momentum`] | Updates `M`, stages `U` in `f16` and sums its squares | 14 |
//! | [`normalise`] | Finishes the norm, and stages `U` again if the guess was poor | |
//! | [`apply`] | Decays and steps the weights | 10 |

use super::tuning::{LINEAR, LinearTiling};
use super::update::{Average, Tensor};
use crate::abi::{DiagonalArgs, Format, MuonArgs, Operand, Placement, Ptr, Runs};
use crate::collective::chunk::Span;
use crate::collective::pack::Pack;
use crate::collective::reduce;
use crate::device::{math, opaque, thread};
use crate::rules::Real;
use crate::rules::muon::{MuonStep, UNIT, is_well_scaled, staging_scale};

const THREADS: u32 = LINEAR.threads;
const _: () = assert!(LINEAR.blocks_for(Runs::SPAN_LEN as u64) == 1);

/// One matrix of the batch. For every unsafe method, the contract holds for `args`.
struct Member<'a> {
    args: &'a MuonArgs,
    index: u32,
    placement: Placement,
    tensor: Tensor<MuonStep>,
}

/// One span of a matrix.
struct Stretch {
    span: Span,
    /// Its first element in the parameter.
    start: u64,
    /// Its elements in the scratch.
    x: Operand,
}

impl<'a> Member<'a> {
    /// Matrix number `index`, unless its parameter is left out of this step.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn read(args: &'a MuonArgs, index: u32) -> Option<Self> {
        // SAFETY: the type's condition, and the caller's index is in the batch.
        unsafe {
            let placement = args.placements.read(index);
            let tensor = Tensor::read(&args.update, placement.tensor);
            tensor.step.active.then_some(Self { args, index, placement, tensor })
        }
    }

    /// Span number `index`.
    #[cfg_attr(gpu, inline(always))]
    fn stretch(&self, index: u32) -> Stretch {
        let (runs, x) = (&self.args.runs, self.args.x.in_batch(self.index));
        let (run, span) = runs.spans_per_run.divide(index);
        let offset = u64::from(span) * u64::from(Runs::SPAN_LEN);
        Stretch {
            span: Span::leading((runs.len - offset).min(Runs::SPAN_LEN.into()) as u32),
            start: self.placement.start + u64::from(run) * runs.pitch + offset,
            x: Operand::new(Ptr::new(x.address_of(run, 0, 2) + 2 * offset), Format::F16),
        }
    }

    /// The old `M` and the stored gradient, from element `start` on.
    #[cfg_attr(gpu, inline(always))]
    fn inputs(&self, start: u64) -> [Operand; 2] {
        [self.tensor.state[0].known_as(Format::F32).skip(start), self.tensor.grad.skip(start)]
    }

    /// The new `M` and `U`, from one element of each of the [inputs](Self::inputs).
    #[cfg_attr(gpu, inline(always))]
    fn advance(&self, [old, stored]: [f32; 2]) -> [f32; 2] {
        let (step, grad) = (&self.tensor.step, self.tensor.step.gradient(stored));
        let momentum = step.rule.momentum(old, grad);
        [momentum, step.rule.direction(momentum, grad)]
    }

    #[cfg_attr(gpu, inline(always))]
    fn squares(&self) -> Ptr<f64> {
        Ptr::new(self.args.squares.in_batch(self.index).address)
    }
}

/// `sum + u²`. In `f64`, no square of an `f32` overflows or underflows.
#[cfg_attr(gpu, inline(always))]
fn add_square(sum: f64, u: f32) -> f64 {
    Real::mul_add(f64::from(u), f64::from(u), sum)
}

/// # Safety
/// As for [`reduce::block`].
#[cfg_attr(gpu, inline(always))]
unsafe fn sum_over_block(value: f64) -> f64 {
    // SAFETY: the caller's conditions.
    unsafe { reduce::block([value], THREADS, |_, a, b| a + b)[0] }
}

/// Estimates `‖U‖` from one element for each thread.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn guess(args: &MuonArgs) {
    // The rows are evenly spaced, and the columns are scattered by the golden ratio.
    let rank = thread::thread_idx_x();
    let row = math::mul_hi(rank * (u32::MAX / THREADS), args.x.rows);
    let column = math::mul_hi(rank.wrapping_mul(0x9e37_79b9), args.x.columns);
    // SAFETY: the contract. The element is inside the matrix, a whole block leaves or stays, and
    // one thread writes.
    unsafe {
        let Some(member) = Member::read(args, thread::block_idx_x()) else { return };
        let element = member.placement.start + u64::from(row) * args.runs.pitch + u64::from(column);
        let load = |input: Operand| Pack::<1>::load::<f32>(input, 0).decode(input.format())[0];
        let [old, grad] = member.inputs(element);
        let [_, u] = member.advance([load(old), load(grad)]);
        let mean_square = sum_over_block(add_square(0.0, u)) / f64::from(THREADS);
        if rank == 0 {
            let elements = f64::from(args.x.rows) * f64::from(args.x.columns);
            args.guesses.write(member.index, staging_scale(Real::sqrt(mean_square * elements)));
        }
    }
}

#[cfg_attr(gpu, inline(always))]
pub unsafe fn momentum(args: &MuonArgs) {
    let (matrix, index) = args.runs.spans.divide(thread::block_idx_x());
    // SAFETY: the contract gives this block its span and its sum. A whole block leaves or stays.
    unsafe {
        let scale = args.guesses.read(matrix);
        let Some(member) = Member::read(args, matrix) else { return };
        let Stretch { span, start, x } = member.stretch(index);
        let (inputs, mut squares) = (member.inputs(start), 0.0);
        LinearTiling::map(span, inputs, [inputs[0], x], |element| {
            let [momentum, u] = member.advance(element);
            squares = add_square(squares, u);
            [momentum, u * scale]
        });
        let squares = sum_over_block(squares);
        if thread::thread_idx_x() == 0 {
            member.squares().write(index, squares);
        }
    }
}

/// Each of a matrix's blocks finds the same norm, so that none has to wait for another.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn normalise(args: &MuonArgs) {
    const BLOCKS: u32 = MuonArgs::NORMALISING_BLOCKS;
    let (matrix, mut index) = (thread::block_idx_x() / BLOCKS, thread::block_idx_x() % BLOCKS);
    let (rank, spans) = (thread::thread_idx_x(), args.runs.spans.value);
    // SAFETY: the contract, and `momentum` wrote the sums. A whole block leaves or stays, one thread
    // writes the factor, and the matrix's blocks take its spans in turn.
    unsafe {
        let guess = args.guesses.read(matrix);
        let Some(member) = Member::read(args, matrix) else { return };
        let share =
            reduce::strided::<_, 8>(member.squares(), 0..spans, rank, THREADS, |a, b| a + b);
        let norm = Real::sqrt(sum_over_block(share));
        let (step, is_staged) = (&member.tensor.step, is_well_scaled(norm, guess));
        let scale = if is_staged { guess } else { staging_scale(norm) };
        if index == 0 && rank == 0 {
            args.factors.write(matrix, step.rule.normaliser(norm, scale));
        }
        while !is_staged && opaque(index) < spans {
            let Stretch { span, start, x } = member.stretch(index);
            LinearTiling::map(span, member.inputs(start), [x], |[momentum, grad]| {
                [step.rule.direction(momentum, step.gradient(grad)) * scale]
            });
            index += BLOCKS;
        }
    }
}

/// With `AVERAGE`, the same pass updates the moving average.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn apply<const AVERAGE: bool>(args: &MuonArgs) {
    // Last span first: that is what the last GEMM has left in the L2 cache.
    let block = thread::grid_dim_x() - 1 - thread::block_idx_x();
    let (matrix, index) = args.runs.spans.divide(block);
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let factor = if args.is_unnormalised { args.factors.read(matrix) } else { 1.0 };
        let Some(member) = Member::read(args, matrix) else { return };
        let (Stretch { span, start, x }, placement) = (member.stretch(index), member.placement);
        let (rule, average) = (
            member.tensor.step.rule,
            Average::read::<AVERAGE>(&args.update.average, placement.tensor),
        );
        let (rows, columns) = (args.x.rows as f32, args.x.columns as f32);
        let (outputs, inputs) =
            if placement.is_transposed { (columns, rows) } else { (rows, columns) };
        let step_size = rule.step_size(outputs, inputs) * (factor / UNIT);

        let weight = member.tensor.weight.known_as(Format::F32).skip(start);
        let (means, copy) = (average.values.skip(start), member.tensor.copy.skip(start));
        LinearTiling::map(span, [means, weight, x], [means, weight, copy], |[mean, param, o]| {
            let param = rule.weight(param, step_size * o);
            [average.update(mean, param), param, param]
        });
    }
}

#[cfg_attr(gpu, inline(always))]
pub unsafe fn add_to_diagonal(args: &DiagonalArgs) {
    let (matrix, mut row) = (args.matrix.in_batch(thread::block_idx_x()), thread::thread_idx_x());
    while opaque(row) < matrix.rows {
        let element = Operand::new(Ptr::new(matrix.address_of(row, row, 2)), Format::F16);
        // SAFETY: the contract. The element is inside the matrix, and this thread's alone.
        unsafe {
            let [old]: [f32; 1] = Pack::load::<f32>(element, 0).decode(Format::F16);
            Pack::store(element, 0, [old + args.addend]);
        }
        row += thread::block_dim_x();
    }
}
