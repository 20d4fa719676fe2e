//! Which calls wait for the device and which do not, shown on streams that a test holds up.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use fusedstep::ops::Norm;
use fusedstep::{Buffer, GradAccumulator, Graph, LossScale, LossScaler, Plan, Sgd, Stream};

use super::alone;
use super::driver::enter_primary_context;
use super::held_back::Gate;
use crate::support::*;

#[test]
fn an_objects_first_call_does_not_wait_for_a_kernel_to_compile() -> Outcome {
    alone(|| {
        enter_primary_context();
        let stream = stream();
        let mut sums = GradAccumulator::new(&stream, [1])?;
        let mut scaler = LossScaler::new(&stream, LossScale::fixed(4.0))?;
        let (mut plan, mut grad) =
            (Plan::new(&stream, [1])?, Buffer::from_slice(&stream, &[8.0_f32])?);

        let gate = Gate::close(&stream);
        sums.zero(&stream)?;
        scaler.unscale(&stream, &mut plan, [&mut grad])?;
        sums.add(&stream, 3.0, [Some(&grad)])?;
        scaler.update(&stream)?;
        gate.open_in_time();
        assert_eq!(sums.grads().next().unwrap().to_vec(&stream)?, [6.0]);
        Ok(())
    })
}

#[test]
fn a_gpu_that_is_opened_again_has_its_kernels_and_counts_its_own_bytes() -> Outcome {
    alone(|| {
        for reopened in [false, true] {
            let stream = Stream::new(&private_device())?;
            assert_eq!(stream.device().allocated_bytes(), 0);
            let x = Buffer::from_slice(&stream, &[3.0_f32, 4.0])?;
            let (mut plan, mut norm) = (Plan::new(&stream, [2])?, Buffer::zeroed(&stream, 1)?);
            let gate = reopened.then(|| {
                enter_primary_context();
                Gate::close(&stream)
            });
            Norm::l2().total(&mut norm).run(&stream, &mut plan, [&x])?;
            // Compiling the kernels again would wait.
            gate.into_iter().for_each(Gate::open_in_time);
            assert_eq!(norm.to_vec(&stream)?, [5.0]);
        }
        Ok(())
    })
}

#[test]
fn each_queued_upload_keeps_its_own_bytes() -> Outcome {
    alone(|| {
        enter_primary_context();
        let stream = stream();
        let mut model = Model::ones(&stream, Sgd::new(0.0), &[1], |builder| builder);
        let grads = [-1.0, -2.0].map(|value| [Some(Guarded::f32(&stream, &[value]))]);
        let mut expected = 1.0;
        let mut step = |model: &mut Model<Sgd>, number: usize| {
            expected += (number * (1 + number % 2)) as f64;
            model.optimizer.set_lr(&stream, number as f64)?;
            model.step(&stream, &grads[number % 2])
        };
        let gate = Gate::close(&stream);
        (0..40).try_for_each(|number| step(&mut model, number))?;
        gate.open_in_time();
        // More uploads than there are pinned slots, so every slot is used again.
        (40..1500).try_for_each(|number| step(&mut model, number))?;
        assert_eq!(model.values(&stream), [expected]);
        Ok(())
    })
}

#[test]
fn freeing_waits_even_for_a_stream_that_has_been_dropped() -> Outcome {
    alone(|| {
        enter_primary_context();
        let stream = stream();
        let (buffer, opened) = (Buffer::<f32>::zeroed(&stream, 1)?, &AtomicBool::new(false));
        let gate = Gate::close(&stream);
        thread::scope(|threads| {
            threads.spawn(move || {
                thread::sleep(Duration::from_millis(200));
                opened.store(true, Ordering::SeqCst);
                drop(gate);
            });
            drop(stream);
            drop(buffer);
            assert!(opened.load(Ordering::SeqCst), "the buffer was freed under queued work");
        });
        Ok(())
    })
}

#[test]
fn freeing_does_not_spoil_a_capture_on_any_thread() -> Outcome {
    let stream = stream();
    let [here, there] = [(); 2].map(|()| Buffer::<f32>::zeroed(&stream, 1).unwrap());
    let mut model = Model::ones(&stream, Sgd::new(0.25), &[1], |builder| builder);
    let grads = [Some(Guarded::f32(&stream, &[1.0]))];
    let graph = Graph::capture(&device(), |stream| {
        model.step(stream, &grads)?;
        drop(here);
        thread::spawn(|| drop(there)).join().unwrap();
        model.step(stream, &grads)
    })?;
    graph.launch(&stream)?;
    assert_eq!(model.values(&stream), [0.5]);
    Ok(())
}
