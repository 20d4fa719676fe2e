//! Capturing work once and replaying it.

use std::iter::zip;
use std::num::ParseIntError;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fusedstep::distributed::InProcess;
use fusedstep::ops::{Norm, Step, StepTensors};
use fusedstep::{
    Adam, Buffer, DType, Device, Error, GradAccumulator, Graph, LossScale, LossScaler, NormType,
    Plan, Sgd, Stream, Update,
};

use crate::distributed::run::MODES;
use crate::distributed::step::a_graph_matches_eager_steps;
use crate::support::*;

for_each_algorithm!(replays_have_the_bits_of_eager_steps, eager_steps_do_not_disturb_a_graph);

fn replays_have_the_bits_of_eager_steps<A: Subject>() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(1));
    let scaling = LossScale::dynamic().initial(4.0).growth_interval(2);
    let [mut model, mut twin] = [(); 2].map(|()| {
        Model::mixed(&stream, A::typical(), |builder| {
            builder.loss_scale(scaling).clip_global_norm(9.0)
        })
    });
    let mut grads = model.random_grads(&stream, &mut values);
    grads[1] = None;
    let graph = Graph::capture(stream.device(), |stream| model.step(stream, &grads))?;
    model.assert_same(&stream, &mut twin);

    for (round, scale) in [2.0, 2.0, 4.0, 2.0, 2.0, 4.0].into_iter().enumerate() {
        let mut lists: Vec<_> =
            grads.iter().flatten().map(|grad| values.signed(grad.len())).collect();
        if round % 3 == 0 {
            values.poison(lists.iter_mut());
        }
        zip(grads.iter_mut().flatten(), lists).for_each(|(grad, list)| grad.write(&stream, &list));
        let settings =
            A::typical().at_lr(0.1 / (round + 1) as f64).at_decay_rate(0.01 * round as f64);
        model.optimizer.set_settings(&stream, "group0", settings)?;
        twin.optimizer.set_settings(&stream, "group0", settings)?;

        graph.launch(&stream)?;
        twin.step(&stream, &grads)?;
        stream.synchronize()?;
        assert_eq!(model.optimizer.poll_report().unwrap().loss_scale, scale);
        model.assert_same(&stream, &mut twin);
    }
    Ok(())
}

fn eager_steps_do_not_disturb_a_graph<A: Subject>() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(1));
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::mixed(&stream, A::typical(), |builder| builder));
    let sets = [(); 3].map(|()| model.random_grads(&stream, &mut values));
    let mut graphs = Vec::new();
    for grads in &sets[..2] {
        graphs.push(Graph::capture(stream.device(), |stream| model.step(stream, grads))?);
    }
    // An eager step first has the addresses of the latest capture, which were never uploaded.
    for (set, replay) in [(1, false), (0, true), (2, false), (1, true), (2, false), (0, true)] {
        if replay { graphs[set].launch(&stream) } else { model.step(&stream, &sets[set]) }?;
        twin.step(&stream, &sets[set])?;
    }
    model.assert_same(&stream, &mut twin);
    Ok(())
}

#[test]
fn the_learning_rate_and_bias_correction_advance_on_replay() -> Outcome {
    let stream = stream();
    let mut model = Model::ones(&stream, Adam::new(0.5), &[1], |builder| builder);
    let grads = [Some(Guarded::f32(&stream, &[1.0]))];
    let graph = Graph::capture(stream.device(), |stream| model.step(stream, &grads))?;
    for lr in [0.1, 0.01, 0.001] {
        model.optimizer.set_lr(&stream, lr)?;
        graph.launch(&stream)?;
    }
    assert_eq!(model.report(&stream).step, 3);
    assert_close("p", DType::F32, &model.values(&stream), &[0.889]);
    Ok(())
}

#[test]
fn a_graph_keeps_what_it_uses_alive_and_then_frees_it() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let mut scaler = LossScaler::new(&stream, LossScale::fixed(2.0))?;
    let params = tensors(&stream, DType::F16, &[&[1.0; 4], &[1.0; 4]]);
    let mut model =
        Model::new(&stream, &[Adam::new(0.25)], params, |builder| builder.shared_scaler(&scaler));
    let (mut sums, grad) =
        (GradAccumulator::new(&stream, [4, 4])?, Guarded::f32(&stream, &[2.0; 4]));
    let graph = Graph::capture(stream.device(), |stream| {
        sums.add(stream, 1.0, [Some(&grad); 2])?;
        let updates = zip(&mut model.params, sums.grads()).map(|(p, g)| Update::new(p, g));
        model.optimizer.step(stream, updates)?;
        scaler.update(stream)?;
        sums.zero(stream)
    })?;
    let kept = model.params.remove(0);
    drop((model, sums, grad, scaler));

    // These would take over any memory that had been freed.
    let squatters: Vec<_> = (0..64).map(|len| Guarded::f32(&stream, &vec![7.0; len])).collect();
    graph.launch(&stream)?;
    graph.launch(&stream)?;
    assert_eq!(kept.read(&stream), [0.5; 4]);
    assert!(read_all(&stream, &squatters).concat().iter().all(|&value| value == 7.0));
    drop((graph, kept, squatters));
    assert_eq!(stream.device().allocated_bytes(), 0);
    Ok(())
}

#[test]
fn a_captured_operation_reads_its_device_scalars_on_each_replay() -> Outcome {
    let stream = stream();
    let [mut p, g, mut lr] = [(); 3].map(|()| Guarded::f32(&stream, &[1.0]));
    let (mut flag, mut plan) = (Guarded::i32(&stream, 0), Plan::new(&stream, [1])?);
    let graph = Graph::capture(stream.device(), |stream| {
        let step = Step::new(Sgd::new(0.0), 1).device_lr(&lr).skip_if(&flag);
        step.run(stream, &mut plan, [StepTensors::new(&mut p, &g)])
    })?;
    drop(plan);
    for (rate, skip, expected) in [(0.5, 0.0, 0.5), (0.25, 1.0, 0.5), (0.125, 0.0, 0.375)] {
        lr.write(&stream, &[rate]);
        flag.write(&stream, &[skip]);
        graph.launch(&stream)?;
        assert_eq!(p.scalar(&stream), expected);
    }
    Ok(())
}

#[test]
fn what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on() -> Outcome {
    let outer = stream();
    let mut model = Model::ones(&outer, Sgd::new(0.25), &[1], |builder| builder);
    let mut scaler = LossScaler::new(&outer, LossScale::dynamic())?;
    let (grads, mut buffer) =
        ([Some(Guarded::f32(&outer, &[1.0]))], Buffer::<f32>::zeroed(&outer, 1)?);
    let earlier = Graph::capture(outer.device(), |stream| scaler.update(stream))?;

    let graph = Graph::capture(outer.device(), |stream| {
        let refused = [
            (Buffer::<f32>::zeroed(stream, 1).map(drop), "allocating"),
            (Plan::new(stream, [1]).map(drop), "allocating"),
            (buffer.to_vec(stream).map(drop), "copying to the host"),
            (buffer.copy_from(stream, &[1.0]), "copying from the host"),
            (stream.synchronize(), "waiting"),
            (stream.time(|| Ok(())).map(drop), "timing"),
            (model.optimizer.set_lr(stream, 1.0), "changing settings"),
            (model.optimizer.wait_report(stream).map(drop), "waiting for a report"),
            (model.optimizer.reload_params(stream, &model.params), "reloading"),
            (model.optimizer.rebind_params(stream, &model.params), "rebinding"),
            (scaler.set_scale(stream, 1.0), "reading"),
            (model.step(&outer, &grads), "a stream other than"),
            (earlier.launch(stream), "launching a graph"),
            (Graph::capture(stream.device(), |_| Ok(())).map(drop), "another capture"),
        ];
        for (outcome, action) in refused {
            assert_refused!(outcome, Capturing, action);
        }
        model.step(stream, &grads)
    })?;
    assert_refused!(graph.launch(&Stream::new(&Device::emulator())?), WrongDevice, "the graph");
    graph.launch(&outer)?;
    assert_eq!((model.values(&outer), buffer.to_vec(&outer)?), (vec![0.75], vec![0.0]));
    Ok(())
}

#[test]
fn a_capture_that_fails_or_panics_runs_nothing_and_ends() -> Outcome {
    let stream = stream();
    let mut model = Model::ones(&stream, Sgd::new(0.25), &[1], |builder| builder);
    let grads = [Some(Guarded::f32(&stream, &[1.0]))];
    let mut capture = |then: fn(&Stream) -> Outcome| {
        Graph::capture(stream.device(), |stream| {
            model.step(stream, &grads).and_then(|()| then(stream))
        })
    };
    assert_refused!(capture(Stream::synchronize), Capturing, "waiting");
    assert!(catch_unwind(AssertUnwindSafe(|| capture(|_| panic!("on purpose")))).is_err());

    assert_eq!(model.step_with(&stream, 1.0).step, 1);
    assert_eq!(model.values(&stream), [0.75]);
    Ok(())
}

/// The emulator cannot interleave two replays, so this looks at what they could share.
#[test]
fn each_capture_has_its_own_scratch_for_norms() -> Outcome {
    const CHUNKS: usize = 64;
    let stream = Stream::new(&private_device())?;
    let x = [Guarded::f32(&stream, &vec![2.0; CHUNKS * 8192])];
    let mut plan = plan_for(&stream, &x);
    let mut captures = Vec::new();
    for (norm_type, exact) in [(NormType::L2, 1024.0 * 2_f64.sqrt()), (NormType::Max, 2.0)] {
        let mut total = Guarded::f32(&stream, &[0.0]);
        let before = stream.device().allocated_bytes();
        let graph = Graph::capture(stream.device(), |stream| {
            Norm::new(norm_type).total(&mut total).run(stream, &mut plan, &x)
        })?;
        assert!(stream.device().allocated_bytes() - before >= 2 * CHUNKS * size_of::<f32>());
        captures.push((graph, total, exact, Stream::new(stream.device())?));
    }
    for (graph, _, _, stream) in &captures {
        graph.launch(stream)?;
    }
    for (_, total, exact, stream) in &captures {
        assert_close("the norm", DType::F32, &total.read(stream), &[*exact]);
    }
    Ok(())
}

#[test]
fn closures_can_fail_with_their_own_errors() {
    let stream = stream();
    let fail = || "x".parse::<u8>().map(drop).map_err(Error::external);
    for outcome in
        [Graph::capture(stream.device(), |_| fail()).map(drop), stream.time(fail).map(drop)]
    {
        let error = refusal(outcome, &["invalid digit"]);
        assert!(matches!(&error, Error::External(own) if own.is::<ParseIntError>()), "{error:?}");
    }
}

#[test]
fn a_lone_rank_can_be_captured() -> Outcome {
    let lone = || InProcess::group(1).remove(0);
    MODES.into_iter().try_for_each(|mode| a_graph_matches_eager_steps(mode, lone()))
}
