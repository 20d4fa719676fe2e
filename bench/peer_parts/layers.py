"""The transformer layers in bfloat16, by PyTorch, torch.compile and Liger."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import compile_for_many_shapes, optional_module
from .timing import Recorder

PEERS = ("torch", "liger", "compile")
TOKENS = 16_384
EPSILON = 1e-5

Function = Callable[..., Tensor]

normal = partial(torch.randn, dtype=torch.bfloat16)


@dataclass
class Row:
    """One operation on one shape. It includes the backward pass if `op` ends in `-both`."""

    op: str
    work: str
    # Every bfloat16 input gets a gradient.
    make_inputs: Callable[[], Sequence[Tensor]]
    function: Function
    # The least that it must move.
    elements: int
    flops: int = 0
    # The same function, given the module `liger_kernel.ops` before the inputs.
    liger: Function | None = None

    def is_among(self, works: Sequence[str] | None) -> bool:
        return not works or any(work in f"{self.op} {self.work}" for work in works)


def normals(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [normal(shape) for shape in shapes]


def with_labels(classes: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    """A weight, if there is one, is small enough to keep the logits moderate."""
    x, *weights = normals(*shapes)
    return [x, *(0.02 * weight for weight in weights), torch.randint(classes, x.shape[:1])]


def norms() -> Iterator[Row]:
    for rows, width in [(32_768, 576), (16_384, 4096), (524_288, 128)]:
        work, elements = f"{rows}x{width} bfloat16", 5 * rows * width
        yield Row(
            "rms-norm-both",
            work,
            partial(normals, (rows, width), (width,)),
            lambda x, w: functional.rms_norm(x, w.shape, w, EPSILON),
            elements,
            liger=lambda ops, x, w: ops.LigerRMSNormFunction.apply(
                x, w, EPSILON, 0.0, "llama", False
            ),
        )
        yield Row(
            "layer-norm-both",
            work,
            partial(normals, (rows, width), (width,), (width,)),
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPSILON),
            elements,
            liger=lambda ops, x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, EPSILON),
        )


def losses() -> Iterator[Row]:
    """Liger's losses wait for the device, so a graph cannot time them."""
    for rows, classes in [(8192, 49_152), (8192, 50_257), (4096, 128_256), (131_072, 1000)]:
        yield Row(
            "cross-entropy-both",
            f"{rows}x{classes} bfloat16",
            partial(with_labels, classes, (rows, classes)),
            lambda logits, labels: functional.cross_entropy(logits.float(), labels),
            2 * rows * classes,
            liger=lambda ops, *inputs: ops.LigerCrossEntropyFunction.apply(*inputs, None)[0],
        )
    for rows, width, classes in [(16_384, 576, 49_152), (8192, 2048, 128_256)]:
        yield Row(
            "linear-cross-entropy-both",
            f"{rows}x{width}x{classes} bfloat16",
            partial(with_labels, classes, (rows, width), (classes, width)),
            lambda x, w, labels: functional.cross_entropy(functional.linear(x, w).float(), labels),
            0,
            flops=6 * rows * width * classes,
        )


def with_targets(rows: int, width: int) -> list[Tensor]:
    return [normal(rows, width), torch.randint(2, (rows, width), dtype=torch.float32)]


def pointwise_losses() -> Iterator[Row]:
    kinds: dict[str, Function] = {
        "mse": lambda z, t: functional.mse_loss(z.float(), t),
        "huber": lambda z, t: functional.huber_loss(z.float(), t),
        "bce": lambda z, t: functional.binary_cross_entropy_with_logits(z.float(), t),
    }
    for kind, function in kinds.items():
        for rows, width in [(32_768, 1), (1_048_576, 16)]:
            work, inputs = f"{rows}x{width} bfloat16 {kind}", partial(with_targets, rows, width)
            yield Row("pointwise-loss-both", work, inputs, function, 4 * rows * width)


def softmaxes() -> Iterator[Row]:
    for rows, width in [(65_536, 1024), (16_384, 4096)]:
        yield Row(
            "softmax-both",
            f"{rows}x{width} bfloat16",
            partial(normals, (rows, width)),
            lambda x: torch.softmax(x, -1),
            5 * rows * width,
            liger=lambda ops, x: ops.LigerSoftmaxFunction.apply(x),
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    pairs, axis = (x.unflatten(-1, (-1, 2)), -1) if interleaved else (x.unflatten(-1, (2, -1)), -2)
    u, v = pairs.unbind(axis)
    return torch.stack([u * cos - v * sin, u * sin + v * cos], axis).flatten(-2).to(x.dtype)


def rotary_inputs(positions: int, heads: int, width: int, *, heads_first: bool) -> list[Tensor]:
    axes = (heads, positions) if heads_first else (positions, heads)
    angles = torch.randn((positions, width // 2) if heads_first else (positions, 1, width // 2))
    return [normal(TOKENS // positions, *axes, width), angles.cos(), angles.sin()]


def rotaries() -> Iterator[Row]:
    kinds = ["", " interleaved", " heads first"]
    for positions, heads, width, kind in [*((4096, 32, 128, k) for k in kinds), (1024, 9, 64, "")]:
        yield Row(
            "rotary-both",
            f"{TOKENS}x{heads * width} bfloat16{kind}",
            partial(rotary_inputs, positions, heads, width, heads_first=kind == " heads first"),
            partial(rotate, interleaved=kind == " interleaved"),
            4 * TOKENS * heads * width,
        )


def gates() -> Iterator[Row]:
    kinds: dict[str, tuple[Function, Function | None]] = {
        "silu": (
            lambda gate, up: functional.silu(gate) * up,
            lambda ops, gate, up: ops.LigerSiLUMulFunction.apply(gate, up),
        ),
        "gelu": (lambda gate, up: functional.gelu(gate) * up, None),
        "gelu_tanh": (
            lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
            lambda ops, gate, up: ops.LigerGELUMulFunction.apply(gate, up),
        ),
    }
    for width, kind in [*((4096, kind) for kind in kinds), (1536, "silu")]:
        work, (function, liger) = f"{TOKENS}x{width} bfloat16 {kind}", kinds[kind]
        inputs = partial(normals, (TOKENS, width), (TOKENS, width))
        for op, passes in [("gated-forward", 3), ("gated-both", 8)]:
            yield Row(op, work, inputs, function, passes * TOKENS * width, liger=liger)


def embedding_inputs(rows: int, width: int, *, skewed: bool) -> list[Tensor]:
    ids = torch.randint(rows, (TOKENS,))
    if skewed:
        ids[::2] = 0
    return [ids, normal(rows, width)]


def embeddings() -> Iterator[Row]:
    for rows, width, skewed in [(49_152, 576, False), (49_152, 576, True), (128_256, 2048, True)]:
        work = f"{TOKENS} of {rows}x{width} bfloat16{' skewed' if skewed else ''}"
        inputs = partial(embedding_inputs, rows, width, skewed=skewed)
        yield Row("embedding-forward", work, inputs, functional.embedding, 2 * TOKENS * width)
        yield Row("embedding-both", work, inputs, functional.embedding, (3 * TOKENS + rows) * width)


def measure(recorder: Recorder, row: Row, peer: str, function: Function) -> None:
    inputs, dy = row.make_inputs(), list[Tensor]()

    def both() -> object:
        leaves = [x.detach().requires_grad_(x.dtype == torch.bfloat16) for x in inputs]
        y = function(*leaves)
        if not dy:
            dy.append(torch.randn_like(y) if y.dim() else torch.ones_like(y))
        return torch.autograd.grad(y, [x for x in leaves if x.requires_grad], dy)

    is_loss = "cross-entropy" in row.op
    recorder.measure(
        row.work,
        row.op,
        peer,
        both if row.op.endswith("-both") else partial(function, *inputs),
        least_bytes=2 * row.elements,
        flops=row.flops,
        unroll=1 if is_loss else 4,
        capture=not (is_loss and peer == "liger"),
    )


def run(recorder: Recorder, works: Sequence[str] | None, peers: Sequence[str]) -> None:
    """Times the rows whose "`op` `work`" contains one of `works`. Compiling takes seconds a row."""
    compile_for_many_shapes()
    liger: Any = optional_module("liger_kernel.ops") if "liger" in peers else None
    for family in (norms, losses, pointwise_losses, softmaxes, rotaries, gates, embeddings):
        for row in family():
            if not row.is_among(works):
                continue
            if "torch" in peers:
                measure(recorder, row, "torch", row.function)
            if liger and row.liger:
                measure(recorder, row, "liger", partial(row.liger, liger))
            if "compile" in peers:
                measure(recorder, row, "compile", torch.compile(row.function, dynamic=False))
            torch.cuda.empty_cache()
