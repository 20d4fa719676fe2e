//! Muon's public settings, and their checks.

use std::collections::BTreeMap;

use fusedstep_kernels::rules::muon::Adjustment;
use serde::{Deserialize, Serialize};

use super::layout::MatrixLayout;
use crate::Result;
use crate::settings::{require, setters};

/// Muon ([Jordan et al.](https://kellerjordan.github.io/posts/muon/)), as `torch.optim.Muon` has it:
/// momentum, whose singular values a Newton–Schulz iteration pushes towards 1.
///
/// ```text
/// M ← M + (1 − μ)·(G − M)
/// U = μ·M + (1 − μ)·G, or M without Nesterov momentum
/// X = U / max(‖U‖, ε), and then in each round  X ← a·X + (b·A + c·A²)·X  where A = X·Xᵀ
/// P ← P·(1 − lr·λ) − lr·s·X
/// ```
///
/// It is for a network's hidden matrices, and needs their [shapes](crate::TensorRef::with_shape).
/// [`muon_with_adamw`](crate::OptimizerBuilder::muon_with_adamw) gives the rest to AdamW.
///
/// ```
/// use fusedstep::{Buffer, Device, Muon, Optimizer, Stream, TensorRef, Update};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let mut weight = Buffer::from_slice(&stream, &[1.0_f32, 0.0, 0.0, 1.0])?;
/// let matrices = [("weight", TensorRef::from(&weight).with_shape(&[2, 2]))];
/// let mut muon = Optimizer::builder(&stream).group("hidden", Muon::new(0.1), matrices).build()?;
///
/// let grad = Buffer::from_slice(&stream, &[3.0_f32, 0.0, 0.0, 4.0])?;
/// muon.step(&stream, [Update::new(&mut weight, &grad)])?;
/// assert!((weight.to_vec(&stream)?[3] - 0.878).abs() < 0.002);
/// # Ok::<(), fusedstep::Error>(())
/// ```
///
/// The settings from `ns_steps` on decide the launches, so they are fixed once a group is built.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Muon {
    /// The learning rate.
    pub lr: f64,
    /// λ, by default 0.1. The decay is always decoupled, and `s` does not scale it.
    pub weight_decay: f64,
    /// μ, by default 0.95.
    pub momentum: f64,
    /// Whether to use Nesterov momentum. On by default.
    pub nesterov: bool,
    /// ε, by default 10⁻⁷: the least that `U` is divided by.
    pub epsilon: f64,
    /// What `s` is.
    pub adjust_lr: AdjustLr,
    /// The number of rounds: by default 5, and below 100.
    pub ns_steps: usize,
    /// `[a, b, c]` for each round. The last serves any further rounds.
    pub ns_coefficients: Vec<[f64; 3]>,
    /// How the rounds are computed.
    pub ns_form: NewtonSchulz,
    /// The layout of the parameters that `layouts` lacks: by default `[outputs, inputs]`.
    pub default_layout: MatrixLayout,
    /// Parameters' own layouts, by name.
    pub layouts: BTreeMap<String, MatrixLayout>,
    /// Whether to use only the kernels that every supported GPU runs. Checkpoints leave it out.
    #[serde(skip)]
    pub portable: bool,
}

/// How [`Muon`] scales each matrix's step by its shape: PyTorch's `adjust_lr_fn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdjustLr {
    /// `s = √max(1, outputs / inputs)`. The usual rate is then about 0.02.
    #[default]
    Original,
    /// `s = 0.2·√max(outputs, inputs)`, which lets AdamW's rate and decay be reused.
    MatchRmsAdamw,
    /// `s = √(outputs / inputs)`.
    SpectralUnclamped,
}

/// How [`Muon`] computes its iteration. The forms differ only in their rounding and speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NewtonSchulz {
    /// Two or three rounds at a time run on the smaller matrix `X·Xᵀ`, and are applied to `X`
    /// together. That saves nothing for a square matrix, which gets the plain form.
    #[default]
    Gram,
    /// Every round is applied to `X`.
    Plain,
}

impl Muon {
    /// The coefficients that PyTorch has by default, for any number of rounds. Five leave the
    /// singular values between about 0.7 and 1.2.
    pub const CLASSIC: &[[f64; 3]] = &[[3.4445, -4.7750, 2.0315]];

    /// The five rounds of Polar Express ([Amsel et al.](https://arxiv.org/abs/2505.16932)), with a
    /// safety factor of 1.05. They leave the singular values between about 0.85 and 1.12.
    pub const POLAR_EXPRESS: &[[f64; 3]] = &[
        with_margin([8.28721201814563, -23.595886519098837, 17.300387312530933]),
        with_margin([4.107059111542203, -2.9478499167379106, 0.5448431082926601]),
        with_margin([3.9486908534822946, -2.908902115962949, 0.5518191394370137]),
        with_margin([3.3184196573706015, -2.488488024314874, 0.51004894012372]),
        with_margin([2.300652019954817, -1.6689039845747493, 0.4188073119525673]),
    ];

    /// `torch.optim.Muon`'s defaults.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            epsilon: 1e-7,
            adjust_lr: AdjustLr::Original,
            ns_steps: 5,
            ns_coefficients: Self::CLASSIC.into(),
            ns_form: NewtonSchulz::Gram,
            default_layout: MatrixLayout::matrix(),
            layouts: BTreeMap::new(),
            portable: false,
        }
    }

    setters! {
        /// Sets the learning rate.
        lr: f64,
        /// Sets λ.
        weight_decay: f64,
        /// Sets μ.
        momentum: f64,
        /// Sets whether to use Nesterov momentum.
        nesterov: bool,
        /// Sets ε.
        epsilon: f64,
        /// Sets what `s` is.
        adjust_lr: AdjustLr,
        /// Sets the number of rounds.
        ns_steps: usize,
        /// Sets how the rounds are computed.
        ns_form: NewtonSchulz,
        /// Sets the layout of the parameters that are given none of their own.
        default_layout: MatrixLayout,
        /// Uses only the kernels that every supported GPU runs, even where there are faster ones.
        /// For checking one against the other.
        portable: bool,
    }

    /// Sets `[a, b, c]` for each round, such as [`Self::POLAR_EXPRESS`]. The last serves any
    /// further rounds, so one is enough.
    #[must_use]
    pub fn ns_coefficients(self, rounds: impl Into<Vec<[f64; 3]>>) -> Self {
        Self { ns_coefficients: rounds.into(), ..self }
    }

    /// Says how the group's parameter of this name holds its matrices.
    #[must_use]
    pub fn layout(mut self, param: impl Into<String>, layout: MatrixLayout) -> Self {
        self.layouts.insert(param.into(), layout);
        self
    }

    pub(super) fn layout_of(&self, param: &str) -> &MatrixLayout {
        self.layouts.get(param).unwrap_or(&self.default_layout)
    }

    /// Each round's coefficients.
    pub(super) fn rounds(&self) -> impl Iterator<Item = [f64; 3]> {
        let list = &self.ns_coefficients;
        list.iter().chain(list.last().into_iter().cycle()).copied().take(self.ns_steps)
    }

    /// Refuses an iteration that would overflow `f16`, and so put NaN in the weights.
    pub(super) fn check_iteration(&self) -> Result<()> {
        let (steps, list) = (self.ns_steps, &self.ns_coefficients);
        require("ns_steps", steps, steps < 100, "a number below 100")?;
        let expected = "at least one `[a, b, c]`, and no more than `ns_steps`";
        require("ns_coefficients", list, (1..=steps.max(1)).contains(&list.len()), expected)?;

        // A round maps each singular value `x`, which starts at most 1, to `x·(a + b·x² + c·x⁴)`.
        let stays_in_range = |mut x: f64| {
            self.rounds().all(|[a, b, c]| {
                x *= ROUNDING_GROWTH;
                let gain = a + x * x * (b + c * x * x);
                x *= gain;
                gain.abs() <= MAX_GAIN && x.abs() <= MAX_SINGULAR_VALUE
            })
        };
        let is_finite = list.as_flattened().iter().all(|&number| (number as f32).is_finite());
        let is_stable = is_finite && (0..=1000).all(|x| stays_in_range(f64::from(x) / 1000.0));
        let expected = "rounds that keep singular values from 0 to 1 under 4, and multiply none by \
                        over 10; fold any safety factor k into every round, as `[a/k, b/k³, c/k⁵]`";
        require("ns_coefficients", list, is_stable, expected).map(drop)
    }
}

/// The scratch holds each number times 64 in `f16`, so none may reach 1,024. The Gram form stores the
/// product of three rounds' gains.
const MAX_GAIN: f64 = 10.0;
/// A round also stores the fourth power of a singular value, times its `c`.
const MAX_SINGULAR_VALUE: f64 = 4.0;
/// How much rounding to `f16` may raise a singular value in each round. Coefficients that are optimal
/// in exact arithmetic diverge from there.
const ROUNDING_GROWTH: f64 = 1.002;

/// The same polynomial of `x / 1.05`, which tolerates singular values that rounding has raised.
const fn with_margin([a, b, c]: [f64; 3]) -> [f64; 3] {
    const K: f64 = 1.05;
    [a / K, b / (K * K * K), c / (K * K * K * K * K)]
}

impl AdjustLr {
    pub(super) fn for_kernels(self) -> Adjustment {
        match self {
            Self::Original => Adjustment::Original,
            Self::MatchRmsAdamw => Adjustment::MatchRmsAdamw,
            Self::SpectralUnclamped => Adjustment::SpectralUnclamped,
        }
    }
}
