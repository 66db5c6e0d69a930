"""A JPEG that waits for its crop cannot be told from one that Pillow has decoded."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
from nested_checks import assert_alike, seeded
from PIL import Image, ImageChops, ImageDraw, ImageFile, ImageFilter, ImageOps, ImageStat
from sample_images import encode, odd_files, scene
from torchvision import transforms as v1

from feedline import transforms
from feedline.job.recognise.nested.hooks import Nesting

JPEG = encode(scene(48, 64), comment=b"hello")
VIEW = v1.Compose([v1.RandomCrop(16), v1.RandomHorizontalFlip()])


def opened(data=JPEG):
    return Image.open(io.BytesIO(data)).convert("RGB")


def _drawn_on(image):
    ImageDraw.Draw(image).rectangle((0, 0, 60, 40), fill="red")
    return VIEW(image)


def _pasted(image):
    canvas = Image.new("RGB", (80, 80))
    canvas.paste(image, (3, 3))
    return canvas


def _shrunk(image):
    image.thumbnail((20, 20))
    return image


USES = {
    "array": np.asarray,
    "copy": copy.copy,
    "deep copy": copy.deepcopy,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "draw, then crop": _drawn_on,
    "paste": _pasted,
    "thumbnail": _shrunk,
    "filter": lambda image: image.filter(ImageFilter.SHARPEN),
    "blend": lambda image: ImageChops.add(Image.new("RGB", image.size, 9), image),
    "bands": lambda image: Image.merge("RGB", image.split()[::-1]),
    "upright": ImageOps.exif_transpose,
    "statistics": lambda image: ImageStat.Stat(image).mean,
    "save": lambda image: list(encode(image, "BMP")),
    "core": lambda image: image.im.size,
    "equality": lambda image: image == opened(),
    "Feedline's step": transforms.CenterCrop(9),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_gets_the_decoded_image(use, decodes):
    with Nesting()():
        image = opened()
        assert (type(image), image.mode, image.size, decodes) == (Image.Image, "RGB", (64, 48), [])
        assert image.info["comment"] == b"hello"
        ours = seeded(0, USES[use], image)[0]
    assert_alike(ours, seeded(0, USES[use], opened())[0])


def test_one_view_decodes_its_window_and_several_decode_once(decodes):
    def decoded_for(views):
        decodes.clear()
        image = opened()
        made = {VIEW(image).tobytes() for _ in range(views)}
        assert len(made) == views
        return list(decodes)

    with Nesting()():
        results, _ = seeded(0, lambda: [decoded_for(views) for views in (3, 3, 1, 1, 1, 3, 3)])
    whole, window = ["whole"], ["window"]
    assert results == [whole, whole, whole, window, window, window + whole, whole]


def test_a_view_is_the_same_from_a_window_as_from_the_whole(decodes):
    view = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()])
    with Nesting()():
        first, second = (seeded(3, view, opened())[0] for _ in range(2))
    assert decodes == ["whole", "window"]
    assert_alike(first, second)


def test_a_file_that_is_not_converted_waits_too_and_outlives_its_handle(tmp_path, decodes):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    with Nesting()():
        with Image.open(tmp_path / "a.jpg") as file:
            handle, crop = file.fp, seeded(0, VIEW, file)[0]
        (tmp_path / "a.jpg").unlink()
        assert handle.closed and np.asarray(file).shape == (48, 64, 3) and decodes == ["whole"]
    assert_alike(crop, seeded(0, VIEW, opened())[0])


def test_a_grey_file_stays_grey_beside_its_conversion():
    data = odd_files()["grey"]
    with Nesting()():
        file = Image.open(io.BytesIO(data))
        file.convert("RGB").putpixel((0, 0), (1, 2, 3))
        assert file.tobytes() == Image.open(io.BytesIO(data)).tobytes()


def test_a_draft_is_obeyed():
    with Nesting()():
        file = Image.open(io.BytesIO(JPEG))
        file.draft("RGB", (16, 12))
        assert np.asarray(file.convert("RGB")).shape == (12, 16, 3)


def outcome(data):
    try:
        image = opened(data)
    except (OSError, Image.DecompressionBombError) as error:
        return type(error)
    return image.info, seeded(0, VIEW, image)[0].size if min(image.size) >= 16 else None, image.size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lenient", [False, True])
def test_a_damaged_file_raises_where_it_is_opened_or_not_at_all(lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    chance, files = random.Random(0), []
    for sound in (JPEG, encode(scene(48, 64), restart_marker_rows=1), odd_files()["progressive"]):
        files += [sound[:end] for end in (*range(150, len(sound), 97), -1, -2, -3)]
        for _ in range(200):
            damaged, at = bytearray(sound), chance.randrange(len(sound) - 1)
            damaged[at : at + 2] = chance.choice([0xFF, chance.randrange(256)]), chance.randrange(256)
            files.append(bytes(damaged))
    expected = list(map(outcome, files))
    with Nesting()():
        assert list(map(outcome, files)) == expected
    assert OSError in expected


@pytest.mark.parametrize("name", odd_files())
def test_odd_files_give_pillows_pixels(name):
    data = odd_files()[name]
    with Nesting()():
        ours = [seeded(0, VIEW, opened(data))[0] for _ in range(2)]
    for image in ours:
        assert_alike(image, seeded(0, VIEW, opened(data))[0])
