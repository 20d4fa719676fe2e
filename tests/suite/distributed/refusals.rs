//! Ranks that do not match all get an error, and none is left waiting.

use fusedstep::distributed::{Communicator, InProcess, copy_from_first};
use fusedstep::{Adam, Buffer, DType, Graph, LossScale, Optimizer, Result, Sgd, Stream, TensorMut};

use super::run::{Mode, on_ranks};
use crate::support::*;

struct Setup {
    mode: Mode,
    settings: Adam,
    max_norm: f64,
    scale: f64,
    params: Vec<(&'static str, DType, Vec<f64>)>,
}

/// What each of three ranks gets from `build`, when the last has made `change`.
fn build_with(change: fn(&mut Setup)) -> Vec<Result<()>> {
    on_ranks(3, |ranks| {
        let params = vec![("a", DType::F32, vec![1.0; 2]), ("b", DType::F16, vec![1.0; 2])];
        let settings = Adam::new(0.1);
        let mut setup = Setup { mode: Mode::Sharded, settings, max_norm: 1.0, scale: 8.0, params };
        if ranks.rank() == 2 {
            change(&mut setup);
        }
        let stream = stream();
        let tensors =
            setup.params.iter().map(|(_, dtype, values)| Guarded::new(&stream, *dtype, values));
        let tensors: Vec<_> = tensors.collect();
        let builder = Optimizer::builder(&stream)
            .group("all", setup.settings, setup.params.iter().map(|param| param.0).zip(&tensors))
            .loss_scale(LossScale::fixed(setup.scale))
            .clip_global_norm(setup.max_norm);
        // A handle outlives the builder, so that no rank is freed by another's leaving.
        setup.mode.apply(builder, ranks.clone()).build().map(drop)
    })
}

#[test]
fn each_difference_is_refused_on_every_rank() {
    assert!(build_with(|_| ()).iter().all(Result::is_ok));
    type Change = fn(&mut Setup);
    let changes: [(Change, &str); 10] = [
        (|setup| setup.mode = Mode::DataParallel, "shards"),
        (|setup| setup.settings.lr = 0.2, "settings"),
        (|setup| setup.max_norm = 2.0, "clipping"),
        (|setup| setup.scale = 4.0, "loss scale"),
        (|setup| setup.params[0].0 = "c", "names"),
        (|setup| setup.params.reverse(), "order"),
        (|setup| setup.params[0].2.push(0.0), "lengths"),
        (|setup| setup.params[1].1 = DType::Bf16, "types"),
        (|setup| setup.params.clear(), "parameters"),
        (|setup| setup.params[1].2[1] = 0.5, "copy_from_first"),
    ];
    for (change, word) in changes {
        for outcome in build_with(change) {
            assert_refused!(outcome, RanksDiffer, "rank 2", word);
        }
    }
}

#[test]
fn one_ranks_own_error_fails_the_others() {
    let mut outcomes = build_with(|setup| setup.settings.lr = -1.0);
    assert_refused!(outcomes.pop().unwrap(), InvalidSetting, "`lr`");
    for outcome in outcomes {
        assert_refused!(outcome, RankFailed, "rank 2");
    }
}

#[test]
fn a_rank_that_has_gone_or_makes_another_call_is_named() {
    on_ranks(2, |ranks| {
        let (stream, rank) = (stream(), ranks.rank());
        let mut values = Buffer::from_slice(&stream, &vec![1.0_f32; rank + 1]).unwrap();
        assert_refused!(ranks.sum(&stream, values.view_mut(), None), RanksDiffer, "rank 1", "call");
        assert_refused!(ranks.sum(&stream, values.view_mut(), Some(2)), InvalidSetting, "`root`");

        let mut model = Model::ones(&stream, Sgd::new(0.1), &[1], |builder| builder.sharded(ranks));
        let grads = [Some(Guarded::f32(&stream, &[1.0]))];
        let captured = Graph::capture(&device(), |stream| model.step(stream, &grads));
        assert_refused!(captured, Capturing, "host");
        if rank == 0 {
            assert_refused!(model.step(&stream, &grads), RankFailed, "rank 1");
            assert_eq!(model.values(&stream), [1.0]);
        }
    });
}

#[test]
fn another_ranks_tensors_are_checked_too() {
    on_ranks(2, |ranks: InProcess| {
        let stream = stream();
        let mut model =
            Model::ones(&stream, Sgd::new(0.1), &[2, 2], |builder| builder.sharded(ranks));
        let grads = [2, 3].map(|len| Some(Guarded::f32(&stream, &vec![1.0; len])));
        assert_refused!(model.step(&stream, &grads), LengthMismatch, "`p1`");
        model.params.reverse();
        assert_refused!(model.step(&stream, &[None, None]), ParameterMoved, "`p0`");
    });
}

#[test]
fn nothing_is_copied_from_the_first_rank_unless_all_have_the_same_dense_tensors() {
    on_ranks(2, |ranks| {
        let (stream, rank) = (stream(), ranks.rank());
        let values = [rank as f64; 4];
        // Both types have the same size, so the transport would see no difference.
        let mut tensor = Guarded::new(&stream, [DType::F16, DType::Bf16][rank], &values);
        let copied = copy_from_first(&stream, &ranks, [&mut tensor]);
        assert_refused!(copied, RanksDiffer, "rank 1", "types");
        assert_eq!(tensor.read(&stream), values);

        let mut tensor = Guarded::f32(&stream, &values);
        let laid_out = TensorMut::from(&mut tensor).with_layout(&[2, 2], &[[2, 1], [1, 2]][rank]);
        let copied = copy_from_first(&stream, &ranks, [laid_out]);
        refusal(copied, &[["rank 1 failed", "not contiguous"][rank]]);
        assert_eq!(tensor.read(&stream), values);
    });
}

#[test]
fn a_communicator_cannot_take_a_parameter_to_a_stream_that_would_not_keep_it_alive() {
    let stream = stream();
    let wanderer =
        LoneRank::new(|_, bytes| bytes.view().to_vec(&crate::support::stream()).map(drop));
    let mut model = Model::ones(&stream, Sgd::new(0.1), &[1], |builder| builder.sharded(wanderer));
    assert_refused!(model.step(&stream, &[None]), WrongStream, "lent");
}

#[test]
fn weights_that_have_the_same_norm_on_every_rank_but_other_bits_are_refused() {
    type Change = fn(&mut Setup);
    let changes: [Change; 3] = [
        |setup| setup.params[0].2[0] = -1.0,
        |setup| setup.params[1].2[1] = -1.0,
        |setup| setup.params[0].2[1] = 1.0 - 0.5_f64.powi(24),
    ];
    for outcome in changes.into_iter().flat_map(build_with) {
        assert_refused!(outcome, RanksDiffer, "rank 2", "copy_from_first");
    }
}

/// A free between two ranks' launches can deadlock NCCL.
#[test]
fn copying_from_the_first_rank_frees_nothing_between_its_collectives() -> Outcome {
    let (stream, (note, notes)) = (Stream::new(&private_device())?, std::sync::mpsc::channel());
    let ranks = LoneRank::new(move |stream, _| {
        note.send(stream.device().allocated_bytes()).map_err(fusedstep::Error::external)
    });
    copy_from_first(&stream, &ranks, [&mut Buffer::<f32>::zeroed(&stream, 1)?])?;
    let allocated: Vec<_> = notes.try_iter().collect();
    assert_eq!(allocated, [allocated[0]; 2]);
    Ok(())
}
