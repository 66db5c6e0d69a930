"""What the tests of loaders on GPUs share."""

import shutil

import numpy as np
import pytest
import stand_in_gpu
from PIL import Image

from feedline import sources, transforms

LEVEL = 1 / 255


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    if not shutil.which("c++"):
        pytest.skip("the stand-in for a GPU needs a C++ compiler")
    with stand_in_gpu.standing_in(monkeypatch, tmp_path):
        yield stand_in_gpu


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """Whether it is a real one."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return request.param == "cuda"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Twelve smooth pictures, on which decoders agree. Two are not JPEGs."""
    root = tmp_path_factory.mktemp("pictures")
    for number in range(12):
        rows, columns = np.mgrid[: 60 + number, : 90 - number]
        pixels = np.dstack([rows * 2 + number * 5, columns * 2, np.full_like(rows, number * 20)])
        path = root / f"class{number % 3}" / f"{number}.{'png' if number % 6 == 5 else 'jpg'}"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=95, subsampling=0)
    return root


def pictures(root, *last_steps, size=32):
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return sources.ImageFolder(root, transforms.Compose([*steps, *last_steps]))


def on_host(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.array(array)


def assert_same_batches(actual, expected, levels=0):
    actual, expected = list(actual), list(expected)
    assert len(actual) == len(expected) > 0
    for (images, labels), (wanted_images, wanted_labels) in zip(actual, expected, strict=True):
        assert on_host(labels).tolist() == on_host(wanted_labels).tolist()
        assert on_host(images).dtype == on_host(wanted_images).dtype
        np.testing.assert_allclose(on_host(images), on_host(wanted_images), rtol=0, atol=levels * LEVEL)
