"""Muon's step on the hidden matrices of three models. No peer finds the gradients' norm."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from . import compile_for_many_shapes, optional_module
from .timing import Recorder

# Rows, columns and the number of matrices, as in the Rust benchmark.
MODELS = {
    "smollm2-135m": [(576, 576, 60), (192, 576, 60), (1536, 576, 60), (576, 1536, 30)],
    "gpt2": [(2304, 768, 12), (768, 768, 12), (3072, 768, 12), (768, 3072, 12)],
    "llama-1b": [(2048, 2048, 32), (512, 2048, 32), (8192, 2048, 32), (2048, 8192, 16)],
}

# `stacked` batches the matrices of each shape, and `gram` is that with the gram-newton-schulz
# package under torch.compile.
PEERS = ("torch", "stacked", "gram")

LR = 1e-3

Iteration = Callable[[torch.Tensor], torch.Tensor]


def plain_iteration(u: torch.Tensor) -> torch.Tensor:
    """PyTorch's iteration, on a stack."""
    is_tall = u.shape[1] > u.shape[2]
    x = u.bfloat16().mT if is_tall else u.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if is_tall else x


def step_stack(
    iteration: Iteration, weight: torch.Tensor, grad: torch.Tensor, momentum: torch.Tensor
) -> None:
    momentum.lerp_(grad, 0.05)
    weight.mul_(1 - LR * 0.1).sub_(iteration(grad.lerp(momentum, 0.95)), alpha=LR)


def step_stacks(step: Callable[..., None], stacks: list[list[torch.Tensor]]) -> None:
    """The matrices were stacked beforehand, so a step copies nothing."""
    for stack in stacks:
        step(*stack)


def run(recorder: Recorder, work: str, peers: Sequence[str]) -> None:
    matrices = MODELS[work]
    flops = sum(5 * n * (4 * r * c * min(r, c) + 2 * min(r, c) ** 3) for r, c, n in matrices)
    stacks = [[torch.randn(n, r, c) * 0.02 for _ in range(3)] for r, c, n in matrices]
    measure = partial(recorder.measure, work, "muon", flops=flops)
    if "torch" in peers:
        params = [torch.nn.Parameter(matrix) for weights, _, _ in stacks for matrix in weights]
        for param in params:
            param.grad = torch.randn_like(param) * 0.01
        measure("torch", torch.optim.Muon(params, lr=LR).step)
    if "stacked" in peers:
        measure("stacked", partial(step_stacks, partial(step_stack, plain_iteration), stacks))
    if "gram" in peers and (package := optional_module("gram_newton_schulz")):
        compile_for_many_shapes()
        # On cuBLAS, because the package's own symmetric kernels need quack.
        iteration = package.GramNewtonSchulz(ns_use_kernels=False, compile_kwargs=None)
        step = partial(torch.compile(step_stack, dynamic=False), iteration)
        measure("gram", partial(step_stacks, step, stacks))
