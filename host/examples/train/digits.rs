//! The UCI handwritten digits. `data/README.md` has their credit and licence.

use anyhow::{Context, Result};

pub const PIXELS: usize = 64;
pub const CLASSES: usize = 10;

pub struct Digit {
    /// From 0 to 1.
    pub pixels: Vec<f32>,
    pub label: usize,
}

/// The digits to train on, and the last fifth to hold out.
pub fn load() -> Result<(Vec<Digit>, Vec<Digit>)> {
    let lines = include_str!("data/digits.csv").lines();
    let mut training = lines.map(parse).collect::<Result<Vec<_>>>()?;
    let held_out = training.split_off(training.len() * 4 / 5);
    Ok((training, held_out))
}

fn parse(line: &str) -> Result<Digit> {
    let numbers = line.split(',').map(str::parse).collect::<Result<Vec<u8>, _>>()?;
    let (&label, pixels) = numbers.split_last().context("a line of digits.csv is empty")?;
    let pixels = pixels.iter().map(|&ink| f32::from(ink) / 16.0).collect();
    Ok(Digit { pixels, label: label.into() })
}
