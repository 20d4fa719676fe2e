//! A step does not touch the host's heap. The emulator's launches do, so this needs a GPU.

use std::hint::black_box;
use std::iter::zip;

use fusedstep::{Buffer, LossScale, Optimizer, Update, bf16};

use crate::support::*;

for_each_algorithm!(a_steady_step_allocates_nothing);

fn a_steady_step_allocates_nothing<A: Subject>() -> Outcome {
    let stream = stream();
    let list =
        || (1..100).map(|len| Buffer::<bf16>::zeroed(&stream, len).unwrap()).collect::<Vec<_>>();
    let (mut params, grads) = (list(), [list(), list()]);
    let named = params.iter().map(|param| (param.len().to_string(), param));
    let builder = Optimizer::builder(&stream).group("all", A::typical(), named);
    let mut optimizer = builder.loss_scale(LossScale::dynamic()).clip_global_norm(1.0).build()?;
    let mut step = |round: usize| {
        optimizer.set_lr(&stream, 0.01 * round as f64)?;
        optimizer
            .step(&stream, zip(&mut params, &grads[round % 2]).map(|(p, g)| Update::new(p, g)))?;
        black_box(optimizer.poll_report());
        Outcome::Ok(())
    };
    step(0)?;

    assert_eq!(host_allocations(|| (1..5).try_for_each(step).unwrap()).count, 0);
    assert_eq!(optimizer.wait_report(&stream)?.step, 5);
    Ok(())
}
