//! The usual division of a model between Muon and AdamW.

use std::collections::BTreeSet;

use crate::{Error, Result};

/// A model's named parameters, as [`split_for_muon`] divides them.
#[derive(Debug)]
#[non_exhaustive]
pub struct MuonSplit<T> {
    /// The hidden matrices, for a group named `muon`.
    pub muon: Vec<(String, T)>,
    /// The vectors and the outer layers, for a group named `adamw`.
    pub adamw: Vec<(String, T)>,
}

/// Divides named parameters as [`muon_with_adamw`](crate::OptimizerBuilder::muon_with_adamw) does,
/// given a function for their shapes.
///
/// # Errors
/// [`Error::UnknownName`] for one of `outer_layers` that no parameter has in its name.
pub fn split_for_muon<T>(
    params: impl IntoIterator<Item = (String, T)>,
    shape: impl Fn(&T) -> Option<Vec<usize>>,
    outer_layers: &[&str],
) -> Result<MuonSplit<T>> {
    let mut unseen = BTreeSet::from_iter(outer_layers);
    let (adamw, muon) = params.into_iter().partition(|(name, param)| {
        let dotted = format!(".{name}.");
        let layers = outer_layers.iter().filter(|layer| dotted.contains(&format!(".{layer}.")));
        let is_outer = layers.map(|layer| unseen.remove(layer)).count() != 0;
        // One without a shape goes to Muon, which refuses it.
        is_outer || shape(param).is_some_and(|sizes| sizes.iter().filter(|&&n| n > 1).count() < 2)
    });
    match unseen.first() {
        Some(&&name) => Err(Error::UnknownName { kind: "layer", name: name.into() }),
        None => Ok(MuonSplit { muon, adamw }),
    }
}
