import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_colours(root, counts):
    """With noise: on images that are all alike, batch normalisation makes training chaotic."""
    noise = np.random.default_rng(0)
    for channel, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = noise.integers(0, 100, (15, 20, 3), np.uint8).repeat(4, 0).repeat(4, 1)
            pixels[..., channel] += 155
            Image.fromarray(pixels).save(root / name / f"{number}.jpg")


def test_the_training_example_learns_from_a_service(tmp_path, service, monkeypatch):
    write_colours(tmp_path, {"red": 8, "green": 8})
    monkeypatch.setenv("FEEDLINE_KEY_FILE", str(service["key_file"]))
    shown = run_example("train.py", tmp_path, "--size=32", "--epochs=6", "--address", service["address"])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", shown)]
    assert "fused: reading, decoding, RandomResizedCrop" in shown
    assert losses[-1] < losses[0] / 2


def test_the_evaluation_example_maps_folders_to_the_models_classes(tmp_path):
    import timm

    write_colours(tmp_path / "images", {"n01440764": 1, "n01496331": 3})  # Classes 0 and 5.
    always_five = timm.create_model("resnet18.a1_in1k")
    with torch.no_grad():
        always_five.fc.weight.zero_()
        always_five.fc.bias.copy_(-(torch.arange(1000) - 5).abs())
    timm.models._hub.save_for_hf(always_five, tmp_path / "model", safe_serialization=True)
    shown = run_example("evaluate.py", tmp_path / "images", "--model", f"local-dir:{tmp_path / 'model'}")
    assert shown == "4 images: top-1 75.0%, top-5 75.0%\n"
