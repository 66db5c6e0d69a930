"""Pillow's changes to a postponed image gather into one native pass, which gives Pillow's pixels."""

import gc
import io
import random
import threading
import weakref

import numpy as np
import pytest
from hook_checks import assert_as_written
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from sample_images import encode, scene
from torchvision.transforms import functional

from feedline.compat import pillow
from feedline.compat.compose_hooks.hooks import ComposeHooks
from feedline.compat.pillow import GUARDS_ITS_CORE
from feedline.transforms.decode.postponed import placeholder_of

PICTURE = Image.fromarray(scene(70, 93))
FILES = {
    "JPEG": encode(PICTURE, comment=b"hello"),
    "grey JPEG": encode(PICTURE.convert("L")),
    "PPM": encode(PICTURE, "PPM"),
    "grey PPM": encode(PICTURE.convert("L"), "PPM"),
}


def opened(name="JPEG"):
    return Image.open(io.BytesIO(FILES[name]))


def _size():
    return random.randint(1, 130), random.randint(1, 130)


def _fill(image):
    return random.choice([0, 77, 300, "teal", (9, 80, 200) if image.mode == "RGB" else 5])


def _crop(image):
    left, top = random.uniform(-9, image.width), random.randint(-9, image.height)
    return image.crop((left, top, left + random.randint(1, 90), top + random.uniform(1, 90)))


def _warp(image):
    matrix = [random.choice([usual, usual + random.gauss(0, 0.4)]) for usual in (1, 0, 3, 0, 1, -2)]
    fill = random.choice([None, _fill(image)])
    return image.transform(_size(), Image.AFFINE, matrix, random.choice([0, 2, 3]), fillcolor=fill)


def _enhance(image):
    kind = getattr(ImageEnhance, random.choice(["Brightness", "Color", "Contrast", "Sharpness"]))
    return kind(image).enhance(random.choice([0, 1, random.uniform(-1, 3)]))


CHANGES = [
    _crop,
    _warp,
    _enhance,
    lambda image: image.resize(_size(), random.choice([None, *range(6)])),
    lambda image: image.transpose(random.randrange(7)),
    lambda image: image.rotate(random.choice([90, 180, random.uniform(0, 360)]), 2, random.random() < 0.5),
    lambda image: image.convert(random.choice(["L", "RGB", "RGB"])),
    lambda image: image.filter(ImageFilter.GaussianBlur(random.choice([2, 17, 0]) * random.random())),
    lambda image: ImageOps.expand(image, random.choice([3, (0, 5), (1, 2, 3, 4)]), _fill(image)),
    lambda image: ImageOps.expand(image, 4, _fill(image)).crop((1, 2, image.width + 2, image.height + 3)),
    lambda image: ImageOps.solarize(image, random.randrange(256)),
    lambda image: random.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert])(image),
    lambda image: functional.adjust_hue(image, random.uniform(-0.5, 0.5)),
    lambda image: functional.rgb_to_grayscale(image, 3),
]


@pytest.mark.parametrize("name", FILES)
def test_any_tree_of_changes_gives_pillows_images(name):
    def tree():
        images = [opened(name)]
        for _ in range(8):
            images.append(random.choice(CHANGES)(random.choice([images[-1], random.choice(images)])))
            if random.random() < 0.15:  # This must not reach the images that were made from it.
                ImageDraw.Draw(random.choice(images)).line((0, 0, 50, 40), "white", 5)
        random.shuffle(images)
        return images

    assert len(assert_as_written(tree, seeds=80)) == 9


@pytest.mark.parametrize("name", ["JPEG", "grey JPEG"])
@pytest.mark.parametrize("setting", [("BACKEND", "reference"), ("VECTOR_LEVEL", "portable")])
def test_each_back_end_has_pillows_blur_and_look_up(name, setting, monkeypatch):
    def changed():
        image = opened(name).filter(ImageFilter.GaussianBlur(2.6))
        return image.point([level * 7 % 251 for level in range(256 * len(image.mode))])

    with ComposeHooks()():
        image = changed()
    monkeypatch.setenv(f"FEEDLINE_{setting[0]}", setting[1])
    assert placeholder_of(image) and image.tobytes() == changed().tobytes()


def test_changes_gather_into_one_pass_that_ends_in_the_tensor(passes):
    def sample():
        image = ImageOps.exif_transpose(opened()).convert("RGB").crop((5, 5, 80, 60)).resize((40, 40))
        image = ImageEnhance.Contrast(ImageOps.mirror(image)).enhance(1.3)
        return functional.to_tensor(ImageOps.solarize(image.filter(ImageFilter.GaussianBlur(1))))

    assert_as_written(sample)
    assert [kernels for kernels in passes if kernels] == ["crop resize mirror adjust pillow_blur map_levels"]


@pytest.mark.skipif(not GUARDS_ITS_CORE, reason="in Pillow 10, load decodes")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_loading_and_turning_upright_decode_nothing(orientation, decodes):
    exif = Image.Exif()
    exif[0x112] = orientation

    def upright():
        image = Image.open(io.BytesIO(encode(PICTURE, exif=exif)))
        image.load()
        return ImageOps.exif_transpose(image)

    with ComposeHooks()():
        upright()
    assert not decodes
    assert_as_written(upright)


def test_many_views_of_a_changed_image_do_not_repeat_its_changes(passes):
    def patches():
        image = opened().resize((96, 96)).filter(ImageFilter.GaussianBlur(1))
        return [image.crop((left, 0, left + 8, 8)) for left in range(0, 96, 8)]

    assert_as_written(patches)
    assert sum("pillow_blur" in kernels for kernels in passes) == 2


def test_a_real_image_enters_a_pass_at_a_resize(passes):
    assert_as_written(lambda: ImageOps.flip(opened("PPM").resize((30, 30))))
    assert passes == ["resize upend"]


@pytest.mark.parametrize("name", ["JPEG", "PPM"])
def test_an_enhancer_sees_a_later_change_to_its_image(name):
    def enhanced():
        enhancer = ImageEnhance.Contrast(image := opened(name))
        image.paste("red", (0, 0, 40, 40))
        return enhancer.enhance(0.5), enhancer.degenerate

    assert len(assert_as_written(enhanced)) == 2


MISTAKES = [
    lambda image: image.crop((9, 9, 3, 20)),
    lambda image: image.crop((0, 0, float("nan"), 20)),
    lambda image: image.crop((0, 0, 20_000, 20_000)),
    lambda image: image.resize((0, 4)),
    lambda image: image.resize((4.0, 4)),
    lambda image: image.resize((4, 4), 99),
    lambda image: image.resize(),
    lambda image: image.resize((4, 4), colour=1),
    lambda image: image.transpose(9),
    lambda image: image.convert("nothing"),
    lambda image: image.point([1, 2, 3]),
    lambda image: image.rotate(9, Image.LANCZOS),
    lambda image: image.rotate(9, fillcolor="no colour"),
    lambda image: image.rotate(9, fillcolor=(1, 2)),
    lambda image: ImageOps.expand(image, (1, 2, 3)),
    lambda image: (image.close(), image.copy()),
]


@pytest.mark.parametrize("mistake", range(len(MISTAKES)))
def test_a_mistake_raises_pillows_error_at_once(mistake):
    assert "Error(" in assert_as_written(lambda: MISTAKES[mistake](opened().convert("RGB")) and None)


def test_thumbnails_that_are_kept_let_go_of_their_files():
    kept, files = [], []
    with ComposeHooks()():
        for _ in range(100):
            image = opened().convert("RGB")
            files.append(weakref.ref(placeholder_of(image).postponed))
            kept.append(image.resize((8, 8)))
    gc.collect()
    assert not any(file() for file in files[:30])
    assert np.array_equal(kept[0], opened().resize((8, 8)))


@pytest.mark.skipif(not GUARDS_ITS_CORE, reason="in Pillow 10, nothing shows which image wants the core")
@pytest.mark.parametrize("keeps_first", [False, True])
def test_a_subclass_that_takes_over_an_images_attributes_shares_its_pixels(keeps_first):
    class Wrapper(Image.Image):
        def __init__(self, image):
            vars(self).update(vars(image))

    def wrapped():
        images = [opened().convert("RGB")]
        images = [Wrapper(images[0]), *images[:keeps_first]]
        images[0].paste(0, (0, 0, 9, 9))
        return [image.tobytes() for image in images]

    assert len(assert_as_written(wrapped)) == 1 + keeps_first


@pytest.mark.skipif(not GUARDS_ITS_CORE, reason="in Pillow 10, load decodes")
def test_threads_that_touch_an_image_together_write_to_the_same_pixels(monkeypatch):
    with ComposeHooks()():
        image = opened().convert("RGB")
        access = image.load()

    def overtaken(pixels):
        monkeypatch.undo()
        other = threading.Thread(target=image.putpixel, args=((1, 0), (4, 5, 6)))
        other.start()
        other.join()
        return pillow.pillow_image_of(pixels)

    monkeypatch.setattr(pillow, "pillow_image_of", overtaken)
    access[0, 0] = 1, 2, 3
    assert image.crop((0, 0, 2, 1)).tobytes() == bytes([1, 2, 3, 4, 5, 6])
