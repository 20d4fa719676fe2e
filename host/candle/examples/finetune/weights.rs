//! A model's weights, as variables and as safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarBuilder;
use serde::Deserialize;

use crate::config::Config;
use crate::source::Source;

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Weights {
    pub vars: BTreeMap<String, Var>,
    dtype: DType,
    device: Device,
}

impl Weights {
    /// Refuses files whose names are not exactly those that `config` implies.
    pub fn load(source: &Source, config: &Config, dtype: DType, device: &Device) -> Result<Self> {
        let mut vars = BTreeMap::new();
        for file in files(source)? {
            let tensors = candle_core::safetensors::load(&file, &Device::Cpu)
                .with_context(|| format!("cannot read {}", file.display()))?;
            // Old files have the rotary embedding's rates, which follow from the config.
            for (name, tensor) in tensors.iter().filter(|(name, _)| !name.ends_with(".inv_freq")) {
                vars.insert(
                    name.clone(),
                    Var::from_tensor(&tensor.to_dtype(dtype)?.to_device(device)?)?,
                );
            }
        }
        if config.tie_word_embeddings
            && let Some(head) = vars.remove("lm_head.weight")
            && let Some(table) = vars.get("model.embed_tokens.weight")
        {
            let differs = head.ne(table.as_tensor())?.max_all()?.to_scalar::<u8>()? != 0;
            ensure!(!differs, "`tie_word_embeddings` is true, but `lm_head` is not the embedding");
        }
        let (found, expected) =
            (vars.keys().cloned().collect::<BTreeSet<_>>(), config.weight_names());
        if let Some(name) = expected.difference(&found).next() {
            bail!("the weights lack `{name}`, which config.json implies");
        }
        if let Some(name) = found.difference(&expected).next() {
            bail!("the weights have `{name}`, for which config.json has no place");
        }
        Ok(Self { vars, dtype, device: device.clone() })
    }

    /// For a model that trains the variables.
    pub fn trainable(&self) -> VarBuilder<'static> {
        self.builder(Tensor::clone)
    }

    /// For a model that shares their memory, and so follows them, but keeps nothing for a backward pass.
    pub fn detached(&self) -> VarBuilder<'static> {
        self.builder(Tensor::detach)
    }

    fn builder(&self, tensor_of: impl Fn(&Tensor) -> Tensor) -> VarBuilder<'static> {
        let tensors = self.vars.iter().map(|(name, var)| (name.clone(), tensor_of(var)));
        VarBuilder::from_tensors(tensors.collect(), self.dtype, &self.device)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        // transformers looks for this mark of PyTorch's layout.
        let metadata = HashMap::from([("format".into(), "pt".into())]);
        let tensors = self.vars.iter().map(|(name, var)| (name, var.as_tensor()));
        Ok(safetensors::serialize_to_file(tensors, Some(metadata), &folder.join(WHOLE))?)
    }
}

/// The one file, or else the shards.
fn files(source: &Source) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    match source.get(WHOLE) {
        Err(_) if matches!(source.find(INDEX), Ok(Some(_))) => {
            let shards: BTreeSet<_> =
                source.json::<Index>(INDEX)?.weight_map.into_values().collect();
            shards.iter().map(|shard| source.get(shard)).collect()
        }
        whole => Ok(vec![whole?]),
    }
}
