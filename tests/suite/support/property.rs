//! Seeded property tests, and the shapes that they draw.

use fusedstep::DType;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{Outcome, Placement, Shapes, Values};

/// The types that one list may mix.
pub const COMPUTED_IN_F32: &[DType] = &[DType::F32, DType::F16, DType::Bf16];

/// Runs `test` on `cases` draws, or on `PROPTEST_CASES`. They are the same on every run.
#[track_caller]
pub fn for_all<S: Strategy>(
    cases: u32,
    strategy: S,
    test: impl Fn(S::Value, &mut Values) -> Outcome,
) {
    let defaults = Config::default();
    let config = Config {
        cases: if std::env::var_os("PROPTEST_CASES").is_some() { defaults.cases } else { cases },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..defaults
    };
    let seeded = (strategy, any::<u64>().no_shrink());
    let result = TestRunner::new(config)
        .run(&seeded, |(case, seed)| Ok(test(case, &mut Values::new(seed))?));
    if let Err(failure) = result {
        panic!("{failure}");
    }
}

/// Mostly lengths next to where a wide access, a block or a chunk ends.
fn length() -> impl Strategy<Value = usize> {
    let near = |edges: &'static [usize]| {
        (select(edges), 0..3_usize).prop_map(|(edge, step)| edge - 1 + step)
    };
    prop_oneof![
        1 => Just(0),
        3 => near(&[2, 4, 8]),
        3 => near(&[1024, 2048]),
        2 => near(&[8192, 8192, 16_384]),
        2 => 0..3000_usize,
    ]
}

/// One of `dtypes`. Most are aligned, since one unaligned tensor can take a whole entry off the
/// fast path.
fn placement(dtypes: &'static [DType]) -> impl Strategy<Value = Placement> + Clone {
    let offset = prop_oneof![3 => Just(0), 1 => 1..8_usize];
    (select(dtypes), offset).prop_map(|(dtype, offset)| Placement { dtype, offset })
}

/// A few entries of any length, or more short ones than fit in a block that gives each a thread or
/// a warp.
pub fn shapes<const N: usize>(dtypes: &'static [DType]) -> impl Strategy<Value = Shapes<N>> {
    let entry: [_; N] = std::array::from_fn(|_| placement(dtypes));
    prop_oneof![
        1 => Just(Vec::new()),
        20 => vec((length(), entry.clone()), 1..5),
        1 => vec((0..10_usize, entry), 65..70),
    ]
}

/// Like [`shapes`], but if `f64` is `offered`, some lists are all of it.
pub fn shapes_or_f64<const N: usize>(offered: bool) -> impl Strategy<Value = Shapes<N>> {
    let rare = if offered { &[DType::F64] } else { COMPUTED_IN_F32 };
    prop_oneof![3 => shapes(COMPUTED_IN_F32), 1 => shapes(rare)]
}

/// Checks that `run` gives the same bits on aligned tensors as on ones at offsets 0 to 7, a
/// different one for each role.
#[track_caller]
pub fn staggered<const N: usize>(
    dtypes: &[DType],
    run: impl Fn(&Shapes<N>, &mut Values) -> fusedstep::Result<Vec<f64>>,
) -> Outcome {
    for &dtype in dtypes {
        let at = |offset: &dyn Fn(usize) -> usize| {
            let entry = std::array::from_fn(|role| Placement { dtype, offset: offset(role) });
            run(&vec![(1025, entry)], &mut Values::new(0))
        };
        let aligned = at(&|_| 0)?;
        for first in 0..8 {
            let what = format!("{dtype} from offset {first}");
            super::assert_same_bits(what, &at(&|role| (first + role) % 8)?, &aligned);
        }
    }
    Ok(())
}
