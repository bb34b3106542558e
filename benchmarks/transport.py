"""Certified transport on a CPU: overlapping samples, growth with size, and tight tolerances."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

import otdist
from benchmarks import peers, reference
from benchmarks.baseline import Baseline
from benchmarks.engine import image_pairs
from benchmarks.measuring import cheapest_within, measure, record, run_jobs
from benchmarks.problems import OVERLAPPING_SHAPES, draw_overlapping_pair
from otdist._runtime.imports import import_quietly, is_installed

# Other seeds, dimensions and cluster counts, at sizes that the baseline finishes quickly.
VARIANTS = [
    ("tall", {"scale": 0.5, "seed": 1, "dim": 4, "cluster_count": 50}),
    ("clusters", {"scale": 0.5, "seed": 1, "dim": 6, "cluster_count": 5}),
    ("clusters", {"scale": 0.5, "seed": 2, "dim": 30, "cluster_count": 60}),
    ("plane", {"scale": 0.5, "seed": 1, "dim": 3}),
    ("heavy-tails", {"seed": 1, "dim": 4}),
]


def solve(package, x, y, rtol=1e-3):
    result = package.wasserstein(x, y, solver=package.Certified(rtol), device="cpu")
    assert result.converged
    return result


def compare_with_baseline(name, pair, args):
    ours, others = measure("otdist", partial(solve, otdist, *pair), time_budget_seconds=8), []
    if args.baseline:
        with Baseline(args.baseline).activate() as package:
            others.append(
                measure("baseline", partial(solve, package, *pair), time_budget_seconds=8)
            )
    return record(name, ours, others)


def overlapping(args):
    for name in OVERLAPPING_SHAPES:
        yield compare_with_baseline(name, draw_overlapping_pair(name), args)


def variants(args):
    for name, options in VARIANTS:
        yield compare_with_baseline(
            f"{name}, {options}", draw_overlapping_pair(name, **options), args
        )


def growth(args):
    """The ratio is the time at the usual size over that at a quarter of the rows."""
    for name in OVERLAPPING_SHAPES:
        small, large = (
            measure(
                label,
                partial(solve, otdist, *draw_overlapping_pair(name, scale)),
                time_budget_seconds=3,
            )
            for label, scale in (("a quarter of the rows", 0.25), ("all rows", 1))
        )
        yield record(name, small, [large])


def tight(args):
    """Peers that solve exactly, beside `rtol=1e-6`."""
    for name, a, b in image_pairs(args.data, args.rows):
        exact, (x, y) = reference.wasserstein(a, b), map(torch.from_numpy, (a.x, b.x))
        time_once = partial(measure, exact=exact, time_budget_seconds=3)
        ours = time_once("otdist, rtol 1e-6", partial(solve, otdist, x, y, 1e-6))
        others = [
            time_once("otdist, default", partial(solve, otdist, x, y)),
            time_once("POT emd2", partial(peers.pot_exact, x, y)),
        ]
        if is_installed("ortools"):
            others.append(time_once("OR-tools", partial(peers.ortools_assignment, x, y)))
        if args.slow_peers:
            others.append(time_once("POT emd2_lazy", partial(peers.pot_lazy, x, y)))
            others += time_entropic_peers(x, y, exact, others[1].seconds)
        yield record(f"{name}, {args.rows:,} rows", ours, others)


def time_entropic_peers(x, y, exact, timeout):
    peer_settings = {
        "mdot_tnt": [
            (f"gamma {4**k}", partial(peers.mdot_rounded, x, y, 4.0**k)) for k in range(5, 11)
        ],
        "regot": [
            (f"reg 1e-{k}", partial(peers.regot_entropic, x, y, 0.1**k)) for k in range(2, 7)
        ],
    }
    return [
        cheapest_within(name, settings_list, exact, 1e-6, timeout)
        for name, settings_list in peer_settings.items()
        if is_installed(name)
    ]


def main():
    jobs = [overlapping, variants, growth, tight]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a directory with an earlier otdist package")
    parser.add_argument("--data", type=Path, help="a directory with mnist_{train,test}.npz")
    parser.add_argument("--rows", type=int, default=10_000, help="rows per dataset in `tight`")
    parser.add_argument("--slow-peers", action="store_true", help="add emd2_lazy, mdot-tnt, regot")
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for job in jobs])
    parser.add_argument("--json", type=Path, help="where to write the records")
    args = parser.parse_args()
    import_quietly("ot")  # The import is not timed.
    return bool(run_jobs(jobs, args.only, args.json, args))


if __name__ == "__main__":
    sys.exit(main())
