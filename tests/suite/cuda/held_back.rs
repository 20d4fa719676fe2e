//! Steps queued behind work that does not end until the test lets it.
//!
//! These need launches to be asynchronous, so skip them under a tool that waits for each one.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use fusedstep::{DType, LossScale, Sgd, State, Stream};

use super::alone;
use super::driver::{self, ForeignStream, Handle, is_busy, ok};
use crate::support::*;

/// Holds up a stream until it is dropped. Drop it before any buffer, since freeing waits.
pub struct Gate {
    opener: Sender<()>,
}

impl Gate {
    pub fn close(stream: &Stream) -> Self {
        unsafe extern "C" fn wait(receiver: Handle) {
            // SAFETY: this is the box from below, and the driver calls once.
            let receiver = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) };
            // The limit only turns a call that waits for the stream into a failure, not a hang.
            let _ = receiver.recv_timeout(Duration::from_secs(20));
        }
        let (sender, receiver) = mpsc::channel::<()>();
        let receiver = Box::into_raw(Box::new(receiver));
        // SAFETY: the stream is live, and `wait` takes this box and makes no CUDA calls.
        ok(unsafe { driver::cuLaunchHostFunc(stream.as_raw(), wait, receiver.cast()) });
        Self { opener: sender }
    }

    /// Opens it, and fails if it had given up waiting. A busy stream would not show that, since a call
    /// that waited may have queued more work afterwards.
    #[track_caller]
    pub fn open_in_time(self) {
        assert!(self.opener.send(()).is_ok(), "a call waited for the device");
    }
}

/// Queues a write of `value` to every element.
fn fill(stream: &Stream, tensor: &Guarded, value: f32) {
    let address = tensor.view::<f32>().address();
    // SAFETY: the stream is live, and dropping the tensor waits for queued work.
    ok(unsafe {
        driver::cuMemsetD32Async(address, value.to_bits(), tensor.len(), stream.as_raw())
    });
}

#[test]
fn a_step_returns_before_earlier_work_ends_and_then_sees_what_it_wrote() -> Outcome {
    alone(|| {
        driver::enter_primary_context();
        ForeignStream::new().lend(&device(), |stream| {
            // As many tensors as a large model, so that the upload of addresses has a real size.
            let mut model = Model::ones(stream, Sgd::new(0.125), &[4; 400], |builder| builder);
            let [first, second] = [(); 2].map(|()| model.random_grads(stream, &mut Values::new(1)));
            let step = |model: &mut Model<Sgd>, grads: &[Option<Guarded>], value| {
                fill(stream, grads[0].as_ref().unwrap(), value);
                model.optimizer.set_lr(stream, 0.25)?;
                model.step(stream, grads)
            };
            // The driver may wait when it first uses a kernel, its own included.
            step(&mut model, &first, 1.0)?;
            assert_eq!(model.report(stream).step, 1);

            let gate = Gate::close(stream);
            step(&mut model, &second, 2.0)?;
            assert_eq!(model.optimizer.poll_report(), None);
            gate.open_in_time();

            assert_eq!(model.report(stream).step, 2);
            assert_eq!(model.params[0].read(stream), [0.25; 4]);
            Ok(())
        })
    })
}

#[test]
fn a_step_on_a_second_stream_runs_after_one_that_is_held_up_on_the_first() -> Outcome {
    alone(|| {
        driver::enter_primary_context();
        let streams = [stream(), stream()];
        let mut model =
            Model::ones(&streams[0], Sgd::new(0.125).momentum(0.5), &[1], |builder| builder);
        let grads = [1.0, 2.0].map(|value| [Some(Guarded::f32(&streams[0], &[value]))]);
        for stream in &streams {
            model.step_with(stream, 0.0);
        }

        let gate = Gate::close(&streams[0]);
        model.step(&streams[0], &grads[0])?;
        model.step(&streams[1], &grads[1])?;
        assert!(is_busy(&streams[1]), "the second step did not stay behind the first");
        drop(gate);

        // The momentum is 1 and then 2.5; in the other order it would be 2 and 2.
        assert_close("p", DType::F32, &model.values(&streams[1]), &[1.0 - 0.125 * 3.5]);
        Ok(())
    })
}

#[test]
fn reads_on_another_stream_wait_for_the_step() -> Outcome {
    alone(|| {
        driver::enter_primary_context();
        let (busy, other) = (stream(), stream());
        let params = tensors(&busy, DType::Bf16, &[&[1.0]]);
        let mut model =
            Model::new(&busy, &[Sgd::new(0.25).momentum(0.5)], params, |builder| builder);
        let grads = [Some(Guarded::f32(&busy, &[1.0]))];
        model.step(&busy, &grads)?;
        busy.synchronize()?;

        type Read = fn(&Model<Sgd>, &Stream) -> fusedstep::Result<f32>;
        let reads: [(Read, f32); 3] = [
            (|model, stream| Ok(model.optimizer.step_counts(stream)?[0] as f32), 2.0),
            (
                |model, stream| Ok(model.optimizer.read_state(stream, "p0", State::Momentum)?[0]),
                1.75,
            ),
            (
                |model, stream| Ok(model.optimizer.read_master(stream, "p0", &model.params[0])?[0]),
                -0.53125,
            ),
        ];
        for (read, expected) in reads {
            let gate = Gate::close(&busy);
            model.step(&busy, &grads)?;
            // A read that does not wait returns the old value long before the gate opens.
            let opener = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(200));
                drop(gate);
            });
            assert_eq!(read(&model, &other)?, expected);
            opener.join().unwrap();
        }
        Ok(())
    })
}

#[test]
fn steering_a_thousand_groups_and_watching_them_never_waits() -> Outcome {
    alone(|| {
        driver::enter_primary_context();
        let stream = stream();
        let params = (0..1000).map(|_| Guarded::f32(&stream, &[1.0])).collect();
        let mut model = Model::new(&stream, &[Sgd::new(0.0); 1000], params, |builder| {
            builder.loss_scale(LossScale::fixed(1.0)).watch_gradients().moving_average(0.5)
        });
        let grads: Vec<_> = (0..1000).map(|_| Some(Guarded::f32(&stream, &[4.0]))).collect();
        model.step(&stream, &grads)?;
        stream.synchronize()?;

        let (gate, optimizer) = (Gate::close(&stream), &mut model.optimizer);
        (0..1000)
            .try_for_each(|group| optimizer.set_group_lr(&stream, &format!("group{group}"), 0.5))?;
        optimizer.set_lr_multiplier(&stream, 0.5)?;
        optimizer.set_clip_global_norm(&stream, 100.0)?;
        optimizer.set_loss_scale(&stream, 4.0)?;
        optimizer.set_average_decay(&stream, 0.9)?;
        model.step(&stream, &grads)?;
        assert_eq!(model.optimizer.grad_norms()?.map(|norms| norms.attempt()), Some(1));
        gate.open_in_time();

        assert_eq!(model.report(&stream).step, 2);
        assert_eq!(model.values(&stream), [0.75; 1000]);
        Ok(())
    })
}
