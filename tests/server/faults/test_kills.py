"""Each part is killed with a batch half made, and the epoch's bytes stay those of an undisturbed one."""

import contextlib
import os
import signal

import pytest
from cluster import eventually, is_gone
from gated_epoch import GatedEpoch, KeepsAFileOpen, Trainer, enlarge_some, lineage, undisturbed
from puppet import Puppet


def kill_in_turn(epoch, parts):
    for part in parts:
        epoch.advance()
        worker = epoch.held_worker()
        lineage(worker)[part].kill()
        eventually(lambda worker=worker: is_gone(worker))


@pytest.mark.parametrize(("kind", "transport"), [("map", "auto"), ("map", "relay"), ("stream", "tcp")])
def test_no_death_in_a_service_changes_a_byte(cluster, tmp_path, monkeypatch, kind, transport):
    expected = undisturbed(kind, enlarge_some)
    monkeypatch.setenv("FEEDLINE_TRANSPORT", transport)
    dispatcher = cluster.serve(workers=0)
    cluster.add_pool(workers=2)
    epoch = GatedEpoch(
        Trainer(), tmp_path, kind=kind, transform=enlarge_some, num_workers=2, **cluster.arguments
    )
    kill_in_turn(epoch, ["worker", "template", "pool"])
    pool = cluster.add_pool(workers=2)
    kill_in_turn(epoch, ["importer"])

    epoch.advance()
    epoch.held_worker()
    dispatcher.kill()
    dispatcher.wait()
    dispatcher = cluster.serve(workers=0)

    epoch.advance()
    epoch.held_worker()
    for process in (dispatcher, pool):
        process.kill()
        process.wait()
    cluster.serve(workers=2)
    assert epoch.finish() == expected


@pytest.mark.parametrize("kind", ["map", "unseeded", "stream"])
def test_no_death_among_the_trainers_forks_changes_a_byte(tmp_path, kind):
    expected = undisturbed(kind)
    epoch = GatedEpoch(Trainer(), tmp_path, kind=kind, num_workers=2)
    kill_in_turn(epoch, ["worker", "template", "pool", "worker"])
    assert epoch.finish() == expected


@pytest.mark.parametrize("kind", ["map", "match_torch"])
def test_no_death_in_a_private_pool_of_fresh_processes_changes_a_byte(tmp_path, kind):
    expected = undisturbed(kind)
    epoch = GatedEpoch(Trainer(), tmp_path, kind=kind, num_workers=2, multiprocessing_context="spawn")
    kill_in_turn(epoch, ["worker", "template", "pool", "importer"])
    assert epoch.finish() == expected


def test_workers_are_forked_again_once_their_importer_is_replaced(tmp_path):
    epoch = GatedEpoch(
        Trainer(), tmp_path, transform=KeepsAFileOpen(), num_workers=1, multiprocessing_context="spawn"
    )
    for _ in range(2):
        epoch.advance()
        worker = epoch.held_worker()
        assert worker.parent().parent() == lineage(worker)["pool"]
        worker.parent().kill()
        eventually(lambda worker=worker: is_gone(worker))
    assert epoch.finish() == undisturbed()


def test_draws_from_torchs_generator_are_made_again_too(tmp_path):
    from torch_noise import add_torch_noise

    epoch = GatedEpoch(Trainer(), tmp_path, transform=add_torch_noise, num_workers=2)
    kill_in_turn(epoch, ["worker"])
    assert epoch.finish() == undisturbed(transform=add_torch_noise)


def test_a_terminated_pool_finishes_its_batches_before_it_leaves(cluster, tmp_path):
    cluster.serve(workers=0)
    leaving = cluster.add_pool()
    epoch = GatedEpoch(Trainer(), tmp_path, **cluster.arguments)
    epoch.advance()
    worker = epoch.held_worker()
    leaving.send_signal(signal.SIGTERM)
    eventually(lambda: cluster.status().pools[0].draining)
    assert not is_gone(worker)

    epoch.open_next_segment()
    assert leaving.wait(60) == 0
    epoch.trainer.take(1)  # With no pool left, only the one that drained can have made it.
    status = cluster.status()
    assert (status.retries, status.pools_lost) == (0, 0)
    cluster.add_pool()
    assert epoch.finish() == undisturbed()


def shared_memory_of(process):
    folder, links = f"/proc/{process.pid}/fd", []
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            links.append(os.readlink(f"{folder}/{name}"))
    return [link for link in links if "memfd:" in link]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="reads /proc")
def test_a_killed_trainer_gives_its_worker_to_another_and_its_slots_back(cluster, tmp_path):
    server = cluster.serve(workers=1)
    doomed = GatedEpoch(Puppet(cluster, Trainer), tmp_path / "doomed", **cluster.arguments)
    doomed.advance()
    worker = doomed.held_worker()
    assert any("batch" in name for name in shared_memory_of(server))
    living = GatedEpoch(Trainer(), tmp_path / "living", **cluster.arguments)
    doomed.trainer.process.kill()
    assert living.finish() == undisturbed()
    eventually(lambda: is_gone(worker) and not any("batch" in name for name in shared_memory_of(server)))
