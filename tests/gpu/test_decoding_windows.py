import ctypes
import os
import threading
from unittest.mock import Mock

import numpy as np
import pytest
from host_device import HostDevice
from kernel_cases import stacked
from PIL import Image, UnidentifiedImageError
from sample_images import SAMPLINGS, encode, jpeg, odd_files, pillow_pixels, scene, with_orientation

from feedline import transforms as t
from feedline.transforms.cuda.device import DeviceMemoryError
from feedline.transforms.cuda.jpeg_header import plain_jpeg_size
from feedline.transforms.cuda.renderer import Renderer
from feedline.transforms.inputs import Decoder, Files, Inputs
from feedline.transforms.plan import Plan

WINDOW = [t.RandomCrop(24), t.RandomHorizontalFlip()]


class Watched:
    """A device's own decoder, with a record of what it made. It also refuses the files in `refused`."""

    def __init__(self, device, refused=()):
        self._decoder, self._refused = device.open_decoder(1), refused
        self.calls, self.made = [], 0
        device.open_decoder = lambda threads: self

    def decode(self, files, windows):
        self.calls.append(windows)
        decoded = self._decoder.decode(
            [b"junk" if data in self._refused else data for data in files], windows
        )
        self.made += sum(memory is not None for memory in decoded)
        return decoded


def assert_as_on_the_cpu(device, steps, inputs):
    actual = stacked(Renderer(device).stack_on_host, steps, inputs)
    errors = np.abs(actual.astype(int) - stacked(Plan.stack, steps, inputs))
    if isinstance(device, HostDevice):  # Both are libjpeg-turbo.
        assert errors.max() == 0
    else:  # nvJPEG has its own transform and interpolation. A wrong image or window is far outside this.
        assert errors.mean(axis=(1, 2, 3)).max() < 8


def on_disk(folder, contents):
    paths = [os.fsencode(folder / f"{number}.jpg") for number in range(len(contents))]
    for path, data in zip(paths, contents, strict=True):
        if data is not None:
            with open(path, "wb") as file:
                file.write(data)
    ends = np.cumsum([len(path) for path in paths])
    return Files(np.frombuffer(b"".join(paths), np.uint8), np.r_[0, ends[:-1]], ends)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("sampling", [*SAMPLINGS, "grey"])
def test_windows_decode_as_on_the_cpu(device, sampling, progressive):
    watched = Watched(device)
    files = [jpeg(41 + 7 * n, 99 - 5 * n, sampling, progressive=progressive) for n in range(12)]
    assert_as_on_the_cpu(device, WINDOW, Inputs(files))
    if sampling in ("4:4:4", "4:2:2", "4:2:0", "grey"):
        assert watched.made == len(files)


def test_one_call_decodes_only_what_the_batch_shows(host_device):
    watched, inputs = Watched(host_device), Inputs([encode(scene(400, 800))] * 3)
    stacked(Renderer(host_device).stack_on_host, [t.Resize(100), t.CenterCrop(50)], inputs)
    assert watched.calls == [[[93, 293, 214, 214]] * 3]


def test_odd_and_refused_files_fall_back_in_their_own_places(device, tmp_path):
    plain = [encode(scene(40, 56, seed)) for seed in range(0, 240, 40)]
    files = [*plain[:3], *odd_files().values(), *plain[3:]]
    watched = Watched(device, refused=plain[1::2])
    assert_as_on_the_cpu(device, WINDOW, Inputs(on_disk(tmp_path, files)))
    assert 3 <= watched.made < len(watched.calls[0])


def test_wrong_pixels_at_the_edge_of_a_decoded_window_are_never_read(host_device):
    watched = Watched(host_device)

    def decode_with_wrong_edges(files, windows):
        decoded = Watched.decode(watched, files, windows)
        for memory, (_, _, height, width) in zip(decoded, windows, strict=True):
            pixels = np.ctypeslib.as_array((ctypes.c_uint8 * 3 * width * height).from_address(memory.address))
            pixels[[0, -1]] = pixels[:, [0, -1]] = 77
        return decoded

    watched.decode = decode_with_wrong_edges
    assert_as_on_the_cpu(host_device, [t.CenterCrop(24)], Inputs([encode(scene(40, 56))]))


@pytest.mark.parametrize("failure", ["CUDA Runtime failure:", "CUDA Runtime failure"])
@pytest.mark.parametrize(("code", "error"), [(2, DeviceMemoryError), (209, RuntimeError)])
def test_only_the_decoders_lack_of_memory_is_called_that(host_device, failure, code, error):
    decoder = host_device.open_decoder(1)
    decoder._decoder = Mock(decode=Mock(side_effect=RuntimeError(f"{failure} '#{code}'")))
    with pytest.raises(error):
        decoder.decode([encode(scene(40, 56))], [(0, 0, 8, 8)])


def test_only_plain_jpegs_are_offered_to_the_device():
    offered = {name for name, data in odd_files().items() if plain_jpeg_size(data)}
    assert offered == {"grey", "progressive", "exif rotation", "padded end marker", "comment after the scan"}
    assert {plain_jpeg_size(odd_files()[name]) for name in offered} == {(40, 56)}


def test_no_damage_to_a_header_raises_or_gives_a_size_that_the_cpu_does_not_see():
    data = encode(scene(40, 56))
    for at in range(2, data.index(b"\xff\xda") + 4):
        assert plain_jpeg_size(data[:at] + b"\xff\xd9") is None or at > data.index(b"\xff\xda")
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        size = plain_jpeg_size(damaged)
        try:
            pixels = pillow_pixels(damaged)
        except (OSError, SyntaxError):
            continue
        assert size in (None, pixels.shape[:2])


def test_a_file_over_pillows_limit_is_left_to_it(host_device, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        stacked(Renderer(host_device).stack_on_host, WINDOW, Inputs([encode(scene(40, 56))]))


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (None, FileNotFoundError),
        (b"", UnidentifiedImageError),
        (encode(scene(90, 90))[:-200], OSError),
        (encode(scene(9, 9)), ValueError),
    ],
    ids=["missing", "empty", "truncated", "too small"],
)
def test_a_bad_file_raises_as_on_the_cpu_and_is_named(device, tmp_path, data, error):
    good, blamed, renderer = encode(scene(40, 56)), [], Renderer(device)
    files = on_disk(tmp_path, [good] * 5 + [data, good])
    with pytest.raises(error):
        stacked(renderer.stack_on_host, WINDOW, Inputs(files, on_error=lambda _, row: blamed.append(row)))
    assert blamed == [5]
    assert len(stacked(renderer.stack_on_host, WINDOW, Inputs(files[:5]))) == 5


def test_files_are_read_side_by_side_by_threads_that_closing_ends(host_device, tmp_path, monkeypatch):
    together, readers, read = threading.Barrier(3, timeout=60), set(), Files.read

    def read_together(files, row):
        together.wait()
        readers.add(threading.current_thread())
        return read(files, row)

    monkeypatch.setattr(Files, "read", read_together)
    renderer = Renderer(host_device, threads=3)
    stacked(renderer.stack_on_host, WINDOW, Inputs(on_disk(tmp_path, [encode(scene(40, 56))] * 6)))
    renderer.close()
    assert [reader.is_alive() for reader in readers] == [False] * 3


@pytest.mark.parametrize("exif_rotation", [False, True])
def test_only_files_that_are_to_be_turned_are_left_to_the_cpu(device, exif_rotation):
    watched = Watched(device)
    files = [memoryview(with_orientation(scene(40, 56), code)) for code in range(1, 9)]
    assert_as_on_the_cpu(device, WINDOW, Inputs(files, decoder=Decoder(exif_rotation=exif_rotation)))
    assert watched.made == (1 if exif_rotation else 8)
