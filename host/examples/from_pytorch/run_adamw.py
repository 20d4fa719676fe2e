"""Trains with PyTorch's AdamW, saves a fusedstep checkpoint half way, and carries on.

It writes optimizer.safetensors, and in run.safetensors what main.rs needs to repeat the second
half: the parameters before and after it, each step's gradients and the last loss scale.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from export import save_adam, to_numpy

STEPS = 10
MAX_GRAD_NORM = 0.25


class Training:
    """An ordinary loop with loss scaling and clipping, on the CPU."""

    def __init__(self) -> None:
        layers = [torch.nn.Linear(16, 96), torch.nn.Tanh(), torch.nn.Linear(96, 4)]
        self.model = torch.nn.Sequential(*layers)
        self.params = dict(self.model.named_parameters())
        weights, biases = (
            [param for name, param in self.params.items() if name.endswith(kind)]
            for kind in ("weight", "bias")
        )
        groups = [
            {"name": "weights", "params": weights, "weight_decay": 0.1},
            {"name": "biases", "params": biases, "weight_decay": 0.0, "lr": 0.02},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=4)

    def snapshot(self, prefix: str) -> dict[str, np.ndarray]:
        return {f"{prefix}.{name}": to_numpy(param) for name, param in self.params.items()}

    def step(self) -> dict[str, np.ndarray]:
        """Returns the gradients as the backward pass left them: scaled, and not clipped."""
        x = torch.randn(32, 16)
        self.optimizer.zero_grad()
        self.scaler.scale((self.model(x) - x[:, :4].sin()).square().mean()).backward()
        grads = {name: to_numpy(param.grad) for name, param in self.params.items()}
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return grads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the two files are written")
    folder: Path = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    training = Training()
    for _ in range(STEPS):
        training.step()
    save_adam(
        training.optimizer,
        training.model.named_parameters(),
        folder / "optimizer.safetensors",
        scaler=training.scaler,
        max_grad_norm=MAX_GRAD_NORM,
    )

    run = training.snapshot("before")
    for step in range(STEPS):
        run |= {f"grad{step}.{name}": grad for name, grad in training.step().items()}
    run |= training.snapshot("after")
    run["scale"] = np.array([training.scaler.get_scale()], dtype=np.float32)
    save_file(run, str(folder / "run.safetensors"))
    print(f"PyTorch {torch.__version__} took {STEPS} steps, saved, and took {STEPS} more.")


if __name__ == "__main__":
    main()
