"""Causal attention in bfloat16, by two of PyTorch's back ends."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import layers
from .timing import Recorder

BACK_ENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}

# Our portable kernels are compared only with the back end that uses the same instructions.
COMPARISONS = (("cudnn", ""), ("flash2", ""), ("flash2", " portable"))

# The batch, the query heads, the key heads, the context and the head's width.
SHAPES = ((8, 9, 3, 1024, 64), (8, 12, 12, 1024, 64), (2, 32, 8, 4096, 128))


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (batch, position, head, width), as projections leave them, and so is the result."""
    is_grouped = q.shape != k.shape
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)
    return y.transpose(1, 2)


def run(recorder: Recorder, works: Sequence[str] | None, peers: Sequence[str]) -> None:
    """Times the rows whose "`op` `work`" contains one of `works`."""
    for batch, heads, key_heads, context, width in SHAPES:
        work = f"batch {batch} heads {heads}/{key_heads} context {context} head {width} causal"
        shapes = [(batch, context, count, width) for count in (heads, key_heads, key_heads)]
        for op, products in [("attention-forward", 2), ("attention-both", 7)]:
            flops = products * batch * heads * context * context * width
            for peer, suffix in COMPARISONS:
                inputs = partial(layers.normals, *shapes)
                row = layers.Row(op, f"{work} bfloat16{suffix}", inputs, attend, 0, flops)
                if peer in peers and row.is_among(works):
                    with sdpa_kernel(BACK_ENDS[peer]):
                        layers.measure(recorder, row, peer, attend)
        torch.cuda.empty_cache()
