//! Launches the kernels that every supported GPU runs.
//!
//! The functions have the conditions of [`Variant`](super::launch::Variant)'s methods.

use fusedstep_kernels::abi::{
    AttentionArgs, AttentionGradArgs, AttentionShape, AttentionTile, Format, PortableArgs,
};
use fusedstep_kernels::kernel::Kernel;

use super::kernels::{Kernels, kernels};
use super::order::order;
use crate::{Result, Stream};

fn kernels_for(
    format: Format,
    width: u32,
) -> Kernels<PortableArgs<AttentionArgs>, PortableArgs<AttentionGradArgs>> {
    match (width, format) {
        (32, Format::F16) => kernels!(attention_32_f16),
        (32, _) => kernels!(attention_32_bf16),
        (64, Format::F16) => kernels!(attention_64_f16),
        (64, _) => kernels!(attention_64_bf16),
        (_, Format::F16) => kernels!(attention_128_f16),
        (_, _) => kernels!(attention_128_bf16),
    }
}

pub unsafe fn forward(
    stream: &Stream,
    (format, width): (Format, u32),
    args: AttentionArgs,
) -> Result<()> {
    let ([tile, ..], shape) = (AttentionTile::for_width(width), args.shape);
    let grid = [shape.queries.div_ceil(tile.rows), shape.group];
    // SAFETY: the module's conditions.
    unsafe { launch(stream, (kernels_for(format, width).forward, args), (shape, width), grid) }
}

pub unsafe fn backward(
    stream: &Stream,
    (format, width): (Format, u32),
    args: AttentionGradArgs,
) -> Result<()> {
    let ([_, of_queries, of_keys], shape) = (AttentionTile::for_width(width), args.forward.shape);
    let kernels = kernels_for(format, width);
    let by_queries = [shape.queries.div_ceil(of_queries.rows), shape.group];
    let by_keys = [shape.keys.div_ceil(of_keys.rows), 1];
    // SAFETY: the module's conditions. The first kernel leaves the terms that the second reads, since
    // its tiles are whole steps of the second.
    unsafe {
        launch(stream, (kernels.query_grad, args), (shape, width), by_queries)?;
        if args.dk.is_present() || args.dv.is_present() {
            launch(stream, (kernels.key_grad, args), (shape, width), by_keys)?;
        }
    }
    Ok(())
}

/// Queues `kernel` with a block for each of `tiles` in `group` heads for each key head.
unsafe fn launch<Pass>(
    stream: &Stream,
    (kernel, pass): (&'static Kernel<PortableArgs<Pass>>, Pass),
    (shape, width): (AttentionShape, u32),
    [tiles, group]: [u32; 2],
) -> Result<()> {
    let order = order(&shape, width, tiles, group);
    // SAFETY: the module's conditions, and the order is for this grid.
    unsafe { stream.launch(kernel, order.len, PortableArgs { pass, order }) }
}
