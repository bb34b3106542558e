"""Two real gloo processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from tests.assertions import assert_close
from tests.conftest import ROOT


def environment():
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.mark.parametrize("scenario", ["transport", "datasets", "training", "failures"])
def test_scenario(scenario, tmp_path):
    command = [sys.executable, "-m", "tests.distributed.ranks", scenario]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path], cwd=ROOT, env=environment()) for rank in "01"
    ]
    try:
        assert [rank.wait(150) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *arguments]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=150)


def otdist_on_two_ranks(*arguments):
    return torchrun("-m", "otdist", *arguments)


def test_the_commands_under_torchrun(tmp_path):
    a, b = blobs(0, 9000, 4, dtype="f4"), blobs(1, 290, 4, dtype="f4")
    a = a._replace(x=(a.x / 20 + 0.5).clip(0, 1))
    files = [tmp_path / name for name in ("a.npz", "b.npz", "a.safetensors")]
    for path, data in zip(files, (a, b), strict=False):
        np.savez(path, x=data.x, y=data.y)
    assert (
        otdist_on_two_ranks("embed", files[0], "--encoder", "pixels", "-o", files[2]).stdout.count(
            "Saved"
        )
        == 1
    )
    assert_close(otdist.load(files[2]).features, a.x, 0)
    exact = reference.otdd(a, b)
    actual = json.loads(otdist_on_two_ranks("compare", files[2], files[1], "--json").stdout)["otdd"]
    assert actual["lower"] <= exact <= actual["upper"]
    assert_close(
        json.loads(otdist_on_two_ranks("pairwise", *files[:2], "--json").stdout)["values"][1][0],
        exact,
        1e-3,
    )
    failed = otdist_on_two_ranks("compare", files[0], tmp_path / "absent.npz")
    assert failed.returncode and failed.stderr.count("otdist: error") == 1
