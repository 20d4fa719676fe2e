"""A multi-layer perceptron with bias and ReLU."""

from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor

from . import apex_extension, type_name
from .timing import Recorder, Run

DLRM = [480, 1024, 1024, 512, 256, 1]

# Layer sizes, batch and type.
NETWORKS = [
    (DLRM, 1024, torch.half),
    (DLRM, 32768, torch.half),
    ([64, 64, 64, 64, 16], 1 << 20, torch.half),
    ([4096, 4096, 4096], 8192, torch.half),
    (DLRM, 1024, torch.float),
]


class Network:
    def __init__(self, sizes: list[int], batch: int, dtype: torch.dtype) -> None:
        self.x = torch.randn(batch, sizes[0], dtype=dtype, requires_grad=True)
        self.weights = [torch.randn(o, i, dtype=dtype) * (2 / i) ** 0.5 for i, o in pairwise(sizes)]
        self.biases = [torch.randn(o, dtype=dtype) * 0.1 for o in sizes[1:]]
        self.dy = torch.randn(batch, sizes[-1], dtype=dtype)

    def forward(self) -> list[Tensor]:
        """cuBLASLt with its bias and ReLU epilogue."""
        outputs = [self.x]
        for w, b in zip(self.weights, self.biases, strict=True):
            outputs.append(torch._addmm_activation(b, outputs[-1], w.t()))
        return outputs

    def both(self) -> None:
        outputs, d = self.forward(), self.dy
        for layer in reversed(range(len(self.weights))):
            d = torch.ops.aten.threshold_backward(d, outputs[layer + 1], 0)
            _ = d.t() @ outputs[layer], d.sum(0)
            d = d @ self.weights[layer]

    def in_apex(self, apex: ModuleType) -> tuple[Run, Run]:
        """Apex's `forward` and `both`."""
        args = [self.x, *self.weights, *self.biases]
        return (
            lambda: apex.forward(1, 1, args),
            lambda: apex.backward(1, 1, self.dy, apex.forward(1, 1, args), args),
        )


def run(recorder: Recorder) -> None:
    apex = apex_extension("mlp_cuda")
    for sizes, batch, dtype in NETWORKS:
        network = Network(sizes, batch, dtype)
        work = f"{sizes} batch {batch} {type_name(dtype)}"
        flops = 2 * batch * sum(w.numel() for w in network.weights)
        peers: dict[str, tuple[Run, Run]] = {"torch": (network.forward, network.both)}
        if apex:
            peers["apex"] = network.in_apex(apex)
        with torch.no_grad():
            for peer, (forward, both) in peers.items():
                recorder.measure(work, "mlp-forward", peer, forward, flops=flops, unroll=4)
                recorder.measure(work, "mlp-both", peer, both, flops=3 * flops, unroll=4)
