import os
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
