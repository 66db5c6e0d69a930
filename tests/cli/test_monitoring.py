"""Metrics, health, logs and `top`, of real processes."""

import contextlib
import http.client
import json
import os
import pty
import select
import signal
import socket
import termios
from urllib.parse import urlsplit

import psutil
import pytest
from cluster import FEEDLINE, Cluster, eventually
from prometheus_client.parser import text_string_to_metric_families

from feedline import DataLoader
from feedline.cli.service import _metrics_address
from feedline.protocol.addresses import Address
from feedline.protocol.keys import write_new_key
from feedline.server.monitoring.http import MAX_CONNECTIONS

FORGERY = b'{"event": "forged"}\x1b[2J\xff'


class Site:
    def __init__(self, cluster, process):
        url = urlsplit(cluster.await_line(process, r"metrics at (\S+/metrics)")[1])
        self.address = url.hostname, url.port

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def total(self, name):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


class Loud:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        os.write(1 + index % 2, FORGERY + b"\n")
        return index


class Held:
    """Its sample waits for the file `gate`."""

    def __init__(self, folder):
        self.gate, self.begun = folder / "gate", folder / "begun"

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.begun.touch()
        eventually(self.gate.exists)
        return 7


def events(process):
    return [json.loads(line) for line in process.log.read_text().splitlines()]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("watched")) as cluster:
        cluster.server = cluster.serve("--metrics=0", workers=0)
        cluster.site = Site(cluster, cluster.server)
        yield cluster


def test_an_epoch_shows_in_the_metrics_and_in_a_log_of_json_alone(watched):
    pool = watched.add_pool("--metrics=0", "--log-format=json")
    site, own = watched.site, Site(watched, pool)
    assert own.get("/readyz") == (200, "ok\n")
    with DataLoader(Loud(), **watched.arguments) as loader:
        list(loader)
        eventually(lambda: site.total("feedline_trainer_batches_total") == 5)
        for name in (
            "trainer_wait_seconds",
            "trainer_received_bytes",
            "pool_busy_seconds",
            "pool_sent_bytes",
        ):
            eventually(lambda name=name: site.total(f"feedline_{name}_total") > 0)
    assert site.total("feedline_batches_total") == own.total("feedline_local_pool_batches_total") == 5
    pool.terminate()
    assert pool.wait() == 0
    printed = [(each["stream"], each["message"]) for each in events(pool) if each["event"] == "output"]
    text = FORGERY.decode(errors="backslashreplace")
    assert sorted(printed) == [("stderr", text)] * 2 + [("stdout", text)] * 3
    assert "\x1b" not in pool.log.read_text()


def test_a_dispatcher_is_ready_without_pools_and_listens_on_loopback_only(watched):
    assert watched.site.get("/readyz")[0] == watched.site.get("/healthz?verbose")[0] == 200
    listening = [each for each in watched.server.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"] * 2


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"HEAD /metrics HTTP/1.0\n\n", b"200"),
        (b"GET /\xff HTTP/1.1\r\n\r\n", b"404"),
        (b"POST /metrics HTTP/1.1\r\n\r\n", b"405"),
        (b"hello\n\n", b"400"),
        (b"G" * ((16 << 10) + 1), b"431"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_an_odd_request_gets_its_answer(watched, request_bytes, status):
    with socket.create_connection(watched.site.address) as connection, connection.makefile("rb") as reply:
        connection.sendall(request_bytes)
        answer = reply.read()
    assert answer.split()[1] == status
    assert answer.endswith(b"\r\n\r\n") == request_bytes.startswith(b"HEAD")


def test_idle_connections_do_not_keep_a_probe_out(watched):
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(watched.site.address))
            for _ in range(MAX_CONNECTIONS + 8)
        ]
        assert watched.site.get("/healthz")[0] == 200
        closed = (
            select.poll()
        )  # Nothing is sent on these, so one is readable only if the server has closed it.
        for oldest in idle[:8]:
            closed.register(oldest, select.POLLIN)
        assert len(closed.poll(0)) == 8


def test_a_failure_to_start_is_json_too(watched):
    taken = f"--metrics={watched.site.address[1]}"
    process = watched.start([*FEEDLINE, "worker", watched.address, taken, "--log-format=json"])
    assert process.wait() == 1
    (failure,) = events(process)
    assert (failure["level"], failure["event"]) == ("error", "failed")
    assert "in use" in failure["message"]


@pytest.mark.parametrize(
    ("text", "host"),
    [("9", "127.0.0.1"), (":9", "127.0.0.1"), ("0.0.0.0:9", "0.0.0.0"), ("[::1]:9", "[::1]")],
)
def test_metrics_leave_loopback_only_when_told(text, host):
    assert _metrics_address(text) == Address(host, 9)


@pytest.mark.parametrize("text", ["host", "0.0.0.0", "70000", "http://host:9"])
def test_a_wrong_address_for_metrics_is_explained(text):
    with pytest.raises(ValueError, match="PORT or HOST:PORT"):
        _metrics_address(text)


@pytest.mark.parametrize("ending", ["its work", "a second signal", "the timeout"])
def test_a_terminated_pool_is_unready_but_alive_until(ending, watched, tmp_path):
    pool = watched.add_pool("--metrics=0", f"--drain-timeout={0.1 if ending == 'the timeout' else 600}")
    site, dataset = Site(watched, pool), Held(tmp_path)
    with DataLoader(dataset, **watched.arguments) as loader:
        batches = iter(loader)
        eventually(dataset.begun.exists)
        pool.terminate()
        if ending != "the timeout":
            eventually(lambda: site.get("/readyz") == (503, "draining\n"))
            assert site.get("/healthz")[0] == 200
        if ending == "its work":
            dataset.gate.touch()
            assert next(batches).tolist() == [7]
        elif ending == "a second signal":
            pool.terminate()
        assert pool.wait() == 0
    log = pool.log.read_text()
    assert ("drained" in log, "unfinished" in log) == (ending == "its work", ending == "the timeout")


def test_a_pool_may_start_before_its_dispatcher_and_is_ready_once_it_has_joined(cluster):
    write_new_key(cluster.key_file)
    server = cluster.serve(workers=0)
    server.suspend()
    flags = "--workers=1", "--metrics=0", "--join-timeout=600", f"--key-file={cluster.key_file}"
    pool = cluster.start([*FEEDLINE, "worker", cluster.address, *flags])
    site = Site(cluster, pool)
    cluster.await_line(pool, "trying again")
    assert (site.get("/healthz")[0], site.get("/readyz")) == (200, (503, "no dispatcher\n"))
    server.resume()
    eventually(lambda: site.get("/readyz")[0] == 200)


@pytest.mark.parametrize("leave", [b"q", signal.SIGTERM], ids=["q", "SIGTERM"])
def test_top_redraws_a_terminal_and_puts_it_back(watched, leave):
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as keyboard, open(theirs, "r+b", buffering=0) as terminal:
        before, seen = termios.tcgetattr(terminal), bytearray()
        command = [*FEEDLINE, "top", watched.address, "--interval=0.1", f"--key-file={watched.key_file}"]
        top = psutil.Popen(command, stdin=terminal, stdout=terminal, env=os.environ | {"TERM": "xterm"})
        os.set_blocking(ours, False)

        def shows(text, times=1):
            seen.extend(keyboard.read(1 << 16) or b"")
            return seen.count(text) >= times

        try:
            eventually(lambda: shows(b"No trainers", times=2))
            keyboard.write(leave) if leave == b"q" else top.send_signal(leave)
            eventually(lambda: shows(b"\x1b[?1049l"))  # Back from the alternate screen.
            assert (top.wait(), termios.tcgetattr(terminal)) == (0, before)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                top.kill()


def test_top_outlasts_its_dispatcher(cluster):
    server = cluster.serve(workers=0)
    top = cluster.start(
        [*FEEDLINE, "top", cluster.address, "--interval=0.1", f"--key-file={cluster.key_file}"]
    )
    cluster.await_line(top, "Feedline at")
    server.kill()
    cluster.await_line(top, "Trying again")
    cluster.serve(workers=1)
    cluster.await_line(top, "no trainer waits")


def test_top_prints_plain_updates_into_a_file(watched):
    flags = "--updates=2", "--interval=0.1", f"--key-file={watched.key_file}"
    top = watched.start([*FEEDLINE, "top", watched.address, *flags])
    assert top.wait() == 0
    assert (top.log.read_text().count("Feedline at"), "\x1b" in top.log.read_text()) == (2, False)
