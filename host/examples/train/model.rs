//! A half-precision MLP, its loss and its optimizer, all on the device.

use std::path::Path;

use fusedstep::mlp::{Activation, Mlp, Network};
use fusedstep::ops::{CrossEntropy, CrossEntropyTensors};
use fusedstep::{Adam, Buffer, DType, LoadOptions, LossScale, Optimizer, Result, Stream, f16};

use crate::digits::{CLASSES, Digit, PIXELS};

pub const BATCH: usize = 128;
const HIDDEN: usize = 128;

/// The files of a checkpoint.
pub const FILES: [&str; 2] = ["model.safetensors", "optimizer.safetensors"];

pub struct Model {
    mlp: Mlp<f16>,
    pub optimizer: Optimizer<Adam>,
    // A graph holds addresses, so every batch passes through the same buffers.
    pixels: Buffer<f16>,
    labels: Buffer<i32>,
    logits_grad: Buffer<f16>,
    row_losses: Buffer<f32>,
    pub loss: Buffer<f32>,
}

impl Model {
    pub fn new(stream: &Stream, seed: u64) -> Result<Self> {
        let network = Network::new(&[PIXELS, HIDDEN, HIDDEN, CLASSES], DType::F16)?;
        let mlp = Mlp::new(stream, network.last_activation(Activation::None), BATCH, seed)?;
        // The parameters are f16, so the optimizer keeps f32 master weights beside its moments.
        // Each step sets the learning rate.
        let optimizer = Optimizer::builder(stream)
            .group("decayed", Adam::adamw(0.0), mlp.weights())
            .group("not decayed", Adam::new(0.0), mlp.biases())
            // Too high on purpose: the first steps overflow and are skipped while the scale falls.
            .loss_scale(LossScale::dynamic().initial(4_194_304.0).growth_interval(100))
            .clip_global_norm(1.0)
            .build()?;
        Ok(Self {
            mlp,
            optimizer,
            pixels: Buffer::zeroed(stream, BATCH * PIXELS)?,
            labels: Buffer::zeroed(stream, BATCH)?,
            logits_grad: Buffer::zeroed(stream, BATCH * CLASSES)?,
            row_losses: Buffer::zeroed(stream, BATCH)?,
            loss: Buffer::zeroed(stream, 1)?,
        })
    }

    /// Queues a whole step on the batch that was [fed](Self::feed), without waiting or allocating.
    pub fn step(&mut self, stream: &Stream) -> Result<()> {
        let tensors = CrossEntropyTensors {
            logits: self.mlp.forward(stream, &self.pixels)?.into(),
            labels: self.labels.view(),
            row_losses: (&mut self.row_losses).into(),
            loss: (&mut self.loss).into(),
        };
        CrossEntropy::new(CLASSES)
            .grad(&mut self.logits_grad)
            .loss_scale(self.optimizer.loss_scale())
            .run(stream, tensors)?;
        self.mlp.backward(stream, &self.pixels, &self.logits_grad)?;
        self.optimizer.step(stream, self.mlp.updates())
    }

    /// Copies up to [`BATCH`] digits to the device.
    pub fn feed(&mut self, stream: &Stream, batch: &[Digit]) -> Result<()> {
        let pixels: Vec<_> = batch.iter().flat_map(|digit| digit.pixels).collect();
        let labels: Vec<_> = batch.iter().map(|digit| digit.label.into()).collect();
        self.pixels.view_mut().slice(..pixels.len())?.copy_from(stream, &pixels)?;
        self.labels.view_mut().slice(..labels.len())?.copy_from(stream, &labels)
    }

    /// The share of `digits` that it reads correctly.
    pub fn accuracy(&mut self, stream: &Stream, digits: &[Digit]) -> Result<f64> {
        let mut correct = 0;
        for batch in digits.chunks(BATCH) {
            self.feed(stream, batch)?;
            let pixels = self.pixels.view().slice(..batch.len() * PIXELS)?;
            let logits = self.mlp.forward(stream, pixels)?.to_vec(stream)?;
            for (logits, digit) in logits.chunks(CLASSES).zip(batch) {
                let label = usize::from(digit.label);
                let wins =
                    (0..CLASSES).all(|class| class == label || logits[class] < logits[label]);
                correct += usize::from(wins);
            }
        }
        Ok(correct as f64 / digits.len() as f64)
    }

    pub fn save(&mut self, stream: &Stream, folder: &Path) -> Result<()> {
        let [model, optimizer] = FILES.map(|name| folder.join(name));
        self.mlp.save(stream, model)?;
        self.optimizer.save(stream, optimizer)
    }

    pub fn load(&mut self, stream: &Stream, folder: &Path) -> Result<()> {
        let [model, optimizer] = FILES.map(|name| folder.join(name));
        self.mlp.load(stream, model)?;
        let options = LoadOptions::new().keep_settings();
        self.optimizer.load_with(stream, optimizer, self.mlp.params_mut(), options).map(drop)
    }
}
