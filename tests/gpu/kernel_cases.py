"""Chains that reach every branch of the kernel. As a script, runs them under a sanitizer."""

import os
import sys

import numpy as np
from host_device import SANITIZED, HostDevice
from sample_images import noise, scene

from feedline import transforms as t
from feedline.gluon import transforms as g
from feedline.transforms.cuda.renderer import Renderer
from feedline.transforms.inputs import Inputs
from feedline.transforms.plan import Plan
from feedline.transforms.randomness import Draws

SIZES = [(37, 53), (64, 48), (1, 1), (24, 24), (2, 90), (131, 9), (48, 48), (20, 31)]
CROP = t.RandomResizedCrop((24, 21))
FLIPS = [t.RandomHorizontalFlip(), t.RandomVerticalFlip()]
NORMALISE = [t.ToTensor(), t.Normalize(0.4, 0.25)]
PLANES = t.PILToTensor()
AFFINE = {"degrees": 40, "translate": (0.2, 0.2), "scale": (0.6, 1.5), "shear": 20}

CHAINS = {
    "training": [CROP, *FLIPS, *NORMALISE],
    "evaluation": [t.Resize(28), t.CenterCrop(24), t.ToTensor("float16")],
    "bicubic": [*FLIPS, t.Resize((24, 24), "bicubic"), *FLIPS, t.RandomCrop(9)],
    "nearest": [t.Resize((19, 33), "nearest"), t.RandomCrop(9)],
    "nearest tensor": [PLANES, t.Resize((19, 33), "nearest"), t.RandomCrop(9)],
    "crop past the edge": [*FLIPS, t.CenterCrop(40), *FLIPS, t.RandomCrop(5)],
    **{
        f"padding {mode}": [CROP, t.RandomCrop(12, 14, fill=9, padding_mode=mode), *FLIPS]
        for mode in ("constant", "edge", "reflect", "symmetric")
    },
    "flip after normalising": [CROP, *NORMALISE, *FLIPS, t.Cast("float64")],
    "channels last": [CROP, t.ToTensor("bfloat16"), t.RandomErasing(1, value=0.3), t.ChannelsLast()],
    "erase pixels": [CROP, t.RandomErasing(0.8, value=200), *FLIPS],
    "erase values": [CROP, t.ToTensor(), t.RandomErasing(0.8, value=0.7), t.Normalize(0.5, 0.2)],
    "erase with noise": [CROP, *NORMALISE, t.RandomErasing(0.8, value="random"), t.Cast("float16")],
    "choice": [t.RandomChoice([CROP, t.Resize((24, 21))]), t.RandomApply([t.RandomSolarize(99, 1)])],
    "blur": [CROP, t.GaussianBlur((5, 9))],
    "blur wider than the image": [t.GaussianBlur(7), t.CenterCrop(8)],
    "rotation that expands": [t.RandomRotation(180, expand=True, fill=7), t.CenterCrop(24)],
    "zoom": [t.RandomAffine(0, scale=(0.5, 2), translate=(0.3, 0.3)), t.CenterCrop(24)],
    "bicubic warp": [t.RandomAffine(**AFFINE, interpolation="bicubic", fill=7), t.CenterCrop(24)],
    "gluon training": [g.RandomResizedCrop(24), g.RandomFlipLeftRight(), g.ToTensor(), g.Normalize(0.4, 0.2)],
    **{f"gluon resize {code}": [g.Resize(24, interpolation=code), g.CenterCrop(16)] for code in range(5)},
    "gluon colour": [CROP, g.RandomColorJitter(0.5, 0.5, 0.5, 0.4), g.RandomLighting(0.5)],
    "gluon erasing": [CROP, g.Cast(), g.RandomErasing(1, mean=9), g.ToTensor()],
}
for name, start in {"pillow": [], "tensor": [PLANES]}.items():
    CHAINS |= {
        f"{name} jitter": [CROP, *start, t.ColorJitter(0.6, 0.6, 0.6, 0.5)],
        f"{name} grey": [CROP, *start, t.RandomGrayscale(0.5), t.Grayscale(1), t.Grayscale(3)],
        f"{name} trivial augment": [*start, t.TrivialAugmentWide(), t.CenterCrop(24)],
        f"{name} rand augment": [CROP, *start, t.RandAugment(3)],
        f"{name} nearest warp": [*start, t.RandomAffine(**AFFINE), t.CenterCrop(24)],
        f"{name} smooth warp": [
            *start,
            t.RandomAffine(**AFFINE, interpolation="bilinear", fill=9),
            t.CenterCrop(24),
        ],
    }


def images(channels, copies=1):
    return [
        (noise(*size, seed=seed) if seed % 3 else scene(*size, seed))[..., :channels].copy()
        for seed, size in enumerate(SIZES * copies)
    ]


def allocate(nbytes):
    return np.full(nbytes, 0xCD, np.uint8)


def stacked(stack, steps, inputs, key=5):
    return stack(Plan(steps), inputs, Draws(key, range(100, 100 + len(inputs))), allocate)


def assert_matches_reference(renderer, chain, pictures, key=5):
    """To the bit, which is what lets a colour step follow a resize without widening a difference."""
    inputs = Inputs(pictures, pictures[0].shape[2])
    expected = stacked(Plan.stack, CHAINS[chain], inputs, key)
    actual = stacked(renderer.stack_on_host, CHAINS[chain], inputs, key)
    assert (actual.shape, actual.dtype, actual.strides) == (expected.shape, expected.dtype, expected.strides)
    np.testing.assert_array_equal(actual, expected, err_msg=chain)


if __name__ == "__main__":
    os.environ.pop("LD_PRELOAD")
    whole_blocks = Renderer(HostDevice(threads=None, flags=SANITIZED))
    for number, chain in enumerate(CHAINS):
        pictures = images(1 if number % 4 == 3 else 3)
        assert_matches_reference(whole_blocks, chain, pictures[number % 4 :: 4])
        # Alone, an image has no neighbour whose memory would hide a stray access.
        for key, picture in enumerate(pictures):
            assert_matches_reference(Renderer(HostDevice(threads=2, flags=SANITIZED)), chain, [picture], key)
    sys.stdout.write(f"{whole_blocks.device.launches} launches")
