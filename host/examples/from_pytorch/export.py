"""Writes the state of PyTorch's Adam or AdamW as a fusedstep checkpoint (docs/checkpoints.md)."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file


def save_adam(
    optimizer: torch.optim.Adam | torch.optim.AdamW,
    named_parameters: Iterable[tuple[str, torch.Tensor]],
    path: Path,
    *,
    scaler: torch.amp.GradScaler | None = None,
    max_grad_norm: float | None = None,
) -> None:
    """Saves what `Optimizer<Adam>::load` reads. Call it between steps.

    A group is named by its "name" entry, or else "group0", "group1" and so on. `max_grad_norm`
    is what the training loop passes to `clip_grad_norm_`.
    """
    names = {param: name for name, param in named_parameters}
    tensors: dict[str, np.ndarray] = {}
    groups, applied_steps = [], 0
    for index, group in enumerate(optimizer.param_groups):
        groups.append(
            {
                "name": group.get("name", f"group{index}"),
                "settings": _settings(group, isinstance(optimizer, torch.optim.AdamW)),
                "params": [names[param] for param in group["params"]],
            }
        )
        for param in group["params"]:
            state = _state(param, optimizer.state.get(param, {}), group["amsgrad"])
            tensors |= {f"state.{names[param]}.{key}": value for key, value in state.items()}
            applied_steps = max(applied_steps, int(state["step"]))
    record = {
        "algorithm": "Adam",
        "groups": groups,
        "max_grad_norm": max_grad_norm,
        "applied_steps": applied_steps,
        "skipped_steps": 0,
        "scaler": _scaler(scaler.state_dict()) if scaler and scaler.is_enabled() else None,
    }
    _write(path, json.dumps(record), tensors)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A row-major f32 copy on the host."""
    return tensor.detach().cpu().float().numpy().copy(order="C")


def _settings(group: dict[str, Any], is_adamw: bool) -> dict[str, object]:
    decoupled = is_adamw or group.get("decoupled_weight_decay", False)
    return {
        "lr": float(group["lr"]),
        "betas": [float(beta) for beta in group["betas"]],
        "epsilon": group["eps"],
        "weight_decay": {"decoupled" if decoupled else "l2": group["weight_decay"]},
        "bias_correction": True,
        "amsgrad": group["amsgrad"],
        "maximize": group["maximize"],
    }


def _state(param: torch.Tensor, state: dict[str, Any], amsgrad: bool) -> dict[str, np.ndarray]:
    """PyTorch keeps no state for a parameter until its first gradient, and no master weights."""
    tensors = {"step": np.array(int(state.get("step", 0)), dtype=np.int64)}
    for key in ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]:
        tensors[key] = to_numpy(state[key] if state else torch.zeros_like(param))
    if param.dtype in (torch.float16, torch.bfloat16):
        tensors["master"] = to_numpy(param)
    return tensors


def _scaler(state: dict[str, Any]) -> dict[str, object]:
    shared = ("scale", "growth_factor", "backoff_factor", "growth_interval")
    return {key: state[key] for key in shared} | {
        "hysteresis": 1,
        "floor": 2.0**-126,
        "growth_tracker": state["_growth_tracker"],
        "hysteresis_tracker": 1,
        "found_inf": False,
    }


def _write(path: Path, record: str, tensors: dict[str, np.ndarray]) -> None:
    checksum = zlib.crc32(record.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode() + tensors[name].tobytes(), checksum)
    metadata = {"format": "fusedstep-optimizer", "version": "1", "record": record}
    save_file(tensors, str(path), metadata | {"checksum": f"{checksum:08x}"})
