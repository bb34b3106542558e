"""Encoders and their peers on a CPU, from files to features, including model loading."""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.io import decode_image

import otdist
from benchmarks import peers
from benchmarks.measuring import command_line, measure, record
from benchmarks.problems import random_inception_weights
from otdist._embedding.encoders import inception as inception_encoder
from otdist._embedding.encoders import text as text_encoder
from otdist._embedding.encoders.weights import ModelFiles

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def write_images(data, split, count, directory):
    directory.mkdir()
    with np.load(data / f"cifar10_{split}.npz") as archive:
        for i, image in enumerate(archive["x"][:count]):
            Image.fromarray(image).save(directory / f"{i:05}.png")
    return directory


def compare_with_peers(job, embed, peer_functions):
    """Time each implementation. The error is relative to the first peer's features."""
    features = {}

    def time_features(name, compute):
        return measure(name, lambda: features.update({name: torch.as_tensor(compute())}), repeats=2)

    result = time_features("otdist", embed)
    peer_results = [time_features(name, compute) for name, compute in peer_functions.items()]
    expected = features[peer_results[0].name]
    result.error = float(((features["otdist"] - expected).norm(dim=1) / expected.norm(dim=1)).max())
    assert result.error < 1e-4
    return record(job, result, peer_results)


def inception(data):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = write_images(data, "test", 400, Path(temporary_directory) / "images")
        weights = ModelFiles.find(inception_encoder.REPOSITORY).directory / "model.safetensors"

        def embed():
            inception_encoder._load_network.cache_clear()
            return otdist.embed(directory, "inception", cache=False, device="cpu").features

        def run_loop(size):
            images = torch.stack([decode_image(path) for path in sorted(directory.iterdir())])
            return peers.plain_inception(images.split(size), state=load_file(weights))

        peer_functions = {
            f"plain loop, batches of {size}": partial(run_loop, size) for size in (50, 4)
        }
        yield compare_with_peers("Inception, 400 PNG files", embed, peer_functions)


def fid(data):
    """Both commands load one seeded state dict. pytorch-fid finds it in torch's download cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        directories = [write_images(data, split, 500, root / split) for split in ("train", "test")]
        weights = root / "hub" / "checkpoints" / inception_encoder.FID_URL.rpartition("/")[2]
        weights.parent.mkdir(parents=True)
        torch.save(random_inception_weights(), weights)
        environment, values = os.environ | {"TORCH_HOME": temporary_directory}, []

        def run_module(*arguments):
            command = [sys.executable, "-m", *arguments, *directories, "--device", "cpu"]
            return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

        def run_otdist():
            report = run_module("otdist", "fid", "--weights", weights, "--no-cache", "--json")
            values.append(json.loads(report)["fid"]["value"])

        result = measure("otdist fid", run_otdist, repeats=1)
        peer = measure(
            "pytorch-fid", lambda: float(run_module("pytorch_fid").split()[-1]), values[0]
        )
        result.megabytes = peer.megabytes = None
        yield record("FID command, 500 PNG files a side", result, [peer])


def text(data):
    import sentence_transformers  # noqa: F401 (both need it, so neither is charged for it)

    for path in (data / "ag_news_test.csv.gz", data / "reviews" / "books.csv.gz"):

        def embed(path=path):
            text_encoder._load_text_model.cache_clear()
            return otdist.embed(path, f"hf:{MINILM}", cache=False, device="cpu").features

        def run_peer(size, path=path):
            with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
                return peers.sentence_features(
                    MINILM, [r["text"] for r in csv.DictReader(file)], size
                )

        peer_functions = {
            f"sentence-transformers, batches of {n}": partial(run_peer, n) for n in (32, 8)
        }
        yield compare_with_peers(f"MiniLM, {path.name}", embed, peer_functions)


if __name__ == "__main__":
    command_line(
        __doc__, [inception, text, fid], "a directory with cifar10, ag_news and reviews", True
    )
