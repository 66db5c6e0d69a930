"""A service's numbers, as Prometheus reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...protocol import messages as m
from ...system.device_names import CPU, CUDA
from .rates import Rates
from .text import printable_name

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Series(NamedTuple):
    """One metric, with the field of a status message that it reports."""

    name: str  # A counter's name ends in _total.
    field: str
    meaning: str


_SERVICE = (
    _Series("uptime_seconds", "uptime_s", "Time since the dispatcher started."),
    _Series("batches_total", "batches", "Batches made."),
    _Series("retries_total", "retries", "Tasks given out again after a loss."),
    _Series("hedges_total", "hedges", "Slow tasks that were given to another worker too."),
    _Series("relayed_bytes_total", "relayed_bytes", "Bytes that passed through the dispatcher."),
    _Series("pools_lost_total", "pools_lost", "Pools that went without draining."),
)
_DEVICE = (
    _Series("pools", "pools", "Pools that are not draining."),
    _Series("workers", "workers", "Workers of pools that are not draining."),
    _Series("trainers", "trainers", "Connected loaders."),
    _Series("busy_ratio", "busy_ratio", "The share of workers' recent time that went to tasks."),
    _Series("wait_ratio", "wait_ratio", "The largest share of its recent time that a trainer waited."),
    _Series("starvation_ratio", "starvation_ratio", "The wait ratio if workers are busy or absent, else 0."),
)
_POOL = (
    _Series("workers", "workers", "Tasks that the pool may run at once."),
    _Series("busy_workers", "busy", "Tasks that are running."),
    _Series("leased_tasks", "leased", "Tasks that are running or waiting at the pool."),
    _Series("draining", "draining", "1 if the pool is finishing its tasks before it stops."),
    _Series("batches_total", "batches", "Batches made."),
    _Series("busy_seconds_total", "busy_s", "Workers' time on tasks."),
    _Series("sent_bytes_total", "sent_bytes", "Bytes of batches handed to trainers."),
    _Series("retries_total", "retries", "Tasks whose worker died."),
)
_TRAINER = (
    _Series("queued_tasks", "queued", "Tasks that no pool has yet."),
    _Series("leased_tasks", "leased", "Tasks that a pool has."),
    _Series("batches_total", "batches", "Batches made."),
    _Series("wait_seconds_total", "waited_s", "Time that the trainer waited for batches."),
    _Series("received_bytes_total", "received_bytes", "Bytes of batches received."),
    _Series("retries_total", "retries", "Tasks given out again after a loss."),
    _Series("hedges_total", "hedges", "Slow tasks that were given to another worker too."),
)


def of_dispatcher(status: m.Status, rates: Rates) -> Iterator[Metric]:
    yield from _families("feedline", _SERVICE, [], [([], status)])
    # Both kinds, always: an autoscaler does nothing while its metric is missing.
    loads = [([kind], rates.load(kind)) for kind in (CPU, CUDA)]
    yield from _families("feedline", _DEVICE, ["device"], loads)
    yield from _of_pools("feedline_pool", status.pools)
    rows = [([each.name, each.id, each.tenant, each.device], each) for each in status.trainers]
    yield from _families("feedline_trainer", _TRAINER, ["trainer", "id", "tenant", "device"], rows)


def of_own_pool(pool: m.PoolStatus, *, joined: bool) -> Iterator[Metric]:
    """The metrics of this process's pool. Their names differ, so that a sum counts each pool once."""
    yield from _of_pools("feedline_local_pool", [pool])
    yield GaugeMetricFamily("feedline_local_pool_joined", "1 if a dispatcher knows the pool.", value=joined)


def _of_pools(prefix: str, pools: Sequence[m.PoolStatus]) -> Iterator[Metric]:
    rows = [([pool.name, pool.id, pool.device], pool) for pool in pools]
    return _families(prefix, _POOL, ["pool", "id", "device"], rows)


def _families(
    prefix: str, series: Iterable[_Series], labels: list[str], rows: Sequence[tuple[list[str], object]]
) -> Iterator[Metric]:
    labelled = [([printable_name(value) for value in values], row) for values, row in rows]
    for name, field, meaning in series:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"{prefix}_{name}", meaning, labels=labels)
        for values, row in labelled:
            family.add_metric(values, getattr(row, field))
        yield family


class _Snapshot(NamedTuple):
    """A Prometheus collector of metrics that have already been read."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(families: Iterable[Metric]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(families))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
