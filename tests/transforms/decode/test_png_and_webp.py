import io
import shutil
import struct
import subprocess
import zlib
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image, ImageOps
from sample_images import (
    crop_each,
    encode,
    pillow_pixels,
    png,
    png_chunk,
    scene,
    small_pngs,
    small_webps,
    with_orientation,
)

from feedline.transforms import Resize, decode_image
from feedline.transforms.backends.choice import missing_decoders_reason, vector_levels
from feedline.transforms.decode import scaling
from feedline.transforms.decode.inputs import Decoder, TorchvisionDecoder


@pytest.fixture(autouse=True, scope="module")
def _with_the_decoders():
    """A build may lack them only where their headers are missing, which `make test` tries to install."""
    if reason := missing_decoders_reason():
        source, compiler = b"#include <libdeflate.h>\n#include <webp/decode.h>\n", shutil.which("c++")
        command = [compiler, "-x", "c++", "-E", "-"]
        if compiler and subprocess.run(command, input=source, capture_output=True).returncode == 0:
            pytest.fail(f"This machine has the decoders' headers, but the build did not use them. {reason}")
        pytest.skip(reason)


def outcome(monkeypatch, back_end, data, window, decoder):
    monkeypatch.setenv("FEEDLINE_BACKEND", back_end)
    try:
        return crop_each(data, [window], decoder=decoder)[0].tobytes()
    except Exception as error:
        return type(error)


def assert_same_outcome(monkeypatch, data, window):
    for decoder in (Decoder(), TorchvisionDecoder()):
        found, expected = (
            outcome(monkeypatch, name, data, window, decoder) for name in ("native", "reference")
        )
        assert found == expected, data
    return isinstance(found, bytes)


@pytest.mark.parametrize("level", vector_levels())
@pytest.mark.parametrize("files", [small_pngs, small_webps])
def test_a_window_has_pillows_pixels(without_pillow, monkeypatch, files, level):
    monkeypatch.setenv("FEEDLINE_VECTOR_LEVEL", level)
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (2, 3), (19, 1), (1, 19), (50, 67)]:
        for number, data in enumerate(files(height, width)):
            full = pillow_pixels(data)
            windows = [(0, 0, height, width)]
            for top, left in rng.integers(0, (height, width), (30, 2)):
                windows.append((top, left, *rng.integers(1, (height - top + 1, width - left + 1))))
            for (top, left, rows, columns), window in zip(windows, crop_each(data, windows), strict=True):
                expected = full[top : top + rows, left : left + columns]
                assert np.array_equal(window, expected), (number, height, width, top, left, rows, columns)


@pytest.mark.parametrize(("colour_type", "depth"), [(0, 1), (0, 4), (0, 8), (4, 8)])
def test_a_grey_png_can_be_decoded_to_one_channel(without_pillow, colour_type, depth):
    data = png(20, 30, colour_type, depth)
    [window] = crop_each(data, [(3, 5, 11, 17)], channels=1)
    np.testing.assert_array_equal(window, pillow_pixels(data)[3:14, 5:22, :1])


@dataclass(frozen=True)
class OtherLibrary(Decoder):
    follows_pillow: ClassVar[bool] = False

    channels: int

    def decode(self, data, damage):
        return np.full((35, 45, self.channels), 7, np.uint8)


@pytest.mark.parametrize(
    ("data", "channels"),
    [
        (small_webps()[0], 3),
        (png(35, 45), 1),
        (png(35, 45, 3), 1),
        (png(35, 45, 4, 16), 1),
        (png(35, 45, 0, 16), 3),
    ],
    ids=["webp", "colour as grey", "palette as grey", "16 bits as grey", "16-bit grey"],
)
def test_files_on_which_libraries_differ_are_left_to_the_decoder(native, data, channels):
    [window] = crop_each(data, [(0, 0, 9, 9)], channels=channels, decoder=OtherLibrary(channels))
    assert (window == 7).all()


def irregular_files():
    huge = zlib.compress(bytes(2 << 20))
    sound = png(20, 30)
    frames = [Image.fromarray(scene(20, 30, seed)) for seed in range(2)]
    small_frame = struct.pack(">5I2H2B", 0, 10, 10, 0, 0, 1, 1, 0, 0)
    rows = bytes(20 * 91)
    streams = {
        "wrong stream checksum": zlib.compress(rows)[:-1] + b"?",
        "a row too few": zlib.compress(rows[91:]),
        "a row too many": zlib.compress(rows + rows[:91]),
        "bytes after the stream": zlib.compress(rows) + b"more",
    }
    return {
        **{name: sound[:33] + png_chunk(b"IDAT", stream) + sound[-12:] for name, stream in streams.items()},
        "unknown filter": png(20, 30, filters=6),
        "short palette": png(20, 30, 3, colours=5),
        "no end": sound[:-12],
        "second header": png(20, 30, before=[(b"IHDR", struct.pack(">IIBBxxx", 10, 20, 8, 2))]),
        "second palette": png(20, 30, 3, after=[(b"PLTE", bytes(768))]),
        "short gamma": png(20, 30, before=[(b"gAMA", b"")]),
        "short transparency": png(20, 30, before=[(b"tRNS", b"\0\0")]),
        "huge profile": png(20, 30, before=[(b"iCCP", b"name\0\0" + huge)]),
        "huge text": png(20, 30, after=[(b"zTXt", b"name\0\0" + huge)]),
        "huge international text": png(20, 30, after=[(b"iTXt", b"name\0\1\0\0\0" + huge)]),
        "unknown compression": png(20, 30, before=[(b"zTXt", b"name\0\1")]),
        "text that says interlace": png(20, 30, before=[(b"tEXt", b"interlace\0yes")]),
        "small frame": png(20, 30, before=[(b"fcTL", small_frame)]),
        "animated png": encode(frames[0], "PNG", save_all=True, append_images=frames[1:]),
        "animated webp": encode(frames[0], "WEBP", save_all=True, append_images=frames[1:]),
    }


@pytest.mark.parametrize("name", irregular_files())
def test_an_irregular_file_gives_what_it_gives_without_native_code(native, monkeypatch, name):
    for window in [(0, 0, 1, 1), (0, 0, 20, 30)]:
        assert_same_outcome(monkeypatch, irregular_files()[name], window)


@pytest.mark.parametrize("files", [small_pngs, small_webps])
def test_a_changed_byte_gives_what_it_gives_without_native_code(native, monkeypatch, files):
    rng, sound, decoded = np.random.default_rng(0), files(), set()
    for number in range(500):
        data = bytearray(sound[number % len(sound)])
        # The sides are left alone, as a huge image is slow to refuse.
        at = rng.choice([rng.integers(4, 16), rng.integers(30, 50), rng.integers(30, len(data))])
        data[at] ^= 1 << rng.integers(8)
        decoded.add(assert_same_outcome(monkeypatch, bytes(data), (0, 0, 4, 4)))
    assert decoded == {True, False}


@pytest.mark.parametrize("file_format", ["PNG", "WEBP"])
def test_they_are_turned_natively_and_never_scaled(without_pillow, file_format):
    data = with_orientation(scene(90, 130), 6, file_format)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(decode_image(data, exif_rotation=True), upright)
    token = scaling.is_wanted.set(True)
    try:
        small = Resize((9, 9))(data)
    finally:
        scaling.is_wanted.reset(token)
    np.testing.assert_array_equal(small, Resize((9, 9))(pillow_pixels(data)))


@pytest.mark.parametrize("file_format", ["PNG", "WEBP"])
def test_pillows_pixel_limit_holds_for_them(native, monkeypatch, file_format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.warns(Image.DecompressionBombWarning):
        decode_image(encode(scene(40, 40), file_format))
    with pytest.raises(Image.DecompressionBombError):
        decode_image(encode(scene(50, 50), file_format))
