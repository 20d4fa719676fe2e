//! Weight norm: the peers' shapes, a sweep for slow sizes, and a model of many small layers.

use anyhow::Result;
use fusedstep::weight_norm::{Axis, Backward, Forward, Layer, WeightNorm};
use fusedstep::{Buffer, Float, TensorMut, View, f16};

use crate::timer::{Case, Timer};

const SHAPES: [(&[usize], usize); 7] = [
    (&[8192, 8192], 0),
    (&[8192, 8192], 1),
    (&[1024, 1024, 11], 0),
    (&[512, 512, 3, 3], 0),
    (&[1 << 20, 64], 0),
    (&[16, 1 << 22], 0),
    (&[1024, 64, 128], 2),
];

/// The elements in each layer of the sweep: in half precision, still over twice the L2 cache.
const SWEEP_LEN: usize = 1 << 26;

pub fn shapes(timer: &mut Timer<'_>) -> Result<()> {
    shapes_of::<f32>(timer)?;
    shapes_of::<f16>(timer)
}

pub fn sweep(timer: &mut Timer<'_>) -> Result<()> {
    sweep_of::<f32>(timer)?;
    sweep_of::<f16>(timer)
}

/// The work's name as `peers.py` writes it.
fn name<T: Float>(shape: &[usize], axis: usize) -> String {
    let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
    format!("({}) dim {axis} float{}", sizes.join(", "), 8 * size_of::<T>())
}

fn shapes_of<T: Float>(timer: &mut Timer<'_>) -> Result<()> {
    let mut memory = Memory::<T>::new(timer)?;
    for (shape, axis) in SHAPES {
        let layer = Layer::new(shape, Axis::Keep(axis), T::DTYPE)?;
        memory.measure(
            timer,
            &name::<T>(shape, axis),
            "weight-norm",
            &[layer],
            Counted::Weights,
        )?;
    }
    // Convolutions like a vocoder's: 4 widths × 3 kernel sizes × 8.
    let shapes = [256, 128, 64, 32]
        .into_iter()
        .flat_map(|width| [3, 7, 11].map(|taps| [[width, width, taps]; 8]))
        .flatten();
    let layers = shapes
        .map(|shape| Layer::new(&shape, Axis::Keep(0), T::DTYPE))
        .collect::<Result<Vec<_>, _>>()?;
    let work = format!("{} convolutions float{}", layers.len(), 8 * size_of::<T>());
    memory.measure(timer, &work, "weight-norm-model", &layers, Counted::Weights)
}

fn sweep_of<T: Float>(timer: &mut Timer<'_>) -> Result<()> {
    let mut memory = Memory::<T>::new(timer)?;
    // Every power of two, and the odd size above it, which is ragged and just over a boundary.
    let mut sizes: Vec<usize> = (0..=22).flat_map(|power| [1 << power, (1 << power) + 1]).collect();
    sizes.retain(|&size| size <= 1 << 22);
    sizes.dedup();
    for axis in [0, 1] {
        for &size in &sizes {
            let shape = [SWEEP_LEN / size, size];
            let layer = Layer::new(&shape, Axis::Keep(axis), T::DTYPE)?;
            memory.measure(
                timer,
                &name::<T>(&shape, axis),
                "weight-norm-sweep",
                &[layer],
                Counted::Everything,
            )?;
        }
    }
    Ok(())
}

/// Which tensors' bytes count towards the bandwidth.
#[derive(Clone, Copy, PartialEq)]
enum Counted {
    /// Only the full-sized tensors, as for the peers.
    Weights,
    /// The gains and norms too.
    Everything,
}

/// Buffers for the largest layer. Each measurement uses the start of them.
struct Memory<T: Float>([Buffer<T>; 5]);

impl<T: Float> Memory<T> {
    fn new(timer: &Timer<'_>) -> Result<Self> {
        let buffers = timer.pool.tensors(timer.stream, &[SWEEP_LEN; 5])?;
        Ok(Self(buffers.try_into().expect("five lengths give five buffers")))
    }

    fn measure(
        &mut self,
        timer: &mut Timer<'_>,
        work: &str,
        op: &str,
        layers: &[Layer],
        counted: Counted,
    ) -> Result<()> {
        if !timer.wants(work) {
            return Ok(());
        }
        let add = |builder: fusedstep::weight_norm::WeightNormBuilder<'_>| {
            layers
                .iter()
                .enumerate()
                .fold(builder, |builder, (index, &layer)| builder.layer(index.to_string(), layer))
                .build()
        };
        let mut norm = add(WeightNorm::builder(timer.stream))?;
        let (elements, slices) =
            (|| layers.iter().map(Layer::elements), || layers.iter().map(Layer::slices));
        let [v, dw, g, out, dg] = &mut self.0;
        let inputs: Vec<((View<'_, T>, _), _)> = (v
            .view()
            .split(elements())?
            .into_iter()
            .zip(dw.view().split(elements())?)
            .zip(g.view().split(slices())?))
        .collect();
        let mut outs: Vec<_> =
            out.view_mut().split(elements())?.into_iter().map(TensorMut::from).collect();
        let mut dgs: Vec<_> =
            dg.view_mut().split(slices())?.into_iter().map(TensorMut::from).collect();

        let counted_slices = if counted == Counted::Everything { slices().sum() } else { 0 };
        let bytes = |tensors: usize| {
            tensors * size_of::<T>() * elements().sum::<usize>()
                + ((tensors - 1) * size_of::<T>() + 4) * counted_slices
        };
        let unroll = if counted == Counted::Everything { 1 } else { 10 };
        timer.measure(
            Case { work, op: &format!("{op}-forward"), bytes: bytes(2), unroll },
            |stream| {
                let layers = inputs.iter().zip(&mut outs);
                norm.forward(
                    stream,
                    layers.map(|(&((v, _), g), w)| Forward {
                        v: v.into(),
                        g: g.into(),
                        w: w.view_mut(),
                    }),
                )
            },
        )?;
        timer.measure(
            Case { work, op: &format!("{op}-backward"), bytes: bytes(3), unroll },
            |stream| {
                let layers = inputs.iter().zip(outs.iter_mut().zip(&mut dgs)).map(
                    |(&((v, dw), g), (dv, dg))| Backward {
                        dw: dw.into(),
                        v: v.into(),
                        g: g.into(),
                        dv: dv.view_mut(),
                        dg: dg.view_mut(),
                    },
                );
                norm.backward(stream, layers)
            },
        )
    }
}
