"""Users pickle transforms into models' checkpoints, and datasets to save scanning them again."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from feedline import DataLoader, transforms

# Written by commit 0e951b8, in a folder that it called /proc/self/cwd. It holds that folder's files too.
STORED = pickle.loads(Path(__file__).with_name("pickles-0e951b8.pickle").read_bytes())
IMAGE = np.arange(30 * 40 * 3, dtype=np.uint8).reshape(30, 40, 3)


@pytest.mark.parametrize("name", STORED["transforms"])
def test_a_transform_that_a_release_pickled_still_works(name):
    pickled, shape = STORED["transforms"][name]
    assert pickle.loads(pickled)(IMAGE).shape == shape


@pytest.mark.parametrize("name", STORED["datasets"])
def test_a_dataset_that_a_release_pickled_gives_the_same_samples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, data in STORED["files"].items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)
    pickled, samples = STORED["datasets"][name]
    dataset = pickle.loads(pickled)
    assert [(image.tolist(), label) for image, label in dataset] == samples
    assert [(images[0].tolist(), labels[0]) for images, labels in DataLoader(dataset)] == samples


def test_decode_image_opens_under_the_name_that_a_release_pickled():
    assert pickle.loads(b"cfeedline.transforms.decode\ndecode_image\n.") is transforms.decode_image
