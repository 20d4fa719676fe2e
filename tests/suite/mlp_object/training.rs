//! The object with a loss, an optimizer and a graph.

use fusedstep::mlp::{Activation, Mlp, Network};
use fusedstep::ops::{
    self, CrossEntropy, CrossEntropyTensors, PointwiseLoss, PointwiseLossTensors,
};
use fusedstep::{Adam, Buffer, DType, Graph, LossScale, Optimizer, Plan, Result, Sgd, Stream, f16};

use super::{random, read, read_params, small};
use crate::support::*;

struct Classifier {
    mlp: Mlp<f16>,
    optimizer: Optimizer<Adam>,
    x: Buffer<f16>,
    labels: Buffer<i32>,
    dy: Buffer<f16>,
    row_losses: Buffer<f32>,
    loss: Buffer<f32>,
}

impl Classifier {
    fn new(stream: &Stream, hidden: usize, seed: u64) -> Result<Self> {
        let network = Network::new(&[5, hidden, 3], DType::F16)?.last_activation(Activation::None);
        let mlp = Mlp::new(stream, network, 8, seed)?;
        let optimizer = Optimizer::builder(stream)
            .group("weights", Adam::adamw(0.05), mlp.weights())
            .group("biases", Adam::new(0.05), mlp.biases())
            .loss_scale(LossScale::dynamic().initial(1024.0).growth_interval(2))
            .build()?;
        Ok(Self {
            mlp,
            optimizer,
            x: random(stream, 30, &mut Values::new(0)),
            labels: Buffer::from_slice(stream, &[0, 1, 2, 2, 1, 0])?,
            dy: Buffer::zeroed(stream, 18)?,
            row_losses: Buffer::zeroed(stream, 6)?,
            loss: Buffer::zeroed(stream, 1)?,
        })
    }

    fn find_grads(&mut self, stream: &Stream) -> Outcome {
        let tensors = CrossEntropyTensors {
            logits: self.mlp.forward(stream, &self.x)?.into(),
            labels: self.labels.view(),
            row_losses: (&mut self.row_losses).into(),
            loss: (&mut self.loss).into(),
        };
        let scale = self.optimizer.loss_scale();
        CrossEntropy::new(3).grad(&mut self.dy).loss_scale(scale).run(stream, tensors)?;
        self.mlp.backward(stream, &self.x, &self.dy)
    }

    fn step(&mut self, stream: &Stream) -> Outcome {
        self.find_grads(stream)?;
        self.optimizer.step(stream, self.mlp.updates())
    }
}

/// One network is narrow enough to run as a single kernel, and one is not.
const HIDDEN: [usize; 2] = [16, 130];

#[test]
fn a_replayed_step_learns_as_an_eager_one_does() -> Outcome {
    let stream = stream();
    for hidden in HIDDEN {
        let [mut eager, mut replayed] =
            [1, 1].map(|seed| Classifier::new(&stream, hidden, seed).unwrap());
        let graph = Graph::capture(&device(), |stream| replayed.step(stream))?;
        let mut losses = Vec::new();
        for _ in 0..8 {
            eager.step(&stream)?;
            graph.launch(&stream)?;
            losses.extend(replayed.loss.to_vec(&stream)?);
        }
        let [found, expected] = [&replayed, &eager].map(|run| read_params(&stream, &run.mlp));
        assert_same_bits("the parameters", &found, &expected);
        assert!(losses[7] < losses[0] / 2.0, "{losses:?}");
    }
    Ok(())
}

#[test]
fn a_regression_and_a_click_model_each_train_in_one_graph() -> Outcome {
    let stream = stream();
    let x = random::<f16>(&stream, 30, &mut Values::new(0));
    let targets = Buffer::from_slice(&stream, &[0.0_f32, 1.0, 1.0, 0.0, 1.0, 0.0])?;
    for criterion in [
        PointwiseLoss::mean_squared_error(),
        PointwiseLoss::huber(0.5),
        PointwiseLoss::binary_cross_entropy_with_logits(),
    ] {
        let network = Network::new(&[5, 16, 1], DType::F16)?.last_activation(Activation::None);
        let mut mlp = Mlp::<f16>::new(&stream, network, 6, 1)?;
        let mut optimizer = Optimizer::builder(&stream)
            .group("all", Adam::new(0.05), mlp.params())
            .loss_scale(LossScale::dynamic().initial(256.0).growth_interval(8))
            .build()?;
        let mut dy = Buffer::<f16>::zeroed(&stream, 6)?;
        let mut loss = Buffer::<f32>::zeroed(&stream, 1)?;
        let mut scratch = Buffer::zeroed(&stream, criterion.scratch_bytes(6)?)?;
        let graph = Graph::capture(&device(), |stream| {
            let y = mlp.forward(stream, &x)?;
            let tensors = PointwiseLossTensors::new(y, &targets, &mut loss, &mut scratch);
            criterion.run(stream, tensors.grad(&mut dy).loss_scale(optimizer.loss_scale()))?;
            mlp.backward(stream, &x, &dy)?;
            optimizer.step(stream, mlp.updates())
        })?;
        let mut losses = Vec::new();
        for _ in 0..50 {
            graph.launch(&stream)?;
            losses.extend(loss.to_vec(&stream)?);
        }
        assert!(losses[49] < losses[0] / 4.0, "{criterion:?}: {losses:?}");
    }
    Ok(())
}

#[test]
fn a_step_allocates_nothing() -> Outcome {
    let stream = Stream::new(&private_device())?;
    for hidden in HIDDEN {
        let mut run = Classifier::new(&stream, hidden, 1)?;
        let graph = Graph::capture(stream.device(), |stream| run.step(stream))?;
        let bytes = stream.device().allocated_bytes();
        run.step(&stream)?;
        // The emulator allocates for each launch, replayed or not.
        let of_replay = host_allocations(|| graph.launch(&stream).unwrap());
        let of_step = host_allocations(|| run.step(&stream).unwrap());
        assert_eq!((of_step.count, stream.device().allocated_bytes()), (of_replay.count, bytes));
    }
    Ok(())
}

#[test]
fn a_graph_keeps_the_objects_memory_alive() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let (mut mlp, mut values) = (small::<f32>(&stream, &[3, 4, 2], 1), Values::new(0));
    let [x, dy, mut dx, mut expected] =
        [6, 4, 6, 6].map(|len| random::<f32>(&stream, len, &mut values));
    let mut passes = |stream: &Stream, dx: &mut Buffer<f32>| {
        mlp.forward(stream, &x)?;
        mlp.backward_with_input_grad(stream, &x, &dy, dx)
    };
    passes(&stream, &mut expected)?;
    let graph = Graph::capture(stream.device(), |stream| passes(stream, &mut dx))?;
    let bytes = stream.device().allocated_bytes();
    drop(mlp);
    assert_eq!(stream.device().allocated_bytes(), bytes);
    graph.launch(&stream)?;
    assert_eq!(dx.to_vec(&stream)?, expected.to_vec(&stream)?);
    Ok(())
}

#[test]
fn a_bad_label_skips_the_step() -> Outcome {
    let stream = stream();
    for hidden in HIDDEN {
        let mut run = Classifier::new(&stream, hidden, 1)?;
        let before = read_params(&stream, &run.mlp);
        run.labels.copy_from(&stream, &[0, 1, 3, 2, 1, 0])?;
        run.step(&stream)?;
        assert!(run.optimizer.wait_report(&stream)?.skipped);
        assert_same_bits("the parameters", &read_params(&stream, &run.mlp), &before);

        // The NaNs that it left in the object's memory do not reach the next step.
        run.labels.copy_from(&stream, &[0; 6])?;
        run.step(&stream)?;
        assert!(!run.optimizer.wait_report(&stream)?.skipped);
    }
    Ok(())
}

#[test]
fn a_graph_resumes_from_files_bit_for_bit() -> Outcome {
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    let [model, optimizer] = ["model", "optimizer"].map(|name| folder.path().join(name));
    let [mut first, mut resumed] = [1, 2].map(|seed| Classifier::new(&stream, 16, seed).unwrap());
    let graph = Graph::capture(&device(), |stream| resumed.step(stream))?;
    (0..3).try_for_each(|_| first.step(&stream))?;
    first.mlp.save(&stream, &model)?;
    first.optimizer.save(&stream, &optimizer)?;
    resumed.mlp.load(&stream, &model)?;
    resumed.optimizer.load(&stream, &optimizer)?;

    (0..3).try_for_each(|_| first.step(&stream).and(graph.launch(&stream)))?;
    let [found, expected] = [&resumed, &first].map(|run| read_params(&stream, &run.mlp));
    assert_same_bits("the parameters", &found, &expected);
    Ok(())
}

#[test]
fn every_list_has_the_same_order() -> Outcome {
    let stream = stream();
    let mut mlp = small::<f32>(&stream, &[2, 2, 2], 1);
    let mut sgd = Optimizer::builder(&stream).group("all", Sgd::new(1.0), mlp.params()).build()?;
    let mut plan = Plan::new(&stream, mlp.grads().map(|grad| grad.len()))?;
    ops::zero(&stream, &mut plan, mlp.params_mut())?;
    for (mut grad, value) in mlp.grads_mut().zip([1.0, 2.0, 3.0, 4.0]) {
        grad.copy_from(&stream, &vec![value; grad.len()])?;
    }
    sgd.step(&stream, mlp.updates())?;
    for (name, value) in [("0.weight", 1.0), ("2.weight", 2.0), ("0.bias", 3.0), ("2.bias", 4.0)] {
        let found = [mlp.param(name)?, mlp.grad(name)?].map(|view| read(&stream, [view])[1]);
        assert_eq!(found, [-value, value], "{name}");
    }
    Ok(())
}
