"""Audio files, in folders or named by a list."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ..dataset import LabelledDataset, check_transform, checked_row
from ..formats.folder_scan import FileKind
from ..formats.labelled_files import find_labelled_files
from ..paths import PathTable
from ..storage.base import Storage
from ..storage.byte_source import WholeFiles
from ..storage.locations import Location, StorageOptions
from ..storage.redaction import redacted, redacting_errors
from .decoding import AUDIO_EXTENSIONS, audio_libraries, checked_sample_rate
from .durations import durations_of
from .reader import AudioReader, Spans
from .transcripts import Transcripts, librispeech_transcripts

AUDIO = FileKind(
    "AudioFolder",
    "audio file",
    "audio_root",
    AUDIO_EXTENSIONS,
    column_words=("audio", "wav"),
    usual_lists=("metadata.csv", "metadata.jsonl"),
    usual_folders=("clips", "wavs"),
    completes_paths=True,
    has_spans=True,
    has_transcripts=True,
    needs_labels=False,
)


class AudioFolder(LabelledDataset):
    """WAV, FLAC, MP3 and Ogg files as `(waveform, label)`. A waveform is mono float32 before the transform.

    The label is a class's number or a transcript, or -1 if there is neither.

    Args:
        root: A folder or its URL, with a folder for each class, with the files themselves, or with Hugging
            Face's `metadata.csv` or `metadata.jsonl`. Or a list, as for `ImageFolder` or in JSON Lines, which
            may also give transcripts, and spans of time in seconds.
        transform: Applied to each waveform. It is kept as `audio_transform`.
        sample_rate: The rate to which every file is resampled.
        classes, allow_empty, extensions, path_column, label_column, storage_options: As for `ImageFolder`.
        audio_root: What a list's paths are relative to. By default its folder, or `clips` or `wavs` in that.
        text_column: The name of the column of transcripts, if it is not a usual one.
        transcripts: Whether to label a folder's files by LibriSpeech's `*.trans.txt`, and not by class.

    Attributes:
        files: The absolute path or URL of each sample's file, as a `PathTable`.
        labels: The label of each sample, as an array. Also called `targets`. With transcripts all are -1.
        transcripts: The text of each sample, or None.
    """

    files: PathTable
    transcripts: Transcripts | None
    sample_rate: int
    _storage: Storage
    _spans: Spans | None

    @redacting_errors()
    def __init__(
        self,
        root: Location,
        transform: Callable[[Any], Any] | None = None,
        sample_rate: int = 16000,
        *,
        classes: Iterable[str] | None = None,
        allow_empty: bool = False,
        extensions: str | Iterable[str] = AUDIO_EXTENSIONS,
        audio_root: Location | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
        transcripts: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self.sample_rate = checked_sample_rate(sample_rate, transform)
        if text_column is not None and (label_column is not None or classes is not None):
            raise ValueError("a sample has a transcript or a class: leave out text_column, or the other")
        audio_libraries()
        found = find_labelled_files(
            AUDIO,
            root,
            classes,
            allow_empty,
            extensions,
            audio_root,
            (path_column, text_column or label_column),
            storage_options,
            as_transcripts=bool(text_column),
        )
        if transcripts and found.transcripts is None:
            texts = librispeech_transcripts(found.storage, list(found.files))
            found = found._replace(labels=np.full(len(texts), -1, np.int64), classes=[], transcripts=texts)
        super().__init__(found.root, found.labels, found.classes, transform)
        self.files, self._storage = found.files, found.storage
        self.transcripts = None if found.transcripts is None else Transcripts(found.transcripts)
        self._spans = None
        if found.spans is not None:
            firsts: dict[str, int] = {}
            first_rows = [firsts.setdefault(path, row) for row, path in enumerate(self.files)]
            self._spans = Spans(found.spans, np.array(first_rows, np.int64))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        row = checked_row(index, len(self))
        return self._describe().sample(row)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples at {redacted(str(self.root))}>"

    @cached_property
    def durations(self) -> NDArray[np.float64]:
        """Each sample's length in seconds, from its span or its file's header. A bad file's is 0."""
        if self._spans is None:
            return durations_of(self._storage, list(self.files))
        starts, ends = self._spans.seconds.T.copy()
        is_open = np.isinf(ends)
        rows, places = np.unique(self._spans.first_rows[is_open], return_inverse=True)
        ends[is_open] = durations_of(self._storage, [self.files[row] for row in rows])[places]
        durations: NDArray[np.float64] = np.maximum(ends - starts, 0)
        return durations

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "files":
            vars(self).pop("durations", None)
        elif name == "targets":  # They take the place of the transcripts.
            self.transcripts = None

    def _assign_transform(self, transform: Callable[[Any], Any] | None) -> None:
        check_transform(transform, "audio_transform")
        self.audio_transform = transform

    def _describe(self) -> AudioReader:
        labels = self.labels if self.transcripts is None else self.transcripts
        source = WholeFiles(self.files, self._storage)
        sample_rate = checked_sample_rate(self.sample_rate, self.audio_transform)  # Either may be assigned.
        return AudioReader(source, labels, self._spans, sample_rate, self.audio_transform)
