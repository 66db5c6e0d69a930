import socket
import subprocess
from contextlib import closing

import numpy as np
import psutil
import pytest
import zmq
from cluster import FEEDLINE, eventually
from service_datasets import Blocks, labels_of

from feedline import DataLoader, ServiceError
from feedline.protocol import connection, limits, wire
from feedline.protocol import messages as m
from feedline.protocol.keys import Key, find_key, write_new_key


def first_batch(**arguments):
    with DataLoader(Blocks(4), **arguments) as loader:
        return labels_of([next(iter(loader))])


def dial_and_ask(stranger, process, address):
    """Dial once, with the server held until the question is queued. After a refusal, `send` would block."""
    stranger.linger = 0
    stranger.reconnect_ivl = -1  # Only so many refusals are logged in a minute.
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    stranger.connect(address)
    stranger.send(wire.encode(m.StatusRequest()))
    process.resume()


@pytest.fixture
def unused_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved


def test_no_server_is_said_even_with_no_key(unused_port):
    address = f"tcp://127.0.0.1:{unused_port.getsockname()[1]}"
    commands = [
        subprocess.Popen([*FEEDLINE, command, address], stderr=subprocess.PIPE, text=True)
        for command in ("status", "worker")
    ]
    with pytest.raises(ServiceError, match=f"no Feedline server at {address}.*feedline serve"):
        first_batch(address=address)
    for command in commands:
        assert command.communicate()[1].startswith(f"feedline: no Feedline server at {address}")
        assert command.returncode == 1


def test_a_port_that_is_silent_is_told_from_one_that_is_closed(unused_port):
    unused_port.listen()
    endpoint = f"tcp://127.0.0.1:{unused_port.getsockname()[1]}"
    with (
        zmq.Context() as context,
        closing(connection.Connection(context, endpoint, Key.generate(), timeout_s=2)) as dialled,
        pytest.raises(ServiceError, match="not a Feedline server"),
    ):
        dialled.ask(m.StatusRequest())


def test_a_server_without_encryption_is_named_even_if_it_greets_before_the_first_message(unused_port):
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")  # That of ZeroMQ's protocol 3.1.
    unused_port.listen()
    endpoint = f"tcp://127.0.0.1:{unused_port.getsockname()[1]}"
    with (
        zmq.Context() as context,
        closing(connection.Connection(context, endpoint, Key.generate())) as dialled,
        unused_port.accept()[0] as server,
    ):
        server.sendall(greeting)
        eventually(lambda: not dialled.socket.poll(0, zmq.POLLOUT))
        with pytest.raises(ServiceError, match="check that the port is Feedline's"):
            dialled.ask(m.StatusRequest())


def test_a_wrong_key_is_named(service, tmp_path):
    write_new_key(tmp_path / "other")
    with pytest.raises(ServiceError, match=f"did not accept the key from {tmp_path / 'other'}"):
        first_batch(address=service["address"], key_file=tmp_path / "other")
    command = [*FEEDLINE, "worker", service["address"], "--key-file", tmp_path / "other"]
    assert "did not accept the key" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_missing_key_is_named(service, tmp_path):
    with pytest.raises(ServiceError, match=f"no key at {tmp_path / 'absent'}"):
        first_batch(address=service["address"], key_file=tmp_path / "absent")


def test_a_version_mismatch_names_both_versions(service, monkeypatch):
    theirs = wire.VERSION
    monkeypatch.setattr(wire, "VERSION", 99)
    with pytest.raises(ServiceError, match=f"version mismatch.*protocol {theirs} and this side speaks 99"):
        first_batch(**service)


def test_another_python_is_named(service, monkeypatch):
    monkeypatch.setattr("feedline.client.transport.dialling.python_version", lambda: "3.2")
    with pytest.raises(ServiceError, match=r"runs Python 3\.\d+ and the trainer 3\.2"):
        first_batch(**service)


def test_every_tcp_port_refuses_a_client_that_knows_only_the_public_key(cluster):
    processes = [cluster.serve(workers=1), cluster.add_pool()]
    listening = [
        (process, entry.laddr.port)
        for process in processes
        for entry in process.net_connections("tcp")
        if entry.status == "LISTEN"
    ]
    assert len(listening) == 3
    for process, port in listening:
        with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = find_key(cluster.key_file).curve_public
            with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
                dial_and_ask(stranger, process, f"tcp://127.0.0.1:{port}")
                assert refusals.poll(60_000)
            assert not stranger.poll(0)
        cluster.await_line(process, "wrong key")
    assert first_batch(**cluster.arguments) == [0]


def test_a_malformed_message_is_refused_and_service_goes_on(service):
    key = find_key(service["key_file"])
    with (
        zmq.Context() as context,
        closing(connection.Connection(context, service["address"], key)) as dialled,
    ):
        dialled.socket.send(b"\xc1")
        with pytest.raises(ServiceError, match="refused: not a Feedline message"):
            eventually(dialled.receive)
    assert first_batch(**service) == [0]


def test_refusals_are_logged_with_their_cause_and_never_with_the_key(cluster):
    server = cluster.serve(workers=1)
    key = find_key(cluster.key_file)
    with zmq.Context() as context:
        with context.socket(zmq.DEALER) as keyless:
            dial_and_ask(keyless, server, cluster.address)
            cluster.await_line(server, "refused a connection: no key")
            assert not keyless.poll(0)
        for data, cause in [
            (key.text().encode(), "not a Feedline message"),
            (b"\x91" * 100_000, "not a Feedline message"),
            (b"\x91\x63", "version mismatch"),
            (wire.encode(m.Done(1)), "unexpected Done message"),
            (bytes(limits.MAX_MESSAGE_BYTES + 1), "over the limit of 256 MiB"),
        ]:
            with closing(connection.Connection(context, cluster.address, key)) as dialled:
                dialled.socket.send(data, copy=False)
                with pytest.raises(ServiceError, match=cause):
                    eventually(dialled.receive)
            assert cause in server.log.read_text()
    assert first_batch(**cluster.arguments) == [0]
    assert key.secret.hex()[:16] not in server.log.read_text()


def test_a_key_given_as_a_files_name_is_not_repeated(service):
    text = service["key_file"].read_text().strip()
    with pytest.raises(ServiceError, match="the key itself") as raised:
        first_batch(address=service["address"], key_file=text)
    assert text not in str(raised.value)


def test_a_pool_refuses_a_job_over_the_limit_at_its_first_part(service):
    key = find_key(service["key_file"])
    with zmq.Context() as context:
        with closing(connection.Connection(context, service["address"], key)) as dispatcher:
            (pool,) = dispatcher.ask(m.Hello("session", "name")).pools
        with closing(connection.Connection(context, f"tcp://127.0.0.1:{pool.port}", key)) as dialled:
            dialled.send(m.Attach("session"))
            dialled.send(m.Part(limits.MAX_JOB_BYTES + 1), [b"\0"])
            with pytest.raises(ServiceError, match="over the limit of 256 GiB"):
                eventually(lambda: dialled.receive() and None)
    assert first_batch(**service) == [0]


def vast(_):
    return np.broadcast_to(np.uint8(0), limits.MAX_BATCH_BYTES + 1)


def nested(depths):
    value = None
    for _ in range(depths[0]):
        value = {"inner": value}
    return value


def test_a_batch_over_a_limit_is_refused_and_the_limit_named(on_workers):
    with pytest.raises(ValueError, match="over the limit of 16 GiB"):
        list(DataLoader([0], collate_fn=vast, **on_workers))
    batches = iter(DataLoader([100_000, 200], collate_fn=nested, **on_workers))
    with pytest.raises(ValueError, match=r"nested too deeply.*recursion limit \(1,000\)"):
        next(batches)
    assert next(batches) == nested([200])
