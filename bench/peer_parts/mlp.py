"""A multi-layer perceptron with biases."""

import re
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor

from . import optional_module
from .timing import Recorder, Run

# src/mlp.rs has the same two lists.
PARTS = {
    "mlp": [
        "[480, 1024, 1024, 512, 256, 1] batch 1024 float16",
        "[480, 1024, 1024, 512, 256, 1] batch 32768 float16",
        "[64, 64, 64, 64, 16] batch 1048576 float16",
        "[4096, 4096, 4096] batch 8192 float16",
        "[480, 1024, 1024, 512, 256, 1] batch 1024 float32",
    ],
    "mlp_more": [
        "[1024, 1] batch 32768 float16",
        "[1024, 1] batch 32768 float32",
        "[65536, 1] batch 64 float16",
        "[128, 128, 128, 128] batch 262144 float16",
        "[32, 64, 64, 16] batch 262144 float16",
        "[1024, 4096, 1024] batch 8192 bfloat16",
        "[1024, 4096, 1024] batch 8192 float16 gelu",
        "[480, 1024, 1024, 512, 256, 1] batch 8192 float32 tf32",
        "[479, 1023, 1021, 509, 255, 3] batch 8191 float16",
        "[480, 1024, 1024, 512, 256, 1] batch 32768 float16 portable",
        "[4096, 4096, 4096] batch 8192 float16 portable",
    ],
}

TYPES = ("float16", "bfloat16", "float32")
# The last two choose among fusedstep's kernels, and change nothing here.
OPTIONS = ("gelu", "tf32", "portable", "unfused")


@dataclass
class Work:
    sizes: list[int]
    batch: int
    dtype: str
    options: list[str]

    def __str__(self) -> str:
        return " ".join([f"{self.sizes} batch {self.batch} {self.dtype}", *self.options])


def parse_work(text: str) -> Work:
    """Reads a name like those above. Any punctuation separates its words."""
    words = re.findall(r"[^\W_]+", text)
    end = words.index("batch")
    batch, dtype, *options = words[end + 1 :]
    if end < 2 or dtype not in TYPES or any(option not in OPTIONS for option in options):
        raise ValueError(text)
    return Work([int(size) for size in words[:end]], int(batch), dtype, options)


class ReluNetwork:
    def __init__(self, work: Work) -> None:
        sizes, batch, dtype = work.sizes, work.batch, getattr(torch, work.dtype)
        self.x = torch.randn(batch, sizes[0], dtype=dtype, requires_grad=True)
        self.weights = [torch.randn(o, i, dtype=dtype) * (2 / i) ** 0.5 for i, o in pairwise(sizes)]
        self.biases = [torch.randn(o, dtype=dtype) * 0.1 for o in sizes[1:]]
        self.dy = torch.randn(batch, sizes[-1], dtype=dtype)

    def layer(self, x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and what `dz` needs. This is cuBLASLt with its bias and ReLU epilogue."""
        y = torch._addmm_activation(b, x, w.t())
        return y, y

    def dz(self, dy: Tensor, saved: Tensor) -> Tensor:
        return torch.ops.aten.threshold_backward(dy, saved, 0)

    def forward(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's input, and what it saved."""
        x, kept = self.x, []
        for w, b in zip(self.weights, self.biases, strict=True):
            y, saved = self.layer(x, w, b)
            kept.append((x, saved))
            x = y
        return kept

    def infer(self) -> Tensor:
        x = self.x
        for w, b in zip(self.weights, self.biases, strict=True):
            x, _ = self.layer(x, w, b)
        return x

    def both(self) -> None:
        d = self.dy
        for (x, saved), w in zip(reversed(self.forward()), reversed(self.weights), strict=True):
            d = self.dz(d, saved)
            _ = d.t() @ x, d.sum(0)
            d = d @ w

    def in_apex(self, apex: ModuleType) -> tuple[Run, Run]:
        """Apex's `forward` and `both`."""
        args = [self.x, *self.weights, *self.biases]
        return (
            lambda: apex.forward(1, 1, args),
            lambda: apex.backward(1, 1, self.dy, apex.forward(1, 1, args), args),
        )


class GeluNetwork(ReluNetwork):
    """The GELU epilogue that PyTorch offers keeps nothing for a backward pass, so it is unused."""

    def layer(self, x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        z = torch.addmm(b, x, w.t())
        return torch.nn.functional.gelu(z), z

    def dz(self, dy: Tensor, saved: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward(dy, saved)


def run(recorder: Recorder, work: Work) -> None:
    gelu = "gelu" in work.options
    network = GeluNetwork(work) if gelu else ReluNetwork(work)
    flops = 2 * work.batch * sum(w.numel() for w in network.weights)
    peers: dict[str, tuple[Run, Run]] = {"torch": (network.forward, network.both)}
    apex = optional_module("mlp_cuda")
    if apex and not gelu and work.dtype != "bfloat16":
        peers["apex"] = network.in_apex(apex)
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in work.options
    with torch.no_grad():
        for peer, (forward, both) in peers.items():
            recorder.measure(str(work), "mlp-forward", peer, forward, flops=flops, unroll=4)
            recorder.measure(str(work), "mlp-both", peer, both, flops=3 * flops, unroll=4)
        recorder.measure(str(work), "mlp-inference", "torch", network.infer, flops=flops, unroll=4)
    torch.backends.cuda.matmul.allow_tf32 = False
