//! cudarc's streams and slices.
//!
//! Its first stream waits for the whole context, which would spoil another test's capture.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use fusedstep::{CudarcStream, Device, Graph, Optimizer, Result, Sgd, Update};

use super::alone;
use super::driver::is_busy;
use super::held_back::Gate;
use crate::support::*;

fn context() -> Arc<CudaContext> {
    CudaContext::new(fusedstep_tests::gpu_ordinal().unwrap() as usize).unwrap()
}

/// SGD with a rate of 0.25, on the middle two of four ones.
struct Trainer {
    stream: CudarcStream,
    sgd: Optimizer<Sgd>,
    weight: CudaSlice<f32>,
}

impl Trainer {
    fn on(theirs: &Arc<CudaStream>) -> Result<Self> {
        let stream = CudarcStream::new(&device(), theirs.clone())?;
        let weight = theirs.clone_htod(&[1.0_f32; 4]).unwrap();
        let middle = weight.slice(1..3);
        let sgd = stream.scope(|scope| {
            let params = [("w", scope.view(&middle)?)];
            Optimizer::builder(&stream).group("all", Sgd::new(0.25), params).build()
        })?;
        Ok(Self { stream, sgd, weight })
    }

    fn step(&mut self, grad: &CudaSlice<f32>) -> Outcome {
        let Self { stream, sgd, weight } = self;
        let mut middle = weight.slice_mut(1..3);
        stream.scope(|scope| {
            sgd.step(stream, [Update::new(scope.view_mut(&mut middle)?, scope.view(grad)?)])
        })
    }
}

#[test]
fn each_kind_of_stream_steps_slices_in_place() -> Outcome {
    alone(|| {
        let context = context();
        for theirs in
            [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()]
        {
            let mut trainer = Trainer::on(&theirs)?;
            trainer.step(&theirs.clone_htod(&[1.0_f32, 2.0]).unwrap())?;
            assert_eq!(theirs.clone_dtoh(&trainer.weight).unwrap(), [1.0, 0.75, 0.5, 1.0]);
        }
        Ok(())
    })
}

mod held_back {
    use super::*;

    #[test]
    fn a_step_waits_for_a_writer_on_another_stream_and_a_reader_waits_for_it() -> Outcome {
        alone(|| {
            let context = context();
            let [writer, stepper, reader] = [(); 3].map(|()| context.new_stream().unwrap());
            let [writing, reading] = [&writer, &reader]
                .map(|theirs| CudarcStream::new(&device(), theirs.clone()).unwrap());
            let mut trainer = Trainer::on(&stepper)?;
            let twos = writer.clone_htod(&[2.0_f32; 2]).unwrap();
            let mut grad = writer.alloc_zeros::<f32>(2).unwrap();
            let mut seen = reader.alloc_zeros::<f32>(4).unwrap();
            // The driver may wait when it first uses a kernel, its own included.
            trainer.step(&grad)?;
            reader.memcpy_dtod(&trainer.weight, &mut seen).unwrap();
            context.synchronize().unwrap();

            let gate = Gate::close(&writing);
            writer.memcpy_dtod(&twos, &mut grad).unwrap();
            trainer.step(&grad)?;
            reader.memcpy_dtod(&trainer.weight, &mut seen).unwrap();
            assert!(is_busy(&trainer.stream) && is_busy(&reading), "an event was not waited for");
            drop(gate);

            assert_eq!(reader.clone_dtoh(&seen).unwrap(), [1.0, 0.5, 0.5, 1.0]);
            Ok(())
        })
    }

    /// The second reader overwrites the slice's one event for reads, so cudarc forgets the step.
    #[test]
    fn a_slice_is_not_freed_before_a_step_even_if_another_stream_reads_it_later() -> Outcome {
        alone(|| {
            let context = context();
            let [owner, stepper, reader] = [(); 3].map(|()| context.new_stream().unwrap());
            let owning = CudarcStream::new(&device(), owner.clone())?;
            let mut trainer = Trainer::on(&stepper)?;
            let grad = owner.clone_htod(&[1.0_f32; 2]).unwrap();
            let mut seen = reader.alloc_zeros::<f32>(2).unwrap();
            trainer.step(&grad)?;
            reader.memcpy_dtod(&grad, &mut seen).unwrap();
            context.synchronize().unwrap();

            let gate = Gate::close(&trainer.stream);
            trainer.step(&grad)?;
            reader.memcpy_dtod(&grad, &mut seen).unwrap();
            drop(grad);
            std::thread::sleep(Duration::from_millis(100));
            assert!(is_busy(&owning), "the free did not wait for the step");
            drop(gate);
            assert_eq!(stepper.clone_dtoh(&trainer.weight).unwrap(), [1.0, 0.5, 0.5, 1.0]);
            Ok(())
        })
    }

    /// cudarc stops tracking events when its last extra stream is dropped.
    #[test]
    fn dropping_a_stream_that_borrowed_anothers_slice_waits_for_its_work() -> Outcome {
        alone(|| {
            let context = context();
            let grad = context.default_stream().clone_htod(&[1.0_f32; 2]).unwrap();
            let mut trainer = Trainer::on(&context.new_stream().unwrap())?;
            trainer.step(&grad)?;
            context.synchronize().unwrap();

            let gate = Gate::close(&trainer.stream);
            trainer.step(&grad)?;
            let opener = std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(200));
                let opened_at = Instant::now();
                drop(gate);
                opened_at
            });
            drop(trainer.stream);
            assert!(Instant::now() > opener.join().unwrap(), "the stream was dropped at once");
            Ok(())
        })
    }
}

#[test]
fn uses_that_cudarc_could_not_track_are_refused() -> Outcome {
    alone(|| {
        let theirs = context().new_stream().unwrap();
        assert_refused!(
            CudarcStream::new(&Device::emulator(), theirs.clone()),
            WrongDevice,
            "emulator"
        );
        let Trainer { stream: ours, mut sgd, mut weight } = Trainer::on(&theirs)?;

        let stranger = context().default_stream().alloc_zeros::<f32>(2).unwrap();
        let lent = ours.scope(|scope| scope.view(&stranger).map(drop));
        assert_refused!(lent, WrongDevice, "another `CudaContext`");
        assert_refused!(
            ours.scope(|scope| scope.view(&weight)?.to_vec(&stream())),
            WrongStream,
            "lent"
        );
        let mut middle = weight.slice_mut(1..3);
        let captured = ours.scope(|scope| {
            let update = Update::without_grad(scope.view_mut(&mut middle)?);
            Graph::capture(&device(), |stream| sgd.step(stream, [update]))
        });
        assert_refused!(captured, WrongStream, "`w`");
        Ok(())
    })
}

#[test]
fn nothing_is_queued_in_cudarcs_own_capture() -> Outcome {
    alone(|| {
        let theirs = context().new_stream().unwrap();
        let ours = CudarcStream::new(&device(), theirs.clone())?;
        let mut model = Model::ones(&ours, Sgd::new(0.25), &[1], |builder| builder);
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        assert_refused!(model.step(&ours, &[None]), Capturing, "borrowed");
        theirs.end_capture(CUgraphInstantiate_flags(0)).unwrap();
        assert_eq!(model.step_with(&ours, 1.0).step, 1);
        Ok(())
    })
}
