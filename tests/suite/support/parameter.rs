//! A parameter and its state, on the host.

use std::collections::HashMap;
use std::fmt::Display;

use fusedstep::{DType, State};

use super::{assert_close, assert_same_bits};

#[derive(Clone, Debug)]
pub struct Parameter {
    pub dtype: DType,
    pub values: Vec<f64>,
    pub states: HashMap<State, Vec<f64>>,
}

/// The type of the state of a parameter of type `dtype`.
pub fn state_type(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

impl Parameter {
    #[track_caller]
    pub fn assert_close(&self, what: impl Display, exact: &Self) {
        self.compare(what, exact, assert_close);
    }

    #[track_caller]
    pub fn assert_same_bits(&self, what: impl Display, expected: &Self) {
        self.compare(what, expected, |what, _, a, b| assert_same_bits(what, a, b));
    }

    #[track_caller]
    fn compare(&self, what: impl Display, other: &Self, check: fn(String, DType, &[f64], &[f64])) {
        assert_eq!(self.states.len(), other.states.len(), "the states of {what}");
        for (state, values) in &self.states {
            let dtype = state_type(self.dtype);
            check(format!("{state:?} of {what}"), dtype, values, &other.states[state]);
        }
        check(what.to_string(), self.dtype, &self.values, &other.values);
    }
}

#[track_caller]
pub fn assert_same_parameters(found: &[Parameter], expected: &[Parameter]) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        found.assert_same_bits(format_args!("parameter {index}"), expected);
    }
}
