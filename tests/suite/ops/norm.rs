//! Norms.

use fusedstep::ops::Norm;
use fusedstep::{DType, NormType, Stream};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::reference::{all_finite, norm, scaled};
use crate::support::*;

/// The norms that a call was asked for.
pub struct NormOutputs {
    pub total: Option<Guarded>,
    pub per_tensor: Option<Guarded>,
}

impl NormOutputs {
    pub fn new(stream: &Stream, tensors: usize, total: bool, per_tensor: bool) -> Self {
        let output = |wanted: bool, len| wanted.then(|| Guarded::f32(stream, &vec![-1.0; len]));
        Self { total: output(total, 1), per_tensor: output(per_tensor, tensors) }
    }

    #[track_caller]
    pub fn assert_norms_of(&self, stream: &Stream, norm_type: NormType, lists: &[Vec<f64>]) {
        let each: Vec<_> = lists.iter().map(|list| norm(norm_type, list)).collect();
        let total = [norm(norm_type, &each)];
        for (what, output, exact) in
            [("total", &self.total, &total[..]), ("norms", &self.per_tensor, &each)]
        {
            if let Some(output) = output {
                assert_close_at(0.0, what, DType::F32, &output.read(stream), exact);
            }
        }
    }

    fn fill<'a>(&'a mut self, stream: &Stream, mut norm: Norm<'a>, x: &[Guarded]) -> Outcome {
        if let Some(total) = &mut self.total {
            norm = norm.total(total);
        }
        if let Some(each) = &mut self.per_tensor {
            norm = norm.per_tensor(each);
        }
        norm.run(stream, &mut plan_for(stream, x), x)
    }
}

/// The total, and then each tensor's norm.
fn measure(stream: &Stream, norm: Norm<'_>, x: &[Guarded]) -> fusedstep::Result<Vec<f64>> {
    let mut outputs = NormOutputs::new(stream, x.len(), true, true);
    outputs.fill(stream, norm, x)?;
    Ok([outputs.total, outputs.per_tensor]
        .iter()
        .flatten()
        .flat_map(|out| out.read(stream))
        .collect())
}

#[test]
fn matches_the_reference() {
    let stream = stream();
    let outputs = select(&[(true, false), (false, true), (true, true)]);
    let flag = (option::weighted(0.8, any::<bool>()), flag_value());
    let unscale = option::of(Argument::within(-2.0..2.0));
    let cases = (shapes::<1>(COMPUTED_IN_F32), norm_type(), outputs, unscale, flag, any::<bool>());
    for_all(150, cases, |(shapes, norm_type, (total, each), unscale, flag, poisoned), values| {
        let (may_skip, old_flag) = flag;
        let x = values.list(&stream, &shapes, 0, poisoned);
        let (before, placed) = (read_all(&stream, &x), unscale.map(|factor| factor.place(&stream)));
        let mut flag = Guarded::i32(&stream, old_flag);
        let mut norm = match may_skip {
            None => Norm::new(norm_type),
            Some(false) => Norm::new(norm_type).overflow(&mut flag),
            Some(true) => Norm::new(norm_type).skip_or_raise(&mut flag),
        };
        if let Some(factor) = &placed {
            norm = norm.unscale(factor);
        }
        let mut outputs = NormOutputs::new(&stream, x.len(), total, each);
        outputs.fill(&stream, norm, &x)?;

        let skipped = may_skip == Some(true) && old_flag != 0;
        let factor = unscale.map_or(1.0, |factor| factor.value);
        let seen = |x: &Vec<f64>| if skipped { vec![] } else { scaled(x, factor) };
        let seen: Vec<_> = before.iter().map(seen).collect();
        outputs.assert_norms_of(&stream, norm_type, &seen);
        assert_flag(&stream, &flag, old_flag, may_skip.is_some() && !all_finite(&seen));
        assert_unchanged(&stream, &x, &before);
        Ok(())
    });
}

#[test]
fn tensors_with_hundreds_of_chunks_keep_their_own_norms() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    // A whole block, rather than a warp, adds up the partial sums of a tensor of over 256 chunks.
    let lengths = [3, 256 * 8192 + 1, 0, 256 * 8192, 5];
    let x = lengths.map(|len| {
        let mut list = values.signed(len.min(1000)).repeat(len.div_ceil(1000));
        list.truncate(len);
        list.last_mut().into_iter().for_each(|last| *last = -100.0);
        Guarded::f32(&stream, &list)
    });
    let stored = read_all(&stream, &x);
    for norm_type in [NormType::L2, NormType::Max] {
        let mut outputs = NormOutputs::new(&stream, x.len(), true, true);
        outputs.fill(&stream, Norm::new(norm_type), &x)?;
        outputs.assert_norms_of(&stream, norm_type, &stored);
    }
    Ok(())
}

#[test]
fn alignment_changes_no_bit() -> Outcome {
    let stream = stream();
    staggered::<1>(COMPUTED_IN_F32, |shapes, values| {
        measure(&stream, Norm::l2(), &values.list(&stream, shapes, 0, false))
    })
}

#[test]
fn a_list_may_mix_types_in_either_order() -> Outcome {
    let stream = stream();
    for dtypes in [[DType::Bf16, DType::F32], [DType::F32, DType::Bf16]] {
        let x = dtypes.map(|dtype| Guarded::new(&stream, dtype, &[1.0 / 64.0; 128]));
        assert_eq!(measure(&stream, Norm::l2(), &x)?[0], 0.25);
    }
    Ok(())
}

#[test]
fn empty_tensors_keep_their_index_and_have_norm_zero() -> Outcome {
    let stream = stream();
    let x = tensors(&stream, DType::F32, &[&[], &[3.0], &[], &[4.0], &[]]);
    assert_eq!(measure(&stream, Norm::l2(), &x)?, [5.0, 0.0, 3.0, 0.0, 4.0, 0.0]);
    assert_eq!(measure(&stream, Norm::l2(), &x[..1])?, [0.0, 0.0]);
    assert_eq!(measure(&stream, Norm::l2(), &[])?, [0.0]);
    Ok(())
}

#[test]
fn a_total_that_overflows_only_across_tensors_is_flagged() -> Outcome {
    let stream = stream();
    let (x, mut flag) =
        (tensors(&stream, DType::F32, &[&[1.5e19], &[1.5e19]]), Guarded::i32(&stream, 0));
    let norms = measure(&stream, Norm::l2().overflow(&mut flag), &x)?;
    assert_close_at(0.0, "norms", DType::F32, &norms, &[f64::INFINITY, 1.5e19, 1.5e19]);
    assert_flag(&stream, &flag, 0, true);
    Ok(())
}

#[test]
fn unscaling_comes_before_squaring() -> Outcome {
    let stream = stream();
    let x = tensors(&stream, DType::F32, &[&[3e30, 4e30]]);
    assert_close("norms", DType::F32, &measure(&stream, Norm::l2().unscale(1e-30), &x)?, &[5.0; 2]);
    Ok(())
}

#[test]
fn the_same_input_gives_the_same_bits_long() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let x: Vec<_> =
        (0..500).map(|index| values.tensor(&stream, DType::F32, index * 37 % 9000)).collect();
    let first = measure(&stream, Norm::l2(), &x)?;
    // Only a GPU runs blocks in an order that varies.
    for _ in 0..if stream.device().is_emulator() { 2 } else { 100 } {
        assert_same_bits("norms", &measure(&stream, Norm::l2(), &x)?, &first);
    }
    Ok(())
}
