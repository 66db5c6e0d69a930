import os
import re
import sys

import pytest
from deploy_tools import DEPLOY, attempt, needs

pytestmark = needs("systemd-analyze")


@pytest.mark.parametrize("name", ["dispatcher", "pool", "gpu-pool@0"])
def test_systemd_finds_nothing_to_say_of_the_unit(name, tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        text = unit.read_text().replace("/opt/feedline/bin", os.path.dirname(sys.executable))
        (tmp_path / unit.name).write_text(text)
    done = attempt("systemd-analyze", "verify", tmp_path / f"feedline-{name}.service")
    assert (done.returncode, done.stdout + done.stderr) == (0, "")  # An unknown key is only a warning.


def test_root_loads_the_unified_memory_module_before_the_gpu_pool_enters_its_sandbox():
    """The prefix "+" lifts the sandbox for one command, and "-" lets that command fail."""
    unit = (DEPLOY / "systemd/feedline-gpu-pool@.service").read_text()
    commands = re.findall(r"(?m)^(Exec\w+)=([-+!@:]*)(.*)", unit)
    as_root = [(key, prefix, command) for key, prefix, command in commands if set(prefix) & set("+!")]
    assert {(key, prefix) for key, prefix, _ in as_root} == {("ExecStartPre", "-+")}
    assert any(command.startswith("nvidia-modprobe --unified-memory") for *_, command in as_root)
    assert "\nDynamicUser=yes\n" in unit
