"""With a pool on its own machine, the trainer's thread fetches batches itself."""

import contextlib
import gc
import itertools
import signal
import socket
import sys
import threading

import pytest
from cluster import eventually
from service_datasets import Blocks, Traced, labels_of

from feedline import DataLoader
from feedline.client.bell import Bell
from feedline.client.conversation import Conversation
from feedline.client.links import LocalLink
from feedline.client.run import Run
from feedline.client.shortcut import Shortcut
from feedline.protocol import messages as m
from feedline.protocol.channel import Channel
from feedline.protocol.connection import Connection


@pytest.mark.parametrize("place", ["private", "service"])
def test_most_batches_need_neither_another_thread_nor_zeromq(place, request, monkeypatch):
    arguments = request.getfixturevalue("service") if place == "service" else {}
    threads, sent, deliver, send = [], [], Run.deliver, Connection.send
    monkeypatch.setattr(
        Run, "deliver", lambda *given: threads.append(threading.get_ident()) or deliver(*given)
    )
    monkeypatch.setattr(Connection, "send", lambda *given: sent.append(type(given[1])) or send(*given))
    with DataLoader(Blocks(120), num_workers=2, **arguments) as loader:
        assert labels_of(loader) == list(range(120))
    assert threads.count(threading.get_ident()) > 60 > sent.count(m.Task)


@contextlib.contextmanager
def interrupted(method, after_calls, exception):
    """A signal's handler raises when the method has made or finished so many calls, in C or in Python."""
    counter, inside = itertools.count(), []

    def profile(frame, event, _):
        if frame.f_code is method.__code__ and event in ("call", "return"):
            inside[:] = [frame] if event == "call" else []
        elif inside and frame is not inside[0] and event != "c_call" and next(counter) == after_calls:
            raise exception

    gc.disable()  # A finalizer would swallow the exception.
    sys.setprofile(profile)
    try:
        with pytest.raises(exception):
            yield
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.mark.parametrize("exception", [KeyboardInterrupt, TimeoutError])
def test_a_signals_exception_in_the_middle_of_taking_a_batch_is_raised_and_loses_none(exception):
    taken = []
    with DataLoader(Blocks(2_000), num_workers=1) as loader:
        batches = iter(loader)
        for after_calls in range(1, 100, 11):
            with interrupted(Shortcut._read, after_calls, exception):
                taken += (labels_of([batch])[0] for batch in batches)
        taken += labels_of(itertools.islice(batches, 10))
    assert taken == list(range(len(taken)))


@pytest.mark.parametrize(
    ("after_calls", "exception"), [(12, KeyboardInterrupt), (24, TimeoutError), (36, KeyboardInterrupt)]
)
def test_a_signals_exception_while_sending_a_task_leaves_the_next_epoch_whole(after_calls, exception):
    with DataLoader(Blocks(100), num_workers=1) as loader:
        with interrupted(Shortcut.submit, after_calls, exception):
            for _ in range(20):
                labels_of(loader)
        assert labels_of(loader) == list(range(100))


def test_a_signals_handler_may_save_and_close_in_the_middle_of_taking_a_batch(monkeypatch):
    take, states, taken = Conversation.take_plain, [], []

    def take_after_the_handler(*given):
        if len(taken) > 5 and not states:
            states.append(loader.state_dict())
            loader.stats()
            loader.close()
            raise SystemExit
        return take(*given)

    monkeypatch.setattr(Conversation, "take_plain", take_after_the_handler)
    loader = DataLoader(Blocks(200), num_workers=1, seed=0)
    with pytest.raises(SystemExit):
        taken += (labels_of([batch])[0] for batch in loader)
    with DataLoader(Blocks(200), seed=0) as resumed:
        resumed.load_state_dict(states[0])
        assert taken + labels_of(resumed) == list(range(200))


def test_no_task_overtakes_one_that_was_left_to_the_sessions_thread(monkeypatch):
    sent, submit, send_task = [], Shortcut.submit, LocalLink.send_task
    with DataLoader(Blocks(8), num_workers=1, prefetch_factor=8, persistent_workers=True) as loader:
        labels_of(loader)
        with monkeypatch.context() as patches:
            patches.setattr(Bell, "ring", lambda bell: None)  # As if that thread were slow to wake.
            patches.setattr(Shortcut, "submit", lambda *given: given[1].number > 8 and submit(*given))
            monkeypatch.setattr(
                LocalLink, "send_task", lambda *given: sent.append(given[1].number) or send_task(*given)
            )
            batches = iter(loader)
        loader._engine._session.post()
        assert labels_of(batches) == list(range(8))
    assert sent == list(range(8, 16))


def test_a_lost_peer_raises_no_sigpipe():
    raised, bell = [], Bell()
    ours, theirs = socket.socketpair()
    theirs.close()
    bell.stop_listening()
    earlier = signal.signal(signal.SIGPIPE, lambda *_: raised.append("SIGPIPE"))
    try:
        bell.ring()
        for descriptor in (None, 0):
            with contextlib.closing(Channel(ours.dup())) as channel, pytest.raises(BrokenPipeError):
                channel.send(m.Ping(), descriptor)
    finally:
        signal.signal(signal.SIGPIPE, earlier)
        bell.stop_ringing()
        ours.close()
    assert not raised


def test_orders_too_large_for_the_local_link_mix_with_small_ones():
    entries = [list(range(size)) for size in [3, 20_000, 5, 7, 20_000, 20_000, 2] * 3]
    with DataLoader(range(20_000), batch_sampler=entries, num_workers=2) as loader:
        assert [batch.tolist() for batch in loader] == entries


def test_closing_from_another_thread_ends_a_wait(tmp_path):
    dataset = Traced(50, tmp_path / "gate", held_from=20)
    with DataLoader(dataset, num_workers=1) as loader:
        batches = iter(loader)
        assert labels_of(itertools.islice(batches, 20)) == list(range(20))
        closer = threading.Thread(
            target=lambda: (eventually(lambda: batches._run.awaited == 20), loader.close())
        )
        closer.start()
        with pytest.raises(RuntimeError, match="closed"):
            next(batches)
        closer.join()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_finalizer_on_the_sessions_own_thread_may_close_the_loader(monkeypatch):
    def close_when_open(talk):
        if way := plain_way(talk):
            closers.append(threading.current_thread())
            loader.close()
        return way

    plain_way, closers, loader = Conversation.plain_way, [], DataLoader(Blocks(10_000), num_workers=1)
    monkeypatch.setattr(Conversation, "plain_way", close_when_open)
    with pytest.raises(RuntimeError, match="closed"):
        labels_of(loader)
    closers[0].join()
