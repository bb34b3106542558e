"""The mean of a text's word vectors."""

import functools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from otdist._embedding.encoders.encoder import Preprocessor, PretrainedEncoder
from otdist._embedding.encoders.text import as_string_list
from otdist._embedding.encoders.weights import compute_revision
from otdist._embedding.options import EmbeddingOptions
from otdist._runtime.errors import translate_read_errors

_TOKEN_PATTERN = re.compile(r"\w+|[^\w\s]")


class GloveEncoder(PretrainedEncoder):
    """Looks up each token as written, then in lowercase. A text with no known token is zero."""

    default_batch_size = 2048  # A word's vector is parsed once per batch.

    def __init__(self, name: str, options: EmbeddingOptions, device: torch.device) -> None:
        super().__init__(options, device)
        self._path = Path(name.removeprefix("glove:")).expanduser()
        self._set_provenance(name, compute_revision(self._path), pooling="mean over words")

    def create_preprocessor(self) -> Preprocessor:
        return as_string_list

    def _forward(self, inputs: list[str], notes: Counter[str]) -> Tensor:
        with translate_read_errors(self._path), self._path.open("rb") as file:
            offsets, dim = _index_vocabulary(self._path, self.provenance["revision"])
            bags = [_look_up_tokens(text, offsets) for text in inputs]
            token_offsets = [offset for bag in bags for offset in bag]
            distinct_offsets, indices = np.unique(token_offsets, return_inverse=True)
            # The extra row keeps the table non-empty when no token is known.
            vectors = np.zeros((len(distinct_offsets) + 1, dim), np.float32)
            for row, offset in enumerate(distinct_offsets):
                file.seek(offset)
                vectors[row] = file.readline().split()[1:]
        notes["empty"] += sum(not bag for bag in bags)
        bag_starts = np.cumsum([0, *map(len, bags[:-1])])
        tensors = (torch.from_numpy(array) for array in (indices, vectors, bag_starts))
        tokens, table, starts = (tensor.to(self.device) for tensor in tensors)
        return torch.nn.functional.embedding_bag(tokens, table, starts, mode="mean")


def _look_up_tokens(text: str, offsets: dict[str, int]) -> list[int]:
    words = [token if token in offsets else token.lower() for token in _TOKEN_PATTERN.findall(text)]
    return [offsets[word] for word in words if word in offsets]


@functools.lru_cache(maxsize=1)
def _index_vocabulary(path: Path, revision: str) -> tuple[dict[str, int], int]:
    """Return each word's byte offset, and the dimension. ``revision`` keys the cache."""
    offsets: dict[str, int] = {}
    end, dim = 0, 0
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            start, end, line = end, end + len(line), line.strip()
            if not line or (line_number == 1 and re.fullmatch(rb"\d+ \d+", line)):
                continue  # Word2vec and fastText files start with the word count and dimension.
            space_count = line.count(b" ")
            dim = dim or space_count
            if not dim or space_count < dim:
                raise ValueError(f"line {line_number} is not a word and {dim or 'its'} numbers")
            if space_count == dim:  # A few GloVe words contain spaces, and match no token.
                offsets.setdefault(line.partition(b" ")[0].decode("utf-8-sig"), start)
    if not offsets:
        raise ValueError("the file contains no word vectors")
    return offsets, dim
