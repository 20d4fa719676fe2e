//! Seeded inputs.

use fusedstep::mlp::Activation;
use fusedstep_tests::round;

use super::case::{ByRole, Case, Role};
use crate::support::Values;

/// The paths from the inputs to one output, over all layers. Weights are sparse enough to have about
/// this many, since a worst-case error bound, or a sum of integers, grows with them.
const PATHS: f64 = 500.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    /// −1, 0 and 1.
    Integers,
    /// Fractions, with weights that keep the activations about 1 in size.
    Reals,
    /// Such fractions, with no zero weights.
    DenseReals,
}

impl Data {
    /// Every input, already rounded to the case's type.
    pub fn draw(self, case: &Case, values: &mut Values) -> ByRole<Vec<f64>> {
        self.draw_up_to(usize::MAX, case, values)
    }

    /// The first `limit` elements of each.
    pub fn draw_up_to(self, limit: usize, case: &Case, values: &mut Values) -> ByRole<Vec<f64>> {
        let roles = case.roles().into_iter().filter(|role| role.is_input());
        roles
            .map(|role| (role, self.tensor(case, role, case.len(role).min(limit), values)))
            .collect()
    }

    fn tensor(self, case: &Case, role: Role, len: usize, values: &mut Values) -> Vec<f64> {
        let (mut density, mut size) = (1.0, 1.0);
        if let Role::Weight(_) = role {
            let [outputs, inputs] = case.shape(role).map(|side| side as f64);
            if self != Self::DenseReals {
                // With fewer, nothing would get through a deep network. ReLU cuts half of them.
                let fewest = if case.activation == Activation::Relu { 4.0 } else { 2.0 };
                let in_each_row = PATHS.powf(1.0 / case.layers() as f64).max(fewest);
                density = (in_each_row / (outputs * inputs).sqrt()).min(1.0);
            }
            size = (6.0 / (density * inputs)).sqrt();
        }
        let (dtype, drawn) = (case.dtype(), values.signed(len));
        let element = |signed: f64| match self {
            _ if density < 1.0 && !values.chance(density) => 0.0,
            Self::Integers if signed.abs() < 0.125 => 0.0,
            Self::Integers => signed.signum(),
            Self::Reals | Self::DenseReals => round(dtype, size * signed),
        };
        drawn.into_iter().map(element).collect()
    }
}
