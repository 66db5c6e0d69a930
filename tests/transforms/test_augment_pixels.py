"""Colour, blur and warp steps against torchvision, for the same parameters."""

import numpy as np
import pytest
from PIL import Image
from sample_images import assert_within_tolerance, noise, scene

from feedline import transforms as ours
from feedline.transforms.backends.choice import vector_levels
from feedline.transforms.core.randomness import sample_scope
from feedline.transforms.core.step import Step
from feedline.transforms.steps.auto_augment import with_v2_rounding
from feedline.transforms.steps.operations import STANDARD, WIDE, Operation, emit_operations
from feedline.transforms.steps.warp import emit_affine, sampling_parameters

torch = pytest.importorskip("torch")
v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")

SIZES = [(1, 1), (1, 500), (500, 1), (2, 7), (3, 3), (28, 28), (37, 64), (45, 133)]
ARRAYS = [
    *(noise(*size, channels) for size in SIZES for channels in (1, 3)),
    scene(64, 51),
    noise(40, 40) // [3, 5, 255] + np.array([40, 7, 9]),  # Narrow ranges, for autocontrast and equalize.
    noise(40, 40, 1).repeat(3, axis=2),
    np.full((30, 30, 3), 255),
]
PICTURES = [Image.fromarray(np.uint8(array[..., 0] if array.shape[2] == 1 else array)) for array in ARRAYS]
TENSORS = [v1.functional.pil_to_tensor(picture) for picture in PICTURES]
MODES = {mode.value: mode for mode in v1.InterpolationMode}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine torch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_like_torch(actual, expected, nearest=False):
    """torch's last bit depends on the processor, so tensors are held to the tolerance and not to equality."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if nearest:
        assert (actual != expected).any(dim=-3).float().mean() <= 0.001
    elif actual.dtype == torch.uint8:
        assert_within_tolerance(actual, expected)
    else:
        torch.testing.assert_close(
            actual, expected, atol=2e-3 if actual.dtype == torch.float16 else 1e-4, rtol=0
        )


def check(name, *arguments, images=(PICTURES, TENSORS), nearest=False, **options):
    step = getattr(ours, name)(*arguments, **options)
    for picture in images[0]:
        actual = step(picture)
        assert_equal(actual, getattr(v1, name)(*arguments, **options)(picture))
        actual = with_v2_rounding(step)(picture) if name == "RandomAffine" else actual
        assert_equal(actual, getattr(v2, name)(*arguments, **options)(picture))
    for tensor in images[1]:
        assert_like_torch(step(tensor), getattr(v2, name)(*arguments, **options)(tensor), nearest)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_each_factor_of_colour_jitter(back_end, name):
    for factor in (0, 0.3, 0.6, 1.1, 1.4, 7):
        check("ColorJitter", **{name: (factor, factor)})


def test_hue(back_end):
    for turn in (-0.5, -0.1, -0.001, 0.03, 0.25, 0.5):
        check("ColorJitter", hue=(turn, turn))


@pytest.fixture(scope="module")
def every_colour():
    words = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)
    return Image.fromarray(np.ascontiguousarray(words[..., :3]))


@pytest.mark.parametrize(("name", "options"), [("ColorJitter", {"hue": (0.1, 0.1)}), ("Grayscale", {})])
def test_all_sixteen_million_colours_come_out_as_pillows(native, monkeypatch, every_colour, name, options):
    expected = getattr(v1, name)(**options)(every_colour).tobytes()
    for level in vector_levels():
        monkeypatch.setenv("FEEDLINE_VECTOR_LEVEL", level)
        same = getattr(ours, name)(**options)(every_colour).tobytes() == expected
        assert same, level


def test_grey(back_end):
    check("Grayscale")
    check("Grayscale", 3)
    check("RandomGrayscale", 1)
    check("RandomGrayscale", 0)


def test_solarize(back_end):
    for threshold in (0, 100, 127.5, 204.000003, 255):
        check("RandomSolarize", threshold, 1)
    check("RandomSolarize", 256, 1, images=(PICTURES, []))


@pytest.mark.parametrize(
    ("size", "sigma"), [(1, 1.0), (3, 0.1), (5, 0.8), ((3, 9), 2.0), (23, 1.3), (23, 50.0)]
)
def test_gaussian_blur(back_end, size, sigma):
    step = ours.GaussianBlur(size, sigma)
    for picture, tensor in zip(PICTURES, TENSORS, strict=True):
        if all(side > window // 2 for side, window in zip(picture.size, step.kernel_size, strict=True)):
            for library in (v1, v2):
                for image in (picture, tensor):
                    error = np.abs(np.int16(step(image)) - np.int16(library.GaussianBlur(size, sigma)(image)))
                    assert error.max() <= 1
                    assert error.sum() <= 1 + 0.002 * error.size


def test_a_blur_wider_than_the_image_goes_on_mirroring(back_end):
    step = ours.GaussianBlur(23, 3.0)
    for size in [(1, 1), (1, 500), (2, 7), (11, 3)]:
        image = noise(*size)
        padded = np.pad(image, [(11, 11), (11, 11), (0, 0)], "reflect")
        assert_within_tolerance(step(image), step(padded)[11:-11, 11:-11])


def images_for(interpolation):
    return PICTURES, [] if interpolation == "bicubic" else TENSORS


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [{}, {"expand": True, "fill": 200}, {"center": (3, 10.5)}, {"center": (0, 0), "expand": True}],
    ids=str,
)
def test_rotation(back_end, interpolation, options):
    for degrees in (0, 9.3, -30, 90, 180, -90, 411):
        # At right angles some points lie exactly between pixels, and torch's choice is rounding noise.
        ties = degrees % 90 == 0 and interpolation == "nearest" and not options.get("fill")
        images = (PICTURES, []) if ties else images_for(interpolation)
        nearest = interpolation == "nearest"
        check(
            "RandomRotation",
            (degrees, degrees),
            MODES[interpolation],
            images=images,
            nearest=nearest,
            **options,
        )


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [
        {"degrees": 0},
        {"degrees": 0, "scale": (1.2, 1.2)},
        {"degrees": 0, "scale": (0.4, 0.4), "fill": 77},
        {"degrees": 0, "shear": (45, 45)},  # v1 and v2 round its many ties differently.
        {"degrees": 0, "shear": (43, 43)},
        {"degrees": (21, 21), "scale": (0.83, 0.83), "shear": (11, 11), "fill": None},
        {"degrees": (-50, -50), "shear": (-7, -7, 25, 25), "center": (5, 2.25), "fill": [255]},
    ],
    ids=str,
)
def test_affine(back_end, interpolation, options):
    images, nearest = images_for(interpolation), interpolation == "nearest"
    if nearest and options.get("shear") == (45, 45):
        # Points lie exactly between pixels, and torch's own choice changes with the processor's instructions.
        images = PICTURES, []
    check("RandomAffine", interpolation=MODES[interpolation], images=images, nearest=nearest, **options)


def test_warps_beyond_the_range_of_fixed_point_numbers(back_end):
    check("RandomAffine", (10, 10), scale=(1e-3, 1e-3), fill=9, images=(PICTURES, []))
    for interpolation in ("nearest", "bilinear"):
        step = ours.RandomAffine(0, shear=(90, 90), interpolation=interpolation, fill=9)
        assert (step(noise(8, 8)) == 9).all()
        assert (step(TENSORS[11]) == 9).all()


class Lowers(Step):
    def __init__(self, emit):
        self.emit = emit

    def lower(self, program):
        self.emit(program)


@pytest.mark.parametrize("degrees", [0, 33])
@pytest.mark.parametrize("move", [(3, -2), (-40, 0), (0, 600)], ids=str)
def test_moves_with_a_fill_for_each_channel(back_end, move, degrees):
    fill = (9.0, 130.0, 255.0)
    step = Lowers(
        lambda program: emit_affine(
            program, sampling_parameters(program, "bilinear", fill), degrees=degrees, move=move
        )
    )
    arguments = (degrees, move, 1, 0, MODES["bilinear"], list(fill))
    for picture, tensor in zip(PICTURES, TENSORS, strict=True):
        if picture.mode == "RGB":
            assert_equal(step(picture), v1.functional.affine(picture, *arguments))
            assert_like_torch(step(tensor), v2.functional.affine(tensor, *arguments))


def fixed_operation(operation, magnitude, interpolation, as_v2):
    def emit(program):
        sampling = sampling_parameters(program, interpolation, None)
        emit_operations(
            program, np.array([operation]), np.array([magnitude]), np.array([False]), sampling, as_v2
        )

    return Lowers(emit)


def cases(operation):
    interpolations = ["nearest", "bilinear"] if operation <= Operation.Rotate else ["nearest"]
    magnitudes = {
        Operation.TranslateX: [0.9, 5.7, -12],
        Operation.TranslateY: [5.7, -12.9],
        Operation.Rotate: [9, -135],
        Operation.Posterize: [2, 7, 8],
        Operation.Solarize: [0, 0.7, 1],
    }.get(operation, [0.09, -0.27, 0.99] if operation.has_magnitude else [0])
    return [(float(np.float32(magnitude)), name) for magnitude in magnitudes for name in interpolations]


@pytest.mark.parametrize("operation", Operation, ids=lambda operation: operation.name)
def test_each_operation_of_the_auto_augment_family(back_end, operation):
    original = v2.RandAugment()
    for magnitude, interpolation in cases(operation):
        step = fixed_operation(operation, magnitude, interpolation, as_v2=True)
        arguments = (operation.name, magnitude, MODES[interpolation], original._fill)
        for picture, tensor in zip(PICTURES, TENSORS, strict=True):
            assert_equal(step(picture), original._apply_image_or_video_transform(picture, *arguments))
            nearest = interpolation == "nearest" and operation <= Operation.Rotate
            assert_like_torch(
                step(tensor), original._apply_image_or_video_transform(tensor, *arguments), nearest
            )


@pytest.mark.parametrize("shape", [(3, 31, 45), (1, 31, 45), (2, 3, 31, 45)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_tensors_and_batches_of_them(shape, dtype):
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    images, original = ([], [tensor]), v2.RandAugment()
    check("ColorJitter", hue=(0.2, 0.2), images=images)
    check("Grayscale", 3, images=images)
    check("RandomSolarize", 0.5, 1, images=images)
    check("GaussianBlur", (5, 3), 1.1, images=images)
    check("RandomRotation", (20, 20), MODES["bilinear"], True, fill=0.5, images=images)
    for operation in Operation:
        for magnitude, interpolation in cases(operation):
            arguments = (operation.name, magnitude, MODES[interpolation], original._fill)
            actual = fixed_operation(operation, magnitude, interpolation, as_v2=True)(tensor)
            nearest = interpolation == "nearest" and operation <= Operation.Rotate
            assert_like_torch(actual, original._apply_image_or_video_transform(tensor, *arguments), nearest)


@pytest.mark.parametrize("count", [2, 9, 10, 13, 31])
@pytest.mark.parametrize(("name", "space"), [("RandAugment", STANDARD), ("TrivialAugmentWide", WIDE)])
def test_magnitudes_are_torchvisions(name, space, count):
    for size in [(1, 1), (32, 32), (224, 224), (331, 662)]:
        old = getattr(v1, name)()._augmentation_space(*((count, size) if space is STANDARD else (count,)))
        for operation in (operation for operation in Operation if operation.has_magnitude):
            magnitudes_for, signed = getattr(v2, name)._AUGMENTATION_SPACE[operation.name]
            assert signed == old[operation.name][1] == operation.is_signed
            for as_v2, expected in [(False, old[operation.name][0]), (True, magnitudes_for(count, *size))]:
                actual = space.magnitudes(np.full(count, operation), np.arange(count), count, *size, as_v2)
                np.testing.assert_allclose(actual, expected, rtol=2e-7)
                np.testing.assert_array_equal(np.trunc(actual), np.trunc(expected.numpy()))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "CMYK", "I", "F"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_other_pillow_modes_are_warped_as_pillow_warps_them(mode, interpolation):
    image = Image.fromarray(noise(30, 41, 4))
    image = image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)
    arguments = ((25, 25), MODES[interpolation], True, None, 1)
    actual, expected = ours.RandomRotation(*arguments)(image), v1.RandomRotation(*arguments)(image)
    assert actual.mode == mode
    np.testing.assert_array_equal(actual.convert("RGBA"), expected.convert("RGBA"))


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_colour_steps_keep_alpha_and_grayscale_drops_it(mode):
    images = [Image.fromarray(noise(30, 41, 4)).convert(mode)], []
    for name in ("brightness", "contrast", "saturation"):
        check("ColorJitter", **{name: (1.3, 1.3)}, images=images)
    check("Grayscale", images=images)
    check("Grayscale", 3, images=images)
    assert_equal(ours.ColorJitter(hue=0.3)(images[0][0]).getchannel("A"), images[0][0].getchannel("A"))


RANDOM_STEPS = [
    ours.ColorJitter(0.4, 0.4, 0.4, 0.5),
    ours.RandomGrayscale(0.5),
    ours.RandAugment(3, 15),
    ours.TrivialAugmentWide(interpolation="bilinear", fill=128),
    ours.AutoAugment("cifar10", "bilinear"),
    ours.RandomRotation(180, expand=True),
    ours.RandomAffine(30, (0.2, 0.2), (0.5, 2), (-9, 9, -9, 9), "bilinear", 31.5),
    ours.GaussianBlur(9),
]


@pytest.mark.parametrize("step", RANDOM_STEPS, ids=lambda step: type(step).__name__)
def test_vector_levels_and_the_reference_agree_bit_for_bit(native, monkeypatch, step):
    def results():
        for position, image in enumerate((PICTURES + TENSORS) * 2):
            with sample_scope(5, position):
                yield np.asarray(step(image))

    first = list(results())
    for level in vector_levels()[1:]:
        monkeypatch.setenv("FEEDLINE_VECTOR_LEVEL", level)
        for actual, expected in zip(results(), first, strict=True):
            assert_equal(actual, expected)
    monkeypatch.setenv("FEEDLINE_BACKEND", "reference")
    compare = assert_within_tolerance if isinstance(step, ours.GaussianBlur) else assert_equal
    for actual, expected in zip(results(), first, strict=True):
        compare(actual, expected)
