"""Commands in subprocesses, under a memory limit and interrupted by SIGINT."""

import json
import os
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

import otdist
from otdist._runtime.imports import is_installed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and signals")

# Runs each command with 1 GiB more address space than the imports take.
MEMORY_LIMITED_SCRIPT = """
import contextlib, io, json, resource, sys
import duckdb, psutil, otdist._api, otdist._cli.app as app
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as stderr, contextlib.suppress(SystemExit):
        if command == "audio":  # The command would load a speech model first.
            app.create_app = lambda: otdist.embed("audio", len, device="cpu")
        app.main([*command.split(), "--device", "cpu"])
    print(json.dumps(stderr.getvalue()))
"""


def write_sparse_file(path, header, size):
    """Write `header` and then `size` zero bytes that take no disk space."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)


def test_inputs_over_each_limit_are_rejected_within_a_memory_limit(tmp_path):
    write_sparse_file(tmp_path / "huge" / "a.ppm", b"P6 13000 13000 255 ", 3 * 13000**2)
    write_sparse_file(tmp_path / "large" / "a.ppm", b"P6 9000 9000 255 ", 3 * 9000**2)
    for name, shape in (("wide", (2, 2**24 + 1)), ("square", (40_000, 9000)), ("long", (10**6, 1))):
        np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", np.uint8, shape)
    np.savez(tmp_path / "ids.npz", x=np.ones((10_001, 1)), y=np.arange(10_001))
    np.savez(tmp_path / "vast.npz", x=np.full((2, 2), 1e101))
    (tmp_path / "line.csv").write_text("text,label\n" + "a" * (17 << 20) + ",1\n")
    expected = {
        "compare huge huge --encoder pixels": "limit of 150,000,000 pixels",
        "compare large large --encoder pixels": "limit of 16,777,216; pass a smaller size",
        "compare wide.npy wide.npy": "limit of 16,777,216",
        "embed square.npy --statistics -o s.npz": "a covariance of 9,000 columns needs",
        "compare long.npy long.npy --metric wasserstein": "GiB is free; pass samples=",
        "compare ids.npz ids.npz": "limit of 100,000,000 class pairs",
        "compare vast.npz vast.npz": "a value beyond 1e+100",
        "compare line.csv line.csv": "line size",
    }
    if is_installed("soundfile"):
        size = 501_000_000
        fields = b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, 8000, 8000, 1, 8, b"data", size
        write_sparse_file(
            tmp_path / "audio" / "a.wav", struct.pack("<4sI8sIHHIIHH4sI", *fields), size
        )
        expected["audio"] = "limit of 500,000,000 samples"
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *expected],
        cwd=tmp_path,
        env=os.environ | threads,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    for line, (command, message) in zip(process.stdout.splitlines(), expected.items(), strict=True):
        assert message in json.loads(line), (command, line)


def test_interrupted_write_keeps_the_old_file_and_removes_the_temporary_one(tmp_path):
    source, directory = tmp_path / "a.npy", tmp_path / "out"
    np.lib.format.open_memmap(source, "w+", np.float32, (60_000, 2000))
    directory.mkdir()
    otdist.Embeddings([[1.0]]).save(output := directory / "a.safetensors")
    with subprocess.Popen(
        [sys.executable, "-m", "otdist", "embed", source, "-o", output],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(
            part.stat().st_size for part in directory.glob(".*.part")
        ):
            time.sleep(0.002)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert list(directory.iterdir()) == [output]
    assert otdist.load(output).features.tolist() == [[1.0]]
