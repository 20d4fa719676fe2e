//! The UCI handwritten digits. `data/README.md` has their credit, licence and split.

use anyhow::{Context, Result};
use fusedstep::f16;

pub const PIXELS: usize = 64;
pub const CLASSES: usize = 10;

#[derive(Clone, Copy)]
pub struct Digit {
    /// Each pixel's darkness, from 0 to 1.
    pub pixels: [f16; PIXELS],
    pub label: u8,
}

/// The images to train on, and every fifth of each digit to hold out.
pub fn load() -> Result<(Vec<Digit>, Vec<Digit>)> {
    let digits = include_str!("data/digits.csv").lines().map(parse).collect::<Result<Vec<_>>>()?;
    let mut seen = [0; CLASSES];
    Ok(digits.into_iter().partition(|digit| {
        let count = &mut seen[usize::from(digit.label)];
        *count += 1;
        *count % 5 != 0
    }))
}

fn parse(line: &str) -> Result<Digit> {
    let numbers = line.split(',').map(str::parse).collect::<Result<Vec<u8>, _>>()?;
    let (&label, inks) = numbers.split_last().context("a line of digits.csv is empty")?;
    let pixels = <[u8; PIXELS]>::try_from(inks)?.map(|ink| f16::from_f32(f32::from(ink) / 16.0));
    Ok(Digit { pixels, label })
}
