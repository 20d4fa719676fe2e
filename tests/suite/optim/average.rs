//! The moving average of the weights.

use fusedstep::StateFormat::{self, Bf16Moments, EightBit, Full, Remainder};
use fusedstep::{Adam, Algorithm, DType, Graph, Lion, Optimizer, Sgd, State, Stream};

use crate::distributed::run::{MODES, Run, on_ranks};
use crate::reference::axpby;
use crate::support::*;

for_each_algorithm!(it_follows_the_master_weights_and_changes_no_bit_of_them);

const DECAY: f64 = 0.75;

fn each<A: Algorithm>(
    model: &Model<A>,
    read: impl Fn(&str, &Guarded) -> fusedstep::Result<Vec<f32>>,
) -> Vec<f64> {
    let all = model
        .params
        .iter()
        .enumerate()
        .flat_map(|(index, param)| read(&format!("p{index}"), param).unwrap());
    all.map(f64::from).collect()
}

fn masters<A: Algorithm>(stream: &Stream, model: &Model<A>) -> Vec<f64> {
    each(model, |name, param| model.optimizer.read_master(stream, name, param))
}

fn averages<A: Algorithm>(stream: &Stream, model: &Model<A>) -> Vec<f64> {
    each(model, |name, _| model.optimizer.read_state(stream, name, State::MovingAverage))
}

/// Steps `model` and a `plain` twin that has no average. The weights that the average sees are
/// within `rounding` of the stored ones.
fn check<A: Algorithm>(
    stream: &Stream,
    mut model: Model<A>,
    mut plain: Model<A>,
    rounding: f64,
) -> Outcome {
    let (mut expected, mut values) = (model.values(stream), Values::new(1));
    assert_same_bits("the first average", &averages(stream, &model), &expected);
    for _ in 0..2 {
        let grads = model.random_grads(stream, &mut values);
        model.step(stream, &grads)?;
        plain.step(stream, &grads)?;
        let (weights, found) = (masters(stream, &model), averages(stream, &model));
        assert_same_bits("the weights", &weights, &masters(stream, &plain));
        expected = axpby(DECAY, &expected, 1.0 - DECAY, &weights);
        assert_close_at(1.0 + rounding / 2e-6, "the average", DType::F32, &found, &expected);
    }
    let before = averages(stream, &model);
    assert!(model.step_with(stream, f64::NAN).skipped);
    model.step(stream, &Vec::from_iter(model.params.iter().map(|_| None)))?;
    assert_same_bits("the average of steps that did nothing", &averages(stream, &model), &before);
    Ok(())
}

fn it_follows_the_master_weights_and_changes_no_bit_of_them<A: Subject>() -> Outcome {
    let stream = stream();
    let model = Model::mixed(&stream, A::typical(), |builder| builder.moving_average(DECAY));
    check(&stream, model, Model::mixed(&stream, A::typical(), |builder| builder), 0.0)
}

/// `bf16` parameters: a whole span with a ragged end, and an unaligned one.
fn compact<A: Algorithm>(
    stream: &Stream,
    settings: A,
    format: StateFormat,
    averages: bool,
) -> Model<A> {
    let params = [(0, 2048 + 37), (1, 21)].map(|(offset, len)| {
        Values::new(0).tensor(stream, Placement { dtype: DType::Bf16, offset }, len)
    });
    Model::new(stream, &[settings], params.into(), |builder| match builder.state_format(format) {
        builder if averages => builder.moving_average(DECAY),
        builder => builder,
    })
}

#[test]
fn it_follows_compact_master_weights_too() -> Outcome {
    fn in_every_format<A: Algorithm>(settings: A) -> Outcome {
        let stream = stream();
        // The average takes each weight before its 8-bit remainder is rounded.
        for (format, rounding) in
            [(Remainder, 0.0), (Bf16Moments, 0.0), (EightBit, 2_f64.powi(-16))]
        {
            let [model, plain] =
                [true, false].map(|averages| compact(&stream, settings, format, averages));
            check(&stream, model, plain, rounding)?;
        }
        Ok(())
    }
    in_every_format(Adam::adamw(0.1))?;
    in_every_format(Sgd::typical())?;
    in_every_format(Lion::typical())
}

#[test]
fn swapping_in_and_out_restores_every_bit() -> Outcome {
    let stream = stream();
    let full = || Model::mixed(&stream, Adam::adamw(0.1), |builder| builder.moving_average(DECAY));
    let pair = |format| [(); 2].map(|()| compact(&stream, Adam::adamw(0.1), format, true));
    for [mut model, mut twin] in [[full(), full()], pair(Full), pair(Remainder), pair(EightBit)] {
        let grads = model.random_grads(&stream, &mut Values::new(1));
        let graph = Graph::capture(&device(), |stream| model.step(stream, &grads))?;
        graph.launch(&stream)?;
        let average = averages(&stream, &model);

        model.optimizer.swap_in_average(&stream, &mut model.params)?;
        let mut rest = &average[..];
        for param in &model.params {
            let own = rest.split_off(..param.len()).unwrap();
            assert_close_at(0.0, "the parameter", param.dtype(), &param.read(&stream), own);
        }
        let folder = tempfile::tempdir().unwrap();
        for refused in [
            model.step(&stream, &grads),
            graph.launch(&stream),
            model.optimizer.swap_in_average(&stream, &mut model.params),
            model.optimizer.refresh_params(&stream, &model.params),
            model.optimizer.save(&stream, folder.path().join("saved")),
        ] {
            assert_refused!(refused, AverageSwappedIn, "swap_out_average");
        }
        model.optimizer.swap_out_average(&stream, &mut model.params)?;

        twin.step(&stream, &grads)?;
        assert_same_bits("the parameters", &model.values(&stream), &twin.values(&stream));
        graph.launch(&stream)?;
        twin.step(&stream, &grads)?;
        assert_same_bits("the weights", &masters(&stream, &model), &masters(&stream, &twin));
        assert_same_bits("the average", &averages(&stream, &model), &averages(&stream, &twin));
    }
    Ok(())
}

#[test]
fn parameters_may_move_while_it_is_swapped_in() -> Outcome {
    let stream = stream();
    let params = |value| tensors(&stream, DType::Bf16, &[&[value]]);
    let mut model =
        Model::new(&stream, &[Sgd::new(1.0)], params(1.0), |builder| builder.moving_average(DECAY));
    model.step_with(&stream, 1.0);
    model.optimizer.swap_in_average(&stream, &mut model.params)?;

    let old = std::mem::replace(&mut model.params, params(8.0));
    model.optimizer.rebind_params(&stream, &model.params)?;
    let reloaded = model.optimizer.reload_params(&stream, &model.params);
    assert_refused!(reloaded, AverageSwappedIn, "swap_out_average");
    model.optimizer.swap_out_average(&stream, &mut model.params)?;
    assert_eq!(model.values(&stream), [0.0]);
    assert_eq!(masters(&stream, &model), [0.0]);
    assert_eq!(read_all(&stream, &old).concat(), [0.75]);
    Ok(())
}

#[test]
fn every_rank_gets_the_whole_average_and_its_own_weights_back() {
    fn swapped(run: &mut Run<Adam>) -> [Vec<Vec<f64>>; 2] {
        run.model.optimizer.swap_in_average(&run.stream, &mut run.model.params).unwrap();
        let average = run.params();
        run.model.optimizer.swap_out_average(&run.stream, &mut run.model.params).unwrap();
        [average, run.params()]
    }
    let mut single = Run::new(|builder| builder.moving_average(DECAY));
    single.train(0..3, 0..2, 2);
    let expected = swapped(&mut single);
    assert!(expected[0] != expected[1]);
    for mode in MODES {
        single.assert_matched_by(on_ranks(2, |ranks| {
            let mut run =
                Run::new(|builder| mode.apply(builder.moving_average(DECAY), ranks.clone()));
            run.train_as(0..3, &ranks);
            assert!(swapped(&mut run) == expected, "{mode:?}");
            (run.summary(), run.save())
        }));
    }
}

#[test]
fn it_starts_from_the_last_weights_before_the_first_step_and_its_decay_can_change() -> Outcome {
    let stream = stream();
    let mut model =
        Model::ones(&stream, Sgd::new(1.0), &[2], |builder| builder.moving_average(DECAY));
    model.params[0].write(&stream, &[8.0, f64::NEG_INFINITY]);
    model.optimizer.refresh_params(&stream, &model.params)?;
    model.step_with(&stream, 4.0);
    assert_eq!(averages(&stream, &model), [7.0, f64::NEG_INFINITY]);

    model.optimizer.refresh_params(&stream, &model.params)?;
    model.optimizer.set_average_decay(&stream, 0.5)?;
    model.step_with(&stream, 1.0);
    assert_eq!(averages(&stream, &model), [5.0, f64::NEG_INFINITY]);
    Ok(())
}

#[test]
fn it_takes_four_bytes_an_element_and_only_on_request() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let mut param = Guarded::f32(&stream, &[0.0; 4096]);
    let builder = || Optimizer::builder(&stream).group("all", Sgd::new(0.1), [("p", &param)]);
    let bytes = |_held: Optimizer<Sgd>| stream.device().allocated_bytes();
    assert_eq!(
        bytes(builder().moving_average(DECAY).build()?) - bytes(builder().build()?),
        4 * 4096
    );
    for decay in [-0.1, 1.1, f64::NAN] {
        assert_refused!(
            builder().moving_average(decay).build(),
            InvalidSetting,
            "`moving_average`"
        );
    }
    let mut plain = builder().build()?;
    assert_refused!(plain.set_average_decay(&stream, 0.5), NotBuiltWith, "`moving_average`");
    assert_refused!(plain.swap_in_average(&stream, [&mut param]), NotBuiltWith, "`moving_average`");
    Ok(())
}
