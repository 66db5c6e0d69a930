import pytest
import torch
from sample_images import encode, scene

from feedline.compat.compose_hooks.chains import current


@pytest.fixture(autouse=True)
def _one_thread():
    """On images this small, torch's other threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def photographs(tmp_path):
    """A folder of 8 JPEGs in two classes."""
    for number in range(8):
        path = tmp_path / "photographs" / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(scene(60 + 3 * number, 90 - 2 * number, number)))
    return tmp_path / "photographs"


@pytest.fixture
def decodes(monkeypatch):
    """Grows by "window", "whole" or "Pillow" each time a JPEG is decoded in this process."""
    from PIL import Image

    from feedline.compat.compose_hooks.hooks import native_functions
    from feedline.compiler.segments import check
    from feedline.transforms.backends import native

    monkeypatch.setattr(check, "_decodes_alike", lambda: True)  # It would decode a file of its own.
    seen = []
    render, get_decoder = native.NativeImages.render, Image._getdecoder

    def noting_render(images, ops, table, layout, outs):
        if isinstance(images._inputs.items[0], bytes | memoryview):
            seen.append("window" if ops else "whole")
        render(images, ops, table, layout, outs)

    def noting_get_decoder(mode, name, *arguments):
        seen.extend(["Pillow"] * (name == "jpeg"))
        return get_decoder(mode, name, *arguments)

    monkeypatch.setattr(native.NativeImages, "render", noting_render)
    monkeypatch.setattr(Image, "_getdecoder", noting_get_decoder)
    assert native_functions()  # So would the hooks' trials, the first time.
    seen.clear()
    return seen


@pytest.fixture
def passes(monkeypatch):
    """The kernels of each native pass that has run."""
    from feedline.compat.compose_hooks.hooks import native_functions
    from feedline.transforms.backends import native

    assert native_functions()
    seen, render = [], native.NativeImages.render

    def noting_render(images, ops, table, layout, outs):
        if current.get():  # Trials run outside the hooks.
            seen.append(" ".join(op.kernel.__name__ for op in ops))
        render(images, ops, table, layout, outs)

    monkeypatch.setattr(native.NativeImages, "render", noting_render)
    return seen
