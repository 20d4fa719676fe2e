//! A two-layer perceptron in half precision. It stands in for your framework's forward and backward
//! passes: its tensors live on the device, but it computes on the host.

use fusedstep::{Buffer, Result, Stream, f16};
use rand::{Rng, RngExt};

use crate::digits::{CLASSES, Digit, PIXELS};

const HIDDEN: usize = 64;

pub struct Parameter {
    pub value: Buffer<f16>,
    pub grad: Buffer<f16>,
}

impl Parameter {
    fn new(stream: &Stream, values: &[f32]) -> Result<Self> {
        let value = Buffer::from_slice(stream, &to_half(values))?;
        Ok(Self { value, grad: Buffer::zeroed(stream, values.len())? })
    }

    fn read(&self, stream: &Stream) -> Result<Vec<f32>> {
        Ok(self.value.to_vec(stream)?.into_iter().map(f32::from).collect())
    }
}

pub struct Layer {
    /// A row for each output.
    pub weight: Parameter,
    pub bias: Parameter,
}

impl Layer {
    fn new(stream: &Stream, inputs: usize, outputs: usize, rng: &mut impl Rng) -> Result<Self> {
        let bound = (6.0 / inputs as f32).sqrt();
        let weight: Vec<_> =
            (0..inputs * outputs).map(|_| rng.random_range(-bound..bound)).collect();
        Ok(Self {
            weight: Parameter::new(stream, &weight)?,
            bias: Parameter::new(stream, &vec![0.0; outputs])?,
        })
    }

    fn read(&self, stream: &Stream) -> Result<Linear> {
        Ok(Linear { weight: self.weight.read(stream)?, bias: self.bias.read(stream)? })
    }

    /// Rounding to `f16` is where a gradient overflows if the loss scale is too high.
    fn write_grads(&mut self, stream: &Stream, grads: &Linear) -> Result<()> {
        self.weight.grad.copy_from(stream, &to_half(&grads.weight))?;
        self.bias.grad.copy_from(stream, &to_half(&grads.bias))
    }
}

pub struct Model {
    pub hidden: Layer,
    pub output: Layer,
}

impl Model {
    pub fn new(stream: &Stream, rng: &mut impl Rng) -> Result<Self> {
        Ok(Self {
            hidden: Layer::new(stream, PIXELS, HIDDEN, rng)?,
            output: Layer::new(stream, HIDDEN, CLASSES, rng)?,
        })
    }

    /// Returns the mean cross-entropy, and sets every gradient to that of `scale` times it.
    pub fn backward(&mut self, stream: &Stream, batch: &[Digit], scale: f32) -> Result<f32> {
        let (hidden, output) = (self.hidden.read(stream)?, self.output.read(stream)?);
        let (mut hidden_grads, mut output_grads) = (hidden.zeroed(), output.zeroed());
        let (mut loss, share) = (0.0, 1.0 / batch.len() as f32);
        for Digit { pixels, label } in batch {
            let features = relu(hidden.forward(pixels));
            let mut errors = softmax(output.forward(&features));
            loss -= share * errors[*label].ln();
            errors[*label] -= 1.0;
            errors.iter_mut().for_each(|error| *error *= scale * share);

            let errors = output.backward(&features, &errors, &mut output_grads);
            let through_relu = |(error, &feature)| if feature > 0.0 { error } else { 0.0 };
            let errors: Vec<_> = errors.into_iter().zip(&features).map(through_relu).collect();
            hidden.backward(pixels, &errors, &mut hidden_grads);
        }
        self.hidden.write_grads(stream, &hidden_grads)?;
        self.output.write_grads(stream, &output_grads)?;
        Ok(loss)
    }

    /// The share of `digits` that it reads correctly.
    pub fn accuracy(&self, stream: &Stream, digits: &[Digit]) -> Result<f32> {
        let (hidden, output) = (self.hidden.read(stream)?, self.output.read(stream)?);
        let correct = digits.iter().filter(|digit| {
            let logits = output.forward(&relu(hidden.forward(&digit.pixels)));
            (0..CLASSES).all(|class| class == digit.label || logits[class] < logits[digit.label])
        });
        Ok(correct.count() as f32 / digits.len() as f32)
    }
}

/// A layer's values, or their gradients, on the host.
struct Linear {
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Linear {
    fn zeroed(&self) -> Self {
        Self { weight: vec![0.0; self.weight.len()], bias: vec![0.0; self.bias.len()] }
    }

    fn forward(&self, input: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
        self.weight.chunks(input.len()).zip(&self.bias).map(|(row, b)| dot(row) + b).collect()
    }

    /// Adds one example to `grads`, and returns the gradient of the input.
    fn backward(&self, input: &[f32], errors: &[f32], grads: &mut Self) -> Vec<f32> {
        let mut input_errors = vec![0.0; input.len()];
        for (row, error) in errors.iter().enumerate() {
            grads.bias[row] += error;
            for (column, x) in input.iter().enumerate() {
                let index = row * input.len() + column;
                grads.weight[index] += error * x;
                input_errors[column] += error * self.weight[index];
            }
        }
        input_errors
    }
}

fn relu(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|value| value.max(0.0)).collect()
}

fn softmax(logits: Vec<f32>) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    logits.into_iter().map(|logit| (logit - largest).exp() / sum).collect()
}

fn to_half(values: &[f32]) -> Vec<f16> {
    values.iter().copied().map(f16::from_f32).collect()
}
