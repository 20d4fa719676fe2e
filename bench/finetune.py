#!/usr/bin/env python3
"""Compares the `finetune` example with transformers: its losses, and the time of a step.

`curves` trains both on the same batches, and fails unless they agree. `muon` trains the example on
them with Muon. `speed` times a whole step of ours, of stock candle and of PyTorch. The rows that it
writes are for `compare --report`.
"""

import argparse
import json
import math
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from peer_parts.timing import kernels_alone, timed

Row = dict[str, Any]

PARTS = ("curves", "muon", "speed")

# The example's defaults, and its choice of windows.
PEAK_RATE, FINAL_RATE, WARMUP, WEIGHT_DECAY, CLIP = 1e-4, 0.1, 10, 0.1, 1.0
MAX_HELD_OUT_WINDOWS = 64
GOLDEN_STEP = 0x9E3779B97F4A7C15

FIRST_TOLERANCE, LAST_TOLERANCE = 0.001, 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT.json", help="where the rows are written")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the hub, or a folder with config.json and tokenizer.json",
    )
    parser.add_argument("--name", default="smollm2-135m", help="what the rows call the model")
    parser.add_argument(
        "--pretrained", action="store_true", help="start from its weights, and not from seeded ones"
    )
    parser.add_argument(
        "--examples",
        type=Path,
        default="target/release/examples",
        help="the folder with the programs `finetune` and `training_step`",
    )
    parser.add_argument(
        "--text", type=Path, default="host/candle/examples/transformer/data/opticks.txt"
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--cpu", action="store_true", help="run both sides on the CPU")
    return parser.parse_args()


def load(folder: Path) -> Module:
    """With f32 weights, and refusing a file whose names are not the model's."""
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
    )
    if any(problems.values()):
        raise SystemExit(f"error: transformers cannot load {folder} whole: {problems}")
    model.config.use_cache = False
    return model


def write_model(arguments: argparse.Namespace, folder: Path) -> None:
    """In bf16, so that both sides start from exactly the same weights."""
    if arguments.pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    else:
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(arguments.model)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(folder)


def loss_of(model: Module, windows: Tensor) -> Tensor:
    """Each window has one more token than the context. On a CPU, the arithmetic is f32."""
    inputs, targets = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
    with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
        return model(inputs, labels=targets, shift_labels=targets).loss


def adamw(model: Module) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=PEAK_RATE, fused=True)


def take_step(model: Module, optimizer: torch.optim.Optimizer, windows: Tensor) -> Tensor:
    loss = loss_of(model, windows)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def rate(step: int, steps: int) -> float:
    """For steps counted from 1."""
    if step <= WARMUP:
        return PEAK_RATE * step / WARMUP
    cosine = (1 + math.cos(math.pi * (step - WARMUP) / (steps - WARMUP))) / 2
    return PEAK_RATE * (FINAL_RATE + (1 - FINAL_RATE) * cosine)


class Text:
    """The example's batches. It tokenizes a text of over 1 MiB in pieces, so use a shorter one."""

    def __init__(self, arguments: argparse.Namespace, folder: Path, device: str) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = arguments.text.read_bytes().decode()
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        self.batch, context = arguments.batch, arguments.context
        held_out = min(max(len(ids) // 10 // context, 1), MAX_HELD_OUT_WINDOWS) * context + 1
        tokens = torch.tensor(ids, device=device)
        self.training = tokens[:-held_out].unfold(0, context + 1, 1)
        self.held_out = tokens[-held_out:].unfold(0, context + 1, context)

    def training_batch(self, index: int) -> Tensor:
        numbers = range(index * self.batch, (index + 1) * self.batch)
        return self.training[[n * GOLDEN_STEP % 2**64 * len(self.training) >> 64 for n in numbers]]

    def held_out_loss(self, model: Module) -> float:
        with torch.no_grad():
            batches = self.held_out.split(self.batch)
            return sum(len(b) * float(loss_of(model, b)) for b in batches) / len(self.held_out)


def example(arguments: argparse.Namespace, name: str, folder: Path, *options: str) -> list[str]:
    command = [str(arguments.examples / name), f"--model={folder}"]
    return [*command, f"--context={arguments.context}", *options, *["--cpu"] * arguments.cpu]


def agrees(what: str, ours: float, theirs: float, tolerance: float) -> bool:
    gap = ours / theirs - 1
    print(f"{what}: {ours:.5f} against {theirs:.5f}, {gap:+.3%}; {tolerance:.1%} is allowed")
    return abs(gap) <= tolerance


def finetune(arguments: argparse.Namespace, folder: Path, optimizer: str) -> list[str]:
    """The command for a run that writes to `folder / optimizer`."""
    options = [f"--{name}={getattr(arguments, name)}" for name in ("text", "steps", "batch")]
    options += [f"--out={folder / optimizer}", f"--optimizer={optimizer}", "--sample=12"]
    return example(arguments, "finetune", folder, *options, f"--evaluate-every={arguments.steps}")


def logged_losses(out: Path) -> list[list[float]]:
    """Each step's loss, and the held-out losses."""
    log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    return [[x[key] for x in log if key in x] for key in ("loss", "held_out_loss")]


def curve_row(peer: str, losses: list[float], held_out: list[float]) -> Row:
    return {"op": "training-loss", "peer": peer, "losses": losses, "held_out_losses": held_out}


def muon_curve(arguments: argparse.Namespace, folder: Path) -> Row:
    subprocess.run(finetune(arguments, folder, "muon"), check=True)
    return curve_row("fusedstep-muon", *logged_losses(folder / "muon"))


def curves(arguments: argparse.Namespace, folder: Path, device: str) -> tuple[list[Row], bool]:
    """Nothing is timed, so the two sides run at once."""
    steps, out = arguments.steps, folder / "adamw"
    with subprocess.Popen(finetune(arguments, folder, "adamw")) as run:
        model, text = load(folder).to(device).train(), Text(arguments, folder, device)
        optimizer, held_out, losses = adamw(model), [text.held_out_loss(model)], []
        for step in range(steps):
            for group in optimizer.param_groups:
                group["lr"] = rate(step + 1, steps)
            losses.append(take_step(model, optimizer, text.training_batch(step)))
        held_out.append(text.held_out_loss(model))
    if run.returncode != 0:
        raise SystemExit("error: the example failed")

    ours, our_held_out = logged_losses(out)
    theirs = [float(loss) for loss in losses]
    saved = text.held_out_loss(load(out / f"step-{steps}").to(device))
    verdicts = [
        agrees("first loss", ours[0], theirs[0], FIRST_TOLERANCE),
        agrees("first held-out loss", our_held_out[0], held_out[0], FIRST_TOLERANCE),
        agrees("last loss", ours[-1], theirs[-1], LAST_TOLERANCE),
        agrees("last held-out loss", our_held_out[1], held_out[1], LAST_TOLERANCE),
        agrees("that of our weights in transformers", our_held_out[1], saved, FIRST_TOLERANCE),
    ]
    largest = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    print(f"the largest gap at any step is {largest:.3%}")
    rows = [curve_row("fusedstep", ours, our_held_out), curve_row("torch", theirs, held_out)]
    return rows, all(verdicts)


def time_pytorch(arguments: argparse.Namespace, folder: Path, device: str) -> list[Row]:
    """`eager` is by the clock, and `graph` is the sum of the kernels' times."""
    model = load(folder).to(device).train()
    optimizer, rows = adamw(model), []
    shape = (arguments.batch, arguments.context + 1)
    windows = torch.randint(model.config.vocab_size, shape, device=device)

    def step() -> None:
        take_step(model, optimizer, windows)

    for peer in ("torch", "compile"):
        if peer == "compile":
            for block in model.model.layers:
                block.compile(dynamic=False)
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
        step()
        torch.cuda.reset_peak_memory_stats()
        row = {"peer": peer, "batch": arguments.batch, "eager": timed(step)}
        row |= {"peak_mib": torch.cuda.max_memory_allocated() >> 20, "graph": kernels_alone(step)}
        rows.append(row)
    return rows


def time_candle(
    arguments: argparse.Namespace, folder: Path, peer: str, options: Sequence[str] = ()
) -> Row:
    """Halves stock candle's batch until it fits."""
    batch = arguments.batch
    while True:
        command = example(arguments, "training_step", folder, f"--batch={batch}", *options)
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode == 0:
            return {"peer": peer, "batch": batch, **json.loads(run.stdout)}
        if "OUT_OF_MEMORY" not in run.stderr or batch == 1 or "--stock" not in options:
            raise SystemExit(f"error: training_step failed: {run.stderr}")
        batch //= 2


def speed(arguments: argparse.Namespace, folder: Path, device: str) -> list[Row]:
    torch.cuda.empty_cache()
    ours = time_candle(arguments, folder, "fusedstep")
    # The speed target compares our time by the clock with the sum of PyTorch's kernels.
    ours["graph"] = ours["eager"]
    stock = time_candle(arguments, folder, "candle", ["--stock", "--rounds=3", "--steps=1"])
    rows = [ours, stock, *([] if arguments.cpu else time_pytorch(arguments, folder, device))]
    for row in rows:
        row |= {"op": "training-step", "tokens": row["batch"] * arguments.context}
        print(row)
    return rows


def main() -> None:
    arguments = parse_arguments()
    if not (arguments.cpu or torch.cuda.is_available()):
        raise SystemExit(
            "error: PyTorch finds no GPU; install a build of it for CUDA, or pass --cpu"
        )
    device = "cpu" if arguments.cpu else "cuda"
    print("PyTorch", torch.__version__, "and transformers", transformers.__version__)
    transformers.logging.disable_progress_bar()
    work = f"{arguments.name} batch {arguments.batch}x{arguments.context}"
    rows: list[Row] = []

    def record(more: list[Row]) -> None:
        rows.extend({"work": work, **row} for row in more)
        arguments.out.write_text(json.dumps(rows))

    with tempfile.TemporaryDirectory() as name:
        folder, curves_agree = Path(name), True
        write_model(arguments, folder)
        if "curves" in arguments.parts:
            losses, curves_agree = curves(arguments, folder, device)
            record(losses)
        if "muon" in arguments.parts:
            record([muon_curve(arguments, folder)])
        if "speed" in arguments.parts:
            record(speed(arguments, folder, device))
    if not curves_agree:
        raise SystemExit("error: the losses differ by more than is allowed")
    print("wrote", arguments.out)


if __name__ == "__main__":
    main()
