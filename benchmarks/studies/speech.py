"""Distance between speakers against a digit classifier's accuracy across them."""

import io
import itertools
import tarfile
from collections import defaultdict
from pathlib import PurePosixPath

import soundfile

import otdist
from benchmarks.studies.learning import linear_probe
from benchmarks.studies.reporting import arguments, compare_metrics


def main():
    args = arguments(__doc__, "a directory with fsdd.tar.gz")
    clips = defaultdict(list)
    with tarfile.open(args.data / "fsdd.tar.gz") as archive:
        for member in archive:
            if member.name.endswith(".wav"):
                digit, speaker, _ = PurePosixPath(member.name).stem.split("_")
                samples, rate = soundfile.read(io.BytesIO(archive.extractfile(member).read()))
                clips[speaker].append(({"array": samples, "sampling_rate": rate}, int(digit)))
    sets = {speaker: otdist.embed(rows, device="cpu") for speaker, rows in sorted(clips.items())}
    probes = {speaker: linear_probe(rows) for speaker, rows in sets.items()}
    scores = {(s, t): probes[s](sets[t]) for s, t in itertools.permutations(sets, 2)}
    compare_metrics(sets, None, scores, "accuracy, %", args.out / "speech.png")


if __name__ == "__main__":
    main()
