"""Follows the calls that one batch makes, to find which part of a job has its time and how that part runs.

A thread that sampled the stack would get its turn only when the GIL is released, and so would take the time
of users' Python for that of the native call after it. A profile function sees every call instead. It makes
a batch slower, so the trainer asks for it seldom, and its own time is left out of the figures.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...compat.known_names import IMAGE_TRANSFORMS
from ...job.report import Outcome
from ...protocol.messages import Timing, Trace
from ...state.libraries import OWN_PACKAGE, class_path, is_library
from ...transforms import backends, log_mel
from .definitions import definition_of, place_of

_NATIVE_PACKAGE = f"{backends.__name__}.native"
_ENGINE = "_engine"  # The native module. Python reports no calls of its functions, so their callers stand in.
_PYAV = "av"  # Likewise.
_AUDIO_LIBRARIES = ("soundfile", "soxr")
_TORCH_COMPILE = "torch._dynamo.eval_frame"  # Under its calls, it would compile the tracer's functions too.
_STEP_METHODS = ("__call__", "forward")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_MOST_EVENTS = 500_000  # They delay a batch by about a third of a second.
_MOST_TIMINGS = 64
_TRIAL_CALLS = 100
_NEGLIGIBLE_SHARE = 0.02


class _Author(enum.Enum):
    """Whose code a module is."""

    NATIVE = enum.auto()  # Feedline's thin wrapper of its native code.
    FEEDLINE = enum.auto()
    BASIC = enum.auto()  # The standard library and NumPy, whose time is their caller's.
    TORCH = enum.auto()  # Feedline itself calls it to draw and to collate.
    LIBRARY = enum.auto()
    USER = enum.auto()


class _Part(NamedTuple):
    """A step, a user's function, or a library's function that Feedline has called."""

    name: str
    place: str = ""
    is_helper: bool = False  # Whether it is such a library function. Most are too small to mention.


_FEEDLINE, _AUDIO = _Part(""), _Part("decoding and resampling")


class _Activity:
    """What the thread is doing between two events, and the time that it has spent so."""

    __slots__ = ("callee", "events", "next", "outcome", "part", "seconds")

    def __init__(self, outcome: Outcome, part: _Part, callee: str) -> None:
        self.outcome, self.part = outcome, part
        self.callee = callee  # The library's function that is running, if the part has called one.
        self.seconds, self.events = 0.0, 0
        self.next: dict[int | str, _Activity] = {}  # What each call leads to, by its code's id or its name.


class Tracer:
    """A context that traces its own thread. It does nothing while the program has a profiler running."""

    def __init__(self) -> None:
        self._activities: dict[tuple[Outcome, _Part, str], _Activity] = {}
        self._now = self._activity(Outcome.RAN_IN_PYTHON, _FEEDLINE)
        self._callers: list[tuple[FrameType, _Activity]] = []
        self._codes: list[CodeType] = []  # Holding them keeps their ids from being reused.
        self._kernels: defaultdict[_Part, dict[str, None]] = defaultdict(dict)
        self._events = 0
        self._began_at = self._resumed_at = perf_counter()

    def __enter__(self) -> None:
        if not _is_being_profiled():
            self._resumed_at = perf_counter()
            sys.setprofile(self._on_event)

    def __exit__(self, *exception: object) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        elif self._events:  # It has given up, or users' code has started a profiler.
            self._activity(Outcome.NOT_TRACED, _FEEDLINE).seconds = perf_counter() - self._resumed_at
        self._callers.clear()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        now = self._now
        now.seconds += perf_counter() - self._resumed_at
        now.events += 1
        if event == "call":
            self._callers.append((frame, now))
            self._now = now.next.get(id(frame.f_code)) or self._enter(frame)
        elif event == "c_call":
            self._callers.append((frame, now))
            if not now.callee and now.part is not _FEEDLINE:
                self._now = now.next.get(function.__name__) or self._enter_builtin(function)
        elif self._callers and self._callers[-1][0] is frame:
            self._now = self._callers.pop()[1]
        self._events += 1
        if self._events == _MOST_EVENTS:
            sys.setprofile(None)
        self._resumed_at = perf_counter()

    def _activity(self, outcome: Outcome, part: _Part, callee: str = "") -> _Activity:
        if (key := (outcome, part, callee)) not in self._activities:
            self._activities[key] = _Activity(*key)
        return self._activities[key]

    def _enter_builtin(self, function: Any) -> _Activity:
        """A library's C function runs as written even if one of Feedline's hooks has passed the call on."""
        entered = caller = self._now
        if module := function.__module__:
            is_decoding = caller.outcome is Outcome.RAN_NATIVELY and str(module).partition(".")[0] == _PYAV
            is_librarys = _author_of(str(module)) is _Author.LIBRARY and not is_decoding
        else:
            is_librarys = function.__self__ is None  # OpenCV's name no module, and are not methods.
        if is_librarys or caller.outcome is Outcome.RAN_AS_WRITTEN:
            entered = self._activity(Outcome.RAN_AS_WRITTEN, caller.part, function.__name__)
        caller.next[function.__name__] = entered
        return entered

    def _enter(self, frame: FrameType) -> _Activity:
        """The activity that a call begins. It is remembered, unless it depends on the call's arguments."""
        code, module, caller = frame.f_code, str(frame.f_globals.get("__name__")), self._now
        if module == _TORCH_COMPILE:
            sys.setprofile(None)
            return caller
        if "__name__" not in frame.f_globals:  # Cython runs such code to make a traceback's frames.
            return caller
        author = _author_of(module)
        if code.co_name in _STEP_METHODS and author is not _Author.USER and code.co_argcount:
            step = _step_of(frame.f_locals.get(code.co_varnames[0]))
            if step is not None:
                outcome = Outcome.RAN_IN_PYTHON if author is _Author.FEEDLINE else Outcome.RAN_AS_WRITTEN
                return self._activity(outcome, step)
            return self._called(code, module, author)
        if author is _Author.NATIVE and code.co_name == "render":
            ops = frame.f_locals.get("ops", ())
            self._kernels[caller.part].update((op.kernel.__name__, None) for op in ops if op.active.any())
            return self._called(code, module, author)
        if author in (_Author.FEEDLINE, _Author.NATIVE) and _ENGINE in code.co_names:
            author, engine = _Author.NATIVE, frame.f_globals.get(_ENGINE)
            kernels = (name for name in code.co_names if hasattr(engine, name))
            self._kernels[caller.part].update(dict.fromkeys(kernels))
        self._codes.append(code)
        entered = self._called(code, module, author)
        if author is _Author.FEEDLINE and _PYAV in code.co_names:
            entered = self._activity(Outcome.RAN_NATIVELY, _Part("decoding, in FFmpeg"))
        caller.next[id(code)] = entered
        return entered

    def _called(self, code: CodeType, module: str, author: _Author) -> _Activity:
        caller, name = self._now, getattr(code, "co_qualname", code.co_name)
        if author is _Author.NATIVE:
            return self._activity(Outcome.RAN_NATIVELY, caller.part)
        if module == log_mel.__name__:
            return self._activity(Outcome.RAN_NATIVELY, _Part("LogMel, in NumPy"))
        if author is _Author.FEEDLINE:
            return self._activity(Outcome.RAN_IN_PYTHON, caller.part)
        if (package := module.partition(".")[0]) in _AUDIO_LIBRARIES and caller.part in (_FEEDLINE, _AUDIO):
            return self._activity(Outcome.RAN_NATIVELY, _AUDIO, package)
        if code.co_name in _COMPREHENSIONS and caller.outcome is Outcome.RAN_AS_WRITTEN:
            return caller
        if author is _Author.USER:
            return self._activity(Outcome.RAN_AS_WRITTEN, _Part(name, place_of(module, code)))
        is_for_feedline = author is _Author.TORCH and caller.part is _FEEDLINE and code.co_name != "forward"
        if (author is _Author.BASIC or is_for_feedline) and (
            caller.callee or caller.outcome is not Outcome.RAN_AS_WRITTEN
        ):
            return caller
        if caller.part is _FEEDLINE:
            return self._activity(Outcome.RAN_AS_WRITTEN, _Part(f"{module}.{name}", is_helper=True))
        return self._activity(Outcome.RAN_AS_WRITTEN, caller.part, f"{module}.{name}")

    def trace(self) -> Trace:
        """What was found. Call it once the context has ended."""
        if not self._events:
            return Trace((), 0.0)
        timings = sorted(self._timings(), key=lambda timing: -timing.seconds)
        cost_s = perf_counter() - self._began_at - sum(timing.seconds for timing in timings)
        return Trace(tuple(timings[:_MOST_TIMINGS]), cost_s)

    def _timings(self) -> Iterator[Timing]:
        by_callee: defaultdict[tuple[Outcome, _Part], Counter[str]] = defaultdict(Counter)
        own = by_callee[Outcome.RAN_IN_PYTHON, _FEEDLINE]
        for each in self._activities.values():
            times = own if each.outcome is Outcome.RAN_IN_PYTHON else by_callee[each.outcome, each.part]
            times[each.callee] += max(round((each.seconds - each.events * _unseen_cost_s()) * 1e9), 0)
        negligible = _NEGLIGIBLE_SHARE * sum(times.total() for times in by_callee.values())
        for key in [
            key for key, times in by_callee.items() if key[1].is_helper and times.total() < negligible
        ]:
            own[""] += by_callee.pop(key).total()
        for (outcome, part), times in by_callee.items():
            [(callee, most)] = times.most_common(1)
            kernels = tuple(self._kernels[part]) if outcome is Outcome.RAN_NATIVELY else ()
            mostly_in = callee if 2 * most > times.total() else ""
            yield Timing(outcome.name, part.name, part.place, times.total() / 1e9, kernels, mostly_in)


def _is_being_profiled() -> bool:
    monitoring = getattr(sys, "monitoring", None)  # cProfile uses this from Python 3.12.
    return sys.getprofile() is not None or bool(monitoring and monitoring.get_tool(monitoring.PROFILER_ID))


@functools.lru_cache(maxsize=1024)
def _author_of(module: str) -> _Author:
    package = module.partition(".")[0]
    if package == OWN_PACKAGE:
        return _Author.NATIVE if module.startswith(_NATIVE_PACKAGE) else _Author.FEEDLINE
    if module.startswith("namedtuple_"):  # The code that `collections` writes for a named tuple.
        return _Author.BASIC
    if not is_library(module):
        return _Author.USER
    if package == "numpy" or package in sys.stdlib_module_names:
        return _Author.BASIC
    return _Author.TORCH if package == "torch" else _Author.LIBRARY


_steps: WeakKeyDictionary[type, _Part | None] = WeakKeyDictionary()


def _step_of(instance: object) -> _Part | None:
    """The part that `instance` is, if its class is or extends one of a library's image transforms."""
    kind = type(instance)
    if getattr(type(kind), "__hash__", None) is None:  # Its metaclass has an `__eq__`.
        return None
    if kind not in _steps:
        is_step = any(class_path(base).startswith(IMAGE_TRANSFORMS) for base in kind.__mro__)
        _steps[kind] = _Part(kind.__name__, str(definition_of(instance) or "")) if is_step else None
    return _steps[kind]


@functools.cache
def _unseen_cost_s() -> float:
    """What Python spends on an event outside the profile function, where that function cannot time it."""

    def call_often() -> float:
        began = perf_counter()
        for _ in range(_TRIAL_CALLS):
            nothing()
        return perf_counter() - began

    def nothing() -> None:
        return

    def trial() -> float:
        tracer = Tracer()
        with tracer:
            call_often()
        return sum(each.seconds for each in tracer._activities.values()) - call_often()

    # The thread may lose its core in any one trial.
    return max(sorted(trial() for _ in range(3))[1], 0.0) / (2 * _TRIAL_CALLS)
