import subprocess

import numpy as np
import pytest
from cluster import FEEDLINE
from PIL import Image
from stored_images import tar_bytes

COLOUR = (200, 100, 50)
GAP = 4

MODULE = """
import numpy as np
from feedline import sources, transforms

flip = transforms.RandomHorizontalFlip()
halves = np.zeros((2, 24, 24, 1), np.uint8)
halves[:, :, 12:] = 255
empty = []
numbers = [1, 2, 3]

def make():
    return sources.ArrayDataset(halves, np.arange(2)).transform_first(flip)

def with_torchvision():
    from torchvision import datasets, transforms as T
    return datasets.ImageFolder("images", T.Compose([T.ToTensor(), T.Normalize([0.2] * 3, [0.1, 0.5, 2])]))
"""


@pytest.fixture
def preview(tmp_path):
    (tmp_path / "images" / "class").mkdir(parents=True)
    for number in range(3):
        Image.new("RGB", (120, 100), COLOUR).save(tmp_path / "images" / "class" / f"{number}.png")
    (tmp_path / "mine.py").write_text(MODULE)

    def run(*arguments):
        done = subprocess.run(
            [*FEEDLINE, "preview", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        return np.asarray(Image.open(tmp_path / "preview.png")) if done.returncode == 0 else done.stderr

    return run


@pytest.mark.parametrize(
    ("arguments", "cell"),
    [
        (["images"], (224, 224)),
        (["images", "--transform", "mine:flip"], (100, 120)),
        (["mine:with_torchvision"], (100, 120)),
    ],
)
def test_the_sheet_has_a_row_a_sample_in_its_true_colours(preview, arguments, cell):
    sheet = preview(*arguments, "--draws", "2")
    assert sheet.shape == (3 * (cell[0] + GAP) + GAP, 2 * (cell[1] + GAP) + GAP, 3)
    assert (sheet[GAP : GAP + cell[0], GAP : GAP + cell[1]] == COLOUR).all()


def test_shards_need_no_labels(preview, tmp_path):
    image = (tmp_path / "images/class/0.png").read_bytes()
    (tmp_path / "captioned.tar").write_bytes(tar_bytes([("0.png", image), ("0.txt", b"Plain orange.")]))
    assert (preview("captioned.tar")[GAP : GAP + 224, GAP : GAP + 224] == COLOUR).all()


def test_what_was_packed_can_be_previewed_and_timed(preview, tmp_path):
    def feedline(*arguments):
        return subprocess.check_output([*FEEDLINE, *arguments], cwd=tmp_path, text=True)

    feedline("pack", "images", "packed.rec")
    assert (preview("packed.rec")[GAP : GAP + 224, GAP : GAP + 224] == COLOUR).all()
    shown = feedline("bench", "packed.rec", "--images=4", "--rounds=1", "--workers=1")
    assert "torch's loader is left out" in shown
    assert "3 images in packed.rec" in shown


def test_each_column_is_a_fresh_draw_and_the_seed_repeats_them(preview):
    sheet = preview("mine.py:make", "--draws", "16")
    assert set(sheet[GAP, GAP :: 96 + GAP, 0].tolist()) == {0, 255}
    assert np.array_equal(preview("mine:make", "--draws", "16"), sheet)
    assert not np.array_equal(preview("mine:make", "--draws", "16", "--seed", "1"), sheet)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nowhere"], "neither a folder nor a dataset"),
        (["absent:data"], "cannot import absent"),
        (["mine:absent"], "mine has no 'absent'"),
        (["mine:empty"], "is empty"),
        (["mine:numbers"], "found no image"),
        (["images", "-o", "images/class/0.jpg"], "must name a .png"),
    ],
)
def test_a_mistake_is_named_in_one_line(preview, arguments, said):
    message = preview(*arguments)
    assert said in message
    assert message.count("\n") == 1
