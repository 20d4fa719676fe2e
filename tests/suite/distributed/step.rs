//! Ranks step as one optimizer would on their average gradient.

use fusedstep::distributed::{Communicator, copy_from_first};
use fusedstep::{Adam, DType, Error, Graph, Sgd, State, Stream};

use super::run::{MODES, Mode, Run, SHAPES, on_ranks};
use crate::support::*;

for_each_algorithm!(ranks_match_one_optimizer);

fn ranks_match_one_optimizer<A: Subject>() {
    for size in [1, 2, 4] {
        let mut single = Run::<A>::new(|builder| builder);
        single.train(0..5, 0..size, size);
        let report = single.model.report(&single.stream);
        assert_eq!((report.step, report.skipped_steps), (4, 1));
        assert!(report.grad_norm > 2.0, "the run should be clipped");
        assert_eq!(single.summary().step_counts, [3, 4, 4, 4, 4, 3]);

        for mode in MODES {
            single.assert_matched_by(on_ranks(size, |ranks| {
                let mut run = Run::<A>::new(|builder| mode.apply(builder, ranks.clone()));
                run.train_as(0..5, &ranks);
                (run.summary(), run.save())
            }));
        }
    }
}

#[test]
fn three_ranks_average_and_leave_the_gradients_unchanged() {
    for mode in MODES {
        on_ranks(3, |ranks| {
            let (stream, value) = (stream(), [0.25, 1.0, 4.0][ranks.rank()]);
            let mut model =
                Model::ones(&stream, Sgd::new(0.1), &[2, 2], |builder| mode.apply(builder, ranks));
            let grads = [(); 2].map(|()| Some(Guarded::f32(&stream, &[value; 2])));
            model.step(&stream, &grads).unwrap();
            assert_close("p", DType::F32, &model.values(&stream), &[0.825; 4]);
            assert_close("norm", DType::F32, &[model.report(&stream).grad_norm.into()], &[3.5]);
            assert!(grads.iter().flatten().all(|grad| grad.read(&stream) == [value; 2]));
        });
    }
}

#[test]
fn a_norm_that_overflows_only_in_the_sum_over_shards_skips_on_every_rank() {
    on_ranks(2, |ranks| {
        let stream = stream();
        let mut model =
            Model::ones(&stream, Sgd::new(0.1), &[1, 1], |builder| builder.sharded(ranks));
        assert!(model.step_with(&stream, 1.5e19).skipped);
        assert_eq!(model.values(&stream), [1.0; 2]);
    });
}

#[test]
fn more_ranks_than_tensors_and_no_tensors_are_valid() {
    for (mode, lengths) in
        MODES.into_iter().flat_map(|mode| [&[3][..], &[0], &[]].map(|l| (mode, l)))
    {
        on_ranks(4, |ranks| {
            let stream = stream();
            let mut model =
                Model::ones(&stream, Adam::new(0.1), lengths, |builder| mode.apply(builder, ranks));
            assert_eq!(model.step_with(&stream, 1.0).step, 1);
            assert_eq!(model.optimizer.step_counts(&stream).unwrap(), vec![1; lengths.len()]);
            assert_close("p", DType::F32, &model.values(&stream), &vec![0.9; lengths.iter().sum()]);
        });
    }
}

#[test]
fn each_state_is_on_one_rank_which_the_others_name() {
    let owners = on_ranks(4, |ranks| {
        let run = Run::<Adam>::new(|builder| builder.sharded(ranks.clone()));
        let owner = |index: usize| match run
            .model
            .optimizer
            .state::<f32>(&format!("p{index}"), State::FirstMoment)
        {
            Ok(view) if view.len() == SHAPES[index].1 => ranks.rank(),
            Err(Error::OnOtherRank { rank, .. }) if rank != ranks.rank() => rank,
            other => panic!("{other:?}"),
        };
        (0..SHAPES.len()).map(owner).collect::<Vec<_>>()
    });
    assert_eq!(owners, [[0, 0, 1, 3, 3, 3]; 4]);
}

#[test]
fn sharding_divides_the_memory() {
    const LEN: usize = 1 << 14;
    let bytes = |mode: Mode, tensors: usize| {
        on_ranks(4, |ranks| {
            let stream = Stream::new(&private_device()).unwrap();
            let params = (0..tensors).map(|_| Guarded::new(&stream, DType::Bf16, &[1.0; LEN]));
            let (params, before) = (params.collect(), stream.device().allocated_bytes());
            let _model = Model::new(&stream, &[Adam::new(0.1)], params, |builder| {
                mode.apply(builder, ranks)
            });
            stream.device().allocated_bytes() - before
        })
    };
    // The state takes 12 bytes. Averaging takes 4, for one share or for two.
    for (mode, expected) in [(Mode::DataParallel, 16.0), (Mode::Sharded, (12.0 + 8.0) / 4.0)] {
        for (few, many) in bytes(mode, 4).into_iter().zip(bytes(mode, 8)) {
            let each = (many - few) as f64 / (4 * LEN) as f64;
            assert!((expected..expected + 0.05).contains(&each), "{mode:?}: {each} a parameter");
        }
    }
}

#[test]
fn parameters_can_be_copied_from_the_first_rank() {
    on_ranks(3, |ranks| {
        let (stream, value) = (stream(), ranks.rank() as f64 + 1.0);
        let mut tensors = [(DType::F16, 3), (DType::F32, 0), (DType::F64, 2)]
            .map(|(dtype, len)| Guarded::new(&stream, dtype, &vec![value; len]));
        copy_from_first(&stream, &ranks, &mut tensors).unwrap();
        assert_eq!(tensors.map(|tensor| tensor.read(&stream)).concat(), [1.0; 5]);
    });
}

/// Replays one captured step of a lone rank, whose optimizer alone holds the communicator.
pub fn a_graph_matches_eager_steps(mode: Mode, ranks: impl Communicator) -> Outcome {
    let mut run = Run::<Adam>::new(|builder| mode.apply(builder, ranks));
    let mut single = Run::<Adam>::new(|builder| builder);
    let grads = run.grads(3, 0..1, 1);
    let graph = Graph::capture(&device(), |stream| run.model.step(stream, &grads))?;
    for _ in 0..3 {
        graph.launch(&run.stream)?;
        single.model.step(&single.stream, &grads)?;
    }
    single.assert_matched_by(vec![(run.summary(), run.save())]);

    drop(run.model.optimizer);
    graph.launch(&run.stream)?;
    single.model.step(&single.stream, &grads)?;
    let values = run.model.params.iter().map(|param| param.read(&run.stream));
    assert_eq!(values.collect::<Vec<_>>(), single.params());
    Ok(())
}
