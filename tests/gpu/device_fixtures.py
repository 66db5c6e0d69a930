"""What the tests of loaders on GPUs share."""

import io

import numpy as np
import pytest
import stand_in_gpu
from PIL import Image

from feedline import sources, transforms

OPTIONS = {"batch_size": 5, "shuffle": True, "seed": 3}


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    with stand_in_gpu.standing_in(monkeypatch, tmp_path):
        yield stand_in_gpu


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """Whether it is a real one."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return request.param == "cuda"


def picture(number, mode="RGB", file_format="JPEG", **options):
    pixels = np.random.default_rng(number).integers(0, 256, (60 + number, 90 - number, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, file_format, **options)
    return file.getvalue()


def cut_short(jpeg):
    """Its headers and its end marker are sound, so only decoding finds that its data runs out."""
    return jpeg[: len(jpeg) // 4] + b"\xff\xd9"


def write_folder(root, files):
    """The files keep their order, and Pillow tells their format by their content."""
    for number, data in enumerate(files):
        path = root / f"class{number // 4:02}" / f"{number:03}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return root


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Twelve pictures of every sampling. Three are not baseline JPEGs."""
    files = [picture(number, subsampling=number % 3) for number in range(12)]
    files[1] = picture(1, "L")
    files[5] = picture(5, file_format="PNG")
    files[7] = picture(7, progressive=True)
    files[11] = picture(11, "CMYK")
    return write_folder(tmp_path_factory.mktemp("pictures"), files)


def pictures(root, *last_steps, size=32):
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return sources.ImageFolder(root, transforms.Compose([*steps, *last_steps]))


def on_host(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get(order="A") if hasattr(array, "get") else np.array(array)


def assert_same_batches(actual, expected):
    actual, expected = list(actual), list(expected)
    assert len(actual) == len(expected) > 0
    for batch, wanted in zip(actual, expected, strict=True):
        for field, wanted_field in zip(batch, wanted, strict=True):
            np.testing.assert_array_equal(on_host(field), on_host(wanted_field), strict=True)
