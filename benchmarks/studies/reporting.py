"""A study's arguments, tables and plots."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import otdist

METRICS = {"frechet": "Fréchet", "otdd": "OTDD", "mmd": "MMD", "kl": "KL"}


def arguments(description, data=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, nargs=None if data else "?", help=data or "not used")
    parser.add_argument("--out", type=Path, default=Path(), help="a directory for the plot")
    return parser.parse_args()


def table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for name, *cells in rows:
        texts = (cell if isinstance(cell, str) else f"{cell:.3g}" for cell in cells)
        print(f"| {name} | {' | '.join(texts)} |", flush=True)


def panels(count):
    figure = Figure((3.1 * count + 0.8, 3.2), dpi=80, layout="constrained")
    return figure, figure.subplots(1, count)


def compare_metrics(sources, targets, scores, score_name, path):
    """How well each metric predicts `scores`, which maps (source, target) to a number.

    KL is that of the target from the source, which is large where the source has no cover.
    """
    figure, axes = panels(len(METRICS))
    rows = []
    for (metric, title), panel in zip(METRICS.items(), axes, strict=True):
        if metric == "kl":
            matrix = otdist.pairwise(targets or sources, targets and sources, metric=metric)
            flipped = {
                (s, t): matrix.values[matrix.sources.index(t), matrix.targets.index(s)]
                for s, t in scores
            }
            found = otdist.correlate(flipped, scores)
        else:
            found = otdist.correlate(otdist.pairwise(sources, targets, metric=metric), scores)
        found.draw(panel, (title, score_name), legend=panel is axes[-1])
        panel.title.set_fontsize(10)
        numbers = found.pearson, found.spearman, found.mean_pearson
        rows.append([title, *(f"{number:.2f}" for number in numbers)])
    table(["distance", "Pearson", "Spearman", "mean Pearson per target"], rows)
    figure.savefig(path)
