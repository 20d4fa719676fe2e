//! The transformer layers, in `bf16`, on the shapes that `peer_parts` gives their peers.

mod attention;
mod element_wise;
mod linear;
mod losses;
mod rig;
mod rows;

use anyhow::Result;

use self::rig::Rig;
use crate::timer::Timer;

pub fn run(timer: &mut Timer<'_>) -> Result<()> {
    let rig = &mut Rig::new(timer)?;
    rows::cross_entropy(rig)?;
    losses::pointwise(rig)?;
    rows::norms(rig)?;
    rows::softmax(rig)?;
    linear::linear_cross_entropy(rig)?;
    attention::attention(rig)?;
    element_wise::rotary(rig)?;
    element_wise::gated(rig)?;
    element_wise::embedding(rig)
}
