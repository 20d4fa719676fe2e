//! What every struct of settings shares: its shape, and the checks on its numbers and names.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;

use crate::{Error, Result};

/// Declares a struct whose fields can be read, and set by chained methods of the same names.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)+ }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $name { $($(#[$doc])* pub $field: $type,)+ }

        impl $name {
            $crate::settings::setters! { $($(#[$doc])* $field: $type,)+ }
        }
    };
}

/// Declares a chained method that sets each of these fields.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)+) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )+};
}
pub(crate) use {setters, settings};

/// Returns `value` if it is `valid`.
pub fn require<T: Debug>(
    setting: &str,
    value: T,
    valid: bool,
    expected: &'static str,
) -> Result<T> {
    if valid {
        return Ok(value);
    }
    Err(Error::InvalidSetting {
        setting: format!("`{setting}`"),
        value: format!("{value:?}"),
        expected,
    })
}

// Kernels round these to `f32`, so it is `f32`'s range that counts.

pub fn finite(setting: &str, value: f64) -> Result<f64> {
    require(setting, value, (value as f32).is_finite(), "a number that is finite as an f32")
}

pub fn non_negative(setting: &str, value: f64) -> Result<f64> {
    require(
        setting,
        value,
        value >= 0.0 && (value as f32).is_finite(),
        "a finite number, 0 or more",
    )
}

/// Zero is refused even for ε, where it turns a zero gradient into `0/0`.
pub fn positive(setting: &str, value: f64) -> Result<f64> {
    let valid = value > 0.0 && (value as f32).is_normal();
    require(setting, value, valid, "a positive number from 1.2e-38 to 3.4e38")
}

/// A clipping limit. Infinity clips nothing.
pub fn limit(setting: &str, value: f64) -> Result<f64> {
    let valid = value == f64::INFINITY || positive(setting, value).is_ok();
    require(setting, value, valid, "a positive number from 1.2e-38 to 3.4e38, or infinity")
}

pub fn betas(betas: (f64, f64)) -> Result<(f64, f64)> {
    let valid = [betas.0, betas.1].iter().all(|beta| (0.0..1.0).contains(beta));
    require("betas", betas, valid, "two numbers, each at least 0 and below 1")
}

pub fn unique<'a>(kind: &'static str, names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.into_iter().find(|name| !seen.insert(*name)) {
        Some(name) => Err(Error::DuplicateName { kind, name: name.clone() }),
        None => Ok(()),
    }
}

/// Finds a name's position in a list, in constant time. `kind` is what errors call the items.
#[derive(Clone, Default)]
pub struct NameIndex(HashMap<String, usize>);

impl NameIndex {
    /// For `names` that are known to be [`unique`].
    pub fn of(names: &[String]) -> Self {
        Self(names.iter().cloned().zip(0..).collect())
    }

    /// Gives `name` the next position.
    pub fn push(&mut self, kind: &'static str, name: &str) -> Result<()> {
        match self.0.insert(name.into(), self.0.len()) {
            Some(_) => Err(Error::DuplicateName { kind, name: name.into() }),
            None => Ok(()),
        }
    }

    pub fn position(&self, kind: &'static str, name: &str) -> Result<usize> {
        self.0.get(name).copied().ok_or_else(|| Error::UnknownName { kind, name: name.into() })
    }
}
