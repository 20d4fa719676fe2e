#!/usr/bin/env python3
"""Prints how far fusedstep's and PyTorch's Muon directions are from float64, as a Markdown table.

Each figure is the norm of the error over that of the exact direction. It fails if any of
fusedstep's is greater than PyTorch's.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch

SHAPES = ((256, 1024), (1536, 576), (2048, 2048), (2048, 8192))
OURS = ("Gram", "Plain", "Gram, portable")
A, B, C = 3.4445, -4.7750, 2.0315


def inputs(rows: int, columns: int) -> dict[str, torch.Tensor]:
    """Matrices with random singular vectors, named after their singular values."""
    order = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(n, order))[0] for n in (rows, columns))
    index = torch.arange(order)
    spectra = {
        "1/i": 1 / (index + 1),
        "Geometric, to 1e-4": 1e-4 ** (index / (order - 1)),
        "Rank 4": index < 4,
        "Rank 1": index < 1,
    }
    shaped = {name: (left * values) @ right.T for name, values in spectra.items()}
    return {"Gaussian": torch.randn(rows, columns), **shaped}


def exact_step(grad: torch.Tensor) -> torch.Tensor:
    """A first step from zeros, without momentum and at a rate of 1."""
    rows, columns = grad.shape
    x = (grad.T if rows > columns else grad).double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = A * x + (B * gram + C * gram @ gram) @ x
    return -(max(1, rows / columns) ** 0.5) * (x.T if rows > columns else x)


def pytorch_step(grad: torch.Tensor) -> torch.Tensor:
    weight = torch.nn.Parameter(torch.zeros_like(grad))
    weight.grad = grad.clone()
    torch.optim.Muon([weight], lr=1, momentum=0).step()
    return weight.detach()


def our_steps(program: Path, grads: torch.Tensor) -> torch.Tensor:
    """For each matrix of the stack, its step in each of our forms."""
    with tempfile.NamedTemporaryFile() as file:
        grads.cpu().numpy().tofile(file.name)
        subprocess.run([program.resolve(), file.name, *map(str, grads.shape)], check=True)
        size = len(OURS) * grads.numel()
        steps = torch.from_file(file.name, size=size, dtype=torch.float32, device="cpu").cuda()
    return steps.view(len(OURS), *grads.shape).transpose(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the benchmark's `orthogonalise`")
    program = parser.parse_args().program
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(f"| Shape | Singular values | PyTorch | {' | '.join(OURS)} |")
    print("| --- " * (3 + len(OURS)) + "|")
    worse = 0
    for rows, columns in SHAPES:
        grads = inputs(rows, columns)
        steps = our_steps(program, torch.stack(list(grads.values())))
        for (name, grad), ours in zip(grads.items(), steps, strict=True):
            exact = exact_step(grad)
            errors = [float((s - exact).norm() / exact.norm()) for s in (pytorch_step(grad), *ours)]
            worse += sum(not error <= errors[0] for error in errors)
            cells = " | ".join(f"{error:.2g}" for error in errors)
            print(f"| {rows} x {columns} | {name} | {cells} |", flush=True)
    if worse:
        raise SystemExit(
            f"error: {worse} of the directions are further from float64 than PyTorch's"
        )


if __name__ == "__main__":
    main()
