//! An algorithm of the kind that works on whole matrices fits beside the others: its settings are
//! not `Copy`, it requires shapes, and it has launches and scratch of its own.

use fusedstep_kernels::abi::{Flag, NormJob, PrepareArgs, Scalar, UpdateArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::NormKind;
use fusedstep_kernels::rules::sgd::{SgdSettings, SgdStep};
use fusedstep_kernels::rules::{Group, Prepare};
use serde::{Deserialize, Serialize};

use super::passes::Passes;
use super::*;
use crate::memory::Array;
use crate::plan::Launcher;
use crate::{Buffer, Device, Error, Optimizer, Result, Stream, TensorRef, Update};

/// Gradient descent on matrices, at the sum of some rates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OnMatrices {
    rates: Vec<f64>,
}

/// Writes each gradient's norm to its scratch, and then updates.
struct MeasureAndUpdate(Array<f32>);

impl Definition for OnMatrices {
    type Rule = SgdStep;
    const FACTS: Facts = Facts::new("OnMatrices");
    const PREPARE: &'static Kernel<PrepareArgs<SgdStep>> = &list::sgd::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<SgdStep>>> {
        for member in members.params {
            let sizes = member.shape.sizes().filter(|sizes| sizes.len() == 2);
            let sizes =
                sizes.ok_or_else(|| Error::external(format!("`{}` is no matrix", member.name)))?;
            assert_eq!(sizes[0] * sizes[1], member.len);
        }
        Ok(Box::new(MeasureAndUpdate(Array::zeroed(stream, "norms", members.tensors)?)))
    }

    fn to_group(&self) -> Result<Group<SgdSettings>> {
        Sgd::new(self.learning_rate()).to_group()
    }

    fn learning_rate(&self) -> f64 {
        self.rates.iter().sum()
    }

    fn with_lr(self, lr: f64) -> Self {
        Self { rates: vec![lr] }
    }
}

impl Passes<SgdStep> for MeasureAndUpdate {
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<SgdStep>) -> Result<()> {
        let per_tensor = Some(self.0.ptr(launcher.stream));
        let job = NormJob { per_tensor, ..launcher.norm_job(NormKind::L2) };
        // SAFETY: the caller's conditions, and the scratch has room for each tensor's norm.
        unsafe {
            launcher.norm_partials(columns::GRAD, Scalar::Host(1.0), Flag::default(), false)?;
            launcher.combine(job, None, 1, Flag::default())?;
            launcher.over_chunks(&list::sgd::update, update)
        }
    }
}

#[test]
fn an_algorithm_on_matrices_runs_beside_another() -> Result<()> {
    let stream = Stream::new(&Device::emulator())?;
    let [mut matrix, mut vector, grad] =
        [(); 3].map(|()| Buffer::from_slice(&stream, &[1.0_f32; 6]).unwrap());
    let settings = OnMatrices { rates: vec![0.25, 0.5] };
    let build = |shape: &[usize]| {
        Optimizer::<AnyAlgorithm>::builder(&stream)
            .group("vectors", Lion::new(0.5).into(), [("b", &vector)])
            .group(
                "matrices",
                settings.clone().into(),
                [("w", TensorRef::from(&matrix).with_shape(shape))],
            )
            .build()
    };
    assert_eq!(build(&[6]).unwrap_err().to_string(), "`w` is no matrix");

    let mut optimizer = build(&[2, 3])?;
    optimizer.step(&stream, [Update::new(&mut vector, &grad), Update::new(&mut matrix, &grad)])?;
    assert_eq!([vector.to_vec(&stream)?, matrix.to_vec(&stream)?], [[0.5; 6], [0.25; 6]]);
    assert_eq!(optimizer.settings("matrices")?.get(), Some(settings));
    Ok(())
}

#[test]
fn every_state_of_every_rule_has_a_public_name() {
    fn names<A: Definition>() -> Vec<State> {
        A::Rule::STATES.iter().map(|&spec| State::of(spec)).collect()
    }
    use State::*;
    assert_eq!(names::<Adam>(), [FirstMoment, SecondMoment, MaxSecondMoment]);
    assert_eq!(names::<Lamb>(), [FirstMoment, SecondMoment]);
    assert_eq!(names::<NovoGrad>(), [FirstMoment, RunningNorm]);
    assert_eq!(
        [names::<Sgd>(), names::<Adagrad>(), names::<Lion>()],
        [[Momentum], [SumOfSquares], [FirstMoment]]
    );
}
