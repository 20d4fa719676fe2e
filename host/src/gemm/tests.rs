//! The GEMM against `f64`, on every kernel.
//!
//! The inputs are small integers, so every sum is exact in any order and a result has one right
//! value. Padding is NaN: reading it spoils a result, and writing it is seen.

use fusedstep_kernels::abi::{
    Activate, ActivationGrad, EpilogueArgs, Format, Identity, Layout, Matrix, Output,
};
use fusedstep_kernels::rules::activation::Activation;
use half::{bf16, f16};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::{Cursor, Gemm, Kernels, SplitK, SplitLimits, partials};
use crate::dense::DenseKernels;
use crate::{Buffer, Device, Stream};

fn encode(format: Format, value: f64) -> Vec<u8> {
    match format {
        Format::F16 => f16::from_f64(value).to_le_bytes().into(),
        Format::Bf16 => bf16::from_f64(value).to_le_bytes().into(),
        Format::F32 => (value as f32).to_le_bytes().into(),
        Format::F64 => value.to_le_bytes().into(),
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// `m`, `n` and `k`.
    extents: [u32; 3],
    batch: u32,
    /// Whether the whole batch has the same `B`.
    shares_b: bool,
    /// Whether strides are whole vectors. Either way there are gaps after rows and after matrices.
    is_aligned: bool,
    is_split: bool,
}

/// A batch of strided matrices on the device, and their values.
struct Strided {
    matrix: Matrix,
    format: Format,
    batch: u32,
    values: Vec<f64>,
    buffer: Buffer<u8>,
}

impl Strided {
    /// Element `[index, row, column]` is `value()`.
    fn new(
        (stream, format, case): (&Stream, Format, Case),
        [batch, rows, columns]: [u32; 3],
        mut value: impl FnMut() -> f64,
    ) -> Self {
        let size = u64::from(format.size());
        let padded = |bytes: u64| match case.is_aligned {
            true => bytes.next_multiple_of(16) + 16,
            false => bytes.next_multiple_of(16) + size,
        };
        let pitch = padded(u64::from(columns) * size);
        let batch_stride = if batch < case.batch { 0 } else { padded(u64::from(rows) * pitch) };
        let matrix = Matrix { batch_stride, ..Matrix::new(0, [rows, columns], pitch) };
        let values: Vec<_> = (0..batch * rows * columns).map(|_| value()).collect();
        let buffer = Buffer::from_slice(stream, &image(matrix, format, batch, &values)).unwrap();
        let matrix = Matrix { address: buffer.view().address(), ..matrix };
        Self { matrix, format, batch, values, buffer }
    }

    fn at(&self, [index, row, column]: [u32; 3]) -> f64 {
        let Matrix { rows, columns, .. } = self.matrix;
        self.values[((index % self.batch * rows + row) * columns + column) as usize]
    }

    /// Checks that the device has `expected([index, row, column])`, and the padding as it was. The
    /// rest of an aligned row's last vector may have been written.
    fn check(&self, stream: &Stream, what: &str, expected: impl Fn([u32; 3]) -> f64) {
        let Matrix { rows, columns, .. } = self.matrix;
        let position = |i| [i / (rows * columns), i / columns % rows, i % columns];
        let values: Vec<_> = (0..self.values.len() as u32).map(position).map(expected).collect();
        let (found, expected) = (
            self.buffer.to_vec(stream).unwrap(),
            image(self.matrix, self.format, self.batch, &values),
        );
        let Matrix { pitch, batch_stride, .. } = self.matrix;
        let row_bytes = u64::from(columns * self.format.size());
        let spare =
            row_bytes..if self.matrix.is_aligned() { row_bytes.next_multiple_of(16) } else { 0 };
        for (byte, (found, expected)) in (0..).zip(found.iter().zip(expected)) {
            let at =
                [byte / batch_stride, byte % batch_stride / pitch, byte % batch_stride % pitch];
            assert!(
                *found == expected || spare.contains(&at[2]),
                "{what}: matrix, row and byte {at:?}"
            );
        }
    }
}

/// The bytes of a batch of matrices with these values, and of the padding between and after them.
fn image(matrix: Matrix, format: Format, batch: u32, values: &[f64]) -> Vec<u8> {
    let (Matrix { rows, columns, .. }, first) = (matrix, Matrix { address: 0, ..matrix });
    let mut bytes = vec![0xff; first.in_batch(batch - 1).address_of(rows + 1, 0, 0) as usize];
    for (i, &value) in (0..).zip(values) {
        let of_batch = first.in_batch(i / (rows * columns));
        let start = of_batch.address_of(i / columns % rows, i % columns, format.size()) as usize;
        bytes[start..][..format.size() as usize].copy_from_slice(&encode(format, value));
    }
    bytes
}

/// An epilogue, given a row and a matrix shaped like `C`, and what it makes of a sum given its
/// elements of those two.
type Fused<E> = (fn(Matrix, Matrix) -> E, fn(f64, f64, f64) -> f64);

const BIAS_AND_RELU: Fused<Activate> = (
    |bias, _| Activate { activation: Activation::Relu, ..Activate::linear(bias) },
    |sum, bias, _| (sum + bias).max(0.0),
);
const RELU_MASK: Fused<ActivationGrad> = (
    |_, saved| ActivationGrad { saved, activation: Activation::Relu },
    |sum, _, saved| if saved > 0.0 { sum } else { 0.0 },
);
const NOTHING: Fused<Identity> = (|_, _| Identity, |sum, _, _| sum);

fn check<L: Layout + Default, E: EpilogueArgs>(
    stream: &Stream,
    kernels: Kernels<L, E>,
    (epilogue, formula): Fused<E>,
    case: Case,
) {
    let Case { extents: [m, n, k], batch, .. } = case;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let context = (stream, kernels.format, case);
    let mut drawn = |shape| Strided::new(context, shape, || random.random_range(-2..=2).into());
    let stored = |which: usize, [index, mn, k]: [u32; 3]| match L::MN_MAJOR[which] {
        true => [index, k, mn],
        false => [index, mn, k],
    };
    let a = drawn(stored(0, [batch, m, k]));
    let b = drawn(stored(1, [if case.shares_b { 1 } else { batch }, n, k]));
    let (row, source) = (drawn([batch, 1, n]), drawn([batch, m, n]));
    let (c, sums_of_a) = (drawn([batch, m, n]), drawn([batch, 1, m]));

    let mut output = Output::new(c.matrix, epilogue(row.matrix, source.matrix));
    if L::MN_MAJOR[0] {
        output.sums_of_a = sums_of_a.matrix;
    }
    let split_at = |address| {
        let first = partials(Cursor { address }, kernels.format, [batch, m, n], L::MN_MAJOR[0]);
        SplitK::new(first, k, SplitLimits { bytes: 1 << 20, waves: 2 })
    };
    let scratch = Buffer::from_slice(stream, &vec![0xff_u8; split_at(0).bytes as usize]).unwrap();
    let split_k = if case.is_split { split_at(scratch.view().address()) } else { SplitK::NEVER };
    let copy = Strided::new((stream, Format::F32, case), [batch, n, k], || f64::NAN);
    let split_k = SplitK { tf32_copy: copy.matrix, ..split_k };
    let gemm = Gemm { batch, split_k, ..Gemm::new([a.matrix, b.matrix], output) };
    // SAFETY: every matrix has a buffer of its own, which outlives the reads below.
    let slices = unsafe { gemm.launch(stream, &kernels) }.unwrap();

    let first = kernels.hopper.first().map_or(kernels.portable.1.entry.name, |of| of.1.entry.name);
    let name = format!("the kernels that start with {first}");
    assert_eq!(slices > 1, case.is_split, "{name} ran {slices} slices in {case:?}");
    let of_a = |index, m, k| a.at(stored(0, [index, m, k]));
    let expected = |at @ [index, m, n]: [u32; 3]| {
        let terms = (0..k).map(|k| of_a(index, m, k) * b.at(stored(1, [index, n, k])));
        formula(terms.fold(0.0, |sum, term| sum + term), row.at([index, 0, n]), source.at(at))
    };
    c.check(stream, &format!("`C` from {name} in {case:?}"), expected);
    let expected = |at @ [index, _, m]: [u32; 3]| match L::MN_MAJOR[0] {
        true => (0..k).fold(0.0, |sum, k| sum + of_a(index, m, k)),
        false => sums_of_a.at(at),
    };
    sums_of_a.check(stream, &format!("the sums of `A` from {name} in {case:?}"), expected);
}

/// Runs `case`, whose batch needs the portable kernel, and then one matrix of it on each of Hopper's alone.
fn check_each<L: Layout + Default, E: EpilogueArgs>(
    stream: &Stream,
    kernels: Kernels<L, E>,
    fused: Fused<E>,
    case: Case,
) {
    check(stream, kernels, fused, case);
    for hopper in kernels.hopper.chunks(1).filter(|_| case.is_aligned) {
        check(stream, Kernels { hopper, ..kernels }, fused, Case { batch: 1, ..case });
    }
}

fn check_layouts(device: &Device, types: &[(Format, bool)], case: Case) {
    let stream = &Stream::new(device).unwrap();
    for &(format, tf32) in types {
        let kernels = DenseKernels::new(format, tf32);
        check_each(stream, kernels.forward, BIAS_AND_RELU, case);
        check_each(stream, kernels.input_grad, RELU_MASK, case);
        check_each(stream, kernels.weight_grad, NOTHING, case);
    }
}

const WIDE: [(Format, bool); 2] = [(Format::F32, false), (Format::F64, false)];
const BF16: [(Format, bool); 1] = [(Format::Bf16, false)];
const TF32: (Format, bool) = (Format::F32, true);
const ALL: [(Format, bool); 5] = [WIDE[0], WIDE[1], BF16[0], (Format::F16, false), TF32];

const BATCH: Case =
    Case { extents: [19, 37, 70], batch: 2, shares_b: false, is_aligned: true, is_split: false };

fn strided_batches(device: &Device) {
    check_layouts(device, &ALL, BATCH);
    check_layouts(device, &ALL, Case { is_aligned: false, ..BATCH });
}

fn several_tiles_with_a_shared_operand(device: &Device) {
    check_layouts(
        device,
        &[BF16[0], TF32],
        Case { extents: [131, 259, 8], shares_b: true, ..BATCH },
    );
}

/// The jobs of these GEMMs have 1, 2 and 4 steps, and the right half of a last tile is partly or wholly
/// outside `C`. A block takes several jobs only on the emulator; the suite's `mlp/large.rs` fills a GPU.
fn deep_tiles_that_hold_half_their_results(device: &Device) {
    let stream = &Stream::new(device).unwrap();
    let forward = DenseKernels::new(Format::F16, false).forward;
    let hopper = forward.hopper.chunks(1).find(|kernel| kernel[0].0.is_deep()).unwrap();
    for extents in [[515, 397, 8], [515, 264, 72], [1030, 136, 200]] {
        let case = Case { extents, batch: 1, ..BATCH };
        check(stream, Kernels { hopper, ..forward }, BIAS_AND_RELU, case);
    }
}

fn split_batches(device: &Device) {
    check_layouts(device, &[WIDE[0]], Case { extents: [9, 11, 1030], is_split: true, ..BATCH });
    let stream = &Stream::new(device).unwrap();
    let case = Case { extents: [9, 11, 2100], is_split: true, ..BATCH };
    let DenseKernels { forward, input_grad, weight_grad } = DenseKernels::new(Format::F16, false);
    check_each(stream, Kernels { hopper: &forward.hopper[4..5], ..forward }, BIAS_AND_RELU, case);
    check_each(stream, Kernels { hopper: &input_grad.hopper[4..5], ..input_grad }, RELU_MASK, case);
    check_each(stream, Kernels { hopper: &weight_grad.hopper[4..5], ..weight_grad }, NOTHING, case);
}

fn thin_batches(device: &Device) {
    for extents in [[2, 2, 2], [70, 1, 33], [1, 70, 33], [33, 140, 1]] {
        check_layouts(device, &WIDE, Case { extents, ..BATCH });
    }
    check_layouts(device, &[TF32], Case { extents: [70, 3, 33], ..BATCH });
}

/// Makes each function a test on the emulator, and with the `cuda` feature one on a GPU too.
macro_rules! on_both_back_ends {
    ($($test:ident),+) => {
        mod emulated {$(
            #[test]
            fn $test() {
                super::$test(&crate::Device::emulator());
            }
        )+}

        #[cfg(feature = "cuda")]
        mod gpu {$(
            #[test]
            fn $test() {
                super::$test(&crate::Device::cuda(0).unwrap());
            }
        )+}
    };
}

on_both_back_ends!(
    strided_batches,
    several_tiles_with_a_shared_operand,
    deep_tiles_that_hold_half_their_results,
    split_batches,
    thin_batches
);
