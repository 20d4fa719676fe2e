//! Groups that are added after the build.

use fusedstep::{Adam, AnyAlgorithm, DType, Graph, Lion, Optimizer, StateFormat, Stream};

use crate::distributed::run::{MODES, on_ranks};
use crate::support::*;

for_each_algorithm!(a_late_group_equals_one_that_had_no_gradients_until_then);

/// Two parameters in `group0` and two in `group1`, which a `late` run adds after its second step.
/// Returns the parameters and, if this rank wrote it, the checkpoint.
fn run<A: Subject>(late: bool, options: impl Options<A>) -> (Vec<f64>, Option<Vec<u8>>) {
    let (stream, mut values) = (stream(), Values::new(0));
    let shapes = [(DType::Bf16, 300), (DType::F32, 200), (DType::F16, 1025), (DType::F32, 900)];
    let mut params: Vec<_> = shapes.map(|(dtype, len)| values.tensor(&stream, dtype, len)).into();
    let groups = [A::typical(), A::typical().at_lr(0.03)];
    let mut frozen = params.split_off(if late { 2 } else { 4 });
    let mut model = Model::new(&stream, &groups[..params.len() / 2], params, |builder| {
        options(builder.clip_global_norm(2.0).moving_average(0.5))
    });
    for step in 0..4 {
        if late && step == 2 {
            let named = ["p2", "p3"].into_iter().zip(&frozen);
            model.optimizer.add_group(&stream, "group1", groups[1], named).unwrap();
            model.params.append(&mut frozen);
        }
        let grad = |(index, param): (usize, &Guarded)| {
            (index < 2 || step >= 2)
                .then(|| Guarded::f32(&stream, &vec![1.0 + step as f64; param.len()]))
        };
        let grads: Vec<_> = model.params.iter().enumerate().map(grad).collect();
        model.step(&stream, &grads).unwrap();
    }
    assert_eq!(model.optimizer.step_counts(&stream).unwrap(), [4, 4, 2, 2]);
    let folder = tempfile::tempdir().unwrap();
    model.optimizer.save(&stream, folder.path().join("saved")).unwrap();
    (model.values(&stream), std::fs::read(folder.path().join("saved")).ok())
}

fn a_late_group_equals_one_that_had_no_gradients_until_then<A: Subject>() {
    assert!(run::<A>(true, |builder| builder) == run::<A>(false, |builder| builder));
}

#[test]
fn ranks_add_a_group_without_moving_the_state_that_they_have() {
    let (values, file) = run::<Adam>(false, |builder| builder);
    for mode in MODES {
        let ranks = on_ranks(2, |ranks| run::<Adam>(true, |builder| mode.apply(builder, ranks)));
        assert!(ranks.iter().all(|rank| rank.0 == values) && ranks[0].1 == file, "{mode:?}");
    }
}

#[test]
fn a_frozen_layer_costs_nothing_until_it_is_added_in_its_own_format() -> Outcome {
    const LEN: usize = 1 << 16;
    let stream = Stream::new(&private_device())?;
    let layer = Guarded::new(&stream, DType::Bf16, &vec![1.0; LEN]);
    let bytes_each = |before| (stream.device().allocated_bytes() - before) / LEN;
    let before = stream.device().allocated_bytes();
    let mut optimizer = Optimizer::<AnyAlgorithm>::builder(&stream).build()?;
    assert_eq!(bytes_each(before), 0);
    let (lion, format) = (Lion::new(0.1).into(), StateFormat::Bf16Moments);
    optimizer.add_group_in_format(&stream, "layer", lion, format, [("w", &layer)])?;
    assert_eq!(bytes_each(before), 4);
    Ok(())
}

#[test]
fn a_refused_group_changes_nothing_and_an_accepted_one_outdates_graphs() -> Outcome {
    let (stream, adam) = (stream(), Adam::new(0.1));
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::ones(&stream, adam, &[4], |builder| builder));
    let (new, grads) =
        (Guarded::f32(&stream, &[1.0]), model.random_grads(&stream, &mut Values::new(1)));
    let graph = Graph::capture(&device(), |stream| model.step(stream, &grads))?;

    let Model { optimizer, params } = &mut model;
    let mut add = |group, settings, name, param| {
        optimizer.add_group(&stream, group, settings, [(name, param)])
    };
    assert_refused!(add("group0", adam, "new", &new), DuplicateName, "`group0`");
    assert_refused!(add("late", adam, "p0", &new), DuplicateName, "`p0`");
    assert_refused!(add("late", adam.lr(-1.0), "new", &new), InvalidSetting, "group `late`");
    assert_refused!(add("late", adam, "tied", &params[0]), Overlap, "`p0`", "`tied`");
    graph.launch(&stream)?;
    twin.step(&stream, &grads)?;
    model.assert_same(&stream, &mut twin);

    model.optimizer.add_group(&stream, "late", adam, [("new", &new)])?;
    assert_refused!(graph.launch(&stream), GraphOutdated, "capture it again");
    assert_refused!(model.step(&stream, &grads), CountMismatch, "all 2");
    Ok(())
}
