//! Muon beside AdamW, with all that an optimizer offers.

use fusedstep::{
    AdjustLr, DType, Graph, LoadOptions, MatrixLayout, Muon, Optimizer, Result, State, Stream,
    TensorRef,
};

use super::run::*;
use crate::distributed::run::{MODES, Mode, on_ranks};
use crate::support::*;

const BF16: Placement = Placement { dtype: DType::Bf16, offset: 0 };

/// A wide and a tall matrix that share a bucket, a square one, and AdamW's parameters.
const MODEL: [Spec<'_>; 5] = [
    ("up", &[16, 8], BF16),
    ("down", &[8, 16], F32),
    ("out", &[8, 8], F32),
    ("head.weight", &[40, 8], BF16),
    ("gain", &[1, 8], F32),
];

fn model(options: impl FnOnce(Builder<'_>) -> Builder<'_>) -> Result<Run> {
    Run::split(stream(), quick(), &MODEL, options)
}

#[test]
fn each_parameter_gets_what_its_own_algorithm_would_give_it_alone() -> Outcome {
    let mut run = model(|options| options)?;
    let start: Vec<_> = run.params.iter().map(|param| param.read(&run.stream)).collect();
    let grads = run.grads(0);
    run.step(&grads)?;
    for (index, (name, shape, at)) in MODEL.into_iter().enumerate() {
        let params = vec![Guarded::new(&run.stream, at, &start[index])];
        let settings = if index < 3 { quick().into() } else { adamw().into() };
        let named = [(name, TensorRef::from(&params[0]).with_shape(shape))];
        let optimizer = Optimizer::builder(&run.stream).group("all", settings, named).build()?;
        let mut alone = Run { stream: stream(), params, optimizer };
        alone.step(&grads[index..=index])?;
        assert_same_bits(name, &run.params[index].read(&run.stream), &alone.weights());
    }
    Ok(())
}

#[test]
fn a_group_that_is_added_has_its_own_iteration() -> Outcome {
    let mut run = Run::single(quick(), &[6, 20], &[0.0; 120])?;
    let settings = Muon::new(1.0).momentum(0.0).ns_steps(1);
    run.params.push(Guarded::f32(&run.stream, &[0.0; 120]));
    let named = [("late", TensorRef::from(&run.params[1]).with_shape(&[6, 20]))];
    run.optimizer.add_group(&run.stream, "late", settings.clone().into(), named)?;
    let grads = run.grads(0);
    run.step(&grads)?;
    let moved: Vec<_> = run.params[1].read(&run.stream).into_iter().map(|x| -x).collect();
    assert_same_bits("the update", &moved, &update_of(&settings, &[6, 20], &grads[1]));
    Ok(())
}

#[test]
fn a_matrix_without_a_gradient_is_left_alone_and_disturbs_no_other() -> Outcome {
    let (mut run, mut whole) = (model(|options| options)?, model(|options| options)?);
    let (mut grads, before) = (run.grads(0), run.weights());
    whole.step(&grads)?;
    grads[0].clear();
    run.step(&grads)?;
    assert_same_bits(
        "the weights",
        &run.weights(),
        &[&before[..128], &whole.weights()[128..]].concat(),
    );
    assert_same_bits("M", &run.state("up", State::Momentum), &[0.0; 128]);
    assert_eq!(run.optimizer.step_counts(&run.stream)?, [0, 1, 1, 1, 1]);
    Ok(())
}

/// With no room to spare, each matrix finds in the scratch what another has left there.
#[test]
fn a_matrix_that_sits_out_some_steps_spoils_no_later_one() -> Outcome {
    let specs: [Spec<'_>; 3] = [("a", &[5, 11], F32), ("b", &[5, 9], F32), ("head", &[1], F32)];
    let weights = |bytes| {
        let mut run = Run::split(stream(), quick(), &specs, |b| b.max_scratch_bytes(bytes))?;
        for step in 0..6 {
            let mut grads = run.grads(step);
            grads[0].truncate(if (1..5).contains(&step) { 0 } else { usize::MAX });
            run.step(&grads)?;
        }
        fusedstep::Result::Ok(run.weights())
    };
    let (shared, apart) = (weights(0)?, weights(usize::MAX)?);
    assert!(shared.iter().all(|weight| weight.is_finite()));
    assert_same_bits("the weights", &shared, &apart);
    Ok(())
}

#[test]
fn the_scratch_is_bounded_and_its_size_changes_no_bit() -> Outcome {
    let specs: [Spec<'_>; 2] = [("w", &[3, 8, 64], F32), ("head", &[1], F32)];
    let with_limit = |bytes| {
        let (device, settings) = (private_device(), quick().layout("w", MatrixLayout::stack()));

        let mut run = Run::split(Stream::new(&device)?, settings, &specs, |options| {
            options.max_scratch_bytes(bytes)
        })?;
        let allocated = device.allocated_bytes();
        run.step(&run.grads(0))?;
        assert_eq!(device.allocated_bytes(), allocated);
        fusedstep::Result::Ok((allocated, run.weights()))
    };
    // A matrix needs two copies of itself and four of its Gram matrix, in `f16`.
    let each = 2 * (2 * 8 * 64 + 4 * 8 * 8);
    let (least, expected) = with_limit(0)?;
    for (limit, matrices) in [(3 * each - 1, 2), (usize::MAX, 3)] {
        let (allocated, weights) = with_limit(limit)?;
        assert_eq!(allocated - least, (matrices - 1) * each);
        assert_same_bits("the weights", &weights, &expected);
    }
    Ok(())
}

#[test]
fn the_moving_average_follows_the_master_weights() -> Outcome {
    let mut run = model(|options| options.moving_average(0.75))?;
    let before = run.state("up", State::MasterWeights);
    run.step(&run.grads(0))?;
    let after = run.state("up", State::MasterWeights);
    let expected: Vec<_> = before.iter().zip(after).map(|(a, b)| 0.75 * a + 0.25 * b).collect();
    assert_close("the average", DType::F32, &run.state("up", State::MovingAverage), &expected);
    Ok(())
}

#[test]
fn a_graph_replays_the_step_and_follows_its_settings() -> Outcome {
    let (mut eager, mut replayed) = (model(|options| options)?, model(|options| options)?);
    let values = eager.grads(0);
    let grads: Vec<_> = values.iter().map(|grad| Guarded::f32(&eager.stream, grad)).collect();
    let graph = Graph::capture(&device(), |stream| {
        replayed.optimizer.step(stream, updates(&mut replayed.params, &grads))
    })?;
    for settings in [quick(), quick().lr(0.3).momentum(0.5).adjust_lr(AdjustLr::MatchRmsAdamw)] {
        for run in [&mut eager, &mut replayed] {
            run.optimizer.set_settings(&run.stream, "muon", settings.clone().into())?;
        }
        eager.step(&values)?;
        graph.launch(&replayed.stream)?;
        assert_same_bits("the weights", &replayed.weights(), &eager.weights());
    }
    Ok(())
}

#[test]
fn a_new_rate_allocates_nothing_on_the_host() -> Outcome {
    let Run { stream, mut optimizer, .. } = Run::single(quick(), &[2, 3], &[0.0; 6])?;
    let allocations = host_allocations(|| optimizer.set_lr(&stream, 0.5).unwrap());
    assert_eq!(allocations.count, 0);
    Ok(())
}

#[test]
fn a_run_resumes_bit_for_bit_but_not_into_another_iteration() -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut run) = (folder.path().join("muon.safetensors"), model(|options| options)?);
    run.step(&run.grads(0))?;
    run.optimizer.save(&run.stream, &path)?;
    let resume = |settings: Muon, options| {
        let mut resumed = Run::split(stream(), settings, &MODEL, |options| options)?;
        for (param, saved) in resumed.params.iter_mut().zip(&run.params) {
            param.write(&resumed.stream, &saved.read(&run.stream));
        }
        resumed.optimizer.load_with(&resumed.stream, &path, &mut resumed.params, options)?;
        fusedstep::Result::Ok(resumed)
    };
    let longer = resume(quick().ns_steps(3), LoadOptions::new().use_saved_settings()).map(drop);
    assert_refused!(longer, Checkpoint, "`ns_steps`", "3 in the optimizer", "keep_settings");
    let longer = resume(quick().ns_steps(3), LoadOptions::new().keep_settings())?;
    assert_same_bits("M", &longer.state("up", State::Momentum), &run.state("up", State::Momentum));

    let mut resumed = resume(quick().lr(7.0), LoadOptions::new().use_saved_settings())?;
    resumed.step(&run.grads(1))?;
    run.step(&run.grads(1))?;
    assert_same_bits("the weights", &resumed.weights(), &run.weights());
    Ok(())
}

#[test]
fn a_load_compares_only_the_layouts_of_parameters_that_both_sides_have() -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("muon.safetensors");
    let build = |settings: Muon, stack| {
        let specs: [Spec<'_>; 3] =
            [("w", &[2, 4], F32), (stack, &[2, 2, 2], F32), ("head", &[1], F32)];
        Run::split(stream(), settings.layout(stack, MatrixLayout::stack()), &specs, |b| b)
    };
    let mut saved = build(quick().portable(true), "old")?;
    saved.optimizer.save(&saved.stream, &path)?;
    let resume = |settings| {
        let mut run = build(settings, "new")?;
        let options = LoadOptions::new().use_saved_settings().allow_added().allow_dropped();
        run.optimizer.load_with(&run.stream, &path, &mut run.params, options)?;
        fusedstep::Result::Ok(run.optimizer.settings("muon")?.get())
    };
    assert_eq!(resume(quick().lr(7.0))?, Some(quick().layout("new", MatrixLayout::stack())));
    let transposed = MatrixLayout::matrix().transposed();
    assert_refused!(resume(quick().layout("w", transposed.clone())), Checkpoint, "`layouts`");
    assert_refused!(resume(quick().default_layout(transposed)), Checkpoint, "`default_layout`");
    Ok(())
}

/// Each rank's gradient is a multiple of a quarter, so their average is exact.
#[test]
fn ranks_orthogonalise_whole_averaged_gradients() -> Outcome {
    let grads_of = |run: &Run, rank| {
        let quarters = |grad: Vec<f64>| grad.into_iter().map(|x| (4.0 * x).round() / 4.0).collect();
        run.grads(rank).into_iter().map(quarters).collect::<Vec<Vec<_>>>()
    };
    let mut alone = model(|options| options)?;
    let pairs = grads_of(&alone, 0).into_iter().zip(grads_of(&alone, 1));
    let average = pairs.map(|(a, b)| a.iter().zip(b).map(|(a, b)| (a + b) / 2.0).collect());
    alone.step(&average.collect::<Vec<_>>())?;
    for mode in MODES {
        let found = on_ranks(2, |ranks| {
            let rank = fusedstep::distributed::Communicator::rank(&ranks) as u64;
            let mut run =
                model(|options| mode.apply(options.max_scratch_bytes(rank as usize), ranks))
                    .unwrap();
            run.step(&grads_of(&run, rank)).unwrap();
            run.weights()
        });
        found
            .iter()
            .for_each(|found| assert_same_bits(format!("{mode:?}"), found, &alone.weights()));
    }
    Ok(())
}

/// By elements alone, the first rank would get both matrices, and the second the output layer.
#[test]
fn ranks_share_out_matrices_by_their_work() {
    let specs: [Spec<'_>; 3] =
        [("a", &[256, 256], F32), ("b", &[256, 256], F32), ("head", &[512, 256], F32)];
    let kept = on_ranks(2, |ranks| {
        let settings = Muon::new(0.1).ns_steps(20);
        let run =
            Run::split(stream(), settings, &specs, |b| Mode::Sharded.apply(b, ranks)).unwrap();
        ["a", "b"].map(|name| run.optimizer.state::<f32>(name, State::Momentum).is_ok())
    });
    assert_eq!(kept, [[true, false], [false, true]]);
}
