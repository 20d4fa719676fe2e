//! What an error calls a tensor.

/// A tensor's role in a call, such as `"grad"`, and its position if the call takes a list.
/// A `&str` and a `(&str, usize)` convert to it.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub role: &'static str,
    pub index: Option<usize>,
}

impl Label {
    /// The words for an error. `names` are those of the list's entries, if they have any.
    #[cold]
    pub fn describe(self, names: &[String]) -> String {
        match self.index.map(|index| (index, names.get(index))) {
            None => format!("`{}`", self.role),
            Some((index, None)) => format!("`{}` of tensor {index}", self.role),
            Some((_, Some(name))) => format!("`{}` of `{name}`", self.role),
        }
    }
}

impl From<&'static str> for Label {
    #[inline(always)]
    fn from(role: &'static str) -> Self {
        Self { role, index: None }
    }
}

impl From<(&'static str, usize)> for Label {
    #[inline(always)]
    fn from((role, index): (&'static str, usize)) -> Self {
        Self { role, index: Some(index) }
    }
}
