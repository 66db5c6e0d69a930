"""Gives the loaders their turns, each in a fresh process, while nothing else of the benchmark runs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .checks import reference_statistics
from .processes import end_descendants, offline_prefix
from .recipe import Job
from .roster import Peer, Setting

# It has "figures" and "versions", or why there are none: "absent" or "failed".
Outcome = dict[str, Any]

_TUNING_ROUNDS = 2


class Track:
    def __init__(self, job: Job, interpreters: dict[str, str]) -> None:
        self._job, self._interpreters = job, interpreters
        self._reference = reference_statistics(job.samples())
        self._patience_s = 300 + job.images / (10 * job.cores)

    def lap(self, peer: Peer, setting: Setting) -> Outcome:
        if peer.needs_namespace and not offline_prefix():
            return {
                "absent": "not run: it asks cloud metadata addresses where it is, so it needs a network "
                "namespace. That takes `unshare`, `ip`, and root or user namespaces"
            }
        python = self._interpreters.get(peer.module, sys.executable)
        with tempfile.TemporaryDirectory() as scratch:
            answer, log = Path(scratch, "answer"), Path(scratch, "log")
            request = {
                "module": peer.module,
                "packages": peer.packages,
                "setting": setting,
                "job": self._job,
                "reference": self._reference,
                "answer": str(answer),
                "launched": time.monotonic(),
            }
            command = [*offline_prefix(), python, "-m", f"{__package__}.lap", json.dumps(request)]
            ending = self._run(command, _environment(peer, scratch), log)
            if not answer.exists():
                return {"failed": f"{ending}:\n{log.read_text(errors='replace')[-1500:]}"}
            outcome = json.loads(answer.read_text())
        if "missing" in outcome:
            return {"absent": f"missing: there is no module {outcome['missing']}. To add it: {peer.install}"}
        return outcome

    def _run(self, command: list[str], environment: dict[str, str], log: Path) -> str:
        try:
            with log.open("w") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                done = subprocess.run(command, env=environment, timeout=self._patience_s, **streams)
            return f"status {done.returncode}"
        except subprocess.TimeoutExpired:
            return f"no result in {self._patience_s:.0f} s"
        except OSError as error:
            return str(error)
        finally:
            end_descendants()

    def best_setting(self, peer: Peer) -> Setting:
        if len(peer.settings) == 1:
            return peer.settings[0]
        laps = {
            f"{peer.title} {setting}": lambda setting=setting: self.lap(peer, setting)
            for setting in peer.settings
        }
        outcomes = take_turns(laps, _TUNING_ROUNDS).values()
        rates = [max(each.get("figures", {}).get("images_per_s", 0) for each in tried) for tried in outcomes]
        return peer.settings[rates.index(max(rates))]


def _environment(peer: Peer, scratch: str) -> dict[str, str]:
    """With no address of a service or a cluster, whose work would be done on other cores."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in ("FEEDLINE_ADDRESS", "PYTHONDONTWRITEBYTECODE") and not name.startswith("RAY_")
    }
    path = filter(None, [str(Path(__file__).parent.parent), kept.get("PYTHONPATH")])
    return kept | peer.environment | {"TMPDIR": scratch, "PYTHONPATH": os.pathsep.join(path)}


def take_turns(laps: dict[str, Callable[[], Outcome]], rounds: int) -> dict[str, list[Outcome]]:
    """Each round starts further along, and every other one runs backwards. One with no figures drops out."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in laps}
    names = list(laps)
    for number in range(rounds):
        start = number * len(names) // rounds
        for name in (names[start:] + names[:start])[:: -1 if number % 2 else 1]:
            if all("figures" in earlier for earlier in outcomes[name]):
                outcomes[name].append(outcome := laps[name]())
                print(f"Round {number + 1}, {name}: {_summary(outcome)}", file=sys.stderr, flush=True)
    return outcomes


def _summary(outcome: Outcome) -> str:
    if "figures" in outcome:
        return "{images_per_s:,.0f} images/s, {cpu_ms_per_image:.2f} CPU ms/image".format(
            **outcome["figures"]
        )
    return outcome.get("absent") or f"failed: {outcome['failed'].strip().splitlines()[-1]}"
