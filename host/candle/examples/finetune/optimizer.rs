//! The optimizer and its groups.

use anyhow::Result;
use candle_core::Device;
use fusedstep_candle::{Adam, AdjustLr, AnyAlgorithm, Muon, WeightDecay};

use crate::options::{Algorithm, Recipe};
use crate::weights::Weights;

pub type Optimizer = fusedstep_candle::Optimizer<AnyAlgorithm>;

/// With clipping. A step fails if any variable has no gradient.
pub fn build(recipe: &Recipe, weights: &Weights, device: &Device) -> Result<Optimizer> {
    let &Recipe { lr, weight_decay, clip, .. } = recipe;
    let adamw = |decay| Adam::adamw(lr).weight_decay(WeightDecay::Decoupled(decay));
    let (matrices, vectors): (Vec<_>, Vec<_>) =
        weights.vars.clone().into_iter().partition(|(_, var)| var.rank() > 1);

    let builder = Optimizer::builder(device).strict().group("vectors", adamw(0.0).into(), vectors);
    let builder = match recipe.optimizer {
        Algorithm::Adamw => builder.group("matrices", adamw(weight_decay).into(), matrices),
        Algorithm::Muon => {
            // Scaled so that the same rate suits both algorithms.
            let muon = Muon::new(lr).weight_decay(weight_decay).adjust_lr(AdjustLr::MatchRmsAdamw);
            let is_tied = !weights.vars.contains_key("lm_head.weight");
            let outer: &[_] =
                if is_tied { &["embed_tokens"] } else { &["embed_tokens", "lm_head"] };
            builder.muon_with_adamw(muon, adamw(weight_decay), matrices, outer)
        }
    };
    Ok(builder.build_with(|options| options.clip_global_norm(clip))?)
}
