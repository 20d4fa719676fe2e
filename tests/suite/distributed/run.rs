//! A run that any number of ranks can make, or one optimizer that is given their average.
//!
//! Gradients are multiples of a quarter, so that their averages and the sum of their squares are
//! exact in any order. Every way of dividing the work must then give the same bits.

use std::ops::Range;
use std::path::Path;
use std::{fs, thread};

use fusedstep::distributed::{Communicator, InProcess};
use fusedstep::{Algorithm, DType, GroupSettings, LossScale, OptimizerBuilder, Stream};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    DataParallel,
    Sharded,
}

pub const MODES: [Mode; 2] = [Mode::DataParallel, Mode::Sharded];

impl Mode {
    pub fn apply<A: GroupSettings>(
        self,
        builder: OptimizerBuilder<'_, A>,
        ranks: impl Communicator,
    ) -> OptimizerBuilder<'_, A> {
        match self {
            Self::DataParallel => builder.data_parallel(ranks),
            Self::Sharded => builder.sharded(ranks),
        }
    }
}

/// What `work` returns on each of `size` ranks.
pub fn on_ranks<T: Send>(size: usize, work: impl Fn(InProcess) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |ranks| scope.spawn(|| work(ranks));
        let threads: Vec<_> = InProcess::group(size).into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Of four ranks, the third gets none of these.
pub const SHAPES: [(DType, usize); 6] = [
    (DType::F16, 1025),
    (DType::F32, 0),
    (DType::Bf16, 8195),
    (DType::F32, 7),
    (DType::Bf16, 2500),
    (DType::F32, 0),
];

/// One of `size` ranks' unscaled gradient for a parameter.
///
/// In step 1 the last rank overflows. In step 2 only rank 0 has gradients for parameters 3 and 5.
/// In step 3 no rank has them for 0 and 5.
fn gradient(
    step: usize,
    (rank, size): (usize, usize),
    param: usize,
    len: usize,
) -> Option<Vec<f64>> {
    if matches!((step, rank, param), (2, 1.., 3 | 5) | (3, _, 0 | 5)) {
        return None;
    }
    let mut values = Values::new((step * 1000 + rank * 100 + param) as u64).signed(len);
    values.iter_mut().for_each(|value| *value = (*value * 4.0).round() / 4.0 + 0.0);
    if (step, rank, param) == (1, size - 1, 0) {
        values[1000] = f64::INFINITY;
    }
    Some(values)
}

pub struct Run<A: Algorithm> {
    pub stream: Stream,
    pub model: Model<A>,
}

/// All that can be seen of a run.
#[derive(PartialEq)]
pub struct Summary {
    pub report: String,
    pub step_counts: Vec<u64>,
    pub values: Vec<u64>,
}

impl<A: Subject> Run<A> {
    /// With two groups, a loss scale that moves, and a limit that every step is clipped to.
    pub fn new(options: impl Options<A>) -> Self {
        Self::with(A::typical(), &SHAPES, options)
    }

    pub fn with(settings: A, shapes: &[(DType, usize)], options: impl Options<A>) -> Self {
        let (stream, mut values) = (stream(), Values::new(0));
        let params =
            shapes.iter().map(|&(dtype, len)| values.tensor(&stream, dtype, len)).collect();
        let model = Model::new(&stream, &[settings, settings.at_lr(0.03)], params, |builder| {
            let scale = LossScale::dynamic().initial(64.0).growth_interval(2);
            options(builder.loss_scale(scale).clip_global_norm(2.0))
        });
        Self { stream, model }
    }

    /// Steps on the average gradient of `ranks`, of `size` in all. Its type differs by rank.
    pub fn train(&mut self, steps: Range<usize>, ranks: Range<usize>, size: usize) {
        for step in steps {
            let grads = self.grads(step, ranks.clone(), size);
            self.model.step(&self.stream, &grads).unwrap();
        }
    }

    pub fn train_as(&mut self, steps: Range<usize>, ranks: &impl Communicator) {
        self.train(steps, ranks.rank()..ranks.rank() + 1, ranks.size());
    }

    pub fn grads(&self, step: usize, ranks: Range<usize>, size: usize) -> Vec<Option<Guarded>> {
        let scale = self.model.optimizer.loss_scale().to_vec(&self.stream).unwrap()[0];
        let weight = f64::from(scale) / ranks.len() as f64;
        let dtype = [DType::F32, DType::F16, DType::Bf16][ranks.start % 3];
        let average = |(index, param): (usize, &Guarded)| {
            let each =
                ranks.clone().filter_map(|rank| gradient(step, (rank, size), index, param.len()));
            let sum = each.reduce(|a, b| a.iter().zip(b).map(|(a, b)| a + b).collect())?;
            let values: Vec<_> = sum.iter().map(|sum| sum * weight).collect();
            Some(Guarded::new(&self.stream, Placement { dtype, offset: ranks.start }, &values))
        };
        self.model.params.iter().enumerate().map(average).collect()
    }

    pub fn summary(&mut self) -> Summary {
        Summary {
            report: format!("{:?}", self.model.report(&self.stream)),
            step_counts: self.model.optimizer.step_counts(&self.stream).unwrap(),
            values: self.model.values(&self.stream).into_iter().map(f64::to_bits).collect(),
        }
    }

    /// The checkpoint's bytes, if this rank wrote it.
    pub fn save(&mut self) -> Option<Vec<u8>> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("saved");
        self.model.optimizer.save(&self.stream, &path).unwrap();
        fs::read(path).ok()
    }

    pub fn params(&self) -> Vec<Vec<f64>> {
        self.model.params.iter().map(|param| param.read(&self.stream)).collect()
    }

    pub fn restore_params(&mut self, params: &[Vec<f64>]) {
        for (param, values) in self.model.params.iter_mut().zip(params) {
            param.write(&self.stream, values);
        }
    }

    pub fn resume(&mut self, params: &[Vec<f64>], path: &Path) {
        self.restore_params(params);
        self.model.optimizer.load(&self.stream, path).unwrap();
    }

    /// Checks each rank's summary and checkpoint against this run's.
    #[track_caller]
    pub fn assert_matched_by(&mut self, ranks: Vec<(Summary, Option<Vec<u8>>)>) {
        let (expected, file) = (self.summary(), self.save());
        for (rank, (found, saved)) in ranks.into_iter().enumerate() {
            assert_eq!(
                (&found.report, &found.step_counts),
                (&expected.report, &expected.step_counts)
            );
            assert!(found == expected, "the parameters of rank {rank}");
            assert!(saved.as_ref() == file.as_ref().filter(|_| rank == 0), "rank {rank}'s file");
        }
    }
}
