"""timm's transforms, its ImageDataset and the loader that it builds."""

import io

import pytest
import torch
from hook_checks import assert_alike, assert_as_written
from PIL import Image
from sample_images import encode, scene
from timm.data import ImageDataset, auto_augment, create_loader, create_transform
from timm.data import transforms as timm_transforms
from torchvision import datasets
from torchvision.transforms import Compose

from feedline.torch import DataLoader

JPEG = encode(scene(45, 61))


def assert_runs_natively(transform, passes, seeds=8):
    made = assert_as_written(lambda: transform(Image.open(io.BytesIO(JPEG)).convert("RGB")), seeds)
    assert not isinstance(made, str) and any(passes)


@pytest.mark.parametrize("name", auto_augment.NAME_TO_OP)
def test_each_operation_draws_and_does_as_written(name, passes):
    hparams = {"magnitude_std": 3, "translate_const": 20, "img_mean": (1, 120, 240)}
    operation = auto_augment.AugmentOp(name, prob=0.9, magnitude=8, hparams=hparams)
    compose = Compose([auto_augment.RandAugment([operation], 1), timm_transforms.MaybePILToTensor()])
    assert_runs_natively(compose, passes)


@pytest.mark.parametrize("config", ["rand-m9-mstd0.5-inc1", "rand-m7-n3-tweights", "original", "v0", "3a"])
def test_each_policy_draws_and_does_as_written(config, passes):
    _, policy, _ = create_transform(32, True, auto_augment=config, color_jitter=None, separate=True)
    assert_runs_natively(policy, passes, seeds=30)


@pytest.mark.parametrize("use_prefetcher", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"is_training": True, "interpolation": "random"},
        {"is_training": True, "train_crop_mode": "rkrc"},
        {"is_training": True, "train_crop_mode": "rkrr"},
        {"is_training": True, "no_aug": True},
        {"is_training": True, "interpolation": "lanczos"},
        {"interpolation": "bicubic"},
        {"interpolation": "hamming"},
        {"interpolation": "box", "crop_mode": "border"},
        {"crop_mode": "squash"},
        {"crop_mode": "border"},
        {"input_size": (3, 20, 32)},
    ],
    ids=str,
)
def test_training_and_evaluation_transforms_run_natively(options, use_prefetcher, passes):
    options = {"input_size": 32, "color_jitter": None, "std": (1, 1, 1), **options}
    compose = create_transform(**options, use_prefetcher=use_prefetcher)
    assert_runs_natively(compose, passes)


def test_the_uint8_arrays_of_older_releases_are_kept(passes):
    compose = Compose(
        [timm_transforms.RandomResizedCropAndInterpolation(20), timm_transforms.ToNumpy(), torch.tensor]
    )
    assert_runs_natively(compose, passes)


def test_an_operation_of_the_users_joins_the_pass(passes):
    policy = auto_augment.rand_augment_transform("rand-m9-p1", {})
    for operation in policy.ops:
        operation.aug_fn = lambda image, *_, **__: image.rotate(180)
    assert_runs_natively(policy, passes)
    assert passes[-1] == "mirror upend mirror upend"


def test_the_real_create_loader_decodes_windows_and_still_skips_a_damaged_file(photographs, decodes):
    damaged = photographs / "a" / "2.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-300])

    def epoch(convert):
        loader = create_loader(
            ImageDataset(str(photographs)), 32, 8, num_workers=0, std=(1, 1, 1), device=torch.device("cpu")
        )
        loader.loader = convert(loader.loader)
        return loader.loader, *next(iter(loader))

    _, their_images, their_labels = epoch(lambda loader: loader)
    decodes.clear()
    loader, images, labels = epoch(DataLoader.from_loader)
    assert_alike(images, their_images)
    assert torch.equal(labels, their_labels) and torch.equal(images[1], images[2])
    assert decodes == ["whole", "Pillow"] + ["window"] * 7
    assert "Resize, CenterCrop, MaybePILToTensor" in DataLoader(loader.dataset).explain()


def test_timms_transform_on_a_recognised_folder_decodes_windows(photographs, decodes):
    transform = create_transform(32, True, auto_augment="rand-m9-inc1", re_prob=0.5)
    loader = DataLoader(datasets.ImageFolder(photographs, transform), batch_size=8, seed=1)
    assert "postponed: decoding" in loader.explain()
    images, _ = next(iter(loader))
    assert (images.shape, images.dtype) == ((8, 3, 32, 32), torch.float32)
    assert decodes == ["whole"] + ["window"] * 7
