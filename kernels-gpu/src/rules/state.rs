//! What optimizers keep between steps. Each kind of state is declared here once, and the kernels,
//! the compact codes, the host's allocations and the checkpoints all follow the declaration.

/// The most states with a value for each element that one rule can keep.
pub const MAX_STATES: usize = 3;

/// The most states of one rule that a lossy format can round: a block's floors fill one word.
pub const MAX_ROUNDED_STATES: usize = 2;

/// The declaration of one kind of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSpec {
    /// Its name in checkpoints and errors, which is PyTorch's or Apex's where they have one.
    pub name: &'static str,
    /// Whether its codes need a sign bit.
    pub sign: Sign,
    /// How many values a parameter has.
    pub extent: Extent,
    /// Whether a lossy format may round it. Otherwise it is always `f32`.
    pub may_round: bool,
}

/// The values that a state can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// Any, like an average of gradients.
    Signed,
    /// Zero or more, like an average of squares.
    NonNegative,
}

/// What one value of a state belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// One element. The rule finds it in [`Element::state`](super::Element::state).
    Element,
    /// The whole parameter. The rule finds it in its [`History`](super::History).
    Tensor,
}

impl StateSpec {
    /// The running average of the gradient.
    pub const FIRST_MOMENT: Self = Self::new("exp_avg", Sign::Signed);
    /// The running average of the gradient's square.
    pub const SECOND_MOMENT: Self = Self::new("exp_avg_sq", Sign::NonNegative);
    /// The largest second moment so far. Rounded, it would keep every rounding that went up.
    pub const MAX_SECOND_MOMENT: Self = Self::new("max_exp_avg_sq", Sign::NonNegative).exact();
    /// A decaying sum of gradients.
    pub const MOMENTUM: Self = Self::new("momentum_buffer", Sign::Signed);
    /// The sum of the gradient's squares.
    pub const SUM_OF_SQUARES: Self = Self::new("sum", Sign::NonNegative);
    /// The running average of the gradient's norm.
    pub const RUNNING_NORM: Self = Self { extent: Extent::Tensor, ..Self::SECOND_MOMENT.exact() };
    /// The full-precision copy of a half-precision parameter. It belongs to no rule.
    pub const MASTER_WEIGHTS: Self = Self::new("master", Sign::Signed).exact();
    /// The exponential moving average of the weights. It belongs to no rule.
    pub const MOVING_AVERAGE: Self = Self::new("average", Sign::Signed).exact();

    const fn new(name: &'static str, sign: Sign) -> Self {
        Self { name, sign, extent: Extent::Element, may_round: true }
    }

    const fn exact(self) -> Self {
        Self { may_round: false, ..self }
    }
}

/// What a kernel needs to know of a rule's states, as constants that it can unroll loops by.
#[derive(Clone, Copy, Debug)]
pub struct StateLayout {
    /// How many have a value for each element.
    pub per_element: usize,
    /// How many of those a lossy format keeps.
    pub rounded: usize,
    /// The sign of each that has a value for each element.
    pub signs: [Sign; MAX_STATES],
}

impl StateLayout {
    /// The layout of `states`, which must list those that may be rounded first and those of the
    /// whole tensor last. A rule whose list does not fails to compile.
    pub const fn of(states: &[StateSpec]) -> Self {
        let mut layout = Self { per_element: 0, rounded: 0, signs: [Sign::Signed; MAX_STATES] };
        let mut index = 0;
        while index < states.len() {
            if matches!(states[index].extent, Extent::Element) {
                assert!(index == layout.per_element && index < MAX_STATES);
                layout.signs[index] = states[index].sign;
                layout.per_element += 1;
            }
            if states[index].may_round {
                assert!(index == layout.rounded && index < MAX_ROUNDED_STATES);
                layout.rounded += 1;
            }
            index += 1;
        }
        layout
    }
}
