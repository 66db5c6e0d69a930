"""A postponed image cannot be told from one that Pillow has decoded and changed."""

import copy
import inspect
import io
import pickle
import random

import numpy as np
import pytest
from hook_checks import assert_alike, comparable, seeded
from PIL import Image, ImageChops, ImageDraw, ImageFile, ImageFilter, ImageOps, ImageStat
from PIL.PngImagePlugin import PngImageFile
from sample_images import encode, odd_files, png, scene, small_pngs
from torchvision import transforms as v1

from feedline import transforms
from feedline.compat import pillow
from feedline.compat.compose_hooks.hooks import ComposeHooks
from feedline.compat.pillow import GUARDS_ITS_CORE
from feedline.transforms.backends.choice import missing_decoders_reason
from feedline.transforms.decode.postponed import placeholder_of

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
    with ComposeHooks()():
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

    with ComposeHooks()():
        results, _ = seeded(0, lambda: [decoded_for(views) for views in (3, 3, 1, 1, 1, 3, 3)])
    whole, window = ["whole"], ["window"]
    assert results == [whole, whole, whole, window, window, window + whole, whole]


def test_a_view_is_the_same_from_a_window_as_from_the_whole(decodes):
    view = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()])
    with ComposeHooks()():
        first, second = (seeded(3, view, opened())[0] for _ in range(2))
    assert decodes == ["whole", "window"]
    assert_alike(first, second)


def test_a_file_that_is_not_converted_waits_too_and_outlives_its_handle(tmp_path, decodes):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    with ComposeHooks()():
        with Image.open(tmp_path / "a.jpg") as file:
            handle, crop = file.fp, seeded(0, VIEW, file)[0]
        (tmp_path / "a.jpg").unlink()
        assert handle.closed and np.asarray(file).shape == (48, 64, 3) and decodes == ["whole"]
    assert_alike(crop, seeded(0, VIEW, opened())[0])


def test_a_grey_file_stays_grey_beside_its_conversion():
    data = odd_files()["grey"]
    with ComposeHooks()():
        file = Image.open(io.BytesIO(data))
        file.convert("RGB").putpixel((0, 0), (1, 2, 3))
        assert file.tobytes() == Image.open(io.BytesIO(data)).tobytes()


def test_a_draft_is_obeyed():
    with ComposeHooks()():
        file = Image.open(io.BytesIO(JPEG))
        file.draft("RGB", (16, 12))
        assert np.asarray(file.convert("RGB")).shape == (12, 16, 3)


def outcome(data):
    try:
        image = Image.open(io.BytesIO(data))
        image.load() if len(data) % 2 else image.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        return type(error)
    return image.info, len(seeded(0, VIEW, image)[0].tobytes()) if min(image.size) >= 16 else None, image.size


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
    with ComposeHooks()():
        assert list(map(outcome, files)) == expected
    assert OSError in expected


def test_a_file_that_was_loaded_with_no_limit_of_size_is_not_refused_later(monkeypatch):
    with ComposeHooks()():
        image = opened()
    expected = opened().tobytes()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert placeholder_of(image) and image.tobytes() == expected


def test_a_run_of_0xff_in_a_scan_gives_pillows_pixels():
    sound = encode(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8), quality=95)
    files = [sound.replace(b"\xff\0", b"\xff\xff\0", count) for count in (5, 20)]
    expected = [opened(data).tobytes() for data in files]
    with ComposeHooks()():
        assert [opened(data).tobytes() for data in files] == expected


@pytest.mark.parametrize("name", odd_files())
def test_odd_files_give_pillows_pixels(name):
    data = odd_files()[name]
    with ComposeHooks()():
        ours = [seeded(0, VIEW, opened(data))[0] for _ in range(2)]
    for image in ours:
        assert_alike(image, seeded(0, VIEW, opened(data))[0])


def _loaded_png(data):
    file = Image.open(stream := io.BytesIO(data))
    try:
        file.load()
    except (OSError, SyntaxError) as error:
        return False, repr(error)
    return bool(placeholder_of(file)), [stream.tell(), file.fp, file.text, comparable([file, file.copy()])]


@pytest.mark.skipif(not GUARDS_ITS_CORE or bool(missing_decoders_reason()), reason="Pillow loads them all")
def test_a_png_is_loaded_natively_if_that_leaves_what_pillow_leaves():
    sound = png(70, 80, before=[(b"tEXt", b"a\0b")]) + b"trailer"
    damaged = [sound[:-30], sound[:-19], sound[:200] + bytes(9) + sound[209:]]
    files = [sound, png(70, 80, 0), *damaged, png(70, 80, after=[(b"tEXt", b"a\0b")]), *small_pngs(70, 80)]
    with ComposeHooks()():
        are_native, ours = zip(*map(_loaded_png, files), strict=True)
    assert are_native[:6] == (True, True, False, False, False, False)
    assert list(ours) == [_loaded_png(data)[1] for data in files]


def test_a_png_that_follows_another_in_its_file_has_its_own_pixels():
    first, second = (Image.new("RGB", (70, 80), colour) for colour in ("red", "blue"))
    stream = io.BytesIO(encode(first, "PNG") + encode(second, "PNG"))
    stream.seek(len(encode(first, "PNG")))
    with ComposeHooks()():
        assert PngImageFile(stream).convert("RGB").tobytes() == second.tobytes()


def _other(mode):
    return Image.fromarray(scene(48, 64, 1)).convert(mode)


# The arguments of each method that needs some, for an image of a given mode.
ARGUMENTS = {
    "alpha_composite": lambda mode: [_other("RGBA")],
    "convert": lambda mode: ["CMYK"],
    "crop": lambda mode: [(1, 2, 30, 40)],
    "draft": lambda mode: ["L", (8, 8)],
    "effect_spread": lambda mode: [0],
    "filter": lambda mode: [ImageFilter.BLUR],
    "frombytes": lambda mode: [_other(mode).tobytes()],
    "getchannel": lambda mode: [0],
    "getpixel": lambda mode: [(3, 4)],
    "paste": lambda mode: [_other(mode).crop((0, 0, 9, 9))],
    "point": lambda mode: [lambda level: level // 2],
    "putalpha": lambda mode: [7],
    "putdata": lambda mode: [[1, 2, 3]],
    "putpalette": lambda mode: [bytes(range(256)) * 3],
    "putpixel": lambda mode: [(3, 4), 9],
    "reduce": lambda mode: [2],
    "remap_palette": lambda mode: [[1, 0]],
    "resize": lambda mode: [(9, 9)],
    "rotate": lambda mode: [30],
    "save": lambda mode: [io.BytesIO(), "PNG"],
    "seek": lambda mode: [0],
    "thumbnail": lambda mode: [(9, 9)],
    "transform": lambda mode: [(9, 9), Image.Transform.EXTENT, (0, 0, 20, 20)],
    "transpose": lambda mode: [Image.Transpose.ROTATE_90],
}
# The further arguments of the functions of ImageOps and ImageChops.
_BLENDS = "add add_modulo darker difference hard_light lighter multiply overlay screen soft_light subtract"
FUNCTION_ARGUMENTS = {
    **dict.fromkeys(_BLENDS.split(), lambda image: [_other(image.mode)]),
    **dict.fromkeys(["contain", "cover", "fit", "pad"], lambda image: [(30, 40)]),
    **dict.fromkeys(["constant", "crop", "expand", "offset", "posterize", "scale"], lambda image: [3]),
    "blend": lambda image: [_other(image.mode), 0.3],
    "colorize": lambda image: ["red", "blue"],
}
NEED_A_DISPLAY = {"show", "toqimage", "toqpixmap"}
# Uses of the image as another's argument, and of its core as C code takes it.
AS_AN_ARGUMENT = {
    "mask": lambda image: Image.composite(_other("L"), Image.new("L", image.size), image),
    "histogram's mask": lambda image: _other("RGB").histogram(image),
    "alpha": lambda image: (other := _other("RGB"), other.putalpha(image)),
    "pixel access": lambda image: (access := image.load(), access[1, 2], access.__setitem__((3, 4), 9))[1],
    "band": lambda image: Image.merge("LA", [image, image]),
    "blend": lambda image: Image.blend(image, _other(image.mode), 0.5),
    "core": lambda image: (other := _other(image.mode), other.im.paste(image.im, (0, 0, 64, 48))),
}


def _effect(use, image):
    """What the use gives or raises, and what it leaves of the image."""
    effects = []
    for step in (use, lambda image: image):
        try:
            effects.append(comparable(step(image)))
        except (
            ValueError,
            TypeError,
            OSError,
            AttributeError,
            AssertionError,
            SystemError,
            RuntimeError,
        ) as error:
            effects.append(repr(error))
    return effects


def _loaded(file):
    file.load()
    return file


STATES = {
    "opened": lambda file: file,
    "loaded": _loaded,
    "converted": lambda file: file.convert("RGB"),
    "changed": lambda file: ImageOps.mirror(file.resize((70, 50))).crop((3, 1, 67, 49)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("after_the_batch", [False, True])
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(("colour", "kind"), [("RGB", "JPEG"), ("L", "JPEG"), ("RGB", "PNG")])
def test_every_method_does_what_it_does_on_a_decoded_image(colour, kind, state, after_the_batch, monkeypatch):
    if kind == "PNG" and (reason := missing_decoders_reason()):
        pytest.skip(reason)
    monkeypatch.setattr(pillow, "_FEWEST_PNG_PIXELS", 0)
    data = encode(Image.fromarray(scene(48, 64)).convert(colour), kind, comment=b"hello")
    hooks = ComposeHooks()

    def made():
        return STATES[state](Image.open(io.BytesIO(data)))

    def postponed_effect(use):
        with hooks():
            image = made()
            assert placeholder_of(image) or state == "opened" or (state == "loaded" and not GUARDS_ITS_CORE)
            if not after_the_batch:
                return _effect(use, image)
        return _effect(use, image)

    def member(name):
        def use(image):
            value = getattr(image, name)
            value = value(*ARGUMENTS.get(name, lambda mode: [])(image.mode)) if callable(value) else value
            return value[0, 0] if name == "load" else value

        return use

    def function(call):
        return lambda image: call(image, *FUNCTION_ARGUMENTS.get(call.__name__, lambda image: [])(image))

    names = {name for name in dir(made()) if name[0] != "_"} - NEED_A_DISPLAY - {"load_djpeg", "pyaccess"}
    assert names > set(ARGUMENTS)
    uses = {name: member(name) for name in names} | AS_AN_ARGUMENT
    for module in (ImageOps, ImageChops):
        functions = (each for each in vars(module).values() if inspect.isfunction(each))
        own = (each for each in functions if each.__module__ == module.__name__ and each.__name__[0] != "_")
        uses |= {each: function(each) for each in own}
    if not GUARDS_ITS_CORE:  # Pillow 10 hands out the core with no call that could decode it.
        del uses["core"], uses["im"]
    for name, use in uses.items():
        is_same = postponed_effect(use) == _effect(use, made())
        assert is_same, name
