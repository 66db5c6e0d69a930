import copy
import importlib
import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from PIL import Image

from feedline import DataLoader, transforms
from feedline.sources import CIFAR10, ArrayDataset, ImageFolder


@pytest.fixture
def pairs():
    return ArrayDataset([1, 2, 3, 4, 5], "abcde")


@pytest.fixture(params=["ImageFolder", "CIFAR10"])
def images(request, tmp_path):
    """Four images of 32x32, each filled with ten times its label."""
    if request.param == "CIFAR10":
        (tmp_path / "test_batch.bin").write_bytes(b"".join(bytes([n] + [10 * n] * 3072) for n in range(4)))
        return CIFAR10(tmp_path, train=False)
    for n in range(4):
        (tmp_path / str(n)).mkdir()
        Image.new("RGB", (32, 32), (10 * n,) * 3).save(tmp_path / f"{n}/image.png")
    return ImageFolder(tmp_path)


def test_array_dataset_gives_tuples_or_the_bare_item(pairs):
    assert (len(pairs), pairs[1], pairs[-1]) == (5, (2, "b"), (5, "e"))
    assert list(ArrayDataset([7, 8])) == [7, 8]


@pytest.mark.parametrize("arrays", [(), ([1], [1, 2])])
def test_array_dataset_refuses_uneven_arrays_as_gluon_does(arrays):
    with pytest.raises(AssertionError, match="same length"):
        ArrayDataset(*arrays)


def test_array_dataset_rows_are_copies():
    rows = np.ones((2, 3))
    dataset = ArrayDataset(rows)
    dataset[0].fill(0)
    assert dataset.arrays[0] is rows and rows.all()


def test_transform_spreads_tuples_and_nothing_else(pairs):
    assert pairs.transform(operator.mul)[2] == "ccc"
    assert ArrayDataset([[1, 2]]).transform(sum)[0] == 3


def test_transform_first_keeps_the_other_fields_and_unwraps_a_lone_one(pairs):
    assert pairs.transform_first(operator.neg)[2] == (-3, "c")
    assert list(ArrayDataset([(1,), 2]).transform_first(operator.neg)) == [-1, -2]


@pytest.mark.parametrize("method", ["transform", "transform_first"])
@pytest.mark.parametrize(("lazy", "expected"), [(True, [2, 2]), (False, [1, 2])])
def test_a_lazy_transform_runs_on_each_read_and_an_eager_one_once(method, lazy, expected):
    calls = []
    dataset = getattr(ArrayDataset([1, 2]), method)(lambda n: calls.append(n) or -n, lazy=lazy)
    assert (dataset[1], dataset[1], calls) == (-2, -2, expected)


def test_an_index_error_in_a_transform_does_not_pass_for_the_end(pairs):
    with pytest.raises(IndexError):
        pairs.transform_first([0, 1].__getitem__, lazy=False)


def test_filter_gets_the_whole_sample(pairs):
    assert list(pairs.filter(lambda sample: sample[0] % 2 == 0)) == [(2, "b"), (4, "d")]
    assert list(pairs.filter(lambda sample: False)) == []


@pytest.mark.parametrize("count", [0, 1, 7, 12])
@pytest.mark.parametrize("num_shards", [1, 3, 8])
def test_shards_are_contiguous_with_the_longer_ones_first(count, num_shards):
    shards = [list(ArrayDataset(range(count)).shard(num_shards, index)) for index in range(num_shards)]
    assert shards == [part.tolist() for part in np.array_split(np.arange(count), num_shards)]


@pytest.mark.parametrize(("num_shards", "index"), [(0, 0), (2, 2), (2, -1)])
def test_a_shard_that_does_not_exist_is_refused(pairs, num_shards, index):
    with pytest.raises(AssertionError, match="index < num_shards"):
        pairs.shard(num_shards, index)


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (2, 2), (9, 5), (None, 5)])
def test_take_gives_the_leading_samples(pairs, count, expected):
    assert list(pairs.take(count)) == list(pairs)[:expected]


def test_sample_takes_any_iterable_of_indices(pairs):
    for indices in ([4, 0, 0], np.array([4, 0, 0], np.uint8), iter([-1, 0, -5])):
        selection = pairs.sample(indices)
        assert list(selection) == [(5, "e"), (1, "a"), (1, "a")]
        assert selection.base is pairs and selection.indices.tolist() == [4, 0, 0]


def test_sample_freezes_a_random_samplers_order():
    data = pytest.importorskip("torch.utils.data")
    numbers = ArrayDataset(range(100))
    shuffled = numbers.sample(data.RandomSampler(numbers))
    assert list(shuffled) == list(shuffled) != sorted(shuffled) == list(numbers)


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([5], IndexError),
        ([-6], IndexError),
        ([0.5], TypeError),
        ([[0, 1]], TypeError),
        ([True, False], TypeError),
        (np.ones(5, bool), TypeError),
        (3, TypeError),
    ],
)
def test_sample_refuses_what_is_not_an_index_at_once(pairs, indices, error):
    with pytest.raises(error, match=r"indices|out of range"):
        pairs.sample(indices)


def test_assigning_transform_replaces_the_image_transform_and_keeps_the_method(images):
    images.transform = np.max
    assert images.image_transform is np.max
    assert images.transform(operator.add)[2] == 22
    images.transform = None
    assert images[2][0].shape == (32, 32, 3)


def test_torchvision_habits_that_cannot_work_are_refused(images):
    with pytest.raises(TypeError, match="image_transform"):
        images.transform = images.transform
    with pytest.raises(TypeError, match="image_transform"):
        images.transform(images[0][0])
    with pytest.raises(TypeError, match="Compose"):
        images.transform = [np.flipud]
    with pytest.raises(AttributeError, match="transform_first"):
        images.take(2).transform = np.flipud
    with pytest.raises(AttributeError, match="no target_transform"):
        images.target_transform = float


def test_assigning_targets_relabels(images):
    images.targets = [3, 3, 0, 1]
    assert [label for _, label in images] == [3, 3, 0, 1]
    with pytest.raises(ValueError, match="expected 4 labels"):
        images.targets = [0]


def test_every_view_works_in_a_spawned_process(images):
    brightest = images.transform_first(np.max)
    views = [
        brightest.filter(lambda sample: sample[1] > 0).sample([2, 1, 0]).shard(2, 0).take(1),
        brightest.transform(operator.add),
        brightest.transform_first(lambda level: level // 10, lazy=False),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(list, views)) == [[(30, 3)], [0, 11, 22, 33], [(n, n) for n in range(4)]]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_torchs_own_loader_takes_them(images, num_workers):
    torch = pytest.importorskip("torch")
    images.transform = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
    [(batch, labels)] = torch.utils.data.DataLoader(images.sample([3, 1]), 2, num_workers=num_workers)
    assert (batch.shape, labels.tolist(), labels.dtype) == ((2, 3, 8, 8), [3, 1], torch.int64)
    torch.testing.assert_close(batch.mean((1, 2, 3)), torch.tensor([30, 10]) / 255)


@pytest.mark.parametrize("version", ["", ".v2"])
def test_torchvisions_steps_work_fused_or_not(images, version):
    steps = importlib.import_module(f"torchvision.transforms{version}")
    recipe = steps.Compose([steps.CenterCrop(8), steps.PILToTensor()])
    pixels = ArrayDataset(np.stack([image for image, _ in images]), images.labels)
    datasets = [copy.copy(images).take(4).transform_first(recipe), pixels.transform_first(recipe), images]
    images.transform = recipe
    for dataset in datasets:
        assert "fused: collation" in DataLoader(dataset, 4).explain()
        for fuse in (True, False):
            [(batch, _)] = DataLoader(dataset, 4, fuse=fuse)
            assert (batch.shape, batch[:, 0, 0, 0].tolist()) == ((4, 3, 8, 8), [0, 10, 20, 30])
