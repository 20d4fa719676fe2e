//! On small integers every sum is exact in any order, so every kernel must give the same results.

use fusedstep::mlp::Activation;

use super::case::{ByRole, Case, Precision, Role};
use super::inputs::Data;
use super::passes::{Tensors, forward_only, run};
use super::reference::Bounds;
use super::shapes::{DEEP, MORE_ON_A_GPU, NARROW, PACK, Sizes, TALL, WIDE, cases};
use crate::support::*;

/// Checks one case on some choices of kernels, and returns the results.
fn check_on(choices: &[Case], values: &mut Values) -> ByRole<Vec<f64>> {
    let inputs = Data::Integers.draw(&choices[0], values);
    let bounds = Bounds::new(&choices[0], &inputs);
    choices.iter().for_each(|case| bounds.assert_hold(case, &run(case, &inputs)));
    bounds.exact()
}

fn check_each(shapes: &[(&[usize], usize)], precisions: &[Precision]) {
    for &(widths, batch) in shapes {
        for &precision in precisions {
            check_on(&Case::new(widths, batch, precision).on_every_kernel(), &mut Values::new(0));
        }
    }
}

fn check_any(count: u32, sizes: Sizes) {
    for_all(
        count * MORE_ON_A_GPU,
        cases(sizes, &[Activation::Relu, Activation::None]),
        |case, values| {
            check_on(&case.on_every_kernel(), values);
            Ok(())
        },
    );
}

/// One for each size of element in each family of kernels.
const FAMILIES: [Precision; 4] = [Precision::F16, Precision::Tf32, Precision::F32, Precision::F64];

#[test]
fn wide_networks() {
    check_any(6, WIDE);
}

#[test]
fn narrow_networks() {
    check_any(9, NARROW);
}

#[test]
fn tall_batches() {
    check_any(6, TALL);
}

#[test]
fn deep_networks() {
    check_any(4, DEEP);
}

/// Each size is in turn the inputs, the outputs and the batch, so it is each GEMM's m, n and k.
#[test]
fn both_sides_of_every_tile_edge() {
    let each_way = |step: usize, precisions: &[Precision]| {
        let [small, middle, large] =
            [[16, 32], [64, 16], [128, 256]].map(|edges| edges.map(|e| [e - step, e, e + step]));
        for (edge, side) in [0, 1].into_iter().flat_map(|edge| [0, 1, 2].map(|side| (edge, side))) {
            let [a, b, c] = [small, middle, large].map(|sizes| sizes[edge][side]);
            check_each(&[(&[a, b], c), (&[b, c], a), (&[c, a], b)], precisions);
        }
    };
    each_way(1, &FAMILIES);
    each_way(PACK, &[Precision::Bf16]);
}

#[test]
fn sums_longer_than_any_pipeline() {
    check_each(&[(&[648, 8], 9), (&[8, 648], 9), (&[8, 8], 1283)], &FAMILIES);
    check_each(&[(&[651, 1], 9), (&[1, 651], 9), (&[1, 1], 1283)], &[Precision::Bf16]);
}

/// With few results and a very wide input or output, those GEMMs use split-K too.
#[test]
fn deep_and_skinny_layers() {
    check_each(&[(&[2056, 8, 2048], 3), (&[2051, 1], 2)], &FAMILIES);
}

/// In `f32` and `f64`, outputs that fit in 16 bytes have their own kernels.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "slow")]
fn thin_layers_of_every_width() {
    for outputs in 1..=5 {
        let shapes = [(&[1100, outputs][..], 9), (&[7, 131, outputs], 1030), (&[2052, outputs], 2)];
        check_each(&shapes, &[Precision::F32, Precision::F64]);
    }
}

/// A block that takes one tile after another starts each at a different stage of its pipeline.
#[test]
fn more_tiles_than_multiprocessors() {
    for (widths, batch) in [(&[136, 520][..], 270), (&[16, 72, 8], 1700)] {
        check_on(&[Case::new(widths, batch, Precision::F16)], &mut Values::new(0));
    }
}

#[test]
fn narrow_networks_of_many_launches() {
    for widths in [&[72; 17][..], &[24; 18]] {
        let exact = check_on(&[Case::new(widths, 9, Precision::F16)], &mut Values::new(0));
        assert!(exact[&Role::Dx].iter().any(|&dx| dx != 0.0), "no gradient reaches the input");
    }
}

/// Apex adds the wrong element of the bias here: the width is no multiple of 4, and the output has
/// more elements than it launches threads.
#[test]
fn each_column_gets_its_own_bias() {
    const WIDTH: usize = 131;
    for precision in [Precision::F16, Precision::F32] {
        let case = Case::new(&[1, WIDTH], 2100, precision);
        let bias: Vec<_> = (0..WIDTH).map(|column| column as f64).collect();
        let mut inputs = Data::Integers.draw(&case, &mut Values::new(0));
        inputs.extend([(Role::X, vec![0.0; case.batch]), (Role::Bias(0), bias.clone())]);
        assert!(forward_only(&case, &inputs).chunks(WIDTH).all(|row| row == bias), "{case:?}");
    }
}

#[test]
fn any_one_tensor_may_be_unaligned() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let kinds = [Precision::F16, Precision::F32].map(|each| Case::new(&[24, 40, 16], 11, each));
    for case in kinds.iter().flat_map(Case::on_every_kernel) {
        let inputs = Data::Integers.draw(&case, &mut values);
        let bounds = Bounds::new(&case, &inputs);
        for unaligned in case.roles() {
            let offset = |role| if role == unaligned { 1 + values.index(3) } else { 0 };
            let outputs = Tensors::at_offsets(&stream, &case, &inputs, offset).run(&stream)?;
            bounds.assert_hold(&case, &outputs);
        }
    }
    Ok(())
}

/// Split-K's partial sums over the batch are wider than a half-precision workspace's elements.
#[test]
fn the_workspace_of_a_split_batch_may_start_anywhere() -> Outcome {
    let stream = stream();
    for case in Case::new(&[8, 16, 8], 600, Precision::Bf16).on_every_kernel() {
        let inputs = Data::Integers.draw(&case, &mut Values::new(0));
        let bounds = Bounds::new(&case, &inputs);
        for start in [1, 2, 7] {
            let offset = |role: Role| if role.is_private() { start } else { 0 };
            let outputs = Tensors::at_offsets(&stream, &case, &inputs, offset).run(&stream)?;
            bounds.assert_hold(&case, &outputs);
        }
    }
    Ok(())
}
