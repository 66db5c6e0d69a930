import asyncio
import shutil
import ssl
import subprocess
import threading
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from storage_servers import web_server

from feedline.sources import direct, direct_connection
from feedline.sources.direct import DirectReader
from feedline.sources.direct_connection import Connection

HEAD = b"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 5-10/99\r\nContent-Length: 6\r\n\r\n"
BODY = b"ab\r\n\r\n"


def answer(reply, span=(5, 6), step=10**6):
    """What a connection makes of `reply`, arriving `step` bytes at a time, and whether it stays open."""
    connection, replies = Connection(bytearray(20_000)), []
    connection.connection_made(mock.Mock())
    connection.ask(b"", span, replies.append)
    while reply and connection.is_open:
        room = connection.get_buffer(-1)
        count = min(step, len(room), len(reply))
        room[:count], reply = reply[:count], reply[count:]
        connection.buffer_updated(count)
    if not replies:
        connection.connection_lost(None)
    [only] = replies
    return only, connection.is_open


@pytest.mark.parametrize("step", [1, 7, 10**6])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (HEAD + BODY, (BODY, True)),
        (HEAD.upper() + BODY, (BODY, True)),
        (HEAD + BODY + b"more", (BODY, False)),
        (HEAD.replace(b"1.1", b"1.0") + BODY, (BODY, False)),
        (HEAD[:-2] + b"Connection: close\r\n\r\n" + BODY, (BODY, False)),
        (HEAD + BODY[:-1], (0, False)),
        (HEAD.replace(b"5-10", b"0-5") + BODY, (206, False)),
        (HEAD.replace(b": 6", b": 5") + BODY, (206, False)),
        (HEAD[:-2] + b"Transfer-Encoding: chunked\r\n\r\n" + BODY, (206, False)),
        (HEAD.replace(b"206", b"200") + BODY, (200, False)),
        (b"x" * 17000, (0, False)),
    ],
    ids=lambda value: "",
)
def test_only_the_bytes_asked_for_are_taken(reply, expected, step):
    assert answer(reply, step=step) == expected


def test_a_whole_file_may_outgrow_the_buffer():
    body = bytes(range(256)) * 200
    assert answer(b"HTTP/1.1 200 OK\r\nContent-Length: 51200\r\n\r\n" + body, None, 5000) == (body, True)


def test_only_silence_times_out(monkeypatch):
    clock = mock.Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr(direct, "time", clock)
    monkeypatch.setattr(direct_connection, "time", clock)

    async def exchange():
        reader, answers = DirectReader({}, 1, 60), []
        connection = Connection(bytearray(1))
        connection.connection_made(mock.Mock())
        with (
            mock.patch.object(reader, "_reused", return_value=connection),
            mock.patch.object(asyncio.get_running_loop(), "call_later") as call_later,
        ):
            reader.ask("http://127.0.0.1/file", (5, 6), answers.append)
            for now, has_news in [(61, True), (122, True), (181, False), (183, False)]:
                assert not answers
                clock.monotonic.return_value = now
                if has_news:
                    connection.buffer_updated(1)
                call_later.call_args.args[1]()
        return answers

    assert [type(each) for each in asyncio.run(exchange())] == [TimeoutError]


def test_requests_beyond_the_limit_wait_their_turn_on_the_same_connections(tmp_path):
    (tmp_path / "file").write_bytes(data := bytes(range(200)))
    ports = set()

    async def read(url):
        reader = DirectReader({}, 3, 60)
        bodies = await asyncio.gather(*(reader.get(url, (start, 10)) for start in range(0, 200, 10)))
        reader.close_idle()
        return b"".join(bodies)

    with web_server(tmp_path) as server:
        server.interfere = lambda request: ports.add(request.client_address)
        assert asyncio.run(read(f"{server.url}/file")) == data
    assert len(ports) == 3


def test_a_lent_place_is_one_less_until_it_comes_back(tmp_path):
    (tmp_path / "file").write_bytes(b"data")

    async def borrow(reader):
        async with reader.lend_place():
            pass

    async def read(url):
        reader, answers = DirectReader({}, 1, 60), []
        async with reader.lend_place():
            reader.ask(url, None, answers.append)
            borrower = asyncio.ensure_future(borrow(reader))
            await asyncio.sleep(0)
            assert not reader._connecting and borrower.cancel()
        answers.append(await reader.get(url, None))
        reader.close_idle()
        return answers, reader._places

    with web_server(tmp_path) as server:
        assert asyncio.run(read(f"{server.url}/file")) == ([b"data"] * 2, 1)


def test_one_odd_answer_among_the_first_does_not_end_the_short_cut(tmp_path):
    (tmp_path / "file").write_bytes(b"data")

    async def read(url):
        reader, refused = DirectReader({}, 2, 60), threading.Event()
        server.interfere = lambda request: 403 if "odd" in request.path else refused.wait(60) and None
        plain = asyncio.ensure_future(reader.get(url, None))
        answers = [await reader.get(f"{url}?odd", None)]
        refused.set()
        answers += [await plain, await reader.get(url, None)]
        reader.close_idle()
        return answers

    with web_server(tmp_path) as server:
        assert asyncio.run(read(f"{server.url}/file")) == [None, b"data", b"data"]


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.lists(st.tuples(st.integers(0, len(HEAD) - 5), st.binary(max_size=3)), max_size=3), st.integers(1, 99)
)
def test_no_damage_to_a_head_hangs_or_gives_a_body_of_another_size(changes, step):
    head = bytearray(HEAD)
    for place, value in changes:
        head[place : place + 1] = value
    outcome, _ = answer(bytes(head) + BODY, step=step)
    assert isinstance(outcome, int) or len(outcome) == len(BODY)


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_https_is_read_only_from_a_server_with_a_trusted_certificate(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    (tmp_path / "file").write_bytes(data := bytes(range(256)) * 2000)

    async def read(url):
        reader = DirectReader({}, 1, 60)
        bodies = [await reader.get(url, span) for span in [(3, 300_000), None, (0, 1)]]
        reader.close_idle()
        return bodies

    with web_server(tmp_path, tls) as server:
        url = server.url.replace("http", "https") + "/file"
        assert asyncio.run(read(url)) == [None] * 3 and not server.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert asyncio.run(read(url)) == [data[3:300_003], data, data[:1]]
