"""Holds a dataset's transcripts, and reads them from LibriSpeech's files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from ..formats.lists import numbered_lines, text_of
from ..paths import PathTable
from ..storage.base import Storage


class Transcripts(PathTable):
    """A read-only list of texts in two flat arrays, as UTF-8 whatever the file system's encoding is."""

    def __init__(self, texts: Iterable[str]) -> None:
        super().__init__(text.encode(errors="surrogatepass") for text in texts)

    def __getitem__(self, index: SupportsIndex) -> str:
        return os.fsencode(super().__getitem__(index)).decode(errors="surrogatepass")

    def __repr__(self) -> str:
        return f"<{len(self)} transcripts>"


def librispeech_transcripts(storage: Storage, files: Sequence[str]) -> list[str]:
    """Each file's text. That of `19-198-0001.flac` follows `19-198-0001` in `19-198.trans.txt`, beside it."""
    parts = [storage.split_suffix(file) for file in files]
    lists = [f"{stem.rpartition('-')[0] or stem}.trans.txt{query}" for stem, _, query in parts]
    names, texts = list(dict.fromkeys(lists)), {}
    for name, read in zip(names, storage.read_files(names), strict=True):
        try:
            lines = numbered_lines(text_of(name, read()))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"there is no file {name} with the transcript of {files[lists.index(name)]}: "
                "transcripts=True is for LibriSpeech's layout, and other transcripts need a list"
            ) from None
        for _, line in lines:
            utterance, *text = line.split(None, 1) or [""]
            texts[name, utterance] = "".join(text)
    keys = [(name, stem.rpartition("/")[2]) for name, (stem, _, _) in zip(lists, parts, strict=True)]
    if missing := next((key for key in keys if key not in texts), None):
        raise ValueError(f"{missing[0]} has no line for {missing[1]}: add one, or remove that audio file")
    return [texts[key] for key in keys]
