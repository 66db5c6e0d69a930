import gzip
import io
import os
import pickle
import shutil
import struct
import tarfile
from functools import partial

import numpy as np
import pytest

from feedline.sources import CIFAR10, CIFAR100

BATCHES = {
    CIFAR10: {True: [f"data_batch_{number}" for number in range(1, 6)], False: ["test_batch"]},
    CIFAR100: {True: ["train"], False: ["test"]},
}
LABEL_COUNTS = {CIFAR10: {"labels": 10}, CIFAR100: {"coarse_labels": 20, "fine_labels": 100}}
FOLDERS = {
    (CIFAR10, "binary"): "cifar-10-batches-bin",
    (CIFAR10, "python"): "cifar-10-batches-py",
    (CIFAR100, "binary"): "cifar-100-binary",
    (CIFAR100, "python"): "cifar-100-python",
}


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's str, as the published files have them."""

    def save_string(self, value):
        data = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def python2_dumps(value):
    file = io.BytesIO()
    Python2Pickler(file, protocol=2).dump(value)
    return file.getvalue().replace(b"numpy._core.", b"numpy.core.")


def write_release(root, source, version, dumps=python2_dumps):
    """Returns the folder, and for each value of `train` the HWC images and each kind of label."""
    folder = root / FOLDERS[source, version]
    folder.mkdir()
    rng = np.random.default_rng(0)
    splits = {}
    for train, names in BATCHES[source].items():
        images = rng.integers(0, 256, (3 * len(names), 32, 32, 3), np.uint8)
        labels = {key: rng.integers(0, count, len(images)) for key, count in LABEL_COUNTS[source].items()}
        splits[train] = images, labels
        for number, name in enumerate(names):
            part = slice(3 * number, 3 * number + 3)
            rows = images[part].transpose(0, 3, 1, 2).reshape(3, -1)
            fields = {key: values[part].tolist() for key, values in labels.items()}
            if version == "binary":
                np.column_stack([*fields.values(), rows]).astype(np.uint8).tofile(folder / f"{name}.bin")
            else:
                (folder / name).write_bytes(dumps({**fields, "data": rows}))
    return folder, splits


def pack(folder, source, version):
    archive = folder.parent / f"cifar-{source.__name__.removeprefix('CIFAR')}-{version}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


@pytest.mark.parametrize("source", [CIFAR10, CIFAR100])
@pytest.mark.parametrize("version", ["binary", "python"])
@pytest.mark.parametrize("kept", ["in its folder", "in the root", "gzipped", "packed"])
def test_every_published_form_gives_the_same_arrays(tmp_path, source, version, kept):
    folder, splits = write_release(tmp_path, source, version)
    if kept == "packed":
        pack(folder, source, version)
    elif kept == "gzipped":
        for file in list(folder.iterdir()):
            file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
            file.unlink()
    for train, (images, labels) in splits.items():
        dataset = source(folder if kept == "in the root" else tmp_path, train)
        np.testing.assert_array_equal(dataset.images, images, strict=True)
        np.testing.assert_array_equal(dataset.labels, [*labels.values()][-1], strict=True)
        assert dataset.images.flags.c_contiguous


@pytest.mark.parametrize("source", [CIFAR10, CIFAR100])
@pytest.mark.parametrize("train", [True, False])
def test_samples_are_torchvisions(tmp_path, monkeypatch, source, train):
    oracle = getattr(pytest.importorskip("torchvision.datasets"), source.__name__)
    monkeypatch.setattr(oracle, "_check_integrity", lambda self: True)  # It knows only the real files' MD5.
    monkeypatch.setattr(oracle, "_load_meta", lambda self: None)
    write_release(tmp_path, source, "python")
    pairs = zip(source(tmp_path, train), oracle(tmp_path, train), strict=True)
    for (image, label), (expected, expected_label) in pairs:
        np.testing.assert_array_equal(image, np.asarray(expected), strict=True)
        assert (type(label), label) == (int, expected_label)


@pytest.mark.parametrize("version", ["binary", "python"])
def test_cifar100_has_coarse_labels_too(tmp_path, version):
    _, splits = write_release(tmp_path, CIFAR100, version)
    coarse = CIFAR100(tmp_path, fine_label=False)
    np.testing.assert_array_equal(coarse.labels, splits[True][1]["coarse_labels"])
    assert (len(coarse.classes), len(CIFAR100(tmp_path).classes)) == (20, 100)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_batches_saved_again_by_python3_load(tmp_path, protocol):
    def dumps(fields):
        return pickle.dumps({key.encode(): value for key, value in fields.items()}, protocol)

    _, splits = write_release(tmp_path, CIFAR10, "python", dumps)
    np.testing.assert_array_equal(CIFAR10(tmp_path).images, splits[True][0])


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": MakesFolder()}))
    with pytest.raises(ValueError, match=r"test_batch.*mkdir, which is refused"):
        CIFAR10(tmp_path, train=False)
    assert not (tmp_path / "made").exists()


def test_a_missing_batch_is_named(tmp_path):
    folder, _ = write_release(tmp_path, CIFAR10, "binary")
    (folder / "data_batch_3.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks data_batch_3.*never downloads"):
        CIFAR10(tmp_path)
    pack(folder, CIFAR10, "binary")
    with pytest.raises(ValueError, match=r"binary\.tar\.gz.*lacks data_batch_3"):
        CIFAR10(tmp_path)


@pytest.mark.parametrize(
    ("version", "spoil", "problem"),
    [
        ("binary", lambda data: data[:-1], "whole rows of 3073"),
        ("binary", lambda data: b"", "0 bytes"),
        ("binary", lambda data: b"\x0a" + data[1:], "label 10"),
        ("python", lambda data: data[:5000], "truncated"),
        ("python", lambda data: data.replace(b"labels", b"others"), "'labels'"),
        ("python", lambda data: pickle.dumps([1]), "not a dict"),
        ("python", lambda data: pickle.dumps({"data": np.zeros((1, 3072)), "labels": [0]}), "not of uint8"),
    ],
)
def test_a_bad_batch_is_named_with_its_problem(tmp_path, version, spoil, problem):
    folder, _ = write_release(tmp_path, CIFAR10, version)
    [file] = folder.glob("data_batch_2*")
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{file.name} is damaged.*{problem}"):
        CIFAR10(tmp_path)


def flip_a_bit(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:20000], lambda data: b"<html></html>", partial(flip_a_bit, at=20000)]
)
def test_a_bad_archive_is_named(tmp_path, spoil):
    archive = pack(write_release(tmp_path, CIFAR10, "binary")[0], CIFAR10, "binary")
    archive.write_bytes(spoil(archive.read_bytes()))
    with pytest.raises(ValueError, match=f"{archive.name} is damaged"):
        CIFAR10(tmp_path)
