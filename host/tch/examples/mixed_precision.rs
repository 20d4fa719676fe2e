//! Trains a small classifier under autocast, with dynamic loss scaling, clipping and a schedule.
//!
//! The points lie on three interleaved spirals. autocast needs a GPU, so on the CPU the model
//! computes in `f32`.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use fusedstep_tch::{Adam, LossScale, Optimizer};
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};

const CLASSES: i64 = 3;
const WIDTH: i64 = 64;
const STEPS: u32 = 200;

fn main() -> Result<()> {
    let device = if cfg!(feature = "cuda") { Device::Cuda(0) } else { Device::Cpu };
    tch::manual_seed(0);
    let vars = nn::VarStore::new(device);
    let linear =
        |name, inputs, outputs| nn::linear(vars.root() / name, inputs, outputs, Default::default());
    let model = nn::seq()
        .add(linear("input", 2, WIDTH))
        .add_fn(Tensor::relu)
        .add(linear("hidden", WIDTH, WIDTH))
        .add_fn(Tensor::relu)
        .add(linear("output", WIDTH, CLASSES));

    // The first scale is too large for `f16` on purpose, to show steps being skipped.
    let loss_scale = LossScale::dynamic().initial(2.0_f64.powi(24));
    let mut optimizer = Optimizer::builder(&vars)
        .group("matrices", Adam::adamw(0.02), |var| var.tensor.dim() > 1)
        .group("biases", Adam::new(0.02), |_| true)
        .build_with(|options| options.loss_scale(loss_scale).clip_global_norm(1.0))?;

    for step in 0..STEPS {
        let (points, labels) = spirals(256, device);
        let logits = tch::autocast(true, || model.forward(&points));
        let loss = logits.cross_entropy_for_logits(&labels);
        optimizer.set_lr_multiplier(1.0 - f64::from(step) / f64::from(STEPS))?;
        optimizer.backward_step(&loss)?;
        if (step + 1) % 40 == 0 {
            let report = optimizer.wait_report()?;
            println!(
                "step {:3}: loss {:.4} from {:?} logits, gradient norm {:.3}, scale {}, {} skipped",
                step + 1,
                loss.double_value(&[]),
                logits.kind(),
                report.grad_norm,
                report.loss_scale,
                report.skipped_steps,
            );
        }
    }

    let (points, labels) = spirals(4096, device);
    let accuracy = model.forward(&points).accuracy_for_logits(&labels).double_value(&[]);
    println!("accuracy on new points, on {device:?}: {:.1}%", 100.0 * accuracy);
    ensure!(accuracy > 0.95, "the model did not learn");
    Ok(())
}

/// Random points, and the number of the spiral that each is on.
fn spirals(count: i64, device: Device) -> (Tensor, Tensor) {
    let labels = Tensor::randint(CLASSES, [count], (Kind::Int64, device));
    let radius = Tensor::rand([count], (Kind::Float, device)) + 0.1;
    let angle = (labels.to_kind(Kind::Float) / CLASSES as f64 + &radius) * TAU;
    (Tensor::stack(&[&radius * angle.cos(), &radius * angle.sin()], 1), labels)
}

#[test]
fn the_model_learns() -> Result<()> {
    main()
}
