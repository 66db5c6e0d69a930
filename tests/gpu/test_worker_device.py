"""`worker_device="cuda"` on a private pool, whose GPU stage runs in the trainer's process."""

import os
import random
import re
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from cluster import FEEDLINE, run_feedline
from device_fixtures import OPTIONS, assert_same_batches, cut_short, on_host, picture, pictures, write_folder
from torchvision import datasets
from torchvision import transforms as tv

import feedline.torch
from feedline import BucketSampler, DataLoader, sources, transforms

ON_GPU = {"num_workers": 2, "worker_device": "cuda"}


class Noise:
    """It is not recognised, and draws from a global generator."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.random.rand(3), os.getpid()


class Stream:
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("loader_class", "device", "transport"),
    [
        pytest.param(feedline.torch.DataLoader, "cuda", "", marks=pytest.mark.quick),
        (feedline.torch.DataLoader, None, ""),
        (DataLoader, "cuda", "tcp"),
        (DataLoader, None, "tcp"),
    ],
)
def test_the_batches_are_the_cpus(gpu, folder, monkeypatch, loader_class, device, transport):
    monkeypatch.setenv("FEEDLINE_TRANSPORT", transport)
    dataset = pictures(folder, transforms.Normalize(0.4, 0.2), transforms.RandomErasing())
    expected = list(loader_class(dataset, **OPTIONS))
    with loader_class(dataset, **OPTIONS, **ON_GPU, device=device) as loader:
        assert "in the trainer's process on cuda:0, within 4 GiB" in loader.explain()
        batches, stats = list(loader), loader.stats()
    assert_same_batches(batches, expected)
    assert (stats["gpu_decoded"], stats["cpu_decoded"]) == (9, 3)
    assert {int(one.__dlpack_device__()[0]) for batch in batches for one in batch} == {
        2 if gpu and device else 1
    }
    assert device or {type(one) for batch in batches for one in batch} == {type(expected[0][0])}


def test_one_gpu_can_decode_for_another(stand_in, folder):
    loader = DataLoader(pictures(folder), **OPTIONS, num_workers=1, worker_device="cuda:1", device="cuda:0")
    assert_same_batches(loader, DataLoader(pictures(folder), **OPTIONS))
    assert sorted(one["index"] for one in stand_in.openings()) == [0, 1]


def test_joined_folders_and_records_are_decoded_on_the_gpu(gpu, folder, tmp_path):
    assert run_feedline("pack", folder, tmp_path / "packed.rec").returncode == 0
    recipe = tv.Compose([tv.Resize(40, tv.InterpolationMode.LANCZOS), tv.CenterCrop(32), tv.ToTensor()])
    halves = [torch.utils.data.Subset(datasets.ImageFolder(folder, recipe), range(n, 12, 2)) for n in (0, 1)]
    records = sources.RecordIO(tmp_path / "packed.rec", pictures(folder).image_transform)
    for dataset, cache in ((torch.utils.data.ConcatDataset(halves), None), (records, "decoded")):
        with feedline.torch.DataLoader(dataset, **OPTIONS, **ON_GPU, device="cuda", cache=cache) as loader:
            assert_same_batches(loader, feedline.torch.DataLoader(dataset, **OPTIONS))
            assert loader.stats()["gpu_decoded"] >= 9


@pytest.mark.parametrize(("device", "batch_transform"), [("cuda", None), (None, None), (None, dict)])
def test_captioned_images_in_buckets_are_decoded_on_the_gpu(gpu, folder, tmp_path, device, batch_transform):
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for number, path in enumerate(sorted(folder.rglob("*.jpg"))):
            (caption := tmp_path / "caption").write_text(str(number))
            for source, field in ((path, "jpg"), (caption, "txt"), (caption, "cls")):
                shard.add(source, f"{number}.{field}")
    steps = [transforms.ResizeToBucket(32, multiple=4), transforms.ToTensor()]
    dataset = sources.TarShards(tmp_path / "a.tar", transforms.Compose(steps), fields=["txt", "cls"])
    options = {"batch_sampler": list(BucketSampler(dataset.image_sizes, 5)), "seed": 3}
    expected = list(feedline.torch.DataLoader(dataset, **options, fuse=False))
    options |= {"device": device, "batch_transform": batch_transform, **ON_GPU}
    with feedline.torch.DataLoader(dataset, **options) as loader:
        assert "on the GPU: decoding, ResizeToBucket" in loader.explain()
        batches = list(loader)
        assert loader.stats()["gpu_decoded"] == 9
    assert [batch.pop("txt") for batch in batches] == [batch.pop("txt") for batch in expected]
    assert {type(one) for batch in batches for one in batch.values()} == {torch.Tensor}
    assert_same_batches(map(dict.values, batches), map(dict.values, expected))


def test_a_tables_images_are_decoded_on_the_gpu(gpu, folder, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    photos = [path.read_bytes() for path in sorted(folder.rglob("*.jpg"))]
    pq.write_table(pa.table({"photo": photos, "number": range(len(photos))}), tmp_path / "a.parquet")
    steps = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    dataset, options = (
        sources.Table(tmp_path / "a.parquet", steps, image="photo"),
        {"batch_size": 5, "seed": 3},
    )
    expected = list(feedline.torch.DataLoader(dataset, **options, fuse=False))
    with feedline.torch.DataLoader(dataset, **options, **ON_GPU) as loader:
        batches = list(loader)
        assert loader.stats()["gpu_decoded"] == 9
    assert_same_batches(map(dict.values, batches), map(dict.values, expected))


def test_only_the_trainers_thread_calls_cuda_and_no_pixels_come_back(stand_in, tmp_path):
    root = write_folder(tmp_path / "large", [picture(0, quality=100)] * 48)
    options = {"batch_size": 8, "persistent_workers": True, "device": "cuda"}
    with feedline.torch.DataLoader(pictures(root), **options, **ON_GPU) as loader:
        loader.explain()
        cuda, checked = stand_in.cuda, (stand_in.cuda.bytes_out, stand_in.cuda.other_bytes_in)
        for _ in range(4):
            assert sum(len(labels) for _, labels in loader) == 48
        assert cuda.bytes_out - checked[0] == 4 * 48 * 4, "more than each image's status came back"
        assert cuda.pinned_bytes_in > 5 * (cuda.other_bytes_in - checked[1])
        assert cuda.calls["cuMemHostRegister_v2"] <= 8, "slots are registered again for each batch"
    assert (cuda.threads, cuda.calls["cuCtxSynchronize"]) == ({threading.get_ident()}, 0)
    assert [one["pid"] for one in stand_in.openings()] == [os.getpid()]
    assert (cuda.pinned, cuda.used) == ({}, 0)


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """The first batch has damage that only the GPU sees, and after it a file that a worker cannot read."""
    files = [picture(number) for number in range(16)]
    files[1], files[3], files[9] = cut_short(files[1]), b"not an image", cut_short(files[9])
    root = write_folder(tmp_path_factory.mktemp("damaged"), files)
    return sources.ImageFolder(root, transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()]))


def plain(message):
    return re.sub(" at 0x[0-9a-f]+", "", message)


def outcomes(loader):
    """Each batch's bytes, or its error's type, file and message."""
    found, batches = [], iter(loader)
    for _ in range(len(loader)):
        try:
            found.append([on_host(one).tobytes() for one in next(batches)])
        except Exception as error:
            text = plain(str(error).strip())
            found.append((type(error), re.search(r"\d+\.jpg", text)[0], text.splitlines()[-1]))
    return found, [(bad["sample"], plain(bad["error"])) for bad in loader.stats()["bad_samples"]]


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_damage_gives_what_it_gives_on_the_cpu(gpu, damaged, on_error):
    options = {"batch_size": 4, "seed": 1, "on_error": on_error, "max_error_share": 1, "num_workers": 2}
    expected = outcomes(DataLoader(damaged, **options))
    assert outcomes(DataLoader(damaged, **options, worker_device="cuda", device="cuda")) == expected
    if on_error == "raise":
        assert [one[1] for one in expected[0] if type(one) is tuple] == ["003.jpg", "009.jpg"]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_with_no_seed_the_draws_after_damage_are_those_of_cpu_workers(gpu, damaged, on_error):
    dataset = datasets.ImageFolder(damaged.root, tv.Compose([tv.RandomResizedCrop(16), tv.ToTensor()]))

    def run(**where):
        torch.manual_seed(0)
        options = {"batch_size": 2, "on_error": on_error, "max_error_share": 1, "num_workers": 2}
        loader = feedline.torch.DataLoader(dataset, **options, **where)
        return outcomes(loader), loader.stats()["gpu_decoded"]

    (expected, _), (found, on_gpu) = run(), run(worker_device="cuda", device="cuda")
    assert found == expected
    assert on_gpu >= 10


def test_a_declined_batch_comes_once_when_batches_come_in_any_order(stand_in, damaged):
    options = {"batch_size": 4, "seed": 1, "on_error": "skip", "max_error_share": 1}
    loader = DataLoader(damaged, **options, **ON_GPU, in_order=False, persistent_workers=True)
    expected = sorted(outcomes(DataLoader(damaged, **options))[0])
    assert [sorted(outcomes(loader)[0]) for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    "more", [{"collate_fn": lambda samples: [np.stack(next(zip(*samples, strict=True)))]}, {}]
)
def test_work_with_no_kernel_runs_on_cpu_workers(gpu, folder, more):
    dataset = pictures(folder, *([] if more else [transforms.GaussianBlur(3)]))
    loader = DataLoader(dataset, **OPTIONS, **ON_GPU, device="cuda", **more)
    assert "on the CPU: decoding and every step, because" in loader.explain()
    assert_same_batches(loader, DataLoader(dataset, **OPTIONS, **more))
    assert (loader.stats()["gpu_decoded"], loader.stats()["cpu_decoded"]) == (0, 12)


def test_streams_and_datasets_of_ones_own_have_all_their_workers(stand_in):
    assert [one.tolist() for one in DataLoader(Stream(), 2, **ON_GPU)] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert os.getpid() not in {int(pid[0]) for _, pid in DataLoader(Noise(), worker_device="cuda")}


def test_a_batch_over_the_memory_limit_fails_in_its_place(gpu, folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_GPU_MEMORY", "8MiB")
    # 24 images of 0.6 MB do not fit, and 13 do only without the GPU's scratch memory.
    options = {"batch_sampler": [[0] * 24, [0] * 13, [0]], "seed": 1}
    loader = DataLoader(pictures(folder, size=224), **options, **ON_GPU)
    batches = iter(loader)
    with pytest.raises(MemoryError, match=r"CUDA is out of memory on cuda:0.* 8 MiB.*FEEDLINE_GPU_MEMORY"):
        next(batches)
    assert_same_batches(batches, list(DataLoader(pictures(folder, size=224), **options))[1:])
    assert (loader.stats()["gpu_decoded"], loader.stats()["cpu_decoded"]) == (1, 13)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_batch_transform_gets_arrays_on_the_device(gpu, folder, device):
    def darken(batch):
        images, labels = batch
        return {
            "fields": (images * np.float32(0.5), labels, np.arange(3)),
            "library": type(labels).__module__,
        }

    on_gpu = list(DataLoader(pictures(folder), **OPTIONS, **ON_GPU, batch_transform=darken, device=device))
    on_cpu = DataLoader(pictures(folder), **OPTIONS, batch_transform=darken)
    assert {batch["library"] for batch in on_gpu} == {"cupy" if gpu else "numpy"}
    libraries = {type(field).__module__ for batch in on_gpu for field in batch["fields"]}
    assert libraries == {"cupy" if gpu and device else "numpy"}
    assert_same_batches((one["fields"] for one in on_gpu), (one["fields"] for one in on_cpu))


def test_batch_transform_draws_as_on_a_cpu_worker_and_leaves_the_trainers_generators(gpu):
    def draws(batch):
        return batch[0], torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])

    def states():
        on_gpu = torch.cuda.get_rng_state().tolist() if gpu else None
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), on_gpu

    options = {"batch_size": 2, "seed": 3, "batch_transform": draws, "num_workers": 2}
    expected, before = list(feedline.torch.DataLoader(Noise(), **options)), states()
    loader = feedline.torch.DataLoader(Noise(), **options, worker_device="cuda", device="cuda")
    assert_same_batches(loader, expected)
    assert states() == before


def test_an_error_in_batch_transform_names_the_samples_and_the_epoch_goes_on(stand_in):
    def stop_at_two(batch):
        return next(iter([batch] if batch[0] != 2 else []))

    batches = iter(DataLoader(range(6), 2, batch_transform=stop_at_two, **ON_GPU))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match=r"StopIteration was raised while loading samples \[2, 3\]"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[4, 5]]


def test_batch_transform_neither_waits_for_the_trainer_nor_takes_its_modes(stand_in):
    def modes(batch):
        if batch[0] == 1:
            raise KeyError("no such batch")
        return torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    batches = iter(feedline.torch.DataLoader(range(2), batch_transform=modes, **ON_GPU, device="cuda"))
    steps = []
    stand_in.cuda.streams[stand_in.users_stream].queue.append(lambda: steps.append("ran"))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert (next(batches), steps) == ((False, False), [])
        assert modes([0]) == (True, True)
    with pytest.raises(KeyError) as raised:
        next(batches)
    assert raised.value.__notes__ == ["It was raised while loading samples [1]."]


def test_auto_takes_the_cpu_if_cupy_does_not_fit_the_driver(stand_in, folder, monkeypatch):
    def allocate(nbytes):
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(stand_in.cuda, "allocate", allocate)
    explained = DataLoader(pictures(folder), num_workers=1, worker_device="auto").explain()
    assert "because CUDA device 0 cannot be used: cudaErrorInsufficientDriver" in explained


def test_a_gpu_that_fails_its_check_is_never_chosen(stand_in, folder, caplog):
    stand_in.make_faulty()
    with pytest.raises(RuntimeError, match=r"^worker_device asks for CUDA, but CUDA gives wrong results"):
        iter(DataLoader(pictures(folder), **ON_GPU))
    loader = DataLoader(pictures(folder), **OPTIONS, num_workers=1, worker_device="auto")
    assert_same_batches(loader, DataLoader(pictures(folder), **OPTIONS))
    assert "CUDA gives wrong results" in caplog.text


def test_auto_takes_the_gpu_only_where_it_would_decode(stand_in, folder):
    assert "no worker processes" in DataLoader(pictures(folder), worker_device="auto").explain()
    assert "a GPU gains only where" in DataLoader(Noise(), num_workers=1, worker_device="auto").explain()
    assert not stand_in.openings()
    explained = DataLoader(pictures(folder), num_workers=1, worker_device="auto").explain()
    assert "on the GPU: decoding, RandomResizedCrop, RandomHorizontalFlip, ToTensor" in explained


def test_doctor_checks_each_gpu_and_fails_if_one_is_wrong(stand_in):
    def doctor():
        return subprocess.run([*FEEDLINE, "doctor"], capture_output=True, text=True, timeout=150)

    healthy = doctor()
    assert (healthy.returncode, healthy.stdout.count("matches the CPU")) == (0, 2)
    assert "cuda:1         Stand-in, 16 GiB, capability 9.0" in healthy.stdout
    stand_in.make_faulty()
    faulty = doctor()
    assert (faulty.returncode, faulty.stdout.count("FAILED: CUDA gives wrong results")) == (1, 2)


def test_check_folder_passes_sound_kernels_and_fails_a_wrong_pixel(folder):
    def check_folder(change=""):
        script = f"import check_folder, host_driver, os\n{change}\ncheck_folder.main()"
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-c", script, folder, "--batch-size", "6"]
        return subprocess.run(
            command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
        )

    sound = check_folder()
    assert (sound.returncode, "9 images were decoded by the GPU's kernels" in sound.stdout) == (0, True)
    spoil = """
from feedline.gpu.stage import Stage
def lend(self, array, lend=Stage.lend):
    tensor = lend(self, array)
    tensor.view(-1)[-1] += tensor.is_floating_point()
    return tensor
Stage.lend = lend"""
    assert "FAILED: 2 batches differ" in check_folder(spoil).stderr
