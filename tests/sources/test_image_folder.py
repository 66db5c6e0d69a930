import os
import re
import sys
import warnings

import numpy as np
import pytest
from PIL import Image

from feedline import transforms
from feedline.sources import ImageFolder


def write_tree(root, *names):
    rng = np.random.default_rng(0)
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8)).save(path)
    return root


def listing(dataset):
    names = [os.path.relpath(path, dataset.root).replace(os.sep, "/") for path in dataset.files]
    return list(zip(names, dataset.labels.tolist(), strict=True))


def test_order_labels_and_pixels_are_torchvisions(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    root = write_tree(
        tmp_path / "root",
        *["b/z.png", "b/a.JPEG", "b/B.Jpg", "b/10.bmp", "b/9.webp", "B2/x.tiff", "猫/é à.png", "stray.png"],
        # "-" sorts before "/", so this order is neither depth first nor that of whole paths.
        *["a/x/deep/1.png", "a/x-y/1.png", "a/x/z.png", "a/z.png", "a/folder.png/1.png"],
    )
    (root / "b/notes.txt").write_text("not an image")
    outside = write_tree(tmp_path / "outside", "1.png")
    (root / "linked").symlink_to(outside)
    (root / "b/linked").symlink_to(outside)
    (root / "b/link.png").symlink_to(outside / "1.png")

    ours, theirs = ImageFolder(root), datasets.ImageFolder(root)

    assert list(zip(ours.files, ours.targets, strict=True)) == theirs.samples
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert ours.labels.dtype == np.int64
    for (image, label), (expected, expected_label) in zip(ours, theirs, strict=True):
        assert (type(label), label, image.dtype) == (int, expected_label, np.uint8)
        np.testing.assert_array_equal(image, expected)


def test_hidden_entries_are_skipped_with_a_warning_about_labels(tmp_path):
    write_tree(
        tmp_path, "a/1.png", "a/._1.png", "a/.cache/1.png", ".ipynb_checkpoints/1.png", "__MACOSX/1.png"
    )
    with pytest.warns(UserWarning, match=r"\.ipynb_checkpoints.*labels differ") as caught:
        dataset = ImageFolder(tmp_path)
    assert listing(dataset) == [("a/1.png", 0)]
    assert caught.pop(UserWarning).filename == __file__


def test_no_warning_when_the_labels_are_torchvisions(tmp_path):
    write_tree(tmp_path, "0/1.png", "0/.cache/1.png", "__MACOSX/0/._1.png")
    (tmp_path / ".DS_Store").touch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert listing(ImageFolder(tmp_path)) == [("0/1.png", 0)]


@pytest.mark.parametrize(
    ("link", "target"),
    [("a/loop", "."), ("a/loop", ".."), ("a/loop", "../.."), ("a/loop", "loop"), ("loop", ".")],
)
def test_a_link_loop_adds_nothing(tmp_path, link, target):
    write_tree(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png")
    (tmp_path / "train" / link).symlink_to(target)
    assert listing(ImageFolder(tmp_path / "train")) == [("a/1.png", 0), ("b/1.png", 1)]


def test_an_empty_class_is_refused_or_keeps_its_label(tmp_path):
    write_tree(tmp_path, "a/1.png", "c/1.png")
    (tmp_path / "b").mkdir()
    with pytest.raises(FileNotFoundError, match=r"\['b'\].*allow_empty=True"):
        ImageFolder(tmp_path)
    assert listing(ImageFolder(tmp_path, allow_empty=True)) == [("a/1.png", 0), ("c/1.png", 2)]


def test_a_class_list_fixes_the_labels(tmp_path):
    write_tree(tmp_path, "a/1.png", "b/1.png", "c/1.png")
    dataset = ImageFolder(tmp_path, classes=["c", "absent", "a"], allow_empty=True)
    assert listing(dataset) == [("c/1.png", 0), ("a/1.png", 2)]
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path, classes=["c", "absent"])
    with pytest.raises(ValueError, match="only once"):
        ImageFolder(tmp_path, classes=["a", "a"])
    with pytest.raises(TypeError, match="list of folder names"):
        ImageFolder(tmp_path, classes="abc")


@pytest.mark.parametrize("extensions", [".GIF", [".gif"]])
def test_extensions_can_be_chosen(tmp_path, extensions):
    write_tree(tmp_path, "a/1.gif", "a/2.png")
    assert listing(ImageFolder(tmp_path, extensions=extensions)) == [("a/1.gif", 0)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_loads(tmp_path):
    write_tree(tmp_path, os.fsdecode(b"caf\xe9/\xff.png"))
    assert ImageFolder(tmp_path)[0][0].shape == (48, 64, 3)


@pytest.mark.parametrize("root", ["~/data", "data"])
def test_home_and_relative_roots_survive_a_chdir(tmp_path, monkeypatch, root):
    write_tree(tmp_path, "data/a/1.png")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    dataset = ImageFolder(root)
    monkeypatch.chdir(tmp_path / "data/a")
    assert dataset[0][0].shape == (48, 64, 3)


def test_a_wrong_root_says_what_to_do(tmp_path):
    write_tree(tmp_path, "flat/1.png", "other/a/1.gif")
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        ImageFolder(tmp_path / "missing")
    (tmp_path / "all.zip").touch()
    with pytest.raises(NotADirectoryError, match=r"unpack.*Table \.parquet"):
        ImageFolder(tmp_path / "all.zip")
    with pytest.raises(NotADirectoryError, match="name a folder"):
        ImageFolder(tmp_path / "flat/1.png")
    with pytest.raises(FileNotFoundError, match=r"no class folders.*pass the folder above"):
        ImageFolder(tmp_path / "flat")
    with pytest.raises(FileNotFoundError, match="extensions="):
        ImageFolder(tmp_path / "other", allow_empty=True)


def test_a_steps_class_is_refused_and_other_classes_are_not(tmp_path):
    write_tree(tmp_path, "a/1.png")
    for mistaken in (transforms.ToTensor, transforms.Compose([transforms.Resize(8), transforms.ToTensor])):
        with pytest.raises(TypeError, match=r"write ToTensor\("):
            ImageFolder(tmp_path, mistaken)
        with pytest.raises(TypeError, match=r"write ToTensor\("):
            ImageFolder(tmp_path).transform_first(mistaken)
    assert ImageFolder(tmp_path, np.float32)[0][0].dtype == np.float32


@pytest.mark.parametrize("make_transform", [lambda: None, lambda: np.flipud, lambda: transforms.Resize(8)])
@pytest.mark.parametrize("damage", ["halved", "emptied", "dangling"])
def test_a_failing_file_is_named(tmp_path, damage, make_transform):
    path = write_tree(tmp_path, "a/bad.jpg") / "a/bad.jpg"
    data = path.read_bytes()
    path.unlink()
    if damage == "dangling":
        path.symlink_to("nowhere")
    else:
        path.write_bytes(data[: len(data) // 2] if damage == "halved" else b"")
    dataset = ImageFolder(tmp_path, make_transform())
    with pytest.raises(OSError, match=re.escape(str(path))):
        dataset[0]


def test_a_transforms_own_error_keeps_its_type(tmp_path):
    def refuse(image):
        raise ValueError("mine")

    write_tree(tmp_path, "a/1.png")
    for transform in (refuse, transforms.Compose([refuse])):
        with pytest.raises(ValueError, match=r"^mine"):
            ImageFolder(tmp_path, transform)[0]


def test_feedlines_transforms_get_the_encoded_file(tmp_path, monkeypatch):
    write_tree(tmp_path, "a/1.jpg")
    crop = transforms.Compose([transforms.CenterCrop(16)])
    expected = crop(ImageFolder(tmp_path)[0][0])
    monkeypatch.delattr("feedline.sources.image_dataset.decode_image")
    np.testing.assert_array_equal(ImageFolder(tmp_path, crop)[0][0], expected)


def test_users_code_always_gets_pixels(tmp_path):
    class Overriding(transforms.CenterCrop):
        def __call__(self, image):
            return np.shape(image)

    write_tree(tmp_path, "a/1.jpg")
    for transform in (np.shape, transforms.Compose([np.shape]), Overriding(8)):
        assert ImageFolder(tmp_path, transform)[0] == ((48, 64, 3), 0)
