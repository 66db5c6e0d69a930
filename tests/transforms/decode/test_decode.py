import io
import itertools
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from sample_images import (
    SAMPLINGS,
    crop_each,
    encode,
    jpeg,
    noise,
    odd_files,
    pillow_pixels,
    scan_for_each_component,
    scene,
    with_orientation,
)

from feedline.transforms import CenterCrop, decode_image
from feedline.transforms.backends.choice import vector_levels
from feedline.transforms.backends.cuda.jpeg import read_jpegs
from feedline.transforms.decode.inputs import Decoder, Inputs, TorchvisionDecoder

CODINGS = {
    "baseline": {},
    "full blocks": {"quality": 100},
    "own tables": {"quality": 97, "optimize": True},
    "empty blocks": {"quality": 5, "optimize": True},
    "progressive": {"progressive": True},
    "restart every MCU": {"restart_marker_blocks": 1},
    "restart every 7 MCUs": {"restart_marker_blocks": 7},
}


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


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:0", "grey"])
def test_terms_that_overflow_give_the_same_pixels_at_every_level(without_pillow, monkeypatch, sampling):
    rng = np.random.default_rng(0)
    stripes = encode(noise(1, 56).repeat(40, axis=0), quality=100)  # Its blocks have only a first row.
    for sound, most in itertools.product([jpeg(40, 56, sampling, quality=100), stripes], [8, 32, 256]):
        start = sound.index(b"\xff\xdb") + 5
        data = sound[:start] + rng.integers(1, most, 64, np.uint8).tobytes() + sound[start + 64 :]
        found = set()
        for level in vector_levels():
            monkeypatch.setenv("FEEDLINE_VECTOR_LEVEL", level)
            found.add(decode_image(data).tobytes())
        assert len(found) == 1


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


@pytest.mark.parametrize("layout", ["one scan", "comment after the scan", "three scans"])
def test_a_bad_code_is_an_error_however_the_file_is_laid_out(native, layout):
    image = noise(128, 128)
    data = scan_for_each_component(image) if layout == "three scans" else encode(image)
    if layout == "comment after the scan":
        data = data[:-2] + b"\xff\xfe\x04\x02" + bytes(1024) + b"\xff\xd9"
    np.testing.assert_array_equal(decode_image(data), pillow_pixels(data))
    at = data.index(b"\xff\xda") + 200
    with pytest.raises(OSError, match="damaged"):
        decode_image(data[:at] + b"\xff\x00" * 4 + data[at:])


@pytest.mark.parametrize("coding", ["baseline", "progressive", "restart every 7 MCUs"])
@pytest.mark.parametrize("runs", [1, 20])
def test_a_run_of_0xff_in_a_scan_is_an_error_unless_the_file_is_progressive(native, coding, runs):
    data = encode(noise(96, 96), **CODINGS[coding]).replace(b"\xff\0", b"\xff\xff\0", runs)
    expected = pillow_pixels(data)
    [as_torchvision] = crop_each(data, [(0, 0, 96, 96)], decoder=TorchvisionDecoder())
    np.testing.assert_array_equal(as_torchvision, expected)
    if coding == "progressive":
        np.testing.assert_array_equal(decode_image(data), expected)
        return
    for decode in (decode_image, CenterCrop(8)):
        with pytest.raises(OSError, match="a run of 0xFF bytes"):
            decode(data)


def test_a_component_without_a_scan_is_an_error_not_grey(native):
    data = scan_for_each_component(scene(40, 56))
    with pytest.raises(OSError, match="has no scan"):
        decode_image(data[: data.rindex(b"\xff\xda")] + b"\xff\xd9")


@pytest.mark.parametrize("coding", CODINGS)
def test_the_search_for_holes_passes_whole_files(monkeypatch, coding):
    monkeypatch.setenv("FEEDLINE_BACKEND", "reference")
    for sampling in (*SAMPLINGS, "grey"):
        data = jpeg(34, 50, sampling, comment=b"\xff\xda\xff\xd9", **CODINGS[coding])
        np.testing.assert_array_equal(decode_image(data), pillow_pixels(data))


def test_the_installed_libjpeg_lets_the_quick_huffman_reader_stand_in(native):
    from feedline.transforms.backends.native import _engine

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
    with pytest.raises(Image.DecompressionBombError, match=r"raise PIL\.Image\.MAX_IMAGE_PIXELS"):
        decode_image(jpeg(50, 50))


def test_a_jpeg_that_pillow_only_warns_of_is_decoded_natively(native, monkeypatch):
    data = jpeg(40, 40)
    expected = pillow_pixels(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.delattr(Image, "open")
    with pytest.warns(Image.DecompressionBombWarning):
        np.testing.assert_array_equal(decode_image(data), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_values_with_no_fixed_range_are_not_made_black(back_end, dtype):
    with pytest.raises(OSError, match="no fixed range"):
        decode_image(encode(Image.fromarray(np.ones((8, 8), dtype)), "TIFF"))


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


@pytest.mark.parametrize("name", ["cmyk", "grey", "progressive", "png", "palette", "alpha", "grey and alpha"])
def test_a_download_that_stopped_in_a_file_of_zeros_is_an_error(back_end, name):
    data = odd_files()[name]
    for kept in range(len(data) // 2, len(data) - 30, len(data) // 20):
        with pytest.raises(OSError, match=r"truncated|damaged|broken|unrecognized"):
            decode_image(data[:kept].ljust(len(data), b"\0"))


@pytest.mark.parametrize("name", odd_files())
def test_every_kind_of_file_is_an_error_when_cut_short(back_end, name):
    data = odd_files()[name]
    with pytest.raises(OSError):  # Each of Pillow's decoders has its own words.
        decode_image(data[: len(data) * 3 // 4])


def png_of(width, height, stream, colour_type=0, depth=8, interlaced=False, checksum_error=0):
    def chunk(kind, body, error=0):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body) ^ error)

    header = chunk(b"IHDR", struct.pack(">IIBBxxB", width, height, depth, colour_type, interlaced))
    palette = chunk(b"PLTE", bytes(range(9, 57))) if colour_type == 3 else b""
    halves = chunk(b"IDAT", stream[:5]) + chunk(b"IDAT", stream[5:], checksum_error)
    return b"\x89PNG\r\n\x1a\n" + header + palette + halves + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "size", "last_row"),
    [
        ({}, 18, 6),
        ({"colour_type": 3, "depth": 4}, 12, 4),
        ({"colour_type": 6, "depth": 16}, 123, 41),
        ({"interlaced": True}, 22, 6),
    ],
)
def test_a_png_without_its_last_rows_is_an_error_and_a_blank_one_is_not(back_end, kind, size, last_row):
    whole = png_of(5, 3, zlib.compress(bytes(size)), **kind)
    np.testing.assert_array_equal(decode_image(whole), pillow_pixels(whole))
    with pytest.raises(OSError, match="truncated"):
        decode_image(png_of(5, 3, zlib.compress(bytes(size - last_row)), **kind))


def test_a_changed_png_is_an_error_but_a_wrong_chunk_checksum_alone_is_not(back_end, monkeypatch):
    stream = zlib.compress(b"\0abc", level=0)
    assert decode_image(png_of(3, 1, stream, checksum_error=1))[0, :, 0].tobytes() == b"abc"
    changed = png_of(3, 1, stream[:-4]).replace(b"abc", b"abd")
    with pytest.raises(OSError, match="checksum"):
        decode_image(changed)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    np.testing.assert_array_equal(decode_image(changed), pillow_pixels(changed))


def huge_files():
    side = 40_000
    photo, drawing = bytearray(jpeg(16, 16)), bytearray(encode(scene(16, 16), "PNG"))
    struct.pack_into(">HH", photo, photo.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into(">II", drawing, 16, side, side)
    struct.pack_into(">I", drawing, 29, zlib.crc32(drawing[12:29]))
    return {"jpeg": bytes(photo), "png": bytes(drawing)}


@pytest.mark.parametrize("decoder", [Decoder(), Decoder(exif_rotation=True), TorchvisionDecoder()], ids=repr)
@pytest.mark.parametrize("name", huge_files())
def test_a_limit_on_pixels_holds_when_pillows_is_lifted(back_end, monkeypatch, name, decoder):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(Image.DecompressionBombError, match=r"40000 x 40000 .* limit of 1,073,741,824 pixels"):
        crop_each(huge_files()[name], [(0, 0, 8, 8)], decoder=decoder)
    for_gpu = read_jpegs(Inputs([huge_files()[name]], decoder=decoder), lambda size: np.empty(size, np.uint8))
    assert not for_gpu.accepted.any()  # So a GPU leaves it to the CPU's rules.


@pytest.mark.parametrize("code", range(10))
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_is_ignored_unless_asked_for_and_then_is_pillows(back_end, file_format, code):
    data = with_orientation(scene(37, 52), code, file_format)
    np.testing.assert_array_equal(decode_image(data), pillow_pixels(data))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(decode_image(data, exif_rotation=True), upright)
    [window] = crop_each(data, [(3, 20, 11, 15)], decoder=Decoder(exif_rotation=True))
    np.testing.assert_array_equal(window, upright[3:14, 20:35])


def test_a_rotated_jpeg_is_still_decoded_natively(without_pillow):
    assert decode_image(with_orientation(scene(2, 3), 6), exif_rotation=True).shape == (3, 2, 3)


def test_a_tiff_is_turned_once_with_or_without_the_switch(back_end):
    data = with_orientation(scene(4, 6), 3, "TIFF")
    for switch in (False, True):
        np.testing.assert_array_equal(decode_image(data, exif_rotation=switch), scene(4, 6)[::-1, ::-1])


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_broken_exif_data_leaves_an_image_as_it_is_stored(back_end):
    data = encode(scene(8, 12), exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    np.testing.assert_array_equal(decode_image(data, exif_rotation=True), pillow_pixels(data))


@pytest.mark.parametrize("name", ["grey", "png"])
def test_encoded_images_may_be_views_of_larger_buffers(back_end, name):
    data = odd_files()[name]
    [window] = crop_each(memoryview(b"abc" + data + b"de")[3:-2], [(5, 6, 7, 8)])
    np.testing.assert_array_equal(window, pillow_pixels(data)[5:12, 6:14])
