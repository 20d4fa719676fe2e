//! Muon's whole step, on the hidden matrices of three models.

use anyhow::Result;
use fusedstep::{Buffer, Muon, Optimizer, TensorRef, Update};

use crate::data::Normal;
use crate::timer::{Case, Timer};

/// Each model's rows, columns and number of matrices.
const MODELS: [(&str, [[usize; 3]; 4]); 3] = [
    ("smollm2-135m", [[576, 576, 60], [192, 576, 60], [1536, 576, 60], [576, 1536, 30]]),
    ("gpt2", [[2304, 768, 12], [768, 768, 12], [3072, 768, 12], [768, 3072, 12]]),
    ("llama-1b", [[2048, 2048, 32], [512, 2048, 32], [8192, 2048, 32], [2048, 8192, 16]]),
];

pub fn run(timer: &mut Timer<'_>) -> Result<()> {
    let (stream, mut normal) = (timer.stream, Normal::new(timer.stream)?);
    for (work, matrices) in MODELS {
        let mut ops = vec![("muon", false), ("muon-portable", true)];
        ops.retain(|(op, _)| timer.wants(&format!("{op} {work}")));
        if ops.is_empty() {
            continue;
        }
        let shapes =
            matrices.iter().flat_map(|&[rows, columns, count]| vec![[rows, columns]; count]);
        let shapes: Vec<_> = shapes.collect();
        let mut draw = |deviation| -> Result<Vec<Buffer<f32>>> {
            shapes
                .iter()
                .map(|[rows, columns]| normal.tensor(stream, rows * columns, deviation))
                .collect()
        };
        let (mut params, grads) = (draw(0.02)?, draw(0.01)?);
        for (op, portable) in ops {
            let named = params.iter().zip(&shapes).enumerate().map(|(index, (param, shape))| {
                (index.to_string(), TensorRef::from(param).with_shape(shape))
            });
            let settings = Muon::new(1e-3).portable(portable);
            let mut optimizer = Optimizer::builder(stream).group("all", settings, named).build()?;
            let case = Case { work, op, bytes: 0, unroll: 1 };
            timer.measure_flops(case, shapes.iter().map(plain_flops).sum(), |stream| {
                let updates = params.iter_mut().zip(&grads).map(|(p, grad)| Update::new(p, grad));
                optimizer.step(stream, updates)
            })?;
        }
    }
    Ok(())
}

/// The operations of five rounds as PyTorch computes them. Ours are fewer.
fn plain_flops(&[rows, columns]: &[usize; 2]) -> usize {
    let order = rows.min(columns);
    5 * (4 * rows * columns * order + 2 * order.pow(3))
}
