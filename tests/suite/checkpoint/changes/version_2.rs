//! Format version 2 is written only where version 1 will not do, and must load for ever too.

use fusedstep::DType::{Bf16, F16, F32};
use fusedstep::{Lion, LoadOptions, Sgd, State, StateFormat};

use super::run::*;
use crate::checkpoint::file::{File, forge};
use crate::support::*;

/// Never regenerate it. It is from [`start`] after two steps on gradients of 1. After the first,
/// SGD's momentum was set to 0, and after the second the multiplier to 0.5.
const COMMITTED: &[u8] = include_bytes!("../../../data/mixed-v2.safetensors");

fn start() -> Run {
    let groups = [
        group("sgd", Sgd::new(0.125).momentum(0.5), &[("a", F16, &[2, 3])]),
        group("lion", Lion::new(1.0 / 1024.0), &[("b", Bf16, &[3])]),
    ];
    Run::new(&groups, |b| b.group_state_format("lion", StateFormat::Remainder).moving_average(0.5))
}

#[test]
fn the_committed_file_continues() -> Outcome {
    let mut run = start();
    run.load_with(COMMITTED, LoadOptions::new().use_saved_settings())?;
    assert!(run.save() == COMMITTED, "a change in what is written needs a new version");
    // `b` is 1 − 2⁻⁹ in full, a tie that the compact formats round away from zero.
    run.set("a", 0.75);
    run.step(&[1.0])?;
    assert_eq!(run.counts(), [3, 3]);
    assert_eq!((run.master("a"), run.master("b")), (vec![0.6875; 6], vec![1.0 - 2.5 / 1024.0; 3]));
    assert_eq!(run.state("a", State::MovingAverage), [0.765625; 6]);
    Ok(())
}

#[test]
fn a_file_has_the_oldest_version_that_can_hold_it() -> Outcome {
    let version = |run: &mut Run| File::parse(&run.save()).metadata["version"].clone();
    let two = |second: fusedstep::AnyAlgorithm| {
        [group("a", adam(), &[("a", Bf16, &[2, 2])]), group("b", second, &[("b", Bf16, &[1])])]
    };
    let mut plain = Run::new(&two(adam().into()), |b| b.state_format(StateFormat::EightBit));
    assert_eq!(version(&mut plain), "1");
    plain.optimizer.set_lr_multiplier(&plain.stream, 0.5)?;
    let mut stopped = Run::single(Sgd::new(0.1).momentum(0.5), (F32, &[1]), |builder| builder);
    stopped.optimizer.set_settings(&stopped.stream, "all", Sgd::new(0.1).into())?;
    for mut run in [
        plain,
        stopped,
        Run::new(&two(adam().into()), |builder| builder.moving_average(0.5)),
        Run::new(&two(adam().into()), |b| b.group_state_format("b", StateFormat::Remainder)),
        Run::new(&two(Sgd::new(0.1).into()), |builder| builder),
    ] {
        assert_eq!(version(&mut run), "2");
        let false_claim =
            forge(&run.save(), |f| drop(f.metadata.insert("version".into(), "1".into())));
        refusal(run.load(&false_claim), &["damaged", "version"]);
    }
    Ok(())
}
