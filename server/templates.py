"""Makes workers cheap to start, by forking them from processes that have done the slow part.

An *importer* has imported the libraries of one family of jobs, and holds no job. A *template* is its
fork that has loaded one job, and never runs it, so each worker forked from it starts unmodified.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from ..protocol import messages as m
from .processes import Process

_TEMPLATE_LINGER_S = 10.0
_MAX_LINGERING_TEMPLATES = 2


class Template:
    def __init__(self, family: str, digest: str, on_change: Callable[[], None]) -> None:
        self.family = family
        self.digest = digest
        self.users: set[object] = set()
        self.unused_since = time.monotonic()
        self.job: int | None = None  # The descriptor of the job's bytes, once they have come.
        self.ready = False
        self.death: str | None = None
        self._on_change = on_change
        self._source: Process | None = None  # What workers are forked from, if anything.
        self._own: Process | None = None

    def start_worker(self) -> Process:
        source = self._source if self._source and self._source.alive else None
        worker = Process(source)
        if source is None or source is not self._own:
            worker.send(m.Load(), self.job)
        return worker

    def load(self, importer: Process | None) -> None:
        """With no importer, each worker starts afresh and loads the job itself."""
        if importer is None:
            self._become_ready(None)
            return
        own = self._own = Process(importer)
        own.on_death = self.fail
        own.on_message = lambda loaded: self._become_ready(own if loaded == m.Loaded(True) else importer)
        own.send(m.Load(), self.job)

    def _become_ready(self, source: Process | None) -> None:
        if source is not self._own:
            self._stop_own()
        self._source = source
        self.ready = True
        self._on_change()

    def fail(self, cause: str) -> None:
        self.death = f"{cause} while loading the dataset" if not self.ready else cause
        self._on_change()

    def _stop_own(self) -> None:
        if self._own is not None:
            self._own.stop()
            if not self.ready:
                self._own.kill()
            self._own = None

    def close(self) -> None:
        self._stop_own()
        if self.job is not None:
            os.close(self.job)
            self.job = None


class _Importer:
    def __init__(self) -> None:
        self.process = Process(None)
        self.used_at = time.monotonic()
        self.waiting: list[Template] = []
        self.process.on_message = self._on_preloaded
        self.process.on_death = self._on_death

    def _on_preloaded(self, message: m.Message) -> None:
        template = self.waiting.pop(0)
        if template.job is not None:
            template.load(self.process if message == m.Loaded(True) else None)

    def _on_death(self, cause: str) -> None:
        for template in self.waiting:
            template.fail(cause)


class Templates:
    def __init__(self, *, fork: bool, importer_linger_s: float, on_change: Callable[[], None]) -> None:
        self._fork = fork
        self._importer_linger_s = importer_linger_s
        self._on_change = on_change
        self._importers: dict[str, _Importer] = {}
        self._templates: list[Template] = []

    def acquire(self, spec: m.Open, user: object) -> Template:
        for template in self._templates:
            if (template.family, template.digest, template.death) == (spec.family, spec.digest, None):
                break
        else:
            template = Template(spec.family, spec.digest, self._on_change)
            self._templates.append(template)
        template.users.add(user)
        return template

    def release(self, template: Template, user: object, *, linger: bool) -> None:
        """A lingering template serves a loader that is built anew for each epoch."""
        template.users.discard(user)
        template.unused_since = time.monotonic()
        if not template.users and not (linger and template.ready) and template in self._templates:
            self._drop(template)

    def supply(self, digest: str, job: int) -> None:
        """Take over the descriptor of a job's bytes."""
        for template in list(self._templates):
            if template.digest == digest and template.job is None:
                template.job = os.dup(job)
                self._load(template)
        os.close(job)

    def _load(self, template: Template) -> None:
        if not self._fork:
            template.load(None)
            return
        importer = self._importers.get(template.family)
        if importer is None or not importer.process.alive:
            importer = self._importers[template.family] = _Importer()
        importer.waiting.append(template)
        importer.process.send(m.Preload(), template.job)

    def _drop(self, template: Template) -> None:
        self._templates.remove(template)
        template.close()
        importer = self._importers.get(template.family)
        if importer is not None and importer.waiting == [template] and not importer.process.children:
            # Its imports may be stuck, and nobody waits for them any longer.
            self._importers.pop(template.family).process.stop()

    def expire(self) -> None:
        now = time.monotonic()
        unused = sorted((t for t in self._templates if not t.users), key=lambda t: -t.unused_since)
        for rank, template in enumerate(unused):
            if rank >= _MAX_LINGERING_TEMPLATES or now - template.unused_since > _TEMPLATE_LINGER_S:
                self._drop(template)
        in_use = {template.family for template in self._templates}
        for family, importer in list(self._importers.items()):
            if family in in_use:
                importer.used_at = now
            elif now - importer.used_at > self._importer_linger_s:
                self._importers.pop(family).process.stop()

    def close(self) -> None:
        for template in self._templates:
            template.close()
        for importer in self._importers.values():
            importer.process.kill()
