//! Saving and resuming beside candle's own files.

use std::ops::Range;

use candle_core::{DType, Device, Var};
use candle_nn::{Optimizer as _, VarMap};
use fusedstep_candle::{Adam, Error, LossScale, Optimizer, named_vars};

use crate::support::*;

struct Run {
    vars: Vec<Var>,
    map: VarMap,
    optimizer: Optimizer<Adam>,
}

impl Run {
    fn new(device: &Device) -> Outcome<Self> {
        let (vars, map) = (mixed_vars(device)?, VarMap::new());
        let entries = named(&vars).into_iter().map(|(name, var)| (name.to_string(), var));
        map.data().lock().unwrap().extend(entries);
        let scale = LossScale::dynamic().initial(2.0).growth_interval(3);
        let optimizer = Optimizer::builder(device)
            .group("all", Adam::adamw(0.01), named_vars(&map))
            .build_with(|options| options.loss_scale(scale).clip_global_norm(1.0))?;
        Ok(Self { vars, map, optimizer })
    }

    fn train(&mut self, steps: Range<usize>) -> Outcome<Vec<Vec<f32>>> {
        for step in steps {
            self.optimizer.step(&wave_grads(&self.vars, step)?)?;
        }
        self.vars.iter().map(|var| values(var)).collect()
    }
}

#[test]
fn a_run_resumes_bit_for_bit_whichever_file_is_loaded_first() -> Outcome {
    on_each_device(|device| {
        let folder = tempfile::tempdir()?;
        let (weights, state) = (folder.path().join("weights"), folder.path().join("state"));
        let mut whole = Run::new(device)?;
        whole.optimizer.set_lr(0.003)?;
        whole.train(0..2)?;
        whole.map.save(&weights)?;
        whole.optimizer.save(&state)?;
        let expected = whole.train(2..6)?;
        let report = whole.optimizer.wait_report()?;

        for weights_first in [true, false] {
            let mut resumed = Run::new(device)?;
            if weights_first {
                resumed.map.load(&weights)?;
            }
            resumed.optimizer.load(&state)?;
            if !weights_first {
                resumed.map.load(&weights)?;
            }
            assert_eq!(resumed.optimizer.learning_rate(), 0.003);
            assert_eq!(resumed.train(2..6)?, expected);
            assert_eq!(resumed.optimizer.wait_report()?, report);
        }
        Ok(())
    })
}

#[test]
fn a_checkpoint_before_the_first_step_has_the_latest_values_and_no_sums() -> Outcome {
    on_each_device(|device| {
        let file = tempfile::NamedTempFile::new()?;
        let x = var(&[1.0], DType::BF16, device)?;
        let mut optimizer = subtractor(&[&x])?;
        x.set(&x.affine(8.0, 0.0)?)?;
        optimizer.save(&file)?;

        let one = grads([(&x, x.ones_like()?)]);
        optimizer.accumulate(&one, 4.0)?;
        optimizer.load(&file)?;
        optimizer.accumulate(&one, 1.0)?;
        optimizer.step_accumulated()?;
        assert_eq!(values(&x)?, [7.0]);
        Ok(())
    })
}

#[test]
fn variables_without_names_have_no_checkpoint() -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    let mut optimizer = Optimizer::new(mixed_vars(&Device::Cpu)?, Adam::new(0.1))?;
    assert!(matches!(optimizer.save(&file), Err(Error::Unnamed)));
    assert!(matches!(optimizer.load(&file), Err(Error::Unnamed)));
    Ok(())
}
