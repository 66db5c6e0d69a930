"""Images' sizes come from their headers, and batches of one aspect bucket are fused."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from stored_images import tar_bytes, write_records
from torchvision import transforms as tv

import feedline.torch
from feedline import BucketSampler, DataLoader, transforms
from feedline.sources import ImageFolder, RecordIO, TarShards, image_sizes

SHAPES = [(40, 40), (30, 41), (60, 29), (31, 40), (43, 42), (90, 44), (3, 200), (45, 60)] * 2


def encoded(shape, file_format="JPEG", orientation=1, **options):
    (exif := Image.Exif())[0x0112] = orientation
    pixels = np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), file_format, exif=exif, **options)
    return file.getvalue()


def write_folder(root, images):
    (root / "a").mkdir(exist_ok=True)
    for number, data in enumerate(images):
        (root / "a" / f"{number:02}.jpg").write_bytes(data)
    return root


@pytest.mark.parametrize("exif_rotation", [False, True])
def test_sizes_are_those_of_the_decoded_images(tmp_path, exif_rotation):
    formats = ("JPEG", "PNG", "WEBP", "TIFF")
    images = [encoded((150, 120), name, orientation) for name in formats for orientation in (3, 6)]
    images += [encoded((9, 20), orientation=8, icc_profile=bytes(100_000)), encoded((5, 7), "BMP")]
    (tmp_path / "a.tar").write_bytes(tar_bytes((f"{at}.jpg", data) for at, data in enumerate(images)))
    for dataset in (
        ImageFolder(write_folder(tmp_path, images), exif_rotation=exif_rotation),
        RecordIO(write_records(tmp_path / "a.rec", [0] * len(images), images), exif_rotation=exif_rotation),
        TarShards(tmp_path / "a.tar", label=None, exif_rotation=exif_rotation),
    ):
        assert dataset.image_sizes.tolist() == [list(image.shape[:2]) for image, _ in dataset]
        assert dataset.image_sizes[1].tolist() == ([120, 150] if exif_rotation else [150, 120])


def test_sizes_are_read_once_until_a_file_changes(tmp_path, monkeypatch):
    opened, open_image = [], image_sizes.open_image
    monkeypatch.setattr(image_sizes, "open_image", lambda data: opened.append(data) or open_image(data))
    write_folder(tmp_path, map(encoded, SHAPES[:3]))
    for _ in range(2):
        assert (ImageFolder(tmp_path).image_sizes.tolist(), len(opened)) == (list(map(list, SHAPES[:3])), 3)
    write_folder(tmp_path, [encoded((8, 9))])
    assert ImageFolder(tmp_path).image_sizes[0].tolist() == [8, 9]


def test_resizing_to_a_bucket_crops_the_middle_and_then_resizes():
    image = Image.open(io.BytesIO(encoded((50, 120))))
    step = transforms.ResizeToBucket([(16, 16), (16, 32), (32, 16)])
    expected = image.crop((10, 0, 110, 50)).resize((32, 16), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(step(np.array(image)), expected)
    assert transforms.ResizeToBucket(512).output_size((300, 400)) == (448, 592)
    with pytest.raises(ValueError, match="an aspect ratio of its own"):
        transforms.ResizeToBucket([(8, 8), (16, 16)])


def bucketed(root, size=32):
    steps = [transforms.ResizeToBucket(size, multiple=4), transforms.RandomHorizontalFlip()]
    return ImageFolder(root, transforms.Compose([*steps, transforms.ToTensor()]))


def images_of(dataset, sizes, buckets=None, seed=2, **options):
    sampler = BucketSampler(sizes, 3, buckets=buckets)
    with feedline.torch.DataLoader(dataset, batch_sampler=sampler, seed=seed, **options) as loader:
        return [(images.shape, images.numpy().tobytes()) for images, _ in loader]


def test_a_batch_of_one_bucket_is_fused(tmp_path, anywhere):
    dataset = bucketed(write_folder(tmp_path, map(encoded, SHAPES)))
    assert "fused: collation" in DataLoader(dataset, batch_size=3).explain()
    expected = images_of(dataset, dataset.image_sizes, fuse=False)
    assert images_of(dataset, dataset.image_sizes, **anywhere) == expected
    assert {shape[2:] for shape, _ in expected} == {(32, 32), (28, 36), (44, 24), (16, 64)}


def test_with_no_seed_the_steps_around_it_draw_as_written(tmp_path):
    own = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ResizeToBucket(32)])
    recipe = tv.Compose([own, tv.ToPILImage(), tv.RandomVerticalFlip(), tv.ToTensor()])
    dataset, found = ImageFolder(write_folder(tmp_path, map(encoded, SHAPES)), recipe), []
    assert "fused: collation" in feedline.torch.DataLoader(dataset, batch_size=3).explain()
    for fuse in (True, False):
        random.seed(0)
        torch.manual_seed(0)
        found.append(images_of(dataset, dataset.image_sizes, seed=None, fuse=fuse))
    assert found[0] == found[1]


def test_joined_datasets_share_a_users_own_buckets(tmp_path):
    buckets, root = [(8, 24), (16, 8)], write_folder(tmp_path, map(encoded, SHAPES))
    joined = torch.utils.data.ConcatDataset([bucketed(root, buckets), bucketed(root, buckets)])
    given = joined, np.concatenate([each.image_sizes for each in joined.datasets]), buckets
    assert "fused: collation" in DataLoader(joined, batch_size=3).explain()
    assert images_of(*given) == images_of(*given, fuse=False)


def test_a_batch_of_several_buckets_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\(32, 32\) and \(28, 36\) cannot share a batch.*BucketSampler"):
        list(DataLoader(bucketed(write_folder(tmp_path, map(encoded, SHAPES))), batch_size=2))


def test_a_bad_image_is_replaced_from_its_own_bucket(tmp_path, caplog):
    images = [*map(encoded, SHAPES), b"no image", encoded((60, 30))[:-400], encoded((200, 50))[:-400]]
    dataset = bucketed(write_folder(tmp_path, images))
    assert dataset.image_sizes[16:].tolist() == [[0, 0], [60, 30], [200, 50]]
    assert "16.jpg" in caplog.text
    found = images_of(dataset, dataset.image_sizes, on_error="replace", max_error_share=1)
    assert sum(shape[0] for shape, _ in found) == len(images)
