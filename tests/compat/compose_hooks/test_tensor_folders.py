"""A folder whose loader only calls `decode_image` decodes no more of a file than its first steps need."""

import functools

import pytest
import torch
import torchvision
from hook_checks import assert_as_written
from sample_images import encode, odd_files, scene
from torchvision import datasets
from torchvision.io import ImageReadMode, decode_image, read_image
from torchvision.transforms import v2

from feedline.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

KEPT = []


def training(*first):
    crop = v2.RandomResizedCrop(16)
    return v2.Compose([*first, crop, v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])


def keeping(image):
    KEPT.append(image)
    return image


ONLY_DECODING = {
    "itself": decode_image,
    "read_image": read_image,
    "partial": functools.partial(decode_image, mode="RGB"),
    "lambda": lambda path: decode_image(path, mode="RGB"),
    "dotted": lambda path: torchvision.io.read_image(path, ImageReadMode.RGB),
}
DOING_MORE = {
    "keeps it": lambda path: keeping(decode_image(path)),
    "changes it": lambda path: decode_image(path) // 2,
    "caches it": functools.cache(decode_image),
    "grey": lambda path: decode_image(path, mode="GRAY"),
    "upright": lambda path: decode_image(path, apply_exif_orientation=True),
}


@pytest.mark.parametrize("loader", [*ONLY_DECODING, *DOING_MORE])
def test_only_a_loader_that_does_nothing_else_decodes_a_window(loader, photographs, decodes):
    folder = datasets.ImageFolder(photographs, training(), str, (ONLY_DECODING | DOING_MORE)[loader])
    assert assert_as_written(lambda: folder[5], seeds=10)[1] == "1"
    assert decodes.count("window") == 10 * (loader in ONLY_DECODING)
    assert all(type(image) is torch.Tensor for image in KEPT)


@pytest.mark.parametrize(
    "transform",
    [None, keeping, training(keeping), training(v2.ToImage()), v2.Compose([v2.CenterCrop(9)])],
    ids=["none", "function", "own step first", "ToImage", "view"],
)
def test_any_transform_gets_or_gives_what_it_would(transform, photographs):
    folder = datasets.ImageFolder(photographs, transform, loader=decode_image)
    assert len(assert_as_written(lambda: folder[0], seeds=3)) == 2
    assert all(type(image) is torch.Tensor for image in KEPT)


def test_odd_and_damaged_files_give_torchvisions_pixels_and_errors(photographs):
    folder = datasets.ImageFolder(photographs, training(), loader=ONLY_DECODING["lambda"])
    jpeg, path = encode(scene(70, 93)), photographs / "a" / "0.jpg"
    for data in [
        *odd_files().values(),
        jpeg[:-400],
        jpeg[:900] + bytes(200) + jpeg[1100:],
        jpeg[:900] + jpeg[-2:],
    ]:
        path.write_bytes(data)
        assert_as_written(lambda: folder[0], seeds=3)
    path.unlink()
    assert "No such file" in assert_as_written(lambda: folder[0])


@pytest.mark.filterwarnings("ignore:scaled_decode")
def test_workers_give_torchs_batches_even_with_scaled_decode(photographs):
    folder = datasets.ImageFolder(photographs, v2.Compose([v2.Resize((6, 6))]), loader=decode_image)
    with DataLoader(folder, batch_size=8, num_workers=1, scaled_decode=True) as loader:
        [(images, _)] = loader
    assert torch.equal(images, torch.stack([image for image, _ in folder]))
