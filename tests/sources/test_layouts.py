"""The classes of directory layouts, and archives of them."""

import gc
import io
import pickle
import shutil
import tarfile
import tempfile
import zipfile

import pytest
from PIL import Image

import otdist
from otdist._embedding import cache
from otdist._io.archives import open_tree


@pytest.fixture
def write_images(tmp_path, photos):
    def write(paths):
        for path, photo in zip(paths.split(), photos, strict=False):
            (file := tmp_path / "set" / f"{path}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo).save(file)
        return tmp_path / "set"

    return write


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("images/0 images/1", None),
        ("amazon/images/bike/0 amazon/images/mug/0", "bike mug"),
        ("test/cat/0 train/cat/0 train/dog/0", "cat cat dog"),
        ("train2017/0 val2017/0", None),
        ("seg_test/seg_test/sea/0 seg_train/seg_train/ice/0", "sea ice"),
        ("Testing/images/a/0 Training/images/b/0", "a b"),
        ("test/0 train/cat/0 train/dog/0", None),
        ("cat/test/0 cat/train/0 dog/train/0", "cat cat dog"),
        ("bus/0 train/0", "bus train"),
        ("bullet_train/0 toy_train/0", "bullet_train toy_train"),
        ("shard_0/0 shard_1/0", None),
        ("fold1/a/0 fold2/b/0", "a b"),
        ("images_001/images/0 images_002/images/0", None),
        ("00000/0 01000/0", None),
        ("00000/img00 00000/img01 00001/img02", None),
        ("000/a/0 000/b/0 001/a/0", "a b a"),
        ("0/0 1/1 2/2", "0 1 2"),
        ("000/0 001/0", "000 001"),
        ("class_0/0 class_1/0", "class_0 class_1"),
        ("00000/0 00001/0 00001/1", "00000 00001 00001"),
        ("2019/0 2020/0", "2019 2020"),
    ],
)
def test_classes_exclude_wrappers_splits_and_shards(write_images, paths, expected):
    actual = otdist.embed(write_images(paths), "pixels")
    assert len(actual) == len(paths.split())
    assert expected == (None if actual.labels is None else " ".join(actual.labels))


@pytest.mark.parametrize(
    "paths", ["images/0 masks/0", "misc/0 test/0 train/0", "00000/0 00001/0", "001/0 002/1"]
)
def test_ambiguous_layout_requires_label_column(write_images, paths):
    directory = write_images(paths)
    with pytest.raises(ValueError, match=r"set: .*label_column=0.*label_column=False"):
        otdist.embed(directory, "pixels")
    assert otdist.embed(directory, "pixels", label_column=False).labels is None
    actual = otdist.embed(directory, "pixels", label_column=0)
    assert list(actual.labels) == [path.split("/")[0] for path in paths.split()]
    with pytest.raises(ValueError, match="no such directory level"):
        otdist.embed(directory, "pixels", label_column=1)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("base", [".", "set"])
def test_archive_reads_as_its_directory(write_images, tmp_path, archive_format, base):
    directory = write_images("train/é/0 train/b/1 train/b/0 test/b/0 .hidden/0")
    (directory / "train/b/2.png").hardlink_to(directory / "train/b/1.png")
    (directory / "train/b/3.png").symlink_to("../é/0.png")
    root = directory if base == "." else tmp_path
    path = shutil.make_archive(tmp_path / "out" / "set", archive_format, root, base)
    expected = otdist.embed(directory, "pixels")
    for workers in (0, 2):
        actual = otdist.embed(path, "pixels", workers=workers, batch_size=1)
        assert actual.features.equal(expected.features)
        assert (actual.ids, actual.notes) == (expected.ids, expected.notes)
        assert list(actual.labels) == list(expected.labels)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts").mkdir()
    for index in range(40):
        (tmp_path / "texts" / f"{index}.txt").write_text("one")
    (tmp_path / "vectors").write_text("one 1\ntwo 2\n")
    return tmp_path / "texts"


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_cache_follows_archive_content(texts, tmp_path, archive_format):
    for word, value, entry_count in (("one", 1, 1), ("one", 1, 1), ("two", 2, 2)):
        (texts / "0.txt").write_text(word)
        path = shutil.make_archive(texts, archive_format, texts)
        assert otdist.embed(path, f"glove:{tmp_path}/vectors").features[0] == value
        assert len(cache.list_entries()) == entry_count


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_is_picklable_and_leaves_no_file(texts, tmp_path, monkeypatch, archive_format):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    tree = open_tree(tmp_path / shutil.make_archive(texts, archive_format, texts))
    for _ in range(2):
        assert pickle.loads(pickle.dumps(tree)).get_file("0.txt").read() == b"one"
    del tree
    gc.collect()
    assert not list((tmp_path / tempfile.tempdir).iterdir())


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_truncated_archive_is_rejected(texts, tmp_path, archive_format):
    path = tmp_path / shutil.make_archive(texts, archive_format, texts)
    content = path.read_bytes()
    lengths = (0, 5120, 5200) if archive_format == "tar" else (0, len(content) // 2, -4)
    for length in lengths:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=f"{path.name}: the file is corrupt or truncated"):
            otdist.embed(path, len)


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_entry_limit(texts, monkeypatch, archive_format):
    monkeypatch.setattr(f"otdist._io.archives._MAX_{archive_format.upper()}_ENTRIES", 30)
    with pytest.raises(ValueError, match="over the limit of 30 entries"):
        otdist.embed(shutil.make_archive(texts, archive_format, texts), len)


def test_zip64_entry_count_is_checked_before_the_index_is_read(texts, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 10)
    path = shutil.make_archive(texts, "zip", texts)
    monkeypatch.setattr("otdist._io.archives._MAX_ZIP_ENTRIES", 30)
    monkeypatch.delattr(zipfile, "ZipFile")
    with pytest.raises(ValueError, match="over the limit of 30 entries"):
        otdist.embed(path, len)


def test_declared_sizes_are_checked_before_decompression(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name in ("0.png", "1.png"):
            archive.writestr(name, b"")
            archive.getinfo(name).file_size = 1 << 30
    with pytest.raises(ValueError, match=r"set\.zip: .* 1,073,741,824 decompressed bytes"):
        otdist.embed(tmp_path / "set.zip")
    entry = tarfile.TarInfo("0.png")
    entry.size = 2 << 30
    (tmp_path / "set.tar").write_bytes(entry.tobuf())
    with pytest.raises(ValueError, match=r"bytes in its member 0\.png"):
        otdist.embed(tmp_path / "set.tar")


def test_tar_link_is_not_followed_outside_the_archive(texts, tmp_path):
    entry = tarfile.TarInfo("0.txt")
    entry.type, entry.linkname = tarfile.SYMTYPE, str(texts / "1.txt")
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(entry, io.BytesIO())
    with pytest.raises(ValueError, match=r"set\.tar/0\.txt: it is not a regular file"):
        otdist.embed(tmp_path / "set.tar", len)


def test_documentation_is_not_a_text_row(tmp_path):
    for name in ("README.txt", "neg/0.txt", "pos/0.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    actual = otdist.embed(tmp_path, lambda texts: [[1]] * len(texts))
    assert (list(actual.labels), actual.notes) == (["neg", "pos"], {"skipped": 1})


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_only_table_of_an_archive_is_read(tmp_path, archive_format):
    (directory := tmp_path / "set").mkdir()
    (directory / "README.txt").write_text("A table.")
    (directory / "rows.csv").write_text("u,v,label\n1.5,2.5,a\n3.5,4.5,b\n")
    for source in (directory, shutil.make_archive(directory, archive_format, directory)):
        actual = otdist.embed(source)
        assert (actual.features.tolist(), actual.classes) == ([[1.5, 2.5], [3.5, 4.5]], ("a", "b"))


def test_labeled_path_strings_are_files(write_images, photos):
    paths = sorted(map(str, write_images("0 1 2").iterdir()))
    for source in ((paths, [5, 6, 5]), list(zip(paths, [5, 6, 5], strict=True))):
        actual = otdist.embed(source, "pixels")
        assert actual.features.equal(otdist.embed(photos[:3], "pixels").features)
        assert (actual.ids, actual.labels.tolist()) == (paths, [5, 6, 5])
    with pytest.raises(ValueError, match="the paths must be all images"):
        otdist.embed([*paths, "Thumbs.db"])
