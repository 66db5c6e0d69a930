"""Running the real tools, here or on one of a network's machines."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parent.parent

TRAINER = "import feedline; print('sum', sum(int(b.sum()) for b in feedline.DataLoader(range(100), 10)))"
TRAINED = "sum 4950"


def needs(*programs):
    missing = [name for name in programs if not (shutil.which(name) or shutil.which(name, path="/usr/sbin"))]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def attempt(*command, on=None, **options):
    command = list(map(str, command)) if on is None else on.command(command, DEPLOY)
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def fetch(url, *, on):
    """The body, or None unless the answer is 200."""
    done = attempt("curl", "--silent", "--fail", "--noproxy", "*", "--max-time", 10, url, on=on)
    return None if done.returncode else done.stdout


def train(address, key_file, *, on, python=sys.executable):
    """One epoch through a service."""
    variables = f"FEEDLINE_ADDRESS={address}", f"FEEDLINE_KEY_FILE={key_file}"
    assert TRAINED in run("env", *variables, python, "-c", TRAINER, on=on)
