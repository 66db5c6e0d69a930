import os
import re
from pathlib import Path

import pytest
import typer
from command_line import COMMANDS, flags_of, parse

from feedline.cli.service import _checked_gpu
from feedline.protocol.keys import Key, find_key

ROOT = Path(__file__).parents[2]
READ_BY_THE_LIBRARY = {"--key-file": "FEEDLINE_KEY_FILE", "--gpu-memory": "FEEDLINE_GPU_MEMORY"}
FLAGS = [(command, flag) for command in COMMANDS for flag in flags_of(command)]


def name_of(flag):
    return max(flag.opts, key=len)


def variable_of(flag):
    return "FEEDLINE_" + name_of(flag)[2:].replace("-", "_").upper()


def outcome(command, *arguments):
    required = [each for each in COMMANDS[command].params if each.required]
    positional = ["x" for each in required if each.param_type_name == "argument"]
    flags = [
        f"{name_of(each)}=x"
        for each in required
        if each in flags_of(command) and variable_of(each) not in os.environ
    ]
    try:
        return parse(command, *flags, *arguments, *positional)
    except typer.BadParameter:
        return None


def ways_to_set(flag):
    """Pairs of arguments and a variable's value, which should mean the same."""
    if flag.is_flag:
        return [([name_of(flag)], "1"), *(([off], "0") for off in flag.secondary_opts)]
    values = "7", "0.5", "json", "error"  # Each flag must take one of them, other than its default.
    return [([f"{name_of(flag)}={value}"], value) for value in values]


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        pytest.param(command, flag, id=command + name_of(flag))
        for command, flag in FLAGS
        if name_of(flag) not in READ_BY_THE_LIBRARY
    ],
)
def test_every_flag_also_comes_from_its_variable(command, flag, monkeypatch):
    default = outcome(command)
    ways = [(value, outcome(command, *arguments)) for arguments, value in ways_to_set(flag)]
    assert [expected for _, expected in ways if expected not in (None, default)]
    for value, expected in ways:
        monkeypatch.setenv(variable_of(flag), value)
        assert outcome(command) == expected


def test_a_flag_outranks_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("FEEDLINE_WORKERS", "3")
    monkeypatch.setenv("FEEDLINE_POOL_PORT", "")
    values = parse("serve", "--workers=5")
    assert (values["workers"], values["pool_port"]) == (5, 0)


@pytest.mark.parametrize(("name", "value"), [("WORKERS", "many"), ("DRAIN_TIMEOUT", "nan")])
def test_a_wrong_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"FEEDLINE_{name}", value)
    with pytest.raises(typer.BadParameter) as raised:
        parse("serve")
    assert f"FEEDLINE_{name}" in raised.value.format_message()


def test_the_key_itself_still_outranks_the_variable_for_its_file(monkeypatch):
    key = Key.generate()
    monkeypatch.setenv("FEEDLINE_KEY", key.text())
    monkeypatch.setenv("FEEDLINE_KEY_FILE", "elsewhere")
    assert find_key(parse("status")["key_file"]).secret == key.secret


def test_the_variable_for_gpu_memory_is_no_mistake_on_a_cpu_pool(monkeypatch):
    monkeypatch.setenv("FEEDLINE_GPU_MEMORY", "1GiB")
    values = parse("serve")
    assert _checked_gpu(values["device"], values["gpu_memory"]) is None


def test_no_flag_takes_over_a_variable_that_the_library_reads_for_something_else():
    folders = {"api", *(marker.parent.name for marker in ROOT.glob("*/__init__.py"))} - {"cli"}
    source = "".join(file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py"))
    shared = set(re.findall(r'"(FEEDLINE_\w+)"', source)) & {variable_of(flag) for _, flag in FLAGS}
    assert shared == {"FEEDLINE_ADDRESS", *READ_BY_THE_LIBRARY.values()}
