//! Variables that other threads read, and ranks that are threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use candle_core::{DType, Device, Var};
use fusedstep::distributed::{Communicator, InProcess};
use fusedstep_candle::{Optimizer, Sgd, copy_from_first};

use crate::support::*;

/// Each reader locks two variables, in opposite orders, so any fixed locking order could deadlock.
#[test]
fn readers_neither_deadlock_a_step_nor_see_half_of_one() -> Outcome {
    let [x, y] = [(); 2].map(|()| Var::zeros(64, DType::F32, &Device::Cpu).unwrap());
    let mut optimizer = subtractor(&[&x, &y])?;
    let ones = grads([(&x, x.ones_like()?), (&y, y.ones_like()?)]);
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        for (left, right) in [(&x, &y), (&y, &x)] {
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    assert_eq!(values(&left.sub(right).unwrap()).unwrap(), [0.0; 64]);
                }
            });
        }
        let outcome = (0..300).try_for_each(|_| optimizer.step(&ones));
        done.store(true, Ordering::Relaxed);
        outcome
    })?;
    assert_eq!(values(&x)?, [-300.0; 64]);
    Ok(())
}

#[test]
fn an_optimizer_can_be_built_on_one_thread_and_used_on_another() -> Outcome {
    on_each_device(|device| {
        let x = var(&[3.0], DType::BF16, device)?;
        let mut optimizer = subtractor(&[&x])?;
        let train = move || -> Outcome<_> {
            optimizer.backward_step(&x.sum_all()?)?;
            values(&x)
        };
        assert_eq!(thread::spawn(train).join().unwrap()?, [2.0]);
        Ok(())
    })
}

#[test]
fn sharded_ranks_start_from_the_first_and_average_their_gradients() -> Outcome {
    on_each_device(|device| {
        let train = |ranks: InProcess| -> Outcome<_> {
            let start = [8.0 + ranks.rank() as f32];
            let (x, y) = (var(&start, DType::BF16, device)?, var(&start, DType::F32, device)?);
            let mut in_any_order = named([&x, &y]);
            in_any_order.rotate_left(ranks.rank());
            copy_from_first(device, &ranks, in_any_order)?;

            let slope = 1.0 + 2.0 * ranks.rank() as f64;
            let builder = Optimizer::builder(device).group("all", Sgd::new(1.0), named([&x, &y]));
            let mut optimizer = builder.build_with(|options| options.sharded(ranks))?;
            optimizer
                .backward_step(&(x.to_dtype(DType::F32)? - y.as_tensor())?.affine(slope, 0.0)?)?;
            Ok([values(&x)?, values(&y)?])
        };
        thread::scope(|scope| {
            let ranks = InProcess::group(2).into_iter().map(|rank| scope.spawn(|| train(rank)));
            for rank in ranks.collect::<Vec<_>>() {
                assert_eq!(rank.join().unwrap()?, [[6.0], [10.0]]);
            }
            Ok(())
        })
    })
}

/// Programs rely on these, and a private field can take them away unnoticed.
const _: () = {
    use fusedstep::{AnyAlgorithm, Sgd, distributed, mlp, weight_norm};
    use fusedstep_candle::layers;

    const fn is_sendable<T: Send>() {}
    const fn is_shareable<T: Send + Sync>() {}
    is_sendable::<fusedstep::Graph>();
    is_shareable::<(fusedstep::Optimizer<Sgd>, fusedstep::Optimizer<AnyAlgorithm>)>();
    is_shareable::<(fusedstep::OptimizerBuilder<'_, Sgd>, fusedstep::GradNorms<'_>)>();
    is_shareable::<(fusedstep::Device, fusedstep::Stream, fusedstep::Plan)>();
    is_shareable::<(fusedstep::GradAccumulator, fusedstep::LossScaler, fusedstep::Error)>();
    is_shareable::<(fusedstep::Buffer<f32>, fusedstep::TensorMut<'_>, fusedstep::Update<'_>)>();
    is_shareable::<(distributed::InProcess, mlp::Mlp<f32>, weight_norm::WeightNorm)>();
    is_shareable::<(fusedstep_candle::Optimizer<Sgd>, fusedstep_candle::OptimizerBuilder<Sgd>)>();
    is_shareable::<(fusedstep_candle::Error, layers::Mlp, layers::RmsNorm, layers::WeightNorm)>();
};
