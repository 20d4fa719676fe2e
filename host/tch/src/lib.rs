//! [fusedstep]'s optimizers for [tch], with loss scaling, clipping and checkpoints.
//!
//! An [`Optimizer`] updates a `VarStore`'s variables where they are, on libtorch's stream, in a few
//! launches however many there are. Variables on the CPU run on fusedstep's emulator, for tests.
//!
//! ```
//! use fusedstep_tch::{Adam, LossScale, Optimizer};
//! use tch::nn::{self, Module};
//! use tch::{Device, Kind, Tensor};
//!
//! let vars = nn::VarStore::new(Device::Cpu);
//! let model = nn::linear(vars.root(), 4, 2, Default::default());
//! let mut optimizer = Optimizer::builder(&vars)
//!     .group("matrices", Adam::adamw(3e-4), |var| var.tensor.dim() > 1)
//!     .group("others", Adam::new(3e-4), |_| true)
//!     .build_with(|options| options.loss_scale(LossScale::dynamic()).clip_global_norm(1.0))?;
//!
//! let input = Tensor::ones([3, 4], (Kind::Float, vars.device()));
//! let loss = tch::autocast(true, || model.forward(&input).square().mean(Kind::Float));
//! optimizer.backward_step(&loss)?;
//! assert_eq!(optimizer.wait_report()?.step, 1);
//! # Ok::<(), fusedstep_tch::Error>(())
//! ```

mod bridge;
mod builder;
mod error;
mod optimizer;
mod store;

pub use bridge::open_device;
pub use builder::OptimizerBuilder;
pub use error::{Error, Result};
pub use fusedstep;
#[doc(no_inline)]
pub use fusedstep::{
    Adagrad, Adam, AdjustLr, Algorithm, AnyAlgorithm, GradNorms, GroupSettings, Lamb, Lion,
    LoadOptions, LoadReport, LossScale, MatrixLayout, Muon, NewtonSchulz, NovoGrad, Report, Sgd,
    StateFormat, WeightDecay, schedule,
};
pub use optimizer::Optimizer;
pub use store::Variable;
