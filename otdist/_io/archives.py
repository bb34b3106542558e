"""Directories, zip archives and tar archives as read-only trees of files."""

import hashlib
import io
import os
import posixpath
import re
import tarfile
import tempfile
import weakref
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from otdist._runtime.errors import translate_read_errors
from otdist._runtime.files import compute_digest, compute_file_digest

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)

# Enough for ImageNet. The index of a zip archive takes about 0.5 KB of memory per entry.
_MAX_ZIP_ENTRIES = 2_000_000
# A tar archive has no index, and reading this many headers takes several seconds.
_MAX_TAR_ENTRIES = 250_000
# A member is read into memory.
_MAX_MEMBER_BYTES = 1 << 30
# Media and text compress far less than this. An archive under the member limit is exempt.
_MAX_EXPANSION_RATIO = 100
# Bounds the temporary file that gives random access to a compressed tar archive.
_MAX_DECOMPRESSED_TAR_BYTES = 32 << 30
# Covers a zip archive's end records and comment, and a tar archive's end marker and padding.
_TRAILER_BYTES = 1 << 17


class FileTree(ABC):
    """Files under a root, named by relative paths with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def list_paths(self) -> list[str]:
        """Return the path of every file, sorted."""

    @abstractmethod
    def get_file(self, path: str) -> Path | io.BytesIO:
        """Return the file's location on disk, or else its content."""

    @abstractmethod
    def compute_digest(self, paths: Sequence[str]) -> str:
        """Return a digest of the content of the files."""


class Directory(FileTree):
    def list_paths(self) -> list[str]:
        with translate_read_errors(self.root):
            return sorted(_walk_directory(self.root, "", frozenset()))

    def get_file(self, path: str) -> Path:
        return self.root / path

    def compute_digest(self, paths: Sequence[str]) -> str:
        try:
            return compute_file_digest(map(self.get_file, paths))
        except OSError as error:
            with translate_read_errors(error.filename or self.root):
                raise


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yield relative file paths. Symbolic links are followed unless they form a cycle."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in list(os.scandir(directory)):
        path = prefix + entry.name
        if entry.is_dir():
            yield from _walk_directory(directory / entry.name, f"{path}/", ancestors | {resolved})
        else:
            yield path


class Archive(FileTree):
    """If ``NAME.zip`` contains only the directory ``NAME``, paths are relative to it."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._total_bytes = 0
        with translate_read_errors(root):
            self._max_bytes = max(_MAX_MEMBER_BYTES, _MAX_EXPANSION_RATIO * root.stat().st_size)
            members = self._read_index()
        prefix = ARCHIVE_SUFFIX.sub("/", root.name)
        has_prefix = all(path.startswith(prefix) or is_hidden(path) for path in members)
        prefix = prefix if has_prefix else ""
        self._members = {path.removeprefix(prefix): member for path, member in members.items()}

    @abstractmethod
    def _read_index(self) -> dict[str, Any]:
        """Return the argument of :meth:`_read_member` for each normalized path."""

    @abstractmethod
    def _read_member(self, member: Any) -> bytes: ...

    def _count_bytes(self, name: str, size: int) -> None:
        """Add a member's declared size to the total, before it is decompressed."""
        _check_limit(size, _MAX_MEMBER_BYTES, f"bytes in its member {name}")
        self._total_bytes += size
        _check_limit(self._total_bytes, self._max_bytes, "decompressed bytes")

    def list_paths(self) -> list[str]:
        return sorted(self._members)

    def get_file(self, path: str) -> io.BytesIO:
        with translate_read_errors(f"{self.root}/{path}"):
            return io.BytesIO(self._read_member(self._members[path]))

    def compute_digest(self, paths: Sequence[str]) -> str:
        contents = (self.get_file(path).getvalue() for path in paths)
        return compute_digest([hashlib.sha256(content).hexdigest() for content in contents])


class ZipArchive(Archive):
    def _read_index(self) -> dict[str, zipfile.ZipInfo]:
        # zipfile parses every entry on opening, so the count is read from the Zip64 end record.
        with self.root.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER_BYTES, 0))
            if record := re.search(rb"PK\x06\x06.{28}(.{8}).{16}PK\x06\x07", file.read(), re.S):
                _check_limit(int.from_bytes(record[1], "little"), _MAX_ZIP_ENTRIES, "entries")
        self._handles: dict[int, zipfile.ZipFile] = {}
        entries = self._get_handle().infolist()
        _check_limit(len(entries), _MAX_ZIP_ENTRIES, "entries")
        for entry in entries:
            self._count_bytes(entry.filename, entry.file_size)
        # Some Windows programs separate directories with backslashes.
        paths = {entry.filename.replace("\\", "/"): entry for entry in entries}
        return {_normalize_path(path): entry for path, entry in paths.items() if path[-1:] != "/"}

    def _get_handle(self) -> zipfile.ZipFile:
        """Return this process's handle. A forked worker would share its parent's file offset."""
        if os.getpid() not in self._handles:
            self._handles[os.getpid()] = zipfile.ZipFile(self.root)
        return self._handles[os.getpid()]

    def _read_member(self, member: zipfile.ZipInfo) -> bytes:
        if member.flag_bits & 1:
            raise ValueError("the file is encrypted; extract the archive first")
        with self._get_handle().open(member) as file:
            return file.read(member.file_size)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": {}}


class TarArchive(Archive):
    """A compressed archive has no random access, so its members are copied to a temporary file."""

    def _read_index(self) -> dict[str, tuple[int, int] | None]:
        with tarfile.open(self.root) as archive:
            if isinstance(archive.fileobj, io.BufferedReader):
                self._data_path = self.root
                return self._scan_members(archive, None)
            self._max_bytes = min(self._max_bytes, _MAX_DECOMPRESSED_TAR_BYTES)
            with tempfile.NamedTemporaryFile(prefix="otdist-", delete=False) as copy:
                self._data_path = Path(copy.name)
                weakref.finalize(self, self._data_path.unlink, missing_ok=True)
                return self._scan_members(archive, copy)

    def _scan_members(self, archive: Any, copy: IO[bytes] | None) -> dict[str, Any]:
        """Return each file's offset and size, or ``None`` if the archive lacks its content."""
        extents: dict[str, tuple[int, int] | None] = {}
        links = {}
        for entry_count, entry in enumerate(archive, 1):
            _check_limit(entry_count, _MAX_TAR_ENTRIES, "entries")
            self._count_bytes(entry.name, entry.size)
            path = _normalize_path(entry.name)
            if entry.isfile() and not entry.issparse():
                extents[path] = entry.offset_data if copy is None else copy.tell(), entry.size
                if copy is not None:
                    copy.write(archive.extractfile(entry).read())
            elif entry.islnk() or entry.issym():
                parent = posixpath.dirname(path) if entry.issym() else ""
                links[path] = _normalize_path(posixpath.join(parent, entry.linkname))
            elif not entry.isdir():
                extents[path] = None
        # tarfile stops silently at a corrupt header. Reading on also verifies the checksum.
        archive.fileobj.seek(archive.offset)
        if not archive.fileobj.read(_TRAILER_BYTES).startswith(bytes(tarfile.BLOCKSIZE)):
            raise EOFError("the end-of-archive marker is missing")
        return extents | {path: extents.get(target) for path, target in links.items()}

    def _read_member(self, member: tuple[int, int] | None) -> bytes:
        if member is None:
            raise ValueError("it is not a regular file, or a link to one in the archive")
        offset, size = member
        with self._data_path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def open_tree(path: Path) -> FileTree | None:
    """Return the tree of a directory or an archive, or ``None`` for any other path."""
    if path.is_dir():
        return Directory(path)
    if not ARCHIVE_SUFFIX.search(path.name):
        return None
    return ZipArchive(path) if path.suffix.lower() == ".zip" else TarArchive(path)


def is_hidden(path: str) -> bool:
    return "/." in f"/{path}" or "__MACOSX/" in path


def _normalize_path(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(
            f"the archive is over the limit of {limit:,} {unit}; extract it and pass the directory"
        )
