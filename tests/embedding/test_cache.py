import os

import pytest

import otdist
from otdist._embedding import cache
from otdist._embedding.encoders.glove import GloveEncoder


@pytest.fixture
def embed(tmp_path, monkeypatch):
    """Embed a small directory, and return the features and whether the encoder ran."""
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("one")
    (tmp_path / "vectors").write_text("one 1\ntwo 2\n")
    calls, forward = [], GloveEncoder._forward
    monkeypatch.setattr(GloveEncoder, "_forward", lambda *args: calls.append(1) or forward(*args))

    def embed_texts(**options):
        calls.clear()
        actual = otdist.embed(tmp_path / "texts", f"glove:{tmp_path}/vectors", **options)
        return actual.features.flatten().tolist(), bool(calls)

    return embed_texts


def test_cache_hit_skips_encoder_until_cache_is_cleared(embed):
    assert [embed(), embed(), embed(cache=False)] == [([1], True), ([1], False), ([1], True)]
    assert otdist.clear_cache() > 0
    assert embed(cache=False) == ([1], True)
    assert not cache.list_entries()


def test_content_change_invalidates_entry_despite_equal_size_and_mtime(embed, tmp_path):
    embed()
    path = tmp_path / "texts" / "a.txt"
    stat = path.stat()
    path.write_text("two")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert embed() == ([2], True)
    (tmp_path / "vectors").write_text("one 1\ntwo 3\n")
    assert embed() == ([3], True)
    assert embed(transform=lambda text: "one") == ([1], True)


def test_corrupt_entry_is_recomputed(embed):
    embed()
    (entry,) = cache.list_entries()
    entry.write_bytes(entry.read_bytes()[:-2])
    assert [embed(), embed()] == [([1], True), ([1], False)]


def test_cache_stays_empty_after_interrupt_or_source_change(embed, tmp_path, monkeypatch):
    forward = GloveEncoder._forward

    def modify_source(*arguments):
        (tmp_path / "texts" / "a.txt").write_text("two")
        return forward(*arguments)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(GloveEncoder, "_forward", modify_source)
    embed()
    monkeypatch.setattr(GloveEncoder, "_forward", interrupt)
    with pytest.raises(KeyboardInterrupt):
        embed()
    assert not cache.list_entries()
