//! The JSON rows that `bench` and `peers.py` write.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Our name as a `peer`.
pub const US: &str = "fusedstep";

/// One measurement: times in microseconds, or else a `value` in some `unit`.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub work: String,
    pub op: String,
    pub peer: String,
    /// The fewest bytes that the operation must read and write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eager: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graph: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Kept for results.json: `flops`, a peer's `error`, and what a training step adds.
    #[serde(flatten)]
    others: serde_json::Map<String, serde_json::Value>,
}

impl Row {
    pub fn same_case(&self, other: &Self) -> bool {
        (&self.op, &self.work) == (&other.op, &other.work)
    }

    /// One of the other fields, if it is there and has this type.
    pub fn other<T: DeserializeOwned>(&self, field: &str) -> Option<T> {
        T::deserialize(self.others.get(field)?).ok()
    }

    /// Bytes a microsecond, if its work took `time`.
    pub fn rate(&self, time: Option<f64>) -> Option<f64> {
        Some(self.bytes.filter(|&bytes| bytes > 0)? as f64 / time?)
    }
}

/// Rows in the order that they were first measured, one for each op, work and peer.
#[derive(Default)]
pub struct Results {
    pub rows: Vec<Row>,
}

impl Results {
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut results = Self::default();
        for file in files {
            let text = fs::read_to_string(file).map_err(anyhow::Error::from);
            text.and_then(|text| results.merge(&text))
                .with_context(|| format!("cannot read benchmark rows from {}", file.display()))?;
        }
        Ok(results)
    }

    /// Adds a JSON list of rows, which override those that are here.
    pub fn merge(&mut self, json: &str) -> Result<()> {
        for row in serde_json::from_str::<Vec<Row>>(json)? {
            match self.rows.iter_mut().find(|old| old.same_case(&row) && old.peer == row.peer) {
                Some(old) => *old = row,
                None => self.rows.push(row),
            }
        }
        Ok(())
    }

    /// One row to a line.
    pub fn to_json(&self) -> Result<String> {
        let lines = self.rows.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        Ok(format!("[\n{}\n]\n", lines.join(",\n")))
    }

    /// The fastest device copy outside a graph, in bytes a microsecond.
    pub fn copy_rate(&self) -> Option<f64> {
        let copies = self.rows.iter().filter(|row| row.op == "copy");
        copies.filter_map(|row| row.rate(row.eager)).reduce(f64::max)
    }
}
