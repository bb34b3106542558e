"""Timing contenders side by side, and printing the results."""

import argparse
import contextlib
import ctypes
import gc
import importlib.metadata
import itertools
import json
import platform
import re
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from otdist._runtime.files import write_atomically
from otdist._runtime.memory import split_range

PACKAGES = "otdist torch triton numpy scipy POT geomloss pykeops torchmetrics flash-sinkhorn"


@dataclass
class Run:
    name: str
    seconds: float
    megabytes: float | None  # the peak, over what was held before
    error: float | None  # the largest relative error against the reference


def machine():
    versions = {}
    for package in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": versions,
    }


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _start_peak(device):
    """Resets the high-water mark, and returns a function that reads the rise since."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - held) / 2**20
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return lambda: None
    held = _status("VmRSS")
    return lambda: (_status("VmHWM") - held) / 2**20


def relative_error(value, exact):
    if exact is None:
        return None
    value = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
    value = value if isinstance(value, np.ndarray) else float(value)
    return float(np.max(np.abs(value - exact) / np.abs(exact)))


def measure(name, work, exact=None, device="cpu", time_budget_seconds=10.0, repeats=5):
    """The best of `repeats` calls, or of as many as start within `time_budget_seconds` seconds."""
    peak, times = _start_peak(device), []
    while len(times) < repeats and (not times or sum(times) < time_budget_seconds):
        start = time.perf_counter()
        value = work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        error = relative_error(value, exact)
        del value
    return Run(name, min(times), peak(), error)


def one_pass(x, y):
    """`torch.mm` over all pairs, in tiles. Past 8,000 rows it times that many and scales up."""
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    rows, tile = x[:8000], torch.empty(2000 * 5000)

    def work():
        for down, across in itertools.product(
            split_range(len(rows), 2000), split_range(len(y), 5000)
        ):
            left, right = rows[down], y[across]
            torch.mm(left, right.T, out=tile[: len(left) * len(right)].view(len(left), -1))

    return Run(
        "one float32 torch.mm pass",
        measure("", work, repeats=2).seconds * len(x) / len(rows),
        None,
        None,
    )


def cheapest_within(name, settings, exact, rtol, limit, device="cpu"):
    """The first of a peer's `(label, work)` settings, cheapest first, that comes within `rtol`.

    If one takes over `limit` seconds before that, or none is left, the last one tried stands.
    """
    for label, work in settings:
        run = measure(f"{name}, {label}", work, exact, device, repeats=1)
        if run.error <= rtol:
            again = measure(run.name, work, exact, device, 3) if run.seconds < 5 else run
            return min(run, again, key=lambda each: each.seconds)
        if run.seconds > limit:
            break
    run.name += " (short of the accuracy)"
    return run


def record(job, ours, peers=(), **metadata):
    """Prints one job as rows of a Markdown table, and returns it as plain data."""
    for run in (ours, *peers):
        cells = [
            job if run is ours else "",
            run.name,
            f"{run.seconds:.3g}",
            "" if run.megabytes is None else f"{run.megabytes:.0f}",
            "" if run.error is None else f"{run.error:.0e}",
            "" if run is ours else f"{run.seconds / ours.seconds:.1f}x",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return {"job": job, "ours": asdict(ours), "peers": [asdict(run) for run in peers], **metadata}


def run_jobs(jobs, only, output, *arguments):
    """Runs each job that is asked for. One that fails stops no other. Returns the failures."""
    print(json.dumps(machine()))
    print("| job | tool | seconds | peak MiB | error | otdist's lead |\n|---|---|--:|--:|--:|--:|")
    records, failures = [], 0
    for job in jobs:
        if only and job.__name__ not in only:
            continue
        try:
            for result in job(*arguments):
                records.append(result)
        except Exception as error:
            failures += 1
            records.append({"job": job.__name__, "failure": repr(error)})
            print(f"| {job.__name__} | FAILED: {error!r} | | | | |", flush=True)
        if output:
            with write_atomically(output) as scratch:
                scratch.write_text(json.dumps({"machine": machine(), "jobs": records}, indent=1))
    return failures


def command_line(description, jobs, data=None, required=False):
    """Runs jobs that each take the data directory. `data` says what it should hold."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, help=data, required=required)
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for job in jobs])
    parser.add_argument("--json", type=Path, help="where to write the records")
    args = parser.parse_args()
    sys.exit(bool(run_jobs(jobs, args.only, args.json, getattr(args, "data", None))))
