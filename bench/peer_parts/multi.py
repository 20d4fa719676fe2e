"""Multi-tensor operations and whole mixed-precision steps."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from . import compile_for_many_shapes, optional_module
from .timing import Recorder, Run

# The least bytes that each operation must move for one element.
BYTES_PER_ELEMENT = {
    "l2norm-f16": 2,
    "l2norm": 4,
    "unscale": 8,
    "axpby": 12,
    "sgd": 20,
    "adagrad": 20,
    "novograd": 24,
    "adam": 28,
    "amp-step-f16": 30,
    "amp-step-f32": 32,
    "lamb": 44,
}

APEX_CHUNK = 65536

# An operation, a peer, and what to time.
Case = tuple[str, str, Run]


class Tensors:
    """One model's gradients, parameters, moments and scalars, which every case shares."""

    def __init__(self, lengths: list[int]) -> None:
        self.g, self.p, self.m, self.v = (
            [torch.rand(k) * 0.1 + 1e-3 for k in lengths] for _ in range(4)
        )
        self.g16 = [t.half() for t in self.g]
        self.p16 = [t.half() for t in self.p]
        self.flag = torch.zeros(1, dtype=torch.int32)
        self.found = torch.zeros(())
        self.one = torch.ones(())
        self.lr = torch.tensor(1e-3)
        self.step = torch.ones(1, dtype=torch.int32)
        self.tracker = torch.zeros(1, dtype=torch.int32)
        self.hysteresis = torch.ones(1, dtype=torch.int32)
        self.scale = torch.ones(())
        self.steps = [torch.ones(()) for _ in lengths]


def clip_factor(norm: Tensor) -> Tensor:
    return (1.0 / (norm + 1e-6)).clamp(max=1.0)


def torch_norm(t: Tensors) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(t.g)))


def torch_unscale(t: Tensors) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_(t.g, t.found, t.one)


def torch_sgd(t: Tensors) -> None:
    torch._fused_sgd_(
        t.p,
        t.g,
        t.m,
        weight_decay=0.01,
        momentum=0.9,
        lr=1e-3,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )


def torch_adamw(t: Tensors, found: Tensor | None = None, grad_scale: Tensor | None = None) -> None:
    torch._fused_adamw_(
        t.p,
        t.g,
        t.m,
        t.v,
        [],
        t.steps,
        lr=t.lr,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.01,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
        grad_scale=grad_scale,
        found_inf=found,
    )


def torch_step_and_update(t: Tensors, found: Tensor, grad_scale: Tensor | None = None) -> None:
    """The kernels behind GradScaler.step and update."""
    torch._foreach_add_(t.steps, 1)
    torch_adamw(t, found, grad_scale)
    torch._foreach_sub_(t.steps, [found] * len(t.steps))
    torch._amp_update_scale_(t.scale, t.tracker, found, 2.0, 0.5, 2000)


def torch_amp_step(t: Tensors) -> None:
    """The kernels behind GradScaler.unscale_, clip_grad_norm_, step and update."""
    torch_unscale(t)
    torch._foreach_mul_(t.g, clip_factor(torch_norm(t)))
    torch_step_and_update(t, t.found)


def torch_lean_step(t: Tensors) -> None:
    """Hand-composed: the norm finds overflow, and Adam divides by scale and clip."""
    total = torch_norm(t)
    torch_step_and_update(t, (~total.isfinite()).float(), (total + 1e-6).clamp(min=1.0))


def torch_cases(t: Tensors) -> list[Case]:
    return [
        ("amp-step-f32", "torch-lean", lambda: torch_lean_step(t)),
        ("unscale", "torch", lambda: torch_unscale(t)),
        ("l2norm", "torch", lambda: torch_norm(t)),
        ("sgd", "torch", lambda: torch_sgd(t)),
        ("adam", "torch", lambda: torch_adamw(t)),
        ("amp-step-f32", "torch", lambda: torch_amp_step(t)),
    ]


def apex_amp_step(
    apex: ModuleType, t: Tensors, adam: Callable[..., None], lists: list[list[Tensor]]
) -> None:
    """The fewest passes that Apex's kernels allow. The gradients are the first list."""
    t.flag.zero_()
    total, _ = apex.multi_tensor_unscale_l2norm(APEX_CHUNK, t.flag, lists[:1], t.one, False)
    t.step.add_(1 - t.flag)
    adam(APEX_CHUNK, t.flag, lists, t.lr, 0.9, 0.999, 1e-8, t.step, 1, 1, 0.01, clip_factor(total))
    found = t.flag.float()
    apex.update_scale_hysteresis(t.scale, t.tracker, t.hysteresis, found, 2.0, 0.5, 2000, 1)


def apex_lamb(apex: ModuleType, t: Tensors) -> None:
    total, _ = apex.multi_tensor_l2norm(APEX_CHUNK, t.flag, [t.g], False)
    settings = (1e-3, 0.9, 0.999, 1e-6, 5, 1, 0.01, 1, 1, total, 1.0, False)
    apex.multi_tensor_lamb(APEX_CHUNK, t.flag, [t.g, t.p, t.m, t.v], *settings)


def apex_cases(apex: ModuleType, t: Tensors) -> list[Case]:
    def call(name: str, lists: list[list[Tensor]], *settings: object) -> Run:
        kernel = getattr(apex, f"multi_tensor_{name}")
        return lambda: kernel(APEX_CHUNK, t.flag, lists, *settings)

    def amp_step(name: str, lists: list[list[Tensor]]) -> Run:
        return lambda: apex_amp_step(apex, t, getattr(apex, f"multi_tensor_{name}"), lists)

    g, p, m, v, norms = t.g, t.p, t.m, t.v, torch.ones(len(t.g))
    runs = {
        "unscale": call("scale", [g, g], 1.0),
        "axpby": call("axpby", [g, p, m], 0.5, 0.5, -1),
        "l2norm": call("l2norm", [g], True),
        "l2norm-f16": call("l2norm", [t.g16], True),
        "sgd": call("sgd", [g, p, m], 0.01, 0.9, 0.0, 1e-3, False, False, False, 1.0),
        "adam": call("adam", [g, p, m, v], 1e-3, 0.9, 0.999, 1e-8, 5, 1, 1, 0.01),
        "adagrad": call("adagrad", [g, p, v], 1e-3, 1e-10, 0, 0.01),
        "novograd": call("novograd", [g, p, m], norms, 1e-3, 0.9, 0.98, 1e-8, 5, 1, 0.01, 1, 1, 2),
        "amp-step-f32": amp_step("adam_capturable", [g, p, m, v]),
        "amp-step-f16": amp_step("adam_capturable_master", [t.g16, t.p16, m, v, p]),
        "lamb": lambda: apex_lamb(apex, t),
    }
    return [(op, "apex", run) for op, run in runs.items()]


def run(recorder: Recorder, work: str, lengths: list[int]) -> None:
    tensors, elements = Tensors(lengths), sum(lengths)
    cases = torch_cases(tensors)
    if apex := optional_module("amp_C"):
        cases += apex_cases(apex, tensors)
    unroll = 1 if elements > 2e8 else 4
    for op, peer, case in cases:
        least_bytes = BYTES_PER_ELEMENT[op] * elements
        recorder.measure(work, op, peer, case, least_bytes=least_bytes, unroll=unroll)


def run_compiled_adam(recorder: Recorder, work: str, lengths: list[int]) -> None:
    compile_for_many_shapes()
    params = [torch.nn.Parameter(torch.rand(k)) for k in lengths]
    for p in params:
        p.grad = torch.rand_like(p) * 0.1
    optimizer = torch.optim.AdamW(params, lr=torch.tensor(1e-3), foreach=True, capturable=True)
    optimizer.step()
    step, least_bytes = torch.compile(optimizer.step), BYTES_PER_ELEMENT["adam"] * sum(lengths)
    recorder.measure(work, "adam", "compile", step, least_bytes=least_bytes)
