"""Distance between image datasets against the change in error that pretraining brings."""

import copy
import itertools
import statistics

import numpy as np
import torch
from torchvision.transforms import v2

import otdist
from benchmarks.datasets import read_fashion
from benchmarks.studies.learning import fit, images_of, percent_right, pixels, small_cnn
from benchmarks.studies.reporting import METRICS, arguments, compare_metrics, table

FILES = {
    "MNIST": "mnist_train",
    "USPS": "usps_train",
    "KMNIST": "kmnist_test",
    "EMNIST": "emnist_balanced_letters",
}
TRAIN, TEST, TUNING, SEEDS = 2000, 1000, 100, 3
AUGMENTATIONS = {
    "none": None,
    "center crop 20": v2.CenterCrop(20),
    "center crop 24": v2.CenterCrop(24),
    "rotation 30°": v2.RandomRotation(30),
    "rotation 90°": v2.RandomRotation(90),
    "shift 15%": v2.RandomAffine(0, (0.15, 0.15)),
    "blur": v2.GaussianBlur(5, 1.2),
    "crop 20 and rotation 30°": v2.Compose([v2.RandomRotation(30), v2.CenterCrop(20)]),
}


def pretrained(source, seed):
    torch.manual_seed(seed)
    return fit(
        small_cnn(1, 28, len(source.classes)), images_of(source, 28), source.class_index, 250
    )


def tuned_error(start, train, test, seed):
    """The error after training on a few target rows, from scratch or under a new last layer."""
    torch.manual_seed(1000 + seed)
    rows, model = torch.randperm(len(train))[:TUNING], small_cnn(1, 28, len(train.classes))
    if start is not None:
        model = torch.nn.Sequential(*copy.deepcopy(start)[:-1], model[-1])
    fit(model, images_of(train, 28)[rows], train.class_index[rows], 150, 32)
    return 100 - percent_right(model, images_of(test, 28), test.class_index)


def main():
    args = arguments(__doc__, "a directory with the MNIST, USPS, KMNIST and EMNIST files")
    raw = {
        name: tuple(np.load(args.data / f"{file}.npz")[key] for key in "xy")
        for name, file in FILES.items()
    }
    fashion = read_fashion("test")
    raw["Fashion"] = fashion.x.reshape(-1, 28, 28), fashion.y
    train, test = {}, {}
    for name, (x, y) in raw.items():
        order = np.random.default_rng(0).permutation(len(x))
        raw[name] = x[order[:TRAIN]], y[order[:TRAIN]]
        train[name], test[name] = (
            pixels(raw[name], 28),
            pixels((x[order[-TEST:]], y[order[-TEST:]]), 28),
        )

    def mean_error(starts, target):
        return statistics.fmean(
            tuned_error(m, train[target], test[target], i) for i, m in enumerate(starts)
        )

    scratch = {name: mean_error([None] * SEEDS, name) for name in train}

    def change(starts, target):
        return 100 * (mean_error(starts, target) - scratch[target]) / scratch[target]

    models = {
        name: [pretrained(rows, seed) for seed in range(SEEDS)] for name, rows in train.items()
    }
    scores = {(s, t): change(models[s], t) for s, t in itertools.permutations(train, 2)}
    compare_metrics(train, None, scores, "change in error, %", args.out / "transfer.png")
    distances = otdist.pairwise(train).values.tolist()
    cells = [
        [
            s,
            *(
                "" if s == t else f"{d:.0f} ({scores[s, t]:+.0f}%)"
                for t, d in zip(train, row, strict=True)
            ),
        ]
        for s, row in zip(train, distances, strict=True)
    ]
    table(["OTDD (change in error)", *train], cells)

    sources = {
        name: pixels(raw["MNIST"], 28, transform=each) for name, each in AUGMENTATIONS.items()
    }
    changes = [
        change([pretrained(rows, seed) for seed in range(SEEDS)], "USPS")
        for rows in sources.values()
    ]
    columns = [
        otdist.pairwise({"USPS": train["USPS"]}, sources, metric=m).values[0].tolist()
        for m in METRICS
    ]
    pearson = [
        "Pearson",
        "",
        *(f"{otdist.correlate(column, changes).pearson:.2f}" for column in columns),
    ]
    rows = zip(sources, (f"{each:+.0f}%" for each in changes), *columns, strict=True)
    table(["MNIST augmentation", "change in USPS error", *METRICS.values()], [*rows, pearson])


if __name__ == "__main__":
    main()
