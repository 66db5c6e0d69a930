"""What `loader.stats()` says of the latest epoch: where the time went, what limits it, and what failed."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field
from typing import Any

from ..protocol.messages import BadSample, Report
from .traces import TraceLog
from .transport.run import Arrival

log = logging.getLogger("feedline")

TOLERATED_ERRORS = 50  # Allowed whatever their share, as a few bad samples may come early or together.
_LEAST_LENGTH = 500  # A smaller dataset is allowed as many bad samples as one of this length.
_NAMED_ERRORS = 10_000
_LOGGED_ERRORS = 10
_NEGLIGIBLE_WAIT = 0.05

_STAGES = ("storage", "load", "collate", "batch_transform", "encode", "network", "gpu", "finish")
_WORKER_ADVICE = {
    "load": "Most of their time goes on loading samples: loader.explain() says how the dataset is run.",
    "collate": "Most of their time goes on the collate function.",
    "batch_transform": "Most of their time goes on batch_transform.",
    "encode": "Most of their time goes on pickling batches: return arrays, not many small objects.",
}
_STREAM_ADVICE = "Most of their time goes on the stream's own code."


class Stats(dict[str, Any]):
    """One epoch's figures, as a JSON-safe dict. Printing it gives a short summary."""

    def __str__(self) -> str:
        if not self["batches"]:
            return str(self["advice"])
        stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self["stage_s"].items())
        lines = [
            f"Epoch {self['epoch']}: {self['batches']:,} batches, {self['samples_per_s']:,.0f} samples/s.",
            f"The trainer waited {self['waited_s']:.2f} s, of which {self['first_batch_s']:.2f} s for the "
            f"first batch, and worked {self['trainer_s']:.2f} s.",
            f"Seconds in each stage, over all workers: {stages}.",
            f"The limit: {self['verdict']}. {self['advice']}",
        ]
        if self["gpu_decoded"] or self["cpu_decoded"]:
            lines.append(
                f"Decoded on the GPU: {self['gpu_decoded']:,}. Left to the CPU: {self['cpu_decoded']:,}."
            )
        if failed := self["skipped"] + self["replaced"]:
            lines.append(f"Bad samples {'skipped' if self['skipped'] else 'replaced'}: {failed:,}.")
            lines += [f"  {bad['sample']}: {bad['error']}" for bad in self["bad_samples"][:_LOGGED_ERRORS]]
        return "\n".join(lines)


@dataclass(eq=False)
class Meter:
    """Collects one epoch's figures. The iterator calls `count` for each batch that it is about to yield."""

    epoch: int | None = None
    on_error: str = "raise"
    max_error_share: float = 1
    dataset_length: int | None = None
    stream: bool = False
    traces: TraceLog = field(default_factory=TraceLog)  # The loader's, which outlasts the epoch.
    takes_cache: bool = True  # Whether the loader has the keyword `cache`. One that was adopted does not.

    def __post_init__(self) -> None:
        self._latest = Report()
        self._began_at = self._yielded_at = time.perf_counter()
        self._batches = self._samples = self._failed = self._retried = self._hedged = self._cache_hits = 0
        self._gpu_decoded = self._cpu_decoded = 0
        self._first_batch_s = self._later_waits_s = self._trainer_s = 0.0
        self._stage_s = dict.fromkeys(_STAGES, 0.0)
        self._bad_samples: list[BadSample] = []
        self._pools: dict[str, int] = {}
        self._requests = self._traced_request = 0

    def count_request(self) -> bool:
        """Note that a batch is being asked for. Returns whether to trace it, which is done one at a time."""
        self._requests += 1
        if self._batches < self._traced_request or not self.traces.is_due(is_warm=self._batches > 0):
            return False
        self._traced_request = self._requests
        return True

    def count(self, asked_at: float, report: Report, arrival: Arrival | None = None) -> None:
        """`asked_at` is `time.perf_counter()` when the trainer asked. Raises if too many have failed."""
        now, stage_s = time.perf_counter(), self._stage_s
        if self._batches:
            self._later_waits_s += now - asked_at
            self._trainer_s += asked_at - self._yielded_at
        else:
            self._first_batch_s = now - asked_at
        self._yielded_at = now
        self._latest = report
        self.traces.add(report, self.epoch, is_warm=self._batches > 0)
        self._batches += 1
        self._samples += report.samples
        self._cache_hits += report.cache_hits
        self._gpu_decoded += report.gpu_decoded
        self._cpu_decoded += report.cpu_decoded
        stage_s["storage"] += report.storage_s
        stage_s["load"] += report.load_s
        stage_s["collate"] += report.collate_s
        stage_s["batch_transform"] += report.batch_transform_s
        if arrival is not None:
            stage_s["encode"] += report.encode_s
            stage_s["network"] += arrival.transfer_s
            stage_s["gpu"] += arrival.gpu_s
            stage_s["finish"] += arrival.finish_s
            self._retried += arrival.retried
            self._hedged += arrival.hedged
            self._pools[arrival.pool] = self._pools.get(arrival.pool, 0) + 1
        if report.bad_samples:
            self._count_bad(report.bad_samples)

    def _count_bad(self, bad_samples: tuple[BadSample, ...]) -> None:
        for bad in bad_samples:
            self._failed += 1
            if self._failed <= _LOGGED_ERRORS:
                more = ". loader.stats() names any further ones" * (self._failed == _LOGGED_ERRORS)
                log.warning("on_error=%r passed over %s: %s%s", self.on_error, bad.sample, bad.error, more)
            if self._failed <= _NAMED_ERRORS:
                self._bad_samples.append(bad)
        tolerated = min(TOLERATED_ERRORS, self.max_error_share * max(self.dataset_length or 0, _LEAST_LENGTH))
        if self._failed > max(tolerated, self.max_error_share * self._samples):
            raise RuntimeError(
                f"{self._failed:,} of this epoch's {self._samples:,} samples so far have failed, which is "
                f"over max_error_share={self.max_error_share:g}. Check the data, or raise that limit. "
                f"loader.stats() names them; the last was {bad.sample}: {bad.error}"
            )

    def stats(self) -> Stats:
        verdict, advice = self._judge()
        return Stats(
            epoch=self.epoch,
            batches=self._batches,
            samples=self._samples,
            samples_per_s=self._samples / (self._yielded_at - self._began_at) if self._batches else 0.0,
            waited_s=self._first_batch_s + self._later_waits_s,
            first_batch_s=self._first_batch_s,
            trainer_s=self._trainer_s,
            stage_s=dict(self._stage_s),
            verdict=verdict,
            advice=advice,
            skipped=self._failed if self.on_error == "skip" else 0,
            replaced=self._failed if self.on_error == "replace" else 0,
            bad_samples=[{"sample": bad.sample, "error": bad.error} for bad in self._bad_samples],
            retried=self._retried,
            hedged=self._hedged,
            cache_hits=self._cache_hits,
            gpu_decoded=self._gpu_decoded,
            cpu_decoded=self._cpu_decoded,
            pools=dict(self._pools),
        )

    def _judge(self) -> tuple[str | None, str]:
        """What limits the pace, and advice. The wait for the first batch is start-up, and is ignored."""
        if self._batches < 2:
            return None, "Too few batches have been loaded to tell what the limit is."
        stage_s, waited_s = self._stage_s, self._later_waits_s
        if waited_s <= _NEGLIGIBLE_WAIT * (waited_s + self._trainer_s):
            return "trainer", "Batches are ready before it asks, so faster loading would gain nothing."
        # A slow link makes batches queue for it, so its time soon outgrows the time to make them.
        shares = {
            "workers": sum(stage_s[stage] for stage in _WORKER_ADVICE),
            "storage": stage_s["storage"],
            "network": stage_s["network"],
        }
        if stage_s["gpu"] > waited_s / 2:
            return "gpu", (
                "The time goes on the GPU stage in the trainer's process, so more workers would not help. "
                "It includes batch_transform, and the copy back to the host of batches that leave the GPU."
            )
        if stage_s["finish"] > max(*shares.values(), waited_s / 2):
            return "trainer", "Its own process is busy unpacking batches: return arrays, not many objects."
        verdict = max(shares, key=shares.__getitem__)
        if verdict == "storage":
            return verdict, (
                "Loading mostly waits, for reads or whatever else the dataset sleeps on. "
                f"{self._cache_advice()}{self._more_workers()} That keeps more reads in flight."
            )
        if verdict == "network":
            return verdict, (
                "Batches take longer to arrive than to make. Run a pool on the trainer's machine, "
                "or send fewer bytes, and convert them in the trainer."
            )
        stage = max(_WORKER_ADVICE, key=stage_s.__getitem__)
        advice = _STREAM_ADVICE if self.stream and stage == "load" else _WORKER_ADVICE[stage]
        return verdict, f"{self._more_workers()} {advice}"

    def _cache_advice(self) -> str:
        if not self._latest.cache:
            could_cache = self.takes_cache and self._latest.cacheable
            return "Use cache='encoded' or faster storage. " if could_cache else "Use faster storage. "
        if self._cache_hits:
            return "The cache lacks some files: if that is so in later epochs too, raise cache_bytes. "
        return "The cache is still being filled. "

    def _more_workers(self) -> str:
        if self.stream:  # Each worker reads a copy, and a service gives it no more than num_workers.
            return "Raise num_workers, if the stream divides its items among the workers."
        return "Add workers." if self._pools else "There are no workers: set num_workers."
