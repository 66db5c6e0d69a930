"""Lightning saves and loads the loader's state by itself. Accelerate keeps one beside each batch."""

import itertools
import types

import accelerate
import datasets
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from feedline.sources import Mix
from feedline.torch import DataLoader, prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|exists and is not empty)")

QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.tolist()))
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, folder, start=None, every=None, **options):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saving], **QUIET, **{"max_epochs": 3} | options)
    trainer.fit(model := Recorder(), loader, ckpt_path=start and folder / f"step={start}.ckpt")
    return model.seen, trainer


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(8))


LOADERS = {
    "seeded": lambda: DataLoader(range(8), 2, shuffle=True, seed=1),
    "unseeded": lambda: DataLoader(range(8), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "distributed": lambda: DataLoader(
        range(16), 2, sampler=data.DistributedSampler(range(16), 2, 0), num_workers=1
    ),
    "stream": lambda: DataLoader(Shuffled(), 2, seed=1),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("every", "starts"), [(None, [4]), (1, [6, 7, 8])], ids=["epochs", "steps"])
def test_lightning_goes_on_with_the_next_batch(loader, every, starts, tmp_path):
    whole, _ = fit(LOADERS[loader](), tmp_path, every=every)
    for start in starts:
        assert fit(LOADERS[loader](), tmp_path, start, every)[0] == whole[start:]


def test_lightning_goes_on_after_an_epoch_that_it_cut_short_and_after_fit_has_returned(tmp_path):
    whole, _ = fit(LOADERS["seeded"](), tmp_path, limit_train_batches=3)
    _, trainer = fit(LOADERS["seeded"](), tmp_path, limit_train_batches=3, max_epochs=1)
    trainer.save_checkpoint(tmp_path / "step=3.ckpt")
    assert fit(LOADERS["seeded"](), tmp_path, 3, limit_train_batches=3)[0] == whole[3:]


def test_lightning_still_resumes_with_other_data(tmp_path):
    fit(LOADERS["seeded"](), tmp_path, max_epochs=1)
    with pytest.warns(UserWarning, match="begins an epoch afresh.*length was 8"):
        seen, _ = fit(DataLoader(range(10), 2, shuffle=True, seed=1), tmp_path, 4)
    assert [epoch for epoch, _ in seen] == [1] * 5 + [2] * 5


def test_lightning_passes_over_another_loaders_state_in_mid_epoch_only_if_told_to(tmp_path):
    fit(LOADERS["seeded"](), tmp_path, every=1, max_epochs=1)
    checkpoint = torch.load(path := tmp_path / "step=2.ckpt")
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [{"_num_yielded": 2}]
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match=r"not from a Feedline loader.*trust_state=True"):
        fit(LOADERS["seeded"](), tmp_path, 2, 1, max_epochs=1)
    with pytest.warns(UserWarning, match="begins an epoch afresh.*not from a Feedline loader"):
        assert len(fit(DataLoader(range(8), 2, trust_state=True), tmp_path, 2, 1, max_epochs=1)[0]) == 2


def test_a_lightning_whose_loop_has_changed_still_trains_and_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "feedline.compat.lightning._calling_loop", lambda method: types.SimpleNamespace(max_batches=[4])
    )
    with pytest.warns(RuntimeWarning, match="cannot tell how far this release of Lightning has trained"):
        assert len(fit(LOADERS["seeded"](), tmp_path, every=1, max_epochs=1)[0]) == 4
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"could not tell how far.*trust_state=True"):
        fit(LOADERS["seeded"](), tmp_path, 2, 1)


def test_a_lightning_whose_loop_cannot_be_found_is_never_resumed_wrongly_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.compat.lightning._MODULES", ("a.module.that.was.renamed",))
    with pytest.warns(RuntimeWarning, match="its fit loop is not among the callers"):
        fit(LOADERS["seeded"](), tmp_path, every=1, max_epochs=1)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"could not tell how far.*trust_state=True"):
        fit(LOADERS["seeded"](), tmp_path, 2, 1)


def test_accelerate_trains_on_a_stream_whose_state_cannot_be_saved():
    class Unsaveable(Wrapper):
        def state_dict(self):
            return {"reader": object()}

    loader = prepare(accelerate.Accelerator(cpu=True), DataLoader(Unsaveable(), 2))
    assert len(list(loader)) == 4
    with pytest.raises(TypeError, match=r"\['reader'\]"):
        loader.state_dict()


@pytest.mark.parametrize("step", [0, 2, 4])
def test_accelerates_wrapper_goes_on_with_the_next_batch(step):
    first, second = (prepare(accelerate.Accelerator(cpu=True), LOADERS["seeded"]()) for _ in range(2))
    whole = [batch.tolist() for loader in [LOADERS["seeded"]()] * 2 for batch in loader]
    list(itertools.islice(first, step))
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == (whole[4:] if step == 4 else whole[step:4])


def test_accelerates_count_of_epochs_is_resumed_too():
    def prepared():
        loader = DataLoader(Mix([range(100)], [1], length=4), 2)
        return prepare(accelerate.Accelerator(cpu=True), loader)

    first, states = prepared(), []
    for epoch in range(2):
        states += [(int(batch[-1]) + 1, first.state_dict()) for batch in first]
        states.append((4 * epoch + 4, first.state_dict()))
    for done, state in states:
        second, third = prepared(), prepared()
        second.load_state_dict(state)
        third.load_state_dict(second.state_dict())  # A program may save again before any batch.
        for loader in (second, third):
            samples = torch.cat([*loader, *loader, *loader]).tolist()
            assert samples == list(range(done, done // 4 * 4 + 12))


@pytest.mark.parametrize(("workers", "shuffled"), [(0, False), (0, True), (2, True)])
def test_a_hugging_face_stream_goes_on_for_one_epoch_and_keeps_its_shuffle_buffer(workers, shuffled):
    def make():
        stream = datasets.Dataset.from_dict({"x": range(32)}).to_iterable_dataset(4)
        stream = stream.shuffle(seed=0, buffer_size=5) if shuffled else stream
        return DataLoader(stream, 2, num_workers=workers, persistent_workers=workers > 0)

    def values(batches):
        return [batch["x"].tolist() for batch in batches]

    first, second = make(), make()
    batches = iter(first)
    whole = values(itertools.islice(batches, 3))
    second.load_state_dict(state := first.state_dict())
    whole += values(batches)
    assert state["lanes"][0][1] is not None
    assert [values(second), values(second)] == [whole[3:], whole]
    second.load_state_dict(first.state_dict())
    assert values(second) == whole


def test_a_trusted_hugging_face_stream_is_not_replayed_and_loses_at_most_its_buffer():
    def make(read, **options):
        stream = datasets.IterableDataset.from_generator(lambda: ({"x": x} for x in range(100)))
        return DataLoader(
            stream.map(lambda row: read.append(row) or row).shuffle(seed=0, buffer_size=4), 2, **options
        )

    first, read = make([]), []
    seen = [x for batch in itertools.islice(first, 30) for x in batch["x"].tolist()]
    (second := make(read, trust_state=True)).load_state_dict(first.state_dict())
    seen += [x for batch in second for x in batch["x"].tolist()]
    assert 96 <= len(seen) == len(set(seen))
    assert len(read) <= 40


class Wrapper(data.IterableDataset):
    def __init__(self):
        self.stream = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2)

    def __iter__(self):
        return (row["x"] for row in self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


@pytest.mark.parametrize("step", [2, None])
def test_a_wrapped_hugging_face_stream_begins_later_epochs_at_its_start(step):
    first, second = DataLoader(Wrapper(), 2), DataLoader(Wrapper(), 2)
    done = len(list(itertools.islice(first, step)))
    second.load_state_dict(first.state_dict())
    assert [len(list(second)) for _ in range(3)] == [4 - done % 4, 4, 4]
