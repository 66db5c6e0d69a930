"""Checkpoints of version 1, whose checksums cover the pixels of an earlier release's resizes.

That release wrote checkpoints-v1-resized.json, by running resized_streams.py. The file is never rewritten.
"""

import json
import warnings
from pathlib import Path

import pytest
import resume_datasets as sets
from resized_streams import LOADERS, Pictures, numbers, resizing
from resume_datasets import resumed, saved

from feedline import DataLoader, transforms

STORED = json.loads(Path(__file__).with_name("checkpoints-v1-resized.json").read_text())
EXCUSED = "could not be checked against the checkpoint, which is of version 1"

pytestmark = pytest.mark.filterwarnings(f"ignore:.*{EXCUSED}")


class OtherPictures(Pictures):
    def row(self, index):
        return super().row(index + 1)


def from_version_1(name):
    return resumed(LOADERS[name][0](), STORED[name]["state"])


def old_pixels(state):
    return [lane[-1] for lane in state["lanes"]]


@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_with_the_items_that_the_earlier_release_gave(name):
    assert STORED[name]["state"]["version"] == 1
    assert numbers(from_version_1(name)) == STORED[name]["rest"]


@pytest.mark.parametrize("name", ["replayed", "own state", "own state after one batch", "shuffle buffer"])
def test_it_warns_once_and_gives_the_values_of_an_undisturbed_run(name):
    make, count = LOADERS[name]
    with pytest.warns(RuntimeWarning, match=EXCUSED) as caught:
        assert sets.rows(from_version_1(name)) == sets.rows(make())[count:]
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["replayed", "own state", "own state after one batch", "shuffle buffer"])
def test_a_checkpoint_from_one_batch_later_is_checked_in_full(name, caplog):
    loader = from_version_1(name)
    numbers(loader, 1)
    caplog.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert numbers(resumed(LOADERS[name][0](), saved(loader))) == STORED[name]["rest"][1:]
    assert ("are read again" in caplog.text) == (name == "shuffle buffer")


def test_a_later_checkpoint_refuses_a_stream_that_has_changed():
    loader, changed = from_version_1("replayed"), LOADERS["replayed"][0]()
    numbers(loader, 1)
    changed.dataset.rows = OtherPictures(0)
    with pytest.raises(RuntimeError, match="the stream gave other items"):
        numbers(resumed(changed, saved(loader)))


@pytest.mark.parametrize("name", ["replayed on workers", "own state on workers"])
def test_each_worker_is_excused_until_it_has_given_a_batch(name):
    loader = from_version_1(name)
    states, batches = [saved(loader)], iter(loader)
    for _ in range(2):
        next(batches)
        states.append(saved(loader))
    assert list(map(old_pixels, states)) == [[True, True], [True, False], [False, False]]
    for taken, state in enumerate(states):
        assert state["version"] == 2
        assert numbers(resumed(LOADERS[name][0](), state)) == STORED[name]["rest"][taken:]


def test_a_stream_without_resized_images_is_not_excused():
    transforms.Resize(2)(
        Pictures(0).row(0)[1:].astype("uint8").reshape(24, 24, 3)
    )  # Elsewhere in the trainer.
    changed = DataLoader(sets.Stream(16, draws=False), 2, seed=7)
    with pytest.raises(RuntimeError, match="the stream gave other items"):
        numbers(resumed(changed, STORED["not resized"]["state"]))


def test_a_stream_that_ends_before_its_place_is_not_excused():
    shorter = DataLoader(resizing(sets.Stream, 5), 2, seed=7)
    with pytest.raises(RuntimeError, match="the stream gave other items"):
        numbers(resumed(shorter, STORED["replayed"]["state"]))


def test_a_stream_whose_replay_misses_the_stored_state_goes_on_from_that_state():
    loader = from_version_1("own state")
    loader.dataset.done = 1  # So a replay begins an item late.
    with pytest.warns(RuntimeWarning, match="goes on from its own state unchecked"):
        assert numbers(loader) == STORED["own state"]["rest"]
