import contextlib
import os
import signal

import numpy as np
import psutil
import pytest
from cluster import eventually, script_command
from PIL import Image

from feedline import DataLoader, transforms
from feedline.sources import ImageFolder

KINDS = ["encoded", "decoded"]
COUNT = 12
DECODED_BYTES = 96 * 128 * 3


def recipe():
    steps = [transforms.RandomResizedCrop(48), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return transforms.Compose(steps)


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 128, 3), np.uint8))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(COUNT - 3):
        noise(number).save(tmp_path / "a" / f"{number}.jpg", progressive=number == 1, subsampling=number % 3)
    noise(20).convert("L").save(tmp_path / "a" / "grey.jpg")
    noise(21).convert("CMYK").save(tmp_path / "a" / "cmyk.jpg")
    noise(22).convert("P").save(tmp_path / "a" / "palette.png")
    return tmp_path


def epoch_of(loader):
    return np.concatenate([np.asarray(images) for images, _ in loader])


def caches_in(processes):
    """The bytes in use in each distinct cache that they hold."""
    # A process may end, or close a descriptor, at any moment. Only root may look into one that has ended.
    unless_gone = contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError)
    paths, found = [], {}
    for process in processes:
        with unless_gone:
            paths += [entry.path for entry in os.scandir(f"/proc/{process.pid}/fd")]
    for path in paths:
        with unless_gone:
            if "feedline-cache-" in os.readlink(path):
                status = os.stat(path)
                found[status.st_ino] = status.st_blocks * 512
    return found


def own_caches():
    return caches_in([psutil.Process(), *psutil.Process().children(recursive=True)])


@pytest.mark.parametrize("kind", KINDS)
def test_later_epochs_come_from_the_cache_with_the_same_fresh_batches(kind, folder, anywhere):
    options = {"dataset": ImageFolder(folder, recipe()), "batch_size": 4, "shuffle": True, "seed": 0}
    plain = DataLoader(**options)
    with DataLoader(**options, cache=kind, **anywhere) as loader:
        for hits in (0, COUNT, COUNT):
            np.testing.assert_array_equal(epoch_of(loader), epoch_of(plain))
            assert loader.stats()["cache_hits"] == hits
        assert f"cached: {kind} images" in loader.explain()


def test_what_fits_stays_and_the_bound_holds(folder, anywhere):
    size, before = 5 * DECODED_BYTES + 4096, own_caches()
    options = {"dataset": ImageFolder(folder, recipe()), "batch_size": 4, "shuffle": True, "seed": 0}
    plain = DataLoader(**options)
    with DataLoader(**options, cache="decoded", cache_bytes=size, **anywhere) as loader:
        for hits in (0, 5, 5):
            np.testing.assert_array_equal(epoch_of(loader), epoch_of(plain))
            assert loader.stats()["cache_hits"] == hits
        [used] = [used for cache, used in own_caches().items() if cache not in before]
        assert 5 * DECODED_BYTES < used <= size
    eventually(lambda: own_caches().keys() <= before.keys())


@pytest.mark.parametrize("size", [0, 100, 5000])
def test_a_cache_too_small_for_anything_changes_nothing(size, folder):
    options = {"dataset": ImageFolder(folder, recipe()), "batch_size": 4, "seed": 0}
    loader = DataLoader(**options, cache="decoded", cache_bytes=size)
    np.testing.assert_array_equal(epoch_of(loader), epoch_of(DataLoader(**options)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_read_again_even_with_its_old_size_and_time(kind, tmp_path):
    (tmp_path / "a").mkdir()
    path = tmp_path / "a" / "image.bmp"
    noise(0).save(path)
    loader, old = DataLoader(ImageFolder(tmp_path), cache=kind), path.stat()
    np.testing.assert_array_equal(epoch_of(loader)[0], noise(0))

    def rewritten():
        noise(1).save(path)
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
        return path.stat().st_ctime_ns != old.st_ctime_ns

    eventually(rewritten)
    for hits in (0, 1):
        np.testing.assert_array_equal(epoch_of(loader)[0], noise(1))
        assert loader.stats()["cache_hits"] == hits
    path.unlink()
    with pytest.raises(FileNotFoundError):
        epoch_of(loader)


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_fails_by_name_in_every_epoch(kind, folder):
    path = folder / "a" / "3.jpg"
    path.write_bytes(path.read_bytes()[:3000])
    loader = DataLoader(ImageFolder(folder, recipe()), batch_size=4, cache=kind, on_error="skip")
    for _ in range(2):
        assert len(epoch_of(loader)) == COUNT - 1
        assert "3.jpg" in loader.stats()["bad_samples"][0]["sample"]


def test_loaders_that_decode_differently_do_not_replace_each_others_images(folder):
    datasets = [ImageFolder(folder, exif_rotation=turns) for turns in (False, True)]
    loaders = [DataLoader(dataset, batch_size=4, cache="decoded") for dataset in datasets]
    for hits in (0, COUNT):
        for loader in loaders:
            epoch_of(loader)
            assert loader.stats()["cache_hits"] == hits


def _blot(image):
    image[:] = 255 - image
    return image


def test_code_that_writes_to_its_image_cannot_reach_the_cache(folder):
    loader = DataLoader(ImageFolder(folder, _blot), batch_size=4, cache="decoded")
    expected = epoch_of(DataLoader(ImageFolder(folder, _blot), batch_size=4))
    for _ in range(3):
        np.testing.assert_array_equal(epoch_of(loader), expected)


def test_another_trainer_on_the_machine_shares_the_copy_and_outlives_its_maker(folder, cluster):
    source = f"""
        import sys
        from feedline import DataLoader, sources
        loader = DataLoader(sources.ImageFolder({str(folder)!r}), cache="decoded", num_workers=1)
        list(loader)
        print("filled", flush=True)
        import signal; signal.pause()
    """
    maker = cluster.start(script_command(cluster.folder, source))
    cluster.await_line(maker, "filled")
    loader = DataLoader(ImageFolder(folder, recipe()), batch_size=4, cache="decoded")
    epoch_of(loader)
    assert loader.stats()["cache_hits"] == COUNT
    maker.send_signal(signal.SIGKILL)
    maker.wait()
    epoch_of(loader)
    assert loader.stats()["cache_hits"] == COUNT


@pytest.mark.parametrize("kind", KINDS)
def test_torchvisions_datasets_are_cached_whatever_their_code_is_given(kind, folder):
    torch = pytest.importorskip("torch")
    from torchvision import datasets
    from torchvision import transforms as tv

    fused = datasets.ImageFolder(folder, tv.Compose([tv.RandomCrop(32), tv.ToTensor()]))
    own = datasets.ImageFolder(folder, lambda image: np.full((3, 32, 32), len(image.info), np.float32))
    options = {"dataset": torch.utils.data.ConcatDataset([fused, own]), "batch_size": 5, "seed": 0}
    options["collate_fn"] = lambda samples: (np.stack([image for image, _ in samples]), None)
    plain, loader = DataLoader(**options), DataLoader(**options, cache=kind)
    for hits in (0, 2 * COUNT):
        np.testing.assert_array_equal(epoch_of(loader), epoch_of(plain))
        assert loader.stats()["cache_hits"] == hits


def test_a_dataset_that_cannot_be_cached_says_so():
    with pytest.warns(RuntimeWarning, match="not cached: the dataset, because it runs as written"):
        assert len(list(DataLoader(range(3), cache="encoded"))) == 3
