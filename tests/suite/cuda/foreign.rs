//! Steps on CUDA's built-in streams, and inside another library's capture.

use std::ptr;

use fusedstep::{Adam, LossScale, Stream};

use super::alone;
use super::driver::{self, ForeignStream, made, ok};
use crate::support::*;

#[test]
fn the_legacy_and_per_thread_streams_work() -> Outcome {
    let (own, mut values) = (stream(), Values::new(1));
    let mut twin = Model::mixed(&own, Adam::typical(), |builder| builder);
    let grads = twin.random_grads(&own, &mut values);
    twin.step(&own, &grads)?;
    own.synchronize()?;
    for handle in [ptr::null_mut(), ptr::without_provenance_mut(2)] {
        // SAFETY: the built-in streams always exist, and nothing captures from them.
        let stream = unsafe { Stream::from_raw(own.device(), handle) }?;
        assert_eq!(stream.as_raw(), handle);
        let mut model = Model::mixed(&stream, Adam::typical(), |builder| builder);
        model.step(&stream, &grads)?;
        model.assert_same(&stream, &mut twin);
    }
    Ok(())
}

/// The strictest mode, and PyTorch's default.
const GLOBAL_CAPTURE: u32 = 0;

#[test]
fn a_step_is_valid_inside_a_global_capture() -> Outcome {
    alone(|| {
        driver::enter_primary_context();
        ForeignStream::new().lend(&device(), |stream| {
            let (raw, mut values) = (stream.as_raw(), Values::new(1));
            let scaling = LossScale::dynamic().initial(1.0).growth_interval(2);
            let [mut model, mut twin] = [(); 2].map(|()| {
                Model::mixed(stream, Adam::typical(), |builder| builder.loss_scale(scaling))
            });
            let [captured, eager] = [(); 2].map(|()| model.random_grads(stream, &mut values));

            // No step has uploaded this yet when the capture begins.
            model.optimizer.set_lr_multiplier(stream, 0.5)?;
            twin.optimizer.set_lr_multiplier(stream, 0.5)?;
            // SAFETY: the stream is live.
            ok(unsafe { driver::cuStreamBeginCapture_v2(raw, GLOBAL_CAPTURE) });
            model.step(stream, &captured)?;
            assert_refused!(model.optimizer.set_lr(stream, 1.0), Capturing, "changing settings");
            // SAFETY: the stream is live, and so is the graph that it gives.
            let executable = unsafe {
                let graph = made(|graph| driver::cuStreamEndCapture(raw, graph));
                let executable = made(|built| driver::cuGraphInstantiateWithFlags(built, graph, 0));
                ok(driver::cuGraphDestroy(graph));
                executable
            };
            model.assert_same(stream, &mut twin);
            // SAFETY: the graph, the stream and all that the step used are live.
            ok(unsafe { driver::cuGraphLaunch(executable, raw) });
            twin.step(stream, &captured)?;

            for lr in [0.1, 0.01, 0.001] {
                model.optimizer.set_lr(stream, lr)?;
                // SAFETY: the graph, the stream and all that the step used are live.
                ok(unsafe { driver::cuGraphLaunch(executable, raw) });
                model.step(stream, &eager)?;
                twin.optimizer.set_lr(stream, lr)?;
                twin.step(stream, &captured)?;
                twin.step(stream, &eager)?;
            }
            model.assert_same(stream, &mut twin);
            let added = model.optimizer.add_group(
                stream,
                "late",
                Adam::typical(),
                [("q", &twin.params[0])],
            );
            assert_refused!(added, CapturedElsewhere, "adding a group");
            // SAFETY: the graph is ours, and its replays have finished.
            ok(unsafe { driver::cuGraphExecDestroy(executable) });
            Ok(())
        })
    })
}
