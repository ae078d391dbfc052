"""Splits, the cache and the loader."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from leafnet import Index, LeafDataModule, LeafnetError, Preprocessing, Record
from leafnet.data import cache
from leafnet.data.splits import make_folds, make_splits, share_of, units

IMAGES = st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["", "", *"abcdefgh"]), st.integers(0, 60)), min_size=1)


@settings(derandomize=True, deadline=None, database=None)
@given(IMAGES, st.integers(0, 9))
def test_a_split_parts_no_group_or_copy_and_trains_every_class(images, seed):
    records = [Record(f"{row}.png", (f"c{label}",), "", group) for row, (label, group, _) in enumerate(images)]
    index, hashes = Index.from_records(Path(), ["label"], records), [str(image[2]) for image in images]
    splits = make_splits(index, hashes, share_of(index.labels, 0.3), 0.2, seed)
    assert set(index.labels[splits == "train"]) == set(index.labels)
    folds = make_folds(index.labels, [units(index.groups, hashes), units(hashes)], seed)
    # Folds part a group only for a class that has no other.
    whole = units(index.groups, hashes)
    kept = [
        g if len(set(whole[index.labels == c])) > 1 else "" for c, g in zip(index.labels, index.groups, strict=True)
    ]
    for sides, columns in ((splits, [index.groups, hashes]), (folds, [kept, hashes])):
        for column in columns:
            assert all(len(set(sides[np.array(column) == key])) == 1 for key in set(column) - {""})


def test_a_split_is_stratified_and_seeded(leaves):
    def splits(**options):
        return LeafDataModule(leaves / "images", image_size=32, **options).splits.reshape(18, 6)

    assert ((splits() == "test").sum(axis=1) == 1).all()
    assert (splits() == splits()).all() and (splits() != splits(split_seed=1)).any()
    assert ((splits(val_share=0.4) == "test") == (splits() == "test")).all()


def test_only_a_class_with_one_plant_has_it_parted():
    labels = np.array([0, 0, 0, 1, 1, 1, 1, 2])
    folds = make_folds(labels, [units(list("pppqqrrs")), np.arange(8)])
    assert len(set(folds[:3])) == 3 and folds[3] == folds[4] != folds[5] == folds[6]


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setenv("LEAFNET_CACHE", "cache")
    Path("d").mkdir()
    for shade in range(4):
        Image.new("L", (20, 20), shade).save(f"d/{shade}.bmp")
    decoded, decode = [], cache.hash_and_decode
    monkeypatch.setattr(
        cache, "hash_and_decode", lambda file, *rest: (decoded.append(file.name), decode(file, *rest))[1]
    )
    return decoded


def shades(size=16, **options):
    store = cache.open_store(Path("d"), [f"{shade}.bmp" for shade in range(4)], Preprocessing(size), **options)
    return store.read(range(4))[:, 0, 0, 0].tolist()


def test_the_cache_decodes_once_and_notices_a_change_that_keeps_size_and_date(folder):
    assert shades() == shades() == [0, 1, 2, 3] and len(folder) == 4
    before = Path("d/2.bmp").stat()
    Image.new("L", (20, 20), 9).save("d/2.bmp")
    os.utime("d/2.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shades() == [0, 1, 9, 3] and folder[4:] == ["2.bmp"]
    assert len(list(Path("cache").rglob("*.u8"))) == 1


def test_runs_that_share_the_cache_build_it_once(folder):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: shades(), range(4))) == [[0, 1, 2, 3]] * 4
    assert len(folder) == 4


@pytest.mark.parametrize("part", ["*.u8", "*.json", "*.npz"])
def test_a_damaged_cache_is_rebuilt(folder, part):
    shades()
    next(Path("cache").rglob(part)).write_bytes(b"[[")
    assert shades() == [0, 1, 2, 3]


@pytest.mark.parametrize("limit_gb", [1, 0])
def test_zeroed_pixels_are_never_read(folder, limit_gb):
    shades()
    pixels = next(Path("cache").rglob("*.u8"))
    pixels.write_bytes(bytes(pixels.stat().st_size))
    assert shades(limit_gb=limit_gb) == shades() == [0, 1, 2, 3]


def test_a_changed_hash_in_the_manifest_is_noticed(folder):
    def hashes():
        return cache.open_store(Path("d"), ["0.bmp"], Preprocessing(16)).hashes

    (digest,) = hashes()
    manifest = next(Path("cache").rglob("*.json"))
    manifest.write_bytes(manifest.read_bytes().replace(digest.encode(), b"0" * len(digest)))
    assert hashes() == [digest]


def cached_bytes():
    return sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file())


def test_the_cache_stays_within_its_limit(folder):
    for size in (160, 170, 180):
        assert shades(size, limit_gb=9e-4) == [0, 1, 2, 3] and cached_bytes() <= 9e5
    assert sorted(file.stat().st_size for file in Path("cache").rglob("*.u8")) == [4 * 3 * 170**2, 4 * 3 * 180**2]


def test_the_limit_counts_the_side_files_of_data_that_is_streamed(folder):
    shades(160, limit_gb=1e-6)
    one = cached_bytes()
    for size in range(161, 166):
        shades(size, limit_gb=2.5 * one / 1e9)
    assert one < cached_bytes() <= 2.5 * one


@pytest.mark.parametrize("limit_gb", [0, 1])
def test_every_unreadable_file_is_listed(folder, limit_gb):
    Path("d/1.bmp").write_text("words")
    Path("d/3.bmp").unlink()
    with pytest.raises(LeafnetError, match=r"(?s)1\.bmp: not an image.*3\.bmp: No such file"):
        shades(limit_gb=limit_gb)


def test_very_many_missing_files_get_a_short_message_before_any_decoding(folder):
    with pytest.raises(LeafnetError, match="and 9,950 more") as refusal:
        cache.open_store(Path("d"), ["0.bmp", *(f"{number}.jpg" for number in range(10_000))], Preprocessing(16))
    assert len(str(refusal.value).splitlines()) == 52 and not folder


def test_nothing_is_written_among_the_images(leaves):
    copy = Path(shutil.copytree(leaves, "copy"))
    before = sorted(copy.rglob("*"))
    assert len(LeafDataModule(copy, image_size=32).store.hashes) == 108
    assert sorted(copy.rglob("*")) == before


def epoch_of(loader, epoch):
    loader.sampler.set_epoch(epoch)
    return [torch.cat(part) for part in zip(*loader, strict=True)]


def test_cached_streamed_and_resident_batches_agree_and_depend_on_the_epoch_alone(leaves):
    cached, resident, streamed = (LeafDataModule(leaves, 32, cache_gb=gb).train_dataloader() for gb in (1, 1, 0))
    assert streamed.dataset.store.pixels is None
    resident.dataset.resident = torch.tensor(resident.dataset.store.pixels)
    images, labels = epoch_of(cached, 3)
    assert images.shape == (56, 3, 32, 32) and labels[:54].bincount().tolist() == [3] * 18
    assert not torch.equal(epoch_of(cached, 4)[1], labels)
    for loader in (cached, streamed, resident):
        torch.testing.assert_close(epoch_of(loader, 3), [images, labels], rtol=0, atol=0)


def test_evaluation_sees_what_prediction_sees(leaves):
    data = LeafDataModule(leaves, 32)
    images, _ = next(iter(data.test_dataloader()))
    expected = data.preprocessing.load(leaves / data.index.paths[data.rows("test")[0]])
    assert np.array_equal(images[0].permute(1, 2, 0), expected)
