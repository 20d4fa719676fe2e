//! The arithmetic: pure, safe functions that know no pointers and no threads.
//!
//! An optimizer has two parts. [`Prepare`] runs once a tensor and turns `f64` settings into the
//! coefficients of one step. [`Rule`] runs once an element.

pub mod activation;
pub mod adagrad;
pub mod adam;
#[cfg(feature = "layers")]
pub mod attention;
pub mod compact;
pub mod cross_entropy;
pub mod gated;
pub mod lamb;
pub mod lion;
pub mod loss_scale;
#[cfg(feature = "muon")]
pub mod muon;
pub mod norm;
#[cfg(feature = "layers")]
pub mod normalization;
pub mod novograd;
pub mod pointwise_loss;
pub mod random;
mod real;
pub mod rotary;
pub mod sgd;
pub mod softmax;
pub mod special;
pub mod state;
pub mod weight_norm;
pub mod weights;

pub use real::{Bf16, F16, Real, Stored};
use state::{MAX_STATES, StateLayout, StateSpec};

/// A parameter group's settings: those that every optimizer has, and the rule's own.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Group<Settings> {
    pub lr: f64,
    pub decay: Decay,
    /// Negate the gradient.
    pub maximize: bool,
    pub rule: Settings,
}

/// Weight decay.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Decay {
    /// λ.
    pub rate: f64,
    /// Whether `λ·p` joins the direction, rather than the gradient.
    pub decoupled: bool,
}

/// [`Decay`] as two rates, of which at least one is zero.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DecayRates<R> {
    l2: R,
    decoupled: R,
}

impl<R: Real> DecayRates<R> {
    #[inline(always)]
    fn new(decay: Decay) -> Self {
        let rate = |applies: bool| R::from_f64(if applies { decay.rate } else { 0.0 });
        Self { l2: rate(!decay.decoupled), decoupled: rate(decay.decoupled) }
    }

    /// `g + λ·p` under L2 decay, and otherwise `g`.
    #[inline(always)]
    fn on_gradient(self, grad: R, param: R) -> R {
        add_decay(grad, self.l2, param)
    }

    /// `u + λ·p` under decoupled decay, and otherwise `u`.
    #[inline(always)]
    fn on_direction(self, direction: R, param: R) -> R {
        add_decay(direction, self.decoupled, param)
    }
}

/// A zero rate adds nothing, even to an infinite parameter such as an attention mask.
#[inline(always)]
fn add_decay<R: Real>(value: R, rate: R, param: R) -> R {
    if rate == R::ZERO { value } else { value + rate * param }
}

/// What a rule knows about one tensor when its step begins.
#[derive(Clone, Copy, Debug)]
pub struct History {
    /// The step number `t`, from 1.
    pub step: u64,
    /// The norm of the gradient, for a rule that names a [`Prepare::tensor_norm`].
    pub grad_norm: f32,
    /// That rule's running norm, which it updates.
    pub running_norm: f32,
}

/// One element's parameter and state. Entries past the rule's own states are ignored.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Element<R> {
    pub param: R,
    pub state: [R; MAX_STATES],
}

/// The coefficients of one tensor's step.
pub trait Prepare: Copy + 'static {
    /// What the step computes in.
    type Real: Real;
    /// The rule's own settings.
    type Settings: Copy + Send + Sync;
    /// Every state that it can keep, in the order of [`Element::state`].
    const STATES: &'static [StateSpec];
    /// What follows from `STATES`. No rule overrides it.
    const LAYOUT: StateLayout = StateLayout::of(Self::STATES);

    /// Forms the coefficients, in `f64` and rounding once.
    fn prepare(group: &Group<Self::Settings>, history: &mut History) -> Self;

    /// Which norm of the tensor's gradient the rule needs, if any.
    #[inline(always)]
    fn tensor_norm(_settings: &Self::Settings) -> Option<norm::NormKind> {
        None
    }
}

/// An update that needs nothing from other elements.
pub trait Rule: Prepare {
    /// One step for one element, given its unscaled, clipped gradient.
    fn update(&self, old: Element<Self::Real>, grad: Self::Real) -> Element<Self::Real>;
}

/// `1 − βᵗ`, or 1 without bias correction.
#[inline(always)]
fn bias_correction(enabled: bool, beta: f64, step: u64) -> f64 {
    if !enabled {
        return 1.0;
    }
    // By squaring: exact in `t`, and the same bits on both back ends.
    let (mut power, mut square, mut exponent) = (1.0, beta, step);
    while exponent != 0 {
        if exponent & 1 == 1 {
            power *= square;
        }
        square *= square;
        exponent >>= 1;
    }
    1.0 - power
}

/// β₃, the gradient's weight in a first moment: `1 − β₁` with averaging, and otherwise 1.
#[inline(always)]
fn gradient_weight(averaging: bool, beta1: f64) -> f64 {
    if averaging { 1.0 - beta1 } else { 1.0 }
}
