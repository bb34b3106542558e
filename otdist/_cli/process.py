"""The process that runs a command: its torchrun rank, progress display and error messages."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from otdist._runtime import progress
from otdist._runtime.errors import RankError
from otdist._runtime.terminal import TerminalListener

# A rank waits for as long as another takes to encode its shard. Torchrun detects failed ranks.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
# Torchrun stops rank 0 as soon as another rank exits, so the others wait until it has printed.
_EXIT_DELAY_SECONDS = 1


def is_first_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


def print_error(message: str) -> None:
    """Print ``message`` as one line on the stderr of rank 0."""
    if is_first_rank():
        line = "".join(character if character.isprintable() else " " for character in message)
        print(f"otdist: error: {line}", file=sys.stderr)
    else:
        time.sleep(_EXIT_DELAY_SECONDS)


@contextmanager
def start_computation(device: str | None) -> Iterator[Any]:
    """Show progress and warnings on stderr, and yield torchrun's process group or ``None``."""
    import torch

    try:
        with (
            _join_process_group(device) as group,
            TerminalListener(not is_first_rank()) as listener,
            warnings.catch_warnings(),
            progress.use_listener(listener),
        ):
            warnings.showwarning = listener.warn
            yield group
    except (RankError, torch.OutOfMemoryError) as error:
        raise OSError(str(error)) from error


@contextmanager
def _join_process_group(device: str | None) -> Iterator[Any]:
    import torch
    import torch.distributed as dist

    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield None
        return
    use_cuda = torch.cuda.is_available() and device != "cpu"
    if use_cuda:
        if device not in (None, "cuda"):
            raise ValueError(
                "torchrun assigns one GPU to each rank; remove the index from --device"
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if use_cuda else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
