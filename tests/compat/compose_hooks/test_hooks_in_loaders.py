"""Loaders over datasets that are not recognised as a whole, and over those that describe themselves."""

import logging
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hook_checks import assert_alike, comparable, seeded
from PIL import Image, ImageOps, JpegImagePlugin
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.torch import DataLoader
from feedline.transforms.decode.lazy_jpeg import jpeg_of


def training():
    return v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])


class Preset:
    def __init__(self):
        self.transforms = training()

    def __call__(self, image):
        return self.transforms(image)


class Views(Preset):
    def __call__(self, image):
        return torch.stack([self.transforms(image) for _ in range(4)])


class ByHand(torch.utils.data.Dataset):
    def __init__(self, root, transform):
        self.files, self.transform, self.reads = sorted(root.glob("*/*")), transform, 0

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(Image.open(self.files[index]).convert("RGB")), index


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, root):
        self.samples = ByHand(root, training())

    def __iter__(self):
        return (self.samples[index] for index in range(8))


SHAPES = {
    "preset": lambda root: datasets.ImageFolder(root, Preset()),
    "by hand": lambda root: ByHand(root, training()),
    "subset": lambda root: torch.utils.data.Subset(ByHand(root, Preset()), range(8)),
    "closure": lambda root: ByHand(root, (lambda inner: lambda image: inner(image))(training())),
    "stream": Stream,
}


def images_of(dataset, **options):
    with DataLoader(dataset, batch_size=4, seed=5, **options) as loader:
        return torch.cat([images for images, _ in loader])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_hooked_compose_decodes_windows_and_gives_the_seeds_batches(shape, photographs, decodes):
    dataset = SHAPES[shape](photographs)
    images = images_of(dataset)
    assert decodes == ["whole"] + ["window"] * 7
    assert_alike(images, images_of(dataset, fuse=False))
    told = DataLoader(dataset, seed=5).explain()
    assert "if given a Pillow image: RandomResizedCrop, RandomHorizontalFlip, ToTensor" in told
    assert "postponed: decoding" in told


class ByProperty(Preset):
    transforms = property(lambda self: training(), lambda self, value: vars(self).update(transforms=value))


@pytest.mark.parametrize("preset", [Preset, Views, ByProperty])
def test_with_no_seed_a_class_that_only_calls_its_compose_is_fused_as_that(preset, photographs):
    dataset = datasets.ImageFolder(photographs, preset())
    loader = DataLoader(dataset, batch_size=4)
    assert ("fused: collation" in loader.explain()) == (preset is Preset)
    ours, theirs = (seeded(0, list, each) for each in (loader, torch.utils.data.DataLoader(dataset, 4)))
    assert comparable(ours) == comparable(theirs)


def test_a_change_to_such_a_class_or_its_compose_applies_from_the_next_batch(photographs):
    class Changing(Preset):
        pass

    preset = Changing()
    batches = iter(DataLoader(datasets.ImageFolder(photographs, preset), batch_size=2))
    assert next(batches)[0].shape == (2, 3, 16, 16)
    preset.transforms.transforms[0].size = (9, 9)
    assert next(batches)[0].shape == (2, 3, 9, 9)
    preset.transforms = v1.Compose([v1.CenterCrop(5), v1.ToTensor()])
    assert next(batches)[0].shape == (2, 3, 5, 5)
    Changing.__call__ = lambda self, image: 7
    assert next(batches)[0].tolist() == [7, 7]


def test_fuse_false_turns_it_all_off(photographs, decodes):
    loader = DataLoader(ByHand(photographs, training()), batch_size=4, fuse=False)
    list(loader)
    assert decodes == ["Pillow"] * 8 and "compiled" not in loader.explain()


def test_several_views_decode_once_and_differ(photographs, decodes):
    images = images_of(datasets.ImageFolder(photographs, Views()))
    assert decodes == ["whole"] * 8
    assert len(images.flatten(0, 1).unique(dim=0)) == 32


def test_workers_give_the_very_batches_of_the_trainer(photographs):
    def is_waiting(image):
        return jpeg_of(image) is not None

    compose = training()
    dataset = datasets.ImageFolder(photographs, lambda image: is_waiting(image) * compose(image))
    images = images_of(dataset, num_workers=1)
    assert images.any() and torch.equal(images, images_of(dataset))


def test_in_process_the_users_own_objects_are_used_and_nothing_of_theirs_changes(photographs):
    def library():
        return [dict(vars(cls)) for cls in (v1.Compose, v2.Compose, JpegImagePlugin.JpegImageFile)]

    compose = training()
    dataset, before = ByHand(photographs, compose), library()
    state = [dict(vars(part)) for part in (compose, *compose.transforms)]
    batches = iter(DataLoader(dataset, batch_size=4))
    next(batches)
    assert library() == before and dataset.reads == 4 and dataset.transform is compose
    assert state == [vars(part) for part in (compose, *compose.transforms)]
    compose.transforms[0].size = (5, 5)
    assert next(batches)[0].shape == (4, 3, 5, 5)
    dataset.transform = lambda image: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(dataset))
    assert library() == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [(v1.Compose, "__call__"), (Image.Image, "convert"), (JpegImagePlugin.JpegImageFile, "convert")],
)
def test_a_library_method_that_the_user_replaced_is_called(owner, name, photographs):
    calls, original = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *given: calls.append(1) or original(*given)):
        images_of(ByHand(photographs, training()))
    assert len(calls) == 8


def test_other_threads_run_as_written_meanwhile(photographs, decodes):
    told = []

    def elsewhere():
        ByHand(photographs, training())[0]
        told.append(DataLoader(datasets.ImageFolder(photographs, training())).explain())

    def transform(image):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return 0

    next(iter(DataLoader(ByHand(photographs, transform))))
    assert decodes == ["Pillow"] and "fused: collation" in told[0]


def test_explain_names_the_place_and_what_is_left(photographs):
    steps = [v2.RandomCrop(9), ImageOps.invert, v2.ToImage(), v2.ToDtype(torch.float32), v2.RandomErasing()]
    _, dataset, *lines, _ = DataLoader(ByHand(photographs, v2.Compose(steps))).explain().splitlines()
    assert dataset.startswith("as written: the dataset ByHand, because Feedline does not know its class (")
    assert lines == [
        "compiled where it is called: the Compose in ByHand.transform, when it is given one image",
        "  fused, one image at a time, if given a Pillow image: RandomCrop",
        "  as written: invert, because Feedline has no fused form of it",
        "  fused, one image at a time, if given a Pillow image: ToImage, ToDtype",
        "  as written: RandomErasing, because the image is a float tensor by then",
        "postponed: decoding any baseline JPEG that Pillow opens, and its usual changes, until pixels are "
        "needed",
    ]


def test_an_image_pipeline_that_is_not_fused_at_all_says_so_once(photographs, caplog):
    def notices(transform, base=ByHand, **options):
        caplog.clear()
        dataset = type("Fresh", (base,), {})(photographs, transform)
        with caplog.at_level(logging.WARNING, "feedline"):
            for _ in range(2):
                iter(DataLoader(dataset, **options))
        return caplog.messages

    class Numbers(list):
        def __init__(self, *ignored):
            super().__init__(range(4))

    (notice,) = notices(np.array)
    assert "Fresh" in notice and "explain()" in notice
    assert len(notices(v1.Compose([v1.RandomInvert(), np.array]))) == 1
    assert not notices(Preset()) and not notices(np.array, fuse=False) and not notices(None, Numbers)


class Registered(Preset):
    def __feedline__(self):
        return self.transforms


class Described(ByHand):
    def __feedline__(self):
        return {"files": self.files, "labels": list(range(len(self))), "transform": self.transform}


def test_registered_classes_are_fused_whole(photographs):
    plain = datasets.ImageFolder(photographs, training())

    class Wrapper(torch.utils.data.Subset):
        def __feedline__(self):
            return torch.utils.data.Subset(self.dataset, self.indices)

    for dataset in (
        datasets.ImageFolder(photographs, Registered()),
        Described(photographs, Registered()),
        Wrapper(plain, range(8)),
    ):
        assert "fused: collation" in DataLoader(dataset, batch_size=4).explain()
        assert torch.equal(images_of(dataset), images_of(plain))


def test_a_registered_transform_inside_code_that_runs_as_written_is_called_as_written(photographs):
    dataset = ByHand(photographs, v1.Compose([v1.Compose([]), Registered()]))
    assert "the Compose in Registered.transforms" in DataLoader(dataset).explain()
    assert_alike(images_of(dataset), images_of(dataset, fuse=False))


def test_a_subclass_does_not_inherit_a_registration_and_none_withdraws_it(photographs):
    inheriting = type("Inheriting", (Described,), {})(photographs, training())
    declining = type("Declining", (ByHand,), {"__feedline__": lambda self: None})(photographs, training())
    assert "as written: the dataset Inheriting" in DataLoader(inheriting).explain()
    assert "because its __feedline__ returned None" in DataLoader(declining).explain()


@pytest.mark.parametrize(
    ("description", "complaint"),
    [
        (lambda self: 3, "must return a dataset, a Reader, a dict of files and labels, or None, not a int"),
        (lambda self: self, "other than the object itself"),
        (lambda self: {"paths": self.files}, r"not a dict with the keys \['paths'\]"),
        (lambda self: {"files": "a.jpg"}, 'a list of "files"'),
        (lambda self: {"files": [1]}, "must be a list of paths"),
        (lambda self: {"files": self.files, "labels": [0]}, "gives 8 files but 1 labels"),
        (lambda self: {"files": self.files[1:]}, "has 8 samples, but __feedline__ gives 7"),
    ],
)
def test_a_faulty_registration_is_an_error_that_names_it(description, complaint, photographs):
    dataset = type("Faulty", (ByHand,), {"__feedline__": description})(photographs, training())
    with pytest.raises((TypeError, ValueError), match=complaint):
        iter(DataLoader(dataset))


@pytest.mark.parametrize("whole", [True, False])
def test_a_transform_under_torch_compile_gives_torchs_batches(whole):
    def normalized(image):
        return v2.functional.normalize(image, [1.0] * 3, [2.0] * 3)

    class Compiled:
        transform = staticmethod(torch.compile(normalized, backend="eager", fullgraph=whole))

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.transform(torch.full((3, 8, 8), float(index)))

    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        batches = list(DataLoader(Compiled(), 2))
    assert all(map(torch.equal, batches, torch.utils.data.DataLoader(Compiled(), 2))) and len(batches) == 2
