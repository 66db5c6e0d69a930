"""Documents that have already been tokenized, in Megatron's indexed files or in flat ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...job.reader import Reader, RowSelection
from ...job.report import Note, Outcome
from ..dataset import Dataset, checked_row
from ..storage.byte_source import Rows
from ..storage.file_changes import watched
from ..storage.locations import Location, StorageOptions
from ..storage.redaction import redacted, redacting_errors
from .layout import Int64s
from .token_files import TokenFiles, find_token_files


@dataclass(frozen=True, eq=False)
class TokenReader(Reader):
    """Reads whole documents, with all of a batch's reads begun together."""

    tokens: TokenFiles

    @property
    def notes(self) -> Sequence[Note]:
        return [Note(Outcome.FUSED, "reading")]

    def samples(self, selection: RowSelection) -> Sequence[Any]:
        return self.tokens.documents(selection.rows)


class Tokens(Dataset):
    """Documents of tokens, each a 1-D integer array. The files stay where they are, and are never loaded.

    A `.bin` with an `.idx` beside it is Megatron's. Any other `.bin` or `.npy` file is one document.

    Args:
        pattern: A file or URL, Megatron's prefix, a glob or brace pattern, a folder, or a list of these.
        dtype: The type of the tokens in files that do not record it, such as `"uint16"` for nanoGPT's.
        storage_options: For fsspec, such as credentials or an endpoint.

    Attributes:
        files: The `.bin` and `.npy` files, in order.
    """

    @redacting_errors()
    def __init__(
        self,
        pattern: Location | Iterable[Location],
        dtype: DTypeLike | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        wanted = None if dtype is None else np.dtype(dtype)
        if wanted is not None and wanted.kind not in "iu":
            raise ValueError(f'dtype must be an integer type, such as "uint16", but is {wanted}')
        self._tokens = TokenFiles(watched(find_token_files(pattern, storage_options)), wanted)
        self.files = self._tokens.names
        if not self._tokens.starts[-1]:
            raise ValueError(f"there are no tokens in {', '.join(self.files[:3])}")

    @property
    def lengths(self) -> Int64s:
        """The number of tokens in each document. It reads none of them."""
        return np.diff(self._tokens.starts)

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: SupportsIndex) -> NDArray[Any]:
        return self._tokens.documents(one_row(index, len(self)))[0]

    def _describe(self) -> Reader:
        return TokenReader(self._tokens)

    def __repr__(self) -> str:
        return (
            f"<Tokens of {len(self)} documents and {self._tokens.starts[-1]} tokens in {len(self.files)} "
            f"files, from {redacted(self.files[0])}>"
        )


def one_row(index: SupportsIndex, count: int) -> Rows:
    return np.array([checked_row(index, count)], np.int64)
