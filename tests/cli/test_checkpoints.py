"""Checkpoints written by version 0.1.0.dev0 must be found. The keys are those that it computed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import otdist

FUNCTION_KEYS = [
    ({}, "7302a5f98218f324256db34378ada23d42c9efdc8f109937c24976f4e9c978bb"),
    ({"p": 1, "seed": 3}, "13130e7a2f7bd0362824a138668d1bb3956fd30094b98cbd82dafb028a8558b5"),
    ({"metric": "frechet"}, "acb5f1539f69afe83a85a24690fb36cd0157c5cfbd62ed3f3b119987f04be7db"),
    (
        {"metric": "wasserstein", "solver": otdist.Sinkhorn(2.0)},
        "d0e607f73a399166b0c2082e329ff4689568ef05b851e04c0e4a0655b819bf77",
    ),
]
COMMAND_KEYS = {
    "": "1a5b8925593afcfee72d21e3f27dd952b2051083f684a4939ac5dceb19c2750c",
    "--p 1 --seed 3 --rtol 0.01": (
        "946d54150c9f0fc7fceec95debdeb90ce85ba12171547f3f34587a51c1248702"
    ),
    "--metric frechet": "acb5f1539f69afe83a85a24690fb36cd0157c5cfbd62ed3f3b119987f04be7db",
    "--metric wasserstein --epsilon 2": (
        "6553df5facab774ed27ea66a530b422ff20729d5fae15d4acb7ffc274a0fafc1"
    ),
    "--metric mmd": "8d516fc4b037554b58c465d4da5c804f6c1d75a30f3fc2f2bb153e4ad5d4eec6",
    "--metric kl": "30c705d0e1a1872f80ea055d0288c8aca3ef5e09d9c536b0d23f08f35daa8117",
}
COMMAND = "pairwise", "a.npz", "--target", "b.npz", "--checkpoint", ".", "--json"
# No metric gives this value, so it shows that the checkpoint was read.
SAVED_VALUE = -123.0


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = np.arange(24.0).reshape(12, 2) ** 2 % 17, np.arange(12) % 2
    np.savez("a.npz", x=x[:6], y=y[:6])
    np.savez("b.npz", x=x[6:], y=y[6:])


def write_checkpoint(key):
    Path(f"{key}.json").write_text(json.dumps({"version": 1, "value": SAVED_VALUE}))


@pytest.mark.parametrize(("options", "key"), FUNCTION_KEYS)
def test_function_reads_released_checkpoint(options, key):
    write_checkpoint(key)
    matrix = otdist.pairwise({"a": "a.npz"}, {"b": "b.npz"}, checkpoint=".", **options)
    assert matrix.values.tolist() == [[SAVED_VALUE]]


@pytest.mark.parametrize("options", COMMAND_KEYS)
def test_command_reads_released_checkpoint(options, run_cli):
    write_checkpoint(COMMAND_KEYS[options])
    assert json.loads(run_cli(*COMMAND, *options.split()).stdout)["values"] == [[SAVED_VALUE]]


def test_key_does_not_depend_on_the_package_version():
    write_checkpoint(COMMAND_KEYS[""])
    script = "import otdist; otdist.__version__ = '9.0'; import otdist.__main__"
    stdout = subprocess.check_output([sys.executable, "-c", script, *COMMAND])
    assert json.loads(stdout)["values"] == [[SAVED_VALUE]]
