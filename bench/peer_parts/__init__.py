"""The work that peers.py times, one module for each family of kernels."""

import importlib
from types import ModuleType

import torch


def optional_module(name: str) -> ModuleType | None:
    """A peer's module, such as one of Apex's, if it is installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compile_for_many_shapes() -> None:
    """Keeps torch.compile from silently running eagerly after its first few shapes."""
    torch._dynamo.config.recompile_limit = 64
