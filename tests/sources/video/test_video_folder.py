"""`VideoFolder` under the loaders: its choice of frames, lists, transforms, remote files and commands."""

import pickle
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cluster import FEEDLINE, run_script
from PIL import Image
from storage_servers import web_server
from torchvision import transforms as v1
from torchvision.transforms import v2
from video_files import decoded, write_classes, write_video

import feedline.torch
from feedline import DataLoader
from feedline import transforms as T
from feedline.cli.bench import _torchcodec_loader
from feedline.sources import Mix, VideoFolder
from feedline.sources.video import reader
from feedline.transforms.core.randomness import sample_scope

RECIPE = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.4, 0.2)])
LOOK_UP = "bytes=0-0"
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)]
V2_RECIPE = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), *FLOATS])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("videos"), frames=30)


@pytest.fixture(scope="module")
def frames(root):
    """Those of the first video."""
    return decoded(root / "jump" / "0.mp4")


def numbers_in(clip, frames):
    return [next(at for at, each in enumerate(frames) if np.array_equal(each, frame)) for frame in clip]


def joined(loader):
    return [np.concatenate(field) for field in zip(*loader, strict=True)]


def assert_same(ours, theirs):
    for one, other in zip(joined(ours), joined(theirs), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"frames": 3, "start": "center"}, [10, 14, 18]),
        ({"frames": 3, "start": 24}, [24, 28, 29]),
        ({"frames": 4, "stride": 20}, [0, 20, 29, 29]),
    ],
)
def test_a_clip_has_the_chosen_frames_and_repeats_the_last(root, frames, options, numbers):
    dataset = VideoFolder(root, **options)
    clip, label = dataset[0]
    assert numbers_in(clip, frames) == numbers
    assert (label, dataset[-1][1], len(dataset), dataset.classes) == (0, 1, 4, ["jump", "walk"])
    with pytest.raises(IndexError):
        dataset[4]


def test_random_starts_cover_all_those_at_which_the_clip_fits(root, frames):
    loader = DataLoader(VideoFolder(root, frames=2, stride=26), 40, sampler=[0] * 40, seed=1)
    assert {tuple(numbers_in(clip, frames)) for clip in joined(loader)[0]} == {
        (at, at + 26) for at in range(4)
    }


@pytest.mark.parametrize("options", [{"frames": 0}, {"stride": 1.5}, {"start": "middle"}, {"start": -1}])
def test_a_wrong_choice_is_refused(root, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        VideoFolder(root, **options)


def test_a_span_is_the_frames_that_begin_in_it_at_any_rate(tmp_path):
    path = write_video(tmp_path / "a.mkv", 8, times=[50, 51, 52, 75, 76, 100, 101, 102])
    spans = ["0.04,1.04", "1.04,", ",0.08", "0.5,0.6", "9,10"]
    (tmp_path / "list.csv").write_text(
        "video,label,start,end\n" + "".join(f"a.mkv,x,{each}\n" for each in spans)
    )
    dataset = VideoFolder(tmp_path / "list.csv", frames=4, stride=1, start=0)
    found = [numbers_in(dataset[row][0], decoded(path)) for row in range(4)]
    assert found == [[1, 2, 3, 3], [4, 5, 6, 7], [0, 1, 1, 1], [2, 2, 2, 2]]
    with pytest.raises(ValueError, match=r"starts at 9 s, but .*a\.mkv ends at"):
        dataset[4]


@pytest.mark.parametrize(("name", "first"), [("-aB_000001_000002.mp4", 0), ("-aB.mkv", 25)])
def test_kinetics_list_names_videos_that_are_cut_to_its_spans_or_are_whole(tmp_path, name, first):
    path = write_video(tmp_path / name, 30)
    rows = "label,youtube_id,time_start,time_end,split\nrun,gone,0,10,train\nswim,-aB,1,2,train\n"
    (tmp_path / "train.csv").write_text(rows)
    clip, label = VideoFolder(tmp_path / "train.csv", frames=1, start=0)[1]
    assert (numbers_in(clip, decoded(path)), label) == ([first], 1)


def test_ucfs_two_lists_can_have_the_same_labels(root, tmp_path):
    (tmp_path / "train.txt").write_text("jump/0.mp4 1\r\nwalk/0.mp4 2\r\n")
    (tmp_path / "test.txt").write_text("jump/1.mp4\r\nwalk/1.mp4\r\n")
    for name in ("train.txt", "test.txt"):
        dataset = VideoFolder(tmp_path / name, video_root=root, classes=["unused", "jump", "walk"])
        assert dataset.labels.tolist() == [1, 2]


def test_a_step_that_a_view_applies_again_draws_afresh(root):
    flip = T.RandomHorizontalFlip()
    dataset = VideoFolder(root, flip, frames=1).transform_first(flip)
    options = {"batch_size": 4, "sampler": [0, 1, 2, 3] * 4, "seed": 1}
    assert "fused: seeking" in DataLoader(dataset, **options).explain()
    assert_same(DataLoader(dataset, **options), DataLoader(dataset, fuse=False, **options))


@pytest.mark.parametrize("recipe", [RECIPE, V2_RECIPE], ids=["feedline", "torchvision"])
def test_with_a_seed_the_clips_depend_on_nothing_else(root, recipe):
    dataset, options = VideoFolder(root, recipe, frames=3), {"shuffle": True, "seed": 3}
    whole = feedline.torch.DataLoader(dataset, 4, **options)
    assert "fused: collation" in whole.explain()
    batches = list(whole)
    assert batches[0][0].shape == (4, 3, 3, 16, 16)
    assert not torch.equal(batches[0][0], next(iter(whole))[0])
    copy = pickle.loads(pickle.dumps(dataset))
    assert_same(feedline.torch.DataLoader(copy, 3, fuse=False, **options), batches)
    ranks = [feedline.torch.DataLoader(dataset, 2, rank=rank, world_size=2, **options) for rank in (0, 1)]
    assert_same([*ranks[0], *ranks[1]], batches)
    first, second = (feedline.torch.DataLoader(dataset, 1, **options) for _ in range(2))
    begun = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same([begun, *second], batches)


def test_workers_give_the_same_clips(root, on_workers):
    dataset = VideoFolder(root, RECIPE, frames=3)
    expected = list(DataLoader(dataset, 2, seed=3))  # Forks inherit the decoders that this leaves open.
    with DataLoader(dataset, 2, seed=3, **on_workers) as loader:
        assert_same(loader, expected)
        assert loader.stats()["samples"] == 4


def seeded(function, *arguments):
    random.seed(5)
    torch.manual_seed(5)
    return function(*arguments)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("recipe", [RECIPE, V2_RECIPE, None], ids=["feedline", "torchvision", "none"])
def test_with_no_seed_the_clips_are_those_of_torchs_loader(root, recipe, workers):
    subset = torch.utils.data.Subset(VideoFolder(root, recipe, frames=2), [3, 0, 2])
    kinds = feedline.torch.DataLoader, torch.utils.data.DataLoader
    assert_same(*(seeded(list, kind(subset, 2, shuffle=True, num_workers=workers)) for kind in kinds))


def test_a_concatenation_stacks_the_clips_of_its_parts(root):
    parts = [VideoFolder(root, RECIPE, frames=2, stride=stride) for stride in (1, 5)]
    dataset, options = torch.utils.data.ConcatDataset(parts), {"shuffle": True, "seed": 1}
    loader = DataLoader(dataset, 4, **options)
    assert "fused: collation" in loader.explain()
    assert_same(loader, DataLoader(dataset, 4, fuse=False, **options))
    kinds = feedline.torch.DataLoader, torch.utils.data.DataLoader
    assert_same(*(seeded(list, kind(dataset, 4, sampler=[4, 0, 5, 1])) for kind in kinds))


def test_explain_names_the_steps(root):
    report = DataLoader(VideoFolder(root, T.Compose([T.CenterCrop(8), np.negative, T.ToTensor()]))).explain()
    assert "fused: seeking, decoding, CenterCrop\nas written: negative" in report
    list(loader := DataLoader(VideoFolder(root, RECIPE), 2))
    assert re.search("ran natively, .*: decoding, in FFmpeg", loader.explain())


def test_torchvisions_steps_take_a_clip_inside_a_function(root, frames):
    dataset = VideoFolder(root, lambda clip: V2_RECIPE(clip), frames=3, stride=1, start=0)
    expected = seeded(V2_RECIPE, torch.from_numpy(frames[:3]).permute(0, 3, 1, 2))
    assert torch.equal(seeded(dataset.__getitem__, 0)[0], expected)


@pytest.mark.parametrize(
    ("steps", "fuses"),
    [
        (V2_RECIPE.transforms, True),
        ([v2.Resize(20), v2.RandomCrop(12), *FLOATS, v2.RandomErasing(1)], True),
        ([v2.RandomResizedCrop(16), v2.ColorJitter(0.5), *FLOATS], False),
        ([v1.RandomResizedCrop(16), v1.ConvertImageDtype(torch.float32)], False),
    ],
)
def test_torchvisions_steps_give_what_they_give_a_tensor_of_frames(root, frames, steps, fuses):
    dataset = VideoFolder(root, v2.Compose(steps), frames=3, stride=1, start=0)
    expected = seeded(v2.Compose(steps), torch.from_numpy(frames[:3]).permute(0, 3, 1, 2))
    assert torch.equal(seeded(dataset.__getitem__, 0)[0], expected)
    assert ("fused: collation" in DataLoader(dataset, 2).explain()) == fuses


def test_a_recipe_for_images_treats_each_frame_as_an_image(root, frames):
    recipe = v1.Compose(
        [v1.RandomResizedCrop(16), v1.ColorJitter(0.4, 0.4), v1.ToTensor(), v1.Normalize(0.4, 0.2)]
    )
    expected = torch.stack([seeded(recipe, Image.fromarray(frame)) for frame in frames[:3]])
    plain = VideoFolder(root, frames=3, stride=1, start=0)
    bases = plain, plain.take(2), plain.transform_first(np.copy), Mix([plain, plain], [1, 1])
    views = [each.transform_first(recipe) for each in bases]
    for dataset in (VideoFolder(root, recipe, 3, 1, 0), *views):
        assert torch.equal(seeded(dataset.__getitem__, 0)[0], expected)


@pytest.mark.parametrize("library", [T, v1])
def test_a_function_gets_the_clip_and_steps_may_follow_it(root, frames, library):
    steps = [library.Lambda(lambda clip: clip[::-1]), library.CenterCrop(16), library.ToTensor()]
    dataset = VideoFolder(root, library.Compose(steps), frames=3, stride=1, start=0)
    expected = frames[2::-1, 16:32, 24:40].transpose(0, 3, 1, 2) / np.float32(255)
    assert np.array_equal(joined(DataLoader(dataset, 1, sampler=[0]))[0][0], expected)


def test_feedlines_steps_take_an_array_of_frames_with_its_masks(frames):
    steps = T.Compose([T.RandomCrop(20), T.RandomHorizontalFlip()])
    clip, masks = steps(frames[:3], T.Mask(frames[:3, ..., 0]))
    assert clip.shape == (3, 20, 20, 3)
    assert np.array_equal(clip[..., 0], masks)
    with sample_scope(1, 2):
        clip = RECIPE(frames[:3])
    with sample_scope(1, 2):
        assert np.array_equal(clip[2], RECIPE(frames[2]))


def test_a_change_to_the_transform_is_obeyed(root):
    dataset = VideoFolder(root, recipe := T.Compose([T.CenterCrop(8)]), frames=1)
    assert dataset[0][0].shape == (1, 8, 8, 3)
    batches = iter(DataLoader(dataset, 1))
    next(batches)
    recipe.transforms += [T.ToTensor(), T.ChannelsLast()]
    assert next(batches)[0].shape == (1, 1, 3, 8, 8)
    assert dataset[0][0].shape == (1, 3, 8, 8)
    assert_same(DataLoader(dataset, 2, seed=0), DataLoader(dataset, 2, seed=0, fuse=False))
    dataset.transform = None
    assert dataset[0][0].shape == (1, 48, 64, 3)


@pytest.mark.parametrize("is_small", [True, False])
def test_remote_videos_are_read_whole_or_by_ranges_and_cached(root, monkeypatch, is_small):
    monkeypatch.setattr(reader, "_SMALL_BYTES", 1 << 20 if is_small else 0)
    expected = list(DataLoader(VideoFolder(root, RECIPE, frames=3), 2, seed=1))
    with web_server(root) as server:
        loader = DataLoader(VideoFolder(server.url, RECIPE, frames=3), 2, seed=1, cache="encoded")
        server.requests.clear()
        assert_same(loader, expected)
        assert {bool(span) for _, _, span in server.requests if span != LOOK_UP} == {not is_small}
        server.requests.clear()
        loader.set_epoch(0)
        assert_same(loader, expected)
        assert loader.stats()["cache_hits"] == 4 * is_small
        assert not is_small or {span for _, _, span in server.requests} == {LOOK_UP}


def test_a_failure_of_storage_is_not_taken_for_damage_and_shows_no_secret(tmp_path):
    path = write_video(tmp_path / "a.mp4", 5)
    (tmp_path / "b.mp4").write_text("not a video")
    with web_server(tmp_path) as server:
        rows = "".join(f"{server.url}/{name}.mp4?token=hush,x,0\n" for name in "ab")
        (tmp_path / "list.csv").write_text(f"url,label,start\n{rows}".replace(",0\n", ",0.04\n"))
        dataset = VideoFolder(tmp_path / "list.csv", frames=1, start=0)
        server.interfere = lambda request: None if request.headers["Range"] == LOOK_UP else 403
        with pytest.raises(ConnectionError):
            list(DataLoader(dataset, on_error="skip"))
        server.interfere = lambda request: None
        assert np.array_equal(dataset[0][0][0], decoded(path)[1])
        with pytest.raises(OSError, match=r"cannot decode .*b\.mp4\?token=\*\*\*"):
            dataset[1]


def test_without_pyav_the_error_names_the_extra(root, tmp_path):
    source = f"""
        import sys

        sys.modules["av"] = None
        from feedline.sources import VideoFolder

        try:
            VideoFolder({str(root)!r})
        except ImportError as error:
            print(error)
    """
    assert '".[video]"' in run_script(tmp_path, source)


def test_the_commands_take_a_folder_of_videos(tmp_path):
    shades = [np.full((32, 32, 3), 4 * number, np.uint8) for number in range(61)]
    write_video(tmp_path / "videos" / "a" / "0.mp4", shades)
    subprocess.run([*FEEDLINE, "preview", "videos", "--draws=1"], cwd=tmp_path, check=True)
    corners = np.asarray(Image.open(tmp_path / "preview.png"))[100::224, 100::224, 0]
    np.testing.assert_allclose(corners, [[0, 80], [160, 240]], atol=4)
    bench = [*FEEDLINE, "bench", "videos", "--images=2", "--rounds=1", "--workers=1"]
    shown = subprocess.check_output(bench, cwd=tmp_path, text=True)
    assert "1 videos in videos" in shown
    assert "clips/s" in shown


def test_bench_leaves_out_a_torchcodec_that_finds_no_ffmpeg(root, monkeypatch):
    def open_video(*_, **__):
        raise RuntimeError("Could not load libtorchcodec. Likely causes:\n1. FFmpeg is missing.")

    said = []
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", SimpleNamespace(VideoDecoder=open_video))
    assert _torchcodec_loader(VideoFolder(root), said.append) is None
    assert said[0].endswith("(Could not load libtorchcodec.).")


def test_the_example_learns(root, monkeypatch, capsys):
    example = Path(__file__).parents[3] / "examples" / "train_video.py"
    options = ["--size=16", "--frames=2", "--epochs=25", "--workers=0"]
    monkeypatch.setattr(sys, "argv", [str(example), str(root), *options])
    runpy.run_path(str(example))  # A process of its own would spend most of its time importing torch.
    shown = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", shown)]
    assert losses[-1] < losses[0] / 2
