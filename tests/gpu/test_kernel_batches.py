"""What goes on around the kernel: buffers, memory, datasets, notes and the self-check."""

import ctypes
import gc
import subprocess
import sys

import numpy as np
import pytest
from host_device import HostDevice
from kernel_cases import CHAINS, CROP, NORMALISE, allocate, images, stacked
from sample_images import encode, noise, scene

from feedline import transforms as t
from feedline.job.fused import FusedDataset
from feedline.job.recognise import recognise
from feedline.job.recognise.device_notes import device_notes, runs_on_device
from feedline.job.routes import Joined, Whole
from feedline.sources import ImageFolder
from feedline.transforms.cuda.check import self_check
from feedline.transforms.cuda.device import DeviceArray, DeviceError, DeviceMemoryError
from feedline.transforms.cuda.renderer import Renderer
from feedline.transforms.deferred import Deferred, stack_deferred
from feedline.transforms.dtypes import BFLOAT16
from feedline.transforms.inputs import Gathered, Inputs
from feedline.transforms.plan import Plan

pytestmark = pytest.mark.usefixtures("reference_back_end")

ON_FLOATS = [CROP, *NORMALISE, t.GaussianBlur(3)]
# Steps, and how many launches they take.
SHARED_OUT = {
    "all on the device": (CHAINS["erase with noise"], 1),
    "a step on floats": (ON_FLOATS, 1),
    "sized on floats": ([t.ToTensor(), t.Resize((8, 8))], 0),
    "channels that vary": ([CROP, t.RandomApply([t.Grayscale(1)]), t.Grayscale(3)], 0),
}


@pytest.fixture
def fuse(tmp_path):
    for number in range(6):
        (tmp_path / f"class{number % 3}").mkdir(exist_ok=True)
        (tmp_path / f"class{number % 3}/{number}.png").write_bytes(
            encode(scene(30 + number, 40, number), "PNG")
        )
    return lambda steps: recognise(ImageFolder(tmp_path, t.Compose(steps))).dataset


@pytest.mark.parametrize("case", SHARED_OUT)
def test_steps_with_no_kernel_run_on_the_cpu(host_device, case):
    (steps, launches), inputs = SHARED_OUT[case], Inputs(images(3))
    actual = stacked(Renderer(host_device).stack_on_host, steps, inputs)
    np.testing.assert_array_equal(actual, stacked(Plan.stack, steps, inputs), strict=True)
    assert host_device.launches == launches


@pytest.mark.parametrize("back_end", ["", "reference"])
def test_rows_of_an_array_are_gathered(device, back_end, monkeypatch):
    monkeypatch.setenv("FEEDLINE_BACKEND", back_end)
    planes = np.stack([noise(32, 32, seed=seed) for seed in range(9)]).transpose(0, 3, 1, 2).copy()
    inputs = Inputs(Gathered(planes.transpose(0, 2, 3, 1), np.array([7, 0, 7, 3])))
    steps = [t.RandomCrop(32, 4), t.RandomHorizontalFlip(), *NORMALISE]
    actual = stacked(Renderer(device).stack_on_host, steps, inputs)
    np.testing.assert_array_equal(actual, stacked(Plan.stack, steps, inputs), strict=True)


@pytest.mark.parametrize(
    "steps", [*(CHAINS[n] for n in ("training", "channels last", "erase with noise")), ON_FLOATS]
)
def test_a_deferred_batch_finishes_as_on_the_cpu(device, steps):
    renderer, deferred = Renderer(device), stacked(stack_deferred, steps, Inputs(images(3)))
    actual, expected = renderer.download(renderer.finish(deferred), allocate), deferred.finish(allocate)
    assert (actual.dtype, actual.strides, actual.tobytes()) == (
        expected.dtype,
        expected.strides,
        expected.tobytes(),
    )


def test_finishing_sends_bytes_and_does_not_wait(host_device):
    deferred = stacked(stack_deferred, [t.Resize((64, 64)), *NORMALISE], Inputs(images(3)))
    Renderer(host_device).finish(deferred)
    assert (host_device.launches, host_device.finished) == (1, 0)
    assert host_device.bytes_in < 1.1 * deferred.pixels.nbytes


def test_buffers_are_reused_but_never_while_the_stream_may_read_them(host_device):
    renderer, source = Renderer(host_device), np.empty(1000, np.int32)
    sent = []
    for number in range(40):
        source[:] = number
        sent.append(renderer.upload(source))
    assert [set(renderer.download(array, allocate)) for array in sent] == [{number} for number in range(40)]
    assert host_device.pinned_buffers <= 8


def test_a_batch_with_fields_of_many_sizes_stops_taking_new_buffers(host_device):
    renderer, fields = Renderer(host_device), [np.full(1 << power, power, np.uint8) for power in range(12)]
    taken = []
    for _ in range(3):
        sent = [renderer.upload(field) for field in fields]
        assert [set(renderer.download(array, allocate)) for array in sent] == [{n} for n in range(12)]
        taken.append(host_device.pinned_buffers)
    assert taken[0] == taken[-1]


def test_batches_queued_together_keep_their_own_pixels(device):
    renderer = Renderer(device)
    batches = [
        stacked(stack_deferred, CHAINS["erase with noise"], Inputs(images(3)), key) for key in range(12)
    ]
    for queued, batch in zip([renderer.finish(batch) for batch in batches], batches, strict=True):
        np.testing.assert_array_equal(renderer.download(queued, allocate), batch.finish(allocate))


@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.empty((0, 3), np.int64),
        np.array([True, False]),
        np.broadcast_to(np.arange(3), (2, 3)),
        np.arange(24.0).reshape(2, 3, 4)[:, ::2, ::-1],
        np.arange(120, dtype=np.uint16).reshape(2, 4, 5, 3).view(BFLOAT16).transpose(0, 3, 1, 2),
    ],
)
def test_any_array_goes_there_and_back(device, array):
    renderer = Renderer(device)
    there = renderer.upload(array)
    np.testing.assert_array_equal(renderer.download(there, allocate), array, strict=True)
    assert device.view(there).shape == there.shape == array.shape


def test_running_out_of_memory_is_an_error_after_which_the_device_still_works(device):
    small = HostDevice(2**21) if isinstance(device, HostDevice) else type(device)(0, 2**21)
    renderer, inputs = Renderer(small), Inputs([encode(scene(500, 500))] * 8)
    for steps in ([t.Resize((500, 500)), t.ToTensor()], [t.Resize((8, 8))]):  # The batch, then the decoder's.
        with pytest.raises(DeviceMemoryError, match=r"CUDA is out of memory .* limit of 2,097,152 bytes"):
            stacked(renderer.stack_on_host, steps, inputs)
    assert stacked(renderer.stack_on_host, [t.CenterCrop(8)], inputs).shape == (8, 8, 8, 3)


def test_a_batch_leaves_no_memory_behind_even_without_the_collector(host_device):
    inputs = Inputs([encode(scene(40, 50)), encode(scene(40, 50), "PNG")])
    gc.disable()
    try:
        stacked(Renderer(host_device).stack_on_host, CHAINS["erase with noise"], inputs)
        assert host_device.used == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("defer", "keep"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_dataset_gives_the_same_batch_with_a_device(host_device, fuse, joined, defer, keep):
    dataset, renderer = fuse(CHAINS["training"]), Renderer(host_device)
    if joined:
        dataset = FusedDataset(dataset.members * 2, Joined((Whole(0, 6), Whole(1, 6)), np.array([0, 6, 12])))
    order = ([-1, 0, 3, -2], 9, range(4))
    expected = dataset.batch(*order, allocate=allocate, defer=False)
    batch, labels = dataset.batch(
        *order, allocate=allocate, defer=defer, renderer=renderer, keep_on_device=keep
    )
    assert host_device.launches
    assert type(batch) is (DeviceArray if keep else Deferred if defer else np.ndarray)
    batch = renderer.download(batch, allocate) if keep else batch.finish(allocate) if defer else batch
    np.testing.assert_array_equal(batch, expected[0], strict=True)
    np.testing.assert_array_equal(labels, expected[1], strict=True)


def test_samples_for_user_code_are_made_on_the_device(host_device, fuse):
    dataset, order = fuse([CROP, np.negative, CROP]), ([4, 1], 9, range(2))
    np.testing.assert_equal(dataset.samples(*order, Renderer(host_device)), dataset.samples(*order))
    assert host_device.launches == 1


FALL_BACK = "on the CPU: decoding any file that is not a plain JPEG, or that the GPU refuses"
FLOATS = "because CUDA kernels take only uint8 pixels, and these steps get other values"


@pytest.mark.parametrize(
    ("steps", "notes"),
    [
        ([CROP, *NORMALISE], ["on the GPU: decoding, RandomResizedCrop, ToTensor, Normalize", FALL_BACK]),
        (
            ON_FLOATS,
            [
                "on the GPU: decoding, RandomResizedCrop",
                FALL_BACK,
                f"on the CPU: ToTensor, Normalize, GaussianBlur, {FLOATS}",
            ],
        ),
        (
            [CROP, np.negative],
            [
                "on the GPU: decoding, RandomResizedCrop",
                FALL_BACK,
                "on the CPU: the first step that runs as written, and all after it",
            ],
        ),
        ([t.Resize(8)], ["on the CPU: decoding, Resize, because the results differ in size"]),
        ([t.ToTensor(), t.Resize((8, 8))], [f"on the CPU: decoding, ToTensor, Resize, {FLOATS}"]),
    ],
)
def test_notes_say_where_each_step_runs(host_device, fuse, steps, notes):
    dataset = fuse(steps)
    assert list(device_notes(dataset)) == notes
    assert runs_on_device(dataset) == (notes[-1] == FALL_BACK)
    dataset.samples([0, 1], 9, range(2), Renderer(host_device))
    assert host_device.launches == notes[0].startswith("on the GPU")


def test_the_self_check_passes(device):
    assert "matches the CPU: kernels differ by at most 0 of 255" in self_check(Renderer(device))


def test_the_self_check_fails_a_device_that_runs_nothing(host_device):
    host_device.launch = lambda *arguments: None
    with pytest.raises(DeviceError, match=r"^CUDA gives wrong results .* kernels differ"):
        self_check(Renderer(host_device), decoding=False)


@pytest.mark.parametrize(
    ("fault", "complaint"), [("refuses", "cannot decode a plain JPEG"), ("shifts", "JPEGs differ")]
)
def test_the_self_check_fails_a_faulty_decoder(host_device, fault, complaint):
    sound = host_device.open_decoder(1)

    class Faulty:
        def decode(self, files, windows):
            decoded = sound.decode(files, windows)
            for memory, (_, _, height, width) in zip(decoded, windows, strict=True):
                ctypes.memmove(memory.address, memory.address + 3, 3 * (height * width - 1))
            return [None] * len(files) if fault == "refuses" else decoded

    host_device.open_decoder = lambda threads: Faulty()
    with pytest.raises(DeviceError, match=complaint):
        self_check(Renderer(host_device))


def test_importing_the_back_end_loads_nothing_of_cuda():
    script = """
import sys
import feedline.job.recognise
assert not any(name.startswith("feedline.transforms.cuda") for name in sys.modules)
import feedline.transforms.cuda.check, feedline.transforms.cuda.cupy_device
assert not any(name.startswith(("cupy", "nvidia", "cuda")) for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
