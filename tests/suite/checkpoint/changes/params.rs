//! Parameters that were added, dropped, regrouped or reshaped.

use fusedstep::DType::{Bf16, F16, F32};
use fusedstep::{Lion, LoadOptions, NovoGrad, Sgd, State, StateFormat};

use super::run::*;
use crate::checkpoint::file::File;
use crate::support::*;

const HEAD: Param = ("head", F16, &[2, 3]);

#[test]
fn the_head_keeps_its_state_while_a_new_backbone_starts_fresh() -> Outcome {
    let backbones = [
        (group("backbone", adam().lr(0.001), &[("body", F16, &[5])]), StateFormat::Full),
        (group("backbone", Lion::new(0.01), &[("body", Bf16, &[40])]), StateFormat::EightBit),
        (group("backbone", NovoGrad::new(0.1), &[("body", F32, &[5])]), StateFormat::Full),
    ];
    for ((backbone, format), model_first) in backbones.iter().flat_map(|b| [(b, true), (b, false)])
    {
        let (head, backbone) = (group("head", adam(), &[HEAD]), backbone.clone());
        let start = |groups: &[Group]| {
            Run::new(groups, |b| b.moving_average(0.5).group_state_format("backbone", *format))
        };
        let mut saved = Run::new(std::slice::from_ref(&head), |b| b.moving_average(0.5)).after(3);
        let mut alone = start(std::slice::from_ref(&backbone));
        alone.set("body", 3.0);
        alone.optimizer.refresh_params(&alone.stream, &alone.params)?;
        let model = [saved.model(), alone.model()].concat();

        // It has taken a step of its own, so starting fresh has something to clear.
        let mut run = start(&[head, backbone]).after(1);
        run.assert_refuses(&mut saved, LoadOptions::new(), &["`backbone`", "allow_added"]);
        run.restore(if model_first { &model } else { &[] });
        let report = run.load_with(&saved.save(), LoadOptions::new().allow_added())?;
        assert_eq!(
            [report.restored, report.fresh, report.ignored],
            [&["head"][..], &["body"], &[]]
        );
        run.restore(&model);

        let run = run.after(2);
        assert_eq!(run.counts(), [5, 2]);
        for (name, twin) in [("head", saved.after(2)), ("body", alone.after(2))] {
            for state in [State::FirstMoment, State::MovingAverage] {
                assert_eq!(run.state(name, state), twin.state(name, state), "{name}");
            }
            assert_eq!(run.master(name), twin.master(name), "{name}");
        }
    }
    Ok(())
}

#[test]
fn a_fresh_parameter_is_followed_by_calls_before_the_first_step() -> Outcome {
    let start = |params| Run::new(&[group("all", adam(), params)], |b| b.moving_average(0.5));
    let (mut saved, mut run) = (start(&[HEAD]), start(&[HEAD, ("new", F16, &[1])]));
    run.resume(&mut saved, LoadOptions::new().allow_added())?;
    run.set("new", 2.0);
    assert_eq!(run.master("new"), [2.0]);
    run.set("new", 3.0);
    assert_eq!(File::parse(&run.save()).tensors["state.new.master"].bytes, 3_f32.to_le_bytes());
    run.set("new", 4.0);
    run.optimizer.swap_in_average(&run.stream, &mut run.params)?;
    assert_eq!(run.values("new"), [4.0]);
    Ok(())
}

#[test]
fn dropped_parameters_are_ignored_and_others_may_change_group() -> Outcome {
    let (dotted, bias) = (("head.step", F32, &[2][..]), ("bias", F32, &[2][..]));
    let groups = [
        group("all", adam(), &[HEAD, dotted, bias]),
        group("old", Sgd::new(0.1), &[("x", F16, &[1])]),
    ];
    let mut saved = Run::new(&groups, |builder| builder).after(3);
    let groups = [group("decayed", adam(), &[HEAD]), group("biases", adam().lr(0.5), &[bias])];
    let mut run = Run::new(&groups, |builder| builder);
    run.assert_refuses(
        &mut saved,
        LoadOptions::new().allow_added(),
        &["`head.step`", "allow_dropped"],
    );

    let report = run.resume(&mut saved, LoadOptions::new().allow_dropped())?;
    assert_eq!([report.restored, report.ignored], [["head", "bias"], ["head.step", "x"]]);
    assert_eq!((run.counts(), run.optimizer.group_lr("biases")?), (vec![3, 3], 0.5));
    assert_eq!(run.after(1).master("head"), saved.after(1).master("head"));
    Ok(())
}

#[test]
fn a_parameter_of_another_size_or_algorithm_starts_fresh_only_with_both_options() -> Outcome {
    let body = group("body", adam(), &[("body", F32, &[2])]);
    let mut saved = Run::new(&[body.clone(), group("head", adam(), &[HEAD])], |b| b).after(3);
    for (head, word) in [
        (group("head", adam(), &[("head", F16, &[5, 3])]), "6 F32, not 15"),
        (group("head", adam(), &[("head", F16, &[3, 2])]), "[2, 3]"),
        (group("head", Lion::new(0.1), &[HEAD]), "for Adam, not Lion"),
    ] {
        let mut run = Run::new(&[body.clone(), head], |builder| builder);
        for options in [LoadOptions::new().allow_added(), LoadOptions::new().allow_dropped()] {
            run.assert_refuses(&mut saved, options, &[word]);
        }
        let report = run.resume(&mut saved, LoadOptions::new().allow_added().allow_dropped())?;
        assert_eq!([report.restored, report.fresh, report.ignored], [["body"], ["head"], ["head"]]);
        assert_eq!(run.after(1).counts(), [4, 1]);
    }
    Ok(())
}

#[test]
fn state_of_another_shape_is_refused_unless_axes_were_only_merged() {
    let shapes: [(&[usize], &[usize], bool); 7] = [
        (&[2, 3], &[3, 2], false),
        (&[2, 3, 4], &[4, 6], false),
        (&[2, 12], &[6, 4], false),
        (&[2, 3, 4], &[2, 12], true),
        (&[6], &[2, 3], true),
        (&[1, 6], &[6, 1], true),
        (&[0, 3], &[2, 0], true),
    ];
    for (dtype, format) in [(F32, StateFormat::Full), (Bf16, StateFormat::EightBit)] {
        for (before, after, suits) in shapes {
            let [mut saved, mut run] = [before, after]
                .map(|shape| Run::single(adam(), (dtype, shape), |b| b.state_format(format)));
            assert_eq!(File::parse(&saved.save()).tensors["state.w.exp_avg"].shape, before);
            match run.load(&saved.save()) {
                Ok(()) => assert!(suits, "{before:?} into {after:?}"),
                refused => {
                    assert!(!suits, "{refused:?}");
                    refusal(refused, &["`w`", &format!("{before:?}"), &format!("{after:?}")]);
                }
            }
        }
    }
}
