"""`feedline tokenize`: a table's column of text as Megatron's indexed files, which `Tokens` reads."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import filesize

from ..server.monitoring.text import printable
from .options import usable_cores
from .terminal import console, progress_bar, unwinding_on_sigterm

if TYPE_CHECKING:
    from ..sources import Table
    from ..sources.text.tokenizer import DocumentEncoder

# A thread encodes this much at a time, which takes a moment. So Ctrl-C is obeyed soon.
_BYTES_AT_ONCE, _ROWS_AT_ONCE = 1 << 17, 1 << 12


def tokenize(
    source: Annotated[
        str,
        typer.Argument(metavar="SRC", help="Parquet, Arrow or JSON Lines: a file, folder, pattern or URL."),
    ],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The prefix of the .bin and the .idx.")],
    tokenizer: Annotated[
        str,
        typer.Option(metavar="NAME", help="A name on the Hugging Face Hub, a folder or a tokenizer.json."),
    ],
    column: Annotated[str, typer.Option(help="The column of text.")] = "text",
    eos: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="Ends each document. Default: the tokenizer's own.")
    ] = None,
    no_eos: Annotated[bool, typer.Option("--no-eos", help="Append no token to documents.")] = False,
    special_tokens: Annotated[
        bool, typer.Option(help="Let the tokenizer add what it usually does, such as a first token.")
    ] = True,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing DEST.")] = False,
) -> None:
    """Write a table's text as tokens, one document for each row."""
    from ..sources import Table
    from ..sources.text.megatron import write_index
    from ..sources.text.tokenizer import DocumentEncoder
    from .pack_files import token_files, token_paths

    if eos is not None and no_eos:
        raise ValueError("pass --eos or --no-eos, but not both")
    errors, paths = console(stderr=True), token_paths(destination)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The library's own threads would come on top of these.

    with unwinding_on_sigterm(), ExitStack() as stack:
        tokens_file, index_file = stack.enter_context(token_files(paths, overwrite))
        try:
            encoder = DocumentEncoder(tokenizer, not no_eos if eos is None else eos, special_tokens)
            table = Table(source, columns=[column])
        except ImportError as error:
            raise ValueError(error) from error
        if encoder.eos is None and not no_eos:
            errors.print("The tokenizer names no token that ends a text, so none is appended: see --eos.")
        advance = stack.enter_context(progress_bar("Tokenizing", len(table), errors))
        results = _encode_all(encoder, _chunks(table, column), threads or usable_cores())
        lengths = []
        for tokens, its_lengths in stack.enter_context(closing(results)):
            tokens_file.write(tokens.data)
            lengths.append(its_lengths)
            advance(len(its_lengths))
        if not (size := tokens_file.tell()):
            raise ValueError(f"no row of SRC has any text in {column!r}")
        write_index(index_file, encoder.dtype, lengths)

    empty, count = sum(int((part == 0).sum()) for part in lengths), size // encoder.dtype.itemsize
    print(
        printable(
            f"Wrote {paths[0]} and {paths[1].name}: {len(table):,} documents"
            + (f" ({empty:,} empty)" if empty else "")
            + (f" that end in {encoder.eos}" if encoder.eos else "")
            + f", {count:,} tokens as {encoder.dtype.name}, {filesize.decimal(size)}."
        )
    )


def _chunks(table: Table, column: str) -> Iterator[list[str | None]]:
    chunk: list[str | None] = []
    size = 0
    for row, sample in enumerate(table):
        text = sample[column]
        try:
            if not isinstance(text, str | None):
                raise ValueError(f"it is {type(text).__name__}, and not text")
            size += len((text or "").encode())  # JSON can hold half a surrogate pair, and UTF-8 cannot.
        except ValueError as error:
            raise ValueError(f"cannot tokenize {column!r} of {table._rows.name(row)}: {error}") from None
        chunk.append(text)
        if size >= _BYTES_AT_ONCE or len(chunk) == _ROWS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_all(
    encoder: DocumentEncoder, chunks: Iterator[list[str | None]], threads: int
) -> Generator[Any, None, None]:
    """Encode each chunk, in order."""
    pending: deque[Future[Any]] = deque()
    pool = ThreadPoolExecutor(threads, "feedline-tokenize")  # The library releases the GIL.
    try:
        for chunk in chunks:
            pending.append(pool.submit(encoder.encode, chunk))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
