import copy
import gc
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from tiny_datasets import (
    COUNT,
    assert_alike,
    assert_fusing_changes_nothing,
    frameworks_loaded,
    labels,
    notes,
    pixels,
    write_cifar,
    write_mnist,
)

import feedline
from feedline import sources
from feedline import transforms as ours
from feedline.compiler.datasets import recognise
from feedline.job.blame import culprit_of
from feedline.job.reader import Output, RowSelection
from feedline.protocol.memory import aligned_empty
from feedline.transforms.core.randomness import sample_scope

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
datasets = pytest.importorskip("torchvision.datasets")
TorchLoader = pytest.importorskip("feedline.torch").DataLoader
ConcatDataset, Subset, TensorDataset = (
    getattr(torch.utils.data, name) for name in ("ConcatDataset", "Subset", "TensorDataset")
)

KEY = 77
NAMES = ["MNIST", "FashionMNIST", "CIFAR10", "CIFAR100"]
STACKED = "fused: collation"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    write_cifar(folder)
    for name in ("MNIST", "FashionMNIST", "KMNIST"):
        write_mnist(folder / name / "raw")
    return folder


@pytest.fixture
def make(root, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    return lambda name="MNIST", transform=None, library=datasets: getattr(library, name)(
        root, train=False, transform=transform
    )


def fixed(library=theirs, size=20):
    """Steps that draw nothing and that fuse exactly."""
    flip = library.RandomHorizontalFlip(1.0)
    return library.Compose(
        [library.CenterCrop(size), flip, library.ToTensor(), library.Normalize([0.5], [0.25])]
    )


def random(library=ours):
    crop = library.RandomCrop(28, padding=4)
    return library.Compose(
        [crop, library.RandomHorizontalFlip(), library.ToTensor(), library.Normalize([0.5], [0.25])]
    )


def fuse(dataset):
    fused = recognise(dataset, collated=True).dataset
    assert fused is not None, notes(dataset)
    return fused


def as_written(dataset):
    for index in range(len(dataset)):
        with sample_scope(KEY, index):
            sample = dataset[index]
        yield sample


def batch(fused, indices, positions=None, defer=False):
    return fused.batch(
        RowSelection.whole(indices, KEY, positions or indices), Output(aligned_empty, defer=defer)
    )


def assert_same_samples(dataset, stacks=True):
    fused, everything = fuse(dataset), range(len(dataset))
    assert (len(fused), fused.stacks) == (len(dataset), stacks)
    expected = list(as_written(dataset))
    assert_alike(fused.samples(RowSelection.whole(everything, KEY, everything)), expected)
    if stacks:
        assert_alike(batch(fused, everything), feedline.default_collate(expected))


@pytest.mark.parametrize("name", [*NAMES, "KMNIST"])
def test_torchvisions_datasets_give_their_own_samples(make, name):
    assert_same_samples(make(name, fixed()))
    assert_same_samples(make(name, random()))
    assert_same_samples(make(name), stacks=False)
    partly = theirs.Compose([theirs.CenterCrop(25), ImageOps.invert, fixed()])
    assert_same_samples(make(name, partly), stacks=False)


@pytest.mark.parametrize("name", NAMES)
def test_feedlines_datasets_give_their_own_samples(make, name):
    assert_same_samples(make(name, None, sources))
    assert_same_samples(make(name, random(), sources))
    assert_same_samples(make(name, theirs.ToTensor(), sources))
    assert_same_samples(make(name, ours.Compose([random(), np.negative]), sources), stacks=False)


@pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
def test_feedlines_datasets_take_torchvisions_steps(make, name):
    mixed, plain = make(name, random(theirs), sources), make(name, random(theirs))
    assert_alike(batch(fuse(mixed), range(COUNT)), batch(fuse(plain), range(COUNT)))


LAYOUTS = {
    "packed": lambda images: images,
    "planes": lambda images: np.ascontiguousarray(images.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1),
    "reversed": lambda images: images[::-1, ::-1, :, ::-1],
    "gaps": lambda images: images[:, ::2, 1:, :1],
    "column order": np.asfortranarray,
    "one image repeated": lambda images: np.broadcast_to(images[0], images.shape),
    "one pixel": lambda images: images[:, :1, :1],
    "no channel axis": lambda images: images[..., 1],
}


@pytest.mark.parametrize("back_end", ["", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_are_read_in_place_whatever_their_strides(layout, back_end, monkeypatch):
    monkeypatch.setenv("FEEDLINE_BACKEND", back_end)
    images = LAYOUTS[layout](pixels(13, 17, 3))
    before = images.copy()
    dataset = sources.ArrayDataset(images, labels()).transform_first(fixed(ours, (9, 15)))
    assert_same_samples(dataset)
    fused = fuse(dataset)
    assert np.shares_memory(fused.members[0].images.column.values, images)
    assert_alike(batch(pickle.loads(pickle.dumps(fused, 5)), range(COUNT)), batch(fused, range(COUNT)))
    np.testing.assert_array_equal(images, before)


def test_pixels_are_serialised_once_and_never_copied(make):
    cifar = make("CIFAR10", fixed())
    buffers = []
    serialised = pickle.dumps(
        fuse(Subset(cifar, [1]) + Subset(cifar, [2])), 5, buffer_callback=buffers.append
    )
    large = [np.asarray(buffer.raw()) for buffer in buffers if buffer.raw().nbytes >= cifar.data.nbytes]
    assert len(large) == 1 and np.shares_memory(large[0], cifar.data)
    assert len(serialised) < cifar.data.nbytes / 10


def test_recognition_leaves_a_tensor_resizable():
    values = torch.zeros(4, 2)
    fuse(TensorDataset(values))
    assert values.untyped_storage().resizable()


def test_a_batch_runs_no_python_for_each_sample(make):
    dataset = Subset(make(transform=random(theirs)) + make(transform=fixed(size=28)), range(60))
    fused = fuse(dataset)

    def count_events(size):
        events, indices = [], [index * 31 % 60 for index in range(size)]

        def trace(frame, event, argument):
            events.append(event)
            return trace

        previous = sys.gettrace()
        gc.disable()  # A collection would run Hypothesis's callback, and earlier tests' finalizers.
        sys.settrace(trace)
        try:
            batch(fused, indices, range(size))
        finally:
            sys.settrace(previous)
            gc.enable()
        return len(events)

    count_events(100)  # Fills caches.
    assert count_events(1000) == count_events(100)


def nested(make, library):
    """Members with different transforms, inside every kind of view."""
    augmented, plain = make(transform=random()), make("FashionMNIST", fixed(library, 28))
    part, _ = torch.utils.data.random_split(augmented, [20, 10], torch.Generator().manual_seed(0))
    mine = make(library=sources).shard(2, 1).transform_first(random()).sample([3, -1, 0, 3])
    inner = ConcatDataset([Subset(part, torch.tensor([4, -2, 7])), plain, Subset(plain, []), mine])
    return ConcatDataset([Subset(inner, np.arange(len(inner))[::-1]), part, part])


def test_nested_views_give_their_own_samples(make):
    assert_same_samples(nested(make, ours))


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("last", [[], [ours.RandomErasing(0.9)], [ours.ChannelsLast()]])
@pytest.mark.parametrize("scale", [0.25, 0.5])
def test_results_do_not_depend_on_how_samples_are_grouped(make, scale, last, defer):
    first = ours.Compose([random(), *last])
    second = ours.Compose([ours.CenterCrop(28), ours.ToTensor(), ours.Normalize([0.5], [scale]), *last])
    dataset = make("CIFAR10", first) + make("CIFAR100", second)
    fused, expected = fuse(dataset), [image for image, _ in as_written(dataset)]
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    for size in (1, 7, 60):
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            images, _ = batch(fused, indices, defer=defer)
            images = images.finish(aligned_empty) if hasattr(images, "finish") else images
            assert_alike(images, [expected[index] for index in indices])
            assert images[0].strides == expected[0].strides


def test_a_step_called_before_and_after_user_code_draws_twice(make):
    crop = ours.RandomCrop(20, padding=4)
    assert_same_samples(make("CIFAR10", ours.Compose([crop, np.invert, crop]), sources), stacks=False)


class Handmade(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return random()(pixels(28, 28, 1)[range(5)[index]]), index


def test_unknown_members_run_as_written_beside_fused_ones(make):
    dataset = ConcatDataset([Handmade(), make(transform=random()), Subset(Handmade(), [-1, 2])])
    assert_same_samples(dataset, stacks=False)
    assert "fused: gathering, RandomCrop" in notes(dataset)
    assert "as written: the dataset Handmade, because Feedline does not know its class" in notes(dataset)
    assert recognise(Handmade() + Subset(Handmade(), [0])).dataset is None


def test_members_that_differ_in_shape_or_dtype_are_left_to_the_collate_function(make):
    floats = sources.ArrayDataset(pixels(28, 28, 1), labels() / 2).transform_first(fixed(ours))
    for other in (make("CIFAR10", fixed(ours)), make(transform=fixed(ours, 9)), floats):
        dataset = make(transform=fixed(ours)) + other
        assert_same_samples(dataset, stacks=False)
        assert "as written: collation" in notes(dataset)


def test_functions_of_the_whole_sample_run_after_the_fused_steps(make):
    mnist = make(transform=ours.RandomCrop(28, padding=4), library=sources)
    assert_same_samples(mnist.filter(lambda sample: sample[1] > 3).transform_first(random()).take(9))
    swapped = mnist.transform(lambda image, label: (label, image)).transform_first(float)
    assert_same_samples(swapped, stacks=False)
    assert "as written: float, because it follows a function of the whole sample" in notes(swapped)
    pairs = sources.ArrayDataset(pixels(28, 28, 1)).transform(ours.Compose([random(), lambda x: (x, -x)]))
    assert_same_samples(pairs.transform_first(np.square), stacks=False)


FIELDS = {
    "uint8": labels(),
    "int32": labels().astype(np.int32),
    "float32": labels().astype(np.float32),
    "bool": labels() > 4,
    "one-hot": np.eye(10)[labels()],
    "ints": labels().tolist(),
    "floats": (labels() / 2).tolist(),
    "bools": (labels() > 4).tolist(),
    "NumPy scalars": list(labels().astype(np.float16)),
    "tensor": torch.tensor(labels()).int(),
    "boolean tensor": torch.tensor(labels() > 4),
    "large and transposed": np.arange(COUNT * 9000, dtype=np.float32).reshape(-1, COUNT).T,
    "large": np.arange(COUNT * 9000, dtype=np.float32).reshape(COUNT, -1),
}


@pytest.mark.parametrize("loader", [TorchLoader, feedline.DataLoader])
@pytest.mark.parametrize("field", FIELDS)
def test_other_fields_keep_their_types_and_dtypes(loader, field):
    arrays = sources.ArrayDataset(pixels(28, 28, 3), FIELDS[field], list(range(COUNT)))
    for dataset in (arrays, arrays.transform_first(random())):
        assert_same_samples(dataset)
        assert STACKED in assert_fusing_changes_nothing(loader, dataset)


@pytest.mark.parametrize("field", [list(map(str, labels())), [0.5, *range(COUNT - 1)], labels().astype("i2")])
def test_fields_that_loaders_may_collate_differently_are_left_to_them(field):
    assert_same_samples(
        sources.ArrayDataset(pixels(28, 28, 3), field).transform_first(random()), stacks=False
    )


@pytest.mark.parametrize("loader", [TorchLoader, feedline.DataLoader])
def test_loaders_yield_the_same_fused_or_not(make, loader, anywhere):
    table = Subset(TensorDataset(torch.rand(COUNT, 3000), torch.arange(COUNT)), [5, 3, *range(20)])
    for dataset in (nested(make, ours), table):
        assert STACKED in assert_fusing_changes_nothing(loader, dataset, anywhere)


@pytest.mark.parametrize("loader", [TorchLoader, feedline.DataLoader])
@pytest.mark.parametrize("library", [datasets, sources])
@pytest.mark.parametrize("last", [[], [v2.ToDtype(torch.float32)], [v2.ToPureTensor()]])
def test_v2_images_are_collated_as_they_always_were(make, loader, library, last):
    dataset = make("MNIST", v2.Compose([v2.ToImage(), v2.CenterCrop(9), *last]), library)
    assert STACKED in assert_fusing_changes_nothing(loader, dataset)


def test_files_and_arrays_share_a_batch(folder, make):
    dataset = make("CIFAR10", fixed()) + Subset(datasets.ImageFolder(folder, fixed()), range(25, 40))
    assert_same_samples(dataset)


def test_partly_fused_datasets_yield_the_same_on_workers(make):
    relabelled = make("FashionMNIST", fixed(size=28))
    relabelled.target_transform = abs
    dataset = make(transform=fixed(size=28)) + relabelled
    assert STACKED not in assert_fusing_changes_nothing(TorchLoader, dataset, {"num_workers": 2})


def test_draws_under_a_subset_are_the_same_fused_or_not(make):
    assert_fusing_changes_nothing(TorchLoader, Subset(make(transform=random()), range(3, 25)))


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    "sampler", [[[3, 1], [4]], [slice(2, 9), slice(9, None)], list(torch.arange(5).split(4))]
)
def test_a_sampler_may_give_plain_arrays_several_rows_at_once(sampler, batch_size):
    table = TensorDataset(torch.rand(COUNT, 3), torch.arange(COUNT))
    for dataset in (table, sources.ArrayDataset(pixels(2), labels())):
        assert_fusing_changes_nothing(TorchLoader, dataset, sampler=sampler, batch_size=batch_size)


def test_fresh_workers_of_a_fused_job_with_a_seed_import_no_framework(make, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECK_FIRST_BATCH", "0")  # The batch says what its process has imported.
    dataset, fresh = nested(make, theirs), {"num_workers": 1, "multiprocessing_context": "spawn"}
    with feedline.DataLoader(dataset, 40, seed=1, **fresh, batch_transform=frameworks_loaded) as loader:
        assert list(loader) == [[], []]


def test_changes_between_epochs_are_seen(make):
    mnist, cifar = make(transform=fixed()), make("CIFAR10", fixed())
    subset = Subset(mnist, [0, 1, 2])
    dataset = ConcatDataset([subset, cifar])
    for change in [
        lambda: mnist.data[1].zero_(),
        lambda: mnist.targets.add_(1),
        lambda: setattr(mnist, "targets", [np.int64(3), 2.0, *range(COUNT - 2)]),
        lambda: setattr(mnist, "data", mnist.data.transpose(1, 2)),
        lambda: subset.indices.__setitem__(0, 9),
        lambda: cifar.targets.__setitem__(4, 99),
        lambda: cifar.data[3].fill(1),
        lambda: setattr(cifar, "target_transform", float),
        lambda: dataset.datasets.__setitem__(0, Subset(cifar, [7, 8, 9])),
    ]:
        recognise(dataset)
        change()
        assert_same_samples(dataset, stacks=False)


def test_a_loader_sees_new_pixels_in_the_next_epoch(make):
    mnist = make(transform=theirs.ToTensor())
    with TorchLoader(mnist, COUNT, num_workers=1) as loader:
        assert next(iter(loader))[0].any()
        mnist.data.zero_()
        assert not next(iter(loader))[0].any()


def altered(dataset, **attributes):
    dataset = copy.copy(dataset)
    vars(dataset).update(attributes)
    return dataset


def subclassed(dataset):
    dataset.__class__ = type("Mine", (type(dataset),), {"__getitem__": lambda self, index: 0})
    return dataset


def arrays(images, transform):
    return sources.ArrayDataset(images, labels()).transform_first(transform)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (subclassed, "subclass of MNIST"),
        (lambda d: subclassed(Subset(d, [0])), "subclass of Subset"),
        (lambda d: Subset(subclassed(d), [0]), "of the Mine in it: it is a subclass of MNIST"),
        (lambda d: altered(Subset(d, [0]), __getitems__=list), "__getitems__ is overridden"),
        (lambda d: altered(d, data=d.data.float()), "float32 of shape (28, 28)"),
        (lambda d: altered(d, data=d.data.numpy()), "not a tensor"),
        (lambda d: altered(d, data=d.data[:5]), "differ in length: [5, 30]"),
        (lambda d: altered(d, targets=torch.eye(COUNT)), "not one integer"),
        (lambda d: altered(d, targets=torch.full([COUNT], torch.nan)), "not one integer"),
        (lambda d: Subset(d, [0, COUNT]), "index 30 is out of range"),
        (lambda d: Subset(d, [0.0]), "not integers"),
        (lambda d: Subset(d, d.targets > 3), "not integers"),
        (lambda d: Subset(d, {0: 1}), "in a dict"),
        (lambda d: altered(d + d, datasets=[d, Subset(d, [0])]), "has changed"),
        (lambda d: altered(d + d, datasets=[d]), "cumulative_sizes"),
        (lambda d: TensorDataset(torch.ones(3, requires_grad=True)), "need gradients"),
        (lambda d: TensorDataset(torch.ones(3).bfloat16()), "NumPy cannot hold"),
        (lambda d: TensorDataset(torch.eye(3).to_sparse()), "NumPy cannot hold"),
        (lambda d: sources.ArrayDataset(pixels(3)), "one array"),
        (lambda d: sources.ArrayDataset(d, labels()), "in a MNIST"),
        (lambda d: arrays(d.data, ours.CenterCrop(3)), "tensors"),
        (lambda d: arrays(pixels(8, 8, 4), ours.ToTensor()), "of shape (8, 8, 4)"),
        (lambda d: arrays(pixels(8, 8), ours.CenterCrop(3)), "no channel axis"),
        (lambda d: arrays(pixels(8, 8, 3), np.invert), "no step can be fused (as written: invert"),
        (lambda d: arrays(pixels(8, 8, 3), ours.ToTensor()).transform_first(ours.ToTensor()), "do not fit"),
    ],
)
def test_what_cannot_be_followed_exactly_is_left_alone(make, build, reason):
    dataset = build(make(transform=fixed()))
    assert recognise(dataset, collated=True).dataset is None
    assert reason in notes(dataset)


def test_a_replaced_conversion_to_pillow_is_left_alone(make, monkeypatch):
    monkeypatch.setattr(Image, "fromarray", lambda array: array)
    assert "fromarray has been replaced" in notes(make("CIFAR10"))


def fails_on_large(label):
    if label > 8:
        raise KeyError(label)


def test_errors_name_the_samplers_index(make):
    mnist = make(transform=fixed())
    mnist.target_transform = fails_on_large
    too_small = sources.ArrayDataset(pixels(8, 8, 1), labels()).transform_first(ours.RandomCrop(20))
    broken = sources.ArrayDataset([0, 9]).transform(fails_on_large)
    fused = fuse(ConcatDataset([Subset(mnist, [0, 7]), too_small.take(1), broken]))
    for index, error in [
        (1, KeyError),
        (-3, ValueError),
        (4, KeyError),
        (5, IndexError),
        (2**70, IndexError),
    ]:
        with pytest.raises(error) as caught:
            fused.samples(RowSelection.whole([0, 3, index], KEY, range(3)))
        assert culprit_of(caught.value) == f"sample {index}"


def test_an_error_inside_views_names_the_samplers_index_and_the_file(folder, make):
    files = datasets.ImageFolder(folder, fixed())
    dataset = make("CIFAR10", fixed()) + Subset(files, [9, 2])
    path = files.samples[2][0]
    Path(path).unlink()
    with pytest.raises(FileNotFoundError) as caught:
        batch(fuse(dataset), [0, 30, 31])
    assert culprit_of(caught.value) == f"sample 31 ({path!r})"
