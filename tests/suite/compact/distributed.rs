//! Compact state on several ranks.

use fusedstep::DType;
use fusedstep::StateFormat::{Bf16Moments, EightBit, Full, Remainder};
use fusedstep::distributed::Communicator;

use super::run::{COMPACT, adam};
use crate::checkpoint::file::{Tensor, forge, on_disk};
use crate::distributed::run::{MODES, Run, SHAPES, on_ranks};
use crate::support::*;

#[test]
fn ranks_round_as_one_optimizer_does() {
    let shapes = SHAPES.map(|(_, len)| (DType::Bf16, len));
    for format in COMPACT {
        let mut single = Run::with(adam(), &shapes, |builder| builder.state_format(format));
        single.train(0..4, 0..4, 4);
        for mode in MODES {
            single.assert_matched_by(on_ranks(4, |ranks| {
                let mut run = Run::with(adam(), &shapes, |builder| {
                    mode.apply(builder.state_format(format), ranks.clone())
                });
                run.train_as(0..4, &ranks);
                (run.summary(), run.save())
            }));
        }
    }
}

#[test]
fn shards_load_and_convert_as_one_optimizer_does() {
    let shapes = SHAPES.map(|(_, len)| (DType::Bf16, len));
    for (from, to) in [(EightBit, EightBit), (Full, EightBit), (Bf16Moments, Full)] {
        let mut saved = Run::with(adam(), &shapes, |builder| builder.state_format(from));
        saved.train(0..1, 0..1, 1);
        let params = saved.params();
        on_disk(&saved.save().unwrap(), |path| {
            let resume = |run: &mut Run<_>| {
                run.restore_params(&params);
                let Model { params, optimizer } = &mut run.model;
                optimizer.load_converting(&run.stream, path, params).unwrap();
            };
            let mut single = Run::with(adam(), &shapes, |builder| builder.state_format(to));
            resume(&mut single);
            single.train(2..4, 0..2, 2);
            single.assert_matched_by(on_ranks(2, |ranks| {
                let mut run = Run::with(adam(), &shapes, |builder| {
                    builder.state_format(to).sharded(ranks.clone())
                });
                resume(&mut run);
                run.train_as(2..4, &ranks);
                (run.summary(), run.save())
            }));
        });
    }
}

/// Full state rounds the first to even and a compact format away from zero.
const TIES: [u32; 4] = [0x3f80_8000, 0x3f81_8000, 0xbf80_8000, 0x3f80_7fff];

#[test]
fn ties_convert_exactly_and_reach_every_rank() {
    let masters = TIES.map(f32::from_bits);
    let shapes = [(DType::Bf16, 4); 2];
    let saved = Run::with(adam(), &shapes, |builder| builder).save().unwrap();
    let saved = forge(&saved, |file| {
        *file.tensor("state.p0.master") = Tensor::values(&masters);
        *file.tensor("state.p1.master") = Tensor::values(&masters);
    });
    on_disk(&saved, |path| {
        on_ranks(2, |ranks| {
            let own = ranks.rank();
            let Run { stream, model: Model { mut params, mut optimizer } } =
                Run::with(adam(), &shapes, |builder| {
                    builder.state_format(Remainder).sharded(ranks)
                });
            optimizer.load_converting(&stream, path, &mut params).unwrap();
            assert_eq!(
                optimizer.read_master(&stream, &format!("p{own}"), &params[own]).unwrap(),
                masters
            );
            for param in &params {
                assert_eq!(param.read(&stream), [1.0078125, 1.015625, -1.0078125, 1.0]);
            }
        })
    });
}
