"""Checks the CUDA path against the CPU references, then times it beside the installed peers.

It makes its own data and needs no network. Without a GPU, `--rehearse` runs the same code on tiny
inputs under Triton's interpreter, and its times mean nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import otdist
from benchmarks import peers, reference, soak
from benchmarks.measuring import Run, cheapest_within, measure, record, run_jobs
from benchmarks.problems import (
    OVERLAPPING_SHAPES,
    blobs,
    draw_overlapping_pair,
    random_inception_weights,
    random_text_model,
    relu_features,
)
from otdist._data.measure import Measure, center_measures
from otdist._runtime.context import ExecutionContext, choose_device
from otdist._runtime.imports import is_installed
from otdist._transport.costs.streamed import StreamedCost

# GeomLoss-style schedules for an entropic peer that must reach the unregularized value.
_SLOW_SCALINGS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998)


@dataclass(frozen=True)
class Bench:
    device: str
    deadline: float

    def size(self, real, rehearsal):
        return real if self.device == "cuda" else rehearsal

    def time(self, name, work, exact=None, **options):
        if time.monotonic() > self.deadline:
            raise TimeoutError("the report's time is spent; run this job alone with --only")
        options = {"time_budget_seconds": 5, "repeats": self.size(5, 1), **options}
        return measure(name, work, exact, self.device, **options)

    def draw_halves(self, n, d):
        """Two samples of one distribution, whose class sizes differ by sampling error."""
        pooled = self.clusters(0, 2 * n, d, 10)
        generator = torch.Generator(self.device).manual_seed(1)
        halves = torch.randperm(2 * n, generator=generator, device=self.device).chunk(2)
        return [otdist.Embeddings(pooled.features[rows], pooled.labels[rows]) for rows in halves]

    def clusters(self, seed, n, d, classes):
        """Equal classes with a steep spectrum, made on the device. Centres follow the seed."""
        draw = partial(
            torch.randn,
            generator=torch.Generator(self.device).manual_seed(seed),
            device=self.device,
        )
        labels = torch.arange(n, device=self.device) % classes
        spread = torch.arange(1, d + 1, device=self.device) ** -0.5
        return otdist.Embeddings(draw(n, d).add_(draw(classes, d)[labels]).mul_(spread), labels)


def solve_checked(a, b, distance=otdist.wasserstein, **options):
    result = distance(a, b, **options)
    assert result.converged, result
    return result


def checks(bench):
    n, d = bench.size((1500, 200), (140, 20))
    a, b = blobs(0, n, d, 10, 0.3, dtype="f4"), blobs(1, n - 7, d, 10, 0.3, 0.1, dtype="f4")
    entropic = (
        reference.cost_matrix(a, b, 2, "gaussian"),
        reference.clean(a).w,
        reference.clean(b).w,
    )
    epsilon = entropic[0].mean() / 20
    cases = [
        (f"Certified, p = {p}", p, otdist.Certified(), reference.otdd(a, b, p)) for p in (2, 1)
    ]
    exact = reference.entropic_by_scaling(*entropic, epsilon)
    cases.append(("Sinkhorn", 2, otdist.Sinkhorn(epsilon, debias=False), exact))
    for backend in ("torch", "triton"):
        for name, p, solver, exact in cases:

            def work(p=p, solver=solver, backend=backend, exact=exact):
                options = {"solver": solver, "backend": backend, "device": bench.device}
                found = soak.solve(a, b, p, "gaussian", **options)
                assert found.backend == backend and found.converged
                assert found.lower <= exact * (1 + 1e-7) and exact <= found.upper, (found, exact)
                return found

            yield record(f"Check: {name}", bench.time(backend, work, exact, repeats=1))


def truncation(bench):
    """Tensor cores truncate, which biases sums of non-negative products more as d grows."""
    for d in bench.size((512, 2048, 8192), (70,)):
        n, rng = bench.size(1700, 130), np.random.default_rng(d)
        # Rows differ mostly in length, so products stay positive after centering.
        a, b = (
            (rng.choice([0.1, 1], (n, 1)) * (1 + 0.3 * rng.random((n, d)))).astype("f4")
            for _ in "ab"
        )
        cost, mass = reference.cost_matrix(a, b), np.full(n, 1 / n)
        epsilon = float(cost.mean()) / 2
        for solver, exact in (
            (otdist.Certified(), reference.transport_bounds(cost, mass, mass)[1]),
            (
                otdist.Sinkhorn(epsilon, False, 0.02),
                reference.entropic(cost, mass, mass, epsilon)[0],
            ),
            (otdist.Sinkhorn(epsilon, False), reference.entropic(cost, mass, mass, epsilon)[0]),
        )[bench.size(0, 1) :]:

            def work(a=a, b=b, solver=solver, exact=exact):
                result = solve_checked(a, b, solver=solver, backend="triton", device=bench.device)
                assert result.lower <= exact * (1 + 1e-12) and exact <= result.upper * (1 + 1e-12)
                return result

            name = f"Check: {type(solver).__name__}, rtol {solver.rtol:g}, non-negative, d = {d}"
            yield record(name, bench.time("triton", work, exact, repeats=1))


def kernels(bench):
    side = bench.size(8192, 64)
    square = torch.randn(side, side, device=bench.device, dtype=torch.float16)
    run = bench.time("torch.mm", lambda: square @ square)
    rate = 2 * side**3 / run.seconds
    yield record(f"Matrix rate in float16: {rate / 1e12:.0f} TFLOP/s", run, flops=rate)
    n, d = bench.size((32_768, 768), (128, 32))
    device = choose_device(bench.device)
    sides = [
        Measure.from_embeddings(bench.clusters(seed, n, d, 10), device, use_labels=True)
        for seed in (0, 1)
    ]
    table = torch.rand(10, 10, dtype=torch.float64, device=device)
    context = ExecutionContext(device, "triton")
    cost = StreamedCost(*center_measures(*sides, context), 2, context, table)
    zeros = torch.zeros_like(cost.a)
    screen = partial(cost.screen, zeros, zeros, 16, (False,))
    softmin = partial(cost.softmin, zeros, 1.0)
    apply = partial(cost.apply_kernel, zeros, zeros, 1.0, cost.right.get_points(), False, False)
    # Each with the float16 products that it does per pair.
    for name, work, products in (
        ("screen", screen, 1),
        ("soft-min, one product", softmin, 1),
        ("plan times matrix", apply, 6),
        ("soft-min, three products", softmin, 3),  # `apply` has raised the precision.
    ):
        work()
        assert cost.backend_name == "triton"
        run = bench.time("triton", work)
        share = products * 2 * n * n * d / run.seconds / rate
        yield record(f"Kernel: {name}, {share:.0%} of the matrix rate", run, share=share)


def frechet(bench):
    a, b = (relu_features(seed, *bench.size((4000, 2048), (100, 40))) for seed in (0, 1))
    for rows in (len(a), len(a) // 8):
        exact = reference.frechet(a[:rows], b[:rows])
        x, y = (torch.tensor(side[:rows], device=bench.device) for side in (a, b))
        ours = bench.time("otdist", partial(otdist.frechet_distance, x, y), exact)
        assert ours.error < 1e-6
        peer = partial(peers.torchmetrics_frechet_of_rows, x, y)
        others = [bench.time("torchmetrics", peer, exact)] if is_installed("torchmetrics") else []
        yield record(f"Fréchet from {rows} rows", ours, others)


def table(bench):
    k, d = bench.size((1000, 512), (6, 64))
    a, b = (bench.clusters(seed, 50 * k, d, k) for seed in (0, 1))
    corner = [
        (s.features[s.labels < 5].cpu().numpy(), s.labels[s.labels < 5].cpu(), None) for s in (a, b)
    ]
    exact = reference.label_table(*corner)
    ours = bench.time("otdist", lambda: otdist.label_distances(a, b)[:5, :5], exact)
    assert ours.error < 1e-6
    yield record(f"Label table, {k} x {k}", ours)


def list_entropic_peers(bench, x, y, epsilon):
    """Each installed peer's settings, cheapest first."""
    schedule = partial(peers.geomloss_entropic, x, y, epsilon)
    scalings, settings = (0.5, 0.8, 0.9, 0.95, 0.99), {}
    if is_installed("geomloss") and len(x) <= 20_000:
        settings["GeomLoss"] = [(f"scaling {s}", partial(schedule, s)) for s in scalings]
    if is_installed("geomloss") and is_installed("pykeops") and x.shape[1] <= 16:
        online = [(f"scaling {s}", partial(schedule, s, "online")) for s in scalings]
        settings["GeomLoss on KeOps"] = online
    if is_installed("flash_sinkhorn") and bench.device == "cuda":
        step_counts = sorted({round(2 ** (k / 2)) for k in range(21)})
        flash = partial(peers.flash_entropic, x, y, epsilon)
        settings["flash-sinkhorn"] = [(f"{k} steps", partial(flash, k)) for k in step_counts]
    return settings


def time_peers(bench, settings, exact, rtol):
    runs = []
    for name, settings_list in settings.items():
        try:
            settings_list[0][1]()  # Compiling is not timed.
            runs.append(cheapest_within(name, settings_list, exact, rtol, 2, bench.device))
        except Exception as error:
            print(f"| | {name} failed: {error!r} | | | | |")
    return runs


def sinkhorn(bench):
    for n, d in bench.size([(20_000, 512), (50_000, 3)], [(100, 8)]):
        x, y = (bench.clusters(seed, n, d, 10).features for seed in (0, 1))
        mean = float(x.var(0).sum() + y.var(0).sum() + (x.mean(0) - y.mean(0)).square().sum())
        for ratio in (0.1, 0.01):
            epsilon, name = ratio * mean, f"Sinkhorn, {n}² x {d}, epsilon {ratio:g} of the mean"
            solves = {
                rtol: partial(solve_checked, x, y, solver=otdist.Sinkhorn(epsilon, False, rtol))
                for rtol in (0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
            }
            # Too large for the CPU reference, which `checks` has already held this solver to.
            exact = float(solves[1e-4]())
            settings = list_entropic_peers(bench, x, y, epsilon)
            # Both at the cheapest setting that reaches 1e-4, then the peers at our default's error.
            settings_list = [(f"rtol {rtol:g}", solve) for rtol, solve in solves.items()]
            (ours,) = time_peers(bench, {"otdist": settings_list}, exact, 1e-4)
            yield record(f"{name}, error 1e-4", ours, time_peers(bench, settings, exact, 1e-4))
            ours = bench.time("otdist", solves[1e-3], exact)
            yield record(name, ours, time_peers(bench, settings, exact, max(ours.error, 1e-6)))


def overlapping(bench):
    for name in OVERLAPPING_SHAPES:
        pair = draw_overlapping_pair(name, bench.size(1, 0.004))
        x, y = (torch.tensor(sample, device=bench.device) for sample in pair)
        result = solve_checked(x, y)
        ours, settings = bench.time("otdist", partial(solve_checked, x, y)), {}
        if name == "plane" and is_installed("geomloss") and is_installed("pykeops"):
            schedule = partial(peers.geomloss_entropic, x, y, 1e-4 * result.upper)
            settings["GeomLoss on KeOps"] = [
                (f"scaling {s}", partial(schedule, s, "online")) for s in _SLOW_SCALINGS
            ]
        others = time_peers(bench, settings, result.upper, 1e-3)
        yield record(f"Wasserstein, {name}", ours, others, bounds=[result.lower, result.upper])


def time_otdd(bench, name, a, b, **options):
    results = []

    def work():
        results[:] = [solve_checked(a, b, otdist.otdd, **options)]
        return results[0]

    ours, others = bench.time("otdist", work), []
    (result,), is_default = results, not options
    if is_default and len(a) <= 10_000 and is_installed("geomloss"):
        peer = partial(peers.dense_otdd, (a.features, a.labels), (b.features, b.labels))
        others.append(bench.time("spectral roots + GeomLoss", peer, result.upper))
    if (
        is_default
        and len(a) <= 60_000
        and is_installed("flash_sinkhorn")
        and bench.device == "cuda"
    ):
        # The peer is given our label table, and is not charged for it.
        flash = partial(peers.flash_otdd, a, b, result.label_table, 1e-4 * result.upper)
        settings_list = [(f"scaling {s}", partial(flash, s)) for s in _SLOW_SCALINGS]
        others += time_peers(bench, {"flash-sinkhorn": settings_list}, result.upper, 1e-3)
        others.append(bench.time("our label table alone", partial(otdist.label_distances, a, b)))
    return record(name, ours, others, bounds=[result.lower, result.upper])


def otdd(bench):
    for n, d in bench.size([(10_000, 784), (60_000, 784)], [(700, 16)]):
        a, b = (bench.clusters(seed, n, d, 10) for seed in (0, 1))
        yield time_otdd(bench, f"OTDD, {n}² x {d}, different centers", a, b)
        name, halves = f"OTDD, {n}² x {d}, halves of one dataset", bench.draw_halves(n, d)
        yield time_otdd(bench, name, *halves)
        if n <= 10_000:
            yield time_otdd(bench, f"{name}, rtol 1e-6", *halves, solver=otdist.Certified(1e-6))


def million(bench):
    n, d = bench.size((1_000_000, 784), (300, 8))
    yield time_otdd(bench, f"OTDD, {n}² x {d}, halves of one dataset", *bench.draw_halves(n, d))


def first_call(bench):
    """A new process, twice so that Triton's cache is warm. It must not import POT."""
    n, d = bench.size((10_000, 784), (1600, 40))
    code = (
        "import sys, time, torch, otdist; from benchmarks.gpu import Bench;"
        f"a, b = Bench({bench.device!r}, 0).draw_halves({n}, {d}); a.features.sum().item();"
        "start = time.perf_counter(); otdist.otdd(a, b);"
        "print(time.perf_counter() - start, 'ot' in sys.modules)"
    )
    for _ in range(bench.size(2, 1)):
        output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    seconds, imports_pot = output.stdout.split()
    assert bench.device != "cuda" or imports_pot == b"False"
    yield record(f"First OTDD in a process, {n}² x {d}", Run("otdist", float(seconds), None, None))


def encoders(bench):
    """Random weights do the same arithmetic as trained ones."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(bench.size(4096, 4), 64, 64, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        weights = Path(directory) / "inception.pth"
        torch.save(random_inception_weights(), weights)
        jobs = [("Inception", images, "inception-fid", {"weights": weights})]
        if is_installed("sentence_transformers"):
            words = random_text_model(Path(directory) / "text", layers=bench.size(6, 1))
            texts = [" ".join(rng.choice(words, rng.integers(5, 250))) for _ in images]
            jobs.append(("Text", texts, f"hf:{directory}/text", {}))
        for name, items, encoder, options in jobs:
            embed = partial(otdist.embed, encoder=encoder, cache=False, **options)
            exact = embed(items[:4], device="cpu").features
            found = embed(items[:4], device=bench.device).features.cpu()
            assert (found - exact).norm() < 1e-4 * exact.norm()
            work = partial(embed, items, device=bench.device)
            ours = bench.time("otdist", work)
            others = [bench.time("otdist, bfloat16", partial(work, precision="bfloat16"))]
            if name == "Inception":
                batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(50)
                loop = partial(peers.plain_inception, batches, bench.device)
                others.append(bench.time("a plain loop", loop))
            else:
                peer = partial(
                    peers.sentence_features, f"{directory}/text", texts, 128, bench.device
                )
                others.append(bench.time("sentence-transformers", peer))
            yield record(f"{name}, {len(items)} items", ours, others)


JOBS = [checks, truncation, kernels, overlapping, otdd, sinkhorn, first_call, million]
JOBS += [frechet, table, encoders]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for job in JOBS])
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --rehearse runs without one")
    # No measurement starts after six and a half minutes, which leaves the last one time to end.
    bench = Bench("cpu" if args.rehearse else "cuda", time.monotonic() + 390)
    return bool(run_jobs(JOBS, args.only, args.json, bench))


if __name__ == "__main__":
    sys.exit(main())
