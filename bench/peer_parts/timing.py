"""How a peer is timed, and the rows that record it."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Run = Callable[[], object]

WARM_UPS = 2
BATCHES = 7
RUNS_IN_BATCH = 5

# Before timing matrix products, as in the Rust benchmark, so that the GPU's clock recovers.
REST_SECONDS = 0.5


def timed(run: Run) -> float:
    """The median microseconds of one run."""
    for _ in range(WARM_UPS):
        run()
    samples: list[float] = []
    for _ in range(BATCHES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(RUNS_IN_BATCH):
            run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / RUNS_IN_BATCH)
    return statistics.median(samples)


def timed_in_graph(run: Run, unroll: int, rest: float) -> float:
    """Likewise, from a graph of `unroll` runs, which spreads the cost of its launch."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(unroll):
            run()
    time.sleep(rest)
    return timed(graph.replay) / unroll


def kernels_alone(run: Run) -> float:
    """The microseconds of one run's kernels, without the gaps between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profile.key_averages()))


class Recorder:
    """Rewrites its file after every row, so that an interrupted run keeps what it measured."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[dict[str, object]] = []

    def measure(
        self,
        work: str,
        op: str,
        peer: str,
        run: Run,
        *,
        least_bytes: int = 0,
        flops: int = 0,
        unroll: int = 1,
        capture: bool = True,
    ) -> None:
        """Without `capture`, for work that waits for the device, `graph` is its kernels' sum."""
        row: dict[str, object] = {"work": work, "op": op, "peer": peer}
        row |= {"bytes": least_bytes, "flops": flops}
        try:
            row["eager"] = timed(run)
            rest = REST_SECONDS if flops else 0
            row["graph"] = timed_in_graph(run, unroll, rest) if capture else kernels_alone(run)
        except Exception as error:  # One peer's failure is a result, and must not end the run.
            row["error"] = str(error)[:200]
        self.rows.append(row)
        print(row, flush=True)
        self.path.write_text(json.dumps(self.rows))
