import io
import re
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision import transforms as v1

from feedline.client.stats import Meter
from feedline.compiler.explain import tracer
from feedline.job.options import as_flags
from feedline.protocol.messages import Report, Timing, Trace
from feedline.torch import DataLoader


def measured(loader):
    """The measured lines without their shares, each with its share."""
    found = re.findall(r"^  ([\w ]+), (?:under 1|(\d+))%: (.*)", loader.explain(), re.MULTILINE)
    return {f"{outcome}: {subject}": int(share or 0) for outcome, share, subject in found}


def has_line(loader, start):
    return any(line.startswith(start) for line in measured(loader))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photographs")
    (root / "a").mkdir()
    for number in range(6):
        Image.radial_gradient("L").convert("RGB").save(root / f"a/{number}.jpg")
    return root


def test_the_report_tells_native_work_from_the_users_own(root, anywhere):
    def halved(tensor):
        return tensor / 2

    recipe = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor(), halved, v1.RandomInvert(1)])
    with DataLoader(datasets.ImageFolder(root, recipe), batch_size=2, **anywhere) as loader:
        assert not measured(loader)
        next(iter(loader))
        lines = measured(loader)
    assert any(re.match("ran natively: .*, with the kernels? .*resize", line) for line in lines)
    place = f"halved (test_what_ran, test_what_ran.py:{halved.__code__.co_firstlineno})"
    assert any(line.startswith("ran as written: ") and place in line for line in lines)
    assert any(line.startswith("ran as written: RandomInvert") for line in lines)
    assert sum(lines.values()) == pytest.approx(100, abs=len(lines))


class Clips:
    """Its Compose is one that could be compiled, but floats never are."""

    steps = v1.Compose([v1.RandomResizedCrop(8)])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.steps(torch.zeros(2, 3, 20, 20, dtype=torch.float64))


def test_a_forecast_gives_way_to_what_was_measured():
    loader = DataLoader(Clips(), batch_size=2)
    line = Clips.__len__.__code__.co_firstlineno - 5
    assert f"does not know its class (test_what_ran, test_what_ran.py:{line})" in loader.explain()
    assert "is a forecast" in loader.explain()
    list(loader)
    assert "Measured on 1 batch of epoch 0, 0% of the time was native" in loader.explain()
    assert not re.search("forecast|fused|compiled|postponed|natively", loader.explain())
    assert has_line(loader, "ran as written: RandomResizedCrop")
    assert has_line(loader, "ran as written: Clips.__getitem__") or sys.version_info < (3, 11)


def test_a_librarys_c_function_is_named_under_the_code_that_called_it(monkeypatch):
    file = io.BytesIO()
    tracer._unseen_cost_s()
    monkeypatch.setattr(tracer, "perf_counter", lambda: float(file.tell()))
    list(loader := DataLoader(range(1), collate_fn=lambda _: file.write(b"1234")))
    assert next(iter(measured(loader))).endswith("), mostly in write")


def test_each_part_is_given_its_own_time(monkeypatch):
    clock = [0.0]
    tracer._unseen_cost_s()
    monkeypatch.setattr(tracer, "perf_counter", lambda: clock[0])

    def slow():
        clock[0] += 30

    def collate(samples):
        clock[0] += 5
        slow()
        clock[0] += 5

    list(loader := DataLoader(range(1), collate_fn=collate))
    shares = {re.search(r"(\w+) \(", line)[1]: share for line, share in measured(loader).items() if share}
    assert shares == {"slow": 75, "collate": 25}


def test_the_programs_profiler_is_left_alone():
    seen = []

    def profiler(*event):
        return

    loader = DataLoader(range(4), collate_fn=lambda _: seen.append(sys.getprofile()))
    sys.setprofile(profiler)
    try:
        list(loader)
    finally:
        sys.setprofile(None)
    assert seen == [profiler] * 4 and "because a profiler was running" in loader.explain()

    batches = iter(DataLoader(range(4), collate_fn=lambda _: sys.setprofile(profiler)))
    try:
        next(batches)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_tracing_ends_with_a_batch_that_fails_or_makes_very_many_calls(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        next(iter(DataLoader(range(4), collate_fn=lambda _: 1 / 0)))
    assert sys.getprofile() is None
    monkeypatch.setattr(tracer, "_MOST_EVENTS", 1000)
    loader = DataLoader(
        range(1), collate_fn=lambda _: [time.time() for _ in range(1000)] and sys.getprofile()
    )
    assert list(loader) == [None] and has_line(loader, "not traced")


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_never_meets_the_tracer():
    compiled = torch.compile(lambda _: torch._dynamo.graph_break() or sys.getprofile(), backend="eager")
    loader = DataLoader(torch.ones(1), collate_fn=compiled)
    assert list(loader) == [None] and has_line(loader, "not traced")


def test_a_step_whose_class_cannot_be_hashed_is_traced():
    class Unhashable(type):
        __hash__ = None

    class Step(torch.nn.Identity, metaclass=Unhashable):
        pass

    assert list(DataLoader(range(1), collate_fn=lambda rows: Step()(rows))) == [[0]]


def test_tracing_costs_under_a_hundredth_of_the_work():
    trace, traced, meter = Trace((Timing("RAN_NATIVELY", "", "", 1.0),), cost_s=2.0), 0, Meter()
    for epoch in range(100):
        meter = Meter(epoch, traces=meter.traces)
        for _ in range(100):
            traced += (is_traced := meter.count_request())
            meter.count(0.0, Report(load_s=1.0, trace=trace if is_traced else None))
    assert 10 < traced * trace.cost_s < 100


@pytest.mark.parametrize(
    "report", [Report(load_s=1), Report(storage_s=1, cacheable=True)], ids=["workers", "storage"]
)
def test_advice_on_the_limit_has_a_wording_with_no_keyword_of_feedlines(report):
    meter = Meter(0, takes_cache=False)
    for _ in range(3):
        meter.count(time.perf_counter() - 10, report)
    advice = meter.stats()["advice"]
    assert "workers" in advice and not re.search(r"=|loader\.", as_flags(advice))


SCRIPT = """
import torch
class Squares:
    def __len__(self): return 40
    def __getitem__(self, index): return index * index
for epoch in range(2):
    next(iter(torch.utils.data.DataLoader(Squares(), 2, num_workers=1)))
for batch in torch.utils.data.DataLoader(Squares(), 2):
    print("step", flush=True)
"""


def test_the_command_prints_what_ran_once_and_names_flags(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "feedline", "run", "--explain", "--no-fuse"]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    said = subprocess.run([*command, "train.py"], check=True, **options).stdout
    assert said.count("as written: everything, because --no-fuse") == 2 and "=" not in said
    assert said.count("__getitem__ (__main__, train.py:5)") == 2
    assert "the first batch" in said and said.rpartition("Measured on 1 batch")[2].count("step") == 19
    refused = subprocess.run([*command, "--scaled-decode", "train.py"], check=False, **options).stdout
    assert "--scaled-decode cannot be used with --no-fuse" in refused
