//! Objects that move between streams and threads.

use std::thread;

use fusedstep::Adam;

use crate::support::*;

#[test]
fn steps_on_alternating_streams_stay_in_order() -> Outcome {
    let (streams, mut values) = ([stream(), stream()], Values::new(1));
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::mixed(&streams[0], Adam::typical(), |builder| builder));
    let rounds: Vec<_> = (0..20).map(|_| model.random_grads(&streams[0], &mut values)).collect();
    for (model, stream_count) in [(&mut model, 2), (&mut twin, 1)] {
        for (round, grads) in rounds.iter().enumerate() {
            model.optimizer.set_lr(&streams[round / 2 % stream_count], 0.01 * round as f64)?;
            model.step(&streams[round % stream_count], grads)?;
        }
    }
    model.assert_same(&streams[0], &mut twin);
    Ok(())
}

#[test]
fn an_optimizer_may_step_on_another_thread() -> Outcome {
    let stream = stream();
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::mixed(&stream, Adam::typical(), |builder| builder));
    let grads = model.random_grads(&stream, &mut Values::new(1));
    thread::scope(|scope| scope.spawn(|| model.step(&stream, &grads)).join().unwrap())?;
    twin.step(&stream, &grads)?;
    model.assert_same(&stream, &mut twin);
    Ok(())
}
