"""OpenCV's own functions under the hooks."""

import gc
import io
import os
import struct
import threading

import numpy as np
import pytest
from opencv_checks import assert_hooks_change_nothing, noise
from PIL import Image

from feedline.compat.opencv import decoding, resizing
from feedline.compat.opencv.hooks import OpenCvHooks, hooked_names
from feedline.transforms.backends.choice import vector_level

cv2 = pytest.importorskip("cv2")
pytestmark = pytest.mark.filterwarnings("error")
needs_avx2 = pytest.mark.skipif(vector_level() != "avx2", reason="the resize has only an AVX2 form")

PICTURE = noise(131, 157, 3)


@pytest.fixture(autouse=True, scope="module")
def _without_earlier_garbage():
    """Warnings are errors here, so a file that an earlier test left open must not be collected meanwhile."""
    gc.freeze()
    yield
    gc.unfreeze()


def jpeg(*options, image=PICTURE):
    return cv2.imencode(".jpg", image, list(options))[1].tobytes()


def by_pillow(mode, kind="JPEG", **options):
    Image.fromarray(PICTURE).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def app1(payload):
    return b"\xff\xe1" + struct.pack(">H", len(payload) + 2) + payload


def exif(code, order="<", kind=3):
    start = b"II" if order == "<" else b"MM"
    return app1(b"Exif\0\0" + start + struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x112, kind, 1, code, 0, 0))


@pytest.fixture
def read(tmp_path):
    """Checks `imread` and `imdecode` of the same bytes."""
    path, hooks = tmp_path / "pictüre.jpg", OpenCvHooks()

    def check(data, flags=1):
        path.write_bytes(data)
        assert_hooks_change_nothing(lambda: cv2.imread(str(path), flags), hooks)
        assert_hooks_change_nothing(lambda: cv2.imdecode(np.frombuffer(data, np.uint8), flags), hooks)

    return check


@pytest.mark.parametrize("flags", [-1, 0, 1, 128, 129, 256, 384])
def test_baseline_jpegs_are_decoded_natively_to_opencvs_pixels(read, served, flags):
    samplings = 0x111111, 0x211111, 0x221111, 0x121111, 0x411111
    files = [jpeg(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, each) for each in samplings]
    files += [jpeg(image=PICTURE[..., 0]), jpeg(cv2.IMWRITE_JPEG_RST_INTERVAL, 3)]
    files += [jpeg(image=noise(4000, 3, 3)), jpeg(image=noise(3, 4000, 3))]
    files += [jpeg()[:2] + exif(6) + jpeg()[2:]]
    for data in files:
        read(data, flags)
    assert served == {"imread": len(files), "imdecode": len(files)}


def test_an_image_is_turned_as_opencv_turns_it_whatever_its_metadata(read, served):
    xmp = app1(b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>')
    metadata = [exif(code, order) for code in range(10) for order in "<>"]
    metadata += [xmp, xmp + exif(6), exif(3) + exif(6), exif(6, ">", kind=4), app1(exif(6)[4:-9]), app1(b"")]
    for segments in metadata:
        read(jpeg()[:20] + segments + jpeg()[20:])
    assert served["imread"] == len(metadata)


def test_other_files_and_flags_are_left_to_opencv(read, served):
    others = (
        by_pillow("CMYK"),
        by_pillow("RGB", progressive=True),
        by_pillow("RGB", "PNG"),
        b"",
        b"text" * 9999,
    )
    for data in others:
        read(data)
    for flags in cv2.IMREAD_REDUCED_COLOR_2, cv2.IMREAD_ANYCOLOR, 257, 1.0, None:
        read(jpeg(), flags)
    assert not served


def test_damaged_files_give_what_opencv_gives(read):
    data, generator = jpeg(), np.random.default_rng(0)
    for length in (len(data) - 1, len(data) - 2, len(data) - 3, len(data) // 2, 9000):
        read(data[:length])
    read(data + b"more")
    for place in [*range(2, 200, 3), *generator.integers(200, len(data), 100).tolist()]:
        read(data[:place] + bytes([data[place] ^ 1 << place % 4]) + data[place + 1 :])


def test_every_way_to_name_a_file_means_what_it_did(tmp_path, served):
    path = tmp_path / "picture.jpg"
    path.write_bytes(jpeg())
    (folder := tmp_path / "folder.jpg").mkdir()
    for name in path, str(path), os.fsencode(path), f"{path}\0.jpg", folder, "missing.jpg", "", None, 3:
        assert_hooks_change_nothing(lambda name=name: cv2.imread(name))
    assert_hooks_change_nothing(lambda: cv2.imread(filename=str(path), flags=0))
    assert_hooks_change_nothing(lambda: cv2.imread())
    assert served["imread"] == 3


def test_pillows_limit_of_size_does_not_apply(read, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", PICTURE.size // 4)
    read(jpeg())


@needs_avx2
def test_a_bilinear_resize_has_opencvs_bits(served):
    image, hooks, generator = noise(700, 700, 3), OpenCvHooks(), np.random.default_rng(0)
    sides = [(8, 8, 64, 64), (128, 128, 64, 64), (192, 192, 64, 64), (70, 9, 70, 699), (9, 70, 699, 70)]
    sides += np.hstack([generator.integers(8, 700, (150, 2)), generator.integers(64, 400, (150, 2))]).tolist()
    for rows, columns, height, width in sides:
        window, size = image[-rows:, -columns:], (width, height)
        assert_hooks_change_nothing(lambda window=window, size=size: cv2.resize(window, size), hooks)
    assert served["resize"] == len(sides)


def test_other_resizes_are_left_to_opencv(served):
    views = PICTURE[::-1], PICTURE[:, ::2], PICTURE[..., ::-1], PICTURE[..., 0], PICTURE[:0]
    for image in *views, PICTURE.astype(np.float32), noise(70, 70, 4), None:
        assert_hooks_change_nothing(lambda image=image: cv2.resize(image, (80, 90)))
    for size in (0, 90), (80.0, 90), (80,), None:
        assert_hooks_change_nothing(lambda size=size: cv2.resize(PICTURE, size))
    assert_hooks_change_nothing(lambda: cv2.resize(PICTURE, (80, 90), interpolation=cv2.INTER_CUBIC))
    assert_hooks_change_nothing(lambda: cv2.resize(PICTURE, None, fx=0.7, fy=0.7))
    assert_hooks_change_nothing(lambda: cv2.resize(PICTURE, (80, 90), np.empty((90, 80, 3), np.uint8)))
    assert not served


@needs_avx2
def test_a_shortcut_with_other_pixels_warns_once_and_is_not_used(untried, read, monkeypatch, served):
    decode, bilinear, hooks = decoding._decode, resizing.opencv_bilinear, OpenCvHooks()
    monkeypatch.setattr(decoding, "_decode", lambda *arguments: decode(*arguments) | 1)
    monkeypatch.setattr(resizing, "opencv_bilinear", lambda *arguments: bilinear(*arguments) | 1)
    assert "resize" in hooked_names()  # A function that the program may never call gets no warning.
    with pytest.warns(RuntimeWarning, match="does not match the pixels") as caught:
        for _ in range(2):
            read(jpeg())
            assert_hooks_change_nothing(lambda: cv2.resize(PICTURE, (80, 90)), hooks)
    assert len(caught) == 3
    assert not served


@needs_avx2
def test_the_usual_trials_are_made_before_any_batch(untried, read, monkeypatch, served):
    hooked_names()
    for module in (decoding, resizing):
        monkeypatch.delattr(module, "noise")  # Any later trial fails.
    read(jpeg())
    assert_hooks_change_nothing(lambda: cv2.resize(PICTURE, (80, 90)))
    assert served == {"imread": 1, "imdecode": 1, "resize": 1}


def test_hooks_act_on_one_thread_and_are_gone_afterwards(served):
    original, data = cv2.imdecode, np.frombuffer(jpeg(), np.uint8)
    with OpenCvHooks()():
        with OpenCvHooks()():
            kept = cv2.imdecode
        thread = threading.Thread(target=kept, args=(data, 1))
        thread.start()
        thread.join()
        assert not served
        cv2.imdecode(data, 1)
    kept(data, 1)
    assert served == {"imdecode": 1}
    assert cv2.imdecode is original


def test_a_function_that_the_program_has_replaced_stays_replaced(monkeypatch):
    monkeypatch.setattr(cv2, "imread", mine := lambda *_: "mine")
    monkeypatch.setattr(cv2, "resize", cv2.resize)
    with OpenCvHooks()():
        assert cv2.imread is mine
        cv2.resize = mine
    assert cv2.resize is mine
