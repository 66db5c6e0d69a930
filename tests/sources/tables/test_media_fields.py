"""Shards and tables decode their audio and video as AudioFolder and VideoFolder do."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
from stored_audio import write_audio
from stored_images import IMAGES, RECIPE, tar_bytes
from table_files import pa, pq
from torchvision.transforms import v2
from video_files import pictures, write_video

import feedline.torch
from feedline import BucketSampler, DataLoader, pad_collate, transforms
from feedline.sources import AudioFolder, Table, TarShards, VideoFolder

SOUNDS = ["0.flac", "1.mp3", "2.flac", "3.flac"]
CLIP = {"frames": 3, "stride": 2}


def write_table(path, columns, **features):
    noted = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=noted), path)
    return path


def structs(files):
    return [{"bytes": data, "path": "gone"} for data in files]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    sounds = [
        write_audio(root / "sounds" / name, 0.1 * (n + 1), 22050, 1 + n % 2, n).read_bytes()
        for n, name in enumerate(SOUNDS)
    ]
    videos = [write_video(root / f"videos/{n}.mp4", pictures(12, seed=n)).read_bytes() for n in range(4)]
    members = [*zip(SOUNDS, sounds, strict=True), *((f"{n}.mp4", videos[n]) for n in range(4))]
    members += [(f"{n}.txt", b"text %d" % n) for n in range(4)]
    (root / "a.tar").write_bytes(tar_bytes(sorted(members)))
    (root / "images.tar").write_bytes(tar_bytes(members + [(f"{n}.jpg", IMAGES[n]) for n in range(4)]))
    columns = {"said": structs(sounds), "seen": structs(videos), "photo": IMAGES[:4]}
    write_table(root / "hub.parquet", columns, said={"_type": "Audio"}, seen={"_type": "Video"})
    write_table(root / "plain.parquet", {"said": sounds, "seen": videos, "audio": structs(sounds)})
    paths = [{"said": f"sounds/{name}", "seen": f"videos/{n}.mp4"} for n, name in enumerate(SOUNDS)]
    (root / "paths.jsonl").write_text("\n".join(map(json.dumps, paths)))
    return root


def epoch(dataset, key, seed=5, **options):
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    with feedline.torch.DataLoader(dataset, 2, seed=seed, **options) as loader:
        return [np.asarray(batch[key]) for batch in loader]


def audio_sources(root, transform=None, **options):
    return [
        (TarShards(root / "a.tar", transform, fields=["flac;mp3", "txt"], **options), "flac;mp3"),
        (Table(root / "hub.parquet", transform, ["said"], **options), "said"),
        (Table(root / "plain.parquet", transform, ["audio"], **options), "audio"),
        (Table(root / "plain.parquet", transform, [], audio="said", **options), "said"),
        (Table(root / "paths.jsonl", transform, audio="said", **options), "said"),
    ]


def video_sources(root, transform=None, **options):
    return [
        (TarShards(root / "a.tar", transform, fields=["txt", "mp4"], **options), "mp4"),
        (Table(root / "hub.parquet", transform, ["seen"], **options), "seen"),
        (Table(root / "paths.jsonl", transform, video="seen", **options), "seen"),
    ]


def test_audio_is_a_folders_waveform_with_its_duration(root):
    folder = AudioFolder(root / "sounds", sample_rate=8000)
    for dataset, key in audio_sources(root, sample_rate=8000):
        np.testing.assert_equal([each[key] for each in dataset], [waveform for waveform, _ in folder])
        np.testing.assert_equal(dataset.durations, folder.durations)
        sampler = BucketSampler(dataset.durations, batch_size=2)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=pad_collate, cache="encoded")
        assert sorted(n for batch in loader for n in batch[key].lengths) == [len(each) for each, _ in folder]


def test_the_transform_gets_the_waveform(root):
    features = transforms.LogMel(pad_to=8000)
    expected = epoch(AudioFolder(root / "sounds", features), 0)
    for dataset, key in audio_sources(root, features):
        np.testing.assert_equal(epoch(dataset, key), expected)


@pytest.mark.parametrize("seed", [5, None])
@pytest.mark.parametrize(
    "recipe",
    [None, RECIPE, v2.Compose([v2.RandomResizedCrop(12), v2.ToDtype(torch.float32, scale=True)])],
    ids=["none", "feedline", "torchvision"],
)
def test_video_gives_a_folders_clips_with_the_same_draws(root, recipe, seed):
    expected = epoch(VideoFolder(root / "videos", recipe, **CLIP), 0, seed)
    for dataset, key in video_sources(root, recipe, **CLIP):
        np.testing.assert_equal(epoch(dataset, key, seed), expected)
        assert not recipe or "decoding, RandomResizedCrop" in DataLoader(dataset, batch_size=2).explain()
    np.testing.assert_equal(epoch(dataset, key, seed, fuse=False), expected)


def test_media_are_the_same_on_workers(root, on_workers):
    shards = TarShards(root / "a.tar", RECIPE, fields=["mp4"], shuffle_blocks=True, **CLIP)
    table = Table(root / "hub.parquet", transforms.LogMel(pad_to=8000), ["said"])
    for dataset, key in ((shards, "mp4"), (pickle.loads(pickle.dumps(table)), "said")):
        np.testing.assert_equal(epoch(dataset, key, **on_workers), epoch(dataset, key))


@pytest.mark.parametrize("seed", [5, None])
def test_beside_an_image_the_transform_gets_only_that(root, seed):
    shards = TarShards(root / "images.tar", RECIPE, fields=["mp4"], **CLIP)
    table = Table(root / "hub.parquet", RECIPE, ["seen"], "photo", **CLIP)
    for dataset, image, video in ((shards, "image", "mp4"), (table, "photo", "seen")):
        assert (dataset[0][image].shape, dataset[0][video].shape) == ((3, 12, 12), (3, 48, 64, 3))
        for key in (image, video):
            np.testing.assert_equal(epoch(dataset, key, seed), epoch(dataset, key, seed, fuse=False))
    listed = TarShards(root / "images.tar", RECIPE, fields=["mp4", "jpg"], **CLIP)[0]
    assert {key: value.shape for key, value in listed.items()} == {"mp4": (3, 3, 12, 12), "jpg": (16, 24, 3)}


def test_a_function_gets_the_decoded_row_and_decoding_can_be_declined(root, tmp_path):
    table = Table(root / "hub.parquet", lambda row: (row["said"].shape, row["seen"].shape), start=0, **CLIP)
    assert table[0] == ((1600,), (3, 48, 64, 3))
    table.transform, table.sample_rate = None, 8000
    assert table[0]["said"].shape == (800,)
    assert Table(root / "hub.parquet", audio=False, video=False)[0]["said"]["path"] == "gone"
    assert TarShards(root / "a.tar", fields={"flac": "bytes"})[0]["flac"].startswith(b"fLaC")
    path = write_table(tmp_path / "a", {"audio": structs([b"?"])}, audio={"_type": "Audio", "decode": False})
    assert Table(path)[0]["audio"]["bytes"] == b"?"


def test_what_datasets_notes_of_its_columns_is_understood(root, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(said=datasets.Audio(), seen=datasets.Video(), tags=[datasets.Value("int8")])
    stored = pq.read_table(root / "hub.parquet", columns=["said", "seen"]).append_column("tags", [[[1]] * 4])
    pq.write_table(stored.cast(features.arrow_schema), tmp_path / "a.parquet")
    row = Table(tmp_path / "a.parquet", **CLIP)[0]
    assert (row["said"].shape, row["seen"].shape) == ((1600,), (3, 48, 64, 3))


@pytest.mark.parametrize(("kind", "name"), [("audio", "sounds/0.flac"), ("video", "videos/0.mp4")])
def test_a_bad_file_is_named_and_can_be_skipped(root, tmp_path, kind, name, caplog):
    good = (root / name).read_bytes()
    files = [good, good[:200], b"", good]
    (tmp_path / "a.tar").write_bytes(tar_bytes((f"{n}.bin", data) for n, data in enumerate(files)))
    shards = TarShards(tmp_path / "a.tar", fields={"bin": kind}, **CLIP)
    table = Table(write_table(tmp_path / "a.parquet", {"bin": [*files, None]}), **{kind: "bin"}, **CLIP)
    for dataset, place in ((shards, r"a\.tar, the sample"), (table, r"a\.parquet, row")):
        for row in {*range(len(dataset))} - {0, 3}:
            with pytest.raises(OSError, match=f"{place} {row}"):
                dataset[row]
        [batch] = DataLoader(dataset, batch_size=5, on_error="skip", max_error_share=1)
        assert len(batch["bin"]) == 2
        if kind == "audio":
            assert dataset.durations[[0, 2, 3]].tolist() == [0.1, 0, 0.1]
            assert "no audio that can be read" in caplog.text


def test_mistaken_arguments_are_refused(root):
    with pytest.raises(ValueError, match="sample_rate"):
        Table(root / "hub.parquet", sample_rate=0)
    with pytest.raises(ValueError, match="LogMel needs audio at 16000 Hz"):
        Table(root / "hub.parquet", transforms.LogMel(), audio="said", sample_rate=8000)[0]
    with pytest.raises(ValueError, match="stride"):
        TarShards(root / "a.tar", fields=["mp4"], stride=0)
    with pytest.raises(ValueError, match="both video and audio"):
        Table(root / "plain.parquet", audio="seen", video="seen")
    with pytest.raises(ValueError, match="no image, audio or video"):
        TarShards(root / "a.tar", fields=["txt"]).transform = RECIPE
