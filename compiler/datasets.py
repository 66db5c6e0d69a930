"""Finds the datasets and transforms that Feedline can run faster than they are written."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..job.reader import Reader
from ..job.report import Note, Outcome, as_written, remark
from ..samplers.mix_epoch import mixes_in
from ..sources.description import Concatenation, MapOf, Mixture, SubsetOf
from ..sources.image_dataset import ImageDataset
from ..sources.mix import Repeated
from ..sources.ordering.interleaving import ABSOLUTE
from ..sources.storage.byte_source import Rows
from ..state.libraries import class_path, is_library
from ..transforms.backends.choice import describe_backend
from .copies import CopiedLists
from .dataset_spec import column_of
from .descriptions import SameAs, description_of
from .explain.definitions import as_written_by
from .members import Maps, MemberCompiler
from .option_watch import OptionWatch
from .provenance import Unfusable
from .readers.fused import FusedDataset
from .readers.mapped import MappedReader
from .readers.members import SampleMap, UnfusedReader
from .readers.routes import Joined, Mixed, Route, Selected, Whole, as_rows
from .registration import is_registered
from .segments.builder import name_of
from .watch import Watch


@dataclass(frozen=True)
class Recognition:
    """The fused form of a dataset, with the notes on it and the means to see that it is stale."""

    dataset: FusedDataset | None  # None: run the user's dataset as written.
    notes: tuple[Note, ...]  # What was fused, and why the rest was not.
    watch: Watch = field(default_factory=Watch)  # It watches what the fused dataset was made from.
    copies: CopiedLists = field(default_factory=CopiedLists)  # The long lists that `watch` leaves out.


def recognise(dataset: object, *, collated: bool = False, by_position: bool = True) -> Recognition:
    """Look at `dataset` as it is now, without changing it.

    `collated` says that the loader's default collation will make batches of its samples. Without
    `by_position`, fused steps draw from the global generators, and give the library's very bits.
    """
    watch = OptionWatch()
    visitor, path = _Visitor(MemberCompiler(collated, by_position, watch), watch), class_path(type(dataset))
    try:
        route = visitor.visit(dataset, ())
    except Unfusable as reason:
        return Recognition(None, (_as_written(dataset, reason),))
    fused = FusedDataset(tuple(visitor.members), route, by_position)
    notes = [remark(f"recognised {path}, for the {describe_backend()}")]
    for (held, lines), count in Counter(visitor.notes).items():
        if held != path:
            notes.append(remark(f"it holds {held}{f' ({count} of them)' * (count > 1)}:"))
        notes += [line._replace(is_nested=held != path) for line in lines]
    if not fused.stacks and all(member.stacks for member in fused.members):
        notes.append(as_written("collation", "the datasets' samples differ in shape or dtype"))
    return Recognition(fused, tuple(notes), watch, visitor.copies)


class _Visitor:
    """Goes down through views, carrying their maps to the datasets that hold the samples."""

    def __init__(self, compiler: MemberCompiler, watch: OptionWatch) -> None:
        self.members: list[Reader] = []
        self.notes: list[tuple[str, tuple[Note, ...]]] = []  # Each member's class and notes.
        self.copies = CopiedLists()
        self._compiler, self._watch = compiler, watch
        # A dataset that is reached twice is read, and later serialised, once.
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._descriptions: dict[int, Any] = {}
        self._mixes_above = 0

    def visit(self, dataset: Any, maps: Maps) -> Route:
        """The route to the dataset's samples. If nothing in it fuses, this adds no member and raises."""
        key = (id(dataset), self._mixes_above > 0, *((id(each.function), each.first_only) for each in maps))
        if key not in self._routes:
            members, routes = len(self.members), len(self._routes)
            try:
                self._routes[key] = self._route_to(dataset, maps)
            except Unfusable:
                del self.members[members:], self.notes[members:]
                while len(self._routes) > routes:
                    self._routes.popitem()
                raise
            self._watch.watch(getattr(dataset, "__dict__", {}))
            for kind in type(dataset).__mro__:  # A subclass may hold the transform, say.
                if not is_library(str(kind.__module__)):
                    self._watch.watch(vars(kind))
        return self._routes[key]

    def _route_to(self, dataset: Any, maps: Maps) -> Route:
        if id(dataset) not in self._descriptions:
            self._descriptions[id(dataset)] = description_of(dataset)
        route = self._route_by(self._descriptions[id(dataset)], dataset, maps)
        if is_registered(dataset) and len(route) != len(dataset):
            raise ValueError(
                f"{type(dataset).__name__} has {len(dataset)} samples, but __feedline__ gives {len(route)}"
            )
        return route

    def _route_by(self, description: Any, dataset: Any, maps: Maps) -> Route:
        match description:
            case SameAs(other):
                return self._look_inside(other, maps)
            case MapOf(base, function, first_only):
                return self._look_inside(base, (SampleMap(function, first_only), *maps))
            case SubsetOf(base, indices):
                route = self._look_inside(base, maps)
                selected = Selected(route, _rows_of(indices, len(route)))
                self.copies.note(selected, indices)
                return selected
            case Mixture():
                return self._mix(description, maps)
            case Concatenation():
                return self._join(description, maps)
            case Reader():
                return self._add_reader(dataset, description, maps)
        route = self._add(dataset, len(description.first), *self._compiler.compile(description, maps))
        self.copies.note(route, *description.sources, pairs=description.pairs)
        return route

    def _add_reader(self, dataset: Any, reader: Reader, maps: Maps) -> Route:
        if maps and not reader.sources:  # There is no cache or reading ahead to keep.
            raise Unfusable("a function is applied to its samples")
        if isinstance(dataset, ImageDataset):  # Its reader holds a plan that was made from the transform.
            self._watch.value_of(dataset.image_transform)
        notes = list(reader.notes) or [Note(Outcome.FUSED, type(reader).__name__)]
        notes += [as_written_by(one.function, name_of(one.function), "a view applies it") for one in maps]
        return self._add(dataset, len(dataset), MappedReader(reader, maps) if maps else reader, notes)

    def _look_inside(self, base: Any, maps: Maps) -> Route:
        try:
            return self.visit(base, maps)
        except Unfusable as reason:
            raise _inside(base, reason) from None

    def _join(self, view: Concatenation, maps: Maps) -> Route:
        bounds = np.array([0, *view.ends], np.int64)
        if len(bounds) != len(view.pieces) + 1 or (np.diff(bounds) < 0).any():
            raise Unfusable("its cumulative_sizes do not fit its datasets")
        for each in (view.pieces, view.ends):
            if type(each) is list:
                self._watch.watch(each)
        routes, refusals = [], []
        for piece, start, end in zip(view.pieces, bounds[:-1], bounds[1:], strict=True):
            try:
                route = self.visit(piece, maps)
            except Unfusable as reason:
                refusals.append(_inside(piece, reason))
                route = self._add(
                    piece, end - start, UnfusedReader(piece, maps), [_as_written(piece, reason)]
                )
            if len(route) != end - start:
                raise Unfusable(
                    f"the length of the {type(piece).__name__} in it has changed since it was made"
                )
            routes.append(route)
        if len(refusals) == len(routes):
            raise refusals[0] if refusals else Unfusable("it is empty")
        return Joined(tuple(routes), bounds)

    def _mix(self, mix: Mixture, maps: Maps) -> Route:
        bounds = np.array([0, *mix.ends], np.int64)
        routes, refusals = {}, []
        for number, (piece, size) in enumerate(zip(mix.pieces, np.diff(bounds).tolist(), strict=True)):
            if not mix.turns.shares[number]:
                continue
            self._mixes_above += 1
            try:
                routes[number] = self.visit(piece, maps)
            except Unfusable as reason:
                refusals.append(_inside(piece, reason))
                reader = UnfusedReader(Repeated(piece, size, number), maps)
                routes[number] = self._append(piece, ABSOLUTE, reader, [_as_written(piece, reason)])
            finally:
                self._mixes_above -= 1
            if len(routes[number]) not in (size, ABSOLUTE):
                raise Unfusable(
                    f"the length of the {type(piece).__name__} in it has changed since it was made"
                )
        if len(refusals) == len(routes):
            raise refusals[0]
        pieces = tuple(routes.get(number, Whole(0, 0)) for number in range(len(mix.pieces)))
        nested = frozenset(
            n for n, route in routes.items() if len(route) < ABSOLUTE and mixes_in(mix.pieces[n])
        )
        return Mixed(pieces, bounds, replace(mix, pieces=()), nested)

    def _add(self, dataset: object, length: int, member: Reader, notes: list[Note]) -> Route:
        if self._mixes_above and mixes_in(dataset):  # A member is given rows, and not the passes they are of.
            raise Unfusable("it reads a Mix itself, and is part of another")
        return self._append(dataset, length, member, notes)

    def _append(self, dataset: object, length: int, member: Reader, notes: list[Note]) -> Route:
        self.members.append(member)
        self.notes.append((class_path(type(dataset)), tuple(notes)))
        return Whole(len(self.members) - 1, int(length))


def _as_written(dataset: object, reason: Unfusable) -> Note:
    return as_written_by(dataset, f"the dataset {type(dataset).__name__}", reason)


def _inside(dataset: object, reason: Unfusable) -> Unfusable:
    return Unfusable(f"of the {type(dataset).__name__} in it: {reason}")


def _rows_of(indices: Any, count: int) -> Rows:
    """A subset's rows. An array is not copied, so that changes to it are seen."""
    if type(indices) not in (list, tuple, range):
        indices = column_of(indices, "indices").values
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise Unfusable("its indices are not integers")
    try:
        rows = as_rows(indices, count)
    except TypeError:
        raise Unfusable("its indices are not integers") from None
    except IndexError as error:
        raise Unfusable(f"it selects a sample that does not exist: {error}") from None
    return indices if isinstance(indices, np.ndarray) else rows
