//! Random cases against the reference. A GPU runs many more than the emulator has time for.

use fusedstep::DType;
use fusedstep::layers::Attention;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::case::{Case, Layout};
use super::storage::Spacing;
use crate::support::*;

const ON_GPU: bool = cfg!(feature = "cuda");

/// 1, primes, and both sides of where a warp's rows, a step or a tile ends.
const LENGTHS: &[usize] =
    &[1, 2, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97, 127, 128, 129, 191, 192, 193, 255, 256, 257];

/// Any settings for sequences of these lengths, with one head.
fn settings(lengths: impl Strategy<Value = [usize; 2]>) -> impl Strategy<Value = Case> {
    let kinds = (select(Attention::HEAD_WIDTHS), select(&[DType::F16, DType::Bf16][..]));
    let scale = option::weighted(0.3, 0.01_f32..0.5);
    (lengths, kinds, any::<bool>(), scale).prop_map(|(lengths, (width, dtype), causal, scale)| {
        Case { dtype, causal, scale, ..Case::new(lengths, width) }
    })
}

/// Queries and keys, half the time as many of each.
fn pairs(lengths: &'static [usize]) -> impl Strategy<Value = [usize; 2]> {
    prop_oneof![select(lengths).prop_map(|len| [len; 2]), [select(lengths), select(lengths)]]
}

fn check_all(on_emulator: u32, cases: impl Strategy<Value = Case>) {
    let count = if ON_GPU { 4 * on_emulator } else { on_emulator };
    for_all(count, cases, |case, values| case.check(&case.draw(values)));
}

#[test]
fn any_lengths_match_the_reference() {
    check_all(12, settings(pairs(LENGTHS)));
}

#[test]
fn both_sides_of_each_tile_edge_match_the_reference() -> Outcome {
    let widths = Attention::HEAD_WIDTHS;
    for (turn, &len) in LENGTHS.iter().enumerate().filter(|&(_, &len)| ON_GPU || len <= 129) {
        for &width in if ON_GPU { widths } else { &widths[turn % 3..][..1] } {
            let dtype = [DType::Bf16, DType::F16][turn % 2];
            let case = Case { dtype, causal: turn % 4 != 3, ..Case::new([len; 2], width) };
            case.check(&case.draw(&mut Values::new(0)))?;
        }
    }
    Ok(())
}

#[test]
fn padding_is_ignored_and_gets_zeros() {
    let lengths = || {
        let beyond = select(&[0, -1, i32::MIN, 1000, i32::MAX][..]);
        let inside = select(&LENGTHS[..16]).prop_map(|len| len as i32);
        vec(prop_oneof![1 => beyond, 3 => inside], 2)
    };
    let both = (option::weighted(0.8, lengths()), option::of(lengths()));
    let cases = (settings(pairs(&[40, 70, 140])), both);
    check_all(
        10,
        cases.prop_map(|(case, (lengths, key_lengths))| {
            let key_lengths = key_lengths.or(lengths.clone().filter(|_| case.keys != case.queries));
            Case { batch: 2, lengths, key_lengths, ..case }
        }),
    );
}

/// There are more jobs than multiprocessors, so on Hopper a block meets empty jobs between others.
#[test]
fn a_block_takes_padded_tiles_in_turn() -> Outcome {
    let lengths = [130, 0, 1, 129, 64].repeat(if ON_GPU { 14 } else { 1 });
    let case =
        Case { batch: lengths.len(), group: 2, lengths: Some(lengths), ..Case::new([130; 2], 32) };
    case.check(&case.draw(&mut Values::new(0)))
}

#[test]
fn any_heads_strides_and_gradients_match_the_reference() {
    let strided = |unit| std::array::from_fn(|_| Spacing::any(unit)).prop_map(Layout::Strided);
    let layout = prop_oneof![2 => strided(8), 1 => strided(1), 1 => Just(Layout::Packed)];
    let wanted = prop_oneof![Just([true; 3]), any::<[bool; 3]>()];
    let lengths = if ON_GPU { &[1, 5, 17, 70, 131][..] } else { &[1, 3, 17] };
    let cases = (settings(pairs(lengths)), [1..3_usize, 1..3, 1..4], layout, wanted);
    check_all(
        12,
        cases.prop_map(|(case, [batch, key_heads, group], layout, wanted)| {
            let keys = if matches!(layout, Layout::Packed) { case.queries } else { case.keys };
            Case { batch, key_heads, group, layout, wanted, keys, ..case }
        }),
    );
}

/// Whole tiles are moved by other code than those at an edge, and only if they are aligned.
#[test]
fn whole_tiles_of_a_group_take_any_strides() -> Outcome {
    for (gap, offset) in [(8, 0), (0, 1), (3, 0)] {
        let layout = Layout::Strided([Spacing { order: [1, 2, 0], gaps: [gap; 3], offset }; 8]);
        let case = Case { group: 2, layout, ..Case::new([130; 2], 32) };
        case.check(&case.draw(&mut Values::new(0)))?;
    }
    Ok(())
}

/// Long enough to go round any ring of stages several times.
#[cfg(feature = "cuda")]
#[test]
fn sequences_match_the_reference_long() -> Outcome {
    for (lengths, width, causal) in
        [([769; 2], 64, true), ([300, 1100], 128, true), ([1031, 260], 32, false)]
    {
        let case = Case { group: 2, causal, ..Case::new(lengths, width) };
        case.check(&case.draw(&mut Values::new(0)))?;
    }
    Ok(())
}
