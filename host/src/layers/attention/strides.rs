//! Where the elements of attention's tensors lie.

use fusedstep_kernels::abi::{Heads, VECTOR_BYTES};

/// One of [`Attention`](super::Attention)'s tensors, for giving it [`Strides`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttentionTensor {
    /// The queries.
    Q,
    /// The keys.
    K,
    /// The values.
    V,
    /// The output.
    Y,
    /// The output's gradient.
    Dy,
    /// The queries' gradient.
    Dq,
    /// The keys' gradient.
    Dk,
    /// The values' gradient.
    Dv,
}

impl AttentionTensor {
    pub(super) const COUNT: usize = Self::Dv as usize + 1;

    pub(super) fn name(self) -> &'static str {
        ["q", "k", "v", "y", "dy", "dq", "dk", "dv"][self as usize]
    }

    /// Whether it has a row for each key, and not for each query.
    pub(super) fn follows_keys(self) -> bool {
        matches!(self, Self::K | Self::V | Self::Dk | Self::Dv)
    }
}

/// The elements from one sequence, position or head of a tensor to the next. A head's own elements
/// are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// From one sequence to the next.
    pub batch: usize,
    /// From one position to the next.
    pub position: usize,
    /// From one head to the next.
    pub head: usize,
}

impl Strides {
    /// Those of a dense batch × head × position × width tensor, which is PyTorch's order.
    pub fn heads_first(heads: usize, positions: usize, head_width: usize) -> Self {
        let head = positions.saturating_mul(head_width);
        Self { batch: heads.saturating_mul(head), position: head_width, head }
    }
}

/// A tensor's sizes and strides.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The size and the stride of the batch, the positions and the heads.
    axes: [(usize, usize); 3],
    width: usize,
}

impl Layout {
    /// Without `strides`, it is dense and in the order of its sizes.
    pub fn new([batch, positions, heads, width]: [usize; 4], strides: Option<Strides>) -> Self {
        let position = heads.saturating_mul(width);
        let dense = Strides { batch: positions.saturating_mul(position), position, head: width };
        let strides = strides.unwrap_or(dense);
        let axes = [(batch, strides.batch), (positions, strides.position), (heads, strides.head)];
        Self { axes, width }
    }

    /// The elements from its first to its last.
    pub fn span(&self) -> usize {
        if self.axes.iter().any(|&(size, _)| size == 0) {
            return 0;
        }
        self.axes.into_iter().fold(self.width, extended)
    }

    /// Whether each axis steps over all that the axes with smaller strides cover. No two elements
    /// then share a place.
    pub fn is_nested(&self) -> bool {
        let mut axes = self.axes;
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let nest = |span, axis @ (size, stride)| {
            (size == 1 || stride >= span).then(|| extended(span, axis))
        };
        self.span() == 0 || axes.into_iter().try_fold(self.width, nest).is_some()
    }

    /// Its heads from `first_head` on, if it starts at `address` and its whole span is in memory.
    pub fn heads(&self, address: u64, first_head: usize) -> Heads {
        const ELEMENT_BYTES: u64 = 2;
        // A stride that is never taken must not make the tensor look unaligned.
        let bytes = |(size, stride)| match size > 1 && self.span() != 0 {
            true => stride as u64 * ELEMENT_BYTES,
            false => VECTOR_BYTES.into(),
        };
        let [batch_stride, position_stride, head_stride] = self.axes.map(bytes);
        let address = address + first_head as u64 * head_stride;
        Heads { address, batch_stride, position_stride, head_stride }
    }
}

/// The span of `size` copies of `span`, which lie `stride` apart.
fn extended(span: usize, (size, stride): (usize, usize)) -> usize {
    span.saturating_add((size - 1).saturating_mul(stride))
}
