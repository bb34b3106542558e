"""Distance against sentiment accuracy, for 72 ordered pairs of 9 review categories."""

import csv
import gzip
import itertools
import random

import otdist
from benchmarks.studies.learning import linear_probe
from benchmarks.studies.reporting import arguments, compare_metrics

TRAIN, TEST = 1000, 500


def main():
    args = arguments(__doc__, "a directory with reviews/*.csv.gz")
    train, test = {}, {}
    for path in sorted((args.data / "reviews").glob("*.csv.gz")):
        with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
            distinct = {row["text"]: int(row["label"]) for row in csv.DictReader(file)}
        rows = otdist.embed(
            random.Random(0).sample(list(distinct.items()), TRAIN + TEST), device="cpu"
        )
        name = path.name.partition(".")[0]
        train[name], test[name] = rows.take(range(TRAIN)), rows.take(range(TRAIN, len(rows)))
    probes = {name: linear_probe(rows) for name, rows in train.items()}
    scores = {(s, t): probes[s](test[t]) for s, t in itertools.permutations(train, 2)}
    compare_metrics(train, test, scores, "accuracy, %", args.out / "text.png")


if __name__ == "__main__":
    main()
