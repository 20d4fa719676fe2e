//! Runs recorded cases through the public API. `tests/conformance/README.md` gives their format.

mod case;
mod compare;
mod layers;
mod linear;
mod loss_scale;
mod mlp;
mod muon;
mod tensors;
mod train;
mod updates;
mod weight_norm;

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use fusedstep::Stream;
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::Value;

use self::case::Case;
use self::tensors::{Recorded, Tensors};

/// Runs a case's operation, which leaves its results among the tensors.
fn dispatch(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let operation = match case.op.as_str() {
        "scale" => linear::scale,
        "axpby" => linear::axpby,
        "unscale" => linear::unscale,
        "l2norm" | "l2norm_mp" | "unscale_l2norm" => linear::l2norm,
        "l2norm_scale" => linear::l2norm_scale,
        "sgd" => updates::sgd,
        "adam" | "adam_capturable" | "adam_capturable_master" => updates::adam,
        "adagrad" => updates::adagrad,
        "novograd" => updates::novograd,
        "lamb" | "lamb_mp" => updates::lamb,
        "lamb_stage1" => updates::lamb_stage1,
        "lamb_stage2" => updates::lamb_stage2,
        "update_scale" | "update_scale_hysteresis" => loss_scale::update_scale,
        "train" => train::train,
        "muon" => muon::muon,
        "weight_norm" => weight_norm::weight_norm,
        "mlp" => mlp::mlp,
        "layer_norm" | "rms_norm" => layers::norm,
        "cross_entropy" => layers::cross_entropy,
        "attention" => layers::attention,
        "rope" => layers::rope,
        "gated" => layers::gated,
        "embedding" => layers::embedding,
        unknown => bail!("unknown operation `{unknown}`"),
    };
    operation(case, stream, tensors)
}

/// The contents of a folder of cases.
pub struct Folder<'a> {
    /// The entries of `cases.json`. Each is parsed as it runs, so a malformed one fails alone.
    pub cases: Vec<Value>,
    file: SafeTensors<'a>,
}

impl<'a> Folder<'a> {
    /// Takes the bytes of `cases.json` and of `tensors.safetensors`.
    pub fn parse(cases: &[u8], tensors: &'a [u8]) -> Result<Self> {
        let cases: Vec<Value> = serde_json::from_slice(cases).context("cases.json is no list")?;
        ensure!(!cases.is_empty(), "cases.json lists no cases");
        let file = SafeTensors::deserialize(tensors).context("tensors.safetensors is damaged")?;
        Ok(Self { cases, file })
    }

    /// Runs every case.
    pub fn run(&self, stream: &Stream) -> Summary {
        let failure = |(index, case): (usize, &Value)| {
            let error = self.run_case(stream, case).err()?;
            let name = case["name"].as_str().map_or_else(|| format!("case {index}"), Into::into);
            Some(format!("{name}: {error:#}"))
        };
        let failures: Vec<_> = self.cases.iter().enumerate().filter_map(failure).collect();
        Summary { passed: self.cases.len() - failures.len(), failures }
    }

    fn run_case(&self, stream: &Stream, case: &Value) -> Result<()> {
        let case = Case::deserialize(case).context("malformed case")?;
        let mut tensors = Tensors::upload(stream, self.recorded(&case, "in")?)?;
        dispatch(&case, stream, &mut tensors)?;

        let outputs = self.recorded(&case, "out")?;
        ensure!(!outputs.is_empty(), "it has no outputs to compare");
        outputs.iter().try_for_each(|expected| {
            let ours = tensors.read(stream, &expected.role)?;
            compare::compare(&ours, expected, case.tolerance)
        })
    }

    /// A case's tensors on one `side`, by role.
    fn recorded(&self, case: &Case, side: &str) -> Result<Vec<Recorded>> {
        let prefix = format!("{}/{side}/", case.name);
        let mut roles: Vec<_> =
            self.file.names().into_iter().filter_map(|name| name.strip_prefix(&prefix)).collect();
        roles.sort_unstable();
        let decode = |role| Recorded::decode(role, &self.file.tensor(&format!("{prefix}{role}"))?);
        roles.into_iter().map(decode).collect()
    }
}

/// How a folder fared. It displays as each failure, and then `N passed, N failed`.
#[derive(Debug)]
pub struct Summary {
    /// The number of cases that passed.
    pub passed: usize,
    /// Each other case's name, and what went wrong.
    pub failures: Vec<String>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "FAILED {failure}"))?;
        write!(f, "{} passed, {} failed", self.passed, self.failures.len())
    }
}
