//! Real NCCL, with the one rank that one GPU allows.

use std::panic::{self, AssertUnwindSafe};
use std::{iter, thread};

use fusedstep::distributed::{Communicator, Nccl, NcclId};
use fusedstep::{Buffer, Device, Result, Sgd, Stream, Update};

use super::alone;
use super::driver::{cuCtxGetCurrent, made};
use super::held_back::Gate;
use crate::distributed::run::{MODES, Run};
use crate::distributed::step::a_graph_matches_eager_steps;
use crate::support::*;

fn join_alone(device: &Device, rank: usize) -> Result<Nccl> {
    // SAFETY: there is no other rank to differ from.
    unsafe { Nccl::join(device, NcclId::new()?, rank, 1) }
}

fn lone_rank() -> Result<Nccl> {
    join_alone(&device(), 0)
}

fn matches_a_plain_optimizer<A: Subject>(ranks: &Nccl) {
    let mut single = Run::<A>::new(|builder| builder);
    single.train(0..5, 0..1, 1);
    for mode in MODES {
        let mut run = Run::<A>::new(|builder| mode.apply(builder, ranks.clone()));
        run.train_as(0..5, ranks);
        single.assert_matched_by(vec![(run.summary(), run.save())]);
    }
}

#[test]
fn every_algorithm_matches_a_plain_optimizer() -> Outcome {
    use fusedstep::{Adagrad, Adam, Lamb, NovoGrad};
    alone(|| {
        let ranks = lone_rank()?;
        matches_a_plain_optimizer::<Adam>(&ranks);
        matches_a_plain_optimizer::<Sgd>(&ranks);
        matches_a_plain_optimizer::<Adagrad>(&ranks);
        matches_a_plain_optimizer::<NovoGrad>(&ranks);
        matches_a_plain_optimizer::<Lamb>(&ranks);
        Ok(())
    })
}

#[test]
fn a_graph_holds_the_collectives_and_keeps_the_communicator() -> Outcome {
    alone(|| MODES.into_iter().try_for_each(|mode| a_graph_matches_eager_steps(mode, lone_rank()?)))
}

#[test]
fn a_held_back_step_neither_waits_nor_allocates() -> Outcome {
    alone(|| {
        super::driver::enter_primary_context();
        let (stream, ranks) = (stream(), lone_rank()?);
        let mut model =
            Model::ones(&stream, Sgd::new(0.25), &[4], |builder| builder.sharded(ranks));
        let grad = Guarded::f32(&stream, &[1.0; 4]);
        model.step_with(&stream, 1.0);
        // Borrowing a guarded tensor allocates.
        let updates = [Update::new(&mut model.params[0], &grad)];

        let gate = Gate::close(&stream);
        assert_eq!(host_allocations(|| model.optimizer.step(&stream, updates).unwrap()).count, 0);
        gate.open_in_time();
        assert_eq!(model.values(&stream), [0.5; 4]);
        Ok(())
    })
}

#[test]
fn a_panic_in_a_broadcast_leaves_no_group_open() -> Outcome {
    alone(|| {
        let (stream, ranks) = (stream(), lone_rank()?);
        let mut views = iter::from_fn(|| panic!("the caller's iterator fails"));
        let broadcast = AssertUnwindSafe(|| ranks.broadcast(&stream, &mut views));
        assert!(panic::catch_unwind(broadcast).is_err());
        assert!(cudarc::nccl::result::group_end().is_err(), "there was still a group to end");
        Ok(())
    })
}

#[test]
fn bad_arguments_are_refused_and_a_thread_is_left_without_a_context() -> Outcome {
    alone(|| {
        assert_refused!(join_alone(&device(), 1), InvalidSetting, "`rank`");
        assert_refused!(join_alone(&Device::emulator(), 0), Nccl, "not a GPU");
        let work = || {
            let (stream, ranks) = (stream(), lone_rank()?);
            let mut values = Buffer::from_slice(&stream, &[3.0_f32])?;
            ranks.sum(&stream, values.view_mut(), None)?;
            assert_eq!(values.to_vec(&stream)?, [3.0]);
            assert_refused!(
                ranks.sum(&stream, values.view_mut(), Some(1)),
                InvalidSetting,
                "`root`"
            );
            let mut elsewhere = Buffer::zeroed(&Stream::new(&Device::emulator())?, 1)?;
            assert_refused!(
                ranks.sum(&stream, elsewhere.view_mut(), None),
                WrongDevice,
                "emulator"
            );
            drop(ranks);
            assert!(made(|context| cuCtxGetCurrent(context)).is_null());
            Ok(())
        };
        thread::spawn(work).join().unwrap()
    })
}
