"""A clip's frames are those of decoding the file from its start, or else there is an error that names it."""

import os
import threading

import av
import numpy as np
import pytest
from cluster import run_script
from video_files import decoded, pictures, remux, write_video

from feedline import DataLoader
from feedline import transforms as T
from feedline.compat.clip_steps import compile_for_clips
from feedline.sources import VideoFolder
from feedline.sources.video import decoder, frame_table, pixels
from feedline.sources.video.clips import ClipChoice, decode_clip
from feedline.transforms.core.randomness import sample_scope

B_FRAMES = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GROUPS = {"x264-params": "keyint=11:min-keyint=11:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
HEVC = "keyint=11:min-keyint=11:scenecut=0:bframes=3:b-adapt=0:open-gop=1"
UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 9, 40)).tolist()
WRITTEN = {
    "b-frames.mp4": {"options": B_FRAMES},
    "open.mp4": {"options": OPEN_GROUPS},
    "open.mkv": {"options": OPEN_GROUPS},
    "fragments.mp4": {"options": B_FRAMES, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "streamed.mp4": {"options": B_FRAMES, "muxing": {"movflags": "faststart"}},
    "live.mkv": {"options": B_FRAMES, "muxing": {"live": "1"}},
    "uneven.mp4": {"options": B_FRAMES, "times": UNEVEN},
    "edited.mp4": {"options": B_FRAMES, "times": range(-15, 25)},
    "late.mkv": {"options": B_FRAMES, "times": range(250, 290)},
    "interlaced.mp4": {"options": {"x264-params": "keyint=12:interlaced=1"}},
    "deep.mp4": {"options": B_FRAMES, "pix_fmt": "yuv420p10le"},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": HEVC}},
    "layers.mp4": {"codec": "libx265", "options": {"x265-params": f"{HEVC}:temporal-layers=3"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "5"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12", "auto-alt-ref": "1", "lag-in-frames": "8"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "2"}, "frames": list(pictures(40, (64, 64)))},
    "av1.mkv": {"codec": "libsvtav1", "options": {"g": "16"}, "frames": list(pictures(40, (64, 64)))},
    "h264.avi": {"options": B_FRAMES},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "open.ts": {"options": OPEN_GROUPS},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "raw.h264": {"options": B_FRAMES},
}


def clips_of(path, **options):
    return VideoFolder(path.parent, extensions=path.name, **options)


def assert_exact(path):
    """From every start, in an order that makes one decoder seek both ways, and then with new decoders."""
    frames, dataset = decoded(path), clips_of(path, frames=3, stride=5)
    for start in np.random.default_rng(0).permutation(len(frames)).tolist():
        dataset.start, wanted = start, np.minimum(start + np.arange(3) * 5, len(frames) - 1)
        assert np.array_equal(dataset[0][0], frames[wanted]), start
        if start % 7 == 0:
            assert np.array_equal(
                decode_clip(path.read_bytes(), "it", ClipChoice(3, 5, start)), frames[wanted]
            )


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.mark.parametrize("name", WRITTEN)
def test_seeking_gives_the_frames_of_decoding_from_the_start(tmp_path, monkeypatch, name):
    slow_ways = count_calls(monkeypatch, decoder.Decoder, "_from_start")
    assert_exact(write_video(tmp_path / name, **WRITTEN[name]))
    assert not slow_ways


def in_decoding_order(packets):
    for packet in packets:
        packet.pts = packet.dts
    return packets


def all_called_keys(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


def from_second_key(packets):
    return packets[[at for at, packet in enumerate(packets) if packet.is_keyframe][1] :]


@pytest.mark.parametrize(
    ("source", "name", "change"),
    [
        ("b-frames.mp4", "unordered.mp4", in_decoding_order),
        ("b-frames.mp4", "keys.mkv", all_called_keys),
        ("vp9.webm", "keys.mp4", all_called_keys),
        ("open.mp4", "cut.mkv", from_second_key),
        ("hevc.mp4", "cut.mkv", from_second_key),
        ("open.ts", "cut.ts", lambda packets: packets[4:]),
    ],
)
def test_a_container_that_misleads_changes_no_frame(tmp_path, source, name, change):
    assert_exact(remux(write_video(tmp_path / source, **WRITTEN[source]), tmp_path / f"new-{name}", change))


def test_videos_that_were_joined_without_encoding_keep_their_own_settings(tmp_path):
    first = write_video(tmp_path / "first.mp4", 24, options=B_FRAMES)
    other = write_video(
        tmp_path / "other.ts", 24, options={"preset": "ultrafast", "g": "12"}, times=range(30, 54)
    )
    with av.open(remux(other, tmp_path / "other.mp4", list)) as second:  # Its key frames hold its settings.
        more = [packet for packet in second.demux(video=0) if packet.size]
        assert_exact(remux(first, tmp_path / "joined.mp4", lambda packets: packets + more))


def test_a_gradual_refresh_is_not_taken_for_a_key_frame(tmp_path):
    assert_exact(write_video(tmp_path / "a.mp4", options={"x264-params": "keyint=8:intra-refresh=1"}))


@pytest.mark.parametrize(
    ("name", "discards"), [("b-frames.mp4", True), ("hevc.mp4", True), ("layers.mp4", False)]
)
def test_frames_are_discarded_only_where_the_standard_allows(tmp_path, monkeypatch, name, discards):
    dataset = clips_of(write_video(tmp_path / name, **WRITTEN[name]), frames=2, stride=7, start=12)
    made = count_calls(monkeypatch, decoder, "_require_intact")
    dataset[0]
    numbers = {number for _, number in made}
    assert min(numbers) >= 11
    assert (not numbers >= {12, 13, 14}) == discards


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_as_they_are_shown_and_cropped_alike(tmp_path, degrees, mirrors):
    path = write_video(tmp_path / "a.mp4", pictures(2, (50, 86)), turn=(degrees, mirrors))
    shown = np.rot90(decoded(path), degrees // 90, (1, 2))[:, :, :: -1 if mirrors else 1]
    assert np.array_equal(clips_of(path, frames=2, stride=1)[0][0], shown)
    assert_crops_match(path, shown, T.RandomResizedCrop(20))


def assert_crops_match(path, frames, steps):
    data, pipeline = path.read_bytes(), compile_for_clips(steps)
    for position in range(6):
        with sample_scope(1, position):
            clip = decode_clip(data, "it", ClipChoice(2, 1, 0), pipeline)
        for made, frame in zip(clip, frames, strict=True):
            with sample_scope(1, position):
                assert np.array_equal(made, steps(np.ascontiguousarray(frame)))


@pytest.mark.parametrize(
    ("size", "attributes"),
    [
        ((50, 86), {"colorspace": 1, "color_range": 2}),
        ((51, 85), {"codec": "libvpx-vp9"}),
        ((51, 85), {"pix_fmt": "yuv444p"}),
        ((48, 96), {"pix_fmt": "yuv420p10le"}),
        ((48, 96), {"options": {"x264-params": "interlaced=1"}}),
    ],
)
def test_converting_a_window_gives_the_bits_of_converting_the_frame(tmp_path, size, attributes):
    path = write_video(tmp_path / "a.mkv", pictures(2, size), **attributes)
    for steps in (
        [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4)],
        [T.Resize(30), T.RandomCrop(12, padding=4), T.GaussianBlur(3)],
        [T.RandomRotation(30), T.CenterCrop(8), T.ToTensor(), T.RandomErasing(1, value="random")],
    ):
        assert_crops_match(path, decoded(path), T.Compose(steps))


def test_only_the_crop_is_converted(tmp_path, monkeypatch):
    if not pixels._converts_by_parts(pixels._Form("yuv420p", 2, 0), 0):
        pytest.skip("this FFmpeg's conversion depends on a pixel's neighbours")
    dataset = clips_of(
        write_video(tmp_path / "a.mp4", pictures(1, (96, 128))), transform=T.CenterCrop(32), frames=1
    )
    converted = count_calls(monkeypatch, pixels._Converter, "whole")
    dataset[0]
    assert converted[-1][2] == (32, 32)


@pytest.mark.parametrize(("matrix", "levels"), [(1, 1), (1, 2), (6, 1), (6, 2), (9, 1), (3, 1)])
def test_colours_follow_the_files_matrix_and_range(tmp_path, matrix, levels):
    colour = np.full((16, 16, 3), (220, 40, 90), np.uint8)
    path = write_video(
        tmp_path / "a.mp4", [colour], options={"qp": "0"}, colorspace=matrix, color_range=levels
    )
    assert np.abs(clips_of(path, frames=1)[0][0].astype(int) - colour).max() <= 3


def test_a_clip_across_a_change_of_size_has_the_size_of_its_first_frame(tmp_path):
    parts = [write_video(tmp_path / f"{side}.h264", pictures(3, (side, side))) for side in (32, 48)]
    (path := tmp_path / "both.264").write_bytes(b"".join(part.read_bytes() for part in parts))
    clip, _ = clips_of(path, frames=6, stride=1)[0]
    assert clip.shape == (6, 32, 32, 3)
    assert np.array_equal(clip[:3], decoded(parts[0]))
    assert np.array_equal(clips_of(path, frames=3, stride=1, start=3)[0][0], decoded(parts[1]))


def spoil(path):
    """Overwrite most of the second key frame."""
    with av.open(path) as container:
        packet = [each for each in container.demux(video=0) if each.is_keyframe][1]
        data, content = bytes(packet), path.read_bytes()
    path.write_bytes(content.replace(data, data[:12] + b"\xff" * (len(data) - 12)))


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def write_sound(path):
    with av.open(path, "w") as container:
        stream, frame = container.add_stream("aac", 8000), av.AudioFrame("fltp", "mono", 1024)
        frame.sample_rate = 8000
        frame.planes[0].update(bytes(4096))
        container.mux(stream.encode(frame) + stream.encode())


@pytest.mark.parametrize(
    ("name", "harm", "reason"),
    [
        ("b-frames.mp4", lambda path: path.write_bytes(b""), "empty"),
        ("b-frames.mp4", lambda path: path.write_text("<html>Not found</html>"), "Invalid data"),
        ("b-frames.mp4", lambda path: path.write_text("ffconcat version 1.0\nfile good.mp4\n"), ""),
        ("b-frames.mp4", write_sound, "no video stream"),
        ("b-frames.mp4", halve, ""),
        ("fragments.mp4", halve, ""),
        ("streamed.mp4", halve, "cut short"),
        ("open.mkv", halve, "cut short"),
        ("open.mkv", lambda path: path.write_bytes(path.read_bytes()[:100]), ""),
        *((name, spoil, "") for name in ("b-frames.mp4", "hevc.mp4", "vp9.webm", "av1.mkv", "mpeg4.avi")),
    ],
)
def test_a_damaged_video_is_an_error_that_names_it_and_can_be_skipped(
    tmp_path, monkeypatch, name, harm, reason
):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "good.mp4")
    harm(write_video(tmp_path / name, **WRITTEN[name]))
    dataset = VideoFolder(tmp_path, T.CenterCrop(16), frames=8, stride=4, start=1)
    with pytest.raises(OSError, match=f"cannot decode .*{name}: .*{reason}"):
        list(DataLoader(dataset, 2))
    loader = DataLoader(dataset, 2, on_error="skip")
    assert [len(clips) for clips, _ in loader] == [1]


def test_an_allocation_that_ffmpeg_refuses_is_damage_unless_memory_is_short(tmp_path, monkeypatch):
    def refuse(*_):
        raise av.error.MemoryError(12, "Cannot allocate memory")

    dataset = clips_of(write_video(tmp_path / "a.mp4", 3))
    monkeypatch.setattr(frame_table, "packets_of", refuse)
    with pytest.raises(OSError, match=r"a\.mp4: it asks for more memory"):
        dataset[0]
    monkeypatch.setattr("feedline.sources.video.file._AMPLE_BYTES", 1 << 62)
    with pytest.raises(MemoryError):
        dataset[0]


def test_a_table_is_made_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    scans = count_calls(monkeypatch, frame_table, "_scan")
    dataset = clips_of(path := write_video(tmp_path / "a.mp4", 9), frames=1, start=100)
    for _ in range(2):
        monkeypatch.setattr(decoder.open_decoders, "_idle", [])
        assert np.array_equal(dataset[0][0][0], decoded(path)[8])
    assert len(scans) == 1
    write_video(path, 20)
    assert np.array_equal(dataset[0][0][0], decoded(path)[19])


def test_a_file_that_is_rewritten_while_it_is_read_is_an_error(tmp_path, monkeypatch):
    dataset = clips_of(path := write_video(tmp_path / "a.mp4", 9))
    monkeypatch.setattr(decoder, "_require_intact", lambda *_: os.utime(path, (1, 1)))
    with pytest.raises(OSError, match=r"a\.mp4 has changed"):
        dataset[0]


def test_memory_threads_and_descriptors_stay_flat_over_many_files(tmp_path):
    source = write_video(tmp_path / "source.mp4", pictures(2, (240, 320)), turn=(90,))
    (tmp_path / "many").mkdir()
    for number in range(130):
        (tmp_path / "many" / f"{number}.mp4").symlink_to(source)
    # In a process of its own, as what earlier tests have left running would move all three readings.
    script = """
        import gc
        import psutil
        from feedline import transforms
        from feedline.sources import VideoFolder

        dataset, process = VideoFolder("many", transforms.CenterCrop(8), frames=2), psutil.Process()
        gc.disable()  # A worker's collector seldom runs.
        for rows in (range(30), range(30, 130)):
            for row in rows:
                dataset[row]
            print(process.memory_info().rss, process.num_fds(), process.num_threads())
    """
    readings = np.array(run_script(tmp_path, script).split(), int).reshape(2, 3)
    assert (np.diff(readings, axis=0) <= [8 << 20, 0, 0]).all()  # A decoder that was kept would take 1 MB.


def test_threads_never_share_a_decoder_and_one_is_reused(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", options=B_FRAMES)
    frames, opened, results = decoded(path), count_calls(monkeypatch, decoder.Decoder, "__init__"), []

    def read(start):
        dataset = clips_of(path, frames=2, start=start)
        results.extend(np.array_equal(dataset[0][0], frames[[start, start + 4]]) for _ in range(10))

    threads = [threading.Thread(target=read, args=[start]) for start in (3, 17, 30)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 30
    assert len(opened) <= 3
