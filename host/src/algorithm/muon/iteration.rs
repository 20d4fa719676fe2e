//! The Newton–Schulz iteration, as GEMMs on matrices in scratch.
//!
//! Each round multiplies `X` by a polynomial in the symmetric `R = X·Xᵀ`. The Gram form
//! (<https://dao-ailab.github.io/blog/2026/gram-newton-schulz/>) runs a *segment* of several
//! rounds on `R` alone, gathering their polynomials in `Q`:
//!
//! ```text
//! R = X·Xᵀ
//! in each round:   Z = b·R + c·R·R
//!                  Q = Z + a·I at first, and then a·Q + Q·Z
//!                  W = a·R + R·Z  and  R = a·W + Z·W, unless it is the segment's last
//! X = Q·X
//! ```
//!
//! A segment of one round ends with `X = a·X + Z·X` instead, which is the plain form. A tall `X`
//! stays where it lies, with `R = Xᵀ·X` and `X = X·Q`.

use fusedstep_kernels::abi::{Blend, DiagonalArgs, Matrix, Output, Ptr, Symmetry};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::muon::UNIT;

use super::settings::{Muon, NewtonSchulz};
use crate::gemm::{Gemm, SymmetricKernels};
use crate::{Result, Stream};

/// Rounding gives `R` small negative eigenvalues, which each round multiplies by about `a²`. A new
/// segment forms `R` afresh. The first is shorter, because the first rounds have the largest `a`.
const FIRST_SEGMENT_ROUNDS: usize = 2;
const SEGMENT_ROUNDS: usize = 3;

/// What matrices must have in common to share their symmetric products' launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Method {
    /// The smaller of the rows and the columns, and so the order of `R`.
    pub order: u32,
    pub is_gram: bool,
}

impl Method {
    pub fn new(settings: &Muon, [rows, columns]: [u32; 2]) -> Self {
        let may_save = settings.ns_form == NewtonSchulz::Gram && settings.ns_steps > 1;
        Self { order: rows.min(columns), is_gram: may_save && rows != columns }
    }

    /// The symmetric matrices that it needs for each `X`.
    pub fn symmetric_matrices(self) -> usize {
        if self.is_gram { 4 } else { 2 }
    }

    fn segments<T>(self, rounds: &[T]) -> impl Iterator<Item = &[T]> {
        let (first, later) =
            if self.is_gram { (FIRST_SEGMENT_ROUNDS, SEGMENT_ROUNDS) } else { (1, 1) };
        let (head, tail) = rounds.split_at(first.min(rounds.len()));
        head.chunks(first).chain(tail.chunks(later))
    }

    /// The operations for one matrix with this many `elements`, counting half of a symmetric product.
    pub fn flops(self, elements: f64, rounds: usize) -> f64 {
        let order = f64::from(self.order);
        let segment =
            |rounds: &[()]| 3.0 * elements * order + (4 * rounds.len() - 3) as f64 * order.powi(3);
        self.segments(&vec![(); rounds]).map(segment).sum()
    }
}

/// The `X`s of one shape, among those of an [`Iteration`].
#[derive(Clone, Copy)]
pub struct Batch {
    /// Each segment reads one of these and writes the other, starting from the first.
    pub x: [Matrix; 2],
    /// Their place among the iteration's symmetric matrices and factors.
    pub first: u32,
    pub count: u32,
}

impl Batch {
    fn is_tall(&self) -> bool {
        self.x[0].rows > self.x[0].columns
    }
}

/// The iteration of some matrices that are in scratch together. Every matrix is stored times
/// [`UNIT`].
pub struct Iteration {
    pub method: Method,
    pub rounds: Vec<[f32; 3]>,
    pub kernels: SymmetricKernels,
    pub batches: Vec<Batch>,
    /// Batches of symmetric matrices, with one for each `X`. The plain form has only two.
    pub symmetric: [Matrix; 4],
}

/// `α·(A·B) + β·source`.
fn blend(alpha: f32, (beta, source): (f32, Matrix)) -> Blend {
    Blend { source, weights: [alpha / UNIT, beta], factors: None, squares_factor: false }
}

const NOTHING: (f32, Matrix) = (0.0, Matrix::ABSENT);

/// For every unsafe method: the matrices are live, on the stream's device and retained by it, and
/// none overlaps another. `factors` has a number for each `X`.
impl Iteration {
    /// The number of `X`s.
    pub fn count(&self) -> u32 {
        self.batches.iter().map(|batch| batch.count).sum()
    }

    /// Which of each [`Batch::x`] holds the result.
    pub fn result(&self) -> usize {
        self.method.segments(&self.rounds).count() % 2
    }

    /// Queues it. Each `X` starts as its first matrix times its factor.
    pub unsafe fn launch(&self, stream: &Stream, factors: Ptr<f32>) -> Result<()> {
        for (index, segment) in self.method.segments(&self.rounds).enumerate() {
            let factors = |batch: &Batch| (index == 0).then(|| factors.at(batch.first as usize));
            let (old, new) = (index % 2, 1 - index % 2);
            // SAFETY: the type's conditions. Each batch writes only its own matrices.
            unsafe {
                self.for_each_batch(stream, |batch| {
                    let (x, r) = (batch.x[old], self.symmetric[0].in_batch(batch.first));
                    let blend = Blend {
                        factors: factors(batch),
                        squares_factor: true,
                        ..blend(1.0, NOTHING)
                    };
                    let gram = if batch.is_tall() {
                        Symmetry::GRAM_OF_COLUMNS
                    } else {
                        Symmetry::GRAM_OF_ROWS
                    };
                    (gram, Gemm::new([x, x], Output::new(r, blend)))
                })?;
                let q = self.polynomial(stream, segment)?;
                self.for_each_batch(stream, |batch| {
                    let (x, q) = (batch.x[old], q.in_batch(batch.first));
                    let added = if let [[a, ..]] = segment { (*a, x) } else { NOTHING };
                    let output = Output::new(
                        batch.x[new],
                        Blend { factors: factors(batch), ..blend(1.0, added) },
                    );
                    match batch.is_tall() {
                        true => (Symmetry::RIGHT, Gemm::new([x, q], output)),
                        false => (Symmetry::LEFT, Gemm::new([q, x], output)),
                    }
                })?;
            }
        }
        Ok(())
    }

    /// Queues a segment's rounds on `R`. Returns `Q`, or `Z` if there is only one round.
    unsafe fn polynomial(&self, stream: &Stream, segment: &[[f32; 3]]) -> Result<Matrix> {
        let [r, mut z, mut q, mut spare] = self.symmetric;
        let batch = self.count();
        let product = |out, operands, blend| {
            let gemm = Gemm { batch, ..Gemm::new(operands, Output::new(out, blend)) };
            // SAFETY: the type's conditions, and no call below writes a matrix that it reads.
            unsafe { gemm.launch_as(stream, Symmetry::ALL, &self.kernels) }
        };
        for (round, &[a, b, c]) in segment.iter().enumerate() {
            product(z, [r, r], blend(c, (b, r)))?;
            if segment.len() == 1 {
                return Ok(z);
            }
            if round + 1 != segment.len() {
                product(spare, [r, z], blend(1.0, (a, r)))?;
                product(r, [z, spare], blend(1.0, (a, spare)))?;
            }
            if round == 0 {
                // Only now: rounding `a·I` into the `Z` that updates `R` makes the form unstable.
                let args = DiagonalArgs { matrix: z, addend: a * UNIT };
                // SAFETY: the type's conditions.
                unsafe { stream.launch(&list::muon::add_to_diagonal, batch, args) }?;
                (q, z) = (z, q);
            } else {
                product(spare, [q, z], blend(1.0, (a, q)))?;
                (q, spare) = (spare, q);
            }
        }
        Ok(q)
    }

    /// Queues a GEMM for each batch. None of them may write what another uses.
    unsafe fn for_each_batch(
        &self,
        stream: &Stream,
        describe: impl Fn(&Batch) -> (Symmetry, Gemm<Blend>),
    ) -> Result<()> {
        for (index, batch) in self.batches.iter().enumerate() {
            let (symmetry, gemm) = describe(batch);
            // By programmatic dependent launch, every second GEMM starts on the multiprocessors that
            // the last wave of the one before leaves idle.
            let gemm = Gemm { batch: batch.count, is_independent: index % 2 == 1, ..gemm };
            // SAFETY: the caller's and the type's conditions.
            unsafe { gemm.launch_as(stream, symmetry, &self.kernels) }?;
        }
        Ok(())
    }
}
