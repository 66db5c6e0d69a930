import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from host_device import SANITIZED, built
from kernel_cases import CHAINS, CROP, FLIPS, NORMALISE, assert_matches_reference, images, stacked
from sample_images import noise

from feedline import transforms as t
from feedline.transforms.cuda import source
from feedline.transforms.cuda.ops import RULES
from feedline.transforms.cuda.passes import PASS
from feedline.transforms.cuda.renderer import Renderer
from feedline.transforms.inputs import Inputs
from feedline.transforms.plan import Plan

pytestmark = pytest.mark.usefixtures("reference_back_end")

HERE = Path(__file__).parent


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_batch_of_many_sizes_matches_the_reference(device, chain, channels):
    assert_matches_reference(Renderer(device), chain, images(channels, 12 if "augment" in chain else 2))


@pytest.mark.parametrize("start", [[], [t.PILToTensor()]], ids=["pillow", "tensor"])
def test_hue_matches_the_reference_on_a_quarter_of_a_million_colours(device, start):
    steps, inputs = (
        [*start, t.ColorJitter(hue=0.5), t.CenterCrop(256)],
        Inputs([noise(256, 256, seed=n) for n in range(4)]),
    )
    np.testing.assert_array_equal(
        stacked(Renderer(device).stack_on_host, steps, inputs), stacked(Plan.stack, steps, inputs)
    )


def test_any_chain_of_geometry_reads_only_the_part_that_it_was_sent(device):
    renderer, pick = Renderer(device), random.Random(3)
    makers = [
        lambda size: t.Resize(size, pick.choice(["nearest", "bilinear", "bicubic"])),
        lambda size: t.CenterCrop(size),
        lambda size: t.RandomCrop(
            size, pad_if_needed=True, padding_mode=pick.choice(["constant", "reflect"])
        ),
        lambda size: t.Pad(size),
        lambda size: t.RandomResizedCrop(size),
        lambda size: pick.choice(FLIPS),
        lambda size: t.RandomErasing(),
    ]
    for _ in range(100):
        steps = [pick.choice(makers)((pick.randint(1, 60), pick.randint(1, 60))) for _ in range(4)]
        steps = [t.RandomApply([step], 0.8) for step in steps] + [t.RandomCrop(6, pad_if_needed=True)]
        actual = stacked(renderer.stack_on_host, steps, Inputs(images(3)))
        np.testing.assert_array_equal(actual, stacked(Plan.stack, steps, Inputs(images(3))), str(steps))


def test_one_launch_resizes_flips_colours_normalises_erases_casts_and_lays_out(host_device):
    steps = [CROP, t.RandomHorizontalFlip(), t.ColorJitter(0.4, 0.4, 0.4, 0.1), *NORMALISE]
    steps += [t.RandomErasing(1, value="random"), t.Cast("bfloat16"), t.ChannelsLast()]
    inputs = Inputs(images(3))
    actual = stacked(Renderer(host_device).stack_on_host, steps, inputs)
    assert actual.tobytes() == stacked(Plan.stack, steps, inputs).tobytes()
    assert host_device.launches == 1


def test_every_native_kernel_has_a_cuda_one():
    sources = (HERE.parents[1] / "transforms/native/src").glob("*.cpp")
    native = {name for file in sources for name in re.findall(r'Kernel \w+\(\s*"(\w+)"', file.read_text())}
    # No step emits this one: it comes of `scaled_decode`, which runs on the CPU.
    assert native - {"resize_window"} == {kernel.__name__ for kernel in RULES}


def test_the_kernel_and_its_arguments_agree_on_a_pass(host_device):
    assert host_device.library.pass_bytes() == PASS.itemsize
    assert f"__launch_bounds__({source.THREADS})" in source.kernel_source()


def test_steps_that_misstate_their_size_are_refused_before_the_launch(host_device):
    class Liar(t.CenterCrop):
        def output_size(self, size):
            return 4, 4

    with pytest.raises(ValueError, match="another shape than their steps declared"):
        stacked(Renderer(host_device).stack_on_host, [Liar(9)], Inputs(images(3)))
    assert host_device.launches == 0


def test_an_empty_batch_has_its_shape(device):
    assert stacked(Renderer(device).stack_on_host, CHAINS["training"], Inputs([])).shape == (0, 3, 24, 21)


# In a process of its own, so that this one loads nothing of CUDA. It adds the options that CuPy adds.
COMPILE = """
import sys
from cupy.cuda import compiler
from feedline.transforms.cuda import source

options = (*source.OPTIONS, "-ftz=true", "--device-as-default-execution-space", f"-arch={sys.argv[1]}")
program = compiler._NVRTCProgram(source.kernel_source(), "render.cu", method="cubin")
binary, _ = program.compile(options, sys.stderr)
assert binary.startswith(b"\\x7fELF") and f".text.{source.ENTRY}".encode() in binary
"""


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_kernel_without_a_warning(architecture):
    run = subprocess.run([sys.executable, "-c", COMPILE, architecture], capture_output=True, text=True)
    assert (run.returncode, run.stderr.strip("\0\n")) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's runtime")
def test_the_whole_grid_stays_in_bounds_under_the_sanitizers(host_device):
    built(SANITIZED)
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(HERE.parent / "transforms"),
    }
    run = subprocess.run(
        [sys.executable, HERE / "kernel_cases.py"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stdout) == (0, f"{len(CHAINS)} launches"), run.stderr
