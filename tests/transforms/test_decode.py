import re

import numpy as np
import pytest
from PIL import Image, ImageFile, UnidentifiedImageError
from sample_images import SAMPLINGS, encode, jpeg, noise, odd_files, pillow_pixels

from feedline.transforms import CenterCrop, decode_image
from feedline.transforms.inputs import Inputs, TorchvisionDecoder
from feedline.transforms.plan import Plan
from feedline.transforms.randomness import Draws
from feedline.transforms.step import Step
from feedline.transforms.steps.geometry import emit_crop

CODINGS = {
    "baseline": {},
    "full blocks": {"quality": 100},
    "own tables": {"quality": 97, "optimize": True},
    "empty blocks": {"quality": 5, "optimize": True},
    "progressive": {"progressive": True},
    "restart every MCU": {"restart_marker_blocks": 1},
    "restart every 7 MCUs": {"restart_marker_blocks": 7},
}


class Windows(Step):
    def __init__(self, windows):
        self.windows = np.array(windows)

    def lower(self, program):
        emit_crop(program, *self.windows.T)


def crop_each(data, windows, **options):
    return Plan([Windows(windows)]).run(
        Inputs([data] * len(windows), **options), Draws(0, range(len(windows)))
    )


@pytest.fixture
def without_pillow(native, monkeypatch):
    monkeypatch.setattr(Inputs, "pixels", lambda *arguments: pytest.fail("fell back to Pillow"))


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("sampling", [*SAMPLINGS, "grey", "grey 2x2"])
def test_a_window_has_exactly_the_pixels_of_a_full_decode(without_pillow, sampling, coding):
    rng = np.random.default_rng(0)
    for size in [(1, 1), (2, 3), (5, 4), (1, 70), (70, 1), (16, 16), (17, 33), (34, 18), (64, 96), (83, 101)]:
        data = jpeg(*size, sampling, **CODINGS[coding])
        full = pillow_pixels(data)
        height, width = full.shape[:2]
        windows = [(0, 0, height, width)]
        windows += [(top, 0, min(3, height - top), width) for top in range(height)]
        windows += [(0, left, height, 1) for left in range(width)]
        for top, left in rng.integers(0, (height, width), (40, 2)):
            windows.append((top, left, *rng.integers(1, (height - top + 1, width - left + 1))))
        for (top, left, rows, columns), window in zip(windows, crop_each(data, windows), strict=True):
            expected = full[top : top + rows, left : left + columns]
            assert np.array_equal(window, expected), (size, top, left, rows, columns)


@pytest.mark.parametrize("name", odd_files())
def test_odd_files_decode_as_pillow_decodes_them(back_end, name):
    data = odd_files()[name]
    image = decode_image(data)
    np.testing.assert_array_equal(image, pillow_pixels(data))
    assert image.flags.writeable
    np.testing.assert_array_equal(CenterCrop((10, 12))(data), image[15:25, 22:34])


def test_sixteen_bit_grey_is_scaled_not_clipped(back_end):
    data = encode(np.array([[0, 256, 40000, 65535]], np.uint16), "PNG")
    assert decode_image(data).tolist() == [[[level] * 3 for level in (0, 1, 156, 255)]]


@pytest.mark.parametrize("coding", ["baseline", "progressive", "restart every 7 MCUs"])
def test_truncation_is_an_error_even_below_the_window(back_end, coding):
    data = jpeg(200, 200, **CODINGS[coding])
    with pytest.raises(OSError, match="truncated"):
        crop_each(data[: len(data) * 9 // 10], [(0, 0, 8, 8)])


@pytest.mark.parametrize("coding", ["baseline", "progressive", "restart every 7 MCUs"])
def test_a_file_with_its_middle_missing_is_an_error_not_grey(back_end, coding):
    data = jpeg(200, 200, **CODINGS[coding])
    holed = data[: len(data) // 2] + data[-2:]
    with pytest.raises(OSError, match="damaged"):
        decode_image(holed)
    [as_torchvision] = crop_each(holed, [(0, 0, 200, 200)], decoder=TorchvisionDecoder())
    np.testing.assert_array_equal(as_torchvision, pillow_pixels(holed))


@pytest.mark.parametrize("coding", ["baseline", "progressive", "restart every 7 MCUs"])
def test_a_hole_in_a_scan_is_an_error_though_the_rest_of_the_file_is_there(back_end, coding):
    data = jpeg(200, 200, **CODINGS[coding])
    end = re.compile(rb"\xff[^\x00]").search(data, data.index(b"\xff\xda") + 2).start()
    with pytest.raises(OSError, match="damaged"):
        decode_image(data[: end - 30] + data[end:])


@pytest.mark.parametrize("coding", CODINGS)
def test_the_search_for_holes_passes_whole_files(monkeypatch, coding):
    monkeypatch.setenv("FEEDLINE_BACKEND", "reference")
    for sampling in (*SAMPLINGS, "grey"):
        data = jpeg(34, 50, sampling, comment=b"\xff\xda\xff\xd9", **CODINGS[coding])
        np.testing.assert_array_equal(decode_image(data), pillow_pixels(data))


def test_the_installed_libjpeg_lets_the_quick_huffman_reader_stand_in(native):
    from feedline.transforms.native import _engine

    assert _engine.can_take_over_scans()


def test_a_progressive_file_without_its_last_scans_is_smoothed_as_pillow_smooths_it(back_end):
    data = jpeg(64, 64, progressive=True)
    first_scans = data[: data.index(b"\xff\xc4", data.index(b"\xff\xda"))] + b"\xff\xd9"
    np.testing.assert_array_equal(CenterCrop(20)(first_scans), pillow_pixels(first_scans)[22:42, 22:42])


@pytest.mark.parametrize("data", [b"", b"\xff\xd8\xff", b"not an image"])
def test_what_is_not_an_image_is_refused(back_end, data):
    with pytest.raises(UnidentifiedImageError):
        decode_image(data)


def test_pillows_switch_lets_truncated_files_load(back_end, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = jpeg(100, 100)[:2500]
    np.testing.assert_array_equal(decode_image(data), pillow_pixels(data))


def test_pillows_pixel_limit_holds(back_end, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.warns(Image.DecompressionBombWarning):
        decode_image(jpeg(40, 40))
    with pytest.raises(Image.DecompressionBombError):
        decode_image(jpeg(50, 50))


@pytest.mark.parametrize("coding", ["own tables", "full blocks", "restart every 7 MCUs"])
def test_a_changed_scan_gives_libjpegs_pixels_or_an_error(native, coding):
    rng = np.random.default_rng(1)
    sound = encode(noise(48, 48) // 4, **CODINGS[coding])
    outcomes = set()
    for _ in range(300):
        data = bytearray(sound)
        data[rng.integers(sound.index(b"\xff\xda") + 14, len(data))] = rng.integers(256)
        try:
            image = decode_image(data)
        except OSError:
            outcomes.add("error")
        else:
            outcomes.add("pixels")
            np.testing.assert_array_equal(image, pillow_pixels(data))
    assert outcomes == {"error", "pixels"}
