//! Variables that no gradient reaches, by mistake or on purpose.

use std::thread;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer as _, ops, rotary_emb};
use fusedstep_candle::fusedstep::distributed::{Communicator, InProcess};
use fusedstep_candle::{Error, Optimizer, OptimizerBuilder, Sgd};

use crate::support::*;

fn pair(device: &Device) -> Outcome<([Var; 2], OptimizerBuilder<Sgd>)> {
    let vars = [var(&[1.0], DType::F32, device)?, var(&[1.0], DType::F32, device)?];
    let builder = Optimizer::builder(device).group("all", Sgd::new(1.0), named(&vars));
    Ok((vars, builder.strict()))
}

fn ones(vars: &[Var]) -> GradStore {
    grads(vars.iter().map(|var| (var, var.ones_like().unwrap())))
}

#[track_caller]
fn missing(step: fusedstep_candle::Result<()>) -> Vec<String> {
    let Err(Error::MissingGradients { names, .. }) = step else { panic!("{step:?}") };
    names
}

#[test]
fn strict_mode_finds_each_of_candles_operations_without_a_backward_pass() -> Outcome {
    let wave = |shape: &[usize]| wave(shape, 0, DType::F32, &Device::Cpu);
    let (scale, angles) = (wave(&[4])?, wave(&[3, 2])?);
    type Operation<'a> = &'a dyn Fn(&Tensor) -> candle_core::Result<Tensor>;
    let operations: [Operation<'_>; 4] = [
        &|x| ops::rms_norm(x, &scale, 1e-5),
        &|x| ops::layer_norm(x, &scale, &scale, 1e-5),
        &ops::softmax_last_dim,
        &|x| rotary_emb::rope(x, &angles, &angles),
    ];
    for operation in operations {
        let start = wave(&[1, 1, 3, 4])?;
        let (body, head) = (Var::from_tensor(&start)?, Var::from_tensor(&start)?);
        let mut optimizer = subtractor(&[&body, &head])?;
        optimizer.set_strict(true);
        let loss = (operation(&body)? * head.as_tensor())?.sum_all()?;
        assert_eq!(missing(optimizer.backward_step(&loss)), ["a"]);
        // As with LoRA, nothing at all trains.
        assert_eq!(missing(optimizer.backward_step(&operation(&body)?.sum_all()?)), ["a", "b"]);
        assert_eq!(values(&head)?, values(&start)?);
        assert_eq!(optimizer.wait_report()?.step, 0);
    }
    Ok(())
}

#[test]
fn by_default_one_warning_names_the_first_few_and_the_cause() -> Outcome {
    let vars =
        (0..30).map(|_| var(&[1.0], DType::F32, &Device::Cpu)).collect::<Outcome<Vec<_>>>()?;
    for (trained, words) in [(1, "29 of 30 variables: `01`, "), (0, "30 of 30 variables: `00`, ")] {
        testing_logger::setup();
        let mut optimizer = Optimizer::new(vars.clone(), Sgd::new(1.0))?;
        optimizer.step(&ones(&vars))?;
        for _ in 0..2 {
            optimizer.step(&ones(&vars[..trained]))?;
        }
        testing_logger::validate(|logs| {
            assert_eq!(logs.len(), 1);
            let more = format!("and {} more", 22 - trained);
            assert_says::<(), _>(
                Err(&logs[0].body),
                &[words, &more, "RmsNorm", "::layers", "strict"],
            );
        });
    }
    assert_eq!([values(&vars[0])?, values(&vars[1])?], [[-3.0], [-1.0]]);
    Ok(())
}

#[test]
fn a_frozen_variable_needs_no_gradient_and_takes_none() -> Outcome {
    on_each_device(|device| {
        let (vars, builder) = pair(device)?;
        let mut optimizer = builder.frozen(["b"]).build()?;
        optimizer.step(&ones(&vars[..1]))?;
        optimizer.step(&ones(&vars))?;
        assert_eq!(optimizer.wait_report()?.grad_norm, 1.0);

        assert_says(optimizer.unfreeze(["b", "typo"]), &["`typo`"]);
        optimizer.step(&ones(&vars[..1]))?;
        optimizer.unfreeze(["b"])?;
        assert_eq!(missing(optimizer.step(&ones(&vars[..1]))), ["b"]);
        optimizer.accumulate(&ones(&vars), 1.0)?;
        optimizer.freeze(["a"])?;
        optimizer.step_accumulated()?;
        assert_eq!([values(&vars[0])?, values(&vars[1])?], [[-2.0], [0.0]]);
        assert_says(pair(device)?.1.frozen(["typo"]).build(), &["`typo`"]);
        Ok(())
    })
}

#[test]
fn a_variable_that_may_be_unused_trains_when_it_is_used() -> Outcome {
    let (vars, builder) = pair(&Device::Cpu)?;
    let mut optimizer = builder.allow_unused(["b"]).build()?;
    optimizer.step(&ones(&vars[..1]))?;
    optimizer.step(&ones(&vars))?;
    assert_eq!([values(&vars[0])?, values(&vars[1])?], [[-1.0], [0.0]]);

    optimizer.add_group("new", Sgd::new(1.0), [("c", var(&[1.0], DType::F32, &Device::Cpu)?)])?;
    assert_eq!(missing(optimizer.step(&ones(&vars[..1]))), ["c"]);
    Ok(())
}

#[test]
fn under_accumulation_one_micro_batch_with_the_gradient_is_enough() -> Outcome {
    let (vars, builder) = pair(&Device::Cpu)?;
    let mut optimizer = builder.build()?;
    assert_eq!(missing(optimizer.step_accumulated()), ["a", "b"]);
    optimizer.accumulate(&ones(&vars[..1]), 2.0)?;
    assert_eq!(missing(optimizer.step_accumulated()), ["b"]);
    optimizer.accumulate(&ones(&vars[1..]), 4.0)?;
    optimizer.step_accumulated()?;
    assert_eq!([values(&vars[0])?, values(&vars[1])?], [[-1.0], [-3.0]]);
    assert_eq!(missing(optimizer.step_accumulated()), ["a", "b"]);
    Ok(())
}

#[test]
fn a_rank_whose_step_is_refused_has_made_no_collective_call() -> Outcome {
    let train = |ranks: InProcess| -> Outcome<_> {
        let ((vars, builder), rank) = (pair(&Device::Cpu)?, ranks.rank());
        let mut optimizer = builder.build_with(|options| options.data_parallel(ranks))?;
        let grads = ones(&vars[..2 - rank]);
        if rank == 1 {
            assert_eq!(missing(optimizer.step(&grads)), ["b"]);
            optimizer.allow_unused(["b"])?;
        }
        optimizer.step(&grads)?;
        Ok([values(&vars[0])?, values(&vars[1])?])
    };
    let threads: Vec<_> =
        InProcess::group(2).into_iter().map(|ranks| thread::spawn(move || train(ranks))).collect();
    for thread in threads {
        assert_eq!(thread.join().unwrap()?, [[0.0], [0.5]]);
    }
    Ok(())
}
