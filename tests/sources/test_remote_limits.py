"""What a store is asked when it throttles, redirects, refuses, falls silent, or has a file replaced."""

import asyncio
import collections
import itertools
import logging
import os
import pickle
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback
from email.utils import formatdate
from urllib.parse import parse_qs, urlsplit

import pytest
from cluster import run_script
from storage_servers import Answer, web_server
from stored_images import COUNT, IMAGES, LABELS, RECIPE, batches, contents, write_everything, write_records

from feedline import DataLoader
from feedline.sources import ImageFolder, RecordIO, TarShards
from feedline.sources.storage import pacing, remote_client, request_queue
from feedline.sources.storage.base import FileChangedError
from feedline.sources.storage.locations import locate
from feedline.sources.storage.remote_errors import HttpError, is_silence, permanent_error, wait_asked_s
from feedline.system.faults import is_samples_fault

pytest.importorskip("fsspec.implementations.http")
aiohttp = pytest.importorskip("aiohttp")
http_client = pytest.importorskip("feedline.sources.storage.http_client")

SECRET = "hush-hush"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_everything(tmp_path_factory.mktemp("stored"))


@pytest.fixture
def web(root):
    with web_server(root) as server:
        yield server


def _set_clients_aside():
    clients = remote_client.clients._by_identity
    for identity in list(clients):
        clients[object()] = clients.pop(identity)
    http_client._targets.clear()


@pytest.fixture(autouse=True)
def _new_clients():
    """A server may get an earlier one's port, and must not get its pace and redirects too."""
    _set_clients_aside()
    yield
    _set_clients_aside()


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(request_queue, "FIRST_PAUSE_S", 0)
    monkeypatch.setattr(pacing, "LEAST_RATE", 1e6)


def s3_options(server, **more):
    """For a plain server, which serves the bucket `folder` as S3 would, apart from listings."""
    pytest.importorskip("s3fs")
    place = {"endpoint_url": server.url, "region_name": "us-east-1"}
    return {"key": "test", "secret": "test", "client_kwargs": place, "config_kwargs": {"proxies": {}}, **more}


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """These libraries have hosts of their own, which they ask unless they are told otherwise."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    look_up, others = socket.getaddrinfo, []

    def look_up_loopback(host, *arguments, **options):
        if host not in ("localhost", "127.0.0.1"):
            others.append(host)
            raise ValueError(f"{host} is not on loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    yield
    assert not others


@pytest.fixture
def bucket(tmp_path):
    """A server with `a.rec` in the bucket `data`."""
    (tmp_path / "data").mkdir()
    write_records(tmp_path / "data/a.rec", LABELS)
    with web_server(tmp_path) as server:
        yield server


def open_records(server, scheme, **more):
    if scheme == "s3":
        return RecordIO("s3://data/a.rec", storage_options=s3_options(server, **more))
    return RecordIO(f"{server.url}/data/a.rec", storage_options=more)


class Hub:
    """Redirects each file to a signed URL on another server, as the Hugging Face Hub does."""

    def __init__(self, hub, store, *, signs_ranges=False):
        self.signature, self.signs_ranges, self.store = 0, signs_ranges, store
        hub.interfere, store.interfere = self.resolve, self.check

    def resolve(self, request):
        bound = f"&range={request.headers['Range']}" * bool(self.signs_ranges and request.headers["Range"])
        name = request.path.rpartition("/")[2]
        if not os.path.exists(request.translate_path(f"/{name}")):
            return 404
        return Answer(302, {"Location": f"{self.store.url}/{name}?sig={SECRET}%2F{self.signature}{bound}"})

    def check(self, request):
        [signed_range] = parse_qs(urlsplit(request.path).query).get("range", [request.headers["Range"]])
        is_current = f"sig={SECRET}%2F{self.signature}" in request.path
        return None if is_current and signed_range == request.headers["Range"] else 403


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_nothing_is_sent_until_retry_after_is_over(bucket, scheme):
    dataset, arrivals = open_records(bucket, scheme), []

    def throttle_the_first(request):
        arrivals.append(time.monotonic())
        return Answer(429, {"Retry-After": "1"}) if len(arrivals) == 1 else None

    bucket.interfere = throttle_the_first
    first = dataset._encoded.storage.read_ranges([(dataset.files[0], 0, 1)])[0]
    server = dataset._encoded.storage._client().requests._server_at(urlsplit(dataset.files[0]).netloc)
    while server.rate.resumes_at < 0:
        time.sleep(0.01)
    assert dataset[1][1] == LABELS[1]
    assert len(first()) == 1 and len(arrivals) == 3
    assert min(arrivals[1:]) - arrivals[0] >= 1


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "120"}, 120),
        ({"retry-after": formatdate(1030, usegmt=True), "Date": formatdate(1000, usegmt=True)}, 30),
        ({"Retry-After": formatdate(1000, usegmt=True)}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"resolvers";r=10;t=55'}, 0),
        *[
            ({"Retry-After": odd}, 0)
            for odd in ("", "soon", "-5", "nan", "Mon, 99 Jan 99999999999 00:00:00 GMT")
        ],
    ],
)
def test_a_wait_is_read_from_the_headers(headers, expected):
    assert wait_asked_s(HttpError(429, "", headers)) == expected


def test_a_long_wait_is_announced_and_one_of_hours_is_an_error(bucket, monkeypatch, caplog):
    monkeypatch.setattr(request_queue, "_WAIT_WORTH_A_WARNING_S", 0.01)
    dataset, waits = open_records(bucket, "http"), iter(["0.01", "7200"])
    bucket.interfere = lambda request: Answer(429, {"Retry-After": next(waits)})
    bucket.requests.clear()
    for _ in range(2):
        with caplog.at_level(logging.WARNING), pytest.raises(ConnectionError, match=r"a wait of 7\d{3} s"):
            dataset[0]
    assert len(bucket.requests) == 2 and sum(bucket.url in message for message in caplog.messages) == 1


def test_requests_are_spaced_out_once_the_server_throttles(bucket, monkeypatch):
    monkeypatch.setattr(request_queue, "FIRST_PAUSE_S", 0)
    storage, name = locate(f"{bucket.url}/data/a.rec", None)
    storage.read_range(name, 0, 1)
    together, arrivals, numbers = (
        threading.Barrier(request_queue.IN_FLIGHT, timeout=60),
        [],
        itertools.count(),
    )

    def throttle_the_first_wave(request):
        arrivals.append(time.monotonic())
        if next(numbers) >= together.parties:
            return None
        together.wait()
        return Answer(503, {}, b"<Error><Code>SlowDown</Code></Error>")

    bucket.interfere = throttle_the_first_wave
    reads = storage.read_ranges([(name, start, 1) for start in range(together.parties)])
    assert all(len(read()) == 1 for read in reads) and len(arrivals) == 2 * together.parties
    assert arrivals[-1] - arrivals[together.parties - 1] > 0.5


def test_pauses_double_and_the_loader_adds_no_tries(bucket, monkeypatch):
    monkeypatch.setattr(pacing, "_STRAY_THROTTLES", 100)
    dataset, pauses, sleep = open_records(bucket, "http"), [], asyncio.sleep
    senders = dataset._encoded.storage._client().requests._senders

    def skip_pause(seconds, *arguments, **options):
        """Every loop in the process gets this, and an earlier test's requests may still be retrying."""
        if asyncio.current_task() not in senders:
            return sleep(seconds, *arguments, **options)
        pauses.append(seconds)
        return sleep(0)

    monkeypatch.setattr(asyncio, "sleep", skip_pause)
    bucket.interfere = lambda request: 503
    bucket.requests.clear()
    with pytest.raises(ConnectionError, match=r"gave up on .*a\.rec after 8 tries.*503"):
        next(iter(DataLoader(dataset.take(1), on_error="skip")))
    assert len(bucket.requests) == 8
    assert all(0.05 <= pause / 2**number <= 0.15 for number, pause in enumerate(pauses)) and len(pauses) == 7
    with pytest.raises(ConnectionError, match="503"):  # Not a missing file.
        open_records(bucket, "http")


def test_s3s_libraries_add_no_tries_to_a_listing(bucket, no_pauses):
    bucket.interfere = lambda request: Answer(503, {}, b"<Error><Code>SlowDown</Code></Error>")
    storage, name = locate("s3://data/folder", s3_options(bucket))
    with pytest.raises(ConnectionError, match=r"after 8 tries.*503"):
        storage.list_folders([name])
    assert len(bucket.requests) == 8


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_silent_store_fails_a_long_queue_at_once_and_is_read_again_later(bucket, monkeypatch, scheme):
    dataset, released = open_records(bucket, scheme), threading.Event()
    storage, ranges = dataset._encoded.storage, [(dataset.files[0], start, 1) for start in range(500)]
    bucket.interfere = lambda request: released.wait() and "hang up"
    bucket.requests.clear()
    with monkeypatch.context() as patch:
        for name, value in {"IN_FLIGHT": 2, "PATIENCE_S": 0.1, "FIRST_PAUSE_S": 0}.items():
            patch.setattr(request_queue, name, value)
        session = storage._client()._session
        assert session.timeout.sock_read == session.timeout.connect == request_queue.SILENCE_S
        patch.setattr(session, "_timeout", aiohttp.ClientTimeout(sock_read=0.05))
        try:
            for read in storage.read_ranges(ranges):
                with pytest.raises(TimeoutError, match=r"gave up on .*a\.rec"):
                    read()
            with pytest.raises(TimeoutError, match="gave up"):
                next(iter(DataLoader(dataset, batch_size=COUNT, on_error="skip")))
        finally:
            released.set()
    assert len(bucket.requests) <= 12
    bucket.interfere = lambda request: None
    assert contents(dataset) == IMAGES


def test_a_library_that_never_returns_is_given_up_on(root, monkeypatch, no_pauses):
    dataset, released = RecordIO(f"local://{root}/indexed.rec"), threading.Event()
    monkeypatch.setattr(request_queue, "SILENCE_S", 0.01)
    monkeypatch.setattr(dataset._encoded.storage._client().filesystem, "info", lambda path: released.wait())
    try:
        with pytest.raises(TimeoutError, match="gave up"):
            dataset[0]
    finally:
        released.set()


def test_the_errors_of_other_libraries_are_told_apart():
    errors = pytest.importorskip("botocore.exceptions")
    assert is_silence(errors.ReadTimeoutError(endpoint_url=""))
    assert not is_silence(errors.EndpointConnectionError(endpoint_url=""))
    for refusal in (
        OSError("Forbidden: b/data/o/a.rec"),
        errors.NoCredentialsError(),
    ):  # The first is gcsfs's.
        assert not is_samples_fault(permanent_error("gs://data/a.rec", refusal, ""))
        assert isinstance(permanent_error("gs://data/a.rec", refusal, ""), ConnectionError)
    for trouble in (ConnectionResetError(), OSError(113, "No route to host")):
        assert permanent_error("gs://data/a.rec", trouble, "") is None


def test_a_reply_with_gcss_headers_costs_one_request_and_no_connection(web):
    web.headers = {"x-goog-stored-content-encoding": "identity", "x-goog-generation": "1"}
    dataset, ports = RecordIO(f"{web.url}/indexed.rec"), set()
    web.interfere = lambda request: ports.add(request.client_address)
    web.requests.clear()
    for _ in range(4):
        assert contents(dataset) == IMAGES
    assert len(web.requests) == 4 * COUNT and len(ports) <= COUNT


@pytest.mark.parametrize("signs_ranges", [False, True])
def test_a_redirect_is_remembered_until_it_expires(root, web, signs_ranges):
    with web_server(root) as store:
        hub = Hub(web, store, signs_ranges=signs_ranges)
        dataset = TarShards(f"{web.url}/part-{{00..02}}.tar")
        assert contents(dataset) == IMAGES
        web.requests.clear()
        store.requests.clear()
        assert contents(dataset) == IMAGES
        assert not web.requests and len(store.requests) == COUNT
        hub.signature += 1
        assert contents(dataset) == IMAGES
        assert len(web.requests) == 3
        web.requests.clear()
        http_client._targets.clear()  # As in a worker on another machine.
        assert contents(dataset) == IMAGES
        assert len(web.requests) == 3


def test_a_fork_tries_an_expired_target_once(root, web):
    with web_server(root) as store:
        hub = Hub(web, store)
        dataset = RecordIO(f"{web.url}/indexed.rec", RECIPE)
        expected = batches(dataset)
        hub.signature += 1
        store.requests.clear()
        assert batches(dataset, num_workers=1) == expected
        assert sum(path.endswith("%2F0") for _, path, _ in store.requests) <= 1


def test_the_hubs_own_urls_are_redirected_once_a_file(root, web, monkeypatch):
    settings = pytest.importorskip("huggingface_hub.constants")
    # For its telemetry, the library would ask the real Hub for a list, whatever the file system's endpoint.
    monkeypatch.setattr(settings, "HF_HUB_DISABLE_TELEMETRY", True)
    files = ",".join(f'{{"type": "file", "path": "part-0{n}.tar", "size": 1, "oid": "0"}}' for n in range(3))
    with web_server(root) as store:
        hub = Hub(web, store)

        def answer(request):
            if request.headers["Authorization"] != f"Bearer {SECRET}":
                return 401
            if not request.path.startswith("/api/"):
                return hub.resolve(request)
            return Answer(200, {}, (f"[{files}]" if "/tree/" in request.path else '{"id": "a/b"}').encode())

        web.interfere, store.interfere = answer, lambda request: request.headers["Authorization"] and 400
        options = {"endpoint": web.url, "token": SECRET}
        dataset = TarShards("hf://datasets/a/b/part-{00..02}.tar", storage_options=options)
        assert contents(dataset) == IMAGES
        assert sum("/resolve/" in path for _, path, _ in web.requests) == 3


def _add_a_key(**options):
    async def session():
        return aiohttp.ClientSession(headers={"X-Key": SECRET}, **options)

    return session()


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": SECRET, "X-Api-Key": SECRET}},
        {"client_kwargs": {"headers": {"X-Api-Key": SECRET}, "cookies": {"key": SECRET}}},
        {"params": {"key": SECRET}},
        {"get_client": _add_a_key},
    ],
)
def test_credentials_do_not_follow_a_redirect_to_another_server(root, web, options):
    seen = collections.defaultdict(list)

    def note(request):
        seen[request.server].append(f"{request.path} {request.headers}")
        if request.server is web:
            return Answer(307, {"Location": other.url + urlsplit(request.path).path})
        return None

    with web_server(root) as other:
        web.interfere = other.interfere = note
        url = web.url if "headers" in options else web.url.replace("//", "//me:password@")
        for kind, name in [(RecordIO, "indexed.rec"), (ImageFolder, "folder")]:
            assert contents(kind(f"{url}/{name}", storage_options=options)) == IMAGES
    assert all(SECRET in text and "Authorization" in text for text in seen[web])
    assert seen[other] and not any(SECRET in text or "Authorization" in text for text in seen[other])


def test_s3s_credentials_do_not_follow_a_redirect_either(bucket, tmp_path):
    seen = []
    with web_server(tmp_path) as other:
        bucket.interfere = lambda request: Answer(307, {"Location": other.url + request.path})
        other.interfere = lambda request: seen.append(str(request.headers).lower())
        dataset = open_records(bucket, "s3", token=SECRET)
        assert contents(dataset) == IMAGES
        other.interfere = lambda request: seen.append(str(request.headers).lower()) or 403
        with pytest.raises(ConnectionError, match="cannot read"):
            dataset._encoded.storage.list_folders(["s3://data/"])
    assert seen and not any(SECRET in text or "authorization" in text for text in seen)


def test_a_password_follows_a_redirect_on_its_own_server(web):
    def answer(request):
        if request.headers["Authorization"] != "Basic YTpi":
            return 401
        return Answer(301, {"Location": web.url + request.path[4:]}) if "/old/" in request.path else None

    web.interfere = answer
    assert contents(RecordIO(web.url.replace("//", "//a:b@") + "/old/indexed.rec")) == IMAGES


def test_redirects_without_end_are_an_error(web):
    web.interfere = lambda request: Answer(302, {"Location": request.path})
    with pytest.raises(ConnectionError, match="redirected without end"):
        RecordIO(f"{web.url}/indexed.rec")
    assert len(web.requests) == 11


def test_a_bucket_in_another_region_costs_one_correction(bucket):
    def answer(request):
        is_right = "/eu-west-1/s3/" in request.headers["Authorization"]
        return None if is_right else refused.append(1) or Answer(301, {"x-amz-bucket-region": "eu-west-1"})

    bucket.interfere, refused = answer, []
    assert contents(open_records(bucket, "s3")) == IMAGES and len(refused) == 1


def test_s3_goes_through_a_proxy_unless_its_host_is_exempt(bucket, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with web_server(tmp_path) as proxy:
        proxy.interfere = lambda request: setattr(request, "path", urlsplit(request.path).path)
        monkeypatch.setenv("http_proxy", proxy.url)
        for exempt, used, unused in [("elsewhere", proxy, bucket), ("127.0.0.1", bucket, proxy)]:
            monkeypatch.setenv("no_proxy", exempt)
            http_client.proxy_in_environment.cache_clear()
            unused.requests.clear()
            assert contents(open_records(bucket, "s3", config_kwargs={})) == IMAGES
            assert used.requests and not unused.requests
    http_client.proxy_in_environment.cache_clear()


def test_no_message_shows_a_secret_option(bucket):
    bucket.interfere = lambda request: Answer(400, {}, f"<Code>Odd</Code>{request.headers}".encode())
    for scheme, options in [
        ("s3", {"token": SECRET}),
        ("s3", {"token": f"{SECRET}\n"}),
        ("http", {"headers": {"X-Api-Key": f"{SECRET}\n"}}),
        ("http", {"proxy": f"odd://me:{SECRET}@127.0.0.1:1:1"}),
    ]:
        with pytest.raises(ConnectionError) as caught:
            open_records(bucket, scheme, **options)
        assert caught.value.__context__ is None
        assert SECRET not in f"{traceback.format_exception(caught.value)} {pickle.dumps(caught.value)}"


@pytest.mark.parametrize("cache", [None, "encoded"])
@pytest.mark.parametrize("scheme", ["http", "s3", "local"])
def test_a_replaced_object_is_never_read_at_the_old_offsets(bucket, tmp_path, scheme, cache):
    file = tmp_path / "data/a.rec"

    def open_():
        dataset = RecordIO(f"local://{file}") if scheme == "local" else open_records(bucket, scheme)
        dataset.transform = RECIPE
        return dataset

    old, size = open_(), file.stat().st_size
    write_records(file, LABELS[::-1])
    os.utime(file, (1, 1))
    assert file.stat().st_size == size
    for attempt in (lambda: old[0], lambda: batches(old, on_error="skip", cache=cache)):
        with pytest.raises(FileChangedError, match=r"a\.rec has changed"):
            attempt()
    assert [label for _, label in open_()] == LABELS[::-1]


def test_a_file_that_moves_to_a_new_target_is_found_there(tmp_path):
    for version, labels in enumerate([LABELS, LABELS[::-1]]):
        write_records(tmp_path / f"{version}.rec", labels)
    with web_server(tmp_path) as server:
        datasets = []
        for version in range(2):
            server.interfere = lambda request, version=version: (
                Answer(302, {"Location": f"/{version}.rec"}) if request.path == "/a.rec" else None
            )
            datasets.append(RecordIO(f"{server.url}/a.rec"))
            if not version:
                remembered = dict(http_client._targets)
        http_client._targets.update(remembered)  # As in a worker that has served the first dataset.
        assert datasets[0][0][1] == LABELS[0]
        assert datasets[1][0][1] == LABELS[-1] != LABELS[0]
        with pytest.raises(FileChangedError):
            datasets[0][0]


@pytest.fixture
def secure(tmp_path):
    """Like `bucket`, over TLS, with a certificate that nobody trusts by default."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    (tmp_path / "data").mkdir()
    write_records(tmp_path / "data/a.rec", LABELS)
    with web_server(tmp_path, tls) as server:
        server.url = server.url.replace("http://127.0.0.1", "https://localhost")
        server.certificate = str(tmp_path / "cert")
        yield server


def test_https_is_read_only_from_a_server_with_a_trusted_certificate(secure):
    for scheme in ("http", "s3"):
        with pytest.raises(ConnectionError, match=r"cannot read .*certificate"):
            open_records(secure, scheme)
    assert not secure.requests
    trusting = ssl.create_default_context(cafile=secure.certificate)
    assert contents(open_records(secure, "http", ssl=trusting)) == IMAGES
    place = {**s3_options(secure)["client_kwargs"], "verify": secure.certificate}
    assert contents(open_records(secure, "s3", client_kwargs=place)) == IMAGES


FORKS = """
import gc, os, sys
import aiohttp
from feedline.sources import RecordIO

# aiohttp closes a connection that has been idle for some seconds, and the forks may take longer.
connect = aiohttp.TCPConnector.__init__
aiohttp.TCPConnector.__init__ = lambda self, **options: connect(self, **options | dict(keepalive_timeout=1e6))

datasets = [RecordIO(url, storage_options=options) for url, options in {places!r}]

def read(who):
    for dataset in datasets:
        storage, name = dataset._encoded.storage, dataset.files[0]
        assert [dataset[row][1] for row in range(3)] == {labels!r}
        assert len(storage.read_range(name, who, 1)) == 1

def in_a_fork(work):
    if (child := os.fork()) == 0:
        work()
        gc.collect()
        sys.exit()  # Unlike os._exit, this runs finalizers.
    assert os.waitpid(child, 0)[1] == 0

read(1)
in_a_fork(lambda: (read(2), in_a_fork(lambda: read(3)), read(2)))
in_a_fork(lambda: in_a_fork(lambda: read(4)))
read(1)
"""


def test_forks_of_forks_read_on_connections_of_their_own_and_leave_the_parents_open(secure, tmp_path):
    place = {**s3_options(secure)["client_kwargs"], "verify": secure.certificate}
    places = [
        (f"{secure.url}/data/a.rec", {"ssl": False}),
        ("s3://data/a.rec", s3_options(secure, client_kwargs=place)),
        (f"local://{tmp_path}/data/a.rec", {}),
    ]
    log = []
    secure.interfere = lambda request: log.append((request.headers["Range"], request.connection))
    run_script(tmp_path, FORKS.format(places=places, labels=LABELS[:3]))
    marks = [[at for at, (span, _) in enumerate(log) if span == f"bytes={who}-{who}"] for who in range(1, 5)]
    used = [{log[at][1] for at in mark} for mark in marks]
    assert [len(mark) for mark in marks] == [4, 4, 2, 2]
    assert not any(one & other for one, other in itertools.combinations(used, 2))
    opened_first = {connection for _, connection in log[: marks[0][1] + 1]}
    assert used[0] <= opened_first
