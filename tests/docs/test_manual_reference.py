"""The manual's lists are whole, and say what the code does."""

import ast
import importlib
import inspect
import json
import logging
import re

import pytest
import typer
import yaml
from command_line import COMMANDS, flags_of
from docs.manual import PAGES, ROOT, SOURCE_FOLDERS, page
from msgspec.structs import replace
from test_rates import exported, pool, shown, trainer

import feedline
from feedline.cli import status
from feedline.cli.main import app
from feedline.client.ordering import checkpoint
from feedline.compiler.readers import cache_store
from feedline.protocol import messages, wire
from feedline.server.monitoring.logs import JsonFormatter
from feedline.sources.storage import block_memory, index_store
from feedline.sources.text import megatron

HOMES = {
    "feedline": "loader",
    "feedline.torch": "torch",
    "feedline.gluon": "gluon",
    "feedline.gluon.transforms": "gluon",
    "feedline.transforms": "transforms",
    "feedline.sources": "sources",
    "feedline.ray": "cluster",
}
# The page that describes a dataset's arguments, if it is not that of `feedline.sources`.
DATASET_HOMES = {
    "AudioFolder": "speech",
    "Mix": "order",
    "Packed": "text",
    "Table": "tables",
    "Tokens": "text",
    "VideoFolder": "video",
}
SOURCE = "\n".join(file.read_text() for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py"))
ALL_FLAGS = [flag for command in COMMANDS for flag in flags_of(command)]
# The scripts whose flags a page describes, beside those of the `feedline` command.
SCRIPTS = {
    "docs/gpu-node.md": ["scripts/build_gpu_bundle.py", "scripts/run_gpu_bundle.py", "benchmarks/gpu.py"],
}


def public(module):
    return {
        name: getattr(importlib.import_module(module), name)
        for name in importlib.import_module(module).__all__
    }


def parameters(function):
    return {
        name: each
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def first_cells(section):
    return {name for row in section.rows for name in re.findall(r"`([\w-]+)", row[0])}


def spellings(flag):
    return {*flag.opts, *flag.secondary_opts}


def flags_of_script(path):
    return set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', (ROOT / path).read_text()))


@pytest.mark.parametrize(("module", "topic"), HOMES.items())
def test_every_public_name_is_on_its_page(module, topic):
    assert not set(importlib.import_module(module).__all__) - page(topic).names


@pytest.mark.parametrize("module", ["feedline.transforms", "feedline.gluon.transforms"])
def test_every_step_is_shown_with_its_arguments_and_defaults(module):
    spans = page(HOMES[module]).spans
    for name, step in public(module).items():
        if name == "TransformOrderError":
            continue
        call = ast.parse(next(span for span in spans if span.startswith(f"{name}(")), mode="eval").body
        written = [(each.id, inspect.Parameter.empty) for each in call.args]
        written += [(each.arg, eval(ast.unparse(each.value))) for each in call.keywords]
        assert written == [(each.name, each.default) for each in parameters(step).values()], name


def test_every_argument_of_a_dataset_of_launch_and_of_install_is_named():
    datasets = public("feedline.sources").items()
    functions = [(DATASET_HOMES.get(name, "sources"), each) for name, each in datasets]
    functions += [("order", feedline.ShuffleSampler), ("order", feedline.BucketSampler)]
    functions += [("cluster", feedline.ray.launch), ("torch", public("feedline.torch")["install"])]
    for topic, function in functions:
        assert not set(parameters(function)) - page(topic).names, function


def test_every_keyword_of_the_loaders_is_listed_with_its_default():
    listed = {
        name: ast.literal_eval(row[1].strip("`"))
        for row in page("loader").sections["Keywords"].rows
        for name in re.findall(r"`(\w+)`", row[0])
    }
    torchs = parameters(importlib.import_module("torch.utils.data").DataLoader)
    for module in ("feedline", "feedline.torch"):
        own = parameters(public(module)["DataLoader"])
        assert listed == {name: each.default for name, each in own.items() if name not in torchs}
    gluons = parameters(public("feedline.gluon")["DataLoader"])
    assert not set(gluons) - {"dataset", *listed} - first_cells(page("gluon").sections["The loader"])


def test_every_method_of_the_loaders_is_listed():
    methods = {name for name, _ in inspect.getmembers(feedline.DataLoader, callable) if name[0] != "_"}
    torchs = set(dir(importlib.import_module("torch.utils.data").DataLoader))
    assert methods - torchs == first_cells(page("loader").sections["Methods"])


def test_every_key_of_stats_is_listed():
    stats = feedline.DataLoader([1]).stats()
    assert {*stats, *stats["stage_s"]} == first_cells(page("tuning").sections["Reading `stats()`"])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_flags_are_listed_with_their_defaults(command):
    assert f"feedline {command}" in page("commands").spans
    sections = [each for heading, each in page("commands").sections.items() if f" {command}`" in heading]
    listed = {
        flag: row[1] for each in sections for row in each.rows for flag in re.findall(r"`(.*?)`", row[0])
    }
    assert listed.keys() == {spelling for flag in flags_of(command) for spelling in spellings(flag)}
    for flag in flags_of(command):
        default = getattr(flag.default, "value", flag.default)
        if flag.is_flag:
            assert listed[flag.opts[0]] == ("On" if default else "Off")
        elif default is not None:
            assert listed[flag.opts[0]] == (
                f"`{default:g}`" if isinstance(default, float) else f"`{default}`"
            )


def test_the_commands_and_flags_that_the_prose_names_exist():
    own = typer.main.get_command(app).params
    assert {spelling for flag in own for spelling in flag.opts} <= set(page("commands").spans)
    known = {"--help"}.union(*map(spellings, [*ALL_FLAGS, *own]))
    for each in PAGES:
        for span in each.spans:
            if found := re.match(r"feedline (\w+)", span):
                flags = set().union(*map(spellings, flags_of(found[1])))
                assert set(re.findall(r"--[\w-]+", span)) <= flags, (each.name, span)
        if each.name not in ("docs/cluster.md", "docs/benchmarks.md"):  # They name other programs' flags.
            named = {span.split()[0] for span in each.spans if span.startswith("--")}
            assert named <= known.union(*map(flags_of_script, SCRIPTS.get(each.name, ()))), each.name


def test_every_variable_is_listed_and_every_one_that_is_named_is_read():
    read = set(re.findall(r'"(FEEDLINE_\w+)"', SOURCE))
    assert read == first_cells(page("commands").sections["Variables"])
    named = {name for each in PAGES for name in re.findall(r"(?<![\w.])FEEDLINE_\w+", each.text)}
    build_options = set(re.findall(r"(?m)^option\((\w+)", (ROOT / "CMakeLists.txt").read_text()))
    assert not named - read - build_options - {flag.envvar for flag in ALL_FLAGS}


def test_the_example_of_framing_is_what_feedline_sends():
    assert bytes.fromhex(page("formats").code("text")[0].code) == wire.encode(messages.Close("run-1"))


def test_the_versions_are_todays():
    listed = {
        re.match(r"\[(.*?)\]", row[0])[1]: int(row[1]) for row in page("formats").sections["Versions"].rows
    }
    assert listed.items() >= {
        ("Messages", wire.VERSION),
        ("Checkpoint", checkpoint.VERSION),
        ("Tokens", megatron._VERSION),
        ("Index", index_store._FORMAT_VERSION),
        ("Cache", cache_store.LAYOUT_VERSION),
        ("Blocks", block_memory._LAYOUT_VERSION),
        ("`feedline status --json`", status.JSON_VERSION),
    }


def test_every_key_of_a_checkpoint_is_described():
    loader = feedline.DataLoader(range(4))
    next(iter(loader))
    state = loader.state_dict()
    assert {*state, *state["samplers"], *state["progress"]} <= page("formats").sections["Checkpoints"].names


def test_the_picture_of_top_is_what_it_draws():
    pools = [pool("loader/16896", workers=2), pool("node7/812", workers=2)]
    trainers = [trainer("gpu1/16852", queued=2, leased=4), trainer("gpu2/9310", leased=1, hedges=1)]
    before = messages.Status(tuple(pools), tuple(trainers), uptime_s=18)
    after = messages.Status(
        (
            messages.replace(pools[0], busy_s=19.6, batches=234, sent_bytes=363_000_000),
            messages.replace(pools[1], busy_s=19.2, batches=232, sent_bytes=329_000_000),
        ),
        (
            replace(trainers[0], waited_s=4.2, batches=417, received_bytes=613_000_000),
            replace(trainers[1], batches=49, received_bytes=79_000_000),
        ),
        uptime_s=28,
        batches=892,
        hedges=1,
    )
    (picture,) = page("monitoring").code("screen")
    drawn = shown(before, after).replace("tcp://host:1", "tcp://loader:7410")
    assert picture.code.split() == drawn.split(), drawn


def test_every_metric_that_is_named_is_exported():
    real = {sample.name for sample in exported(messages.Status((pool(),), (trainer(),), uptime_s=1))}
    named = {name for each in PAGES for name in re.findall(r"\bfeedline_\w+[a-z]\b", each.text)}
    assert named - real == {"feedline_local_pool_joined"}


def test_every_event_of_the_log_is_listed_and_the_example_has_a_real_lines_keys():
    events = set(re.findall(r'"event": "(\w+)"', SOURCE))
    assert events | {"message"} == first_cells(page("monitoring").sections["Logs"])
    (example,) = page("monitoring").code("json")
    record = logging.LogRecord("feedline", logging.INFO, "", 0, "draining", None, None)
    record.event, record.timeout_s = "draining", 25.0
    assert list(json.loads(example.code)) == list(json.loads(JsonFormatter().format(record)))


def test_the_example_values_are_the_charts():
    chart = yaml.safe_load((ROOT / "deploy/helm/feedline/values.yaml").read_text())
    example = yaml.safe_load(page("cluster").code("yaml")[0].code)
    assert example.keys() <= chart.keys()
    for settings in (example["poolDefaults"], *example["pools"].values()):
        assert settings.keys() <= chart["poolDefaults"].keys()
        assert settings.get("autoscaling", {}).keys() <= chart["poolDefaults"]["autoscaling"].keys()
