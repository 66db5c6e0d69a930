"""Clips of 16 frames at stride 4, cropped to 224 and normalised, beside torchcodec, decord and plain PyAV."""

from __future__ import annotations

import hashlib
import importlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import harness
import numpy as np
import torch
from harness import MEAN, STD, WORKERS
from torchvision.transforms import v2

import feedline.torch
from feedline.sources import VideoFolder
from feedline.sources.video.clips import ClipChoice

BATCH_SIZE = 4
SHORT_SIDE = 320
RECIPE = v2.Compose(
    [v2.RandomResizedCrop(224), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
)
# Each case's title, and its encoder and options. The videos are also read as they are.
CASES: dict[str, tuple[str, str | None, dict[str, str]]] = {
    "320p": ("320p, x264's defaults", "libx264", {}),
    "original": ("The videos as they are", None, {}),
    "no-b": ("320p, x264 without B-frames", "libx264", {"bf": "0"}),
    "av1": (
        "320p, AV1 with a key frame every 2 frames",
        "libsvtav1",
        {"g": "2", "crf": "30", "preset": "11"},
    ),
}


def by_torchcodec(path: str) -> torch.Tensor:
    decoder = importlib.import_module("torchcodec.decoders").VideoDecoder(path, num_ffmpeg_threads=1)
    return decoder.get_frames_at(ClipChoice().numbers(range(len(decoder)))).data


def by_decord(path: str) -> torch.Tensor:
    reader = importlib.import_module("decord").VideoReader(path, num_threads=1)
    frames = reader.get_batch(ClipChoice().numbers(range(len(reader)))).asnumpy()
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def by_pyav(path: str) -> torch.Tensor:
    """As it is usually written, which is right only at a constant rate."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count, ticks = 1, 1 / (stream.average_rate * stream.time_base)
        numbers, found = ClipChoice().numbers(range(stream.frames)), {}
        container.seek(stream.start_time + int(numbers[0] * ticks), stream=stream)
        for frame in container.decode(stream):
            if (number := round((frame.pts - stream.start_time) / ticks)) in numbers:
                found[number] = frame.to_ndarray(format="rgb24", threads=1)
            if number >= numbers[-1]:
                break
    return torch.from_numpy(np.stack([found[number] for number in numbers])).permute(0, 3, 1, 2)


class Clips(torch.utils.data.Dataset):
    """A peer's clips. It draws each start as `VideoFolder` does, so all loaders decode the same frames."""

    def __init__(self, videos: VideoFolder, decode: Callable[[str], torch.Tensor]) -> None:
        self.files, self.labels, self.decode = list(videos.files), videos.labels.tolist(), decode

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return RECIPE(self.decode(self.files[index])), self.labels[index]


def find_peers() -> dict[str, Callable[[str], torch.Tensor]]:
    peers = {}
    for name, decode in (("torchcodec", by_torchcodec), ("decord", by_decord)):
        before = loaded_codecs()
        try:
            version = importlib.import_module(name).__version__
        except (ImportError, RuntimeError, OSError) as error:
            print(f"{name} is left out: {str(error).splitlines()[0]}")
        else:
            peers[f"{name} {version} (libavcodec {', '.join(loaded_codecs() - before) or 'unknown'})"] = (
                decode
            )
    return peers | {f"PyAV {av.__version__} (FFmpeg {av.ffmpeg_version_info})": by_pyav}


def loaded_codecs() -> set[str]:
    """The versions of FFmpeg's decoding library in this process. FFmpeg 4, 5 and 8 have 58, 59 and 62."""
    maps = Path("/proc/self/maps")
    return set(re.findall(r"libavcodec\S*\.so\.([\d.]+)", maps.read_text() if maps.exists() else ""))


def encode_once(source: Path, folder: Path) -> None:
    """Write the video for each case, as `folder/CASE.mp4`, from one pass over its frames."""
    if folder.exists():
        return
    print(f"Encoding {source.name}, once.", flush=True)
    os.environ.setdefault("SVT_LOG", "1")
    unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
    with av.open(source) as container, ExitStack() as stack:
        video, streams = container.streams.video[0], []
        scale = SHORT_SIDE / min(video.width, video.height)
        width, height = (round(side * scale / 2) * 2 for side in (video.width, video.height))
        for case, (_, encoder, options) in CASES.items():
            if encoder is None:
                (unfinished / f"{case}.mp4").symlink_to(source)
                continue
            output = stack.enter_context(av.open(unfinished / f"{case}.mp4", "w"))
            streams.append(output.add_stream(encoder, 30, options, width=width, height=height))
            streams[-1].thread_type = "FRAME"  # PyAV would have x264 cut each frame into slices.
        for number, frame in enumerate(container.decode(video)):
            # PyAV shares this converter. If it had threads, a peer's forked worker would wait for them.
            small = frame.reformat(width, height, "yuv420p", interpolation="BICUBIC", threads=1)
            small.pts, small.time_base, small.pict_type = number, 1 / streams[0].codec_context.framerate, 0
            for stream in streams:
                stream.container.mux(stream.encode(small))
        for stream in streams:
            stream.container.mux(stream.encode())
    unfinished.rename(folder)


def folder_of(case: str, videos: list[Path], clips: int, cache: Path) -> Path:
    """A folder of `clips` links. Each is a file of its own to a loader, so none is found still open."""
    folder = cache / digest(*videos, clips) / case
    (folder / "videos").mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        source, link = videos[number % len(videos)], folder / "videos" / f"{number:04}.mp4"
        encoded = cache / digest(source, source.stat().st_size, CASES)
        encode_once(source, encoded)
        link.unlink(missing_ok=True)
        link.symlink_to(encoded / f"{case}.mp4")
    return folder


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


class WholeEpochs:
    """A loader that finishes every epoch it begins, so that all loaders' workers go on drawing alike."""

    def __init__(self, kind: type, dataset: Any) -> None:
        options = {"num_workers": WORKERS, "persistent_workers": True}
        self._loader = kind(dataset, BATCH_SIZE, generator=torch.Generator().manual_seed(0), **options)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        try:
            for batch in batches:  # noqa: UP028  `yield from` would pass the close on.
                yield batch
        finally:
            for _ in batches:
                pass


def require_same_clips(sides: dict[str, tuple[type, Any]]) -> None:
    """Other releases of FFmpeg round colours otherwise, and decord may take another matrix."""
    firsts = {}
    for name, (kind, dataset) in sides.items():
        seeded = torch.Generator().manual_seed(0)
        [(firsts[name], _)] = kind(dataset, 2, sampler=[0, 1], num_workers=1, generator=seeded)
    ours = firsts.pop(next(iter(firsts)))
    for name, theirs in firsts.items():
        levels = (ours - theirs).abs() * torch.tensor(STD)[:, None, None] * 255
        print(f"{name} differs by {levels.mean():.2f} levels on average, and {levels.max():.0f} at most.")
        if levels.mean() > {"PyAV": 0, "torchcodec": 1, "decord": 3}[name.split()[0]]:
            raise SystemExit("These are not the same clips.")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="MP4 files, in class folders")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--clips", type=int, default=32, help="in an epoch; half as many of the originals")
    parser.add_argument(
        "--cache", type=Path, default=Path.home() / ".cache" / "feedline" / "benchmark-videos"
    )
    parser.set_defaults(rounds=2)
    options = parser.parse_args()
    videos = sorted(options.folder.resolve().glob("*/*.mp4"))
    if not videos:
        raise SystemExit(f"{options.folder} holds no class folders with MP4 files")
    torch.set_num_threads(1)
    peers = find_peers()

    for case in options.cases:
        title, encoder, _ = CASES[case]
        clips = options.clips if encoder else options.clips // 2
        dataset = VideoFolder(folder_of(case, videos, clips, options.cache.resolve()), RECIPE)
        sides = {f"Feedline (FFmpeg {av.ffmpeg_version_info})": (feedline.torch.DataLoader, dataset)}
        print()
        for name, decode in peers.items():
            if case == "av1" and decode is by_decord:
                print("decord is left out: its FFmpeg has no decoder for AV1.")
            else:
                sides[name] = torch.utils.data.DataLoader, Clips(dataset, decode)
        require_same_clips(sides)
        harness.race(title, {name: WholeEpochs(*side) for name, side in sides.items()}, options.rounds)


if __name__ == "__main__":
    main()
