//! The shapes to test.
//!
//! The library's thresholds are tuned, so these do not copy them. They are powers of two, counted in
//! elements or in 16-byte packs, and the sizes here lie on both sides of all of those.

use fusedstep::DType;
use fusedstep::weight_norm::{Axis, Layer};
use proptest::prelude::*;
use proptest::sample::select;

pub const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::Bf16];

#[derive(Clone, Debug)]
pub struct Shape {
    pub sizes: Vec<usize>,
    pub axis: Axis,
    pub dtype: DType,
}

impl Shape {
    pub fn new(sizes: &[usize], kept: usize, dtype: DType) -> Self {
        Self { sizes: sizes.into(), axis: Axis::Keep(kept), dtype }
    }

    pub fn whole(sizes: &[usize], dtype: DType) -> Self {
        Self { sizes: sizes.into(), axis: Axis::Whole, dtype }
    }

    pub fn layer(&self) -> Layer {
        Layer::new(&self.sizes, self.axis, self.dtype).unwrap()
    }

    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }

    pub fn slices(&self) -> usize {
        if let Axis::Keep(axis) = self.axis { self.sizes[axis] } else { 1 }
    }

    /// The indices of a slice's elements.
    pub fn members(&self, slice: usize) -> Vec<usize> {
        let Axis::Keep(axis) = self.axis else { return (0..self.len()).collect() };
        let run: usize = self.sizes[axis + 1..].iter().product();
        let starts = (slice * run..self.len()).step_by((self.slices() * run).max(1));
        starts.flat_map(|start| start..start + run).collect()
    }
}

/// The elements in a pack.
pub fn lanes(dtype: DType) -> usize {
    16 / dtype.size()
}

/// A small layer for each way of covering one. Most end in a partial block or tile.
pub fn every_kind(dtype: DType) -> Vec<Shape> {
    let pack = lanes(dtype);
    let kinds: &[(&[usize], usize)] = &[
        // Short rows: of one element, of part of a pack, of whole packs, and ragged.
        (&[1030], 0),
        (&[1100, 3], 0),
        (&[300, 2 * pack], 0),
        (&[30, 37 * pack + 1], 0),
        // Teams: of part of a warp, a warp, several, most of a large block, and on ragged rows.
        (&[70, 16 * pack], 0),
        (&[9, 128 * pack], 0),
        (&[3, 300 * pack], 0),
        (&[2, 1500 * pack], 0),
        (&[5, 200 * pack + 1], 0),
        // Rows that fill the registers of the deepest threads, whole and ragged.
        (&[3, 1152 * pack], 0),
        (&[3, 1150 * pack + 1], 0),
        // Rows too long for a block.
        (&[2, 4100 * pack + 1], 0),
        // Folded narrow columns, whole and split.
        (&[50, 3], 1),
        (&[700 * pack + 1, 3], 1),
        // Column tiles, whole and split, and then with a ragged pitch.
        (&[10, 300 * pack], 1),
        (&[270, 16 * pack], 1),
        (&[260, 264], 1),
        (&[5, 1031], 1),
        (&[70, 259], 1),
        // A middle axis: folded, in tiles, and with slices wider than a block.
        (&[9, 7, 5], 1),
        (&[40, 9, 33], 1),
        (&[3, 2, 300 * pack], 1),
        (&[2, 3, 300 * pack + 1], 1),
        // Nothing at all.
        (&[0, 3], 0),
    ];
    let cut = kinds.iter().map(|&(sizes, kept)| Shape::new(sizes, kept, dtype));
    cut.chain([Shape::whole(&[3, 1400 * pack + 1], dtype)]).collect()
}

/// [`every_kind`] once, with the types taking turns from `first`.
pub fn mixed_kinds(first: usize) -> Vec<Shape> {
    let lists = FLOATS.map(every_kind);
    (0..lists[0].len()).map(|kind| lists[(first + kind) % lists.len()][kind].clone()).collect()
}

/// Mostly a power of two up to `most`, or one element or pack from it.
fn size(dtype: DType, most: usize) -> impl Strategy<Value = usize> {
    let pack = lanes(dtype) as isize;
    let near = (0..=most.ilog2(), select(vec![-pack, -1, 0, 0, 1, pack]))
        .prop_map(|(power, step)| (1_usize << power).saturating_add_signed(step).max(1));
    prop_oneof![4 => near, 1 => 1..=most]
}

/// `rank` sizes that hold about `packs` packs at most. Any of them may be the long one.
fn sizes(dtype: DType, rank: usize, packs: usize) -> BoxedStrategy<Vec<usize>> {
    let grow = |sizes: BoxedStrategy<Vec<usize>>, axis| {
        let with_another = move |sizes: Vec<usize>| {
            let room = (packs * lanes(dtype) / sizes.iter().product::<usize>()).max(2);
            // The last often takes much of what is left, or few shapes would need several blocks.
            let filling = u32::from(axis == rank - 1);
            prop_oneof![1 => size(dtype, room), filling => room / 4 + 1..=room]
                .prop_map(move |size| [&sizes[..], &[size]].concat())
        };
        sizes.prop_flat_map(with_another).boxed()
    };
    (0..rank).fold(Just(Vec::new()).boxed(), grow).prop_shuffle().boxed()
}

/// Shapes of one rank and axis, in any type.
pub fn cut_along(axis: Axis, rank: usize, packs: usize) -> impl Strategy<Value = Shape> {
    select(&FLOATS).prop_flat_map(move |dtype| {
        sizes(dtype, rank, packs).prop_map(move |sizes| Shape { sizes, axis, dtype })
    })
}
