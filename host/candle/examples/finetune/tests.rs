//! Whole runs of a tiny seeded model.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::config::Config;
use crate::options::Options;

const WORDS: [&str; 8] = ["red", "orange", "yellow", "green", "blue", "indigo", "violet", "white"];

/// A folder with a model in `model`, and a text in `text`.
struct Fixture(TempDir);

fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 8, "hidden_size": 16, "intermediate_size": 24,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
        "hidden_act": "silu", "rms_norm_eps": 1e-5, "max_position_embeddings": 64,
        "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

impl Fixture {
    fn new(changes: Value) -> Result<Self> {
        let (fixture, config) = (Self(tempfile::tempdir()?), config(changes));
        fs::create_dir(fixture.path("model"))?;
        fixture.write("model/config.json", &config)?;
        fixture.write("text", &format!("{} ", WORDS.join(" ")).repeat(40))?;
        let vocabulary: HashMap<_, _> = WORDS.into_iter().zip(0..).collect();
        let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "white"});
        let tokenizer = json!({"model": model, "pre_tokenizer": {"type": "Whitespace"}});
        fixture.write("model/tokenizer.json", &tokenizer)?;

        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut tensors = HashMap::new();
        for name in Config::parse(&config, 8)?.weight_names() {
            let (module, kind) = name.rsplit_once('.').unwrap();
            let shape: &[usize] = match module.rsplit('.').next().unwrap() {
                "embed_tokens" | "lm_head" => &[8, 16],
                "q_proj" => &[64, 16],
                "k_proj" | "v_proj" => &[32, 16],
                "o_proj" => &[16, 64],
                "gate_proj" | "up_proj" => &[24, 16],
                "down_proj" => &[16, 24],
                _ => &[16],
            };
            let shape = if kind == "bias" { &shape[..1] } else { shape };
            let mean = if module.ends_with("norm") { 1.0 } else { 0.0 };
            let values =
                (0..shape.iter().product()).map(|_| mean + rng.random_range(-0.2..0.2_f32));
            tensors.insert(name, Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?);
        }
        candle_core::safetensors::save(&tensors, fixture.path("model/model.safetensors"))?;
        Ok(fixture)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: &impl ToString) -> Result<()> {
        Ok(fs::write(self.path(name), contents.to_string())?)
    }

    /// In `arguments`, `~` is the folder.
    fn run(&self, arguments: &str) -> Result<()> {
        let words =
            arguments.split(' ').map(|word| word.replace('~', self.0.path().to_str().unwrap()));
        let start = ["finetune", "--sample=3", "--prompt=red"].map(String::from);
        crate::train::run(Options::try_parse_from(start.into_iter().chain(words))?)
    }

    fn train(&self, arguments: &str) -> Result<()> {
        self.run(&format!("--model=~/model --text=~/text --context=8 --warmup=2 {arguments}"))
    }

    fn logged(&self, out: &str, key: &str) -> Result<Vec<f64>> {
        let log = fs::read_to_string(self.path(out).join("log.jsonl"))?;
        let lines = log.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        Ok(lines.iter().filter_map(|line| line[key].as_f64()).collect())
    }

    fn weights(&self, folder: &str) -> Result<HashMap<String, Tensor>> {
        Ok(candle_core::safetensors::load(
            self.path(folder).join("model.safetensors"),
            &Device::Cpu,
        )?)
    }
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) {
    let message = format!("{:#}", result.err().expect("an error"));
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn every_kind_of_model_learns_and_moves_every_weight() -> Result<()> {
    for changes in [
        json!({}),
        json!({"tie_word_embeddings": false, "attention_bias": true, "mlp_bias": true}),
        json!({"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": false}),
    ] {
        let fixture = Fixture::new(changes)?;
        fixture.train("--out=~/out --steps=12 --batch=2 --lr=0.02 --weight-decay=0")?;
        let [first, last] = fixture.logged("out", "held_out_loss")?[..] else { panic!() };
        assert!(last < 0.5 * first, "{first} became {last}");
        let (before, after) = (fixture.weights("model")?, fixture.weights("out/step-12")?);
        assert_eq!(before.len(), after.len());
        for (name, before) in before {
            let change = (before.to_dtype(DType::BF16)? - &after[&name])?.to_dtype(DType::F32)?;
            assert!(change.abs()?.max_all()?.to_scalar::<f32>()? > 0.0, "{name} did not move");
        }
    }
    Ok(())
}

#[test]
fn a_resumed_run_equals_the_unbroken_one() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.train("--out=~/whole --steps=6 --batch=2 --accumulate=2 --lr=0.01 --save-every=3")?;
    fixture.run("--resume=~/whole/step-3 --out=~/resumed")?;
    assert_eq!(fixture.logged("whole", "loss")?[3..], fixture.logged("resumed", "loss")?);
    let file = |out: &str| fs::read(fixture.path(out).join("step-6/model.safetensors"));
    assert!(file("whole")? == file("resumed")?);

    assert_says(fixture.run("--resume=~/whole/step-3"), "step-6 is later than step 3");
    let losses = fixture.logged("whole", "loss")?;
    fs::remove_dir_all(fixture.path("whole/step-6"))?;
    fixture.run("--resume=~/whole/step-3")?;
    assert!(file("whole")? == file("resumed")? && fixture.logged("whole", "loss")? == losses);

    assert_says(fixture.run("--resume=~/whole/step-3 --lr=1"), "cannot be used with");
    assert_says(fixture.run("--resume=~/model"), "has no progress.json");
    fixture.write("text", &"red blue ".repeat(160))?;
    assert_says(fixture.run("--resume=~/whole/step-3 --out=~/other"), "has changed");
    Ok(())
}

#[test]
fn muon_learns_and_resumes_too() -> Result<()> {
    let fixture = Fixture::new(json!({"tie_word_embeddings": false, "num_hidden_layers": 1}))?;
    fixture.train("--out=~/whole --steps=4 --batch=2 --lr=0.03 --optimizer=muon --save-every=2")?;
    fixture.run("--resume=~/whole/step-2 --out=~/resumed")?;
    let losses = fixture.logged("whole", "loss")?;
    assert!(losses[3] < 0.8 * losses[0], "{losses:?}");
    assert_eq!(losses[2..], fixture.logged("resumed", "loss")?);
    Ok(())
}

#[test]
fn the_kernels_train_like_candles_operations() -> Result<()> {
    let fixture = Fixture::new(json!({"num_hidden_layers": 1}))?;
    let train = |out| fixture.train(&format!("--out=~/{out} --steps=3 --batch=1 --lr=0.02 --cpu"));
    train("composed")?;
    fusedstep_candle::layers::with_emulator(|| train("fused"))?;
    let (one, two) = (fixture.logged("composed", "loss")?, fixture.logged("fused", "loss")?);
    assert!(one.iter().zip(&two).all(|(a, b)| (a / b - 1.0).abs() < 0.01), "{one:?} {two:?}");
    Ok(())
}

#[test]
fn accumulated_batches_train_like_one_large_batch() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.train("--out=~/one --steps=3 --batch=4 --lr=0.01 --dtype=f32")?;
    fixture.train("--out=~/two --steps=3 --batch=2 --accumulate=2 --lr=0.01 --dtype=f32")?;
    let (one, two) = (fixture.logged("one", "loss")?, fixture.logged("two", "loss")?);
    assert!(
        one.len() == 3 && one.iter().zip(&two).all(|(a, b)| (a - b).abs() < 1e-4),
        "{one:?} {two:?}"
    );
    Ok(())
}

#[test]
fn shards_load_like_one_file() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.train("--out=~/whole --steps=1 --batch=1")?;
    let mut weight_map = HashMap::new();
    let mut tensors = fixture.weights("model")?;
    // Some tied models' files have the output layer too.
    tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    for (index, (name, tensor)) in tensors.into_iter().enumerate() {
        tensor.save_safetensors(&name, fixture.path(&format!("model/{index}.safetensors")))?;
        weight_map.insert(name, format!("{index}.safetensors"));
    }
    fs::remove_file(fixture.path("model/model.safetensors"))?;
    assert_says(fixture.train("--out=~/none"), "has no model.safetensors");
    fixture.write("model/model.safetensors.index.json", &json!({"weight_map": weight_map}))?;
    fixture.train("--out=~/shards --steps=1 --batch=1")?;
    assert_eq!(fixture.logged("whole", "loss")?, fixture.logged("shards", "loss")?);
    fs::remove_file(fixture.path("model/3.safetensors"))?;
    assert_says(fixture.train("--out=~/none"), "has no 3.safetensors");
    Ok(())
}

#[test]
fn what_is_not_supported_is_refused_by_name() -> Result<()> {
    let fixture = Fixture::new(json!({"tie_word_embeddings": false}))?;
    for (changes, words) in [
        (json!({"model_type": "gpt2"}), "`model_type` is \"gpt2\""),
        (json!({"attention_dropout": 0.1}), "`attention_dropout` is 0.1"),
        (json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`partial_rotary_factor`"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}), "`yarn`"),
        (json!({"model_type": "mistral", "sliding_window": 4}), "`--context` of at most 4"),
        (json!({"max_position_embeddings": 4}), "the model has 4 positions"),
        (json!({"hidden_act": "laplace"}), "`laplace`"),
        (json!({"vocab_size": 4}), "`vocab_size` is 4"),
        (json!({}), "`lm_head` is not the embedding"),
        (
            json!({"tie_word_embeddings": false, "mlp_bias": true}),
            "lack `model.layers.0.mlp.down_proj.bias`",
        ),
        (json!({"tie_word_embeddings": false, "num_hidden_layers": 1}), "have `model.layers.1."),
        (json!({"tie_word_embeddings": false, "head_dim": 16}), "q_proj.weight"),
    ] {
        fixture.write("model/config.json", &config(changes))?;
        assert_says(fixture.train("--out=~/out"), words);
    }
    Ok(())
}

#[test]
fn a_missing_file_or_a_short_text_is_named() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    assert_says(fixture.train("--lr=-1"), "`--lr` is -1");
    assert_says(fixture.run("--model=~/absent"), "neither a folder nor a name");
    assert_says(fixture.run("--model=~/model --context=8 --text=~/absent"), "cannot read");
    fixture.write("text", &"red ".repeat(17))?;
    assert_says(fixture.train("--out=~/out"), "too short: it has 17 tokens");
    fixture.write("text", &"red ".repeat(18))?;
    fixture.train("--out=~/out --steps=1 --batch=2")?;
    for file in ["tokenizer.json", "config.json"] {
        fs::remove_file(fixture.path("model").join(file))?;
        assert_says(fixture.train("--out=~/out"), &format!("has no {file}"));
    }
    Ok(())
}

/// The expected rates are those of transformers 5.17.
#[test]
fn rotary_scaling_is_read_from_old_and_new_configs() -> Result<()> {
    let llama3 = json!({
        "rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 128,
    });
    for (mut changes, expected) in [
        (json!({"rope_theta": 16}), [1.0, 0.5, 0.25, 0.125]),
        (json!({"rope_scaling": {"type": "linear", "factor": 2}}), [0.5, 0.05, 0.005, 0.0005]),
        (json!({"rope_parameters": llama3}), [1.0, 0.042_751_18, 0.00125, 0.000125]),
    ] {
        changes["head_dim"] = 8.into();
        let rates: Vec<_> = Config::parse(&config(changes), 8)?.rotary_rates().collect();
        assert!(rates.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-6), "{rates:?}");
    }
    Ok(())
}
