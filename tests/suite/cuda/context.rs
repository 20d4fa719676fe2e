//! The library leaves the caller's current context as it found it.

use std::thread;

use fusedstep::{Graph, Sgd, Stream};

use super::alone;
use super::driver::{self, ForeignStream, Handle, cuCtxGetCurrent, made, ok};
use crate::support::*;

/// Opens a device, works and drops it all, checking all along that `current` stays current.
fn work_under(current: Handle) -> Outcome {
    let check = || assert_eq!(made(|context| cuCtxGetCurrent(context)), current);
    let stream = Stream::new(&private_device())?;
    check();
    let mut model = Model::ones(&stream, Sgd::new(0.25), &[1], |builder| builder);
    let grads = [Some(Guarded::f32(&stream, &[1.0]))];
    model.step(&stream, &grads)?;
    check();
    Graph::capture(stream.device(), |stream| model.step(stream, &grads))?.launch(&stream)?;
    assert_eq!(model.values(&stream), [0.5]);
    check();
    drop((model, grads, stream));
    check();
    Ok(())
}

#[test]
fn a_thread_without_a_context_is_left_without_one() -> Outcome {
    thread::spawn(|| work_under(std::ptr::null_mut())).join().unwrap()
}

#[test]
fn another_context_stays_current_and_its_streams_are_refused() -> Outcome {
    alone(|| {
        let gpu = driver::gpu();
        let other = made(|context| driver::cuCtxCreate_v2(context, 0, gpu));
        work_under(other)?;
        assert_refused!(
            ForeignStream::new().lend(&device(), |_| Ok(())),
            WrongDevice,
            "another context"
        );
        // SAFETY: the context is ours, and its stream has been destroyed.
        ok(unsafe { driver::cuCtxDestroy_v2(other) });
        Ok(())
    })
}
