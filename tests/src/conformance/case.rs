//! One entry of `cases.json`.

use anyhow::{Context, Result, bail, ensure};
use fusedstep::{Buffer, Plan, Stream, TensorMut};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::AnyBuffer;

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub op: String,
    #[serde(default)]
    args: Map<String, Value>,
    lengths: Option<Vec<usize>>,
    pub tolerance: Option<f64>,
}

impl Case {
    /// An argument that may be absent or null.
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.args.get(name).unwrap_or(&Value::Null);
        Option::deserialize(value).with_context(|| format!("argument `{name}` is {value}"))
    }

    pub fn arg<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("argument `{name}` is missing"))
    }

    /// An option that is off unless it is `true`, or Apex's 1.
    pub fn switch(&self, name: &str) -> Result<bool> {
        match self.optional(name)? {
            None => Ok(false),
            Some(Value::Bool(on)) => Ok(on),
            Some(Value::Number(code)) => Ok(code.as_i64() == Some(1)),
            Some(other) => bail!("argument `{name}` is {other}"),
        }
    }

    /// An argument that the reference reads from the device.
    pub fn on_device(&self, stream: &Stream, name: &str) -> Result<Buffer<f32>> {
        Ok(Buffer::from_slice(stream, &[self.arg(name)?])?)
    }

    pub fn lengths(&self) -> Result<&[usize]> {
        self.lengths.as_deref().context("`lengths` is missing")
    }

    pub fn plan(&self, stream: &Stream) -> Result<Plan> {
        Ok(Plan::new(stream, self.lengths()?.iter().copied())?)
    }

    /// Cuts a flat array into the case's list.
    pub fn list<'a>(&self, flat: &'a mut AnyBuffer) -> Result<Vec<TensorMut<'a>>> {
        let (len, list) = (flat.len(), flat.split_mut(self.lengths()?)?);
        let covered: usize = list.iter().map(|tensor| tensor.view().len()).sum();
        ensure!(covered == len, "`lengths` cover {covered} of a tensor's {len} elements");
        Ok(list)
    }
}
