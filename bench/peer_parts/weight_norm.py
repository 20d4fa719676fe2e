"""Weight norm, by PyTorch's fused kernels and by torch.compile."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from . import compile_for_many_shapes, type_name
from .timing import Recorder

# Each with the dimension that is kept.
SHAPES: list[tuple[tuple[int, ...], int]] = [
    ((8192, 8192), 0),
    ((8192, 8192), 1),
    ((1024, 1024, 11), 0),
    ((512, 512, 3, 3), 0),
    ((1 << 20, 64), 0),
    ((16, 1 << 22), 0),
    ((1024, 64, 128), 2),
]

Forward = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
Backward = Callable[[Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]


def normalise(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    norms = v.float().square().sum([i for i in range(v.dim()) if i != dim], keepdim=True).sqrt()
    return (v.float() * (g.float() / norms)).to(v.dtype), norms


def gradients(dw: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    s = (dw.float() * v.float()).sum([i for i in range(v.dim()) if i != dim], keepdim=True)
    dv = (g.float() / norms * (dw.float() - v.float() * (s / norms**2))).to(v.dtype)
    return dv, (s / norms).to(v.dtype)


def measure_shapes(recorder: Recorder, peer: str, forward: Forward, backward: Backward) -> None:
    for dtype, (shape, dim) in product((torch.float32, torch.float16), SHAPES):
        v, dw = torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
        g = torch.rand([k if i == dim else 1 for i, k in enumerate(shape)], dtype=dtype)
        _, norms = forward(v, g, dim)
        work, size = f"{shape} dim {dim} {type_name(dtype)}", v.numel() * v.element_size()
        for op, passes, case in [
            ("weight-norm-forward", 2, partial(forward, v, g, dim)),
            ("weight-norm-backward", 3, partial(backward, dw, v, g, norms, dim)),
        ]:
            recorder.measure(work, op, peer, case, least_bytes=passes * size, unroll=10)


def run(recorder: Recorder) -> None:
    backward = torch.ops.aten._weight_norm_interface_backward
    measure_shapes(recorder, "torch", torch._weight_norm_interface, backward)


def run_compiled(recorder: Recorder) -> None:
    """Takes minutes to compile."""
    compile_for_many_shapes()
    forward, backward = (torch.compile(f, dynamic=False) for f in (normalise, gradients))
    measure_shapes(recorder, "compile", forward, backward)
