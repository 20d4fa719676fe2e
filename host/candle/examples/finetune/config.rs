//! transformers' `config.json`. Each setting that changes the model is either honoured or refused.

use std::collections::BTreeSet;
use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use candle_nn::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

/// The fields have transformers' names.
#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub hidden_act: Activation,
    pub rms_norm_eps: f64,
    max_position_embeddings: usize,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(skip)]
    rope: Rope,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_theta: f64,
    #[serde(flatten)]
    scaling: Scaling,
}

#[derive(Default, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    #[default]
    Default,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: f64,
    },
}

impl Config {
    /// For training on windows of `context` tokens.
    pub fn parse(json: &Value, context: usize) -> Result<Self> {
        let family = &json["model_type"];
        let Some(family @ ("llama" | "mistral" | "qwen2")) = family.as_str() else {
            bail!("`model_type` is {family}; only llama, mistral and qwen2 are supported");
        };
        for (setting, supported) in [
            ("attention_dropout", json!(0.0)),
            ("partial_rotary_factor", json!(1.0)),
            ("rope_interleaved", json!(false)),
            ("is_causal", json!(true)),
            ("quantization_config", Value::Null),
        ] {
            for found in [&json[setting], &json["rope_parameters"][setting]] {
                let is_equal_number = found.as_f64().is_some_and(|x| supported.as_f64() == Some(x));
                let is_supported = found.is_null() || *found == supported || is_equal_number;
                ensure!(is_supported, "`{setting}` is {found}; only {supported} is supported");
            }
        }
        // A window that holds the whole context masks nothing.
        if family == "mistral" || (family == "qwen2" && json["use_sliding_window"] == true) {
            let window = json.get("sliding_window").map_or(Some(4096), Value::as_u64);
            if let Some(window) = window.filter(|&window| context as u64 > window) {
                bail!("`sliding_window` is not supported; pass a `--context` of at most {window}");
            }
        }

        let rope =
            Rope::parse(json).context("the rotary embedding's settings are not supported")?;
        let config = Self { rope, ..Self::deserialize(json)? };
        let limit = config.max_position_embeddings;
        ensure!(
            context <= limit,
            "the model has {limit} positions; pass a `--context` of at most that"
        );
        ensure!(config.num_attention_heads != 0, "`num_attention_heads` is 0");
        Ok(config)
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The radians by which each pair of a head's elements turns from one position to the next.
    pub fn rotary_rates(&self) -> impl ExactSizeIterator<Item = f64> {
        let (width, Rope { rope_theta, scaling }) = (self.head_width(), &self.rope);
        (0..width / 2).map(move |i| scaling.apply(rope_theta.powf(-2.0 * i as f64 / width as f64)))
    }

    /// The names of all the model's weights.
    pub fn weight_names(&self) -> BTreeSet<String> {
        let (qkv_bias, output_bias, mlp_bias) = match &*self.model_type {
            "llama" => (self.attention_bias, self.attention_bias, self.mlp_bias),
            family => (family == "qwen2", false, false),
        };
        let in_each_layer = [
            ("input_layernorm", false),
            ("self_attn.q_proj", qkv_bias),
            ("self_attn.k_proj", qkv_bias),
            ("self_attn.v_proj", qkv_bias),
            ("self_attn.o_proj", output_bias),
            ("post_attention_layernorm", false),
            ("mlp.gate_proj", mlp_bias),
            ("mlp.up_proj", mlp_bias),
            ("mlp.down_proj", mlp_bias),
        ];
        let mut names =
            BTreeSet::from(["model.embed_tokens.weight", "model.norm.weight"].map(String::from));
        names.extend((!self.tie_word_embeddings).then(|| "lm_head.weight".into()));
        for layer in 0..self.num_hidden_layers {
            for (module, has_bias) in in_each_layer {
                names.insert(format!("model.layers.{layer}.{module}.weight"));
                names.extend(has_bias.then(|| format!("model.layers.{layer}.{module}.bias")));
            }
        }
        names
    }
}

impl Rope {
    /// transformers 5 has all the settings in `rope_parameters`. Earlier versions have `rope_theta`
    /// and `rope_scaling`, in which `rope_type` was once `type`.
    fn parse(config: &Value) -> Result<Self> {
        let given =
            ["rope_scaling", "rope_parameters"].iter().find_map(|key| config[key].as_object());
        let mut settings = given.cloned().unwrap_or_default();
        let kind = settings.remove("type").unwrap_or(json!("default"));
        settings.entry("rope_type").or_insert(kind);
        settings
            .entry("rope_theta")
            .or_insert(config.get("rope_theta").cloned().unwrap_or(json!(1e4)));
        Ok(serde_json::from_value(settings.into())?)
    }
}

impl Scaling {
    fn apply(&self, rate: f64) -> f64 {
        match *self {
            Self::Default => rate,
            Self::Linear { factor } => rate / factor,
            // Pairs that turn many times in the original context keep their rate, those that turn
            // few times are slowed by `factor`, and those in between get a blend.
            Self::Llama3 {
                factor,
                low_freq_factor: few,
                high_freq_factor: many,
                original_max_position_embeddings: context,
            } => {
                let kept = ((context * rate / TAU - few) / (many - few)).clamp(0.0, 1.0);
                kept * rate + (1.0 - kept) * rate / factor
            }
        }
    }
}
