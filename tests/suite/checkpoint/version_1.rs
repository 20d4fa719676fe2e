//! Files of format version 1 must load for ever. Never regenerate them.
//!
//! Each optimizer's is from step 8 of a [`Setup`]. The values that they lead to were worked out
//! from the files in `f64`, by the formulas alone.

use fusedstep::{
    Adagrad, Adam, Algorithm, DType, Lamb, LossScale, LossScaler, NovoGrad, Sgd, State,
};

use super::file::on_disk;
use super::run::Setup;
use crate::support::{Outcome, assert_close, stream};

macro_rules! committed {
    ($name:literal) => {
        include_bytes!(concat!("../../data/", $name, "-v1.safetensors"))
    };
}

pub const SCALER: &[u8] = committed!("scaler");

/// Takes a step that overflows and two that do not. `expected` is the first element of the master
/// weights of `w` and `b`, and of the `f32` parameter, which starts afresh.
fn continues<A: Algorithm>(bytes: &[u8], settings: [A; 2], expected: [f64; 3]) {
    let mut run =
        Setup { max_norm: None, loss_scale: LossScale::dynamic(), ..Setup::new(settings) }.after(0);
    run.load(bytes).unwrap();
    assert_eq!(run.save(), bytes, "a change in what is written needs a new version");
    run.train(8..11);

    let report = run.optimizer.wait_report(&run.stream).unwrap();
    assert_eq!((report.step, report.skipped_steps, report.loss_scale), (8, 3, 256.0));
    assert_eq!(run.optimizer.step_counts(&run.stream).unwrap(), [8, 8, 6, 8]);
    let [w, b] = ["w", "b"].map(|name| run.state(name, State::MasterWeights).unwrap()[0].into());
    let found = [w, b, run.tensors[1].value.read(&run.stream)[0]];
    assert_close("the first elements", DType::F32, &found, &expected);
}

#[test]
fn adam_continues() {
    let settings = [Adam::new(0.0), Adam::new(0.0).amsgrad(true)];
    continues(committed!("adam"), settings, [0.9079600, -0.1416379, 0.3903689]);
}

#[test]
fn sgd_continues() {
    let settings = [Sgd::new(0.0).momentum(0.1), Sgd::new(0.0)];
    continues(committed!("sgd"), settings, [1.1948753, -0.0674748, 0.4418572]);
}

#[test]
fn adagrad_continues() {
    continues(committed!("adagrad"), [Adagrad::new(0.0); 2], [1.0236135, -0.0761053, 0.3688279]);
}

#[test]
fn novograd_continues() {
    continues(committed!("novograd"), [NovoGrad::new(0.0); 2], [0.7841264, -0.1503876, 0.3844016]);
}

#[test]
fn lamb_continues() {
    continues(committed!("lamb"), [Lamb::new(0.0); 2], [1.5185623, -0.2137564, 0.4402390]);
}

/// It was saved at 96, two clean steps into the five after which it triples.
#[test]
fn the_scaler_continues() -> Outcome {
    let stream = stream();
    let mut scaler = LossScaler::new(&stream, LossScale::dynamic())?;
    on_disk(SCALER, |path| scaler.load(&stream, path))?;
    for expected in [96.0, 96.0, 288.0] {
        scaler.update(&stream)?;
        assert_eq!(scaler.status(&stream)?.scale, expected);
    }
    Ok(())
}
