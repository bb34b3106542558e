"""The Inception distance from augmented training images to test images, against accuracy."""

import statistics

import numpy as np
import torch
from torchvision.transforms import v2

import otdist
from benchmarks.datasets import read_fashion
from benchmarks.studies.learning import fit, images_of, percent_right, pixels, small_cnn
from benchmarks.studies.reporting import arguments, panels, table

DISTANCE_ROWS, SEEDS = 400, 3


def salt_and_pepper(image):
    noise = 255 * torch.randint(2, image.shape[1:], dtype=torch.uint8)
    return torch.where(torch.rand(image.shape[1:]) < 0.33, noise, image)


def augmentations(side):
    return {
        "flip": v2.RandomHorizontalFlip(),
        "contrast": v2.ColorJitter(contrast=(0.2, 1.8)),
        "crop to 24": v2.Compose([v2.RandomCrop(24), v2.CenterCrop(side)]),  # Padded with black.
        "crop and resize": v2.Compose([v2.RandomCrop(24), v2.Resize(side)]),
        "salt and pepper": salt_and_pepper,
    }


def accuracies(train, test, transform):
    """Each seed trains on three augmented copies of the training set."""
    side = train[0].shape[1]
    copies = [pixels(train, side, transform=transform, seed=seed) for seed in range(3)]
    images = torch.cat([images_of(rows, side) for rows in copies])
    labels, held_out = torch.cat([rows.class_index for rows in copies]), pixels(test, side)
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        model = fit(small_cnn(images.shape[1], side, 10), images, labels, 600)
        yield percent_right(model, images_of(held_out, side), held_out.class_index)


def study(name, train, test):
    transforms = augmentations(train[0].shape[1])
    options = {"metric": "frechet", "encoder": "inception", "augmentations": transforms}
    ranked = otdist.rank(train[0][:DISTANCE_ROWS], test[0][:DISTANCE_ROWS], **options)
    runs = {row.name: list(accuracies(train, test, transforms.get(row.name))) for row in ranked}
    scores = {key: statistics.fmean(values) for key, values in runs.items()}
    rows = [
        [
            row.name,
            row.raw,
            f"{row.value:.1f}",
            f"{scores[row.name]:.1f} ± {statistics.stdev(runs[row.name]):.1f}",
        ]
        for row in ranked
    ]
    table([name, "raw", "corrected", "accuracy, %"], rows)
    found = otdist.correlate(ranked, scores)
    others = {row.name: scores[row.name] for row in ranked if row.name in transforms}
    print(
        f"Pearson {found.pearson:.2f}, Spearman {found.spearman:.2f}. Among the augmentations the "
        f"nearest scores {next(iter(others.values())):.1f}, a random choice "
        f"{statistics.fmean(others.values()):.1f} and the best {max(others.values()):.1f}."
    )
    return {row.name: (row.value, scores[row.name]) for row in ranked}


def plot(results, path):
    figure, axes = panels(len(results))
    for (name, points), panel in zip(results.items(), axes, strict=True):
        for label, point in sorted(points.items()):
            panel.scatter(*point, label=label)
        panel.set(xlabel="corrected Inception distance", ylabel="accuracy, %", title=name)
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path)


def main():
    args = arguments(__doc__, "a directory with cifar10_{train,test}.npz")
    cifar = [np.load(args.data / f"cifar10_{split}.npz") for split in ("train", "test")]
    fashion = [read_fashion(split, rows) for split, rows in (("train", 4000), ("test", 1000))]
    sets = {
        "CIFAR-10": [(part["x"], part["y"]) for part in cifar],
        "Fashion-MNIST": [
            ((255 * x).round().astype(np.uint8).reshape(-1, 28, 28), y) for x, y, _ in fashion
        ],
    }
    plot({name: study(name, *sides) for name, sides in sets.items()}, args.out / "augmentation.png")


if __name__ == "__main__":
    main()
