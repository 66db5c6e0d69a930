"""Shards whose samples are dicts: an image that is fused, and fields of any kind beside it."""

import io
import json
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from storage_servers import web_server
from stored_images import IMAGES, LABELS, RECIPE, tar_bytes

import feedline.torch
from feedline import DataLoader, transforms
from feedline.sources import Mix, TarShards
from feedline.sources.formats.tar_index import Fields

COUNT = 12
CAPTIONS = [f"a photograph of number {number}, 猫\n" for number in range(COUNT - 2)] + ["", "long " * 300_000]
FIELDS = ["txt", "json", "cls", "seg.png"]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def files_of(numbers=range(COUNT), without=()):
    for number in numbers:
        members = {
            "txt": CAPTIONS[number].encode(),
            "jpg": IMAGES[number],
            "json": json.dumps({"id": number, "box": [0.5, number]}).encode(),
            "cls": b"%d\n" % LABELS[number],
            "seg.png": png(np.full((3, 2), number, np.uint8)),
        }
        names = {f"{number:02}.{name}": data for name, data in members.items()}
        yield from ((name, data) for name, data in names.items() if not name.endswith(without))


@pytest.fixture
def shard(tmp_path):
    def open_(files=None, transform=None, name="a.tar", **options):
        (tmp_path / name).write_bytes(tar_bytes(files_of() if files is None else files))
        return TarShards(tmp_path / name, transform, **options)

    return open_


def plain(value):
    """A batch in a form that compares by its types, the order of its keys and every bit."""
    if isinstance(value, dict):
        return [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    if hasattr(value, "shape"):
        return type(value), str(value.dtype), tuple(value.shape), np.asarray(value).tobytes()
    return value


def batches(dataset, loader=DataLoader, **options):
    random.seed(1)
    torch.manual_seed(1)
    with loader(dataset, **{"batch_size": 5, "shuffle": True, "seed": 5, **options}) as opened:
        return plain(list(opened))


def test_each_field_is_decoded_by_its_extension(shard):
    dataset = pickle.loads(pickle.dumps(shard(fields=[*FIELDS, "json:id", "__key__"])))
    assert [sample["txt"] for sample in dataset] == CAPTIONS
    expected = {
        "image": transforms.decode_image(IMAGES[11]),
        "txt": CAPTIONS[11],
        "json": {"id": 11, "box": [0.5, 11]},
        "cls": 1,
        "seg.png": np.full((3, 2, 3), 11, np.uint8),
        "json:id": 11,
        "__key__": "11",
    }
    assert plain(dataset[-1]) == plain(expected)


def test_odd_fields_keep_their_content_and_a_mapping_says_how_to_decode(shard):
    depth, mask = np.array([[1, 60_000]], np.uint16), np.array([[1, 7]], np.uint8)
    files = {"TXT": b"\xef\xbb\xbfhi", "text": "é".encode("utf-16"), "d.png": png(depth), "m.png": png(mask)}
    files |= {"bin": b"\xff\0", "json": b"[null]"}
    fields = dict.fromkeys(files) | {"m.png": "array", "json": "text"}
    sample = shard([(f"0.{name}", data) for name, data in files.items()], fields=fields)[0]
    assert sample.pop("d.png").tolist() == depth.tolist()
    assert plain(sample) == plain(
        {"TXT": "hi", "text": "é", "m.png": mask, "bin": b"\xff\0", "json": "[null]"}
    )


@pytest.mark.parametrize("loader", [DataLoader, feedline.torch.DataLoader])
def test_fused_batches_are_those_of_the_dataset_as_written(shard, loader, anywhere):
    dataset = shard(transform=RECIPE, fields=FIELDS)
    assert "fused: collation" in loader(dataset, batch_size=5).explain()
    assert batches(dataset, loader, **anywhere) == batches(dataset, loader, fuse=False)


def shortened(sample):
    return sample["image"] * np.float32(random.random()), sample["txt"][:9]


@pytest.mark.parametrize("seed", [5, None])
def test_views_and_collate_functions_keep_the_image_fused(shard, seed):
    whole = shard(transform=RECIPE, fields=FIELDS)
    other = shard(files_of(range(4)), RECIPE, "b.tar", fields=FIELDS)
    joined = torch.utils.data.ConcatDataset([torch.utils.data.Subset(whole, [7, 2, 2, 9]), other])
    cases = [
        (joined, {}),
        (Mix([whole, other], [1, 2]), {}),
        (whole, {"collate_fn": list}),
        (whole, {"batch_transform": dict}),
    ]
    cases += [(whole.transform(shortened), {}), (whole.transform_first(shortened), {})]
    for dataset, options in cases:
        options |= {"seed": seed, "loader": feedline.torch.DataLoader}
        assert "fused: reading, decoding, RandomResizedCrop" in DataLoader(dataset, batch_size=2).explain()
        assert batches(dataset, **options) == batches(dataset, **options, fuse=False)


def test_a_label_is_yielded_only_if_it_is_asked_for(shard):
    assert list(shard(fields="txt")[0]) == ["image", "txt"]
    named = [(name, b"odd" if int(name[1]) % 2 else b"even") for name, _ in files_of() if "cls" in name]
    dataset = shard([*files_of(without="cls"), *named], RECIPE, fields="txt", label="cls", classes=["odd"])
    [batch] = DataLoader(dataset, batch_size=COUNT)
    assert (batch["txt"], batch["label"].tolist()) == (CAPTIONS[1::2], [0] * 6)


def test_shards_need_no_image(shard, anywhere):
    dataset = shard(files_of(without=("jpg", "png")), fields=["txt", "json"])
    assert dataset[3] == {"txt": CAPTIONS[3], "json": {"id": 3, "box": [0.5, 3]}}
    assert batches(dataset, **anywhere, cache="encoded") == batches(dataset, fuse=False)


def test_an_only_image_is_the_image_even_if_it_is_listed(shard):
    sample = shard(files_of(without="png"), RECIPE, fields=["jpg"])[0]
    assert (sample["image"].shape, sample["jpg"].shape) == ((3, 12, 12), (16, 24, 3))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_missing_or_damaged_field_fails_only_its_own_sample(shard, fuse):
    files = [*files_of(without=("02.txt", "04.json", "06.jpg")), ("04.json", b"{")]
    dataset = shard(files, RECIPE, fields=FIELDS)
    errors = {2: "02 has no field 'txt'", 4: r"'json' of .*a\.tar, the sample 04", 6: "06 has no image"}
    for index, message in errors.items():
        with pytest.raises((ValueError, OSError), match=message):
            list(DataLoader(dataset, batch_sampler=[[0, index]], fuse=fuse))
    [batch] = DataLoader(dataset, batch_size=COUNT, on_error="skip", max_error_share=1, fuse=fuse)
    assert batch["json"]["id"].tolist() == sorted(set(range(COUNT)) - set(errors))


def test_a_field_that_does_not_collate_is_named(shard):
    files = [*files_of(range(2), without="json"), ("00.json", b"null"), ("01.json", b"1")]
    with pytest.raises(TypeError) as caught:
        list(DataLoader(shard(files, RECIPE, fields=FIELDS), batch_size=2))
    assert "field 'json' needs a collate function" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["text"]}, r"no sample .* has the field 'text', only \['cls', 'json', 'txt'\]"),
        ({"fields": ["txt"], "transform": RECIPE}, "no sample .* has an image"),
        ({"fields": {"txt": "string"}}, "can be decoded as one of"),
        ({}, "no image .* fields="),
    ],
)
def test_mistaken_arguments_are_refused(shard, options, message):
    with pytest.raises(ValueError, match=message):
        shard(files_of(range(2), without=("jpg", "png")), **options)


@pytest.mark.parametrize("caption", ["a dog runs past gate {}", "1girl, solo, hat{}", "一只猫坐在沙发上{}"])
def test_captions_are_not_taken_for_classes(shard, caption):
    def labelled(text, classes):
        rows = [(f"{row}.txt", text.format(row % classes).encode()) for row in range(40)]
        return shard([*rows, *((f"{row}.jpg", b"") for row in range(40))], label="txt")

    with pytest.raises(ValueError, match=r'seems to be a caption.*fields=\["txt"\]'):
        labelled(caption, 10)
    assert len(labelled("great white shark{}", 4).classes) == 4


@pytest.mark.parametrize("without", [(), ("jpg", "png")])
def test_a_remote_sample_is_one_request_and_none_once_it_is_cached(shard, tmp_path, without):
    pytest.importorskip("fsspec.implementations.http")
    transform = None if without else RECIPE
    local = shard(files_of(range(10), without), transform, fields=["txt", "cls"])
    with web_server(tmp_path) as server:
        dataset = TarShards(f"{server.url}/a.tar", transform, fields=["txt", "cls"])
        with DataLoader(dataset, batch_size=5, shuffle=True, seed=5, cache="decoded") as loader:
            for requests in (10, 0):
                server.requests.clear()
                loader.set_epoch(0)
                assert plain(list(loader)) == batches(local)
                assert sum(span not in (None, "bytes=0-0") for _, _, span in server.requests) == requests
            # This shares the cache's memory, but must not be given the other's fields.
            others = TarShards(f"{server.url}/a.tar", transform, fields=["json"])
            assert batches(others, cache="decoded") == batches(others, fuse=False)


@pytest.mark.parametrize("without", [(), ("jpg", "png")])
def test_fields_that_are_read_ahead_stay_with_their_samples(shard, tmp_path, without):
    pytest.importorskip("fsspec.implementations.http")
    transform, order = None if without else RECIPE, [[n % 10, (n + 1) % 10, n % 10] for n in range(20)]
    local = shard(files_of(range(10), without), transform, fields=["txt", "json"])
    options = {"batch_sampler": order, "batch_size": 1, "shuffle": False}
    with web_server(tmp_path) as server:
        dataset = TarShards(f"{server.url}/a.tar", transform, fields=["txt", "json"])
        assert batches(dataset, num_workers=1, prefetch_factor=4, **options) == batches(local, **options)


def test_members_that_lie_far_apart_are_read_separately(shard):
    files = sorted(files_of(), key=lambda file: file[0][3:] != "txt")
    apart = shard(files, RECIPE, "b.tar", fields=FIELDS)
    assert batches(apart) == batches(shard(transform=RECIPE, fields=FIELDS))
    assert len(apart._encoded._start(np.array([0]))[0].runs) == 2


def test_a_shard_that_changes_is_noticed(shard):
    dataset = shard(fields=["txt"])
    shard(files_of(range(1, COUNT)), fields=["txt"])
    with pytest.raises(OSError, match="has changed"):
        dataset[0]


def test_stored_indexes_keep_their_keys():
    assert repr(Fields((), "cls", None)) == "Fields(image=(), label='cls', label_key=None)"
