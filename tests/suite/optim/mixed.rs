//! Groups that differ in algorithm and state format, under one norm, clip, skip and checkpoint.

use fusedstep::StateFormat::{Bf16Moments, EightBit, Full};
use fusedstep::{
    Adagrad, Adam, AnyAlgorithm, DType, Graph, Lamb, Lion, LossScale, NovoGrad, Optimizer,
    OptimizerBuilder, Sgd, StateFormat, Stream, Update,
};

use crate::checkpoint::file::on_disk;
use crate::distributed::run::{MODES, on_ranks};
use crate::support::*;

type Group = (AnyAlgorithm, StateFormat, DType, usize);

/// Every algorithm and format. The first and last share their launches, with others between them.
fn groups() -> Vec<Group> {
    vec![
        (Adam::adamw(0.1).into(), EightBit, DType::Bf16, 8192 + 69),
        (Lamb::typical().into(), Full, DType::F16, 1025),
        (NovoGrad::typical().into(), Full, DType::F32, 300),
        (Adam::typical().into(), Full, DType::F32, 7),
        (Lion::typical().into(), Bf16Moments, DType::Bf16, 257),
        (Adagrad::typical().into(), Full, DType::F32, 0),
        (Sgd::typical().into(), Full, DType::Bf16, 33),
        (Adam::new(0.03).into(), EightBit, DType::Bf16, 40),
    ]
}

/// An optimizer with a parameter for each of the [`groups`].
fn model(stream: &Stream, options: impl Options<AnyAlgorithm>) -> Model<AnyAlgorithm> {
    let param = |(index, &(_, _, dtype, len)): (usize, &Group)| {
        Values::new(index as u64).tensor(stream, dtype, len)
    };
    let params = groups().iter().enumerate().map(param).collect();
    let settings: Vec<_> = groups().into_iter().map(|group| group.0).collect();
    Model::new(stream, &settings, params, |mut builder| {
        for (index, group) in groups().iter().enumerate() {
            builder = builder.group_state_format(format!("group{index}"), group.1);
        }
        options(builder)
    })
}

/// Small whole numbers, whose squares sum exactly in any order. Step 1 overflows if `may_overflow`.
fn grads(
    stream: &Stream,
    params: &[Guarded],
    step: usize,
    may_overflow: bool,
) -> Vec<Option<Guarded>> {
    let grad = |(index, param): (usize, &Guarded)| {
        let values = Values::new((100 * step + index) as u64).signed(param.len());
        let mut values: Vec<_> = values.iter().map(|x| (x * 8.0).round() + 0.0).collect();
        if may_overflow && (step, index) == (1, 4) {
            values[3] = f64::INFINITY;
        }
        Some(Guarded::f32(stream, &values))
    };
    params.iter().enumerate().map(grad).collect()
}

fn train(stream: &Stream, model: &mut Model<AnyAlgorithm>, steps: std::ops::Range<usize>) {
    for step in steps {
        model.step(stream, &grads(stream, &model.params, step, true)).unwrap();
    }
}

/// The parameters, and the checkpoint's bytes if this rank wrote them.
fn everything(stream: &Stream, model: &mut Model<AnyAlgorithm>) -> (Vec<f64>, Option<Vec<u8>>) {
    let folder = tempfile::tempdir().unwrap();
    model.optimizer.save(stream, folder.path().join("saved")).unwrap();
    (model.values(stream), std::fs::read(folder.path().join("saved")).ok())
}

fn steered(builder: OptimizerBuilder<'_, AnyAlgorithm>) -> OptimizerBuilder<'_, AnyAlgorithm> {
    builder.loss_scale(LossScale::dynamic().initial(4.0)).clip_global_norm(2.0).moving_average(0.5)
}

#[test]
fn each_group_gets_the_bits_that_its_algorithm_gives_alone() -> Outcome {
    let stream = stream();
    let mut together = model(&stream, |builder| builder.clip_global_norm(None));
    for step in 0..2 {
        together.step(&stream, &grads(&stream, &together.params, step, false))?;
    }
    for (index, (settings, format, dtype, len)) in groups().into_iter().enumerate() {
        // The name decides the rounding, so it must be the same.
        let (name, mut param) =
            (format!("p{index}"), Values::new(index as u64).tensor(&stream, dtype, len));
        let builder = Optimizer::builder(&stream).group("only", settings, [(&name, &param)]);
        let mut alone = builder.state_format(format).clip_global_norm(None).build()?;
        for step in 0..2 {
            let grad = grads(&stream, &together.params, step, false).swap_remove(index);
            alone.step(&stream, [Update::maybe(&mut param, grad.as_ref())])?;
        }
        let found = together.optimizer.read_master(&stream, &name, &together.params[index])?;
        assert_eq!(found, alone.read_master(&stream, &name, &param)?, "group {index}");
    }
    Ok(())
}

#[test]
fn an_eight_bit_and_an_f32_tensor_share_one_limit_and_one_skip() -> Outcome {
    let stream = stream();
    let params = [DType::Bf16, DType::F32].map(|dtype| Guarded::new(&stream, dtype, &[0.0]));
    let mut model = Model::new(&stream, &[Sgd::new(1.0); 2], params.into(), |builder| {
        builder.state_format(EightBit).group_state_format("group1", Full).clip_global_norm(1.0)
    });
    for pair in [[3.0, 4.0], [3.0, f64::NAN], [f64::INFINITY, 4.0]] {
        model.step(&stream, &pair.map(|grad| Some(Guarded::f32(&stream, &[grad]))))?;
        let master = |index: usize| {
            model.optimizer.read_master(&stream, &format!("p{index}"), &model.params[index])
        };
        let (first, second) = (master(0)?[0], master(1)?[0]);
        assert!((first + 0.6).abs() < 2e-5 && (second + 0.8).abs() < 1e-6, "{first}, {second}");
    }
    let report = model.report(&stream);
    assert_eq!((report.step, report.skipped_steps), (1, 2));
    assert_eq!(model.optimizer.group_state_format("group0")?, EightBit);
    Ok(())
}

#[test]
fn a_checkpoint_or_a_graph_continues_bit_for_bit() -> Outcome {
    let stream = stream();
    let [mut first, mut resumed] = [(); 2].map(|()| model(&stream, steered));
    first.optimizer.set_lr_multiplier(&stream, 0.5)?;
    train(&stream, &mut first, 0..2);
    let next = grads(&stream, &first.params, 2, false);
    let graph = Graph::capture(&device(), |stream| resumed.step(stream, &next))?;

    for (ours, theirs) in resumed.params.iter_mut().zip(&first.params) {
        ours.write(&stream, &theirs.read(&stream));
    }
    let saved = everything(&stream, &mut first).1.unwrap();
    on_disk(&saved, |path| resumed.optimizer.load(&stream, path))?;
    assert_eq!(resumed.report(&stream).skipped_in_a_row, 1);
    first.step(&stream, &next)?;
    graph.launch(&stream)?;
    assert!(everything(&stream, &mut resumed) == everything(&stream, &mut first));
    Ok(())
}

#[test]
fn ranks_give_the_bits_of_one_optimizer() {
    let run = |stream: Stream, mut model| {
        train(&stream, &mut model, 0..3);
        everything(&stream, &mut model)
    };
    let (values, file) = run(stream(), model(&stream(), steered));
    for mode in MODES {
        let ranks = on_ranks(2, |ranks| {
            let stream = stream();
            let model = model(&stream, |builder| mode.apply(steered(builder), ranks));
            run(stream, model)
        });
        assert!(ranks.iter().all(|rank| rank.0 == values), "{mode:?}");
        assert!(ranks[0].1 == file, "{mode:?}");
    }
}

#[test]
fn a_group_keeps_its_algorithm_and_must_suit_its_format() -> Outcome {
    let stream = stream();
    let mut optimizer = model(&stream, |builder| builder).optimizer;
    assert_eq!(optimizer.clip_global_norm(), Some(1.0), "LAMB's default holds for all groups");
    let changed = optimizer.set_settings(&stream, "group4", Sgd::new(0.1).into());
    assert_refused!(changed, InvalidSetting, "`group4` is SGD", "Lion");
    optimizer.set_settings(&stream, "group4", Lion::new(0.5).into())?;
    let settings = optimizer.settings("group4")?;
    assert_eq!((settings.get(), settings.get::<Adam>()), (Some(Lion::new(0.5)), None));

    let param = Guarded::f32(&stream, &[1.0]);
    let build = |group| {
        let builder = Optimizer::builder(&stream).group("all", Adam::new(0.1), [("p", &param)]);
        builder.group_state_format(group, EightBit).build()
    };
    assert_refused!(build("all"), InvalidSetting, "`p`, which is f32", "group_state_format");
    assert_refused!(build("other"), UnknownName, "group named `other`");
    Ok(())
}
