//! Learns from cargo which programs it built.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::tools;

pub struct Executable {
    /// The target's name, which lacks the hash that a test's file has.
    pub name: String,
    /// The target's kind: `lib`, `bin`, `test` or `example`.
    pub kind: String,
    /// Whether it runs the target's tests.
    pub is_test: bool,
    pub path: PathBuf,
}

/// Runs a cargo command that builds.
pub fn executables(cargo: &mut Command) -> Result<Vec<Executable>> {
    let messages = tools::output(cargo.arg("--message-format=json-render-diagnostics"))?;
    Ok(messages.lines().filter_map(parse).collect())
}

fn parse(line: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(line).ok()?;
    Some(Executable {
        name: message["target"]["name"].as_str()?.into(),
        kind: message["target"]["kind"][0].as_str()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
        path: message["executable"].as_str()?.into(),
    })
}
