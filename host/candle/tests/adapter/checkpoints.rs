//! Saving and resuming beside candle's own files.

use std::ops::Range;

use candle_core::{DType, Device, Var};
use candle_nn::{Optimizer as _, VarMap};
use fusedstep_candle::{
    Adam, Error, LoadOptions, LossScale, Optimizer, Sgd, StateFormat, named_vars,
};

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

#[test]
fn a_run_resumes_with_a_new_group_and_the_builders_settings() -> Outcome {
    on_each_device(|device| {
        let file = tempfile::NamedTempFile::new()?;
        let (head, body) = (var(&[1.0], DType::F16, device)?, var(&[0.0], DType::F16, device)?);
        let start =
            |lr| Optimizer::builder(device).group("head", Sgd::new(lr), [("h", head.clone())]);
        let mut saved = start(0.25).build()?;
        saved.backward_step(&head.sum_all()?)?;
        saved.save(&file)?;

        let mut resumed = start(0.5).group("body", Sgd::new(1.0), [("b", body.clone())]).build()?;
        let report = resumed.load_with(&file, LoadOptions::new().keep_settings().allow_added())?;
        assert_eq!([report.restored, report.fresh], [["h"], ["b"]]);
        // The model comes after the optimizer.
        body.set(&body.affine(0.0, 8.0)?)?;
        resumed.backward_step(&(head.as_tensor() + body.as_tensor())?.sum_all()?)?;
        assert_eq!([values(&head)?, values(&body)?], [[0.25], [7.0]]);
        assert_eq!(resumed.inner().step_counts(resumed.stream())?, [2, 1]);
        Ok(())
    })
}

#[test]
fn state_for_another_shape_or_other_weights_is_refused() -> Outcome {
    on_each_device(|device| {
        let file = tempfile::NamedTempFile::new()?;
        let start = |shape: (usize, usize), dtype, format| -> Outcome<_> {
            let vars = [Var::ones(shape, dtype, device)?];
            let builder = Optimizer::builder(device).group("all", Adam::new(0.1), named(&vars));
            Ok((builder.build_with(|options| options.state_format(format))?, vars))
        };
        let (mut saved, vars) = start((2, 3), DType::BF16, StateFormat::Remainder)?;
        saved.step(&wave_grads(&vars, 0)?)?;
        saved.save(&file)?;
        let (mut transposed, _) = start((3, 2), DType::BF16, StateFormat::Remainder)?;
        assert_says(transposed.load(&file), &["[2, 3]", "[3, 2]"]);

        let (mut resumed, stale) = start((2, 3), DType::BF16, StateFormat::Remainder)?;
        resumed.load(&file)?;
        assert_says(resumed.step(&wave_grads(&stale, 1)?), &["other values", "`a`"]);
        stale[0].set(&vars[0])?;
        resumed.step(&wave_grads(&stale, 1)?)?;

        let (mut wide, cast) = start((2, 3), DType::F32, StateFormat::Full)?;
        cast[0].set(&vars[0].to_dtype(DType::F32)?)?;
        assert_eq!(wide.load_with(&file, LoadOptions::new().convert())?.converted, ["a"]);
        assert_eq!(values(&cast[0])?, saved.read_master("a")?);
        Ok(())
    })
}
