"""A compiled Compose makes the draws, the types and the pixels that it makes as written."""

import io

import numpy as np
import pytest
import torch
from hook_checks import assert_alike, assert_as_written, assert_compiled_alike, left_as_written, seeded
from PIL import Image, ImageOps
from sample_images import encode, scene
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.compat.compose_hooks import chains
from feedline.compat.compose_hooks.hooks import ComposeHooks
from feedline.compiler.segments.library_draws import CompiledSegment

BILINEAR = v1.InterpolationMode.BILINEAR
RGB = Image.fromarray(scene(45, 61))
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]

# Each with the levels by which it may differ on tensors. On Pillow images only the blur may differ.
STEPS = {
    "resized crop": (lambda t: t.RandomResizedCrop((24, 30)), 1),
    "resize": (lambda t: t.Resize(20), 1),
    "nearest resize": (lambda t: t.Resize((20, 70), t.InterpolationMode.NEAREST), 0),
    "centre crop": (lambda t: t.CenterCrop((50, 20)), 0),
    "crop": (lambda t: t.RandomCrop(20), 0),
    "crop of the full height": (lambda t: t.RandomCrop((45, 20)), 0),
    "padded crop": (lambda t: t.RandomCrop(40, (1, 2, 3, 4), padding_mode="reflect"), 0),
    "crop padded if needed": (lambda t: t.RandomCrop((56, 30), 2, pad_if_needed=True, fill=9), 0),
    "flips": (lambda t: t.Compose([t.RandomHorizontalFlip(), t.RandomVerticalFlip(0.3)]), 0),
    "jitter": (lambda t: t.ColorJitter(0.4, 0.4, 0.4, 0.1), 1),
    "some jitter": (lambda t: t.ColorJitter(contrast=0.5), 1),
    "grey": (lambda t: t.RandomGrayscale(0.5), 0),
    "solarize": (lambda t: t.RandomSolarize(100), 0),
    "blur": (lambda t: t.GaussianBlur((3, 5)), 1),
    "rotation": (lambda t: t.RandomRotation(50, BILINEAR, expand=True, fill=7), 1),
    "affine": (lambda t: t.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), (-5, 5, -9, 9), BILINEAR), 1),
    "apply": (lambda t: t.RandomApply([t.RandomCrop(20), t.Grayscale()], 0.6), 0),
    "choice": (lambda t: t.RandomChoice([t.RandomCrop(9), t.Pad(3), t.RandomVerticalFlip()], [1, 2, 3]), 0),
    "RandAugment": (lambda t: t.RandAugment(1, interpolation=BILINEAR), 1),
    "TrivialAugment": (lambda t: t.TrivialAugmentWide(interpolation=BILINEAR, fill=[3]), 1),
    "AutoAugment": (lambda t: t.AutoAugment(), 1),
}


@pytest.fixture
def segments(monkeypatch):
    """The lengths of the compiled segments that have run."""
    lengths, call = [], CompiledSegment.__call__

    def noting_call(segment, image):
        if chains.current.get():  # A trial of the segment runs outside the hooks.
            lengths.append(segment.length)
        return call(segment, image)

    monkeypatch.setattr(CompiledSegment, "__call__", noting_call)
    return lengths


@pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_draws_and_does_as_written(api, mode, name, segments):
    make, levels = STEPS[name][0], int(name == "blur")
    compose, seeds = api.Compose([make(api), v1.ToTensor()]), 40 if "Augment" in name else 8
    assert_compiled_alike(compose, RGB.convert(mode), levels / 255, seeds=seeds)
    assert len(segments) == seeds and min(segments) >= 2


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, tv_tensors.Image], ids=["tensor", "tv_tensor"])
def test_a_step_on_uint8_tensors_draws_and_does_as_written(name, wrap, segments):
    make, levels = STEPS[name]
    compose = v2.Compose([make(v2), v2.ToDtype(torch.float32, scale=True)])
    image = wrap(v1.PILToTensor()(RGB).contiguous())
    assert_compiled_alike(compose, image, levels / 255, 0.001 * (name == "AutoAugment"), 16, exact=False)
    assert len(segments) == 16 and min(segments) >= 2


def test_an_array_from_opencv_is_compiled_from_to_pil_image_on(segments):
    compose = v1.Compose([v1.ToPILImage(), v1.RandomCrop(20), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    assert_compiled_alike(compose, scene(45, 61)[..., ::-1])
    assert set(segments) == {4}


def test_a_step_of_the_users_gets_a_plain_pillow_image_between_two_segments(segments):
    given = []

    def invert(image):
        given.append((type(image), image.mode, image.info))
        return ImageOps.invert(image)

    image = RGB.copy()
    image.info["comment"] = b"kept"
    steps = [v1.Resize(20), invert, v1.RandomHorizontalFlip(), v1.ToTensor(), v1.RandomErasing(1)]
    assert_compiled_alike(v1.Compose([v1.Resize(30), invert, *steps]), image)
    assert given[0] == given[2] == (Image.Image, "RGB", {"comment": b"kept"})
    assert segments[:3] == [1, 1, 2]


@pytest.mark.parametrize("mode", ["P", "RGBA", "I", "1"])
def test_other_modes_run_as_written(mode, segments):
    assert_compiled_alike(
        v1.Compose([v1.RandomResizedCrop(20), v1.RandomHorizontalFlip()]), RGB.convert(mode)
    )
    assert not segments


def test_a_compose_that_is_given_a_mask_calls_its_own_steps(segments):
    compose = v2.Compose([v2.RandomResizedCrop(20), v2.ToImage()])
    mask = tv_tensors.Mask(torch.zeros(3, 45, 61, dtype=torch.uint8))
    with ComposeHooks()():
        image, made = compose(RGB, mask)
        assert type(compose(mask)) is type(compose((RGB, mask))[1]) is type(made) is tv_tensors.Mask
    assert image.shape == made.shape and not segments


def test_reseeding_treats_an_image_and_its_palette_mask_alike(segments):
    nearest = v1.InterpolationMode.NEAREST
    compose = v1.Compose([v1.RandomResizedCrop(20, interpolation=nearest), v1.RandomHorizontalFlip()])
    mask = RGB.quantize(8)
    with ComposeHooks()():
        for seed in range(8):
            image, labels = seeded(seed, compose, mask.convert("RGB"))[0], seeded(seed, compose, mask)[0]
            assert_alike(image, labels.convert("RGB"))
    assert len(segments) == 8


@pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda t: [t.RandomCrop(99), v1.ToTensor()],
        lambda t: [v1.ToTensor(), t.Normalize([0, 0], [1, 1])],
        lambda t: [t.PILToTensor(), t.Normalize(MEAN, STD)],
    ],
)
def test_a_chain_that_fails_as_written_fails_in_the_same_way(api, steps):
    compose = api.Compose(steps(api))
    with pytest.raises((ValueError, RuntimeError, TypeError)) as as_written:
        compose(RGB)
    with ComposeHooks()(), pytest.raises(as_written.type):
        compose(RGB)


@pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("kind", ["file", "postponed", "real", "tensor"])
def test_steps_that_do_nothing_hand_back_the_image_that_they_were_given(api, kind):
    compose = api.Compose([api.Resize((45, 61)), api.RandomHorizontalFlip(), api.RandomGrayscale(0.2)])

    def transformed():
        file = Image.open(io.BytesIO(encode(RGB)))
        image = {
            "file": lambda: file,
            "postponed": file.copy,
            "real": RGB.copy,
            "tensor": lambda: v1.PILToTensor()(RGB),
        }[kind]()
        return (made := compose(image)), made is image

    assert_as_written(transformed, seeds=6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("fault", ["truncated", "closed"])
def test_no_step_draws_after_the_one_at_which_a_file_fails_to_load(kind, fault):
    compose = v1.Compose([v1.RandomResizedCrop(20), v1.RandomHorizontalFlip(), v1.ToTensor()])
    data = encode(scene(70, 80), kind)

    def transformed():
        file = Image.open(stream := io.BytesIO(data[:-99] if fault == "truncated" else data))
        if fault == "closed":
            stream.close()
        return compose(file)

    assert "Error(" in assert_as_written(transformed)


def _append(compose):
    compose.transforms.insert(1, v2.CenterCrop(5))


def _hook(compose):
    compose.transforms[0].register_forward_hook(lambda module, inputs, output: output.rotate(90))


CHANGES = {
    "an option": lambda compose: setattr(compose.transforms[0], "size", (7, 9)),
    "a list of options": lambda compose: compose.transforms[2].transforms[1].mean.__setitem__(0, 3.0),
    "an array of options": lambda compose: compose.transforms[2].transforms[1].std.fill(2),
    "a member of a container": lambda compose: setattr(
        compose.transforms[1].transforms[0].transforms[0], "p", 0
    ),
    "the list": _append,
    "the inner list": lambda compose: compose.transforms[2].transforms.pop(),
    "the attribute": lambda compose: setattr(compose, "transforms", compose.transforms[1:]),
    "a hook": _hook,
    "a method": lambda compose: setattr(compose.transforms[0], "forward", ImageOps.invert),
}


def changeable():
    flip = v2.RandomApply([v2.Compose([v2.RandomVerticalFlip(1)])], 1)
    finish = v1.Compose([v1.ToTensor(), v1.Normalize(list(MEAN), np.array(STD))])
    return v2.Compose([v2.RandomCrop(20), flip, finish])


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_obeyed_and_spares_an_equal_compose(change):
    compose, unchanged, hooks = changeable(), changeable(), ComposeHooks()
    with hooks():
        before = seeded(0, compose, RGB)[0]
        unchanged(RGB)
        CHANGES[change](compose)
        after = seeded(0, compose, RGB)[0]
        assert_alike(seeded(0, unchanged, RGB)[0], before)
    assert not torch.equal(before, after)
    assert_alike(after, seeded(0, compose, RGB)[0])


def test_a_step_may_change_the_one_after_it():
    crop = v1.CenterCrop(30)

    def halve(image):
        crop.size = (image.height // 2, image.width // 2)
        return image

    with ComposeHooks()():
        assert v1.Compose([halve, crop, v1.ToTensor()])(RGB).shape == (3, 22, 30)


def test_composes_built_for_each_sample_are_compiled_once_for_each_value(monkeypatch, segments):
    compiled, compile_segment = [], chains.compile_segment
    monkeypatch.setattr(
        chains, "compile_segment", lambda *given: compiled.append(1) or compile_segment(*given)
    )
    with ComposeHooks()():
        for side in (10, 12) * 3:
            compose = v2.Compose([v2.RandomResizedCrop(side), v2.ToImage(), v2.Lambda(lambda image: image)])
            assert compose(RGB).shape == (3, side, side)
    assert (len(compiled), len(segments)) == (2, 6)


def test_a_subclass_of_a_step_runs_as_written():
    class Inverting(v1.RandomCrop):
        def forward(self, image):
            return ImageOps.invert(super().forward(image))

    compose = v1.Compose([Inverting(20), v1.ToTensor()])
    assert_compiled_alike(compose, RGB)
    assert left_as_written(compose) == [
        "as written: Inverting, because it is a subclass of RandomCrop, and may do something else"
    ]
