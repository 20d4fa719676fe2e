//! [fusedstep]'s optimizers and [layers] for [candle](candle_core).
//!
//! An [`Optimizer`] updates candle's variables where they are, on candle's own stream, in a few
//! launches however many there are. Variables on the CPU run on fusedstep's emulator, for tests.
//!
//! It can stand in for any [`candle_nn::Optimizer`]:
//!
//! ```
//! use candle_core::{Device, Var};
//! use candle_nn::Optimizer as _;
//! use fusedstep_candle::{Optimizer, Sgd};
//!
//! let x = Var::new(&[1.0_f32, -2.0], &Device::Cpu)?;
//! let mut optimizer = Optimizer::new(vec![x.clone()], Sgd::new(0.25))?;
//! optimizer.set_strict(true); // A variable with no gradient is then an error.
//! optimizer.backward_step(&x.sqr()?.sum_all()?)?;
//! assert_eq!(x.to_vec1::<f32>()?, [0.5, -1.0]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Its [builder](Optimizer::builder) adds groups, loss scaling, clipping and checkpoints:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//! use fusedstep_candle::{Adam, LossScale, Optimizer, named_vars};
//!
//! let (device, vars) = (Device::Cpu, VarMap::new());
//! let model = candle_nn::linear(4, 2, VarBuilder::from_varmap(&vars, DType::F16, &device))?;
//!
//! let (matrices, vectors): (Vec<_>, Vec<_>) = named_vars(&vars).partition(|(_, var)| var.rank() > 1);
//! let mut optimizer = Optimizer::builder(&device)
//!     .group("matrices", Adam::adamw(3e-4), matrices)
//!     .group("vectors", Adam::new(3e-4), vectors)
//!     .strict()
//!     .build_with(|options| {
//!         options.loss_scale(LossScale::dynamic().initial(128.0)).clip_global_norm(1.0)
//!     })?;
//!
//! let output = model.forward(&Tensor::ones((3, 4), DType::F16, &device)?)?;
//! optimizer.backward_step(&output.to_dtype(DType::F32)?.sqr()?.mean_all()?)?;
//! assert_eq!(optimizer.wait_report()?.step, 1);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod bridge;
mod builder;
mod distributed;
mod error;
pub mod layers;
mod optimizer;

pub use bridge::{open_device, pool};
pub use builder::{OptimizerBuilder, named_vars};
pub use distributed::copy_from_first;
pub use error::{Error, Result};
pub use fusedstep;
#[doc(no_inline)]
pub use fusedstep::{
    Adagrad, Adam, AdjustLr, Algorithm, AnyAlgorithm, GradNorms, GroupSettings, Lamb, Lion,
    LoadOptions, LoadReport, LossScale, MatrixLayout, Muon, NewtonSchulz, NovoGrad, Report, Sgd,
    StateFormat, WeightDecay, schedule,
};
pub use optimizer::Optimizer;
