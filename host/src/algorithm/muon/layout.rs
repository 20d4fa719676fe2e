//! How a parameter's elements form the matrices that Muon orthogonalises.

use fusedstep_kernels::abi::MAX_EXTENT;
use serde::{Deserialize, Serialize};

use crate::memory::Shape;
use crate::{Error, Result};

/// How [`Muon`](crate::Muon) finds matrices in a parameter. Each matrix has its own norm,
/// iteration and adjustment of the learning rate.
///
/// ```
/// use fusedstep::{MatrixLayout, Muon};
///
/// let muon = Muon::new(0.02)
///     .layout("attention.qkv", MatrixLayout::matrix().blocks([576, 192, 192]))
///     .layout("experts.up", MatrixLayout::stack().transposed())
///     .layout("stem", MatrixLayout::convolution());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MatrixLayout {
    kind: Kind,
    transposed: bool,
    blocks: Option<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Matrix,
    Convolution,
    Stack,
}

impl MatrixLayout {
    /// `[outputs, inputs]`, as in PyTorch and candle. It is the default.
    pub const fn matrix() -> Self {
        Self::of(Kind::Matrix)
    }

    /// `[outputs, inputs, kernel…]`, as one matrix with a row for each output.
    pub const fn convolution() -> Self {
        Self::of(Kind::Convolution)
    }

    /// `[…, outputs, inputs]`: independent matrices, such as a layer's experts.
    pub const fn stack() -> Self {
        Self::of(Kind::Stack)
    }

    /// The outputs are the last axis instead: `[inputs, outputs]` as in GPT-2, burn and Flax,
    /// `[kernel…, inputs, outputs]` or `[…, inputs, outputs]`.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// Cuts each matrix into blocks with these numbers of outputs, as for a fused QKV projection.
    #[must_use]
    pub fn blocks(self, outputs: impl Into<Vec<usize>>) -> Self {
        Self { blocks: Some(outputs.into()), ..self }
    }

    const fn of(kind: Kind) -> Self {
        Self { kind, transposed: false, blocks: None }
    }

    /// The matrices in the parameter `name`, as one series for each block.
    pub(super) fn series(&self, name: &str, shape: Shape) -> Result<Vec<Series>> {
        let refusal = |problem, remedy| Error::NoMatrix { param: name.into(), problem, remedy };
        let Some(sizes) = shape.sizes() else {
            let remedy = "state one of at most six axes with `TensorRef::with_shape`";
            return Err(refusal("it has no shape".into(), remedy));
        };
        let [count, rows, columns] = self
            .stored(&sizes)
            .map_err(|remedy| refusal(format!("its shape is {sizes:?}"), remedy))?;
        let outputs = if self.transposed { columns } else { rows };
        let whole = [outputs];
        let blocks = self.blocks.as_deref().unwrap_or(&whole);
        let total = blocks.iter().try_fold(0_usize, |sum, &block| sum.checked_add(block));
        if total != Some(outputs) {
            let problem = format!("its blocks are {blocks:?}, but it has {outputs} outputs");
            return Err(refusal(problem, "give blocks that add up to that"));
        }

        let mut first_output = 0;
        let series = blocks.iter().map(|&block| {
            let (start, shape) = match self.transposed {
                true => (first_output, [rows, block]),
                false => (first_output * columns, [block, columns]),
            };
            first_output += block;
            let (shape, is_transposed) = (shape.map(|extent| extent as u32), self.transposed);
            Series { count, start, stride: rows * columns, shape, pitch: columns, is_transposed }
        });
        Ok(series.filter(|series| series.count != 0 && !series.shape.contains(&0)).collect())
    }

    /// The number of whole matrices, and their rows and columns in memory. The error is a remedy.
    fn stored(&self, sizes: &[usize]) -> Result<[usize; 3], &'static str> {
        let product =
            |sizes: &[usize]| sizes.iter().fold(1, |all: usize, &n| all.saturating_mul(n));
        let stored @ [_, rows, columns] = match (self.kind, sizes) {
            (_, [] | [_]) => {
                return Err("put vectors in a group of another algorithm, such as AdamW");
            }
            (_, &[rows, columns]) => [1, rows, columns],
            (Kind::Stack, [stack @ .., rows, columns]) => [product(stack), *rows, *columns],
            (Kind::Convolution, [rest @ .., outputs]) if self.transposed => {
                [1, product(rest), *outputs]
            }
            (Kind::Convolution, [outputs, rest @ ..]) => [1, *outputs, product(rest)],
            (Kind::Matrix, _) => {
                return Err("say with `Muon::layout` whether it is a convolution or a stack");
            }
        };
        if rows.max(columns) > MAX_EXTENT as usize {
            return Err("give it at most 2³⁰ rows and columns");
        }
        Ok(stored)
    }
}

/// Evenly spaced matrices in one parameter. Distances are in elements.
#[derive(Clone, Copy)]
pub struct Series {
    pub count: usize,
    /// Where the first starts.
    pub start: usize,
    /// From one matrix to the next.
    pub stride: usize,
    /// The rows and columns of each, as it is stored.
    pub shape: [u32; 2],
    /// From one row to the next.
    pub pitch: usize,
    pub is_transposed: bool,
}
