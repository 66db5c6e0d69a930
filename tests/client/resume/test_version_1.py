"""Checkpoints of version 1, whose checksums may cover an earlier release's pixels and draws.

That release wrote the two JSON files, by running resized_streams.py and version_1_loaders.py. They are never
rewritten.
"""

import json
import warnings
from pathlib import Path

import pytest
import resume_datasets as sets
from resized_streams import LOADERS, Pictures, numbers, resizing
from resume_datasets import resumed, saved
from version_1_loaders import DATASETS, STREAMS, values

from feedline import DataLoader, transforms

STORED = json.loads(Path(__file__).with_name("checkpoints-v1-resized.json").read_text())
EXCUSED = "could not be checked against the checkpoint, which is of version 1"

pytestmark = pytest.mark.filterwarnings(f"ignore:.*{EXCUSED}")


class OtherPictures(Pictures):
    def row(self, index):
        return super().row(index + 1)


def read_kinds():
    text = Path(__file__).with_name("checkpoints-v1-kinds.json").read_text()
    texts = json.loads(text)[-1]
    *cases, _ = json.loads(text, object_hook=lambda value: texts[value["text"]] if "text" in value else value)
    return {(name, moment): case for name, moment, case in cases}


KINDS = read_kinds()


def first_values(batches):
    return [[item[0] for item in batch] for batch in batches]


@pytest.mark.parametrize(("name", "moment"), [case for case in KINDS if case[0] in DATASETS])
def test_a_dataset_goes_on_with_the_right_samples_on_any_number_of_workers(name, moment):
    case = KINDS[name, moment]
    for workers in (2, 1, 0):
        with resumed(DATASETS[name](workers), case["state"]) as loader:
            rest = values(loader)
        assert first_values(rest) == first_values(case["rest"])
        if name.startswith("seed") or (name.startswith("match_torch") and workers == 2):
            assert rest == case["rest"]


@pytest.mark.parametrize(("name", "moment"), [case for case in KINDS if case[0] in STREAMS])
def test_a_stream_goes_on_with_the_right_items_and_can_be_resumed_again(name, moment):
    case = KINDS[name, moment]
    with resumed(STREAMS[name](), case["state"]) as second:
        rest = values(second, 1)
        state = saved(second)
    with resumed(STREAMS[name](), state) as third:
        rest += values(third)
    assert first_values(rest) == first_values(case["rest"])
    if not name.startswith(("shuffle buffer", "albumentations")):  # Whose pixels have changed.
        assert rest == case["rest"]


def from_version_1(name):
    return resumed(LOADERS[name][0](), STORED[name]["state"])


def is_of_version_1(state):
    return [worker[-1] for worker in state["lanes"]]


@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_with_the_items_that_the_earlier_release_gave(name):
    assert STORED[name]["state"]["version"] == 1
    assert numbers(from_version_1(name)) == STORED[name]["rest"]


@pytest.mark.parametrize("name", ["replayed", "own state", "own state after one batch", "shuffle buffer"])
def test_it_warns_once_and_gives_the_values_of_an_undisturbed_run(name):
    make, count = LOADERS[name]
    with pytest.warns(RuntimeWarning, match=EXCUSED) as caught:
        assert sets.rows(from_version_1(name)) == sets.rows(make())[count:]
    # The collector may come upon something that an earlier test left open.
    assert len([each for each in caught if each.category is not ResourceWarning]) == 1


@pytest.mark.parametrize("name", ["replayed", "own state", "own state after one batch", "shuffle buffer"])
def test_a_checkpoint_from_one_batch_later_is_checked_in_full(name):
    loader = from_version_1(name)
    numbers(loader, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert numbers(resumed(LOADERS[name][0](), saved(loader))) == STORED[name]["rest"][1:]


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
    assert list(map(is_of_version_1, states)) == [[True, True], [True, False], [False, False]]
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
