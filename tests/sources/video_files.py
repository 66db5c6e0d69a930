"""Small videos for tests, and what decoding one from its start gives."""

import os
from fractions import Fraction

import av
import numpy as np

QUIET = {
    "libx265": {"x265-params": "log-level=none:pools=none:frame-threads=1"},
    "libsvtav1": {"preset": "12"},
}


def pictures(count, size=(48, 64), seed=0):
    """A pattern that slides, with a bar that grows, so that no two frames are alike."""
    height, width = size
    blocks = np.random.default_rng(seed).integers(
        0, 256, (height // 8 + 1, (width + count) // 8 + 1, 3), np.uint8
    )
    pattern = blocks.repeat(8, 0).repeat(8, 1)
    for number in range(count):
        picture = pattern[:height, number : number + width].copy()
        picture[:4, : number % width] = 255
        yield picture


def write_video(
    path, frames=40, codec="libx264", options=(), *, times=None, turn=None, muxing=(), **attributes
):
    """`frames` is a count or the pictures. `times` are in frames at 25 a second, and may have gaps."""
    os.environ.setdefault("SVT_LOG", "1")
    frames = list(pictures(frames) if isinstance(frames, int) else frames)
    options = dict(options)
    for name, value in QUIET.get(codec, {}).items():
        options[name] = f"{value}:{options[name]}" if name in options else value
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=dict(muxing)) as container:
        height, width, _ = frames[0].shape
        stream = container.add_stream(codec, 25, options, width=width, height=height, thread_count=1)
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        for picture, time in zip(frames, times or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(picture)
            if attributes.get("colorspace") in (1, 9):
                frame.colorspace = attributes["colorspace"]
            frame = frame.reformat(
                format=stream.pix_fmt, dst_color_range=attributes.get("color_range"), threads=1
            )
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux(source, path, change):
    """Copy the packets that `change` returns, given the list of them."""
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return path


def decoded(path):
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        return np.stack([each.to_ndarray(format="rgb24", threads=1) for each in container.decode(video=0)])


def write_classes(root, count=2, frames=70):
    """`count` videos in each of the classes jump and walk."""
    for label, name in enumerate(("jump", "walk")):
        for number in range(count):
            scenes = pictures(frames, seed=label * count + number)
            write_video(root / name / f"{number}.mp4", scenes, options={"g": "12", "preset": "veryfast"})
    return root
