"""Sources with one item per file, or per line of a text file."""

import gzip
import io
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from otdist._embedding.sources import images
from otdist._embedding.sources.audio import AUDIO_SUFFIXES, read_audio
from otdist._embedding.sources.layout import infer_labels
from otdist._embedding.sources.source import Chunk, IndexedSource, Source
from otdist._io.archives import FileTree, is_hidden
from otdist._runtime.errors import translate_read_errors
from otdist._runtime.files import compute_digest, compute_file_digest

# In order of precedence, because a directory of images often contains annotations as text.
_SUFFIXES = {"image": images.IMAGE_SUFFIXES, "audio": AUDIO_SUFFIXES, "text": (".txt",)}
_MODALITIES = {suffix: modality for modality in _SUFFIXES for suffix in _SUFFIXES[modality]}
_DOCUMENTATION_NAME = re.compile(r"(^|/)(readme|licen[cs]e)(\.(txt|md|rst))?$", re.IGNORECASE)


def list_data_files(paths: list[str]) -> list[str]:
    """Return the paths that are not hidden files, a README or a license."""
    return [path for path in paths if not is_hidden(path) and not _DOCUMENTATION_NAME.search(path)]


def get_file_modality(path: str | os.PathLike[str]) -> str | None:
    # splitext is five times faster than Path.suffix, which matters in a large directory.
    return _MODALITIES.get(os.path.splitext(path)[1].lower())  # noqa: PTH122


class FileSource(IndexedSource):
    """One item per file. A row's id is its path in ``tree``.

    Args:
        frames: For each row that is one of several frames of a file, its path and frame index.
    """

    reads_files = True

    def __init__(
        self,
        tree: FileTree,
        ids: Sequence[str],
        kind: str,
        labels: list[str] | None,
        frames: Mapping[str, tuple[str, int]] | None = None,
    ) -> None:
        self.tree, self.ids, self.labels, self.frames = tree, ids, labels, frames or {}
        self.kind, self.length, self.has_labels = kind, len(ids), labels is not None
        self.label_source = "given labels" if self.has_labels else None
        self.accepted_options = ("frames",) if kind == "image" else ()

    @classmethod
    def from_tree(
        cls, tree: FileTree, paths: list[str], modality: str | None, label_column: Any
    ) -> "FileSource":
        """Select the visible files of one modality from ``paths``. Subdirectories are classes."""
        ids_by_modality: dict[str | None, list[str]] = {}
        for path in list_data_files(paths):
            ids_by_modality.setdefault(get_file_modality(path), []).append(path)
        kinds = [kind for kind in _SUFFIXES if kind in ids_by_modality and modality in (None, kind)]
        if not kinds:
            raise ValueError(
                f"{tree.root} contains no supported files, and {len(paths)} others; the accepted "
                f"formats are {' '.join(_SUFFIXES.get(modality or '', _MODALITIES))} .parquet"
            )
        if kinds[:2] == ["image", "audio"]:
            raise ValueError(f"{tree.root} contains both images and audio; pass an encoder for one")
        ids = ids_by_modality[kinds[0]]
        level = int(label_column) if re.fullmatch(r"-?[0-9]+", str(label_column)) else None
        with translate_read_errors(tree.root):
            labels, notes = (None, {}) if label_column is False else infer_labels(ids, level)
        source = cls(tree, ids, kinds[0], labels)
        source.label_source = source.label_source and "subdirectories"
        source.notes = {"skipped": len(paths) - len(ids), **notes}
        source.accepted_options += () if level is None else ("label_column",)
        return source

    def split_frames(self) -> None:
        """Make a row of each frame of a file that has several, with the id ``PATH#INDEX``."""
        ids: list[str] = []
        rows, frames = [], {}
        for row, path in enumerate(self.ids):
            indices = images.read_frame_indices(*self._get_file(path))
            file_frames = {f"{path}#{index}": (path, index) for index in indices}
            frames.update(file_frames if len(indices) > 1 else {})
            ids += file_frames if len(indices) > 1 else [path]
            rows += [row] * len(indices)
        self.ids, self.frames, self.length = ids, frames, len(ids)
        self.labels = self.labels and [self.labels[row] for row in rows]

    def read(self, row_slice: slice) -> Chunk:
        ids, labels = self.ids[row_slice], self.labels and self.labels[row_slice]
        return Chunk(list(map(self.item, ids)), labels, ids=ids)

    def item(self, row_id: str) -> Any:
        path, frame = self.frames.get(row_id, (row_id, None))
        file, name = self._get_file(path)
        if self.kind == "image":
            return images.read_image(file, name, frame)
        if self.kind == "audio":
            return read_audio(file, name)
        with (
            translate_read_errors(name),
            file.open("rb") if isinstance(file, Path) else file as raw,
        ):
            return io.TextIOWrapper(raw, "utf-8-sig").read()

    def _get_file(self, path: str) -> tuple[Path | io.BytesIO, str]:
        """Return the file, and its name for messages."""
        file = self.tree.get_file(path)
        return file, str(file) if isinstance(file, Path) else f"{self.tree.root}/{path}"

    def _list_paths(self) -> list[str]:
        return list(dict.fromkeys(self.frames.get(row_id, (row_id,))[0] for row_id in self.ids))

    def compute_fingerprint(self) -> str:
        content_digest = self.tree.compute_digest(self._list_paths())
        return compute_digest(list(self.ids), self.labels, self.notes, content_digest)

    def read_image_shapes(self) -> set[tuple[int, int, int]]:
        return {images.read_image_shape(*self._get_file(path)) for path in self._list_paths()}


class TextLineSource(Source):
    """A UTF-8 text file with one item per non-blank line."""

    kind = "text"

    def __init__(self, path: Path) -> None:
        self._path = path
        self.length = sum(1 for _ in self._read_lines())
        if not self.length:
            raise ValueError(f"{path}: the file has no text")

    def _read_lines(self) -> Iterator[str]:
        path = self._path
        open_file = gzip.open if path.suffix.lower() == ".gz" else open
        with translate_read_errors(path), open_file(path, "rt", encoding="utf-8-sig") as file:
            yield from filter(None, map(str.strip, file))

    def read_chunks(self, chunk_size: int, start: int, stop: int | None) -> Iterator[Chunk]:
        lines = itertools.islice(self._read_lines(), start, stop)
        while items := list(itertools.islice(lines, chunk_size)):
            yield Chunk(items)

    def compute_fingerprint(self) -> str:
        return compute_file_digest([self._path])
