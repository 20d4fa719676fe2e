//! The public names of the states that the kernels' crate declares.

use fusedstep_kernels::rules::state::StateSpec;

/// Defines `State`, and pairs each variant with its declaration.
macro_rules! states {
    ($($(#[$doc:meta])* $state:ident = $spec:ident,)+) => {
        /// Something that an optimizer keeps for each parameter.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum State { $($(#[$doc])* $state,)+ }

        impl State {
            pub(crate) const ALL: &[Self] = &[$(Self::$state),+];

            pub(crate) fn spec(self) -> StateSpec {
                match self { $(Self::$state => StateSpec::$spec,)+ }
            }
        }
    };
}

states! {
    /// `m` of Adam, LAMB, Lion and NovoGrad.
    FirstMoment = FIRST_MOMENT,
    /// `v` of Adam and LAMB.
    SecondMoment = SECOND_MOMENT,
    /// The largest `v` so far, for AMSGrad.
    MaxSecondMoment = MAX_SECOND_MOMENT,
    /// SGD's momentum buffer.
    Momentum = MOMENTUM,
    /// Adagrad's sum of squared gradients.
    SumOfSquares = SUM_OF_SQUARES,
    /// NovoGrad's running norm: one number for the whole parameter.
    RunningNorm = RUNNING_NORM,
    /// The full-precision copy of a half-precision parameter.
    MasterWeights = MASTER_WEIGHTS,
    /// The [moving average](crate::OptimizerBuilder::moving_average) of the weights.
    MovingAverage = MOVING_AVERAGE,
}

impl State {
    /// Its name in checkpoints and errors, which is PyTorch's or Apex's where they have one.
    pub fn name(self) -> &'static str {
        self.spec().name
    }

    /// The public name of a state that a rule declares.
    pub(crate) fn of(spec: StateSpec) -> Self {
        let state = Self::ALL.iter().find(|state| state.spec() == spec);
        *state.expect("every declared state is listed in `states!`")
    }
}
