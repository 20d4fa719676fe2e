//! A run on `bf16` parameters in any format.

use std::ops::Range;
use std::path::Path;

use fusedstep::StateFormat::{self, Bf16Moments, EightBit, Full, Remainder};
use fusedstep::{Adam, Algorithm, DType, Error, Lion, LossScale, Sgd, State, Stream, WeightDecay};

use crate::support::*;

pub const COMPACT: [StateFormat; 3] = [Remainder, Bf16Moments, EightBit];
pub const LOSSY: [StateFormat; 2] = [Bf16Moments, EightBit];
pub const FORMATS: [StateFormat; 4] = [Full, Remainder, Bf16Moments, EightBit];

/// They end inside a pack, a block, a warp's share, a span and a chunk, and at the end of a span.
pub const LENGTHS: [usize; 7] = [1, 0, 31, 40, 257, 2048, 8192 + 69];

pub fn adam() -> Adam {
    Adam::adamw(0.01).betas((0.8, 0.9))
}

pub fn sgd() -> Sgd {
    Sgd::new(0.5).momentum(0.9).weight_decay(WeightDecay::L2(0.01))
}

pub fn lion() -> Lion {
    Lion::new(0.01).weight_decay(WeightDecay::Decoupled(0.1))
}

pub struct Run<A: Algorithm> {
    pub stream: Stream,
    pub model: Model<A>,
    /// The gradients'.
    pub placement: Placement,
}

/// Every parameter's master weights, or one of its moments, end to end.
#[derive(Debug, PartialEq)]
pub struct Decoded {
    pub master: Vec<f64>,
    pub moments: Vec<Vec<f64>>,
}

impl<A: Algorithm> Run<A> {
    /// On [`LENGTHS`], with clipping and a scale that moves.
    pub fn new(settings: A, format: StateFormat) -> Self {
        Self::placed(settings, format, 0, DType::Bf16.into())
    }

    pub fn placed(settings: A, format: StateFormat, offset: usize, grads: Placement) -> Self {
        let (stream, mut values) = (stream(), Values::new(0));
        let at = Placement { dtype: DType::Bf16, offset };
        let params = LENGTHS.map(|len| values.tensor(&stream, at, len));
        let model = Model::new(&stream, &[settings], params.into(), |builder| {
            let scale = LossScale::dynamic().initial(64.0).growth_interval(3);
            builder.state_format(format).loss_scale(scale).clip_global_norm(20.0)
        });
        Self { stream, model, placement: grads }
    }

    /// Parameters that are all 1, with no scaling or clipping.
    pub fn ones(settings: A, format: StateFormat, seed: u64, lengths: &[usize]) -> Self {
        let stream = stream();
        let params = lengths.iter().map(|&len| Guarded::new(&stream, DType::Bf16, &vec![1.0; len]));
        let model = Model::new(&stream, &[settings], params.collect(), |builder| {
            builder.state_format(format).rounding_seed(seed)
        });
        Self { stream, model, placement: DType::F32.into() }
    }

    /// Small whole numbers, which every type holds and whose squares sum exactly in any order.
    /// Step 2 overflows, and step 3 lacks the gradient of parameter 4.
    pub fn grads(&self, step: usize) -> Vec<Option<Guarded>> {
        let mut values = Values::new(step as u64 + 1);
        let grad = |(index, param): (usize, &Guarded)| {
            let mut grad: Vec<_> =
                values.signed(param.len()).iter().map(|x| (x * 32.0).round()).collect();
            if (step, index) == (2, 2) {
                grad[30] = f64::INFINITY;
            }
            ((step, index) != (3, 4)).then(|| Guarded::new(&self.stream, self.placement, &grad))
        };
        self.model.params.iter().enumerate().map(grad).collect()
    }

    pub fn train(&mut self, steps: Range<usize>) {
        for step in steps {
            let grads = self.grads(step);
            self.model.step(&self.stream, &grads).unwrap();
        }
    }

    /// Steps the only parameter.
    pub fn step_on(&mut self, grad: &[f64]) {
        let grads = [Some(Guarded::new(&self.stream, self.placement, grad))];
        self.model.step(&self.stream, &grads).unwrap();
    }

    pub fn decoded(&self) -> Decoded {
        let Self { stream, model: Model { params, optimizer }, .. } = self;
        let names = || (0..params.len()).map(|index| format!("p{index}"));
        let widen = |all: Vec<Vec<f32>>| all.concat().into_iter().map(f64::from).collect();
        let moment = |state| match names()
            .map(|name| optimizer.read_state(stream, &name, state))
            .collect()
        {
            Err(Error::NoSuchState { .. }) => None,
            all => Some(widen(all.unwrap())),
        };
        let masters =
            names().zip(params).map(|(name, param)| optimizer.read_master(stream, &name, param));
        let states =
            [State::FirstMoment, State::Momentum, State::SecondMoment, State::MaxSecondMoment];
        Decoded {
            master: widen(masters.map(Result::unwrap).collect()),
            moments: states.into_iter().filter_map(moment).collect(),
        }
    }

    pub fn save(&mut self) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        self.model.optimizer.save(&self.stream, file.path()).unwrap();
        std::fs::read(file.path()).unwrap()
    }

    /// Copies `other`'s parameters, and has `load` read its checkpoint.
    pub fn resume(&mut self, other: &mut Self, load: fn(&mut Self, &Path) -> Outcome) -> Outcome {
        for (ours, theirs) in self.model.params.iter_mut().zip(&other.model.params) {
            ours.write(&self.stream, &theirs.read(&other.stream));
        }
        crate::checkpoint::file::on_disk(&other.save(), |path| load(self, path))
    }

    pub fn load(&mut self, path: &Path) -> Outcome {
        self.model.optimizer.load(&self.stream, path)
    }

    pub fn convert(&mut self, path: &Path) -> Outcome {
        self.model.optimizer.load_converting(&self.stream, path, &mut self.model.params)
    }

    #[track_caller]
    pub fn assert_same(&mut self, twin: &mut Self) {
        let [ours, theirs] = [&self, &twin].map(|run| run.model.values(&run.stream));
        assert_same_bits("the parameters", &ours, &theirs);
        assert!(self.save() == twin.save(), "the checkpoints differ");
    }
}

impl Decoded {
    /// Checks that these are `exact` as `format` stores them: within `places` of a last place.
    #[track_caller]
    pub fn assert_rounded_from(&self, exact: &Self, format: StateFormat, places: f64) {
        let check = |what: &str, found: &[f64], exact: &[f64], last_place: f64, floor: f64| {
            assert_eq!(found.len(), exact.len());
            let floor = floor * exact.iter().fold(0.0, |largest, x| x.abs().max(largest));
            for (index, (found, exact)) in found.iter().zip(exact).enumerate() {
                let allowed = places * last_place * exact.abs() + floor;
                assert!(
                    (found - exact).abs() <= allowed,
                    "{format:?}: {what} {index} is {found}, not {exact}"
                );
            }
        };
        let (weight, moment, floors) = match format {
            Bf16Moments => (0.0, 2_f64.powi(-7), [0.0; 3]),
            EightBit => (2_f64.powi(-15), 0.125, [-17, -31, 0].map(|power| 2_f64.powi(power))),
            _ => (0.0, 0.0, [0.0; 3]),
        };
        check("weight", &self.master, &exact.master, weight, 0.0);
        assert_eq!(self.moments.len(), exact.moments.len());
        for ((found, exact), floor) in self.moments.iter().zip(&exact.moments).zip(floors) {
            check("moment", found, exact, moment, floor);
        }
    }
}
